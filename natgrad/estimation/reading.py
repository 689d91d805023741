"""Read a batch or a stream, and check each batch before any work is spent on it."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import NotFinite, PyTree, guard, known
from natgrad.estimation.audit import Audit
from natgrad.estimation.chunks import slices_for_device
from natgrad.estimation.closures import retraced
from natgrad.estimation.estimators import require_few_outputs
from natgrad.estimation.examples import as_one_example
from natgrad.model import Batch, Model, Objective, Part, as_data, data_faults, parts_of, row_count, shapes_of
from natgrad.sharding import auto_sharded

NO_WEIGHT = "All weights are zero, so there is nothing to average. Give some row a positive weight."
NOT_FINITE = NotFinite(
    "The Fisher is not finite. Look for NaN or infinity in the inputs or the parameters, or for outputs that "
    "overflow. A row of weight 0 is ignored, whatever it holds."
)
_SINGLE_ROWS = (
    "The examples are coupled, as under BatchNorm in training mode, but every batch has only one row, so the "
    "model sees no batch. Pass the batches that it trains on, or evaluate with running statistics."
)
_CHANGED = (
    "What the model closes over changed while the stream was read, but it is read once for all batches. Pass "
    "what changes as each batch's `context`, or call natgrad once for each value."
)


class Request(NamedTuple):
    """The options of `fisher`."""

    structure: str
    estimator: str
    chunk_size: int | None
    max_factor_size: int
    strict: bool

    @property
    def takes_whole_batches(self) -> bool:
        return self.structure in ("dense", "implicit") and self.estimator == "exact"


class CheckedRows(NamedTuple):
    """Rows of one part of the objective, whose examples are separate."""

    model: Model
    batch: Batch
    first_row: int
    validity: Array  # 1; NaN for a fault that a trace kept from raising; 0 where the part has no rows left


def read(
    request: Request, model: Objective, params: PyTree, data: Any, models: dict[tuple, Objective]
) -> Iterator[tuple[CheckedRows, ...]]:
    """The data, checked, in pieces that each have rows for every part of the objective.

    `models` is for `retraced_batches`.
    """
    readers: dict[str, _Reader] = {}
    for current, batch in retraced_batches(model, params, data, models):
        each = []
        for part in parts_of(current, batch):
            if part.name not in readers:
                readers[part.name] = _Reader(request, Audit(part.model, params, request.max_factor_size))
            each.append(readers[part.name].items(part))
        for items in itertools.zip_longest(*each):
            yield tuple(
                x or own[-1]._replace(validity=jnp.float32(0)) for x, own in zip(items, each, strict=True)
            )
    if any(reader.coupled and reader.most_rows == 1 for reader in readers.values()):
        raise ValueError(_SINGLE_ROWS)


class _Reader:
    """Reads one part's batches. A coupled batch becomes one example, where the request allows that."""

    def __init__(self, request: Request, audit: Audit) -> None:
        self.request, self.audit = request, audit
        self.first_row, self.most_rows, self.coupled = 0, 0, False

    def items(self, part: Part) -> list[CheckedRows]:
        request, params, (name, model, batch) = self.request, self.audit.params, part
        if request.estimator == "empirical" and batch.targets is None:
            raise ValueError(f'estimator="empirical" needs targets{name}: pass Batch(inputs, targets).')
        faults, coupling = _faults(request, name, model, params, batch), self.audit.faults(batch)
        self.most_rows = max(self.most_rows, row_count(batch))
        self.coupled = any(map(known, coupling.values()))
        # Under a trace nothing can be measured, so only the jaxpr can vouch for separate rows.
        hidden = None in map(known, coupling.values()) and not self.audit.survey(batch).proven
        if request.takes_whole_batches and (self.coupled or hidden):
            whole, example = as_one_example(model, batch)
            return [CheckedRows(whole, example, self.first_row, guard(jnp.float32(1), faults))]
        validity, items = guard(jnp.float32(1), faults | coupling), []
        for piece in slices_for_device(batch):
            items.append(CheckedRows(model, piece, self.first_row, validity))
            self.first_row += row_count(piece)
        return items


def is_stream(data: Any) -> bool:
    """Whether `data` holds batches, and is not one itself."""
    return isinstance(data, Iterable) and not isinstance(data, tuple | np.ndarray | jax.Array | Mapping)


def retraced_batches(
    model: Objective, params: PyTree, data: Any, models: dict[tuple, Objective] | None = None
) -> Iterator[tuple[Objective, Any]]:
    """Each batch of a stream, or the one that `data` is, after the model as `retraced` for it.

    That takes one trace for each shape, which `models` can keep for a second reading. A loader runs the
    user's code between batches, so one more trace at its end checks that the model has stayed the same.
    """
    one = not is_stream(data)
    models, count = {} if models is None else models, 0
    for count, item in enumerate([data] if one else data, 1):
        if isinstance(item, np.ndarray | jax.Array) and not one:
            raise TypeError(
                "A list is a stream of batches, but this one holds a bare array. For one batch, pass a tuple "
                "(inputs, targets) or a natgrad.Batch."
            )
        batch = as_data(model, item)
        leaves, structure = jax.tree.flatten(batch)
        if (types := (structure, *map(jax.typeof, leaves))) not in models:
            models[types] = retraced(model, params, batch)
        if count == 1:
            first, shapes = models[types], shapes_of(batch)
        yield models[types], batch
    if count == 0:
        raise ValueError("The data is empty: it has no rows. An iterator that was read before has none left.")
    if count > 1 and not isinstance(data, list) and retraced(model, params, shapes) != first:
        raise ValueError(_CHANGED)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _faults(request: Request, name: str, model: Model, params: PyTree, batch: Batch) -> dict[str, Array]:
    def check(params: PyTree, batch: Batch) -> dict[str, Array]:
        outputs = model.outputs(params, batch)  # for its shape, so the compiler drops the work
        if request.estimator != "empirical":
            model.likelihood.multiplicity(batch.targets)  # which raises if it needs targets that are missing
        if request.estimator == "exact":
            model.likelihood.root(outputs, outputs)  # which says what to pass, if there is none
        if request.estimator == "exact" and request.structure != "implicit":
            require_few_outputs(outputs.shape[1:])
        return data_faults(model.likelihood, outputs, batch, name)

    return auto_sharded(check, params, batch)
