"""The exact natural gradient of a batch, by whichever of three methods is cheapest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.scipy.sparse.linalg import cg

from natgrad.estimation.estimators import cotangents
from natgrad.model import row_count, total_weight
from natgrad.operators.base import precise
from natgrad.operators.space import Leaves, ravel
from natgrad.optimizer.inverses import shifted_cholesky
from natgrad.optimizer.problem import Problem, Tangent

_MAX_SIDE, _MAX_ENTRIES, _CG_STEPS = 2048, 2**27, 200


_Solve = Callable[[Array], Array]


@precise
def exact_inverse(problem: Problem, damping: Array) -> Callable[[Leaves], Leaves]:
    """The map v ↦ (F + penalty's curvature + damping·I)⁻¹·v. Its calls share one factorisation."""
    n, m = problem.space.size, math.prod(problem.outputs.shape)
    passes = math.prod(problem.examples.trace.output.shape)
    method = _conjugate_gradients
    if m < n and m <= _MAX_SIDE and m * n <= _MAX_ENTRIES and problem.hessian is None:
        method = _sample_space
    elif n <= _MAX_SIDE and passes <= 2 * _CG_STEPS:
        method = _parameter_space
    solve = method(problem, damping)
    return precise(lambda v: problem.space.unravel(solve(ravel(v))))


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
    examples, batch = problem.examples, problem.rows
    rows = jnp.arange(row_count(batch), dtype=jnp.int32)
    outputs, pull, _ = examples.backward([], batch, rows)
    cotangent, passes = cotangents("exact", problem.model.likelihood, outputs, batch, rows, None)
    root = jax.vmap(lambda i: examples.gradient_rows(pull(cotangent(i))[1], len(rows)))(jnp.arange(passes))
    root = root.reshape(-1, problem.space.size) / jnp.sqrt(total_weight(batch, root.dtype))
    gram = root @ root.T
    # The subtraction below cancels, and leaves a relative error of eps·|F| / d.
    floor = 100 * jnp.finfo(gram.dtype).eps * jnp.trace(gram) + jnp.finfo(gram.dtype).tiny ** 0.25
    lower, shift = shifted_cholesky(gram, jnp.maximum(damping, floor))
    return lambda v: (v - cho_solve((lower, True), root @ v) @ root) / shift


def _conjugate_gradients(problem: Problem, damping: Array) -> _Solve:
    tangent = Tangent(problem, problem.batch)

    def product(x: Array) -> Array:
        v = problem.space.unravel(x)
        return ravel(tangent.pull(tangent.push(v))) + ravel(problem.penalty_product(v)) + damping * x

    return lambda v: cg(product, v, tol=float(jnp.finfo(v.dtype).eps) ** 0.6, maxiter=_CG_STEPS)[0]
