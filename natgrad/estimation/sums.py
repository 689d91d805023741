"""A batch's sums for each explicit structure: one forward pass, and one backward pass a cotangent."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation import moments
from natgrad.estimation.chunks import default_chunk_size, over_chunks, total
from natgrad.estimation.estimators import cotangents
from natgrad.estimation.examples import PerExample
from natgrad.estimation.layers import Bases, Layer, LayerView
from natgrad.memory import require_room
from natgrad.model import Batch
from natgrad.operators import Dense, Diagonal, EigenKronecker, Kronecker, Operator
from natgrad.operators.base import pytree, static
from natgrad.operators.blocks import Block, Spectrum, assemble
from natgrad.operators.space import Space, sum_of_squares, working_dtype


@pytree
class Sums:
    """Sums over the examples of one part of an objective. They add leaf by leaf."""

    structure: str = static()
    space: Space = static()
    blocks: tuple[Block, ...] = static()
    swaps: tuple[tuple[bool, ...], ...] = static()
    count: Array
    layers: Any
    rest: Any


def operator_of(parts: Sequence[Sums], bases: Sequence[Bases] = ()) -> Operator:
    """The sum of the parts' means. A part with no weight adds nothing, and the count is the largest."""
    first, count = parts[0], functools.reduce(jnp.maximum, (sums.count for sums in parts))
    divisors = [jnp.where(sums.count == 0, 1, sums.count) for sums in parts]

    def total(trees: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *x: functools.reduce(jnp.add, map(jnp.divide, x, divisors)), *trees)

    space, blocks, rest = first.space, first.blocks, total([sums.rest for sums in parts])
    if first.structure == "dense":
        return Dense(space, count, rest)
    if first.structure == "kfac":
        factors = (
            moments.factors(
                [
                    (term, swapped, divisor)
                    for sums, divisor in zip(parts, divisors, strict=True)
                    for term, swapped in zip(sums.layers[i], sums.swaps[i], strict=True)
                ]
            )
            for i in range(len(blocks))
        )
        return Kronecker(space, count, blocks, tuple(factors), rest)
    squares = total([sums.layers for sums in parts])
    if first.structure == "diagonal":
        return Diagonal(space, count, tuple(assemble(blocks, squares, rest)))
    spectra = tuple(Spectrum(*basis, values) for basis, values in zip(bases, squares, strict=True))
    return EigenKronecker(space, count, blocks, spectra, rest)


def batch_sums(
    examples: PerExample,
    layers: Sequence[Layer],
    batch: Batch,
    *,
    structure: str,
    estimator: str,
    key: Array | None,
    first_row: Array | int = 0,
    chunk_size: int | None = None,
    bases: Sequence[Bases] = (),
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
        outputs, pull, seen = examples.backward(layers, chunk, rows)
        cotangent, passes = cotangents(estimator, examples.model.likelihood, outputs, chunk, rows, key)
        views = [LayerView(layer, seen, len(rows), dtype) for layer in layers]
        if structure == "kfac":
            statistics = [moments.factor_sums(view, chunk.weights) for view in views]
        else:
            statistics = list(map(moments.squared_gradients, views, bases or [(None, None)] * len(layers)))

        def one_pass(i: Array) -> tuple[Any, Any]:
            at_sites, gradients = pull(cotangent(i))
            if structure == "dense":
                matrix = examples.gradient_rows(gradients, len(rows))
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


def _numbers_per_example(examples: PerExample, layers: Sequence[Layer], structure: str) -> int:
    numbers = sum(examples.leaves[i].size for i in examples.loose(layers))
    for layer in layers:
        groups, rows, cols = layer.matrix.sizes
        numbers += sum(groups * s.positions * rows for s in layer.sites if s.kind == "convolution")
        numbers += groups * rows * cols * (structure != "kfac" and moments.builds_gradients(layer))
    return numbers
