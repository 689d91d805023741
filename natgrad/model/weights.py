"""The weighted mean that the loss, the KL and the Fisher share, in which weight zero means absent."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import is_float
from natgrad.likelihoods import Likelihood
from natgrad.model.batches import Batch, row_count


def expand(leading: Array, like: Array) -> Array:
    """`leading`, with axes of length 1 appended until it has the rank of `like`."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def keep(x: Array, weights: Array | None) -> Array:
    """`x`, zeroed wherever the weight is zero."""
    return x if weights is None else jnp.where(expand(weights.astype(bool), x), x, jnp.zeros_like(x))


def counted_rows(batch: Batch) -> Array:
    """Whether each row has any weight."""
    n = row_count(batch)
    return (
        jnp.ones(n, bool) if batch.weights is None else jnp.asarray(batch.weights, bool).reshape(n, -1).any(1)
    )


def total_weight(batch: Batch, dtype: Any) -> Array:
    """Σ w."""
    return (
        jnp.asarray(row_count(batch), dtype) if batch.weights is None else jnp.sum(batch.weights, dtype=dtype)
    )


def information_weights(likelihood: Likelihood, outputs: Array, batch: Batch) -> Array | None:
    """What weighs each term's Fisher and KL: its weight, times its trials where the targets tell them."""
    trials = likelihood.multiplicity(batch.targets)
    if trials is None:
        return batch.weights
    trials = keep(jnp.asarray(trials, outputs.dtype), batch.weights)
    return (
        trials if batch.weights is None else expand(jnp.asarray(batch.weights, trials.dtype), trials) * trials
    )


def masked(batch: Batch, *, separate: bool = False) -> Batch:
    """The batch with harmless inputs where the weight is zero, since 0·NaN would reach the gradient.

    A masked token loses its NaNs. A masked row that is not finite becomes a copy of a row that counts. A
    finite one may be an input to the other rows, as in a graph network, so it is replaced only where the
    examples are known to be `separate`.
    """
    if batch.weights is None:
        return batch
    counts, rows = jnp.asarray(batch.weights, bool), counted_rows(batch)
    donor = jnp.arange(len(rows)) == jnp.argmax(rows)

    def mend(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        x = jnp.asarray(x)
        intact = rows if separate else rows | jnp.isfinite(x).reshape(len(x), -1).all(1)
        if is_float(x) and x.shape[: counts.ndim] == counts.shape:  # −inf stays: it may be an attention mask
            x = jnp.where(expand(counts, x) | (x < jnp.inf), x, 0)
        copy = keep(x, donor).sum(0, keepdims=True).astype(x.dtype)  # indexing would gather a sharded batch
        return jnp.where(expand(intact, x), x, copy)

    return batch._replace(inputs=jax.tree.map(mend, batch.inputs))


def weighted_mean(terms: Array, weights: Array | None) -> Array:
    """Σ w·term / Σ w, or 0 where nothing has weight."""
    if weights is None:
        return terms.sum() / len(terms)
    weights = jnp.asarray(weights, terms.dtype)
    total = weights.sum()
    return (expand(weights, terms) * keep(terms, weights)).sum() / jnp.where(total == 0, 1, total)
