"""The optimizer's state: tuples of plain arrays, which Flax's serialization and orbax both accept."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import Scalar
from natgrad.operators.blocks import Spectrum
from natgrad.optimizer.blocks import Blocks
from natgrad.optimizer.damping import DampingState
from natgrad.optimizer.directions import DiagonalState, EigenbasisState, KroneckerState
from natgrad.optimizer.length import LengthState

EXACT_STRUCTURES = ("dense", "implicit")
VERSION = 1


class Diagnostics(NamedTuple):
    """Scalars about the last update, for a logger.

    Attributes:
        damping: The damping, as the last update left it.
        rate: The multiple of the natural gradient in the step, before `learning_rate`.
        momentum: The multiple of the previous step in it.
        step_norm: The Euclidean length of the update.
        kl: ½·δᵀFδ of the update on its batch.
        reduction_ratio: The actual over the predicted reduction of the objective, when last measured.
        skipped: How many steps were skipped because something was not finite.
        rejected: How many steps were rejected because they raised the objective.
    """

    damping: Array
    rate: Array
    momentum: Array
    step_norm: Array
    kl: Array
    reduction_ratio: Array
    skipped: Array
    rejected: Array


class Curvature(NamedTuple):
    """The state of an approximate direction, as it is stored."""

    factors: Any
    spectra: Any
    diagonal: Any
    inverses: Any  # under "ekfac", the penalty's spectra
    penalty_diagonal: Any


class State(NamedTuple):
    """What `natural_gradient` and `scale_by_fisher` store: version 1's layout, names included.

    Users restore it straight into `tx.init(params)`, where no migration can run. So the layout stays, and an
    update works on `unpacked(state)`.
    """

    version: Array
    step: Array
    curvature: Any
    previous: Any
    reach: Array  # LengthState.step_scale
    stiffness: Array  # LengthState.penalty_curvature
    fingerprint: Array
    diagnostics: Diagnostics  # also holds the DampingState and the counts


class Counts(NamedTuple):
    steps: Array  # what schedules read
    skipped: Array
    rejected: Array


class Parts(NamedTuple):
    """The state of each part of an update."""

    version: Array
    counts: Counts
    direction: Any
    fingerprint: Array  # of the penalty that the direction and the length last saw
    damping: DampingState
    length: LengthState


class Report(NamedTuple):
    """The diagnostics that no later update reads."""

    rate: Array
    momentum: Array
    step_norm: Array
    kl: Array


def unpacked(state: State, structure: str) -> Parts:
    stored = state.diagnostics
    return Parts(
        state.version,
        Counts(state.step, stored.skipped, stored.rejected),
        _direction_state(state.curvature, structure),
        state.fingerprint,
        DampingState(stored.damping, stored.reduction_ratio),
        LengthState(list(state.previous), state.reach, state.stiffness),
    )


def packed(parts: Parts, report: Report) -> State:
    version, counts, direction, fingerprint, damping, length = parts
    stored = Diagnostics(damping.value, *report, damping.ratio, counts.skipped, counts.rejected)
    return State(
        version,
        counts.steps,
        _curvature(direction),
        tuple(length.previous),
        length.step_scale,
        length.penalty_curvature,
        fingerprint,
        stored,
    )


def _direction_state(stored: Any, structure: str) -> Any:
    if structure in EXACT_STRUCTURES:
        return ()
    shared = Blocks(stored.factors, stored.diagonal), stored.penalty_diagonal
    if structure == "ekfac":
        return EigenbasisState(*shared, tuple(Spectrum(*x) for x in stored.spectra), stored.inverses)
    return KroneckerState(*shared, stored.inverses) if structure == "kfac" else DiagonalState(*shared)


def _curvature(direction: Any) -> Any:
    match direction:
        case DiagonalState((factors, diagonal), penalty):
            return Curvature(factors, (), diagonal, (), penalty)
        case KroneckerState((factors, diagonal), penalty, inverses):
            return Curvature(factors, (), diagonal, inverses, penalty)
        case EigenbasisState((factors, diagonal), penalty, spectra, penalty_spectra):
            return Curvature(factors, tuple(map(tuple, spectra)), diagonal, penalty_spectra, penalty)
    return ()


def initial_state(direction: Any, previous: Sequence[Array], damping: Scalar, dtype: Any) -> State:
    def zero(dtype: Any = dtype) -> Array:
        return jnp.zeros((), dtype)  # separate buffers, so that they can be donated

    parts = Parts(
        jnp.int32(VERSION),
        Counts(zero(jnp.int32), zero(jnp.int32), zero(jnp.int32)),
        direction,
        zero(),
        DampingState(jnp.array(damping, dtype), zero()),
        LengthState(list(previous), jnp.ones((), dtype), zero()),
    )
    return packed(parts, Report(zero(), zero(), zero(), zero()))


def diagnostics(state: Any) -> Diagnostics:
    """The `Diagnostics` in an optimizer's state, wherever in a chain or a wrapper natgrad's state lies."""
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, Diagnostics))
    found = [node for node in nodes if isinstance(node, Diagnostics)]
    if len(found) != 1:
        raise ValueError(
            f"Expected one state of an optimizer of natgrad's, but found {len(found)}. "
            "Pass the optimizer's state or, if it holds several, the part with the one that you want."
        )
    return Diagnostics(*jax.tree.leaves(found[0]))
