"""The loss and the true KL, row by row, so that they add up over chunks and have a standard error."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree
from natgrad.finetuning.devices import placed
from natgrad.model import Batch, Model, expand, information_weights, masked, parts_of, zero_masked

TOLERANCE = 1.2  # times the budget, which the true KL is not to exceed
_ERRORS = 3  # standard errors. Two would often be too few, since a few rows have most of a KL


class Measurement(NamedTuple):
    """A weighted mean over so many `rows`, and its standard error."""

    mean: float
    error: float
    rows: int

    def bound(self, rows: int | None = None) -> float:
        """What has to be within a budget, for the true mean to be at most a fifth over it.

        That is the mean, or more where a few rows make most of it. `rows` foresees one on that many rows.
        """
        error = self.error * math.sqrt(self.rows / (rows or self.rows))
        return max(self.mean, (self.mean + _ERRORS * error) / TOLERANCE)


def loss_by_row(model: Model, params: PyTree, chunk: Batch) -> Array:
    """−Σ w·log p within each row, `[likelihoods, rows]`."""
    sums = []
    for _, part, batch in parts_of(model, chunk):
        outputs = zero_masked(part.outputs(params, masked(batch)), batch.weights)
        sums.append(_by_row(-part.likelihood.log_prob(outputs, batch.targets), batch.weights))
    return jnp.stack(sums)


def kl_by_row(model: Model, before: PyTree, params: PyTree, chunk: Batch) -> Array:
    """Σ w·KL(p(· | before) ‖ p(· | params)) within each row, `[likelihoods, rows]`."""
    sums = []
    for _, part, batch in parts_of(model, chunk):
        old, new = (zero_masked(part.outputs(x, masked(batch)), batch.weights) for x in (before, params))
        sums.append(_by_row(part.likelihood.kl(old, new), information_weights(part.likelihood, old, batch)))
    return jnp.stack(sums)


def _by_row(terms: Array, weights: Array | None) -> Array:
    weighted = expand(jnp.asarray(weights, terms.dtype), terms) * zero_masked(terms, weights)
    return weighted.reshape(len(terms), -1).sum(1)


def mean_loss(model: Model, params: PyTree, chunks: Sequence[Batch]) -> Measurement:
    """`model.loss` on all rows of `chunks`."""
    return measured(lambda chunk: jax.jit(loss_by_row)(model, params, chunk), model, chunks)


def mean_kl(model: Model, before: PyTree, params: PyTree, chunks: Sequence[Batch]) -> Measurement:
    """`natgrad.kl` on all rows of `chunks`."""
    return measured(lambda chunk: jax.jit(kl_by_row)(model, before, params, chunk), model, chunks)


def inverse_weights(model: Model, chunks: Sequence[Batch]) -> np.ndarray:
    """1 / Σ w for each likelihood, or 0 for one that has no weight."""
    totals = weights_by_row(model, chunks).sum(1)
    return np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)


def weights_by_row(model: Model, chunks: Sequence[Batch]) -> np.ndarray:
    """Σ w within each row, `[likelihoods, rows]`."""
    each = [
        [w.reshape(len(w), -1).sum(1, float) for _, _, (_, _, w, _) in parts_of(model, x)] for x in chunks
    ]
    return np.hstack(each)


def measured(by_row: Callable[[Batch], Array], model: Model, chunks: Sequence[Batch]) -> Measurement:
    """The mean of what `by_row` sums, with the error of a ratio. With one row, the error is the mean."""
    sums = np.hstack([np.asarray(by_row(placed(chunk)), float) for chunk in chunks])
    weights, inverses = weights_by_row(model, chunks), inverse_weights(model, chunks)
    means, rows = sums.sum(1) * inverses, int(weights.any(0).sum())
    deviations = inverses @ (sums - means[:, None] * weights)
    mean = float(means.sum())
    return Measurement(
        mean, math.sqrt(deviations @ deviations * rows / (rows - 1)) if rows > 1 else abs(mean), rows
    )
