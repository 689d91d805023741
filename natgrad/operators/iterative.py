"""Operators known through their products, and solved by conjugate gradients."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from natgrad.checks import Scalar
from natgrad.operators.base import Operator, pytree
from natgrad.operators.blocks import Block, Pair, in_form
from natgrad.operators.space import Leaves, Space, ravel

_MAX_ITERATIONS = 10_000


@pytree
class Iterative(Operator):
    """An operator with no factorisation."""

    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, dict[str, Array]]:
        target = ravel(v)
        target = target.astype(jnp.promote_types(target.dtype, self.count.dtype))
        eps = float(jnp.finfo(self.count.dtype).eps)
        scale = jnp.maximum(jnp.abs(target).max(), jnp.finfo(target.dtype).tiny)  # its square may underflow
        target = target / scale

        def product(x: Array) -> Array:
            return (ravel(self._matvec(self.space.unravel(x))) + damping * x).astype(x.dtype)

        x, _ = cg(product, target, tol=eps**0.8, maxiter=min(100 + 20 * len(target), _MAX_ITERATIONS))
        converged = jnp.linalg.norm(product(x) - target) <= eps ** (1 / 3) * jnp.linalg.norm(target)
        message = (
            "Conjugate gradients did not converge: F + damping·I is singular or too ill-conditioned for "
            f"{self.count.dtype}. Raise the damping, or work in float64."
        )
        return self.space.unravel(scale * x), {message: ~converged}

    def _logdet(self, damping: Scalar) -> Array:
        raise self._refusal("logdet")

    def _colour(self, noise: Leaves, damping: Scalar) -> Leaves:
        raise self._refusal("sample")

    def _merged(self, other: Operator) -> Operator:
        raise self._refusal("consolidate")

    def _grown(self, space: Space) -> Operator:
        raise self._refusal("grow")

    def _weighted(self, weights: Leaves) -> Operator:
        raise self._refusal("weighted")

    def _refusal(self, what: str) -> Exception:
        return ValueError(
            f"{what} needs an explicit structure, which a sum that keeps its terms or an implicit operator "
            'is not. Use one Fisher with structure="dense", "diagonal", "kfac" or "ekfac".'
        )


@pytree
class Sum(Iterative):
    """A sum that keeps its terms, because two Kronecker products do not add up to one."""

    terms: tuple[Operator, ...]

    @classmethod
    def of(cls, first: Operator, second: Operator) -> "Sum":
        terms = (term for x in (first, second) for term in (x.terms if isinstance(x, Sum) else (x,)))
        return cls(first.space, first.count + second.count, tuple(terms))

    def _matvec(self, v: Leaves) -> Leaves:
        return _add([term._matvec(v) for term in self.terms])

    def _diagonal(self) -> Leaves:
        return _add([term._diagonal() for term in self.terms])

    def _to_dense(self) -> Array:
        return jnp.asarray(sum(term._to_dense() for term in self.terms))

    def _marginals(self, block: Block) -> Pair:
        sides = zip(*(term._marginals(block) for term in self.terms), strict=True)
        a, g = (jnp.asarray(sum(in_form(x, max(map(jnp.ndim, side))) for x in side)) for side in sides)
        return a, g

    def _scaled(self, factor: Array) -> Operator:
        return self._with(terms=tuple(term._scaled(factor) for term in self.terms))

    def _weighted(self, weights: Leaves) -> Operator:
        return self._with(terms=tuple(term._weighted(weights) for term in self.terms))

    def _grown(self, space: Space) -> Operator:
        return Sum(space, self.count, tuple(term._grown(space) for term in self.terms))


def _add(vectors: list[Leaves]) -> Leaves:
    return [jnp.asarray(sum(leaves)) for leaves in zip(*vectors, strict=True)]
