"""Likelihoods of real numbers."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from natgrad.checks import require_scalar
from natgrad.likelihoods.base import Likelihood
from natgrad.likelihoods.numerics import exp_excess


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Outputs are means. `scale` is the standard deviation."""

    scale: float = 1.0
    output_units = "targets"

    def __post_init__(self) -> None:
        require_scalar("scale", self.scale, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return -(((targets - outputs) / self.scale) ** 2 + jnp.log(2 * jnp.pi * self.scale**2)) / 2

    def root(self, outputs: Array, v: Array) -> Array:
        return v / self.scale

    def sample(self, key: Array, outputs: Array) -> Array:
        return outputs + self.scale * jax.random.normal(key, outputs.shape, outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        return ((outputs - other) / self.scale) ** 2 / 2


@dataclass(frozen=True)
class HeteroscedasticGaussian(Likelihood):
    """A Gaussian with a predicted scale. The last axis of the outputs holds (mean, log scale)."""

    event_ndim = 1
    output_units = "mixed"

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        mean, log_scale = _pair(outputs)
        return -(((targets - mean) * jnp.exp(-log_scale)) ** 2 + jnp.log(2 * jnp.pi)) / 2 - log_scale

    def root(self, outputs: Array, v: Array) -> Array:
        return jnp.stack([jnp.exp(-_pair(outputs)[1]) * v[..., 0], 2**0.5 * v[..., 1]], -1)

    def sample(self, key: Array, outputs: Array) -> Array:
        mean, log_scale = _pair(outputs)
        return mean + jnp.exp(log_scale) * jax.random.normal(key, mean.shape, mean.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        (mean, log_scale), (mean2, log_scale2) = _pair(outputs), _pair(other)
        return (exp_excess(2 * (log_scale - log_scale2)) + ((mean - mean2) * jnp.exp(-log_scale2)) ** 2) / 2


def _pair(outputs: Array) -> tuple[Array, Array]:
    if outputs.shape[-1] != 2:
        raise ValueError(f"The outputs' last axis must hold (mean, log scale); got shape {outputs.shape}.")
    return outputs[..., 0], outputs[..., 1]


@dataclass(frozen=True)
class Laplace(Likelihood):
    """Outputs are medians. `scale` is the mean absolute deviation."""

    scale: float = 1.0
    output_units = "targets"

    def __post_init__(self) -> None:
        require_scalar("scale", self.scale, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return -jnp.abs(targets - outputs) / self.scale - jnp.log(2 * self.scale)

    def root(self, outputs: Array, v: Array) -> Array:
        return v / self.scale

    def sample(self, key: Array, outputs: Array) -> Array:
        return outputs + self.scale * jax.random.laplace(key, outputs.shape, outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        return exp_excess(-jnp.abs(outputs - other) / self.scale)


@dataclass(frozen=True)
class Gamma(Likelihood):
    """Outputs are log means. The variance is mean² / `shape`."""

    shape: float = 1.0
    support = "finite numbers above 0"

    def __post_init__(self) -> None:
        require_scalar("shape", self.shape, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        k, log_y = 1.0 * self.shape, jnp.log(targets.astype(outputs.dtype))
        return k * (jnp.log(k) - 1 - exp_excess(log_y - outputs)) - log_y - gammaln(k)

    def root(self, outputs: Array, v: Array) -> Array:
        return self.shape**0.5 * v

    def sample(self, key: Array, outputs: Array) -> Array:
        draws = jax.random.gamma(key, self.shape, outputs.shape, outputs.dtype)
        return jnp.maximum(jnp.exp(outputs) * draws / self.shape, jnp.finfo(outputs.dtype).tiny)

    def kl(self, outputs: Array, other: Array) -> Array:
        return self.shape * exp_excess(outputs - other)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return jnp.isfinite(targets) & (targets > 0)
