"""A batch's sums for each explicit structure: one forward pass, and one backward pass a cotangent."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import is_float
from natgrad.estimation import moments
from natgrad.estimation.chunks import default_chunk_size, over_chunks, total
from natgrad.estimation.estimators import cotangents
from natgrad.estimation.examples import Examples
from natgrad.estimation.plan import Layer
from natgrad.memory import require_room
from natgrad.model import Batch
from natgrad.operators import Dense, Diagonal, EigenKronecker, Kronecker, Operator
from natgrad.operators.base import pytree, static
from natgrad.operators.blocks import Block, Spectrum, assemble
from natgrad.operators.space import Space, sum_of_squares, working_dtype


@pytree
class Sums:
    """Sums over examples. They add leaf by leaf, and `operator` divides by the total weight."""

    structure: str = static()
    space: Space = static()
    blocks: tuple[Block, ...] = static()
    swaps: tuple[tuple[bool, ...], ...] = static()
    count: Array
    parts: Any
    rest: Any

    def operator(self, bases: Sequence[moments.Bases] = ()) -> Operator:
        space, count = self.space, self.count
        if self.structure == "dense":
            return Dense(space, count, self.rest / count)
        rest = jax.tree.map(lambda x: x / count, self.rest)
        if self.structure == "kfac":
            factors = (
                moments.factors(p, swaps, count) for p, swaps in zip(self.parts, self.swaps, strict=True)
            )
            return Kronecker(space, count, self.blocks, tuple(factors), rest)
        squares = [part / count for part in self.parts]
        if self.structure == "diagonal":
            return Diagonal(space, count, tuple(assemble(self.blocks, squares, rest)))
        parts = tuple(Spectrum(*basis, values) for basis, values in zip(bases, squares, strict=True))
        return EigenKronecker(space, count, self.blocks, parts, rest)


def backward(
    examples: Examples, layers: Sequence[Layer], chunk: Batch, rows: Array
) -> tuple[Array, Callable[[Array], tuple[dict, dict[int, Array]]], dict]:
    """The chunk's outputs, a pullback, and the inputs of the layers' sites.

    The pullback gives each example's cotangent at every site, and its gradient for each leaf outside the
    layers. Both come from adding a zero there, one for each example.
    """
    trace, sites = examples.trace, [site for layer in layers for site in layer.sites]
    loose = {i: examples.leaves[i] for i in _loose(examples, layers)}

    def run(probes: dict, shifts: dict[int, Array], inputs: Any, row: Array) -> Any:
        leaves = [leaf + shifts[i] if i in shifts else leaf for i, leaf in enumerate(examples.leaves)]
        return trace.run(sites, probes, leaves, inputs, examples.context, row)

    def run_each(probes: dict, shifts: dict[int, Array]) -> tuple[Array, dict]:
        return jax.vmap(run)(probes, shifts, chunk.inputs, rows)

    shapes = {site.path: site.probe for site in sites}, loose
    probes, shifts = jax.tree.map(lambda x: jnp.zeros((len(rows), *x.shape), x.dtype), shapes)
    return jax.vjp(run_each, probes, shifts, has_aux=True)


def _loose(examples: Examples, layers: Sequence[Layer]) -> list[int]:
    """The leaves that are used, but not in a layer."""
    trace, taken = examples.trace, {leaf for layer in layers for leaf in layer.block.leaves}
    leaves = enumerate(examples.leaves)
    return [i for i, x in leaves if is_float(x) and i not in taken and (trace.sites[i] or trace.others[i])]


def gradient_rows(examples: Examples, gradients: dict[int, Array], size: int) -> Array:
    """Each example's gradient as a row, `[size, parameters]`."""
    dtype = working_dtype(examples.leaves)
    parts = [
        gradients[i].reshape(size, leaf.size).astype(dtype)
        if i in gradients
        else jnp.zeros((size, leaf.size), dtype)
        for i, leaf in enumerate(examples.leaves)
    ]
    return jnp.concatenate(parts, 1)


def batch_sums(
    examples: Examples,
    layers: Sequence[Layer],
    batch: Batch,
    *,
    structure: str,
    estimator: str,
    key: Array | None,
    first_row: Array | int = 0,
    chunk_size: int | None = None,
    bases: Sequence[moments.Bases] = (),
) -> Sums:
    """The sums over a masked batch. "ekfac" takes the `bases` of each layer, and "dense" takes no layers."""
    dtype = working_dtype(examples.leaves)
    blocks = tuple(layer.block for layer in layers)
    taken = {leaf for block in blocks for leaf in block.leaves}
    swaps = tuple(tuple(term.swapped for term in layer.terms) for layer in layers)
    if structure == "kfac":
        size = sum(math.prod(shape) for layer in layers for shape in layer.factor_shapes) * dtype.itemsize
        require_room(
            "The set of Kronecker factors", size, 'Lower max_factor_size, or use structure="diagonal".'
        )

    def chunk_sums(chunk: Batch, rows: Array) -> Sums:
        outputs, pull, seen = backward(examples, layers, chunk, rows)
        cotangent, passes = cotangents(estimator, examples.model.likelihood, outputs, chunk, rows, key)
        if structure == "kfac":
            statistics = [moments.factor_sums(layer, seen, chunk.weights, dtype) for layer in layers]
        else:
            pairs = zip(layers, bases or [(None, None)] * len(layers), strict=True)
            statistics = [
                moments.squared_gradients(layer, seen, len(rows), basis, dtype) for layer, basis in pairs
            ]

        def one_pass(i: Array) -> tuple[Any, Any]:
            at_sites, gradients = pull(cotangent(i))
            if structure == "dense":
                matrix = gradient_rows(examples, gradients, len(rows))
                return (), matrix.T @ matrix
            squares = {i: sum_of_squares(g.astype(dtype)) for i, g in gradients.items()}
            return [statistic.each(at_sites) for statistic in statistics], squares

        parts, rest = total(one_pass, passes)
        if structure != "dense":
            shapes = enumerate(examples.space.shapes)
            rest = tuple(None if i in taken else rest.get(i, jnp.zeros(shape, dtype)) for i, shape in shapes)
        parts = tuple(statistic.finish(part) for statistic, part in zip(statistics, parts, strict=True))
        return Sums(structure, examples.space, blocks, swaps, chunk.weights.astype(dtype).sum(), parts, rest)

    size = chunk_size or default_chunk_size(examples, _numbers_per_example(examples, layers, structure))
    return over_chunks(chunk_sums, batch, first_row, size)


def _numbers_per_example(examples: Examples, layers: Sequence[Layer], structure: str) -> int:
    numbers = sum(examples.leaves[i].size for i in _loose(examples, layers))
    for layer in layers:
        groups, rows, cols = layer.block.sizes
        numbers += sum(groups * s.positions * rows for s in layer.sites if s.kind == "convolution")
        numbers += groups * rows * cols * (structure != "kfac" and moments.builds_gradients(layer))
    return numbers
