"""The direction under an approximate Fisher: running estimates, and their damped inverses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.branching import when
from natgrad.checks import Scalar, all_finite
from natgrad.operators import blocks as algebra
from natgrad.operators.base import precise
from natgrad.operators.blocks import Pair, assemble, sandwich
from natgrad.operators.kronecker import apply_spectrum, diagonal_in
from natgrad.operators.space import Leaves
from natgrad.optimizer.inverses import damped_inverses
from natgrad.optimizer.problem import Problem


class Curvature(NamedTuple):
    """Running means over batches, and what was last derived from them."""

    factors: Any  # each layer's (A, G)
    spectra: Any  # EKFAC: each layer's two bases, and the eigenvalues in them
    diagonal: Any  # of each leaf outside the layers
    inverses: Any  # K-FAC: each layer's damped (A⁻¹, G⁻¹). EKFAC: the penalty's diagonal in its bases
    penalty_diagonal: Any


class Preconditioner:
    """(F + penalty's curvature + damping·I)⁻¹, for "diagonal", "kfac" or "ekfac"."""

    def __init__(self, problem: Problem, structure: str, tilt: Scalar = 1.0) -> None:
        self.problem, self.structure, self.tilt = problem, structure, tilt
        self.layers = problem.fisher.layers
        self.blocks = [] if structure == "diagonal" else [layer.block for layer in self.layers]

    def init(self) -> Curvature:
        def zeros(shape: Sequence[int]) -> Array:
            return jnp.zeros(shape, self.problem.dtype)

        taken = {leaf for block in self.blocks for leaf in block.leaves}
        layers = self.layers if self.blocks else []

        def factors() -> Any:
            return tuple(tuple(map(zeros, layer.factor_shapes)) for layer in layers)

        def diagonal() -> Any:
            return tuple(
                None if i in taken else zeros(shape) for i, shape in enumerate(self.problem.space.shapes)
            )

        if self.structure != "ekfac":
            return Curvature(factors(), (), diagonal(), factors(), diagonal())
        spectra = tuple(
            (*(x if x.ndim == 3 else None for x in pair), zeros(block.sizes))
            for pair, block in zip(factors(), self.blocks, strict=True)
        )
        return Curvature(
            factors(), spectra, diagonal(), tuple(zeros(block.sizes) for block in self.blocks), diagonal()
        )

    def refresh(
        self, state: Curvature, step: Array, damping: Array, healthy: Array, forced: Array
    ) -> Curvature:
        """Estimate and invert, if either is due at this step. They come less often as the factors settle."""
        estimate = healthy & (step % jnp.select([step < 10, step < 100], [1, 5], 10) == 0)
        period = jnp.select([step < 3, step < 10, step < 40, step < 200], [1, 5, 10, 20], 40)
        invert = healthy & (forced | (step % period == 0))
        weight = jnp.maximum(0.2, 1 / (step + 1)).astype(self.problem.dtype)

        def blend(old: Any, new: Any) -> Any:
            finite = all_finite(self.problem.packed(jax.tree.leaves(new)))
            return jax.tree.map(lambda x, y: jnp.where(finite, x + weight * (y - x), x), old, new)

        def estimated(old: Any) -> Any:
            fisher = self._fisher("kfac" if self.structure == "ekfac" else self.structure, step)
            if self.structure == "diagonal":
                return blend(old, ((), fisher.values))
            return blend(old, (tuple(map(tuple, fisher.parts)), fisher.rest))  # the state holds plain tuples

        factors, diagonal = when(estimate, estimated, (state.factors, state.diagonal))
        state = state._replace(factors=factors, diagonal=diagonal)
        spectra, inverses, penalty_diagonal = when(
            invert,
            lambda _: self._inverted(state, damping),
            (state.spectra, state.inverses, state.penalty_diagonal),
        )
        if self.structure == "ekfac":
            bases = [spectrum[:2] for spectrum in spectra]
            values = when(
                estimate,
                lambda old: blend(old, [part[2] for part in self._fisher("ekfac", step, bases).parts]),
                [spectrum[2] for spectrum in spectra],
            )
            spectra = tuple((*pair, x) for pair, x in zip(bases, values, strict=True))
        return Curvature(factors, spectra, diagonal, inverses, penalty_diagonal)

    def apply(self, state: Curvature, gradient: Leaves, damping: Array) -> Leaves:
        def divided(x: Array, curvature: Array) -> Array:
            floor = 100 * jnp.finfo(x.dtype).eps * curvature.mean() + jnp.finfo(x.dtype).tiny ** 0.25
            return x / (curvature + jnp.where(damping > 0, damping, floor))

        matrices = [block.gather(gradient) for block in self.blocks]
        if self.structure == "ekfac":
            matrices = [
                apply_spectrum(spectrum, lambda x, extra=extra: divided(jnp.ones_like(x), x + extra), matrix)  # type: ignore[misc]
                for spectrum, extra, matrix in zip(state.spectra, state.inverses, matrices, strict=True)
            ]
        else:
            matrices = [
                sandwich(a, matrix, g) for (a, g), matrix in zip(state.inverses, matrices, strict=True)
            ]
        rest = zip(gradient, state.diagonal, state.penalty_diagonal, strict=True)
        return assemble(
            self.blocks, matrices, [None if d is None else divided(x, d + extra) for x, d, extra in rest]
        )

    def _fisher(self, structure: str, step: Array, bases: Any = ()) -> Any:
        key = jax.random.fold_in(jax.random.key(0), step)
        return self.problem.fisher.operator(structure, "signs", key, bases)

    @precise
    def _inverted(self, state: Curvature, damping: Array) -> tuple[Any, Any, Any]:
        hessian, merged = self.problem.hessian, state.factors
        pulls = jax.tree.map(jnp.zeros_like, state.factors)
        diagonal = jax.tree.map(jnp.zeros_like, state.diagonal)
        if hessian is not None:
            pulls = [
                self._like(hessian.partial_traces(b), pair)
                for b, pair in zip(self.blocks, state.factors, strict=True)
            ]
            merged = [
                algebra.from_partial_traces([algebra.partial_traces_of(*x), y])
                for x, y in zip(state.factors, pulls, strict=True)
            ]
            diagonal = tuple(
                None if d is None else x.astype(d.dtype)
                for d, x in zip(diagonal, jax.tree.leaves(hessian.diagonal()), strict=True)
            )
        if self.structure != "ekfac":
            return (), damped_inverses(merged, damping, self.tilt, self.problem.mesh), diagonal
        spectra, extras = [], []
        for pair, pull, old in zip(merged, pulls, state.spectra, strict=True):
            bases = [algebra.eigen(factor)[1] for factor in pair]
            spectra.append((*bases, diagonal_in(old, *bases)))
            a, g = (
                x if q is None else (q * (x @ q)).sum(1)
                for x, q in zip(algebra.from_partial_traces([pull]), bases, strict=True)
            )
            extras.append(jnp.maximum(a[:, :, None] * g[:, None], 0))
        return tuple(spectra), tuple(extras), diagonal

    @staticmethod
    def _like(pair: Pair, model: Pair) -> Pair:
        a, g = (algebra.in_form(x, y.ndim).astype(y.dtype) for x, y in zip(pair, model, strict=True))
        return a, g
