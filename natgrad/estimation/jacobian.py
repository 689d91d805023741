"""The Jacobian J of a batch's outputs in the parameters, and the exact Fisher that follows from it.

F = JᵀHJ / Σ w, where H = w·S·Sᵀ is the Fisher of the outputs. So F = RᵀR, with R = √(w / Σ w)·SᵀJ.
"""

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import is_float
from natgrad.estimation.estimators import output_product, transposed_root, with_root
from natgrad.estimation.in_step import TracedPart
from natgrad.model import Batch, information_weights, total_weight, zero_masked
from natgrad.operators.space import Leaves, working_dtype
from natgrad.tracing.derivatives import linearize


class Jacobian:
    """One part's `outputs` on `batch`, as a linear function of the parameters."""

    def __init__(self, part: TracedPart, batch: Batch) -> None:
        self.batch, self.likelihood, self._examples = batch, with_root(part.model).likelihood, part.examples
        self.dtype = working_dtype(part.examples.leaves)
        self._function, self._floats = part.examples.of_floats(
            lambda leaves: part.examples.outputs_of(part.model, leaves, batch)
        )
        self.outputs, self._push = linearize(self._function, self._floats)
        self._weights = information_weights(self.likelihood, self.outputs, batch)
        self._count = divisor(batch, self.dtype)

    def push(self, v: Leaves) -> Array:
        """J·v."""
        change = self._push({i: v[i].astype(x.dtype) for i, x in self._floats.items()})
        return zero_masked(change, self.batch.weights)

    def whitened(self, change: Array) -> Array:
        """√(w / Σ w)·Sᵀ·change. For change = J·v it is R·v, whose squared length is vᵀFv."""
        root = transposed_root(self.likelihood, self.outputs, self._weights, change)
        return root.astype(self.dtype) / jnp.sqrt(self._count)

    def pull(self, change: Array) -> Leaves:
        """JᵀH·change / Σ w. So F·v is `pull(push(v))`."""
        cotangent = output_product(self.likelihood, self.outputs, self._weights, change)
        (sums,) = jax.vjp(self._function, self._floats)[1](cotangent)
        return [
            sums[i].astype(self.dtype) / self._count if i in sums else jnp.zeros(shape, self.dtype)
            for i, shape in enumerate(self._examples.space.shapes)
        ]


def outputs_after(part: TracedPart, step: Leaves) -> Array:
    """The part's outputs at θ + step, where that sum is rounded to the parameters' types."""
    examples = part.examples
    leaves = [
        (x.astype(dx.dtype) + dx).astype(dtype).astype(x.dtype) if is_float(x) else x
        for x, dx, dtype in zip(examples.leaves, step, examples.dtypes, strict=True)
    ]
    return examples.outputs_of(part.model, leaves, part.batch)


def divisor(batch: Batch, dtype: jnp.dtype) -> Array:
    """Σ w, or 1 for a part with no weight, whose sums are 0."""
    total = total_weight(batch, dtype)
    return jnp.where(total == 0, 1, total)
