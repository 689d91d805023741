"""Likelihoods of real numbers."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.scipy.special import gammaln

from natgrad.checks import require_scalar
from natgrad.likelihoods.base import UNSTATED, Likelihood
from natgrad.likelihoods.numerics import exp_excess, log_rising

_NORMAL_BELOW = 1e-8  # a Gamma's 1/shape, under which its normal limit is closer than log k − ψ(k) can tell


def _residual(outputs: Array, targets: Array) -> Array:
    """targets − outputs, in the wider of their types."""
    with jax.numpy_dtype_promotion("standard"):
        return targets - outputs


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Outputs are means. `scale` is the standard deviation.

    Left out, it is 1 in the loss and the Fisher, and `fisher_scoring` estimates it. The same goes for the
    `scale`, `shape` and `size` of the other likelihoods.
    """

    scale: float = UNSTATED
    output_units = "targets"

    def __post_init__(self) -> None:
        require_scalar("scale", self.scale, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return -((_residual(outputs, targets) / self.scale) ** 2 + jnp.log(2 * jnp.pi * self.scale**2)) / 2

    def root(self, outputs: Array, v: Array) -> Array:
        return v / self.scale

    def sample(self, key: Array, outputs: Array) -> Array:
        return outputs + self.scale * jax.random.normal(key, outputs.shape, outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        return ((outputs - other) / self.scale) ** 2 / 2

    @property
    def residual_loss(self) -> Literal["squared"] | None:
        return "squared" if self.provides("residual_loss") else None

    def target_mean(self, outputs: Array) -> Array:
        return outputs

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, None]:
        return scipy.stats.norm.cdf(targets, outputs, self.scale), None

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        return (_residual(outputs, targets) / self.scale) ** 2

    def with_dispersion(self, dispersion: float) -> "Gaussian":
        return Gaussian(self.scale * dispersion**0.5)

    def ml_dispersion(self, deviances: np.ndarray, counts: np.ndarray, precisions: np.ndarray) -> float:
        return np.average(precisions * deviances, weights=counts)


@dataclass(frozen=True)
class HeteroscedasticGaussian(Likelihood):
    """A Gaussian with a predicted scale. The last axis of the outputs holds (mean, log scale)."""

    event_ndim = 1
    output_units = "mixed"

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        mean, log_scale = _pair(outputs)
        return -((_residual(mean, targets) * jnp.exp(-log_scale)) ** 2 + jnp.log(2 * jnp.pi)) / 2 - log_scale

    def root(self, outputs: Array, v: Array) -> Array:
        return jnp.stack([jnp.exp(-_pair(outputs)[1]) * v[..., 0], 2**0.5 * v[..., 1]], -1)

    def sample(self, key: Array, outputs: Array) -> Array:
        mean, log_scale = _pair(outputs)
        return mean + jnp.exp(log_scale) * jax.random.normal(key, mean.shape, mean.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        (mean, log_scale), (mean2, log_scale2) = _pair(outputs), _pair(other)
        return (exp_excess(2 * (log_scale - log_scale2)) + ((mean - mean2) * jnp.exp(-log_scale2)) ** 2) / 2

    def target_mean(self, outputs: Array) -> Array:
        return _pair(outputs)[0]

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, None]:
        return scipy.stats.norm.cdf(targets, outputs[..., 0], np.exp(outputs[..., 1])), None


def _pair(outputs: Array) -> tuple[Array, Array]:
    if outputs.shape[-1] != 2:
        raise ValueError(f"The outputs' last axis must hold (mean, log scale); got shape {outputs.shape}.")
    return outputs[..., 0], outputs[..., 1]


@dataclass(frozen=True)
class Laplace(Likelihood):
    """Outputs are medians. `scale` is the mean absolute deviation."""

    scale: float = UNSTATED
    output_units = "targets"

    def __post_init__(self) -> None:
        require_scalar("scale", self.scale, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return -jnp.abs(_residual(outputs, targets)) / self.scale - jnp.log(2 * self.scale)

    def root(self, outputs: Array, v: Array) -> Array:
        return v / self.scale

    def sample(self, key: Array, outputs: Array) -> Array:
        return outputs + self.scale * jax.random.laplace(key, outputs.shape, outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        return exp_excess(-jnp.abs(outputs - other) / self.scale)

    @property
    def residual_loss(self) -> Literal["absolute"] | None:
        return "absolute" if self.provides("residual_loss") else None

    def target_mean(self, outputs: Array) -> Array:
        return outputs

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, None]:
        return scipy.stats.laplace.cdf(targets, outputs, self.scale), None

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        return 2 * jnp.abs(_residual(outputs, targets)) / self.scale

    def with_dispersion(self, dispersion: float) -> "Laplace":
        return Laplace(self.scale * dispersion**0.5)

    def ml_dispersion(self, deviances: np.ndarray, counts: np.ndarray, precisions: np.ndarray) -> float:
        return np.average(np.sqrt(precisions) * deviances / 2, weights=counts) ** 2


@dataclass(frozen=True)
class StudentT(Likelihood):
    """Outputs are locations. Few degrees of freedom `df` make heavy tails, so outliers count little."""

    df: float = 4.0
    scale: float = UNSTATED
    output_units = "targets"
    nuisance_fields = ("scale",)
    limiting_families: ClassVar = {"df": Gaussian}

    def __post_init__(self) -> None:
        require_scalar("df", self.df, positive=True)
        require_scalar("scale", self.scale, positive=True)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        peak = log_rising(self.df / 2, 0.5) - jnp.log(2 * jnp.pi) / 2 - jnp.log(self.scale)
        return peak - StudentT.unit_deviance(self, outputs, targets) / 2

    def root(self, outputs: Array, v: Array) -> Array:
        return ((self.df + 1) / (self.df + 3)) ** 0.5 / self.scale * v

    def sample(self, key: Array, outputs: Array) -> Array:
        return outputs + self.scale * jax.random.t(key, self.df, outputs.shape, outputs.dtype)

    def kl(self, outputs: Array, other: Array) -> Array:
        """It has no closed form. This is the trapezoid rule in asinh t, with t and −t taken together."""
        u, spacing = np.linspace(0, 12, 241, retstep=True)
        t, shape = np.sinh(u), (1,) * outputs.ndim + (-1,)
        masses = spacing * np.cosh(u) * scipy.stats.t.pdf(t, self.df) * np.where(u > 0, 1, 0.5)
        t2, masses = (jnp.asarray(x, outputs.dtype).reshape(shape) for x in (t**2, masses))
        d2 = ((outputs - other) / self.scale)[..., None] ** 2
        excess = d2 * (2 * (self.df - t2) + d2) / (self.df + t2) ** 2
        above_minus_one = jnp.maximum(excess, jnp.finfo(outputs.dtype).eps - 1)  # whatever the rounding
        return (self.df + 1) / 2 * (masses * jnp.log1p(above_minus_one)).sum(-1)

    def target_mean(self, outputs: Array) -> Array:
        return outputs

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, None]:
        return scipy.stats.t.cdf(targets, self.df, outputs, self.scale), None

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        return (self.df + 1) * jnp.log1p((_residual(outputs, targets) / self.scale) ** 2 / self.df)


@dataclass(frozen=True)
class Gamma(Likelihood):
    """Outputs are log means. The variance is mean² / `shape`."""

    shape: float = UNSTATED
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

    def target_mean(self, outputs: Array) -> Array:
        return jnp.exp(outputs)

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, None]:
        return scipy.stats.gamma.cdf(targets, self.shape, scale=np.exp(outputs) / self.shape), None

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        return 2 * self.shape * exp_excess(jnp.log(targets.astype(outputs.dtype)) - outputs)

    def with_dispersion(self, dispersion: float) -> "Gamma":
        return Gamma(self.shape / dispersion)

    def ml_dispersion(self, deviances: np.ndarray, counts: np.ndarray, precisions: np.ndarray) -> float:
        """With each term's shape k, φ solves φ·mean(2k·(log k − ψ(k))) = the mean deviance.

        Each 2k·(log k − ψ(k)) lies between 1 and 2, and tends to 1 as k grows.
        """
        deviance = np.average(precisions * deviances, weights=counts)
        if deviance <= _NORMAL_BELOW * self.shape * precisions.min():
            return deviance

        def excess(share: float) -> float:
            k = self.shape * precisions / (share * deviance)
            return share * np.average(2 * k * (np.log(k) - scipy.special.psi(k)), weights=counts) - 1

        return deviance * scipy.optimize.brentq(excess, 0.4, 1.1)
