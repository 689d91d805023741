"""The rules for a step's length and momentum. They work on a few numbers, and know no model.

A step is δ = c₀·direction + c₁·previous. On that plane the objective is modelled as

    m(δ) = gᵀδ + ½·δᵀ(κ·(F + damping·I) + P)δ,

where P is the curvature of the penalty and the weight decay. The user's gradient g need not be the gradient h
of `model.loss`. If it is a multiple of h, as when it is summed or clipped, κ is that multiple. Otherwise κ is
1, and g holds another term. That term's curvature shows only in hindsight, in how far the previous step went
past the minimum, and the next step is shortened to suit.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from natgrad.checks import Scalar
from natgrad.operators.space import Leaves
from natgrad.optimizer.policy import POLICY


class LengthState(NamedTuple):
    previous: Leaves  # the last step, before `learning_rate`
    step_scale: Array  # the share of m's minimiser that it was allowed, over its κ
    penalty_curvature: Array  # previousᵀ·P·previous without the weight decay, which saves a product with P


class Alignment(NamedTuple):
    holds: Array  # whether g is close to a multiple of h
    multiple: Array  # κ

    @classmethod
    def of(cls, gg: Array, gh: Array, hh: Array) -> "Alignment":
        """From the inner products of g and h."""
        holds = (gh > 0) & (gh / gg * (gh / hh) >= POLICY.alignment)
        return cls(holds | (gg + hh == 0), jnp.where(holds, gh / hh, 1))


def minimiser(
    hessian: Array, slope: Array, rate: Array | None, momentum: Array | None, sacrifice: Scalar = 0.0
) -> Array:
    """The c that minimises slopeᵀc + ½·cᵀ·hessian·c, with each entry that is given held fixed.

    One batch cannot see what momentum gains on the others, so the minimiser has next to none. Where both
    entries are free, momentum therefore rises until the share `sacrifice` of the reduction is lost.
    """
    diagonal = jnp.stack([hessian[0, 0], hessian[1, 1]])
    unit = jnp.where(diagonal > 0, diagonal, jnp.inf) ** -0.5  # 0 for a vector of zeros
    if rate is None and momentum is None:
        cosine, b = hessian[0, 1] * unit[0] * unit[1], slope * unit
        sine2 = 1 - cosine**2
        best = unit[1] * (cosine * b[0] - b[1]) / sine2
        reduction = b[0] ** 2 + (cosine * b[0] - b[1]) ** 2 / sine2  # twice over
        raised = jnp.minimum(best + unit[1] * jnp.sqrt(sacrifice * reduction / sine2), POLICY.max_momentum)
        parallel = sine2 <= jnp.finfo(hessian.dtype).eps ** 0.5  # then half of the digits of `best` are lost
        momentum = jnp.where(parallel, 0, jnp.maximum(best, raised))
    if momentum is None:
        assert rate is not None
        momentum = -(slope[1] + hessian[0, 1] * rate) * unit[1] ** 2
    if rate is None:
        rate = -(slope[0] + hessian[0, 1] * momentum) * unit[0] * unit[0]
    return jnp.array([rate, momentum], hessian.dtype)


def allowed_share(step_scale: Array, alignment: Alignment, overshoot: Array, learning_rate: Array) -> Array:
    """The share of m's minimiser that this step may take.

    `overshoot` is how much of the previous step this one would take back at the same `step_scale`: 0 if that
    ended at the minimum, 1 if it went twice as far. On noisy batches a step of the right length overshoots by
    learning_rate/2, so that is the aim. The share rises gradually even where g is aligned, since near the
    optimum of another term g can look clipped by chance.
    """
    secant = (1 + learning_rate / 2) / jnp.maximum(1 + overshoot, 0)
    growth = jnp.where(alignment.holds, POLICY.growth, jnp.minimum(secant, POLICY.growth))
    return jnp.minimum(1, growth * step_scale * alignment.multiple)


def sacrifice_at(step: Array) -> Array:
    """The `sacrifice` on a large batch. It waits for the first steps, whose directions change quickly."""
    start, end = POLICY.sacrifice_ramp
    return POLICY.sacrifice * jnp.clip((step - start) / (end - start), 0, 1)
