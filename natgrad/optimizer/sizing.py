"""The length of `kfac`'s steps: each layer moves by a size of its own, whatever the gradient's scale.

    step = U · √(s·max(s, ‖θ‖)) / peak,    peak = max(‖U‖, memory · the previous peak)

U is the layer's direction, θ its parameters, and s the norm at which its outputs are of unit size. So a layer
that has to grow speeds up as it does. Dividing by the recent peak and not by ‖U‖ shortens the steps after a
burst of instability, and brings a layer to rest once its gradient has stopped, as an idle head's does.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.checks import PyTree
from natgrad.estimation.layers import Layer
from natgrad.operators.blocks import assemble, times
from natgrad.operators.space import Leaves


class SizeState(NamedTuple):
    peaks: Array  # for each group of each layer, and then for each leaf outside the layers
    step_norm: Array  # of the last step


def scale_to_size(layers: Sequence[Layer], memory: float) -> optax.GradientTransformationExtraArgs:
    """`update` takes `largest=`, the gradient's largest entry, to keep the squares in range."""
    blocks = [layer.block for layer in layers]
    taken = {leaf for block in blocks for leaf in block.leaves}

    def loose(leaves: Leaves) -> dict[int, Array]:
        return {i: leaf for i, leaf in enumerate(leaves) if i not in taken}

    def matrices(tree: PyTree) -> list[Array]:
        leaves = jax.tree.leaves(tree)
        return [block.gather(leaves) for block in blocks] + [x[None] for x in loose(leaves).values()]

    def init(params: PyTree) -> SizeState:
        leaves = jax.tree.leaves(params)
        count = sum(block.sizes[0] for block in blocks) + len(loose(leaves))
        dtype = jnp.result_type(jnp.float32, *leaves)
        return SizeState(jnp.zeros(count, dtype), jnp.zeros((), dtype))

    def update(updates: PyTree, state: SizeState, params: PyTree, *, largest: Array, **_: Any) -> Any:
        leaves, treedef = jax.tree.flatten(updates)
        tiny = jnp.finfo(largest.dtype).tiny
        unit = jnp.maximum(state.peaks.max(), jnp.maximum(largest, tiny))
        directions = [u / unit for u in matrices(updates)]
        usual = [*map(usual_norm, layers), *(_usual_loose_norm(x.shape) for x in loose(leaves).values())]
        tables = [*map(_is_table, layers), *(False for _ in loose(leaves))]

        s = jnp.array([x for x, u in zip(usual, directions, strict=True) for _ in range(len(u))], unit.dtype)
        own = jnp.sqrt(jnp.concatenate([_squared_norms(theta) for theta in matrices(params)]))
        norms = jnp.sqrt(jnp.concatenate([_squared_norms(u) for u in directions]))
        pairs = zip(directions, tables, strict=True)
        spread = jnp.concatenate(
            [_concentration(u) if table else jnp.ones(len(u), u.dtype) for u, table in pairs]
        )
        peaks = jnp.maximum(norms * spread, memory * state.peaks / unit)
        scales = jnp.where(peaks == 0, 0, jnp.sqrt(s * jnp.maximum(s, own)) / peaks)

        ends = list(itertools.accumulate(map(len, directions)))
        steps = list(map(times, jnp.split(scales, ends[:-1]), directions))
        rest = {i: step[0] for i, step in zip(loose(leaves), steps[len(blocks) :], strict=True)}
        leaves = assemble(blocks, steps[: len(blocks)], [rest.get(i) for i in range(len(leaves))])
        return jax.tree.unflatten(treedef, leaves), SizeState(unit * peaks, jnp.linalg.norm(scales * norms))

    return optax.GradientTransformationExtraArgs(init, update)


def usual_norm(layer: Layer) -> float:
    """√outputs. A table's inputs are one-hot, so there each entry is an output.

    A table that also serves as the last layer counts as that.
    """
    _, rows, cols = layer.block.sizes
    products = [term for term in layer.terms if term.sites[0].kind != "lookup"]
    return math.sqrt((rows if products[0].swapped else cols) if products else rows * cols)


def _usual_loose_norm(shape: tuple[int, ...]) -> float:
    """That of a layer whose outputs run along the longest axis: for norm scales, entries of unit size."""
    return math.sqrt(max((1, *shape)))


def _is_table(layer: Layer) -> bool:
    return all(site.kind == "lookup" for site in layer.sites)


def _squared_norms(stack: Array) -> Array:
    return (stack**2).sum(tuple(range(1, stack.ndim)))


def _concentration(table: Array) -> Array:
    """√(all rows / the rows that move), or a few rows of a large table would take the step of all of them.

    The rows that move are counted as 1 / Σ p², where p is each row's share of the squared norm.
    """
    squares = (table**2).sum(2)
    shares = squares / jnp.maximum(squares.sum(1, keepdims=True), jnp.finfo(table.dtype).tiny)
    return jnp.sqrt(table.shape[1] * (shares**2).sum(1))
