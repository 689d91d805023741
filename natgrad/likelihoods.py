"""Distributions over targets, parameterised by a model's outputs.

Log-probabilities keep their constants. A *term* is one target with the outputs that describe it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.special import gammaln

from natgrad.checks import require_count, require_scalar

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gamma",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Laplace",
    "Likelihood",
    "Poisson",
]


class Likelihood(ABC):
    """Subclass this with `log_prob` and `root`. The other methods serve the features that they name.

    Attributes:
        event_ndim: How many trailing axes of the outputs make one term.
        target_ndim: How many trailing axes of the targets make one term.
        support: The valid targets, in words, for error messages.
    """

    event_ndim: ClassVar[int] = 0
    target_ndim: ClassVar[int] = 0
    support: ClassVar[str] = "finite numbers"

    @abstractmethod
    def log_prob(self, outputs: Array, targets: Array) -> Array:
        """log p(targets | outputs), one value a term."""

    @abstractmethod
    def root(self, outputs: Array, v: Array) -> Array:
        """S·v for each term, where S·Sᵀ is the Fisher information of the outputs. `v` has their shape."""

    def sample(self, key: Array, outputs: Array) -> Array:
        """Targets drawn from the distribution, for `estimator="sampled"`."""
        raise NotImplementedError(f'Give {type(self).__name__} a `sample` method, or use estimator="exact".')

    def kl(self, outputs: Array, other: Array) -> Array:
        """KL(p(· | outputs) ‖ p(· | other)), one value a term, for `natgrad.kl`."""
        raise NotImplementedError(f"Give {type(self).__name__} a `kl` method to use natgrad.kl.")

    def in_support(self, outputs: Array, targets: Array) -> Array:
        """Whether each target is valid."""
        return jnp.isfinite(targets)


def _times(weight: Array, log: Array) -> Array:
    """weight·log, with 0·∞ = 0."""
    return weight * jnp.where((weight == 0) & jnp.isinf(log), 0, log)


def _excess(x: Array) -> Array:
    """eˣ − 1 − x."""
    return jnp.expm1(x) - x


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Outputs are logits along the last axis, where −inf masks a class. Targets are class indices."""

    event_ndim = 1
    support = "whole-number labels from 0 to one less than the number of classes"

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        chosen = jnp.arange(outputs.shape[-1]).reshape((1,) * targets.ndim + (-1,)) == targets[..., None]
        return jnp.where(chosen, jax.nn.log_softmax(outputs), 0).sum(-1)

    def root(self, outputs: Array, v: Array) -> Array:
        """S = diag(√p)·Q, for an orthonormal basis Q of the complement of √p. So S·Sᵀ = diag(p) − p·pᵀ.

        S's last column is zero, which saves a backward pass. Q comes from the Householder reflection that
        takes √p to the axis of the likeliest class, where nothing cancels.
        """
        q = jnp.exp(jax.nn.log_softmax(outputs) / 2)
        classes = jax.lax.broadcasted_iota(jnp.int32, q.shape, q.ndim - 1)
        top = classes == q.argmax(-1, keepdims=True)
        spare = jnp.where(top, v, 0).sum(-1, keepdims=True)
        v = jnp.where(top, 0, jnp.where(classes == q.shape[-1] - 1, spare, v))
        return q * (v - (q + top) * (q * v).sum(-1, keepdims=True) / (1 + q.max(-1, keepdims=True)))

    def sample(self, key: Array, outputs: Array) -> Array:
        return jax.random.categorical(key, outputs)

    def kl(self, outputs: Array, other: Array) -> Array:
        log_p, log_q = jax.nn.log_softmax(outputs), jax.nn.log_softmax(other)
        return (_times(jnp.exp(log_p), log_p) - _times(jnp.exp(log_p), log_q)).sum(-1)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        labels = targets.astype(jnp.int32)
        return (labels == targets) & (labels >= 0) & (labels < outputs.shape[-1])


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
            _times(sigmoid(p), log_sigmoid(p)) - _times(sigmoid(p), log_sigmoid(q))
            for p, q in ((outputs, other), (-outputs, -other))
        )  # type: ignore[return-value]

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return (targets >= 0) & (targets <= 1)


@jax.custom_jvp
def _log_bernoulli(z: Array, y: Array) -> Array:
    """y·log σ(z) + (1 − y)·log σ(−z), with one exponential, and no cancellation at saturation."""
    return -_times(jnp.where(z > 0, 1 - y, y), jnp.abs(z)) - jnp.log1p(jnp.exp(-jnp.abs(z)))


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
        return _times(counts, outputs) - jnp.exp(outputs) - gammaln(counts + 1)

    def root(self, outputs: Array, v: Array) -> Array:
        return jnp.exp(outputs / 2) * v

    def sample(self, key: Array, outputs: Array) -> Array:
        return jax.random.poisson(key, jnp.exp(outputs))

    def kl(self, outputs: Array, other: Array) -> Array:
        """λ·log(λ/λ′) − λ + λ′."""
        return jnp.exp(outputs) * _excess(other - outputs)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return jnp.isfinite(targets) & (targets >= 0)


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Outputs are means. `scale` is the standard deviation."""

    scale: float = 1.0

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
        return (_excess(2 * (log_scale - log_scale2)) + ((mean - mean2) * jnp.exp(-log_scale2)) ** 2) / 2


def _pair(outputs: Array) -> tuple[Array, Array]:
    if outputs.shape[-1] != 2:
        raise ValueError(f"The outputs' last axis must hold (mean, log scale); got shape {outputs.shape}.")
    return outputs[..., 0], outputs[..., 1]


@dataclass(frozen=True)
class Laplace(Likelihood):
    """Outputs are medians. `scale` is the mean absolute deviation."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        require_scalar("scale", self.scale, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return -jnp.abs(targets - outputs) / self.scale - jnp.log(2 * self.scale)

    def root(self, outputs: Array, v: Array) -> Array:
        return v / self.scale

    def sample(self, key: Array, outputs: Array) -> Array:
        return outputs + self.scale * jax.random.laplace(key, outputs.shape, outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        return _excess(-jnp.abs(outputs - other) / self.scale)


@dataclass(frozen=True)
class Gamma(Likelihood):
    """Outputs are log means. The variance is mean² / `shape`."""

    shape: float = 1.0
    support = "finite numbers above 0"

    def __post_init__(self) -> None:
        require_scalar("shape", self.shape, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        k, log_y = 1.0 * self.shape, jnp.log(targets.astype(outputs.dtype))
        return k * (jnp.log(k) - 1 - _excess(log_y - outputs)) - log_y - gammaln(k)

    def root(self, outputs: Array, v: Array) -> Array:
        return self.shape**0.5 * v

    def sample(self, key: Array, outputs: Array) -> Array:
        draws = jax.random.gamma(key, self.shape, outputs.shape, outputs.dtype)
        return jnp.maximum(jnp.exp(outputs) * draws / self.shape, jnp.finfo(outputs.dtype).tiny)

    def kl(self, outputs: Array, other: Array) -> Array:
        return self.shape * _excess(outputs - other)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return jnp.isfinite(targets) & (targets > 0)
