"""Likelihoods of counts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.special import gammaln

from natgrad.checks import promoted, require_count, require_scalar
from natgrad.likelihoods.base import UNSTATED, Likelihood
from natgrad.likelihoods.continuous import Gamma
from natgrad.likelihoods.numerics import exp_excess, log_rising, relative_entropy, times_log


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Outputs are logits. Targets lie in [0, 1]."""

    support = "numbers in [0, 1]"
    has_logits = True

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

    def target_mean(self, outputs: Array) -> Array:
        return sigmoid(outputs)

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return Binomial(1).target_cdf(outputs, targets)

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        y = targets.astype(outputs.dtype)
        return 2 * (
            relative_entropy(y, log_sigmoid(outputs)) + relative_entropy(1 - y, log_sigmoid(-outputs))
        )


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
    """Outputs are logits. Targets count the successes in `trials` trials.

    Without `trials`, each target has its own: their last axis holds (successes, failures).
    """

    trials: int | None = None
    support = "counts from 0 to the number of trials"
    has_logits = True

    def __post_init__(self) -> None:
        if self.trials is None:
            vars(self).update(target_ndim=1, support="counts (successes, failures) of at least 0")
        else:
            require_count("trials", self.trials)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        k, n = self._successes_and_trials(targets.astype(outputs.dtype))
        ways = gammaln(n + 1.0) - gammaln(k + 1) - gammaln(n - k + 1)
        return ways + n * _log_bernoulli(outputs, k / jnp.where(n == 0, 1, n))

    def root(self, outputs: Array, v: Array) -> Array:
        return (self.trials or 1) ** 0.5 * Bernoulli().root(outputs, v)

    def sample(self, key: Array, outputs: Array) -> Array:
        if self.trials is not None:
            return jax.random.binomial(key, self.trials, sigmoid(outputs), dtype=outputs.dtype)
        success = Bernoulli().sample(key, outputs)
        return jnp.stack([success, 1 - success], -1)

    def kl(self, outputs: Array, other: Array) -> Array:
        return (self.trials or 1) * Bernoulli().kl(outputs, other)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        k, n = self._successes_and_trials(targets.astype(outputs.dtype))
        return (k >= 0) & (k <= n) & jnp.isfinite(n)

    def target_shape(self, outputs: Array) -> tuple[int, ...]:
        return outputs.shape if self.trials else (*outputs.shape, 2)

    def multiplicity(self, targets: Array | None) -> Array | None:
        if self.trials is not None:
            return None
        if targets is None:
            raise ValueError(
                "Binomial() reads each row's trials from its targets, (successes, failures), and the Fisher "
                "depends on them. Pass the targets, or use Binomial(trials)."
            )
        return targets.sum(-1, dtype=promoted(targets.dtype))

    def target_mean(self, outputs: Array) -> Array:
        return sigmoid(outputs)

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        arguments = *self._successes_and_trials(targets), scipy.special.expit(outputs)
        return scipy.stats.binom.cdf(*arguments), scipy.stats.binom.pmf(*arguments)

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        k, n = self._successes_and_trials(targets.astype(outputs.dtype))
        return n * Bernoulli().unit_deviance(outputs, k / jnp.where(n == 0, 1, n))

    def _successes_and_trials(self, targets: Any) -> tuple[Any, Any]:
        return (targets, self.trials) if self.trials else (targets[..., 0], targets.sum(-1))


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

    def target_mean(self, outputs: Array) -> Array:
        return jnp.exp(outputs)

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scipy.stats.poisson.cdf(targets, np.exp(outputs)), scipy.stats.poisson.pmf(
            targets, np.exp(outputs)
        )

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        y = targets.astype(outputs.dtype)
        return 2 * jnp.where(
            y == 0, jnp.exp(outputs), y * exp_excess(outputs - jnp.log(jnp.where(y == 0, 1, y)))
        )


@dataclass(frozen=True)
class NegativeBinomial(Likelihood):
    """Outputs are log means. Targets are counts, of variance μ + μ²/`size`. statsmodels' α is 1/`size`."""

    size: float = UNSTATED
    support = "counts of at least 0"
    nuisance_fields = ("size",)
    limiting_families: ClassVar = {"size": Poisson}

    def __post_init__(self) -> None:
        require_scalar("size", self.size, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        """log(Γ(y + r)/(Γ(r)·y!)) + y·log(μ/(μ + r)) + r·log(r/(μ + r)), stable as r grows."""
        y, r, odds = targets.astype(outputs.dtype), self.size, outputs - jnp.log(self.size)
        ways = log_rising(r, y) - gammaln(y + 1)
        return ways + times_log(y, jnp.log(r) + log_sigmoid(odds)) + r * log_sigmoid(-odds)

    def root(self, outputs: Array, v: Array) -> Array:
        """The Fisher is μ·r/(μ + r)."""
        return self.size**0.5 * jnp.exp(log_sigmoid(outputs - jnp.log(self.size)) / 2) * v

    def sample(self, key: Array, outputs: Array) -> Array:
        first, second = jax.random.split(key)
        return jax.random.poisson(second, Gamma(self.size).sample(first, outputs))

    def kl(self, outputs: Array, other: Array) -> Array:
        """μ + r trials, each a success with probability μ/(μ + r)."""
        shift = jnp.log(self.size)
        return (jnp.exp(outputs) + self.size) * Bernoulli().kl(outputs - shift, other - shift)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return Poisson().in_support(outputs, targets)

    def target_mean(self, outputs: Array) -> Array:
        return jnp.exp(outputs)

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        law = scipy.stats.nbinom(self.size, scipy.special.expit(np.log(self.size) - outputs))
        return law.cdf(targets), law.pmf(targets)

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        return 2 * self.kl(jnp.log(targets.astype(outputs.dtype)), outputs)
