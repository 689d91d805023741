"""Levenberg–Marquardt: damp more when the quadratic model promised too much, and less when it held."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from natgrad.optimizer.tune import T

INITIAL, _MAXIMUM = T.d0, 1e10


class Rule(NamedTuple):
    period: int  # steps between adjustments
    factor: float
    rejection: float  # the factor after a step that raised the objective
    floor: float

    def adjusted(self, damping: Array, ratio: Array, due: Array, rejected: Array) -> Array:
        factor = jnp.where(
            due & (ratio > T.hi), self.factor, jnp.where(due & (ratio < T.lo), 1 / self.factor, 1)
        )
        return (
            (damping * jnp.where(rejected, self.rejection, factor))
            .clip(self.floor, _MAXIMUM)
            .astype(damping.dtype)
        )


APPROXIMATE = Rule(period=T.every, factor=T.lm, rejection=2.0, floor=T.floor)
EXACT = Rule(period=1, factor=0.5, rejection=4.0, floor=1e-15)
