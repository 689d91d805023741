"""Likelihoods of counts."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.special import gammaln

from natgrad.checks import require_count
from natgrad.likelihoods.base import Likelihood
from natgrad.likelihoods.numerics import exp_excess, times_log


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Outputs are logits. Targets lie in [0, 1]."""

    support = "numbers in [0, 1]"

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return _log_bernoulli(outputs, targets.astype(outputs.dtype))

    def root(self, outputs: Array, v: Array) -> Array:
        half = jnp.exp(-jnp.abs(outputs) / 2)
        return half / (1 + half**2) * v  # √(p(1 − p)), which does not round to 0 when p nears 1

    def sample(self, key: Array, outputs: Array) -> Array:
        return jax.random.bernoulli(key, sigmoid(outputs)).astype(outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        return sum(
            times_log(sigmoid(p), log_sigmoid(p)) - times_log(sigmoid(p), log_sigmoid(q))
            for p, q in ((outputs, other), (-outputs, -other))
        )  # type: ignore[return-value]

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return (targets >= 0) & (targets <= 1)


@jax.custom_jvp
def _log_bernoulli(z: Array, y: Array) -> Array:
    """y·log σ(z) + (1 − y)·log σ(−z), with one exponential, and no cancellation at saturation."""
    return -times_log(jnp.where(z > 0, 1 - y, y), jnp.abs(z)) - jnp.log1p(jnp.exp(-jnp.abs(z)))


@_log_bernoulli.defjvp
def _log_bernoulli_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (z, y), (dz, dy) = primals, tangents
    tail = sigmoid(jnp.where(z > 0, -z, z))
    residual = jnp.where(z > 0, y - 1 + tail, y - tail)
    return _log_bernoulli(z, y), residual * dz + jnp.where(jnp.isinf(z), 0, z) * dy


@dataclass(frozen=True)
class Binomial(Likelihood):
    """Outputs are logits. Targets count the successes in `trials` trials."""

    trials: int
    support = "counts from 0 to the number of trials"

    def __post_init__(self) -> None:
        require_count("trials", self.trials)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        n, k = self.trials, targets.astype(outputs.dtype)
        ways = gammaln(n + 1.0) - gammaln(k + 1) - gammaln(n - k + 1)
        return ways + n * _log_bernoulli(outputs, k / n)

    def root(self, outputs: Array, v: Array) -> Array:
        return self.trials**0.5 * Bernoulli().root(outputs, v)

    def sample(self, key: Array, outputs: Array) -> Array:
        return jax.random.binomial(key, self.trials, sigmoid(outputs), dtype=outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        return self.trials * Bernoulli().kl(outputs, other)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return (targets >= 0) & (targets.astype(outputs.dtype) <= self.trials)


@dataclass(frozen=True)
class Poisson(Likelihood):
    """Outputs are log rates. Targets are counts."""

    support = "counts of at least 0"

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        counts = targets.astype(outputs.dtype)
        return times_log(counts, outputs) - jnp.exp(outputs) - gammaln(counts + 1)

    def root(self, outputs: Array, v: Array) -> Array:
        return jnp.exp(outputs / 2) * v

    def sample(self, key: Array, outputs: Array) -> Array:
        return jax.random.poisson(key, jnp.exp(outputs))

    def kl(self, outputs: Array, other: Array) -> Array:
        """λ·log(λ/λ′) − λ + λ′."""
        return jnp.exp(outputs) * exp_excess(other - outputs)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return jnp.isfinite(targets) & (targets >= 0)
