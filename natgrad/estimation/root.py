"""The root R = √(w / Σ w)·SᵀJ of a batch's Fisher F = RᵀR, as a stored matrix, whole or sketched."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.estimation.estimators import transposed_root, weighted_root
from natgrad.estimation.in_step import TracedPart
from natgrad.estimation.jacobian import Jacobian, divisor
from natgrad.model import Batch, information_weights, map_rows, row_count

_CHUNK_ENTRIES = 2**18  # of the gradients that are formed at once, which then stay in a processor's cache
_LARGEST_CHUNK_ENTRIES = 2**26  # which an accelerator takes
_LEAST_CHUNK = 16  # rows, under which products with the weights run slowly


@dataclass(frozen=True)
class Sketch:
    """Ω, `[parameters, width]`, in which parameter i follows coordinate i mod `width`, times `signs[i]`.

    With random signs the mean of ΩΩᵀ is I. With signs of 1 and the full width, Ω is I itself. A parameter
    whose sign is 0 takes no part.
    """

    signs: Array
    width: int

    @property
    def folds(self) -> float:
        """How many parameters follow each coordinate, and so |Ω·x|² over |x|²."""
        return len(self.signs) / self.width

    def reduce(self, rows: Array) -> Array:
        """rows·Ω."""
        padded = jnp.pad(rows * self.signs[None], [(0, 0), (0, -len(self.signs) % self.width)])
        return padded.reshape(len(rows), -1, self.width).sum(1)

    def expand(self, x: Array) -> Array:
        """Ω·x."""
        return self.signs * jnp.resize(x.astype(self.signs.dtype), self.signs.shape)


class Root(NamedTuple):
    """R·Ω for all parts of an objective, one below the other. A part's rows run as its outputs do."""

    matrix: Array
    outputs: list[Array]  # each part's, which come with the rows at no cost
    traces: Array  # each part's sum of squares


def root_of(parts: Sequence[TracedPart], sketch: Sketch) -> Root:
    """The matrix is filled in place, a few rows at a time, since it may take most of the memory."""
    sizes = [math.prod(part.outputs.shape) for part in parts]
    matrix = jnp.zeros((sum(sizes), sketch.width), sketch.signs.dtype)
    outputs, traces = [], []
    for part, first in zip(parts, itertools.accumulate(sizes, initial=0), strict=False):
        # An example that is taken alone draws other noise than it does in its batch.
        alone = part.separate and not part.examples.keys
        each = math.prod(part.outputs.shape[1:])
        few_outputs = each <= sketch.width and each * len(sketch.signs) <= _LARGEST_CHUNK_ENTRIES
        fill = _by_examples if alone and few_outputs else _by_products
        matrix, own, trace = fill(part, sketch, matrix, first)
        outputs.append(own)
        traces.append(trace)
    return Root(matrix, outputs, jnp.stack(traces))


def residuals_of(part: TracedPart, outputs: Array) -> Array:
    """For a Gaussian part, √(w / Σ w)·(outputs − targets) / scale as a vector, whose Jacobian is R."""
    batch = part.batch
    with jax.numpy_dtype_promotion("standard"):
        errors = (outputs - batch.targets).astype(outputs.dtype)
    root = transposed_root(part.model.likelihood, outputs, batch.weights, errors)
    return root.ravel() / jnp.sqrt(divisor(batch, root.dtype))


def _by_examples(part: TracedPart, sketch: Sketch, matrix: Array, first: int) -> tuple[Array, Array, Array]:
    """From each example's gradients, with one backward pass for each output of an example."""
    examples, batch, each = part.examples, part.rows, math.prod(part.outputs.shape[1:])
    count, scale = row_count(batch), divisor(batch, matrix.dtype) ** -0.5
    size = _chunk_size(count, each * examples.space.size)

    def of_example(row: Batch) -> tuple[Array, Array]:
        function, floats = examples.of_floats(
            lambda leaves: examples.one(leaves, batch.context, row.inputs, jnp.int32(0))[None]
        )
        (outputs, pull), alone = jax.vjp(function, floats), map_rows(lambda x: x[None], row)
        weights = information_weights(part.model.likelihood, outputs, alone)

        def gradient(unit: Array) -> Array:
            (gradients,) = pull(
                weighted_root(part.model.likelihood, outputs, weights, unit.reshape(outputs.shape))
            )
            return examples.gradient_rows(gradients, 1)[0]

        return examples.mapped(gradient, jnp.eye(each, dtype=outputs.dtype)), outputs[0]

    def fill(start: Array, filled: tuple[Array, ...]) -> tuple[Array, ...]:
        chunk = map_rows(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), batch)
        rows, outputs = examples.mapped(of_example, chunk._replace(context=None))
        rows = scale * sketch.reduce(rows.reshape(size * each, -1))
        pieces = zip(
            filled,
            (rows, outputs, (rows**2).sum(1)),
            (first + each * start, start, each * start),
            strict=True,
        )
        return tuple(jax.lax.dynamic_update_slice_in_dim(*piece, axis=0) for piece in pieces)

    empty = matrix, jnp.zeros_like(part.outputs), jnp.zeros(count * each, matrix.dtype)
    matrix, outputs, squares = _in_chunks(fill, count, size, empty)
    return matrix, outputs, squares @ jnp.ones_like(squares)


def _by_products(part: TracedPart, sketch: Sketch, matrix: Array, first: int) -> tuple[Array, Array, Array]:
    """From passes over the whole batch: forward ones for the columns, or backward ones if rows are fewer."""
    jacobian, examples, outputs = Jacobian(part, part.batch), part.examples, math.prod(part.outputs.shape)

    def product(x: Array) -> Array:
        return jacobian.whitened(jacobian.push(examples.space.unravel(sketch.expand(x)))).ravel()

    def transposed(y: Array) -> Array:
        return jax.vjp(product, jnp.zeros(sketch.width, matrix.dtype))[1](y)[0]

    forward, count = sketch.width <= outputs, min(sketch.width, outputs)
    size = min(count, _LEAST_CHUNK)  # a pass holds the activations of the whole batch

    def fill(start: Array, matrix: Array) -> Array:
        units = jax.nn.one_hot(start + jnp.arange(size, dtype=jnp.int32), count, dtype=matrix.dtype)
        if forward:
            return jax.lax.dynamic_update_slice(
                matrix, examples.mapped(product, units).T, (jnp.int32(first), start)
            )
        return jax.lax.dynamic_update_slice_in_dim(
            matrix, examples.mapped(transposed, units), first + start, 0
        )

    matrix = _in_chunks(fill, count, size, matrix)
    return matrix, jacobian.outputs, jnp.sum(matrix[first : first + outputs] ** 2)


def _chunk_size(count: int, entries: int) -> int:
    """How many of `count` items to take at once, if each needs room for so many `entries`."""
    most = max(_LARGEST_CHUNK_ENTRIES // entries, 1)
    if jax.default_backend() == "cpu":
        most = min(most, max(_CHUNK_ENTRIES // entries, _LEAST_CHUNK))
    return math.ceil(count / math.ceil(count / most))


def _in_chunks(fill: Callable[[Array, Any], Any], count: int, size: int, filled: Any) -> Any:
    """`fill(start, filled)` for each chunk. The last overlaps the one before, so that all have one size."""
    starts = jnp.asarray(np.minimum(np.arange(0, count, size), count - size), jnp.int32)
    return jax.lax.scan(lambda filled, start: (fill(start, filled), None), filled, starts)[0]
