"""The pieces of `kfac` that turn each layer's whitened direction into a step: its balance and its size.

Both work on a list of arrays [groups, inputs, outputs], which `on_matrices` makes of the parameters' leaves:
one for each layer, and then a single column for each leaf outside the layers.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.checks import Scalar
from natgrad.estimation.layers import Layer
from natgrad.operators.blocks import assemble, times
from natgrad.operators.space import Leaves

Matrices = list[Array]

# p(s) = 3.4445 − 4.775·s + 2.0315·s², from Jordan et al., "Muon: an optimizer for hidden layers" (2024).
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
_SHARE_MEMORY = 0.9  # the decay of the outputs' running shares
_SHARE_FLOOR = 0.01  # added to shares whose mean is 1, so that an idle output is not blown up
_PEAK_SLACK = 3.0  # how many times a direction's norm may lie below its peak before the step shrinks


def on_matrices(
    layers: Sequence[Layer], *pieces: optax.GradientTransformation
) -> optax.GradientTransformation:
    """The chain of `pieces`, which take matrices, as a transformation of a list of leaves."""
    chain, blocks = optax.chain(*pieces), [layer.block for layer in layers]
    taken = {leaf for block in blocks for leaf in block.leaves}

    def matrices(leaves: Leaves) -> Matrices:
        columns = [x.reshape(1, -1, 1) for i, x in enumerate(leaves) if i not in taken]
        return [block.gather(leaves) for block in blocks] + columns

    def update(updates: Leaves, state: Any, params: Leaves) -> tuple[Leaves, Any]:
        steps, state = chain.update(matrices(updates), state, matrices(params))
        columns = iter(steps[len(blocks) :])
        rest = [None if i in taken else next(columns).reshape(x.shape) for i, x in enumerate(updates)]
        return assemble(blocks, steps[: len(blocks)], rest), state

    return optax.GradientTransformation(lambda params: chain.init(matrices(params)), update)


def scale_by_balance(
    layers: Sequence[Layer], data_shares: Sequence[Array] | None
) -> optax.GradientTransformation:
    """Keep a few singular directions, or a few outputs, from taking a layer's whole step.

        B = levelled(U) / √(share + floor)        column by column
        V = w·B + (1 − w)·U

    An output's share is the running mean of its part in ‖levelled(U)‖², scaled to an average of 1. A table is
    not levelled, since its rows are used apart. A penalty holds some directions back on purpose, which B
    would undo, so w is the data's share of the layer's curvature. It is 1 if `data_shares` is None.
    """

    def init(params: Matrices) -> tuple[Array, ...]:
        return tuple(jnp.zeros(x.shape[::2], x.dtype) for x in params[: len(layers)])

    def update(updates: Matrices, state: tuple[Array, ...], params: Any = None) -> tuple[Matrices, Any]:
        directions, shares = list(updates), list(state)
        for i, layer in enumerate(layers):
            level = updates[i] if _is_table(layer) else _levelled(updates[i])
            shares[i] = _SHARE_MEMORY * shares[i] + (1 - _SHARE_MEMORY) * _over_mean((level**2).sum(1))
            directions[i] = level * jax.lax.rsqrt(_over_mean(shares[i]) + _SHARE_FLOOR)[:, None]
            if data_shares is not None:
                directions[i] = times(data_shares[i], directions[i]) + times(1 - data_shares[i], updates[i])
        return directions, tuple(shares)

    return optax.GradientTransformation(init, update)


def scale_to_size(
    layers: Sequence[Layer], shapes: Sequence[tuple[int, ...]], decay: Scalar, unit: Scalar
) -> optax.GradientTransformation:
    """Give each layer's direction V a size of its own, whatever the gradient's scale.

        peak = max(‖V‖, √decay · the previous peak)
        step = V · √(s·max(s, ‖θ‖)) / max(‖V‖, peak / slack)

    θ is the layer's parameters, and s the norm at which its outputs are of unit size, so a layer that has to
    grow speeds up as it does. The peak shortens the steps after a burst of instability, and brings a layer to
    rest as its gradient fades. For that it must itself fade more slowly than the momentum, by `decay`.

    The state is the peak of each group of each matrix. The directions come in multiples of `unit`.
    """
    taken = {leaf for layer in layers for leaf in layer.block.leaves}
    others = [shape for i, shape in enumerate(shapes) if i not in taken]
    # A leaf outside the layers counts as one whose outputs run along its longest axis.
    unit_norms = [*map(_unit_norm, layers), *(math.sqrt(max((1, *shape))) for shape in others)]
    tables = [*map(_is_table, layers), *(False for _ in others)]

    def init(params: Matrices) -> Array:
        return jnp.zeros(sum(map(len, params)), params[0].dtype)

    def update(updates: Matrices, peaks: Array, params: Matrices) -> tuple[Matrices, Array]:
        pairs = zip(updates, tables, strict=True)
        norms = jnp.concatenate([_table_norms(v) if table else _norms(v) for v, table in pairs])
        peaks = jnp.maximum(norms, decay**0.5 * peaks / unit)
        divisors = jnp.maximum(norms, peaks / _PEAK_SLACK)
        s = jnp.array(
            [x for x, v in zip(unit_norms, updates, strict=True) for _ in range(len(v))], peaks.dtype
        )
        sizes = jnp.sqrt(s * jnp.maximum(s, jnp.concatenate([_norms(theta) for theta in params])))
        scales = jnp.where(divisors == 0, 0, sizes / divisors)
        ends = list(itertools.accumulate(map(len, updates)))
        return list(map(times, jnp.split(scales, ends[:-1]), updates)), unit * peaks

    return optax.GradientTransformation(init, update)


def _levelled(direction: Array) -> Array:
    """Two Newton–Schulz steps on each matrix of a stack, at its own norm. Both act on the shorter side.

    For X = U/‖U‖, a step is X ← p(X·Xᵀ)·X, which maps each singular value σ to σ·p(σ²). Small ones grow
    3.4-fold, and none passes 1.21. Five steps, as in Muon, make nearly all of them equal. Two cut down those
    above a twelfth of the norm, and leave the others in the proportions that the Fisher gave them.
    """

    def polynomial(gram: Array) -> Array:
        a, b, c = _NEWTON_SCHULZ
        return a * jnp.eye(gram.shape[1], dtype=gram.dtype)[None] + b * gram + c * gram @ gram

    wide = direction.shape[1] <= direction.shape[2]
    gram = direction @ direction.mT if wide else direction.mT @ direction
    gram = gram / jnp.maximum(jnp.trace(gram, axis1=1, axis2=2), jnp.finfo(gram.dtype).tiny)[:, None, None]
    first = polynomial(gram)
    both = polynomial(first @ gram @ first) @ first
    result = both @ direction if wide else direction @ both
    before, after = _norms(direction), _norms(result)
    return times(jnp.where(after > 0, before / after, 1), result)


def _unit_norm(layer: Layer) -> float:
    """√outputs. A table's inputs are one-hot, so there each entry is an output.

    A table that also serves as the last layer counts as that.
    """
    _, rows, cols = layer.block.sizes
    products = [term for term in layer.terms if term.sites[0].kind != "lookup"]
    return math.sqrt((rows if products[0].swapped else cols) if products else rows * cols)


def _is_table(layer: Layer) -> bool:
    return all(site.kind == "lookup" for site in layer.sites)


def _norms(matrices: Array) -> Array:
    return jnp.sqrt((matrices**2).sum((1, 2)))


def _table_norms(table: Array) -> Array:
    """The norm if all rows moved as far as those that do, or a few rows would take the whole table's step.

    The rows that move are counted as 1 / Σ p², where p is each row's part in the squared norm.
    """
    squares = (table**2).sum(2)
    return jnp.sqrt(squares.sum(1) * (_over_mean(squares) ** 2).mean(1))


def _over_mean(x: Array) -> Array:
    return x / jnp.maximum(x.mean(1, keepdims=True), jnp.finfo(x.dtype).tiny)
