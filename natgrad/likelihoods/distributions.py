"""A likelihood from the distributions of another library."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.likelihoods.base import Likelihood


def from_distribution(make: Callable[[Array], Any], event_ndim: int = 1) -> Likelihood:
    """The likelihood of `make(outputs)`, an object with `log_prob` and `sample`, as in distrax or NumPyro.

    It has no `root`: the optimizers sample from it, and `natgrad.fisher` takes `estimator="sampled"`.

    Args:
        make: Builds the distribution of the targets from outputs with any number of leading axes.
        event_ndim: How many trailing axes of the outputs describe one target. It is 0 where each output has
            a target of its own.
    """
    if not callable(make):
        raise TypeError(f"from_distribution takes a function from outputs to a distribution; got {make!r}.")
    if not isinstance(event_ndim, int) or event_ndim < 0:
        raise ValueError(f"event_ndim must be a whole number of at least 0; got {event_ndim!r}.")
    return Distribution(make, event_ndim)


@dataclass(frozen=True)
class Distribution(Likelihood):
    """What `from_distribution` returns."""

    make: Callable[[Array], Any]
    event_ndim: int = 1
    support = "finite values to which the distribution gives a probability"
    output_units = "mixed"

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        """A distribution with more batch axes than there are terms is that of independent entries."""
        values, terms = self.make(outputs).log_prob(targets), outputs.shape[: outputs.ndim - self.event_ndim]
        if values.shape[: len(terms)] != terms:
            raise ValueError(
                f"log_prob has shape {values.shape} for outputs of shape {outputs.shape}, but with "
                f"event_ndim={self.event_ndim} it must start with {terms}. Set event_ndim to the number of "
                "trailing axes of the outputs that describe one target."
            )
        return values.sum(range(len(terms), values.ndim))

    def sample(self, key: Array, outputs: Array) -> Array:
        draw = self.make(outputs).sample
        return draw(seed=key) if "seed" in inspect.signature(draw).parameters else draw(key)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        constraint: Any = getattr(self.make(outputs), "support", None)  # NumPyro's; distrax states none
        return constraint.check(targets) if hasattr(constraint, "check") else jnp.isfinite(targets)

    def target_shape(self, outputs: Array) -> tuple[int, ...]:
        return jax.eval_shape(lambda z: self.sample(jax.random.key(0), z), outputs).shape
