"""The objective's outputs as a linear function of the parameters, for products with its exact Fisher."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation.estimators import output_product, transposed_root
from natgrad.estimation.in_step import TracedPart
from natgrad.model import Batch, information_weights, keep, output_loss, total_weight
from natgrad.operators.space import Leaves, working_dtype
from natgrad.optimizer.policy import POLICY
from natgrad.optimizer.sampled_root import with_root
from natgrad.tracing.derivatives import linearize


class Tangent:
    """One part's outputs on `batch`, and their Jacobian J in the parameters.

    The part's Fisher is JᵀHJ / Σ w, where H = w·S·Sᵀ is that of the outputs.
    """

    def __init__(self, part: TracedPart, batch: Batch) -> None:
        self.batch, self.likelihood, self._examples = batch, with_root(part.model).likelihood, part.examples
        self.dtype = working_dtype(part.examples.leaves)
        self._function, self._floats = part.examples.of_floats(
            lambda leaves: part.model.outputs(part.examples.space.unflatten(leaves), batch)
        )
        self.outputs, self._push = linearize(self._function, self._floats)
        self._weights = information_weights(self.likelihood, self.outputs, batch)
        self._count = divisor(batch, self.dtype)

    @functools.cached_property
    def spread(self) -> Array:
        """The standard deviation of the outputs between terms, without padding and masked outputs."""
        outputs, weights = self.outputs.astype(self.dtype), self.batch.weights
        counts = jnp.abs(outputs) < POLICY.masked_output
        if weights is not None:
            counts &= jnp.expand_dims(weights != 0, range(weights.ndim, outputs.ndim))
        width = outputs.shape[-1] if outputs.ndim > 1 else 1
        counts, outputs = (
            x.reshape(-1, width).astype(self.dtype) for x in (counts, jnp.where(counts, outputs, 0))
        )
        ones = jnp.ones(len(counts), self.dtype)  # products compile and run faster than sums
        n = jnp.matmul(ones, counts, precision="highest")
        means = jnp.matmul(ones, outputs, precision="highest") / jnp.maximum(n, 1)
        return jnp.sqrt((counts * (outputs - means[None]) ** 2).sum() / jnp.maximum(n.sum(), 1))

    def after(self, step: Leaves) -> Array:
        """The outputs at θ + step."""
        return self._function(
            {i: (x.astype(step[i].dtype) + step[i]).astype(x.dtype) for i, x in self._floats.items()}
        )

    def loss(self, outputs: Array) -> Array:
        return output_loss(self.likelihood, outputs, self.batch)

    def push(self, v: Leaves) -> Array:
        """J·v."""
        change = self._push({i: v[i].astype(x.dtype) for i, x in self._floats.items()})
        return keep(change, self.batch.weights)

    def whitened(self, change: Array) -> Array:
        """√(w / Σ w)·Sᵀ·change. For change = J·v, its squared length is vᵀFv."""
        root = transposed_root(self.likelihood, self.outputs, self._weights, change)
        return root.astype(self.dtype) / jnp.sqrt(self._count)

    def pull(self, change: Array) -> Leaves:
        """JᵀH·change / Σ w. So F·v is `pull(push(v))`."""
        cotangent = output_product(self.likelihood, self.outputs, self._weights, change)
        (sums,) = self._examples.in_range(jax.vjp(self._function, self._floats)[1], cotangent, by_row=False)
        return [
            sums[i].astype(self.dtype) / self._count if i in sums else jnp.zeros(shape, self.dtype)
            for i, shape in enumerate(self._examples.space.shapes)
        ]


def divisor(batch: Batch, dtype: jnp.dtype) -> Array:
    """Σ w, or 1 for a part with no weight, whose sums are 0."""
    total = total_weight(batch, dtype)
    return jnp.where(total == 0, 1, total)


def summed(vectors: list[Leaves]) -> Leaves:
    return [sum(others, first) for first, *others in zip(*vectors, strict=True)]
