"""Solves and eigenvalues of a symmetric matrix that is known only through its products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

Product = Callable[[Array], Array]
_MAX_ITERATIONS, _MAX_RESTARTS = 10_000, 200
_DEPTH = 8  # blocks of vectors between two restarts of Lanczos
_SPARE = 2  # vectors beyond those asked for, which widen the gap that the last one converges by

# Relative residuals, as powers of the rounding error.
_AIM = 0.8  # conjugate gradients stop a little above rounding, which they could not reach
_ACCEPT = 1 / 3  # the true residual drifts from the one that they track, by the condition number
_LANCZOS_AIM = 0.6  # beside the largest eigenvalue; an eigenvalue's error goes as its square


def conjugate_gradients(product: Product, target: Array, dtype: Any) -> tuple[Array, dict[str, Array]]:
    """The x with product(x) = target, and a fault if it was not found. `dtype` is that of the matrix."""
    eps = float(jnp.finfo(dtype).eps)
    scale = jnp.maximum(jnp.abs(target).max(), jnp.finfo(target.dtype).tiny)  # its square may underflow
    target = target / scale
    x, _ = cg(product, target, tol=eps**_AIM, maxiter=min(100 + 20 * len(target), _MAX_ITERATIONS))
    converged = jnp.linalg.norm(product(x) - target) <= eps**_ACCEPT * jnp.linalg.norm(target)
    message = (
        "Conjugate gradients did not converge: F + damping·I is singular or too ill-conditioned for "
        f"{dtype}. Raise the damping, or work in float64."
    )
    return scale * x, {message: ~converged}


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
