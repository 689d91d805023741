"""What is modelled: batches of data, their weights, and the models whose loss is a weighted mean."""

from natgrad.model.batches import (
    Batch,
    Data,
    as_batch,
    counted_rows,
    expand,
    information_weights,
    map_rows,
    masked,
    row_count,
    shapes_of,
    total_weight,
    weighted_mean,
    zero_masked,
)
from natgrad.model.models import Composite, Model, Objective, as_data, data_faults, kl, output_loss
from natgrad.model.parts import Part, is_least_squares, parts_of, rebuilt

__all__ = [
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
    "is_least_squares",
    "kl",
    "map_rows",
    "masked",
    "output_loss",
    "parts_of",
    "rebuilt",
    "row_count",
    "shapes_of",
    "total_weight",
    "weighted_mean",
    "zero_masked",
]
