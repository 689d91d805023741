"""Inverses of many factors at once, by a Cholesky factorisation that rounding cannot defeat."""

import functools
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
# Rounding moves the eigenvalues of a factor of size n and mean eigenvalue 1 by about n·ε at most.
_ROUNDING_MARGIN = 4


def diagonals(factors: Sequence[Array]) -> Array:
    """Of every group of every factor, in one vector. Slices compile into one kernel, unlike gathers."""
    return ravel([x if x.ndim == 2 else x.reshape(len(x), -1)[:, :: x.shape[1] + 1] for x in factors])


def mean_eigenvalues(factors: Sequence[Array]) -> Array:
    """Of every group of every factor, in one vector."""
    traces = _by_group(diagonals(factors), factors)
    return traces / _sizes(factors).astype(traces.dtype)


def _sizes(factors: Sequence[Array]) -> np.ndarray:
    return np.concatenate([[x.shape[1]] * len(x) for x in factors])


def _by_group(entries: Array, factors: Sequence[Array]) -> Array:
    """The sums over each group, of `entries` that run as the factors' `diagonals` do."""
    sizes = _sizes(factors)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return jax.ops.segment_sum(entries, groups, len(sizes), indices_are_sorted=True)


def shifted_inverses(factors: Sequence[Array], scales: Array, shifts: Array, mesh: Any) -> list[Array]:
    """(scale·X + shift·I)⁻¹ for each group X of each factor. The numbers run as in `mean_eigenvalues`.

    Factors of about one size are padded, stacked and inverted together, each device taking its share.
    """
    groups = np.split(np.arange(len(scales)), np.cumsum([len(factor) for factor in factors])[:-1])
    inverses: dict[int, Array] = {}
    for members in _stacks(factors):
        stack, own = _stacked(factors, members), np.concatenate([groups[i] for i in members])
        if stack.ndim == 2:
            stack = 1 / (times(scales[own], stack) + shifts[own][:, None])
        else:
            each = functools.partial(each_matrix, _inverse)
            stack = sharding.divided(each, mesh, times(scales[own], stack), shifts[own])
        inverses |= _unstacked(stack, factors, members)
    return [inverses[i] for i in range(len(factors))]


def relative_inverses(
    factors: Sequence[Array], used: Sequence[Array], damping: Array, mesh: Any
) -> tuple[list[Array], Array]:
    """(X/x̄ + damping·I)⁻¹ for each group X of each factor, and whether all of them are finite.

    x̄ is the mean eigenvalue. Only the rows and columns that are `used`, `[groups, n]`, count. The others get
    the identity, and so does a factor of zeros.
    """
    inverses: dict[int, Array] = {}
    for i, x in enumerate(factors):
        if x.ndim == 2:
            scale, shift = _scale_and_shift(x.mean(1, where=used[i]), used[i], damping, jnp.ones(len(x)))
            inverses[i] = 1 / (scale * x + shift)
    checked = list(inverses.values())
    classes = [members for members in _stacks(factors) if members[0] not in inverses]
    if classes:
        stacks, rows = ([_stacked(arrays, members) for members in classes] for arrays in (factors, used))
        entries = jnp.stack(
            [jnp.where(ravel(rows), diagonals(stacks), 0), ravel(rows).astype(damping.dtype)], 1
        )
        sums = jnp.split(_by_group(entries, stacks), np.cumsum(list(map(len, stacks)))[:-1])
        for members, stack, own, (traces, sizes) in zip(
            classes, stacks, rows, (x.T for x in sums), strict=True
        ):
            scale, shift = _scale_and_shift(traces / sizes, own, damping, sizes)
            stack = jnp.where(own[:, None], scale[..., None] * stack, 0)
            stack = sharding.divided(functools.partial(each_matrix, _inverse), mesh, stack, shift)
            inverses |= _unstacked(stack, factors, members)
            checked.append(stack[:, 0, 0])  # a failed factorisation leaves no entry finite
    return [inverses[i] for i in range(len(factors))], jnp.isfinite(ravel(checked)).all()


def _scale_and_shift(means: Array, used: Array, damping: Array, sizes: Array) -> tuple[Array, Array]:
    """For each row of each group, 1/x̄ and the damping with a margin for rounding, or else 0 and 1."""
    info = jnp.finfo(means.dtype)
    known = used & (means > info.tiny)[:, None]
    margin = _ROUNDING_MARGIN * info.eps * sizes.astype(means.dtype)[:, None]
    return jnp.where(known, 1 / means[:, None], 0), jnp.where(known, damping + margin, 1)


def shifted_cholesky(matrix: Array, shift: Array) -> tuple[Array, Array]:
    """The Cholesky factor of matrix + shift·I, and the shift, which grows until rounding lets that exist.

    The shift is one number, or one for each row.
    """

    def failed(carry: tuple[Array, Array, Array]) -> Array:
        tries, lower, _ = carry
        return ~jnp.isfinite(lower[-1, -1]) & (tries < _MAX_TRIES)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, _, shift = carry
        shift = jnp.where(tries > 0, 10 * shift, shift)
        shifted = matrix + shift.reshape(-1, 1) * jnp.eye(len(matrix), dtype=matrix.dtype)
        return tries + 1, jnp.linalg.cholesky(shifted, symmetrize_input=False), shift

    return jax.lax.while_loop(failed, attempt, (jnp.int32(0), jnp.full_like(matrix, jnp.nan), shift))[1:]


def _inverse(matrix: Array, shift: Array) -> Array:
    """L⁻ᵀ·L⁻¹, for the Cholesky factor L of the shifted matrix."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    half = jax.scipy.linalg.solve_triangular(shifted_cholesky(matrix, shift)[0], identity, lower=True)
    return half.T @ half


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


def _stacked(arrays: Sequence[Array], members: list[int]) -> Array:
    """The groups of all members, each padded with zeros to the size of the first."""
    size, ndim = arrays[members[0]].shape[1], arrays[members[0]].ndim
    return jnp.concatenate(
        [jnp.pad(arrays[i], [(0, 0)] + [(0, size - arrays[i].shape[1])] * (ndim - 1)) for i in members]
    )


def _unstacked(stack: Array, factors: Sequence[Array], members: list[int]) -> dict[int, Array]:
    parts = jnp.split(stack, np.cumsum([len(factors[i]) for i in members])[:-1])
    return {i: part[tuple(map(slice, factors[i].shape))] for i, part in zip(members, parts, strict=True)}
