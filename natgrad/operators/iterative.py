"""Solves and eigenvalues of a symmetric matrix that is known only through its products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from optax import tree

from natgrad.checks import PyTree, Scalar

Product = Callable[[Array], Array]
_MAX_CG_STEPS, _MAX_RESTARTS = 10_000, 200
_DEPTH = 8  # blocks of vectors between two restarts of Lanczos
_SPARE = 2  # vectors beyond those asked for, which widen the gap that the last one converges by

# Relative residuals, as powers of the rounding error.
_CG_AIM = 0.8  # conjugate gradients stop a little above rounding, which they could not reach
_CG_ACCEPT = 1 / 3  # the true residual drifts from the one that they track, by the condition number
_LANCZOS_AIM = 0.6  # beside the largest eigenvalue; an eigenvalue's error goes as its square


def conjugate_gradients(
    product: Callable[[PyTree], PyTree],
    target: PyTree,
    *,
    tolerance: Scalar,
    max_iterations: int,
    precondition: Callable[[PyTree], PyTree] = lambda residual: residual,
) -> PyTree:
    """The x with M·x = b, for a positive definite M given as its `product`, and a pytree `target` b.

    It starts from 0, and stops when ‖b − M·x‖ ≤ tolerance·‖b‖ or after `max_iterations`. `precondition`
    approximates M⁻¹. The residual that it tracks drifts from the true one, which `relative_residual` gives.
    """
    scale = _largest(target)
    b = jax.tree.map(lambda x: x / scale.astype(x.dtype), target)  # so that no square leaves the range

    def unsolved(state: tuple) -> Array:
        count, _, r, *_ = state
        return (count < max_iterations) & (tree.norm(r) > tolerance * tree.norm(b))

    def iterate(state: tuple) -> tuple:
        count, x, r, p, rz = state
        image = product(p)
        alpha = rz / tree.vdot(p, image)
        x, r = tree.add_scale(x, alpha, p), tree.add_scale(r, -alpha, image)
        z = precondition(r)
        next_rz = tree.vdot(r, z)
        return count + 1, x, r, tree.add_scale(z, next_rz / rz, p), next_rz

    z = precondition(b)
    _, x, *_ = jax.lax.while_loop(
        unsolved, iterate, (jnp.int32(0), tree.zeros_like(b), b, z, tree.vdot(b, z))
    )
    return jax.tree.map(lambda x: scale.astype(x.dtype) * x, x)  # NaN, if the target holds any


def solve(product: Product, target: Array, dtype: Any) -> tuple[Array, dict[str, Array]]:
    """M⁻¹·b to the precision of M's `dtype`, and a fault if it was not found. It has a gradient."""
    eps, steps = float(jnp.finfo(dtype).eps), min(100 + 20 * len(target), _MAX_CG_STEPS)
    iterate = functools.partial(conjugate_gradients, tolerance=eps**_CG_AIM, max_iterations=steps)
    x = jax.lax.custom_linear_solve(product, target, iterate, symmetric=True)
    message = (
        "Conjugate gradients did not converge: F + damping·I is singular or too ill-conditioned for "
        f"{dtype}. Raise the damping, or work in float64."
    )
    return x, {message: ~(relative_residual(product, x, target) <= eps**_CG_ACCEPT)}


def relative_residual(product: Callable[[PyTree], PyTree], x: PyTree, target: PyTree) -> Array:
    """‖b − M·x‖ / ‖b‖, and 0 where both are 0."""
    scale = _largest(target)
    gap, size = (
        tree.norm(jax.tree.map(lambda x: x / scale.astype(x.dtype), v))
        for v in (tree.sub(target, product(x)), target)
    )
    return jnp.where(gap == 0, 0, gap / size)


def _largest(vector: PyTree) -> Array:
    """The largest entry's size, or 1 for a vector of zeros."""
    size = jnp.array([jnp.abs(x).max(initial=0) for x in jax.tree.leaves(vector)]).max()
    return jnp.where(size == 0, 1, size)


def lanczos_vectors(k: int) -> int:
    """How many vectors `lanczos` holds in its basis."""
    return _DEPTH * (k + _SPARE)


def lanczos(product: Product, size: int, k: int, dtype: Any) -> tuple[Array, dict[str, Array]]:
    """The k largest eigenvalues, falling, and a fault if they were not found.

    It is block Lanczos, so a repeated eigenvalue appears as often as it occurs. Each round builds an
    orthonormal basis Q of X, F·X, F²·X, …, and restarts X from the leading eigenvectors of Q·F·Qᵀ.
    """
    width, eps = k + _SPARE, float(jnp.finfo(dtype).eps)

    def random(i: Array | int) -> Array:
        return jax.random.normal(jax.random.fold_in(jax.random.key(0), i), (width, size), dtype)

    def extend(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, images, block = carry
        # Noise at the level of rounding fills the block where F has too low a rank to.
        block = block / jnp.maximum(jnp.abs(block).max(), jnp.finfo(dtype).tiny) + eps * random(i + 1)
        for _ in range(3):  # each pass removes what the rounding of the last has left
            block = jnp.linalg.qr((block - block @ basis.T @ basis).T)[0].T
        image = jax.lax.map(product, block)
        basis, images = (
            jax.lax.dynamic_update_slice_in_dim(whole, part, i * width, 0)
            for whole, part in ((basis, block), (images, image))
        )
        return basis, images, image

    def restart(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        rounds, _, _, leading = state
        empty = jnp.zeros((lanczos_vectors(k), size), dtype)
        basis, images, _ = jax.lax.fori_loop(0, _DEPTH, extend, (empty, empty, leading))
        values, vectors = jnp.linalg.eigh(basis @ images.T)
        values, vectors = values[::-1][:width], vectors.T[::-1][:width]
        leading, scale = vectors @ basis, jnp.where(values[0] > 0, values[0], 1)
        residuals = jnp.linalg.norm((vectors @ images - values[:, None] * leading) / scale, axis=1)
        return rounds + 1, residuals[:k].max(), values[:k], leading

    tolerance = eps**_LANCZOS_AIM
    start = jnp.int32(0), jnp.array(jnp.inf, dtype), jnp.zeros(k, dtype), random(0)
    _, residual, values, _ = jax.lax.while_loop(
        lambda state: (state[1] > tolerance) & (state[0] < _MAX_RESTARTS), restart, start
    )
    message = (
        "The eigenvalues did not converge: the products are too coarse, or many eigenvalues lie close to the "
        "last. Ask for more of them, or run the model in a higher precision."
    )
    return values, {message: ~(residual <= tolerance)}
