"""The pieces of `kfac` that turn each layer's whitened direction into a step: its balance and its size.

Both work on the arrays [groups, inputs, outputs] of `stacks`, and treat each group alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from natgrad.checks import Scalar
from natgrad.operators.blocks import times
from natgrad.optimizer.stacks import Matrices, Stack

# p(s) = 3.4445 − 4.775·s + 2.0315·s², from Jordan et al., "Muon: an optimizer for hidden layers" (2024).
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
_SHARE_MEMORY = 0.9  # the decay of the outputs' running shares
_SHARE_FLOOR = 0.01  # added to shares whose mean is 1, so that an idle output is not blown up
_PEAK_SLACK = 3.0  # how many times a direction's norm may lie below its peak before the step shrinks
_FEW_TARGETS = 8  # in a batch. With fewer, the slack grows


def scale_by_balance(
    stacks: Sequence[Stack], data_shares: Sequence[Array] | None
) -> optax.GradientTransformation:
    """Keep a few singular directions, or a few outputs, from taking a layer's whole step.

        B = levelled(U) / √(share + floor)        column by column
        V = w·B + (1 − w)·U

    An output's share is the running mean of its part in ‖levelled(U)‖², scaled to an average of 1. A table is
    not levelled, since its rows are used apart. A penalty holds some directions back on purpose, which B
    would undo, so w is the data's share of the layer's curvature. It is 1 if `data_shares` is None.
    """
    layers = [stack for stack in stacks if stack.kind != "outside"]

    def init(params: Matrices) -> tuple[Array, ...]:
        return tuple(jnp.zeros(x.shape[::2], x.dtype) for x in params[: len(layers)])

    def update(updates: Matrices, state: tuple[Array, ...], params: Any = None) -> tuple[Matrices, Any]:
        directions, shares = list(updates), list(state)
        for i, layer in enumerate(layers):
            level = updates[i] if layer.kind == "table" else _levelled(updates[i])
            shares[i], weights = _column_weights(shares[i], (level * level).sum(1), _squares(updates[i]))
            directions[i] = level * weights[:, None]
            if data_shares is not None:
                directions[i] = times(data_shares[i], directions[i]) + times(1 - data_shares[i], updates[i])
        return directions, tuple(shares)

    return optax.GradientTransformation(init, update)


def scale_to_size(
    stacks: Sequence[Stack], decay: Scalar, unit: Scalar, drift: Scalar, targets: int
) -> optax.GradientTransformation:
    """Give each layer's direction V a size of its own, whatever the gradient's scale.

        peak = max(‖V‖, √decay · the previous peak)
        step = V · √(s·max(s, ‖θ‖/drift)) / max(‖V‖, peak / slack)

    θ is the layer's parameters, and s the norm at which its outputs are of unit size, so a layer that has to
    grow speeds up as it does. `drift` is about how far a random walk of as many steps would have grown it.
    That much does not count, or on noise longer steps and larger weights would feed each other without end.

    The peak shortens the steps after a burst of instability, and brings a layer to rest as its gradient
    fades. For that it must itself fade more slowly than the momentum, by `decay`.

    A and G from a batch of very few `targets` have as low a rank, and each makes ‖V‖ jump when it is renewed.
    That is no burst, so the slack is wider there.

    The state is the peak of each group of each stack. The directions come in multiples of `unit`.
    """
    slack = _PEAK_SLACK * max(1, _FEW_TARGETS / targets) ** 2

    def init(params: Matrices) -> tuple[Array, ...]:
        return tuple(jnp.zeros(len(x), x.dtype) for x in params)

    def update(updates: Matrices, state: tuple[Array, ...], params: Matrices) -> tuple[Matrices, Any]:
        steps, peaks = [], []
        for v, theta, old, stack in zip(updates, params, state, stacks, strict=True):
            s = math.sqrt(stack.outputs)
            norm, size = _length(v, stack), jnp.sqrt(s * jnp.maximum(s, _norms(theta) / drift))
            peaks.append(jnp.maximum(unit * norm, decay**0.5 * old))
            divisor = jnp.maximum(norm, peaks[-1] / slack / unit)
            steps.append(times(jnp.where(divisor == 0, 0, size / divisor), v))
        return steps, tuple(peaks)

    return optax.GradientTransformation(init, update)


def _levelled(direction: Array) -> Array:
    """Two Newton–Schulz steps on each matrix of a stack. Both act on the Gram matrix of its shorter side.

    For X = U/‖U‖, a step is X ← p(X·Xᵀ)·X, which maps each singular value σ to σ·p(σ²). Small ones grow
    3.4-fold, and none passes 1.21. Five steps, as in Muon, make nearly all of them equal. Two cut down those
    above a twelfth of the norm, and leave the others in the proportions that the Fisher gave them.
    """

    def polynomial(gram: Array) -> Array:
        a, b, c = _NEWTON_SCHULZ
        return a * jnp.eye(gram.shape[1], dtype=gram.dtype)[None] + b * gram + c * (gram @ gram)

    wide = direction.shape[1] <= direction.shape[2]
    gram = direction @ direction.mT if wide else direction.mT @ direction
    gram = gram / jnp.maximum(_squares(direction), jnp.finfo(gram.dtype).tiny)[:, None, None]
    first = polynomial(gram)
    both = polynomial(first @ gram @ first) @ first
    return both @ direction if wide else direction @ both


def _column_weights(shares: Array, columns: Array, wanted: Array) -> tuple[Array, Array]:
    """The new shares, from the squared norms of the levelled `columns`, and what multiplies each column.

    The weights also bring the levelled matrix back to the `wanted` squared norm, which it had before.
    """
    shares = _SHARE_MEMORY * shares + (1 - _SHARE_MEMORY) * _over_mean(columns)
    total = columns.sum(1)
    restore = jnp.where(total > 0, wanted / total, 1)
    return shares, jnp.sqrt(restore[:, None] / (_over_mean(shares) + _SHARE_FLOOR))


def _length(direction: Array, stack: Stack) -> Array:
    """What counts as ‖V‖ for each group."""
    if stack.kind == "outside":
        return _entry_norms(math.sqrt(stack.outputs), direction)
    return _table_norms(direction) if stack.kind == "table" else _norms(direction)


def _squares(matrices: Array) -> Array:
    return (matrices * matrices).sum((1, 2))


def _norms(matrices: Array) -> Array:
    return jnp.sqrt(_squares(matrices))


def _entry_norms(unit_norm: float, rows: Array) -> Array:
    """The norm of a leaf outside the layers, raised so that no entry moves much further than an output.

    One entry of a norm's scale or bias moves an output by itself, for every example at once. The largest of n
    normal entries is about √(2·ln(n/2)) times their root mean square.
    """
    n = max(rows.shape[2], 2)
    return _norms(rows) * max(1, unit_norm * math.sqrt(2 * math.log(n / 2) / n))


def _table_norms(table: Array) -> Array:
    """The norm if all rows moved as far as those that do, or a few rows would take the whole table's step.

    The rows that move are counted as 1 / Σ p², where p is each row's part in the squared norm.
    """
    squares = (table**2).sum(2)
    return jnp.sqrt(squares.sum(1) * (_over_mean(squares) ** 2).mean(1))


def _over_mean(x: Array) -> Array:
    return x / jnp.maximum(x.mean(1, keepdims=True), jnp.finfo(x.dtype).tiny)
