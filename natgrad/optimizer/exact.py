"""The exact direction (F + P + damping·I)⁻¹·g, for the batch's own Fisher F and a penalty's curvature P.

It comes from a factorisation where that is affordable, and otherwise from conjugate gradients. Each solver
works on the leaves that are not frozen.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from natgrad.estimation.root import Sketch, root_of
from natgrad.operators.iterative import conjugate_gradients
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Leaves, ravel
from natgrad.optimizer.gram import affordable_columns
from natgrad.optimizer.inverses import shifted_cholesky
from natgrad.optimizer.problem import Problem, summed

_FlatSolve = Callable[[Array], Array]

_CG_STEPS = 200
_CG_DIGITS = 0.6  # conjugate gradients stop when this share of the type's digits is right
_CANCELLATION_MARGIN = 100  # in rounding errors: Woodbury's identity keeps two digits


@precise
def exact_inverse(problem: Problem, damping: Array) -> Callable[[Leaves], Leaves]:
    """g ↦ (F + P + damping·I)⁻¹·g. All its calls share one factorisation."""
    parts, parameters = problem.fisher.parts, problem.space.size
    outputs = sum(math.prod(part.outputs.shape) for part in parts)
    backward_passes = max(math.prod(part.examples.trace.output.shape) for part in parts)
    if outputs < parameters <= affordable_columns(outputs) and problem.hessian is None:
        solver = _in_sample_space
    elif parameters <= affordable_columns(max(outputs, parameters)) and backward_passes <= 2 * _CG_STEPS:
        solver = _in_parameter_space
    else:
        solver = _by_conjugate_gradients
    free = problem.free
    solve = precise(solver(problem, free, damping))
    return lambda g: problem.restricted(problem.space.unravel(solve(free * ravel(g))))


def _in_parameter_space(problem: Problem, free: Array, damping: Array) -> _FlatSolve:
    """By Cholesky, with the diagonal scaled to 1 so that the parameters' units cease to matter."""
    matrix = problem.fisher.operator("dense", "exact", None).to_dense()
    if problem.hessian is not None:
        matrix += problem.hessian.to_dense().astype(matrix.dtype)
    matrix = matrix * jnp.outer(free, free) + damping * jnp.eye(len(matrix), dtype=matrix.dtype)
    scale = jnp.sqrt(jnp.where(jnp.diag(matrix) > 0, jnp.diag(matrix), 1))
    lower, _ = shifted_cholesky(matrix / jnp.outer(scale, scale), jnp.array(jnp.finfo(matrix.dtype).eps))
    return lambda g: cho_solve((lower, True), g / scale) / scale


def _in_sample_space(problem: Problem, free: Array, damping: Array) -> _FlatSolve:
    """With F = RᵀR, Woodbury's identity gives (g − Rᵀ(RRᵀ + damping·I)⁻¹Rg) / damping."""
    root = root_of(problem.fisher.parts, Sketch(free, len(free))).matrix
    gram, info = root @ root.T, jnp.finfo(root.dtype)
    # The subtraction cancels, and leaves a relative error of eps·|F| / damping.
    least = _CANCELLATION_MARGIN * info.eps * jnp.trace(gram) + info.tiny**0.25
    lower, shift = shifted_cholesky(gram, jnp.maximum(damping, least))
    return lambda g: (g - cho_solve((lower, True), root @ g) @ root) / shift


def _by_conjugate_gradients(problem: Problem, free: Array, damping: Array) -> _FlatSolve:
    jacobians, tolerance = problem.jacobians, float(jnp.finfo(problem.dtype).eps) ** _CG_DIGITS

    def product(x: Array) -> Array:
        v = problem.space.unravel(x)
        curved = summed([*(j.pull(j.push(v)) for j in jacobians), problem.penalty_product(v)])
        return free * ravel(curved) + damping * x

    return lambda g: conjugate_gradients(product, g, tolerance=tolerance, max_iterations=_CG_STEPS)
