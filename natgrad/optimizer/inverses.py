"""Damped inverses of Kronecker factors, by a Cholesky factorisation that rounding cannot defeat."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad import sharding
from natgrad.checks import Scalar
from natgrad.operators.blocks import Pair, each_matrix, times, trace_of


def damped_inverses(pairs: Sequence[Pair], damping: Array, tilt: Scalar, mesh: Any) -> tuple[Pair, ...]:
    """(A + π·√d·I)⁻¹ and (G + √d/π·I)⁻¹, where (π·tilt)² is the ratio of the factors' mean eigenvalues.

    The factors are scaled to a mean eigenvalue of 1 first, so that the block is s·A ⊗ G, and their dampings
    are √(d/s) over and times `tilt`. Factors of about one size are padded, stacked and inverted together,
    each device of the mesh taking its share.
    """
    factors = [pair[side] for side in (0, 1) for pair in pairs]
    if not factors:
        return ()
    ends = np.cumsum([len(factor) for factor in factors])
    places = [np.arange(end - len(factor), end) for end, factor in zip(ends, factors, strict=True)]
    buckets = _buckets(factors)
    stacks = [jnp.concatenate([_resized(factors[i], factors[b[0]].shape[1]) for i in b]) for b in buckets]
    rows = [np.concatenate([places[i] for i in bucket]) for bucket in buckets]

    traces = jnp.concatenate([trace_of(stack) for stack in stacks])[np.argsort(np.concatenate(rows))]
    means = traces / np.concatenate([[factor.shape[1]] * len(factor) for factor in factors]).astype(
        traces.dtype
    )
    info = jnp.finfo(means.dtype)
    sizes = jnp.maximum(
        means * jnp.roll(means, len(means) // 2), jnp.maximum(info.eps**2 * damping, info.tiny**0.25)
    )
    tilts = jnp.repeat(jnp.array([1 / tilt, tilt], means.dtype), len(means) // 2)
    shifts = jnp.maximum(tilts * jnp.sqrt(damping / sizes), 100 * info.eps)
    units = 1 / jnp.where(means > info.tiny, means, jnp.inf)

    inverses = {}
    for bucket, stack, row in zip(buckets, stacks, rows, strict=True):
        stack = times(units[row], stack)
        stack = (
            sharding.divided(_shifted_inverses, mesh, stack, shifts[row])
            if stack.ndim == 3
            else 1 / (stack + shifts[row][:, None])
        )
        stack = times(sizes[row] ** -0.5, stack)
        for i in bucket:
            inverses[i], stack = stack[tuple(map(slice, factors[i].shape))], stack[len(factors[i]) :]
    return tuple((inverses[i], inverses[i + len(pairs)]) for i in range(len(pairs)))


def _buckets(factors: Sequence[Array]) -> list[list[int]]:
    """Indices of factors of one form and about one size, the largest first."""
    buckets: list[list[int]] = []
    for i in sorted(range(len(factors)), key=lambda i: (factors[i].ndim, factors[i].shape[1]), reverse=True):
        largest = factors[buckets[-1][0]] if buckets else None
        if (
            largest is None
            or largest.ndim != factors[i].ndim
            or largest.shape[1] > max(1.1 * factors[i].shape[1], 100)
        ):
            buckets.append([])
        buckets[-1].append(i)
    return buckets


def _resized(factor: Array, size: int) -> Array:
    return jnp.pad(factor, [(0, 0)] + [(0, size - factor.shape[1])] * (factor.ndim - 1))


def shifted_cholesky(matrix: Array, shift: Array) -> tuple[Array, Array]:
    """The Cholesky factor of matrix + shift·I, and the shift, which grows until rounding lets that exist."""

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, _, shift = carry
        shift = jnp.where(tries > 0, 10 * shift, shift)
        shifted = matrix + shift * jnp.eye(len(matrix), dtype=matrix.dtype)
        return tries + 1, jnp.linalg.cholesky(shifted, symmetrize_input=False), shift

    start = (jnp.int32(0), jnp.full_like(matrix, jnp.nan), shift)
    return jax.lax.while_loop(lambda c: ~jnp.isfinite(c[1][-1, -1]) & (c[0] < 8), attempt, start)[1:]


def _shifted_inverses(matrices: Array, shifts: Array) -> Array:
    def inverse(matrix: Array, shift: Array) -> Array:
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        half = jax.scipy.linalg.solve_triangular(shifted_cholesky(matrix, shift)[0], identity, lower=True)
        return half.T @ half

    return each_matrix(inverse, matrices, shifts)
