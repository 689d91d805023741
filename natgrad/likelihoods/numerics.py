"""Expressions that several likelihoods share, in forms that survive their limits."""

import jax.numpy as jnp
from jax import Array


def times_log(weight: Array, log: Array) -> Array:
    """weight·log, with 0·∞ = 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(log), 0, log)


def exp_excess(x: Array) -> Array:
    """eˣ − 1 − x."""
    return jnp.expm1(x) - x
