"""Test a likelihood's `root` against its `log_prob` and `sample`, by Monte Carlo."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.likelihoods.base import Likelihood

_DRAWS = 2**15  # for each term; they show a root that is 3% off
_TERMS, _AXES, _MIXTURES = 8, 8, 4  # how many terms are tested, and along how many directions of each kind
_STANDARD_ERRORS = 6  # a false alarm in a billion comparisons
_ROUNDING = 0.01  # of the Fisher, where draws have no noise to hide it
_EVENTS = 100  # a moment that rests on fewer draws than this has no reliable standard error


def check(likelihood: Likelihood, outputs: Array, key: Array) -> None:
    """Raise a ValueError unless `log_prob`, `sample` and `root` describe one distribution at `outputs`.

    The score s of a sampled target must have mean 0, and its s·sᵀ the mean S·Sᵀ that `root` states. A
    likelihood with no `root` takes the first test alone. Pass typical outputs: where a target is all but
    certain, draws show nothing.
    """
    name, outputs = type(likelihood).__name__, jnp.asarray(outputs, float)
    if outputs.ndim < likelihood.event_ndim or not outputs.size or jnp.isnan(outputs).any():
        raise ValueError(f"check needs outputs for {name}, with no NaN; got shape {outputs.shape}.")
    terms = outputs.reshape(-1, *outputs.shape[outputs.ndim - likelihood.event_ndim :])
    terms = terms[np.unique(np.linspace(0, len(terms) - 1, _TERMS).astype(int))]
    scores, stated = (np.asarray(x, float) for x in _along_directions(likelihood, terms, key))
    if not np.isfinite(scores).all():
        raise ValueError(f"{name}.log_prob has a gradient that is not finite at targets from its `sample`.")

    centred = scores - scores.mean(0)
    reliable = (centred**4).mean(0) < _DRAWS / _EVENTS * (centred**2).mean(0) ** 2
    reliable &= scores.std(0) > _ROUNDING * np.abs(scores.mean(0))  # or every draw was the same target
    if (reliable & _departs(scores, 0.0, _ROUNDING * scores.std(0))).any():
        raise ValueError(
            f"{name}.sample disagrees with its `log_prob`: the score of its draws does not average to 0. "
            "Check that both use the same parameters, and that log_prob drops no term with the outputs."
        )
    if not likelihood.has_root:
        return
    reliable |= (scores == 0).all(0) & (stated > _EVENTS / _DRAWS)  # log_prob ignores this direction
    if (wrong := reliable & (_departs(scores**2, stated, _ROUNDING * stated) | np.isnan(stated))).any():
        term, direction = np.argwhere(wrong)[0]
        raise ValueError(
            f"{name}.root disagrees with its `log_prob` and `sample`. At the outputs {terms[term]}, root "
            f"gives a Fisher of {stated[term, direction]:.4g} in one direction, where {_DRAWS:,} draws give "
            f"{(scores[:, term, direction] ** 2).mean():.4g}. root(outputs, v) must be S·v, for S·Sᵀ the "
            "Fisher of the outputs: mend it, or remove it and use the sampled estimator."
        )


def _departs(draws: np.ndarray, expected: np.ndarray | float, slack: np.ndarray) -> np.ndarray:
    return np.abs(draws.mean(0) - expected) > _STANDARD_ERRORS * draws.std(0) / len(draws) ** 0.5 + slack


def _along_directions(likelihood: Likelihood, terms: Array, key: Array) -> tuple[Array, Array]:
    """For each term and direction d: sampled scores s·d `[draws, terms, directions]`, and |Sᵀd|²."""
    size = math.prod(terms.shape[1:])
    mixtures = np.random.default_rng(0).normal(size=(_MIXTURES * (size > 1), size)) / size**0.5
    directions = jnp.asarray(np.vstack([np.eye(min(size, _AXES), size), mixtures]), terms.dtype)

    def draw(key: Array) -> Array:
        return likelihood.sampled_score(key, terms).reshape(len(terms), size) @ directions.T

    def stated(direction: Array) -> Array:
        _, transposed = jax.vjp(lambda v: likelihood.root(terms, v), jnp.zeros_like(terms))
        (image,) = transposed(jnp.broadcast_to(direction.reshape(terms.shape[1:]), terms.shape))
        return (image.reshape(len(terms), size) ** 2).sum(1)

    @jax.jit
    def both(key: Array) -> tuple[Array, Array]:
        scores = jax.lax.map(draw, jax.random.split(key, _DRAWS), batch_size=256)
        return scores, jax.vmap(stated)(directions).T if likelihood.has_root else jnp.zeros(())

    return both(key)
