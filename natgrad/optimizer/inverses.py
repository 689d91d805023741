"""Inverses of many factors at once, by a Cholesky factorisation that rounding cannot defeat."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad import sharding
from natgrad.operators.blocks import each_matrix, times
from natgrad.operators.space import ravel

_MAX_TRIES = 8  # of a factorisation, with ten times the shift each
# Each stack costs time to compile. A factor joins that of a larger one if padding it costs little to run.
_PADDING, _SMALL = 1.1, 130


def diagonals(factors: Sequence[Array]) -> Array:
    """Of every group of every factor, in one vector. Slices compile into one kernel, unlike gathers."""
    return ravel([x if x.ndim == 2 else x.reshape(len(x), -1)[:, :: x.shape[1] + 1] for x in factors])


def mean_eigenvalues(factors: Sequence[Array]) -> Array:
    """Of every group of every factor, in one vector."""
    sizes = np.concatenate([[x.shape[1]] * len(x) for x in factors])
    groups = np.repeat(np.arange(len(sizes)), sizes)
    traces = jax.ops.segment_sum(diagonals(factors), groups, len(sizes), indices_are_sorted=True)
    return traces / sizes.astype(traces.dtype)


def shifted_inverses(factors: Sequence[Array], scales: Array, shifts: Array, mesh: Any) -> list[Array]:
    """(scale·X + shift·I)⁻¹ for each group X of each factor. The numbers run as in `mean_eigenvalues`.

    Factors of about one size are padded, stacked and inverted together, each device taking its share.
    """
    groups = np.split(np.arange(len(scales)), np.cumsum([len(factor) for factor in factors])[:-1])
    inverses = {}
    for members in _stacks(factors):
        stack = jnp.concatenate([_padded(factors[i], factors[members[0]].shape[1]) for i in members])
        own = np.concatenate([groups[i] for i in members])
        if stack.ndim == 2:
            stack = 1 / (times(scales[own], stack) + shifts[own][:, None])
        else:
            stack = sharding.divided(_inverses, mesh, times(scales[own], stack), shifts[own])
        for i in members:
            inverses[i], stack = stack[tuple(map(slice, factors[i].shape))], stack[len(factors[i]) :]
    return [inverses[i] for i in range(len(factors))]


def shifted_cholesky(matrix: Array, shift: Array) -> tuple[Array, Array]:
    """The Cholesky factor of matrix + shift·I, and the shift, which grows until rounding lets that exist."""

    def failed(carry: tuple[Array, Array, Array]) -> Array:
        tries, lower, _ = carry
        return ~jnp.isfinite(lower[-1, -1]) & (tries < _MAX_TRIES)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, _, shift = carry
        shift = jnp.where(tries > 0, 10 * shift, shift)
        shifted = matrix + shift * jnp.eye(len(matrix), dtype=matrix.dtype)
        return tries + 1, jnp.linalg.cholesky(shifted, symmetrize_input=False), shift

    return jax.lax.while_loop(failed, attempt, (jnp.int32(0), jnp.full_like(matrix, jnp.nan), shift))[1:]


def _inverses(matrices: Array, shifts: Array) -> Array:
    def inverse(matrix: Array, shift: Array) -> Array:
        """L⁻ᵀ·L⁻¹, for the Cholesky factor L."""
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        half = jax.scipy.linalg.solve_triangular(shifted_cholesky(matrix, shift)[0], identity, lower=True)
        return half.T @ half

    return each_matrix(inverse, matrices, shifts)


def _stacks(factors: Sequence[Array]) -> list[list[int]]:
    """Indices of factors of one form and about one size, the largest first."""

    def joins(factor: Array, largest: Array) -> bool:
        return factor.ndim == largest.ndim and largest.shape[1] <= max(_PADDING * factor.shape[1], _SMALL)

    stacks: list[list[int]] = []
    for i in sorted(range(len(factors)), key=lambda i: (factors[i].ndim, factors[i].shape[1]), reverse=True):
        if not (stacks and joins(factors[i], factors[stacks[-1][0]])):
            stacks.append([])
        stacks[-1].append(i)
    return stacks


def _padded(factor: Array, size: int) -> Array:
    return jnp.pad(factor, [(0, 0)] + [(0, size - factor.shape[1])] * (factor.ndim - 1))
