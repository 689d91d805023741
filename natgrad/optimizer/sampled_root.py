"""A root of the outputs' Fisher for a likelihood that has none, from the scores of sampled targets."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.likelihoods import Likelihood
from natgrad.model import Model

_MAX_DRAWS = 32  # for each term: they give its Fisher to about a quarter, and the terms average that
_MAX_ENTRIES = 2**22  # of all draws together. Outputs that leave room for few have many terms to average


def with_root(model: Model) -> Model:
    """`model`, whose one likelihood is given a sampled root if it has none."""
    if model.likelihood.has_root:
        return model
    return Model(model.apply, _SampledRoot(model.likelihood), model.has_aux)


@dataclass(frozen=True)
class _SampledRoot(Likelihood):
    """S·Sᵀ = mean s·sᵀ over a term's draws.

    The key is fixed, so that the direction and the quadratic model see one Fisher. Its error changes the
    length of the steps, and not where they lead.
    """

    likelihood: Likelihood

    def __post_init__(self) -> None:
        stated = ("event_ndim", "target_ndim", "support", "output_units")
        vars(self).update({name: getattr(self.likelihood, name) for name in stated})

    def root(self, outputs: Array, v: Array) -> Array:
        size = math.prod(outputs.shape[outputs.ndim - self.event_ndim :])
        draws = min(max(_MAX_ENTRIES // outputs.size, 1), _MAX_DRAWS)
        keys = jax.random.split(jax.random.key(0), draws)
        scores = jax.vmap(lambda key: self.likelihood.sampled_score(key, outputs).reshape(-1, size))(keys)
        rows = scores.swapaxes(0, 1) / draws**0.5  # Sᵀ for each term, [terms, draws, size]
        if draws > size:  # S may have no more columns than v has entries
            rows = jnp.linalg.qr(rows, mode="r")
        return (v.reshape(-1, size)[:, : rows.shape[1], None] * rows).sum(1).reshape(outputs.shape)

    def log_prob(self, outputs: Array, targets: Array) -> Array:
        return self.likelihood.log_prob(outputs, targets)

    def in_support(self, outputs: Array, targets: Array) -> Array:
        return self.likelihood.in_support(outputs, targets)

    def target_shape(self, outputs: Array) -> tuple[int | None, ...]:
        return self.likelihood.target_shape(outputs)
