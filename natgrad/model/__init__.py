"""What is modelled: batches of data, their weights, and the models whose loss is a weighted mean."""

from natgrad.model.batches import Batch, Data, as_batch, map_batches, map_rows, row_count, shapes_of
from natgrad.model.faults import NO_WEIGHT, data_faults, weight_fault
from natgrad.model.models import Composite, Model, Objective, as_data, kl, output_loss
from natgrad.model.parts import Part, parts_of, rebuilt
from natgrad.model.weights import (
    counted_rows,
    expand,
    information_weights,
    keep,
    masked,
    total_weight,
    weighted_mean,
)

__all__ = [
    "NO_WEIGHT",
    "Batch",
    "Composite",
    "Data",
    "Model",
    "Objective",
    "Part",
    "as_batch",
    "as_data",
    "counted_rows",
    "data_faults",
    "expand",
    "information_weights",
    "keep",
    "kl",
    "map_batches",
    "map_rows",
    "masked",
    "output_loss",
    "parts_of",
    "rebuilt",
    "row_count",
    "shapes_of",
    "total_weight",
    "weight_fault",
    "weighted_mean",
]
