"""The formula of each explicit structure, as sums over the examples.

An estimator gives each example some output cotangents c, and so gradients d = Jᵀc. For a layer with inputs a
and cotangents g at positions p, that gradient is d = Σₚ aₚ·gₚᵀ. With the weights folded into c:

    dense      F = Σ d·dᵀ / Σ w
    diagonal   F = Σ d² / Σ w, entry by entry
    K-FAC      F = A ⊗ G for each layer, where A = Σ ω·a·aᵀ / Σ ω and G = Σ g·gᵀ / Σ w
    EKFAC      F = (U ⊗ V)·Λ·(U ⊗ V)ᵀ, for the eigenvectors U of A and V of G, and Λ = Σ (Uᵀ·d·V)² / Σ w

Both a and g are arrays `[examples, groups, positions, n]`, and ω weighs the positions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation.chunks import default_chunk_size, over_chunks, total
from natgrad.estimation.estimators import cotangents
from natgrad.estimation.examples import PerExample
from natgrad.estimation.layers import Bases, Cotangents, Layer, LayerValues, Term, contract, rotated, scatter
from natgrad.memory import require_room
from natgrad.model import Batch
from natgrad.operators import Dense, Diagonal, EigenKronecker, Kronecker, Operator
from natgrad.operators.blocks import (
    Block,
    Factors,
    Spectrum,
    assemble,
    from_partial_traces,
    partial_traces_of,
    times,
)
from natgrad.operators.pytrees import pytree, static
from natgrad.operators.space import Space, sum_of_squares, working_dtype

_FEW_POSITIONS = 4  # up to this many, a sum over their pairs is cheaper than each example's gradient


@pytree
class Sums:
    """Sums over the examples of one part of an objective. They add leaf by leaf.

    Attributes:
        swaps: For each block, whether each of its terms reads it transposed.
        count: Σ w.
        layers: The sums for each block.
        rest: Those for the leaves outside the blocks, or the dense matrix.
    """

    structure: str = static()
    space: Space = static()
    blocks: tuple[Block, ...] = static()
    swaps: tuple[tuple[bool, ...], ...] = static()
    count: Array
    layers: Any
    rest: Any


class Statistic(NamedTuple):
    """A sum in two steps: `each` is added up over an estimator's cotangents, then `finish` runs once."""

    each: Callable[[Any], Any]
    finish: Callable[[Any], Any] = lambda sums: sums


class FactorSums(NamedTuple):
    """Σ ω·a·aᵀ, Σ ω and Σ g·gᵀ for each group."""

    inputs: Array
    positions: Array
    cotangents: Array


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
    """The sums over a masked batch, from one forward pass and one backward pass for each cotangent.

    "ekfac" takes the `bases` of each layer, and "dense" takes no layers.
    """
    dtype = working_dtype(examples.leaves)
    blocks = tuple(layer.block for layer in layers)
    swaps = tuple(tuple(term.swapped for term in layer.terms) for layer in layers)
    if structure == "kfac":
        size = sum(math.prod(shape) for layer in layers for shape in layer.factor_shapes) * dtype.itemsize
        require_room(
            "The set of Kronecker factors", size, 'Lower max_factor_size, or use structure="diagonal".'
        )

    def chunk_sums(chunk: Batch, rows: Array) -> Sums:
        outputs, pull, seen = examples.backward(layers, chunk, rows)
        cotangent, passes = cotangents(estimator, examples.model.likelihood, outputs, chunk, rows, key)
        by_layer = [LayerValues(layer, seen, len(rows), dtype) for layer in layers]
        if structure == "kfac":
            in_layers = [_kronecker_factors(values, chunk.weights) for values in by_layer]
        else:
            in_layers = list(map(_squared_gradients, by_layer, bases or [(None, None)] * len(layers)))
        outside = _dense(examples, len(rows)) if structure == "dense" else _diagonal(examples, blocks)

        def one_pass(i: Array) -> tuple[Any, Any]:
            at_sites, gradients = pull(cotangent(i))
            return [statistic.each(at_sites) for statistic in in_layers], outside.each(gradients)

        parts, rest = total(one_pass, passes)
        parts = tuple(statistic.finish(part) for statistic, part in zip(in_layers, parts, strict=True))
        count = chunk.weights.astype(dtype).sum()
        return Sums(structure, examples.space, blocks, swaps, count, parts, outside.finish(rest))

    size = chunk_size or default_chunk_size(examples, _numbers_per_example(examples, layers, structure))
    return over_chunks(chunk_sums, batch, first_row, size)


def operator_of(parts: Sequence[Sums], bases: Sequence[Bases] = ()) -> Operator:
    """The sum of the parts' means. A part with no weight adds nothing, and the count is the largest."""
    first, count = parts[0], functools.reduce(jnp.maximum, (sums.count for sums in parts))
    divisors = [jnp.where(sums.count == 0, 1, sums.count) for sums in parts]

    def mean(trees: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *x: functools.reduce(jnp.add, map(jnp.divide, x, divisors)), *trees)

    def terms_of(block: int) -> list[tuple[FactorSums, bool, Array]]:
        return [
            (term, swapped, divisor)
            for sums, divisor in zip(parts, divisors, strict=True)
            for term, swapped in zip(sums.layers[block], sums.swaps[block], strict=True)
        ]

    space, blocks, rest = first.space, first.blocks, mean([sums.rest for sums in parts])
    if first.structure == "dense":
        return Dense(space, count, rest)
    if first.structure == "kfac":
        factors = tuple(_mean_factors(terms_of(i)) for i in range(len(blocks)))
        return Kronecker(space, count, blocks, factors, rest)
    squares = mean([sums.layers for sums in parts])
    if first.structure == "diagonal":
        return Diagonal(space, count, tuple(assemble(blocks, squares, rest)))
    if first.structure == "ekfac":
        spectra = tuple(Spectrum(*basis, values) for basis, values in zip(bases, squares, strict=True))
        return EigenKronecker(space, count, blocks, spectra, rest)
    raise ValueError(f"No operator is built for the structure {first.structure!r}.")


def _dense(examples: PerExample, size: int) -> Statistic:
    """Σ d·dᵀ over `size` examples."""

    def each(gradients: dict[int, Array]) -> Array:
        d = examples.gradient_rows(gradients, size)
        return d.T @ d

    return Statistic(each)


def _diagonal(examples: PerExample, blocks: Sequence[Block]) -> Statistic:
    """Σ d² for each leaf outside the blocks, and None for the others."""
    dtype, taken = working_dtype(examples.leaves), {leaf for block in blocks for leaf in block.leaves}

    def each(gradients: dict[int, Array]) -> dict[int, Array]:
        return {i: sum_of_squares(d.astype(dtype)) for i, d in gradients.items()}

    def finish(squares: dict[int, Array]) -> tuple[Array | None, ...]:
        shapes = enumerate(examples.space.shapes)
        return tuple(None if i in taken else squares.get(i, jnp.zeros(shape, dtype)) for i, shape in shapes)

    return Statistic(each, finish)


def _kronecker_factors(values: LayerValues, weights: Array) -> Statistic:
    """K-FAC: Σ ω·a·aᵀ and Σ g·gᵀ over examples and positions, for each of the layer's terms."""
    layer, (groups, rows, _) = values.layer, values.layer.matrix.sizes

    def second_moment(x: Array, full: bool) -> Array:
        return contract(x, x) if full else (x**2).sum((0, 2))

    def each(at_sites: Cotangents) -> Any:
        gs = [values.cotangents(term, at_sites) for term in layer.terms]
        return [
            (second_moment(g, layer.full[not term.swapped]), jnp.abs(g).sum(-1) if weights.ndim > 1 else None)
            for term, g in zip(layer.terms, gs, strict=True)
        ]

    def finish(sums: Any) -> list[FactorSums]:
        result = []
        for term, (g_sum, g_size) in zip(layer.terms, sums, strict=True):
            a, omega = values.inputs(term), _position_weights(term, weights.astype(values.dtype), g_size)
            omega = jnp.broadcast_to(omega, a.shape[:3])
            if not (present := term.presence(groups)).all():
                omega = jnp.where(present[None], omega, 0)
            if a.ndim == 3:
                a_sum = scatter(a, omega, rows)
            else:
                a_sum = second_moment(jnp.sqrt(omega)[..., None] * a, layer.full[term.swapped])
            result.append(FactorSums(a_sum, omega.sum((0, 2)), g_sum))
        return [_by_column(x, values.mask()) for x in result] if layer.masked else result

    return Statistic(each, finish)


def _by_column(sums: FactorSums, mask: Array) -> FactorSums:
    """The column with mask m has the inputs m ∘ a, and one entry of g."""
    cols = sums.cotangents.shape[1]
    inputs = sums.inputs.repeat(cols, 0)
    inputs *= mask**2 if inputs.ndim == 2 else mask[:, :, None] * mask[:, None]
    return FactorSums(inputs, sums.positions.repeat(cols), sums.cotangents.reshape(-1, 1))


def _position_weights(term: Term, weights: Array, g_size: Array | None) -> Array:
    """An example's weight or, where a site has one position a token, the token's.

    A masked position counts, with the example's mean weight, just if a gradient reaches it, as one does
    through attention to a prompt.
    """
    if g_size is None:
        return weights[:, None, None]
    weights = weights.reshape(len(weights), 1, -1)
    mean = weights.sum(-1, keepdims=True) / jnp.maximum((weights > 0).sum(-1, keepdims=True), 1).astype(
        weights.dtype
    )
    unmasked = jnp.where((weights > 0).all(-1, keepdims=True), mean, 0)
    own = [weights if n == weights.shape[-1] else unmasked.repeat(n, -1) for n in term.positions]
    omega = jnp.concatenate(own, -1)
    return jnp.where((omega == 0) & (g_size > 0), mean, omega)


def _mean_factors(terms: Sequence[tuple[FactorSums, bool, Array]]) -> Factors:
    """A = Σ ω·a·aᵀ / Σ ω and G = Σ g·gᵀ / Σ w, from each term's sums, whether it is swapped, and its Σ w.

    Several terms, from a weight that is read both ways round or by several parts of the objective, merge
    into the product with the partial traces of their sum.
    """
    products = []
    for sums, swapped, count in terms:
        a, g = (
            times(1 / jnp.where(sums.positions == 0, 1, sums.positions), sums.inputs),
            sums.cotangents / count,
        )
        products.append(Factors(g, a) if swapped else Factors(a, g))
    return (
        products[0] if len(products) == 1 else from_partial_traces([partial_traces_of(*p) for p in products])
    )


def _squared_gradients(values: LayerValues, bases: Bases) -> Statistic:
    """The diagonal and EKFAC: Σ over examples of (Σₚ aₚ·gₚᵀ)², entry by entry.

    The diagonal has no `bases`. For EKFAC, a and g are first rotated into the eigenvectors of A and G.
    """
    layer = values.layer
    if not layer.terms:
        return Statistic(lambda _: (), lambda _: jnp.zeros(layer.block.sizes, values.dtype))
    if _builds_gradients(layer):
        return Statistic(lambda at_sites: sum_of_squares(values.gradients(at_sites, bases)))
    (term,) = layer.terms
    a = rotated(values.inputs(term), bases[term.swapped])

    def g(at_sites: Cotangents) -> Array:
        return rotated(values.cotangents(term, at_sites), bases[not term.swapped])

    def pairs(x: Array) -> Array:
        return (x[:, :, :, None] * x[:, :, None]).reshape(*x.shape[:2], -1, x.shape[-1])

    def over_pairs(sums: Array) -> Array:
        """(Σₚ aₚgₚ)² = Σₚ Σq (aₚaq)(gₚgq), which is (a²)ᵀ(g²) with no sharing."""
        squares = jnp.maximum(contract(pairs(a), sums), 0)
        return squares.mT if term.swapped else squares

    if a.ndim == 4:
        return Statistic(lambda at_sites: pairs(g(at_sites)), over_pairs)
    # A lookup touches few rows. Within an example, add up the positions that read the same one.
    rows = jnp.sort(a, -1)
    slots = jax.vmap(jax.vmap(jnp.searchsorted))(rows, a)
    by_row = jax.vmap(lambda slot, g: scatter(slot[None], g[None], a.shape[2]))
    height = layer.block.sizes[1]
    return Statistic(
        lambda at_sites: by_row(slots, g(at_sites)) ** 2, lambda sums: scatter(rows, sums, height)
    )


def _builds_gradients(layer: Layer) -> bool:
    """Whether the layer's diagonal needs each example's gradient, as when many positions share it."""
    if layer.masked or len(layer.terms) != 1:
        return bool(layer.terms)
    return layer.sites[0].kind != "lookup" and sum(layer.terms[0].positions) > _FEW_POSITIONS


def _numbers_per_example(examples: PerExample, layers: Sequence[Layer], structure: str) -> int:
    """What an example holds beside its activations: gradients, and the patches of convolutions."""
    numbers = sum(examples.leaves[i].size for i in examples.outside(layers))
    for layer in layers:
        groups, rows, cols = layer.matrix.sizes
        numbers += sum(groups * s.positions * rows for s in layer.sites if s.kind == "convolution")
        numbers += groups * rows * cols * (structure != "kfac" and _builds_gradients(layer))
    return numbers
