"""The direction (F + P + damping·I)⁻¹·g of `natural_gradient`, for the Fisher F and a penalty's curvature P.

Each structure is a `Direction`. The approximate ones keep a running mean of estimates of F, and invert it now
and then. A direction's length does not matter to `natural_gradient`: `step_size` chooses one.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.branching import when
from natgrad.checks import all_finite
from natgrad.operators.blocks import Spectrum, assemble, eigen, in_form
from natgrad.operators.kronecker import apply_spectrum, diagonal_in
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Leaves
from natgrad.optimizer import least_squares
from natgrad.optimizer.exact import exact_inverse
from natgrad.optimizer.inverses import mean_eigenvalues
from natgrad.optimizer.least_squares import LeastSquaresState
from natgrad.optimizer.preconditioner import (
    Blocks,
    Preconditioner,
    PreconditionerState,
    averaged,
    estimate,
    running_mean,
)
from natgrad.optimizer.problem import Problem, Solve

EXACT_STRUCTURES = ("dense", "implicit")
_ESTIMATE_WEIGHT = 0.2  # of a new estimate in the running mean
# Pairs of a number of batches, and the period from there on. The factors settle as training goes on.
_ESTIMATE_SCHEDULE = ((0, 1), (10, 5), (100, 10))
_INVERSE_SCHEDULE = ((0, 1), (3, 5), (10, 10), (40, 20), (200, 40))
_ROUNDING_MARGIN = 100  # a factor's least damping, in rounding errors
# By default a GPU rounds the operands of a float32 product to 11 bits, and a TPU to 8.
PRODUCT_EPS = {"gpu": 2.0**-10, "tpu": 2.0**-7}
_OPERANDS = 2  # of a product, each of which is rounded so


class Direction(Protocol):
    def init(self) -> Any: ...

    def update(self, state: Any, batches: Array, stale: Array) -> tuple[Solve, Any]:
        """g ↦ (F + P + damping·I)⁻¹·g, and the new state.

        `batches` counts the earlier batches that had a Fisher. An inverse that is `stale` is made anew.
        """


def direction_of(structure: str, problem: Problem, damping: Array) -> Direction:
    if structure in EXACT_STRUCTURES:
        return ExactDirection(problem, damping)
    layers = [] if structure == "diagonal" else problem.fisher.layers
    preconditioner = Preconditioner(layers, problem.space.shapes, problem.dtype, problem.mesh)
    if structure == "ekfac":
        return EigenbasisDirection(problem, damping, preconditioner)
    if structure in ("kfac", "diagonal"):
        return KroneckerDirection(problem, damping, preconditioner)
    raise ValueError(f"natural_gradient has no direction for the structure {structure!r}.")


@dataclass(frozen=True)
class ExactDirection:
    """With the batch's own F. Its state serves the steps that `least_squares` takes in its place."""

    problem: Problem
    damping: Array

    def init(self) -> LeastSquaresState:
        return least_squares.init(self.problem)

    def update(
        self, state: LeastSquaresState, batches: Array, stale: Array
    ) -> tuple[Solve, LeastSquaresState]:
        return exact_inverse(self.problem, self.damping), state


@dataclass(frozen=True)
class KroneckerDirection:
    """K-FAC: a layer's gradient M becomes (A + π·ā·I)⁻¹·M·(G + π·ḡ·I)⁻¹, where π = √(damping / (ā·ḡ)).

    ā and ḡ are the factors' mean eigenvalues. With no layers this is the "diagonal" structure.
    """

    problem: Problem
    damping: Array
    preconditioner: Preconditioner

    def init(self) -> PreconditionerState:
        return self.preconditioner.init()

    def update(
        self, state: PreconditionerState, batches: Array, stale: Array
    ) -> tuple[Solve, PreconditionerState]:
        problem, preconditioner = self.problem, self.preconditioner
        due = _Due.at(problem, batches, stale)
        mean = _averaged(preconditioner, problem, state.fisher, due)

        def inverted(_: Blocks) -> Blocks:
            curvature = _curvature(preconditioner, problem, mean)
            least = _least_damping(problem)
            return preconditioner.damped_inverse(curvature, self.damping, least, self._layer_damping(mean))

        # A diagonal is so cheap to invert that it follows each estimate.
        inverse = when(
            due.invert if preconditioner.layers else due.invert | due.estimate, inverted, state.inverse
        )
        return lambda g: problem.restricted(preconditioner.apply(inverse, g)), PreconditionerState(
            mean, inverse
        )

    def _layer_damping(self, mean: Blocks) -> Array | None:
        """A layer's automatic damping grows as its gradient does, with the size √ā of inputs above 1."""
        if self.problem.given.damping is not None or not self.problem.unitless or not mean.factors:
            return None
        return self.damping * jnp.sqrt(jnp.maximum(mean_eigenvalues([a for a, _ in mean.factors]), 1))


class EigenbasisState(NamedTuple):
    fisher: Blocks  # the running mean of the estimates
    spectra: tuple[Spectrum, ...]  # each layer's two bases, and the running mean of F's diagonal in them
    penalty_spectra: tuple[Array, ...]  # P's diagonal in those bases
    penalty_diagonal: tuple[Array | None, ...]  # that of each leaf outside the layers


@dataclass(frozen=True)
class EigenbasisDirection:
    """EKFAC: in the eigenbasis of A ⊗ G, a layer's gradient is divided by F + P + damping·I's diagonal."""

    problem: Problem
    damping: Array
    preconditioner: Preconditioner

    def init(self) -> EigenbasisState:
        zeros = self.preconditioner.zeros

        def values() -> tuple[Array, ...]:
            return tuple(jnp.zeros(block.sizes, self.problem.dtype) for block in self.preconditioner.blocks)

        spectra = tuple(
            Spectrum(a if a.ndim == 3 else None, g if g.ndim == 3 else None, x)
            for (a, g), x in zip(zeros().factors, values(), strict=True)
        )
        return EigenbasisState(zeros(), spectra, values(), zeros().diagonal)

    def update(self, state: EigenbasisState, batches: Array, stale: Array) -> tuple[Solve, EigenbasisState]:
        due = _Due.at(self.problem, batches, stale)
        mean = _averaged(self.preconditioner, self.problem, state.fisher, due)
        # The factors stay outside the branch, which would copy them.
        spectra, *penalty = when(due.invert, lambda old: self._rebased(old[0], mean), state[1:])
        bases = [(spectrum.left, spectrum.right) for spectrum in spectra]

        def blended(old: list[Array]) -> list[Array]:
            new = [part.values for part in estimate(self.problem.fisher, "ekfac", batches, bases).parts]
            return optax.tree.where(all_finite(new), running_mean(old, new, due.weight), old)

        values = when(due.estimate, blended, [spectrum.values for spectrum in spectra])
        spectra = tuple(Spectrum(*pair, x) for pair, x in zip(bases, values, strict=True))
        state = EigenbasisState(mean, spectra, *penalty)
        return functools.partial(self._apply, state), state

    @precise
    def _rebased(self, old: tuple[Spectrum, ...], mean: Blocks) -> tuple[Any, ...]:
        """The state's last three fields, in the eigenbases of today's factors."""
        problem, preconditioner = self.problem, self.preconditioner

        def diagonal(factor: Array, basis: Array | None) -> Array:
            return in_form(factor, 2) if basis is None else (basis * (in_form(factor, 3) @ basis)).sum(1)

        penalty = preconditioner.with_penalty(preconditioner.zeros(), problem.hessian)
        spectra, penalty_spectra = [], []
        factors = _curvature(preconditioner, problem, mean).factors
        for pair, added, spectrum in zip(factors, penalty.factors, old, strict=True):
            left, right = (eigen(factor)[1] for factor in pair)
            spectra.append(Spectrum(left, right, diagonal_in(spectrum, left, right)))
            a, g = map(diagonal, added, (left, right))
            penalty_spectra.append(jnp.maximum(a[:, :, None] * g[:, None], 0))
        return tuple(spectra), tuple(penalty_spectra), penalty.diagonal

    def _apply(self, state: EigenbasisState, gradient: Leaves) -> Leaves:
        blocks = self.preconditioner.blocks

        def inverse(curvature: Array) -> Array:
            """With no damping, a curvature of zero still gives a finite result."""
            floor = _least_damping(self.problem) * curvature.mean() + jnp.finfo(curvature.dtype).tiny ** 0.25
            return 1 / (curvature + jnp.where(self.damping > 0, self.damping, floor))

        matrices = [
            apply_spectrum(own._replace(values=own.values + added), inverse, block.gather(gradient))
            for own, added, block in zip(state.spectra, state.penalty_spectra, blocks, strict=True)
        ]
        diagonal = jax.tree.map(jnp.add, state.fisher.diagonal, state.penalty_diagonal)
        rest = [None if d is None else x * inverse(d) for x, d in zip(gradient, diagonal, strict=True)]
        return self.problem.restricted(assemble(blocks, matrices, rest))


class _Due(NamedTuple):
    """What this step does to the running mean."""

    batches: Array
    estimate: Array
    weight: Array
    invert: Array

    @classmethod
    def at(cls, problem: Problem, batches: Array, stale: Array) -> "_Due":
        def on(schedule: tuple[tuple[int, int], ...]) -> Array:
            starts, periods = jnp.array(schedule, batches.dtype).T
            return batches % jnp.where(batches >= starts, periods, 1).max() == 0

        return cls(
            batches,
            problem.usable & problem.fisher.has_weight & on(_ESTIMATE_SCHEDULE),
            jnp.maximum(_ESTIMATE_WEIGHT, 1 / (batches + 1).astype(problem.dtype)),
            problem.usable & (on(_INVERSE_SCHEDULE) | stale),
        )


def _averaged(preconditioner: Preconditioner, problem: Problem, mean: Blocks, due: _Due) -> Blocks:
    def moved(old: Blocks) -> Blocks:
        new = preconditioner.estimated(problem.fisher, due.batches)
        rest = [x.reshape(1, -1) for x in jax.tree.leaves(new.diagonal)]
        return averaged(old, new, [*jax.tree.leaves(new.factors), *rest], due.weight)[0]

    return when(due.estimate, moved, mean)


def _curvature(preconditioner: Preconditioner, problem: Problem, mean: Blocks) -> Blocks:
    """F + P, for the leaves that are not frozen."""
    return preconditioner.without_frozen(preconditioner.with_penalty(mean, problem.hessian), problem.frozen)


def _least_damping(problem: Problem) -> float:
    """The least damping of a factor, as a share of its mean eigenvalue.

    Where a factor is singular, as a softmax's always is, the gradient holds only rounding errors. Under less
    damping they outgrow the rest of the direction, and the step along it is rejected.
    """
    products = PRODUCT_EPS.get(jax.default_backend(), 0.0) if problem.dtype == jnp.float32 else 0.0
    own = _ROUNDING_MARGIN * float(jnp.finfo(problem.dtype).eps)
    return max(own, _OPERANDS * products, *(part.examples.eps for part in problem.fisher.parts))
