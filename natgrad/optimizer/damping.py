"""Levenberg–Marquardt: damp more when the quadratic model promised too much, and less when it held."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from natgrad.optimizer.policy import POLICY, DampingRule

_MAX_RATIO = 1e3  # keeps the state finite
_SUM_ERROR = 16  # of a loss, in rounding errors of its type
_AVERAGING = 1 / 16  # what a mean over some hundred terms leaves of each term's rounding error


class DampingState(NamedTuple):
    value: Array
    ratio: Array  # the reduction ratio, when it was last measured


class Automatic(NamedTuple):
    """The automatic damping of one step, which is `value`·`unit`."""

    value: Array  # what the rule adjusts: the stored damping, or `floor` if that is higher
    floor: Array
    unit: Array


def unit_of(spread: Array) -> Array:
    """What multiplies the damping, where the outputs vary by only `spread` between examples.

    Where a signal fades on its way through a deep network, the gradient fades alike, and the usual damping
    would freeze every weight. No spread at all tells nothing: the batch has one term, or the head is zero.
    """
    return jnp.where(spread > 0, spread.clip(POLICY.least_spread, 1), 1)


class Departure(NamedTuple):
    """How far a function lies above its tangent after a step, and the rounding error of that."""

    value: Array
    rounding: Array


def rounding_of(loss: Array, model_eps: float) -> Array:
    """The error of a loss summed in its own type, from outputs with the rounding error `model_eps`."""
    return max(_SUM_ERROR * float(jnp.finfo(loss.dtype).eps), _AVERAGING * model_eps) * jnp.abs(loss)


def reduction_ratio(actual: Array, predicted: Array, rounding: Array) -> Array:
    """The objective's actual change over the predicted one, or −1 if that is not a number.

    A step too small to show above `rounding` counts as a success, or a high damping would keep every later
    step as small.
    """
    hidden = jnp.isfinite(rounding) & (jnp.maximum(jnp.abs(actual), -predicted) <= rounding)
    return jnp.where(hidden, 1, jnp.nan_to_num(actual / predicted, nan=-1.0).clip(-_MAX_RATIO, _MAX_RATIO))


def adjusted(rule: DampingRule, damping: Array, ratio: Array, due: Array, failed: Array) -> Array:
    """The next damping. At a ratio well above 1 it is the damping that holds the step back, so it halves."""
    poor, good, held_back = POLICY.ratio_bounds
    cases = [failed, ~due, ratio > held_back, ratio > good, ratio < poor]
    factor = jnp.select(cases, [rule.rejection, 1.0, 0.5, rule.factor, 1 / rule.factor], 1.0)
    return (damping * factor).clip(rule.floor, POLICY.max_damping).astype(damping.dtype)


def has_moved(before: Array, now: Array) -> Array:
    """Whether a damping has passed a power of 2. Inverses made at each such step stay within 2 of it."""
    return (jnp.frexp(before)[1] != jnp.frexp(now)[1]) | ((before == 0) != (now == 0))
