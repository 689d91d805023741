"""Each estimator is a set of output cotangents c for each example, with F = Σ (Jᵀc)(Jᵀc)ᵀ / Σ w."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.likelihoods import Likelihood, Weighted
from natgrad.model import Batch, Model, expand, information_weights, zero_masked
from natgrad.tracing.noise import key_for_row, signs_for_rows

ESTIMATORS = ("exact", "sampled", "empirical")
MAX_EXACT_OUTPUTS = 100_000
_MAX_DRAWS = 32  # for each term: they give its Fisher to about a quarter, and the terms average that
_MAX_ENTRIES = 2**22  # of all draws together. Outputs that leave room for few have many terms to average


def require_few_outputs(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_EXACT_OUTPUTS:
        raise ValueError(
            "The exact estimator takes one backward pass for each of an example's outputs, and there are "
            f"{' × '.join(f'{n:,}' for n in shape)} = {math.prod(shape):,}, over {MAX_EXACT_OUTPUTS:,}. "
            'Use estimator="sampled" with a key, which takes one pass and is unbiased.'
        )


def part_key(key: Any, part: int) -> Any:
    """Each part of an objective draws from a key of its own."""
    return key if key is None or part == 0 else jax.random.fold_in(key, ~part % 2**32)


def weighted_root(likelihood: Likelihood, outputs: Array, weights: Array | None, v: Array) -> Array:
    """√w·S·v, where S·Sᵀ is the Fisher of the outputs."""
    return _weighted(likelihood.root(zero_masked(outputs, weights), v), outputs, weights)


def transposed_root(likelihood: Likelihood, outputs: Array, weights: Array | None, change: Array) -> Array:
    """√w·Sᵀ·change. Half its squared length is the KL divergence that a small change of the outputs makes."""
    _, pull = jax.vjp(lambda v: weighted_root(likelihood, outputs, weights, v), jnp.zeros_like(outputs))
    return pull(zero_masked(change, weights))[0]


def output_product(likelihood: Likelihood, outputs: Array, weights: Array | None, change: Array) -> Array:
    """w·S·Sᵀ·change."""
    return weighted_root(likelihood, outputs, weights, transposed_root(likelihood, outputs, weights, change))


def _weighted(cotangent: Array, outputs: Array, weights: Array | None) -> Array:
    cotangent = jnp.where(jnp.isnan(outputs), jnp.nan, cotangent).astype(outputs.dtype)
    if weights is None:
        return cotangent
    return expand(jnp.sqrt(weights.astype(outputs.dtype)), outputs) * zero_masked(cotangent, weights)


def cotangents(
    estimator: str, likelihood: Likelihood, outputs: Array, chunk: Batch, rows: Array, key: Any
) -> tuple[Callable[[Array], Array], int]:
    """The i-th cotangent of every example in the chunk, and how many there are.

    Besides the public estimators there is "signs", for the optimizer: S times random signs. It is unbiased
    as "sampled" is, and varies less, most of all where the model is confident.
    """
    shape, size = outputs.shape[1:], math.prod(outputs.shape[1:])
    weights = chunk.weights if estimator == "empirical" else information_weights(likelihood, outputs, chunk)
    if estimator == "exact":
        require_few_outputs(shape)
        idle = shape[-1] - likelihood.root_rank(shape[-1]) if shape else 0  # columns of S that are zero
        columns = (*shape[:-1], shape[-1] - idle) if shape else ()

        def column(i: Array) -> Array:
            place = i + idle * (i // columns[-1]) if idle else i
            unit = jax.nn.one_hot(place, size, dtype=outputs.dtype).reshape(shape)
            return weighted_root(likelihood, outputs, weights, jnp.broadcast_to(unit, outputs.shape))

        return column, math.prod(columns)
    if estimator == "signs":
        signs = signs_for_rows(key, rows, shape, outputs.dtype)
        return lambda _: weighted_root(likelihood, outputs, weights, signs), 1
    safe = zero_masked(outputs, weights)
    if estimator == "empirical":
        score = likelihood.observed_score(safe, chunk.targets)
    else:
        keys = jax.vmap(key_for_row, (None, 0))(key, rows)
        score = jax.vmap(likelihood.sampled_score)(keys, safe)
    return lambda _: _weighted(score, outputs, weights), 1


def with_root(model: Model) -> Model:
    """`model`, whose one likelihood is given a sampled root if it has none."""
    if model.likelihood.has_root:
        return model
    return Model(model.apply, _SampledRoot(model.likelihood), model.has_aux)


@dataclass(frozen=True)
class _SampledRoot(Weighted):
    """S·Sᵀ = mean s·sᵀ over a term's draws.

    The key is fixed, so that the direction and the quadratic model see one Fisher. Its error changes the
    length of the steps, and not where they lead.
    """

    weight: float = 1.0  # so that all but the root is the likelihood's own
    has_root = True

    def root(self, outputs: Array, v: Array) -> Array:
        size = math.prod(outputs.shape[outputs.ndim - self.event_ndim :])
        draws = min(max(_MAX_ENTRIES // outputs.size, 1), _MAX_DRAWS)
        keys = jax.random.split(jax.random.key(0), draws)
        scores = jax.vmap(lambda key: self.likelihood.sampled_score(key, outputs).reshape(-1, size))(keys)
        rows = scores.swapaxes(0, 1) / draws**0.5  # Sᵀ for each term, [terms, draws, size]
        if draws > size:  # S may have no more columns than v has entries
            rows = jnp.linalg.qr(rows, mode="r")
        return (v.reshape(-1, size)[:, : rows.shape[1], None] * rows).sum(1).reshape(outputs.shape)
