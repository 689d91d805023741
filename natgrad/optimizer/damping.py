"""Levenberg–Marquardt: damp more when the quadratic model promised too much, and less when it held."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_MAXIMUM = 1e10
AUTOMATIC_TILT = 2.5  # damping the output factor more than the input factor trains faster


class Rule(NamedTuple):
    initial: float
    period: int  # steps between adjustments
    factor: float
    rejection: float  # the factor after a step that raised the objective
    floor: float
    cautious_floor: float  # for `Problem.cautious`

    def floored(self, damping: Array, cautious: Array) -> Array:
        return jnp.maximum(damping, jnp.where(cautious, self.cautious_floor, 0).astype(damping.dtype))

    def adjusted(self, damping: Array, ratio: Array, due: Array, rejected: Array) -> Array:
        """A ratio well above 1 means that the damping itself holds the step back, so then it halves."""
        cases = [rejected, ~due, ratio > 1.25, ratio > 0.75, ratio < 0.25]
        factor = jnp.select(cases, [self.rejection, 1.0, 0.5, self.factor, 1 / self.factor], 1.0)
        return (damping * factor).clip(self.floor, _MAXIMUM).astype(damping.dtype)


APPROXIMATE = Rule(initial=0.1, period=5, factor=0.95**5, rejection=2.0, floor=1e-3, cautious_floor=1e-2)
EXACT = Rule(initial=1.0, period=1, factor=0.5, rejection=4.0, floor=1e-15, cautious_floor=0.0)
