"""Read a batch or a stream, and check each batch before any work is spent on it."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, guard, known
from natgrad.estimation.estimators import require_few_outputs
from natgrad.estimation.examples import COUPLED, as_one_example, separately
from natgrad.model import Batch, Model, as_batch, data_faults, map_rows, masked, row_count
from natgrad.operators.base import precise
from natgrad.sharding import automatically

_HOST_SLAB_BYTES = 2**25


class Request(NamedTuple):
    structure: str
    estimator: str
    chunk_size: int | None
    max_factor_size: int
    strict: bool


class Item(NamedTuple):
    model: Model
    batch: Batch
    first_row: int
    validity: Array  # 1, or NaN for a fault that a trace kept from raising


def read(request: Request, model: Model, params: PyTree, data: Any) -> Iterator[Item]:
    """The data's batches, checked. A coupled batch becomes one example, where the request allows that."""
    first_row, coupled, settled = 0, False, False
    may_couple = request.structure in ("dense", "implicit") and request.estimator == "exact"
    for batch in _batches(data):
        if request.estimator == "empirical" and batch.targets is None:
            raise ValueError('estimator="empirical" needs targets: pass Batch(inputs, targets).')
        faults = _faults(request, model, params, batch)
        if not settled:
            coupled, telling = _coupled(model, params, next(_slabs(batch)))
            settled = known(telling) is True
        if known(coupled) is None and may_couple:  # under a trace, go by what the jaxpr shows
            examples = separately(model, params, batch)
            coupled = True if examples is None or examples.reduces else coupled
        if known(coupled) and may_couple:
            whole, _, example = as_one_example(model, params, batch)
            yield Item(whole, example, first_row, guard(jnp.float32(1), faults))
        else:
            validity = guard(jnp.float32(1), faults | {COUPLED: coupled})
            for slab in _slabs(batch):
                yield Item(model, slab, first_row, validity)
                first_row += row_count(slab)
        settled = settled or (known(telling) is None and row_count(batch) > 1)


def _batches(data: Any) -> Iterator[Batch]:
    one = isinstance(data, tuple | np.ndarray | jax.Array | Mapping) or not isinstance(data, Iterable)
    batch = None
    for item in [data] if one else data:
        if isinstance(item, np.ndarray | jax.Array) and not one:
            raise TypeError(
                "A list is a stream of batches, but this one holds a bare array. For one batch, pass a tuple "
                "(inputs, targets) or a natgrad.Batch."
            )
        yield (batch := as_batch(item))
    if batch is None:
        raise ValueError("The data is empty: it has no rows. An iterator that was read before has none left.")


def _slabs(batch: Batch) -> Iterator[Batch]:
    """A batch in host memory, cut so that the device never holds all of a large one."""
    n = row_count(batch)
    size = sum(x.nbytes for x in jax.tree.leaves(batch.inputs) if isinstance(x, np.ndarray))
    step = n if size <= _HOST_SLAB_BYTES else max(1, n * _HOST_SLAB_BYTES // size)
    for start in range(0, n, step):
        yield batch if step == n else map_rows(lambda x, start=start: x[start : start + step], batch)  # type: ignore[misc]


@functools.partial(jax.jit, static_argnums=0)
def _faults(request: Request, model: Model, params: PyTree, batch: Batch) -> dict[str, Array]:
    def check(params: PyTree, batch: Batch) -> dict[str, Array]:
        outputs = model.outputs(params, batch)  # for its shape, so the compiler drops the work
        if request.estimator == "exact" and request.structure != "implicit":
            require_few_outputs(outputs.shape[1:])
        return data_faults(model.likelihood, outputs, batch)

    return automatically(check, params, batch)


@jax.jit
@precise
def _coupled(model: Model, params: PyTree, batch: Batch) -> tuple[Array, Array]:
    def measure(params: PyTree, batch: Batch) -> tuple[Array, Array]:
        examples = separately(model, params, batch)
        return (
            (jnp.array(True), jnp.array(True))
            if examples is None
            else examples.coupled(masked(batch, separate=True))
        )

    return automatically(measure, params, batch)
