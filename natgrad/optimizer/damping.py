"""Levenberg–Marquardt: damp more when the quadratic model promised too much, and less when it held.

With ρ the objective's actual reduction over the predicted one, the damping halves if ρ > ¾, doubles if ρ < ¼,
and is multiplied by 4 if the step was rejected.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, is_float
from natgrad.estimation.jacobian import outputs_after
from natgrad.model import output_loss
from natgrad.operators.space import Leaves, Space, inner
from natgrad.optimizer.problem import Problem

_MAX_DAMPING, MAX_RATIO = 1e10, 1e3  # keep the state finite
_LEAST_SPREAD = 1e-6  # outputs that differ by less are equal but for rounding
_SUM_ERROR = 16  # of a loss, in rounding errors of its type
_AVERAGING = 1 / 16  # what a mean over some hundred terms leaves of each term's rounding error


class DampingState(NamedTuple):
    value: Array
    ratio: Array  # ρ, when it was last measured


class DampingRule(NamedTuple):
    initial: float
    period: int  # steps between adjustments, each of which costs a forward pass
    floor: float


EXACT = DampingRule(initial=1.0, period=1, floor=1e-15)
APPROXIMATE = DampingRule(initial=0.1, period=5, floor=1e-3)


def floor_of(rule: DampingRule, problem: Problem) -> float:
    """The least automatic damping.

    The Fisher of unitless outputs vanishes as the model fits, and a batch's noise then steers the step, the
    more so the more parameters there are. So an approximate direction keeps up to 0.01: half at 5,000.
    """
    n = problem.space.size
    return (
        max(rule.floor, 0.01 / (1 + (5000 / n) ** 2))
        if problem.unitless and rule is not EXACT
        else rule.floor
    )


def unit_of(problem: Problem) -> Array:
    """What multiplies the automatic damping: the spread of unitless outputs, where that is below 1.

    Where a signal fades on its way through a deep network, the gradient fades alike, and the usual damping
    would freeze every weight. No spread at all tells nothing: the batch has one term, or the head is zero.
    """
    if not problem.unitless:
        return jnp.ones((), problem.dtype)
    spread = jnp.stack(problem.spreads).max()
    return jnp.where(spread > 0, spread.clip(_LEAST_SPREAD, 1), 1)


class Departure(NamedTuple):
    """How far a function lies above its tangent after a step, and the rounding error of that."""

    value: Array
    rounding: Array


def loss_departure(problem: Problem, step: Leaves, changes: list[Array], multiple: Array) -> Departure:
    """That of a `multiple` of the loss, given J·step for each of its parts. It costs a forward pass.

    Whatever else the user's gradient holds, such as other micro-batches, so counts as a linear term.
    """
    total = rounding = jnp.zeros((), problem.dtype)
    for part, jacobian, change in zip(problem.fisher.parts, problem.jacobians, changes, strict=True):
        loss = functools.partial(output_loss, jacobian.likelihood, batch=jacobian.batch)
        before, slope = jax.value_and_grad(loss)(jacobian.outputs)
        total += (loss(outputs_after(part, step)) - before - (slope * change).sum()).astype(total.dtype)
        rounding += _rounding(before, part.examples.eps).astype(total.dtype)
    return Departure(multiple * total, multiple * rounding)


def departure_of(
    function: Callable[[PyTree], Array], params: PyTree, grads: PyTree, step: Leaves
) -> Departure:
    """That of any function of the parameters, whose gradient is `grads`."""
    leaves, treedef = jax.tree.flatten(params)
    moved = [
        (jnp.asarray(x, dx.dtype) + dx).astype(jnp.result_type(x)) if is_float(x) else x
        for x, dx in zip(leaves, step, strict=True)
    ]
    before, after = (jnp.asarray(function(x)) for x in (params, jax.tree.unflatten(treedef, moved)))
    dtype, eps = step[0].dtype, max(float(jnp.finfo(jnp.result_type(x)).eps) for x in leaves if is_float(x))
    tangent = inner([g.astype(dtype) for g in Space.of(params).flatten(grads)], step)
    return Departure((after - before).astype(dtype) - tangent, _rounding(before, eps).astype(dtype))


def _rounding(loss: Array, model_eps: float) -> Array:
    """The error of a loss summed in its own type, from outputs with the rounding error `model_eps`."""
    return max(_SUM_ERROR * float(jnp.finfo(loss.dtype).eps), _AVERAGING * model_eps) * jnp.abs(loss)


def reduction_ratio(known: Array, departure: Departure, predicted: Array) -> Array:
    """ρ, where the objective changed by `known` plus the departure, or −1 if that is not a number.

    A step too small to show above rounding counts as a success, or a high damping would keep every later
    step as small.
    """
    actual, rounding = known + departure.value, departure.rounding
    hidden = jnp.isfinite(rounding) & (jnp.maximum(jnp.abs(actual), -predicted) <= rounding)
    return jnp.where(hidden, 1, jnp.nan_to_num(actual / predicted, nan=-1.0).clip(-MAX_RATIO, MAX_RATIO))


def adjusted(damping: Array, ratio: Array, due: Array, rejected: Array, floor: Array) -> Array:
    """The next damping."""
    factor = jnp.select([rejected, ~due, ratio > 0.75, ratio < 0.25], [4.0, 1.0, 0.5, 2.0], 1.0)
    return (damping * factor).clip(floor, _MAX_DAMPING).astype(damping.dtype)


def has_moved(before: Array, now: Array) -> Array:
    """Whether a damping has passed a power of 2. Inverses made at each such step stay within 2 of it."""
    return (jnp.frexp(before)[1] != jnp.frexp(now)[1]) | ((before == 0) != (now == 0))
