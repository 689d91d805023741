"""What a likelihood gives, and what it states about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class _Unstated(float):
    """A number that nobody chose."""


# The default of a field that sets the variance. It is 1, but `fisher_scoring` knows to estimate it.
UNSTATED: float = _Unstated(1.0)


class Likelihood(ABC):
    """Subclass this with `log_prob`, and with `root`, `sample` or both. The rest has defaults.

    Attributes:
        event_ndim: How many trailing axes of the outputs make one term.
        target_ndim: How many trailing axes of the targets make one term.
        support: The valid targets, in words, for error messages.
        output_units: "none" for logits and logarithms, where a change of 1 is large in itself; "targets"
            for a location; "mixed" where a term has both kinds. `natural_gradient` limits its steps by this.
        has_logits: Whether the outputs are the logits of classes, or of a success.
        nuisance_fields: The positive fields of a dataclass that `fisher_scoring` fits under "ml".
        limiting_families: For such a field, the likelihood that this one tends to as the field grows.
    """

    event_ndim: int = 0
    target_ndim: int = 0
    support: str = "finite numbers"
    output_units: Literal["none", "targets", "mixed"] = "none"
    has_logits: bool = False
    nuisance_fields: tuple[str, ...] = ()
    limiting_families: ClassVar[Mapping[str, type["Likelihood"]]] = {}

    @abstractmethod
    def log_prob(self, outputs: Array, targets: Array) -> Array:
        """log p(targets | outputs), one value a term."""

    def root(self, outputs: Array, v: Array) -> Array:
        """S·v for each term, where S·Sᵀ is the Fisher information of the outputs. `v` has their shape."""
        raise NotImplementedError(
            f"{type(self).__name__} has no `root`, so its exact Fisher is not known. Pass "
            'estimator="sampled" and key=jax.random.key(0), which is unbiased, or give it a `root` method.'
        )

    def sample(self, key: Array, outputs: Array) -> Array:
        """Targets drawn from the distribution, for `estimator="sampled"`."""
        raise NotImplementedError(f'Give {type(self).__name__} a `sample` method, or use estimator="exact".')

    def kl(self, outputs: Array, other: Array) -> Array:
        """KL(p(· | outputs) ‖ p(· | other)), one value a term, for `natgrad.kl`."""
        raise NotImplementedError(f"Give {type(self).__name__} a `kl` method to use natgrad.kl.")

    def in_support(self, outputs: Array, targets: Array) -> Array:
        """Whether each target is valid."""
        return jnp.isfinite(targets)

    def target_shape(self, outputs: Array) -> tuple[int | None, ...]:
        """The shape of the targets for these outputs. None stands for any length."""
        return (*outputs.shape[: outputs.ndim - self.event_ndim], *[None] * self.target_ndim)

    @property
    def has_root(self) -> bool:
        """Whether `root` is given. Without it, the optimizers sample."""
        return type(self).root is not Likelihood.root

    def root_rank(self, size: int) -> int:
        """How many leading entries of the last axis of `v`, of length `size`, `root` reads."""
        return size

    def observed_score(self, outputs: Array, targets: Array) -> Array:
        """The s whose s·sᵀ is a term's empirical Fisher: the gradient of `log_prob` in the outputs."""
        return jax.grad(lambda z: self.log_prob(z, targets).sum())(outputs)

    def sampled_score(self, key: Array, outputs: Array) -> Array:
        """A random s whose s·sᵀ has a term's Fisher as its mean: the score of a sampled target."""
        return self.observed_score(outputs, self.sample(key, outputs))

    def multiplicity(self, targets: Array | None) -> Array | None:
        """How many independent trials each term holds, if the targets tell that.

        Then `root`, `sample` and `kl` are those of one trial, and their callers weigh each term by this.
        """
        return None

    # What inference needs. Each follows from `log_prob`, so ask `provides` before relying on it.

    def provides(self, method: str) -> bool:
        """Whether `method` is given, and not merely inherited from a class with another `log_prob`."""
        order = type(self).__mro__
        own, density = (next(c for c in order if name in vars(c)) for name in (method, "log_prob"))
        return own is not Likelihood and order.index(own) <= order.index(density)

    @property
    def unstated_fields(self) -> tuple[str, ...]:
        """The fields that set the variance and were left out, as `scale` is in `Gaussian()`."""
        return tuple(name for name, value in vars(self).items() if isinstance(value, _Unstated))

    @property
    def needs_check(self) -> bool:
        """Whether `check` can test this likelihood, and some of it was written outside natgrad."""
        methods = (getattr(type(self), name) for name in ("log_prob", "root", "sample"))
        return self.provides("sample") and any(not m.__module__.startswith("natgrad.") for m in methods)

    @property
    def is_tempered(self) -> bool:
        """Whether `log_prob` is weighted or smoothed, and so is not the log-probability of the targets."""
        return False

    @property
    def residual_loss(self) -> Literal["squared", "absolute"] | None:
        """What −`log_prob` is of (targets − outputs)/`scale`, if it is one of these two."""
        return None

    def target_mean(self, outputs: Array) -> Array:
        """The mean of the targets. Where the outputs are logits, it is the probabilities."""
        raise NotImplementedError

    def target_cdf(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """P(Y ≤ y) and, if the targets are whole numbers, P(Y = y). It works in numpy float64."""
        raise NotImplementedError

    def unit_deviance(self, outputs: Array, targets: Array) -> Array:
        """Twice what `log_prob` falls short of its maximum over the outputs, one value a term."""
        raise NotImplementedError

    def with_dispersion(self, dispersion: float) -> "Likelihood":
        """The member of this family whose variance is `dispersion` times as large."""
        raise NotImplementedError

    def ml_dispersion(self, deviances: np.ndarray, counts: np.ndarray, precisions: np.ndarray) -> float:
        """The likeliest φ, if each `unit_deviance` was seen `counts` times at dispersion φ/`precisions`."""
        raise NotImplementedError
