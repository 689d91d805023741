"""Likelihoods over classes, whose outputs are logits."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from natgrad.likelihoods.base import Likelihood
from natgrad.likelihoods.numerics import relative_entropy, times_log

_SUM_TOLERANCE = 0.02  # of soft targets, which may have been rounded to bfloat16 or to a few decimals


class _Softmax(Likelihood):
    """What does not depend on the form of the targets."""

    event_ndim = 1
    has_logits = True

    def root(self, outputs: Array, v: Array) -> Array:
        """S = diag(√p)·Q, for an orthonormal basis Q of the complement of √p. So S·Sᵀ = diag(p) − p·pᵀ.

        S's last column is zero, which saves a backward pass. Q comes from the Householder reflection that
        takes √p to the axis of the likeliest class, where nothing cancels.
        """
        q = jnp.exp(jax.nn.log_softmax(outputs) / 2)
        classes = jax.lax.broadcasted_iota(jnp.int32, q.shape, q.ndim - 1)
        top = classes == q.argmax(-1, keepdims=True).astype(jnp.int32)
        spare = jnp.where(top, v, 0).sum(-1, keepdims=True)
        v = jnp.where(top, 0, jnp.where(classes == q.shape[-1] - 1, spare, v))
        normal = q + top.astype(q.dtype)
        return q * (v - normal * (q * v).sum(-1, keepdims=True) / (1 + q.max(-1, keepdims=True)))

    def root_rank(self, size: int) -> int:
        return max(size - 1, 1) if type(self).root is _Softmax.root else size

    def kl(self, outputs: Array, other: Array) -> Array:
        log_p, log_q = jax.nn.log_softmax(outputs), jax.nn.log_softmax(other)
        return (times_log(jnp.exp(log_p), log_p) - times_log(jnp.exp(log_p), log_q)).sum(-1)


@dataclass(frozen=True)
class Categorical(_Softmax):
    """Outputs are logits along the last axis, where −inf masks a class. Targets are class indices.

    Attributes:
        smoothing: Label smoothing: this share of each target is spread over the classes that are not masked.
            It changes the loss and the empirical Fisher, and leaves the Fisher as it is.
    """

    smoothing: float = field(default=0.0, kw_only=True)
    support = "whole-number labels from 0 to one less than the number of classes"

    def __post_init__(self) -> None:
        if not 0 <= self.smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1; got {self.smoothing}.")

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        log_p = jax.nn.log_softmax(outputs)
        chosen = jnp.where(_is_label(outputs, targets), log_p, 0).sum(-1)
        if not self.smoothing:
            return chosen
        return (1 - self.smoothing) * chosen + self.smoothing * log_p.mean(-1, where=outputs != -jnp.inf)

    def sample(self, key: Array, outputs: Array) -> Array:
        return jax.random.categorical(key, outputs)

    def sampled_score(self, key: Array, outputs: Array) -> Array:
        """A drawn label is not smoothed, which would bias the Fisher."""
        if self.smoothing:
            return Categorical().sampled_score(key, outputs)
        return super().sampled_score(key, outputs)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        labels = targets.astype(jnp.int32)
        return (labels.astype(targets.dtype) == targets) & (labels >= 0) & (labels < outputs.shape[-1])

    @property
    def is_tempered(self) -> bool:
        return self.smoothing > 0

    def target_mean(self, outputs: Array) -> Array:
        return jax.nn.softmax(outputs)

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p, classes = scipy.special.softmax(outputs, axis=-1), np.arange(outputs.shape[-1])
        return (p * (classes <= targets[..., None])).sum(-1), (p * (classes == targets[..., None])).sum(-1)

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        return -2 * self.log_prob(outputs, targets)


def _is_label(outputs: Array, targets: Array) -> Array:
    classes = jnp.arange(outputs.shape[-1], dtype=jnp.int32).reshape((1,) * targets.ndim + (-1,))
    return classes == targets[..., None].astype(jnp.int32)


@dataclass(frozen=True)
class SoftCategorical(_Softmax):
    """Outputs are logits along the last axis. Targets are probabilities, as in mixup and distillation."""

    target_ndim = 1
    support = "probabilities that sum to 1 over the last axis"

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return times_log(targets.astype(outputs.dtype), jax.nn.log_softmax(outputs)).sum(-1)

    def sample(self, key: Array, outputs: Array) -> Array:
        return _is_label(outputs, jax.random.categorical(key, outputs)).astype(outputs.dtype)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return (targets >= 0).all(-1) & (jnp.abs(targets.sum(-1, dtype=outputs.dtype) - 1) < _SUM_TOLERANCE)

    def target_shape(self, outputs: Array) -> tuple[int, ...]:
        return outputs.shape

    def target_mean(self, outputs: Array) -> Array:
        return jax.nn.softmax(outputs)

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        return 2 * relative_entropy(targets.astype(outputs.dtype), jax.nn.log_softmax(outputs)).sum(-1)
