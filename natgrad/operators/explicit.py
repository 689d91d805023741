"""Operators that store every entry that they have: a dense matrix, or a diagonal."""

import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, Scalar, all_finite, guard
from natgrad.operators.base import Operator, pytree
from natgrad.operators.space import Leaves, Space, grown, ravel, working_dtype


@pytree
class Diagonal(Operator):
    """A diagonal matrix."""

    values: tuple[Array, ...]

    @classmethod
    def of(cls, values: PyTree, *, count: Scalar = 1.0) -> "Diagonal":
        """The operator with the given diagonal. All ones makes `EWC` an L2 penalty."""
        space = Space.of(values)
        leaves = [jnp.array(leaf) for leaf in space.flatten(values)]
        bad = ~all_finite(leaves) | jnp.array([(leaf < 0).any() for leaf in leaves]).any()
        leaves = guard(leaves, {"A Fisher's diagonal must be finite and at least 0.": bad})
        return cls(space, jnp.asarray(count, working_dtype(leaves)), tuple(leaves))

    def _matvec(self, v: Leaves) -> Leaves:
        return [f * x for f, x in zip(self.values, v, strict=True)]

    def _diagonal(self) -> Leaves:
        return list(self.values)

    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, dict[str, Array]]:
        return [x / (f + damping) for f, x in zip(self.values, v, strict=True)], {}

    def _logdet(self, damping: Scalar) -> Array:
        return jnp.asarray(sum(jnp.log(f + damping).sum() for f in self.values))

    def _colour(self, noise: Leaves, damping: Scalar) -> Leaves:
        return [x / jnp.sqrt(f + damping) for f, x in zip(self.values, noise, strict=True)]

    def _scaled(self, factor: Array) -> Operator:
        return self._weighted([factor] * len(self.values))

    def _weighted(self, weights: Leaves) -> Operator:
        return self._with(
            values=tuple(w.astype(f.dtype) * f for w, f in zip(weights, self.values, strict=True))
        )

    def _plus(self, other: Operator) -> Operator | None:
        if not isinstance(other, Diagonal):
            return None
        values = tuple(f + g for f, g in zip(self.values, other.values, strict=True))
        return self._with(count=self.count + other.count, values=values)

    def _grown(self, space: Space) -> Operator:
        return Diagonal(space, self.count, tuple(grown(self.values, self.space, space, self.count.dtype)))


@pytree
class Dense(Operator):
    """A full matrix."""

    matrix: Array

    def _matvec(self, v: Leaves) -> Leaves:
        return self.space.unravel(self.matrix @ ravel(v))

    def _diagonal(self) -> Leaves:
        return self.space.unravel(jnp.diag(self.matrix))

    def _to_dense(self) -> Array:
        return self.matrix

    def _factorised(self, damping: Scalar) -> tuple[Array, Array, Array]:
        """s, Λ and Q with F + damping·I = s·Q·Λ·Qᵀ·s.

        Scaling to a unit diagonal makes the accuracy independent of the parameters' units. Unlike
        Cholesky, this survives the rounding that takes an eigenvalue of F a little below zero.
        """
        scale = jnp.sqrt(jnp.diag(self.matrix) + damping)
        safe = jnp.where(scale == 0, 1, scale)
        damped = self.matrix + damping * jnp.eye(len(scale), dtype=scale.dtype)
        values, vectors = jnp.linalg.eigh(damped / jnp.outer(safe, safe))
        rounding = 4 * jnp.finfo(values.dtype).eps * values[-1]
        floor = jnp.maximum(damping / safe.max() ** 2, -values[0])
        values = jnp.where(damping > 0, jnp.maximum(values, floor), jnp.where(values < rounding, 0, values))
        return scale, values, vectors

    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, dict[str, Array]]:
        scale, values, vectors = self._factorised(damping)
        return self.space.unravel(vectors @ (ravel(v) / scale @ vectors / values) / scale), {}

    def _logdet(self, damping: Scalar) -> Array:
        scale, values, _ = self._factorised(damping)
        return jnp.log(values).sum() + 2 * jnp.log(scale).sum()

    def _colour(self, noise: Leaves, damping: Scalar) -> Leaves:
        scale, values, vectors = self._factorised(damping)
        return self.space.unravel(vectors @ (ravel(noise) / jnp.sqrt(values)) / scale)

    def _scaled(self, factor: Array) -> Operator:
        return self._with(matrix=factor * self.matrix)

    def _weighted(self, weights: Leaves) -> Operator:
        root = jnp.sqrt(ravel(list(map(jnp.full, self.space.shapes, weights))))
        return self._with(matrix=jnp.outer(root, root) * self.matrix)

    def _plus(self, other: Operator) -> Operator | None:
        if not isinstance(other, Dense):
            return None
        return self._with(count=self.count + other.count, matrix=self.matrix + other.matrix)

    def _grown(self, space: Space) -> Operator:
        numbers = self.space.unravel(jnp.arange(1, self.space.size + 1))
        source = ravel(grown(numbers, self.space, space, numbers[0].dtype))  # 0 for a new parameter
        return Dense(space, self.count, jnp.pad(self.matrix, (1, 0))[jnp.ix_(source, source)])
