"""Operators that store every entry that they have: a dense matrix, or a diagonal."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import NotFinite, PyTree, Scalar, all_finite, guard
from natgrad.operators.base import Faults, Operator
from natgrad.operators.pytrees import precise, pytree, static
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
        negative = jnp.array([(leaf < 0).any() for leaf in leaves]).any()
        message = "A Fisher's diagonal must be finite and at least 0."
        leaves = guard(leaves, {NotFinite(message): ~all_finite(leaves)})
        leaves = guard(leaves, {message: negative})
        return cls(space, jnp.asarray(count, working_dtype(leaves)), tuple(leaves))

    def _matvec(self, v: Leaves) -> Leaves:
        return [f * x for f, x in zip(self.values, v, strict=True)]

    def _diagonal(self) -> Leaves:
        return list(self.values)

    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, Faults]:
        return [x / (f + damping) for f, x in zip(self.values, v, strict=True)], {}

    def _logdet(self, damping: Scalar) -> Array:
        return jnp.asarray(sum(jnp.log(f + damping).sum() for f in self.values))

    def _inverse_root(self, noise: Leaves, damping: Scalar) -> Leaves:
        return [x / jnp.sqrt(f + damping) for f, x in zip(self.values, noise, strict=True)]

    def _function(self, f: Callable[[Array], Array], v: Leaves) -> Leaves:
        return [f(values) * x for values, x in zip(self.values, v, strict=True)]

    def _largest(self, k: int) -> tuple[Array, Faults]:
        return jax.lax.top_k(ravel(self.values), k)[0], {}

    def _scaled(self, factor: Array) -> Operator:
        return self._weighted([factor] * len(self.values))

    def _weighted(self, weights: Leaves) -> Operator:
        return replace(
            self, values=tuple(w.astype(f.dtype) * f for w, f in zip(weights, self.values, strict=True))
        )

    def _plus(self, other: Operator) -> Operator | None:
        if not isinstance(other, Diagonal):
            return None
        values = tuple(f + g for f, g in zip(self.values, other.values, strict=True))
        return replace(self, count=self.count + other.count, values=values)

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

    def _factorized(self, damping: Scalar) -> "_Decomposition":
        return _decomposed(self, damping)

    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, Faults]:
        return self._factorized(damping)._solve(v, damping)

    def _logdet(self, damping: Scalar) -> Array:
        return self._factorized(damping)._logdet(damping)

    def _inverse_root(self, noise: Leaves, damping: Scalar) -> Leaves:
        return self._factorized(damping)._inverse_root(noise, damping)

    def _function(self, f: Callable[[Array], Array], v: Leaves) -> Leaves:
        values, vectors = jnp.linalg.eigh(self.matrix)
        return self.space.unravel(vectors @ (f(jnp.maximum(values, 0)) * (ravel(v) @ vectors)))

    def _largest(self, k: int) -> tuple[Array, Faults]:
        return jnp.linalg.eigvalsh(self.matrix)[::-1][:k], {}

    def _scaled(self, factor: Array) -> Operator:
        return replace(self, matrix=factor * self.matrix)

    def _weighted(self, weights: Leaves) -> Operator:
        root = jnp.sqrt(ravel(list(map(jnp.full, self.space.shapes, weights))))
        return replace(self, matrix=jnp.outer(root, root) * self.matrix)

    def _plus(self, other: Operator) -> Operator | None:
        if not isinstance(other, Dense):
            return None
        return replace(self, count=self.count + other.count, matrix=self.matrix + other.matrix)

    def _grown(self, space: Space) -> Operator:
        numbers = self.space.unravel(jnp.arange(1, self.space.size + 1))
        source = ravel(grown(numbers, self.space, space, numbers[0].dtype))  # 0 for a new parameter
        return Dense(space, self.count, jnp.pad(self.matrix, (1, 0))[jnp.ix_(source, source)])


@pytree
class _Decomposition:
    """F + damping·I = s·Q·Λ·Qᵀ·s for one damping, with `scale` s, `values` Λ and `vectors` Q."""

    space: Space = static()
    count: Array
    scale: Array
    values: Array
    vectors: Array

    def _solve(self, v: Leaves, _: Scalar) -> tuple[Leaves, Faults]:
        coordinates = ravel(v) / self.scale @ self.vectors
        return self.space.unravel(self.vectors @ (coordinates / self.values) / self.scale), {}

    def _logdet(self, _: Scalar) -> Array:
        return jnp.log(self.values).sum() + 2 * jnp.log(self.scale).sum()

    def _inverse_root(self, noise: Leaves, _: Scalar) -> Leaves:
        return self.space.unravel(self.vectors @ (ravel(noise) / jnp.sqrt(self.values)) / self.scale)


@jax.jit
@precise
def _decomposed(dense: Dense, damping: Scalar) -> _Decomposition:
    """Scaling to a unit diagonal makes the accuracy independent of the parameters' units.

    Unlike Cholesky, this survives the rounding that takes an eigenvalue of F a little below zero.
    """
    scale = jnp.sqrt(jnp.diag(dense.matrix) + damping)
    safe = jnp.where(scale == 0, 1, scale)
    damped = dense.matrix + damping * jnp.eye(len(scale), dtype=scale.dtype)
    values, vectors = jnp.linalg.eigh(damped / jnp.outer(safe, safe))
    rounding = 4 * jnp.finfo(values.dtype).eps * values[-1]
    floor = jnp.maximum(damping / safe.max() ** 2, -values[0])
    values = jnp.where(damping > 0, jnp.maximum(values, floor), jnp.where(values < rounding, 0, values))
    return _Decomposition(dense.space, dense.count, scale, values, vectors)
