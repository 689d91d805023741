"""The exact natural gradient of a batch, by whichever of three methods is cheapest."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.scipy.sparse.linalg import cg

from natgrad.estimation.estimators import cotangents
from natgrad.estimation.in_step import TracedPart
from natgrad.model import row_count
from natgrad.operators.base import precise
from natgrad.operators.space import Leaves, ravel
from natgrad.optimizer.inverses import shifted_cholesky
from natgrad.optimizer.policy import POLICY
from natgrad.optimizer.problem import Problem
from natgrad.optimizer.tangent import Tangent, divisor, summed

_Solve = Callable[[Array], Array]
_CG_DIGITS = 0.6  # conjugate gradients stop when this share of the type's digits is right


@dataclass(frozen=True)
class ExactDirection:
    """(F + penalty's curvature + damping·I)⁻¹·g for the batch's own F. So it keeps no state."""

    problem: Problem
    damping: Array

    def init(self) -> tuple[()]:
        return ()

    def refresh(self, state: tuple[()], due: Any) -> tuple[()]:
        return state

    @precise
    def apply(self, state: tuple[()], gradient: Leaves) -> Leaves:
        return self.problem.space.unravel(self._solve(ravel(gradient)))

    @functools.cached_property
    def _solve(self) -> _Solve:
        """All calls of `apply` in one update share its factorisation."""
        problem = self.problem
        n, m = problem.space.size, sum(math.prod(part.outputs.shape) for part in problem.parts)
        passes = max(math.prod(part.examples.trace.output.shape) for part in problem.parts)
        if m < n and m <= POLICY.max_side and m * n <= POLICY.max_entries and problem.hessian is None:
            return _sample_space(problem, self.damping)
        if n <= POLICY.max_side and passes <= 2 * POLICY.cg_steps:
            return _parameter_space(problem, self.damping)
        return _conjugate_gradients(problem, self.damping)


def _parameter_space(problem: Problem, damping: Array) -> _Solve:
    matrix = problem.fisher.operator("dense", "exact", None).to_dense()
    if problem.hessian is not None:
        matrix += problem.hessian.to_dense().astype(matrix.dtype)
    matrix += damping * jnp.eye(len(matrix), dtype=matrix.dtype)
    scale = jnp.sqrt(jnp.where(jnp.diag(matrix) > 0, jnp.diag(matrix), 1))  # so that units cease to matter
    lower, _ = shifted_cholesky(matrix / jnp.outer(scale, scale), jnp.array(jnp.finfo(matrix.dtype).eps))
    return lambda v: cho_solve((lower, True), v / scale) / scale


def _sample_space(problem: Problem, damping: Array) -> _Solve:
    """With F = RᵀR, Woodbury's identity gives (v − Rᵀ(RRᵀ + d·I)⁻¹Rv) / d."""
    root = jnp.concatenate([_root(part) for part in problem.parts])
    gram = root @ root.T
    # The subtraction below cancels, and leaves a relative error of eps·|F| / d.
    floor = (
        POLICY.rounding_margin * jnp.finfo(gram.dtype).eps * jnp.trace(gram)
        + jnp.finfo(gram.dtype).tiny ** 0.25
    )
    lower, shift = shifted_cholesky(gram, jnp.maximum(damping, floor))
    return lambda v: (v - cho_solve((lower, True), root @ v) @ root) / shift


def _root(part: TracedPart) -> Array:
    """R = √(w / Σ w)·SᵀJ, with a row for each example and column of S."""
    examples, batch = part.examples, part.rows
    rows = jnp.arange(row_count(batch), dtype=jnp.int32)
    outputs, pull, _ = examples.backward([], batch, rows)
    cotangent, passes = cotangents("exact", part.model.likelihood, outputs, batch, rows, None)
    root = examples.mapped(
        lambda i: examples.gradient_rows(pull(cotangent(i)).gradients, len(rows)), jnp.arange(passes)
    )
    return root.reshape(-1, examples.space.size) / jnp.sqrt(divisor(batch, root.dtype))


def _conjugate_gradients(problem: Problem, damping: Array) -> _Solve:
    tangents = [Tangent(part, part.batch) for part in problem.parts]

    def product(x: Array) -> Array:
        v = problem.space.unravel(x)
        return (
            ravel(summed([t.pull(t.push(v)) for t in tangents]))
            + ravel(problem.penalty_product(v))
            + damping * x
        )

    return lambda v: cg(product, v, tol=float(jnp.finfo(v.dtype).eps) ** _CG_DIGITS, maxiter=POLICY.cg_steps)[
        0
    ]
