"""The length of `kfac`'s steps: each layer moves by a size of its own, whatever the gradient's scale.

    V = flattened(U) / √(share + floor)                       column by column
    peak = max(‖V‖, √β · the previous peak)
    step = V · √(s·max(s, ‖θ‖)) / max(‖V‖, peak / slack)

U is the layer's direction, with a column for each output. An output's share is the running mean of its part
in ‖U‖², scaled to an average of 1, so no few outputs take the whole step. θ is the layer's parameters, and s
the norm at which its outputs are of unit size, so a layer that has to grow speeds up as it does. The peak
shortens the steps after a burst of instability, and brings a layer to rest once its gradient has stopped, as
an idle head's does. For that it must fade more slowly than the momentum, whose decay is β.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.checks import PyTree, Scalar
from natgrad.estimation.layers import Layer
from natgrad.operators.blocks import assemble
from natgrad.operators.space import Leaves, working_dtype
from natgrad.optimizer.flattening import flattened


@dataclass(frozen=True)
class SizePolicy:
    """The constants of the formulas above."""

    share_memory: float = 0.9
    share_floor: float = 0.01
    peak_slack: float = 3.0


class SizeState(NamedTuple):
    shares: tuple[Array, ...]  # [groups, outputs] for each layer
    peaks: Array  # for each group of each layer, and then for each leaf outside the layers
    step_norm: Array  # of the last step


def scale_to_size(
    layers: Sequence[Layer], policy: SizePolicy, decay: Scalar, *, balance: bool = True
) -> optax.GradientTransformationExtraArgs:
    """`update` takes `largest=`, the gradient's largest entry, to keep the squares in range.

    Without `balance`, V is U. A table is not flattened, since its rows are used apart. A leaf outside the
    layers is sized as a layer with one column.
    """
    blocks = [layer.block for layer in layers]
    taken = {leaf for block in blocks for leaf in block.leaves}

    def loose(leaves: Leaves) -> dict[int, Array]:
        return {i: leaf for i, leaf in enumerate(leaves) if i not in taken}

    def matrices(tree: PyTree) -> list[Array]:
        leaves = jax.tree.leaves(tree)
        return [block.gather(leaves) for block in blocks] + [
            x.reshape(1, -1, 1) for x in loose(leaves).values()
        ]

    def init(params: PyTree) -> SizeState:
        dtype = working_dtype(params)
        count = sum(block.sizes[0] for block in blocks) + len(loose(jax.tree.leaves(params)))
        shares = tuple(jnp.zeros(block.sizes[::2], dtype) for block in blocks)
        return SizeState(shares, jnp.zeros(count, dtype), jnp.zeros((), dtype))

    def update(updates: PyTree, state: SizeState, params: PyTree, *, largest: Array, **_: Any) -> Any:
        leaves, treedef = jax.tree.flatten(updates)
        others = loose(leaves)
        unit = jnp.maximum(state.peaks.max(), jnp.maximum(largest, jnp.finfo(largest.dtype).tiny))
        directions = [u / unit for u in matrices(updates)]
        for i, layer in enumerate(layers):
            if balance and not _is_table(layer):
                directions[i] = flattened(directions[i])
        squares = [(u**2).sum(1) for u in directions]

        shares, gains = list(state.shares), [jnp.ones_like(x) for x in squares]
        for i in range(len(layers) if balance else 0):
            shares[i] = policy.share_memory * shares[i] + (1 - policy.share_memory) * _over_mean(squares[i])
            gains[i] = jax.lax.rsqrt(_over_mean(shares[i]) + policy.share_floor)

        usual = [*map(usual_norm, layers), *(_usual_loose_norm(x.shape) for x in others.values())]
        s = jnp.array([x for x, u in zip(usual, directions, strict=True) for _ in range(len(u))], unit.dtype)
        own = jnp.sqrt(jnp.concatenate([(theta**2).sum((1, 2)) for theta in matrices(params)]))
        norms = jnp.sqrt(
            jnp.concatenate([(x * gain**2).sum(1) for x, gain in zip(squares, gains, strict=True)])
        )
        tables = [*map(_is_table, layers), *(False for _ in others)]
        pairs = zip(directions, tables, strict=True)
        lengths = norms * jnp.concatenate(
            [_concentration(u) if table else jnp.ones(len(u), u.dtype) for u, table in pairs]
        )
        peaks = jnp.maximum(lengths, decay**0.5 * state.peaks / unit)
        divisors = jnp.maximum(lengths, peaks / policy.peak_slack)
        scales = jnp.where(divisors == 0, 0, jnp.sqrt(s * jnp.maximum(s, own)) / divisors)

        ends = list(itertools.accumulate(map(len, directions)))
        parts = zip(jnp.split(scales, ends[:-1]), gains, directions, strict=True)
        steps = [(scale[:, None] * gain)[:, None] * u for scale, gain, u in parts]
        rest = {i: x.reshape(others[i].shape) for i, x in zip(others, steps[len(blocks) :], strict=True)}
        leaves = assemble(blocks, steps[: len(blocks)], [rest.get(i) for i in range(len(leaves))])
        state = SizeState(tuple(shares), unit * peaks, jnp.linalg.norm(scales * norms))
        return jax.tree.unflatten(treedef, leaves), state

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


def _over_mean(x: Array) -> Array:
    return x / jnp.maximum(x.mean(1, keepdims=True), jnp.finfo(x.dtype).tiny)


def _concentration(table: Array) -> Array:
    """√(all rows / the rows that move), or a few rows of a large table would take the step of all of them.

    The rows that move are counted as 1 / Σ p², where p is each row's part in the squared norm.
    """
    return jnp.sqrt((_over_mean((table**2).sum(2)) ** 2).mean(1))
