"""A likelihood that counts more or less than the others in a loss."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jax import Array

from natgrad.checks import require_scalar
from natgrad.likelihoods.base import Likelihood


@dataclass(frozen=True)
class Weighted(Likelihood):
    """`likelihood`, with its log-probability, KL and Fisher (by any estimator) multiplied by `weight`."""

    likelihood: Likelihood
    weight: float

    def __post_init__(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise TypeError(f"Weighted takes a likelihood and then its weight; got {self.likelihood!r}.")
        require_scalar("weight", self.weight)
        stated = ("event_ndim", "target_ndim", "support", "output_units", "has_logits")
        vars(self).update({name: getattr(self.likelihood, name) for name in stated})

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return self.weight * self.likelihood.log_prob(outputs, targets)

    def kl(self, outputs: Array, other: Array) -> Array:
        return self.weight * self.likelihood.kl(outputs, other)

    def root(self, outputs: Array, v: Array) -> Array:
        return self.weight**0.5 * self.likelihood.root(outputs, v)

    def observed_score(self, outputs: Array, targets: Array) -> Array:
        return self.weight**0.5 * self.likelihood.observed_score(outputs, targets)

    def sampled_score(self, key: Array, outputs: Array) -> Array:
        return self.weight**0.5 * self.likelihood.sampled_score(key, outputs)

    def sample(self, key: Array, outputs: Array) -> Array:
        return self.likelihood.sample(key, outputs)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return self.likelihood.in_support(outputs, targets)

    def target_shape(self, outputs: Array) -> tuple[int | None, ...]:
        return self.likelihood.target_shape(outputs)

    @property
    def has_root(self) -> bool:
        return self.likelihood.has_root

    def root_rank(self, size: int) -> int:
        return self.likelihood.root_rank(size)

    def multiplicity(self, targets: Array | None) -> Array | None:
        return self.likelihood.multiplicity(targets)

    @property
    def is_tempered(self) -> bool:
        return True

    @property
    def residual_loss(self) -> Literal["squared", "absolute"] | None:
        return self.likelihood.residual_loss

    def provides(self, method: str) -> bool:
        return super().provides(method) and self.likelihood.provides(method)

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return self.likelihood.target_cdf(outputs, targets)
