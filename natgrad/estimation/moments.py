"""One layer's sums over a chunk, from its inputs a and its cotangents g, `[examples, groups, positions, n]`.

An estimator has several cotangents for one input. So each statistic comes in two parts: `each` is summed
over the cotangents, and `finish` does whatever can wait until after that sum.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation.plan import Layer, Term
from natgrad.operators.blocks import Factors, from_partial_traces, partial_traces_of, times
from natgrad.operators.space import sum_of_squares
from natgrad.tracing.interpreter import Path

Cotangents = Mapping[Path, Array]
Bases = tuple[Array | None, Array | None]
_FEW_POSITIONS = 4


class Statistic(NamedTuple):
    each: Callable[[Cotangents], Any]
    finish: Callable[[Any], Any]


def _inputs(layer: Layer, term: Term, seen: Mapping[Path, list[Array]], size: int, dtype: Any) -> Array:
    """Every use is more positions. A lookup's inputs are row numbers, with no last axis."""
    a = jnp.concatenate([jax.vmap(s.inputs, axis_size=size)(*seen[s.path]) for s in term.sites], 2)
    if a.ndim == 3:
        return a
    a = a.astype(dtype)
    return a if layer.block.bias is None else jnp.concatenate([a, jnp.ones_like(a[..., :1])], -1)


def _cotangents(term: Term, cotangents: Cotangents, dtype: Any) -> Array:
    return jnp.concatenate([jax.vmap(s.cotangents)(cotangents[s.path]) for s in term.sites], 2).astype(dtype)


def _contract(x: Array, y: Array) -> Array:
    """Σ x·yᵀ over examples and positions."""
    if x.shape[1] == 1:  # a plain matrix product is faster than a batch of one
        return (x.reshape(-1, x.shape[-1]).T @ y.reshape(-1, y.shape[-1]))[None]
    return jnp.einsum("bgpi,bgpo->gio", x, y)


def _scatter(rows: Array, values: Array, size: int) -> Array:
    """Sum `values[b, g, p]` into row `rows[b, g, p]` of group g."""
    groups = jnp.arange(rows.shape[1])[None, :, None]
    return (
        jnp.zeros((rows.shape[1], size, *values.shape[3:]), values.dtype)
        .at[groups, rows]
        .add(values, mode="drop")
    )


def factor_sums(layer: Layer, seen: Mapping[Path, list[Array]], weights: Array, dtype: Any) -> Statistic:
    """For each term: Σ ω·a·aᵀ, Σ ω and Σ g·gᵀ, where ω weighs the positions."""

    def sides(term: Term) -> tuple[bool, bool]:
        return layer.full[::-1] if term.swapped else layer.full

    def second_moment(x: Array, full: bool) -> Array:
        return _contract(x, x) if full else (x**2).sum((0, 2))

    def each(cotangents: Cotangents) -> Any:
        gs = [_cotangents(term, cotangents, dtype) for term in layer.terms]
        return [
            (second_moment(g, sides(term)[1]), jnp.abs(g).sum(-1) if weights.ndim > 1 else None)
            for term, g in zip(layer.terms, gs, strict=True)
        ]

    def finish(sums: Any) -> Any:
        result = []
        for term, (g_sum, reach) in zip(layer.terms, sums, strict=True):
            a = _inputs(layer, term, seen, len(weights), dtype)
            omega = jnp.broadcast_to(_position_weights(term, weights.astype(dtype), reach), a.shape[:3])
            if a.ndim == 3:
                a_sum = _scatter(a, omega, layer.block.sizes[1])
            else:
                a_sum = second_moment(jnp.sqrt(omega)[..., None] * a, sides(term)[0])
            result.append((a_sum, omega.sum((0, 2)), g_sum))
        return result

    return Statistic(each, finish)


def _position_weights(term: Term, weights: Array, reach: Array | None) -> Array:
    """An example's weight or, where a site has one position a token, the token's.

    A masked position counts, with the example's mean weight, just if a gradient reaches it, as one does
    through attention to a prompt.
    """
    if reach is None:
        return weights[:, None, None]
    weights = weights.reshape(len(weights), 1, -1)
    mean = weights.sum(-1, keepdims=True) / jnp.maximum((weights > 0).sum(-1, keepdims=True), 1).astype(
        weights.dtype
    )
    unmasked = jnp.where((weights > 0).all(-1, keepdims=True), mean, 0)
    own = [
        weights if s.positions == weights.shape[-1] else unmasked.repeat(s.positions, -1) for s in term.sites
    ]
    omega = jnp.concatenate(own, -1)
    return jnp.where((omega == 0) & (reach > 0), mean, omega)


def factors(sums: list[tuple[Array, Array, Array]], swaps: tuple[bool, ...], count: Array) -> Factors:
    """A = Σ ω·a·aᵀ / Σ ω and G = Σ g·gᵀ / Σ w. A weight read both ways round merges its two products."""
    pairs = [Factors(times(1 / jnp.where(omega == 0, 1, omega), a), g / count) for a, omega, g in sums]
    if len(pairs) == 1:
        return pairs[0]
    return from_partial_traces(
        [partial_traces_of(*(p[::-1] if swap else p)) for p, swap in zip(pairs, swaps, strict=True)]
    )


def squared_gradients(
    layer: Layer, seen: Mapping[Path, list[Array]], size: int, bases: Bases, dtype: Any
) -> Statistic:
    """Σ over examples of (Σₚ aₚ·gₚᵀ)², entry by entry, in the given bases of the rows and the columns."""

    def rotated(x: Array, side: int) -> Array:
        return x if bases[side] is None else jnp.einsum("bgpi,gij->bgpj", x, bases[side])

    inputs = [rotated(_inputs(layer, term, seen, size, dtype), int(term.swapped)) for term in layer.terms]
    height = layer.block.sizes[1]

    def outputs(cotangents: Cotangents) -> list[Array]:
        return [rotated(_cotangents(term, cotangents, dtype), 1 - term.swapped) for term in layer.terms]

    def pairs(x: Array) -> Array:
        return (x[:, :, :, None] * x[:, :, None]).reshape(*x.shape[:2], -1, x.shape[-1])

    def gradient(term: Term, a: Array, g: Array) -> Array:
        if a.ndim == 3:
            return jax.vmap(lambda rows, values: _scatter(rows[None], values[None], height))(a, g)
        return jnp.einsum("bgpi,bgpo->bgoi" if term.swapped else "bgpi,bgpo->bgio", a, g)

    def in_general(cotangents: Cotangents) -> Array:
        return sum_of_squares(jnp.asarray(sum(map(gradient, layer.terms, inputs, outputs(cotangents)))))

    if builds_gradients(layer):
        return Statistic(in_general, lambda sums: sums)
    (a,) = inputs
    if a.ndim == 4:  # (Σₚ aₚgₚ)² = Σₚ Σq (aₚaq)(gₚgq), which is (a²)ᵀ(g²) with no sharing
        return Statistic(
            lambda c: pairs(outputs(c)[0]), lambda sums: jnp.maximum(_contract(pairs(a), sums), 0)
        )
    # A lookup touches few rows. Within an example, add up the positions that read the same one.
    rows = jnp.sort(a, -1)
    slots = jax.vmap(jax.vmap(jnp.searchsorted))(rows, a)
    by_row = jax.vmap(lambda slot, g: _scatter(slot[None], g[None], a.shape[2]))
    return Statistic(lambda c: by_row(slots, outputs(c)[0]) ** 2, lambda sums: _scatter(rows, sums, height))


def builds_gradients(layer: Layer) -> bool:
    """Whether the layer's diagonal needs each example's gradient, being shared over many positions."""
    sites = layer.sites
    return len(layer.terms) > 1 or (
        sites[0].kind != "lookup" and sum(s.positions for s in sites) > _FEW_POSITIONS
    )
