"""What can be wrong with a batch's targets and weights, as faults for `checks.guard`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from natgrad.checks import promoted
from natgrad.likelihoods import Likelihood
from natgrad.model.batches import Batch
from natgrad.model.weights import keep

NO_WEIGHT = "All weights are zero, so there is nothing to average. Give some row a positive weight."


def weight_fault(*batches: Batch) -> dict[str, Any]:
    """Some of a model's parts may have no weight in a batch, but not all."""
    if any(batch.weights is None for batch in batches):
        return {}
    return {NO_WEIGHT: ~jnp.array([batch.weights.any() for batch in batches]).any()}


def data_faults(likelihood: Likelihood, outputs: Array, batch: Batch, part: str = "") -> dict[str, Any]:
    """Raise for wrong shapes, and return the faults of value for `guard`. `part` names the likelihood."""
    name, faults = type(likelihood).__name__, {}
    terms = outputs.shape[: outputs.ndim - likelihood.event_ndim]
    if batch.weights is not None:
        if batch.weights.shape != terms[: batch.weights.ndim]:
            raise ValueError(
                f"weights{part} have shape {batch.weights.shape}, but must have the leading axes of {terms}: "
                "one weight a row, or one a token."
            )
        weights = jnp.asarray(batch.weights, promoted(batch.weights.dtype))
        bad = ~(jnp.isfinite(weights) & (weights >= 0)).all()
        faults[f"The weights{part} hold a negative or non-finite value; each must be at least 0."] = bad
    if batch.targets is not None:
        shape, needed = batch.targets.shape, likelihood.target_shape(outputs)
        if len(shape) != len(needed) or any(
            n not in (None, size) for size, n in zip(shape, needed, strict=True)
        ):
            raise ValueError(
                f"targets{part} have shape {shape}, but {name} with outputs of shape {outputs.shape} needs "
                f"{needed}. Nothing is broadcast: reshape the targets. One-hot rows take SoftCategorical()."
            )
        outside = keep(~likelihood.in_support(outputs, jnp.asarray(batch.targets)), batch.weights)
        faults[
            f"Some targets{part} lie outside the support: {name} with outputs of shape {outputs.shape} takes "
            f"{likelihood.support}. Mend those targets, or give them weight 0."
        ] = outside.any()
    return faults
