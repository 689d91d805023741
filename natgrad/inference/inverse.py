"""Σ = (F + T)⁻¹ for a diagonal T with one number τ a leaf: a damping, or a prior's precision.

A leaf whose τ is None is held fixed: Σ is that of the other leaves given this one, and zero on it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import Scalar
from natgrad.operators import Diagonal, EigenKronecker, Operator, Solver
from natgrad.operators.blocks import Block, Spectrum, assemble, sandwich, transposed
from natgrad.operators.kronecker import BlockDiagonal
from natgrad.operators.pytrees import pytree, static
from natgrad.operators.space import Leaves, Space

Shifts = Sequence[Scalar | None]


class InverseRoot(NamedTuple):
    """A block's Σ = WᵀW, where W rotates into the bases, scales, and reflects each column by I − β·z·zᵀ.

    The last is needed only if the bias has a τ of its own. That adds (τ_bias − τ)·u·uᵀ to each column's
    diagonal matrix, with u the bias's row of `left`, and z = scales·u (Sherman and Morrison).
    """

    left: Array | None
    right: Array | None
    scales: Array  # (λ + τ)^(−1/2), [groups, rows, cols]
    z: Array | None = None
    beta: Array | None = None  # [groups, 1, cols]

    def reflected(self, x: Array) -> Array:
        if self.z is None or self.beta is None:
            return x
        return x - self.beta * self.z * (self.z * x).sum(1, keepdims=True)

    def scaled(self, rotated: Array) -> Array:
        """W·matrix, from the matrix in the bases."""
        return self.reflected(self.scales * rotated)

    def whitened(self, matrix: Array) -> Array:
        """W·matrix."""
        return self.scaled(sandwich(transposed(self.left), matrix, self.right))

    def drawn(self, noise: Array) -> Array:
        rotated = sandwich(transposed(self.left), noise, self.right)
        return sandwich(self.left, self.scales * self.reflected(rotated), transposed(self.right))


@pytree
class SpectralInverse:
    """Σ of a diagonal or Kronecker F. `rest` has (F + τ)^(−1/2) for each free leaf outside the blocks."""

    space: Space = static()
    blocks: tuple[Block, ...] = static()
    parts: tuple[InverseRoot, ...]
    rest: tuple[Array | None, ...]

    def draw(self, key: Array) -> Leaves:
        noise = self.space.unravel(jax.random.normal(key, (self.space.size,), jax.tree.leaves(self)[0].dtype))
        matrices = [
            part.drawn(block.gather(noise)) for block, part in zip(self.blocks, self.parts, strict=True)
        ]
        rest = [jnp.zeros_like(x) if s is None else s * x for s, x in zip(self.rest, noise, strict=True)]
        return assemble(self.blocks, matrices, rest)


@pytree
class SolvedInverse:
    """Σ = S·solver⁻¹·S for any other F, with one number of S a leaf."""

    space: Space = static()
    solver: Solver
    scales: tuple[Scalar, ...]

    def times(self, v: Leaves) -> Leaves:
        return self._scaled(self.solver.solve(self.space.unflatten(self._scaled(v))))

    def draw(self, key: Array) -> Leaves:
        return self._scaled(self.solver.sample(key))

    def _scaled(self, tree: Leaves) -> Leaves:
        return [s * x for s, x in zip(self.scales, jax.tree.leaves(tree), strict=True)]


Inverse = SpectralInverse | SolvedInverse


def in_eigenbasis(fisher: Operator) -> EigenKronecker:
    """A diagonal or Kronecker operator, in the one form that has them all."""
    if isinstance(fisher, Diagonal):
        return EigenKronecker(fisher.space, fisher.count, (), (), fisher.values)
    assert isinstance(fisher, BlockDiagonal)
    return fisher.diagonalized()


def inverse(fisher: Operator, shifts: Shifts) -> Inverse:
    """Leaves that share a τ should share the very object, which saves work. Only then may it be 0."""
    if not isinstance(fisher, Diagonal | BlockDiagonal):
        if all(tau is shifts[0] for tau in shifts) and shifts[0] is not None:
            return SolvedInverse(fisher.space, fisher.factorize(shifts[0]), (1.0,) * len(shifts))
        scales = tuple(0.0 if tau is None else tau**-0.5 for tau in shifts)
        return SolvedInverse(fisher.space, _relative(fisher, shifts).factorize(1.0), scales)
    fisher = in_eigenbasis(fisher)
    blocks = _free_blocks(fisher, shifts)
    pairs = zip(fisher.rest, shifts, strict=True)
    return SpectralInverse(
        fisher.space,
        tuple(block for block, *_ in blocks),
        tuple(_inverse_root(*entry[1:]) for entry in blocks),
        tuple(None if d is None or tau is None else (d + tau) ** -0.5 for d, tau in pairs),
    )


def log_det_ratio(fisher: Operator, shifts: Shifts) -> Array:
    """log det(I + T⁻¹·F) over the free leaves. Unlike log det(F + T) − log det T, nothing in it cancels."""
    if not isinstance(fisher, Diagonal | BlockDiagonal):
        return _relative(fisher, shifts).logdet(1.0)
    fisher = in_eigenbasis(fisher)
    pairs = zip(fisher.rest, shifts, strict=True)
    terms = [jnp.log1p(d / tau) for d, tau in pairs if d is not None and tau is not None]
    for _, spectrum, tau, bias_tau in _free_blocks(fisher, shifts):
        terms.append(jnp.log1p(spectrum.values / tau))
        if bias_tau is not tau:
            terms.append(jnp.log(_bias_ratio(spectrum, tau, bias_tau) * tau / bias_tau))
    return jnp.asarray(sum(term.sum() for term in terms))


def _relative(fisher: Operator, shifts: Shifts) -> Operator:
    """T^(−1/2)·F·T^(−1/2), and zero on the held leaves."""
    return fisher.weighted(fisher.space.unflatten([0.0 if tau is None else 1 / tau for tau in shifts]))


def _free_blocks(fisher: EigenKronecker, shifts: Shifts) -> list[tuple[Block, Spectrum, Scalar, Scalar]]:
    """Each block that is not held, with its spectrum, its weight's τ and its bias's."""
    free = []
    for block, part in zip(fisher.blocks, fisher.parts, strict=True):
        tau, bias_tau = shifts[block.weight], shifts[block.leaves[-1]]
        if tau is not None and bias_tau is not None:
            free.append((block, Spectrum(*part), tau, bias_tau))
        elif tau is not bias_tau:
            weight, bias = (fisher.space.paths[leaf] for leaf in block.leaves)
            raise ValueError(
                f"params{weight} and params{bias} share a Kronecker block, so hold both fixed or neither. To "
                "hold just one, pass it as `context` when you estimate the Fisher."
            )
    return free


def _inverse_root(spectrum: Spectrum, tau: Scalar, bias_tau: Scalar) -> InverseRoot:
    scales = (spectrum.values + tau) ** -0.5
    if bias_tau is tau:
        return InverseRoot(spectrum.left, spectrum.right, scales)
    ratio = _bias_ratio(spectrum, tau, bias_tau)
    beta = (bias_tau - tau) / (ratio + jnp.sqrt(ratio))
    return InverseRoot(spectrum.left, spectrum.right, scales, scales * _bias_row(spectrum), beta)


def _bias_row(spectrum: Spectrum) -> Array:
    """u, [groups, rows, 1]."""
    if spectrum.left is None:
        return jnp.zeros_like(spectrum.values[:, :, :1]).at[:, -1].set(1)
    return spectrum.left[:, -1, :, None]


def _bias_ratio(spectrum: Spectrum, tau: Scalar, bias_tau: Scalar) -> Array:
    """1 + (τ_bias − τ)·‖z‖², by which each column's determinant grows, as a sum of positive terms."""
    return (_bias_row(spectrum) ** 2 * (spectrum.values + bias_tau) / (spectrum.values + tau)).sum(1)[:, None]
