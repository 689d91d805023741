"""One layer's sums over a chunk, from its inputs a and its cotangents g, `[examples, groups, positions, n]`.

An estimator has several cotangents for one input. So each statistic comes in two parts: `each` is summed
over the cotangents, and `finish` does whatever can wait until after that sum.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation.layers import Bases, Cotangents, Layer, LayerView, Term, contract, rotated, scatter
from natgrad.operators.blocks import Factors, from_partial_traces, partial_traces_of, times
from natgrad.operators.space import sum_of_squares

_FEW_POSITIONS = 4


class Statistic(NamedTuple):
    each: Callable[[Cotangents], Any]
    finish: Callable[[Any], Any]


class FactorSums(NamedTuple):
    """Σ ω·a·aᵀ, Σ ω and Σ g·gᵀ for each group, where ω weighs the positions."""

    inputs: Array
    positions: Array
    cotangents: Array


def factor_sums(view: LayerView, weights: Array) -> Statistic:
    """The `FactorSums` of each of the layer's terms."""
    layer, (groups, rows, _) = view.layer, view.layer.matrix.sizes

    def second_moment(x: Array, full: bool) -> Array:
        return contract(x, x) if full else (x**2).sum((0, 2))

    def each(at_sites: Cotangents) -> Any:
        gs = [view.cotangents(term, at_sites) for term in layer.terms]
        return [
            (second_moment(g, layer.full[not term.swapped]), jnp.abs(g).sum(-1) if weights.ndim > 1 else None)
            for term, g in zip(layer.terms, gs, strict=True)
        ]

    def finish(sums: Any) -> list[FactorSums]:
        result = []
        for term, (g_sum, g_size) in zip(layer.terms, sums, strict=True):
            a, omega = view.inputs(term), _position_weights(term, weights.astype(view.dtype), g_size)
            omega = jnp.broadcast_to(omega, a.shape[:3])
            if not (present := term.presence(groups)).all():
                omega = jnp.where(present[None], omega, 0)
            if a.ndim == 3:
                a_sum = scatter(a, omega, rows)
            else:
                a_sum = second_moment(jnp.sqrt(omega)[..., None] * a, layer.full[term.swapped])
            result.append(FactorSums(a_sum, omega.sum((0, 2)), g_sum))
        return [_by_column(x, view.mask()) for x in result] if layer.masked else result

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


def factors(terms: Sequence[tuple[FactorSums, bool, Array]]) -> Factors:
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


def squared_gradients(view: LayerView, bases: Bases) -> Statistic:
    """Σ over examples of (Σₚ aₚ·gₚᵀ)², entry by entry, in the given bases of the rows and the columns."""
    layer = view.layer
    if not layer.terms:
        return Statistic(lambda _: (), lambda _: jnp.zeros(layer.block.sizes, view.dtype))
    if builds_gradients(layer):
        return Statistic(lambda at_sites: sum_of_squares(view.gradients(at_sites, bases)), lambda sums: sums)
    (term,) = layer.terms
    a = rotated(view.inputs(term), bases[term.swapped])

    def g(at_sites: Cotangents) -> Array:
        return rotated(view.cotangents(term, at_sites), bases[not term.swapped])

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


def builds_gradients(layer: Layer) -> bool:
    """Whether the layer's diagonal needs each example's gradient, as when many positions share it."""
    if layer.masked or len(layer.terms) != 1:
        return bool(layer.terms)
    return layer.sites[0].kind != "lookup" and sum(layer.terms[0].positions) > _FEW_POSITIONS
