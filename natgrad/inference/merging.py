"""Merge models by multiplying their Laplace posteriors. It is EWC with no training."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, Scalar, all_finite, guard, is_float, require_scalar
from natgrad.inference.inverse import in_eigenbasis
from natgrad.operators import Dense, Diagonal, Kronecker, Operator, Sum
from natgrad.operators.blocks import diagonal_of, each_matrix
from natgrad.operators.iterative import conjugate_gradients, relative_residual
from natgrad.operators.kronecker import BlockDiagonal
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, in_float64, working_dtype

# Of the residual, by the precision of the result. The error is up to λmax/damping times larger.
_TOLERANCE = {"float32": 1e-9, "float64": 1e-13}
_ACCEPTED = 1e3  # times the tolerance: the true residual drifts above the one that the iteration tracks
_MAX_ITERATIONS = 10_000
_ROUNDINGS = 4  # of the largest eigenvalue, by which each of the others is uncertain
_NOT_FINITE = "The parameters hold NaN or infinity. Leave out the model whose training diverged."
_UNSOLVED = "The sum of the Fishers is singular, or too ill-conditioned at this damping. Raise the damping."


def merge(params: Sequence[PyTree], fishers: Sequence[Operator], *, damping: Scalar = 1e-6) -> PyTree:
    """The θ that minimises Σ (θ − θᵢ)ᵀ(Fᵢ + damping·I)(θ − θᵢ).

    Each task counts alike. To count each by its examples, as a joint fit does, pass `F.count * F`.

    Args:
        params: The θᵢ, all of one shape. Networks should be fine-tuned from one start.
        fishers: The Fᵢ, each at its θᵢ and of any structure.
        damping: Directions in which every Fisher is well below it get the plain average.
    """
    _require_tasks(params, fishers)
    require_scalar("damping", damping)
    space = fishers[0].space
    points = [space.unflatten(space.flatten(p)) for p in params]
    points = guard(points, {_NOT_FINITE: ~all_finite(points)})
    points = guard(points, _integer_faults(space, params))
    leaves, tree = jax.tree.flatten(params[0])
    dtypes = [jnp.result_type(x) for x in leaves]
    if all(isinstance(term, Dense | Diagonal | BlockDiagonal) for f in fishers for term in _terms(f)):
        tolerance = _TOLERANCE[working_dtype(params[0]).name]
        with jax.enable_x64(True):  # in float32, the rounding of F·θ would swamp a small damping
            merged = _cast(guard(*_explicit(points, list(fishers), damping, tolerance)), dtypes)
    else:
        mean, target = _mean_and_target(points, fishers)
        step = functools.reduce(operator.add, fishers).solve(target, len(fishers) * damping)
        merged = _cast(jax.tree.map(jnp.add, mean, step), dtypes)
    return jax.tree.unflatten(
        tree, [new if is_float(x) else x for x, new in zip(leaves, merged, strict=True)]
    )


def _mean_and_target(points: Sequence[PyTree], fishers: Sequence[Operator]) -> tuple[PyTree, PyTree]:
    """The average θ̄ of k points, and the b for which the merge is θ̄ + (Σ Fᵢ + k·damping·I)⁻¹·b."""
    mean = jax.tree.map(lambda *x: sum(x) / len(x), *points)
    products = [f.matvec(jax.tree.map(jnp.subtract, p, mean)) for p, f in zip(points, fishers, strict=True)]
    return mean, jax.tree.map(lambda *x: sum(x), *products)


@jax.jit
@precise
def _explicit(
    points: list, fishers: list, damping: Scalar, tolerance: float
) -> tuple[PyTree, dict[str, Array]]:
    """Conjugate gradients, preconditioned by the sum at the size of one term, which may be exact."""
    points, fishers = in_float64((points, list(map(_without_rounding, fishers))))
    if any(isinstance(term, Dense) for f in fishers for term in _terms(f)):
        fishers = [Dense(f.space, f.count, f.to_dense()) for f in fishers]
    else:
        fishers = [functools.reduce(operator.add, map(in_eigenbasis, _terms(f))) for f in fishers]
    terms, damping = [term for f in fishers for term in _terms(f)], len(fishers) * damping
    total, nearest = functools.reduce(operator.add, terms), functools.reduce(Operator.merge, terms)
    mean, target = _mean_and_target(points, fishers)

    def product(v: PyTree) -> PyTree:
        return jax.tree.map(lambda fv, v: fv + damping * v, total.matvec(v), v)

    solve = nearest.factorize(damping).solve
    step = conjugate_gradients(
        product, target, tolerance=tolerance, max_iterations=_MAX_ITERATIONS, precondition=solve
    )
    solved = relative_residual(product, step, target) <= _ACCEPTED * tolerance
    return jax.tree.map(jnp.add, mean, step), {_UNSOLVED: ~solved}


def _without_rounding(fisher: Operator) -> Operator:
    """F with zero for the eigenvalues that are only float32's rounding, which could outweigh the damping."""
    if isinstance(fisher, Sum):
        return replace(fisher, terms=tuple(map(_without_rounding, fisher.terms)))
    if isinstance(fisher, Kronecker):
        return replace(fisher, parts=jax.tree.map(_resolved, fisher.parts))
    return replace(fisher, matrix=_resolved(fisher.matrix[None])[0]) if isinstance(fisher, Dense) else fisher


def _resolved(matrices: Array) -> Array:
    """Each of `[groups, n, n]` is judged at a unit diagonal, so that inputs in small units are kept."""
    if matrices.ndim == 2 or matrices.dtype == jnp.float64:
        return matrices
    eps, matrices = float(jnp.finfo(matrices.dtype).eps), in_float64(matrices)
    scale = jnp.sqrt(diagonal_of(matrices))[:, :, None]
    safe = jnp.where(scale == 0, 1, scale)
    values, vectors = each_matrix(jnp.linalg.eigh, matrices / safe / safe.mT)
    # Rounding has either sign, so a negative eigenvalue shows its size too.
    noise = jnp.maximum(-2 * values[:, :1], _ROUNDINGS * eps * values[:, -1:])
    root = scale * vectors * jnp.sqrt(jnp.where(values <= noise, 0, values))[:, None]
    return root @ root.mT


def _terms(fisher: Operator) -> tuple[Operator, ...]:
    return fisher.terms if isinstance(fisher, Sum) else (fisher,)


def _cast(tree: PyTree, dtypes: list[Any]) -> list[Array]:
    pairs = zip(jax.tree.leaves(tree), dtypes, strict=True)
    return [x.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else x for x, dtype in pairs]


def _require_tasks(params: Any, fishers: Any) -> None:
    if not (isinstance(params, list | tuple) and isinstance(fishers, list | tuple)):
        raise TypeError("merge takes two lists: merge([params_a, params_b], [F_a, F_b]).")
    if len(params) != len(fishers) or not params:
        raise ValueError(f"merge needs one Fisher for each model; got {len(fishers)} for {len(params)}.")
    for fisher in fishers:
        if not isinstance(fisher, Operator):
            raise TypeError(
                f"merge needs operators from natgrad.fisher; got {type(fisher).__name__}. For a pytree of "
                "diagonal values, use natgrad.operators.Diagonal.of(values)."
            )
        fishers[0].space.require(fisher.space)


def _integer_faults(space: Space, params: Sequence[PyTree]) -> dict[str, Array]:
    """Counters and indices have no Fisher, and no average either. Keys are taken from the first model."""
    return {
        f"params{path} holds integers that differ between the models, and so cannot be merged. Make them "
        "equal, or keep them out of params.": (jnp.stack(leaves) != jnp.asarray(leaves[0])[None]).any()
        for path, *leaves in zip(space.paths, *map(jax.tree.leaves, params), strict=True)
        if jnp.issubdtype(jnp.result_type(leaves[0]), jnp.integer)
    }
