"""The directions (F + penalty's curvature + damping·I)⁻¹·g under an approximate F.

Each keeps a running mean of estimates, and what it last derived from that and the penalty.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.branching import when
from natgrad.checks import Scalar, all_finite
from natgrad.operators.base import precise
from natgrad.operators.blocks import (
    Pair,
    Spectrum,
    assemble,
    eigen,
    from_partial_traces,
    in_form,
    partial_traces_of,
    sandwich,
)
from natgrad.operators.kronecker import apply_spectrum, diagonal_in
from natgrad.operators.space import Leaves
from natgrad.optimizer.blocks import BlockDirection, Blocks, estimate, kronecker_estimate, running_mean
from natgrad.optimizer.inverses import mean_eigenvalues, shifted_inverses
from natgrad.optimizer.policy import POLICY
from natgrad.optimizer.problem import Problem


class Due(NamedTuple):
    """What a refresh has to do."""

    step: Array  # of those that were not skipped
    estimate: Array
    invert: Array

    @classmethod
    def at(cls, step: Array, healthy: Array, stale: Array) -> "Due":
        """Both come less often as the factors settle. Inverses that are `stale` do not wait."""

        def on(schedule: tuple[tuple[int, int], ...]) -> Array:
            starts, periods = jnp.array(schedule, step.dtype).T
            return step % jnp.where(step >= starts, periods, 1).max() == 0

        return cls(
            step, healthy & on(POLICY.estimate_schedule), healthy & (on(POLICY.inverse_schedule) | stale)
        )


class Direction(Protocol):
    def init(self) -> Any: ...

    def refresh(self, state: Any, due: Due) -> Any: ...

    def apply(self, state: Any, gradient: Leaves) -> Leaves: ...


class DiagonalState(NamedTuple):
    fisher: Blocks
    penalty_diagonal: tuple[Array | None, ...]


class KroneckerState(NamedTuple):
    fisher: Blocks
    penalty_diagonal: tuple[Array | None, ...]  # of each leaf outside the layers
    inverses: tuple[Pair, ...]  # of each layer's damped factors


class EigenbasisState(NamedTuple):
    fisher: Blocks
    penalty_diagonal: tuple[Array | None, ...]  # of each leaf outside the layers
    spectra: tuple[Spectrum, ...]  # each layer's two bases, and the running mean of F's diagonal in them
    penalty_spectra: tuple[Array, ...]  # the penalty's diagonal in those bases


@dataclass(frozen=True)
class _Damped(BlockDirection):
    """The steps that the three directions share. They differ in `_derived` and in `apply`."""

    problem: Problem
    damping: Array

    def refresh(self, state: Any, due: Due) -> Any:
        def averaged(old: Blocks) -> Blocks:
            new = self._estimate(due.step)
            return self._averaged(old, new, due.step, new.is_finite())

        fisher = when(due.estimate, averaged, state.fisher)
        # The factors stay outside the branch, which would copy them.
        derived = when(due.invert, lambda old: self._derived(old, fisher), state._replace(fisher=()))
        return derived._replace(fisher=fisher)

    def _estimate(self, step: Array) -> Blocks:
        return kronecker_estimate(self.problem.fisher, step)

    def _averaged(self, old: Any, new: Any, step: Array, finite: Array) -> Any:
        weight = jnp.maximum(POLICY.estimate_weight, 1 / (step + 1)).astype(self.dtype)
        return jax.tree.map(lambda x, y: jnp.where(finite, x, y), running_mean(old, new, weight), old)

    def _derived(self, state: Any, fisher: Blocks) -> Any:
        return state._replace(penalty_diagonal=self._penalty_diagonal())

    def _penalty_diagonal(self) -> tuple[Array | None, ...]:
        zeros, hessian = self.zeros().diagonal, self.problem.hessian
        if hessian is None:
            return zeros
        pairs = zip(zeros, jax.tree.leaves(hessian.diagonal()), strict=True)
        return tuple(None if zero is None else x.astype(self.dtype) for zero, x in pairs)

    def _penalty_traces(self) -> list[Pair]:
        """The partial traces of the penalty's curvature on each layer, in the form of its factors."""
        zeros, hessian = self.zeros().factors, self.problem.hessian
        if hessian is None:
            return list(zeros)
        traces = tuple(tuple(hessian.partial_traces(block)) for block in self.blocks)
        return list(jax.tree.map(lambda x, like: in_form(x, like.ndim).astype(like.dtype), traces, zeros))

    def _merged(self, fisher: Blocks, traces: list[Pair]) -> list[Pair]:
        """For each layer, the Kronecker product with the partial traces of F plus the penalty's curvature."""
        if self.problem.hessian is None:
            return list(fisher.factors)
        pairs = zip(fisher.factors, traces, strict=True)
        return [from_partial_traces([partial_traces_of(*own), added]) for own, added in pairs]

    def _divided(self, x: Scalar, curvature: Array) -> Array:
        """x / (curvature + damping). With no damping, a curvature of zero still gives a finite result."""
        info = jnp.finfo(self.dtype)
        floor = self.problem.least_damping * curvature.mean() + info.tiny**0.25
        return x / (curvature + jnp.where(self.damping > 0, self.damping, floor))

    def _with_rest(self, matrices: list[Array], state: Any, gradient: Leaves) -> Leaves:
        """All leaves, from the layers' `matrices` and the diagonal."""
        leaves = zip(gradient, state.fisher.diagonal, state.penalty_diagonal, strict=True)
        rest = [None if own is None else self._divided(x, own + added) for x, own, added in leaves]
        return assemble(self.blocks, matrices, rest)


@dataclass(frozen=True)
class DiagonalDirection(_Damped):
    """g / (F's diagonal + damping). It has no layers."""

    def init(self) -> DiagonalState:
        return DiagonalState(self.zeros(), self.zeros().diagonal)

    def apply(self, state: DiagonalState, gradient: Leaves) -> Leaves:
        return self._with_rest([], state, gradient)

    def _estimate(self, step: Array) -> Blocks:
        return Blocks((), tuple(estimate(self.problem.fisher, "diagonal", step).values))


@dataclass(frozen=True)
class KroneckerDirection(_Damped):
    """A layer's gradient M becomes (A/ā + π/tilt·I)⁻¹·M·(G/ḡ + π·tilt·I)⁻¹ / (ā·ḡ).

    ā and ḡ are the factors' mean eigenvalues, and π = √(damping / (ā·ḡ)). If the damping `follows_inputs`, a
    layer's is multiplied by the size √ā of its inputs where that exceeds 1, as its gradient is.
    """

    tilt: Scalar = 1.0
    follows_inputs: bool = False

    def init(self) -> KroneckerState:
        return KroneckerState(self.zeros(), self.zeros().diagonal, self.zeros().factors)

    def apply(self, state: KroneckerState, gradient: Leaves) -> Leaves:
        pairs = zip(self.blocks, state.inverses, strict=True)
        return self._with_rest(
            [sandwich(a, block.gather(gradient), g) for block, (a, g) in pairs], state, gradient
        )

    @precise
    def _derived(self, state: KroneckerState, fisher: Blocks) -> KroneckerState:
        inverses, damping = state.inverses, self.damping
        if self.layers:
            if self.follows_inputs:
                damping *= jnp.sqrt(jnp.maximum(mean_eigenvalues([a for a, _ in fisher.factors]), 1))
            inverses = self._inverses(self._merged(fisher, self._penalty_traces()), damping)
        return state._replace(penalty_diagonal=self._penalty_diagonal(), inverses=inverses)

    def _inverses(self, pairs: list[Pair], damping: Array) -> tuple[Pair, ...]:
        factors, info = [a for a, _ in pairs] + [g for _, g in pairs], jnp.finfo(self.dtype)
        means = mean_eigenvalues(factors).reshape(2, -1)  # ā and ḡ
        least = jnp.maximum(info.eps**2 * damping, info.tiny**0.25)  # keeps a block of zeros in range
        size = jnp.maximum(means[0] * means[1], least)
        tilts = jnp.array([[1 / self.tilt], [self.tilt]], self.dtype)
        shifts = jnp.maximum(tilts * jnp.sqrt(damping / size)[None], self.problem.least_damping)
        scales = 1 / jnp.where(means > info.tiny, means, jnp.inf)
        root = jnp.sqrt(size)[None]  # each factor takes half of the division by ā·ḡ
        inverses = shifted_inverses(factors, (root * scales).ravel(), (root * shifts).ravel(), self.mesh)
        return tuple(zip(inverses[: len(pairs)], inverses[len(pairs) :], strict=True))


@dataclass(frozen=True)
class EigenbasisDirection(_Damped):
    """EKFAC: in the eigenbasis of A ⊗ G, a layer's gradient is divided by F's diagonal there plus damping."""

    def init(self) -> EigenbasisState:
        def values() -> tuple[Array, ...]:
            return tuple(jnp.zeros(block.sizes, self.dtype) for block in self.blocks)

        spectra = tuple(
            Spectrum(a if a.ndim == 3 else None, g if g.ndim == 3 else None, x)
            for (a, g), x in zip(self.zeros().factors, values(), strict=True)
        )
        return EigenbasisState(self.zeros(), self.zeros().diagonal, spectra, values())

    def refresh(self, state: EigenbasisState, due: Due) -> EigenbasisState:
        state = super().refresh(state, due)
        bases = [(spectrum.left, spectrum.right) for spectrum in state.spectra]

        def averaged(old: list[Array]) -> list[Array]:
            new = [part.values for part in estimate(self.problem.fisher, "ekfac", due.step, bases).parts]
            return self._averaged(old, new, due.step, all_finite(new))

        values = when(due.estimate, averaged, [spectrum.values for spectrum in state.spectra])
        return state._replace(
            spectra=tuple(Spectrum(*pair, x) for pair, x in zip(bases, values, strict=True))
        )

    def apply(self, state: EigenbasisState, gradient: Leaves) -> Leaves:
        matrices = [
            apply_spectrum(
                own._replace(values=own.values + added),
                lambda x: self._divided(1.0, x),
                block.gather(gradient),
            )
            for own, added, block in zip(state.spectra, state.penalty_spectra, self.blocks, strict=True)
        ]
        return self._with_rest(matrices, state, gradient)

    @precise
    def _derived(self, state: EigenbasisState, fisher: Blocks) -> EigenbasisState:
        def diagonal(factor: Array, basis: Array | None) -> Array:
            return factor if basis is None else (basis * (factor @ basis)).sum(1)

        traces, spectra, added = self._penalty_traces(), [], []
        for pair, penalty, old in zip(self._merged(fisher, traces), traces, state.spectra, strict=True):
            left, right = (eigen(factor)[1] for factor in pair)
            spectra.append(Spectrum(left, right, diagonal_in(old, left, right)))
            a, g = map(diagonal, from_partial_traces([penalty]), (left, right))
            added.append(jnp.maximum(a[:, :, None] * g[:, None], 0))
        return state._replace(
            penalty_diagonal=self._penalty_diagonal(), spectra=tuple(spectra), penalty_spectra=tuple(added)
        )
