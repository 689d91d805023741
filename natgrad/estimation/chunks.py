"""Sums over a batch, a few rows at a time, in one compiled loop."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree
from natgrad.estimation.examples import PerExample
from natgrad.model import Batch, map_rows, row_count

# All that a chunk computes, of which the compiler keeps a part. With less, its products are too small to be
# shared among a CPU's cores, or to fill a GPU.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**26, 2**30
SLICE_BYTES = 2**25  # of the inputs in host memory that go to the device at once


def slices_for_device(batch: Batch) -> Iterator[Batch]:
    """A batch in host memory, cut so that the device never holds all of a large one."""
    n = row_count(batch)
    size = sum(x.nbytes for x in jax.tree.leaves(batch.inputs) if isinstance(x, np.ndarray))
    step = n if size <= SLICE_BYTES else max(1, n * SLICE_BYTES // size)
    for start in range(0, n, step):
        yield batch if step == n else map_rows(lambda x, start=start: x[start : start + step], batch)  # type: ignore[misc]


def total(term: Callable[[Array], PyTree], count: int) -> PyTree:
    """term(0) + … + term(count − 1)."""
    if count == 1:
        return term(jnp.int32(0))
    term = jax.jit(term)  # so that finding its shapes and looping over it share one trace
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.int32(0)))
    return jax.lax.fori_loop(
        jnp.int32(0), jnp.int32(count), lambda i, x: jax.tree.map(jnp.add, x, term(i)), zeros
    )


def default_chunk_size(examples: PerExample, extra: int) -> int:
    """Rows that fit the budget, if each needs its activations and `extra` more numbers."""
    numbers = extra + sum(math.prod(value.shape) for value in examples.trace.values())
    budget = _CPU_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_BYTES
    # Every chunk reads the parameters and adds to sums of their size, so a large model needs large chunks.
    return max(1, max(budget // 4, 4 * examples.space.size) // max(numbers, 1)) * jax.device_count()


def over_chunks(
    function: Callable[[Batch, Array], Any], batch: Batch, first_row: Array | int, size: int
) -> Any:
    """The sum of `function(chunk, rows)`, where `rows` numbers a chunk's examples from `first_row`.

    Chunk i takes every k-th row from row i, so that a batch sharded over devices stays sharded.
    """
    n = row_count(batch)
    fewest, local = -(-n // size), n // math.gcd(n, jax.device_count())
    count = next((k for k in range(fewest, 2 * fewest) if local % k == 0), fewest)
    weights = jnp.ones(n, jnp.float32) if batch.weights is None else batch.weights
    batch = map_rows(jnp.asarray, batch._replace(weights=weights))
    if missing := -n % count:
        batch = map_rows(lambda x: jnp.concatenate([x, x[:missing]]), batch)
        batch = batch._replace(weights=batch.weights.at[n:].set(0))
    batch = map_rows(lambda x: x.reshape((n + missing) // count, count, *x.shape[1:]), batch)
    rows = jnp.int32(first_row) + count * jnp.arange(row_count(batch), dtype=jnp.int32)

    def term(i: Array) -> Any:
        return function(
            map_rows(lambda x: jax.lax.dynamic_index_in_dim(x, i, 1, keepdims=False), batch), rows + i
        )

    return total(term, count)
