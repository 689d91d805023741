"""Expressions that several likelihoods share, in forms that survive their limits."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, xlogy

_STIRLING_FROM = 20.0  # where four terms of the series reach the rounding of float64


def times_log(weight: Array, log: Array) -> Array:
    """weight·log, with 0·∞ = 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(log), 0, log)


def exp_excess(x: Array) -> Array:
    """eˣ − 1 − x."""
    return jnp.expm1(x) - x


def log_rising(x: float | Array, k: float | Array) -> Array:
    """log(Γ(x + k) / (Γ(x)·xᵏ)), which tends to 0 as x grows, while each log Γ loses its digits."""

    def series(x: Array) -> Array:
        return (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / x / x) / x / x) / x / x) / x

    is_large = x >= _STIRLING_FROM
    small, large = jnp.where(is_large, 1.0, x), jnp.where(is_large, x, _STIRLING_FROM)
    direct = gammaln(small + k) - gammaln(small) - k * jnp.log(small)
    stirling = (large + k - 0.5) * jnp.log1p(k / large) - k + series(large + k) - series(large)
    return jnp.where(is_large, stirling, direct)


def relative_entropy(p: Array, log_q: Array) -> Array:
    """p·log(p/q), with 0·log 0 = 0."""
    return xlogy(p, p) - times_log(p, log_q)
