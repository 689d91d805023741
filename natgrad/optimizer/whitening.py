"""`kfac`'s use of the preconditioner: when it estimates its stacks of factors, and how it inverts them.

Only the shapes of the factors matter, so the direction has no meaningful length. `sizing` gives it one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from natgrad import ewc
from natgrad.branching import when
from natgrad.estimation.in_step import BatchFisher
from natgrad.operators.blocks import diagonal_of, in_form, sandwich, trace_of
from natgrad.operators.pytrees import precise
from natgrad.optimizer import arguments
from natgrad.optimizer.damping import has_moved
from natgrad.optimizer.inverses import relative_inverses
from natgrad.optimizer.preconditioner import averaged, plus_traces, without_rows
from natgrad.optimizer.stacks import Matrices, Sides, Stacks

# The factors change fast at first and slowly later, so the gaps between estimates grow, up to the period.
_EARLY_ESTIMATES = (0, 1, 2, 4, 8, 16, 32, 48, 72, 96, 128, 160, 200, 240, 288, 336, 392, 448)
PERIOD = 64
_ESTIMATE_WEIGHT = 0.5  # of a new estimate in the running mean


class WhiteningState(NamedTuple):
    fisher: Sides  # the running mean of the estimates
    inverse: Sides
    estimates: Array  # how many the mean has taken in
    damping: Array  # that the inverse holds
    fingerprint: Array  # of the penalty that the inverse holds
    data_shares: tuple[Array, ...]  # tr F / tr(F + the penalty's Hessian), for the groups of the layers


def initial_whitening(stacks: Stacks) -> WhiteningState:
    dtype, zeros = stacks.preconditioner.dtype, stacks.sides(stacks.preconditioner.zeros())
    shares = tuple(jnp.zeros(len(g), dtype) for a, g in zeros if a is not None)
    return WhiteningState(zeros, zeros, jnp.int32(0), jnp.zeros((), dtype), jnp.uint32(0), shares)


def whitened(state: WhiteningState, matrices: Matrices) -> Matrices:
    """A⁻¹·M·G⁻¹ for each layer, and the quotient by the diagonal for each other leaf."""
    return [sandwich(a, m, g) for (a, g), m in zip(state.inverse, matrices, strict=True)]


def estimating_steps(steps: int) -> list[int]:
    """Those of a run's first `steps` steps that estimate and invert the factors."""
    later = range(_EARLY_ESTIMATES[-1] + PERIOD, steps, PERIOD)
    return [step for step in (*_EARLY_ESTIMATES, *later) if step < steps]


def _due_at(count: Array) -> Array:
    """The step of the estimate that follows `count` others."""
    last = len(_EARLY_ESTIMATES) - 1
    early = jnp.array(_EARLY_ESTIMATES, count.dtype)[jnp.minimum(count, last)]
    return early + PERIOD * jnp.maximum(count - last, 0)


def _estimated(
    state: WhiteningState, stacks: Stacks, fisher: BatchFisher, step: Array, allowed: Array
) -> tuple[WhiteningState, Array, Array]:
    """The state with the batch's factors in its mean if they are due, whether they were, and if finite.

    A batch of padding has no factors, so the estimate waits for the next batch.
    """
    count, preconditioner = state.estimates, stacks.preconditioner
    due = allowed & fisher.has_weight & (step >= _due_at(count))
    weight = jnp.maximum(_ESTIMATE_WEIGHT, 1 / (count + 1).astype(preconditioner.dtype))

    def moved(old: tuple[Sides, Array]) -> tuple[Sides, Array]:
        new = stacks.sides(preconditioner.estimated(fisher.thinned(count), step))
        return averaged(old[0], new, jax.tree.leaves(new), weight)

    mean, finite = when(due, moved, (state.fisher, jnp.array(True)))
    return state._replace(fisher=mean, estimates=count + jnp.where(due & finite, 1, 0)), due, finite


def refreshed(
    state: WhiteningState,
    stacks: Stacks,
    fisher: BatchFisher,
    *,
    step: Array,
    damping: Array,
    penalty: ewc.Penalty | None,
    frozen: Array,
    usable: Array,
) -> tuple[WhiteningState, Array]:
    """The state for this step, and whether the step is still `usable`. One that is not changes nothing."""
    state, fresh, finite = _estimated(state, stacks, fisher, step, usable)
    mean, fingerprint, usable = state.fisher, arguments.fingerprint(penalty), usable & finite
    stale = fresh | has_moved(state.damping, damping) | (fingerprint != state.fingerprint) | (step == 0)

    def invert(old: tuple[WhiteningState, Array]) -> tuple[WhiteningState, Array]:
        left_out = _rows_left_out(stacks, frozen)
        if penalty is None:
            inverse, sound = _relative_inverse(stacks, mean, damping, left_out)
            shares = jax.tree.map(jnp.ones_like, state.data_shares)
        else:
            # The damping is relative to the data's Fisher alone, or a stiff penalty would raise it until it
            # drowned the directions that the penalty leaves free.
            own = jax.tree.map(lambda x: _relatively_damped(x, damping), _without(mean, left_out))
            added = stacks.sides(stacks.preconditioner.partial_traces(ewc.curvature(penalty)))
            total = tuple(
                (None, x[1] + y[1]) if x[0] is None else plus_traces(x, y)
                for x, y in zip(own, added, strict=True)
            )
            inverse, sound = _relative_inverse(stacks, total, jnp.zeros_like(damping), left_out)
            shares = _trace_ratios(own, _without(total, left_out))
        new = old[0]._replace(inverse=inverse, damping=damping, fingerprint=fingerprint, data_shares=shares)
        return optax.tree.where(sound, new, old[0]), sound

    no_factors: Any = ()  # they stay outside the branch, which would copy them
    state, sound = when(stale & usable, invert, (state._replace(fisher=no_factors), jnp.array(True)))
    return state._replace(fisher=mean), usable & sound


def _rows_left_out(stacks: Stacks, frozen: Array) -> list[Array]:
    """The rows of A of a frozen weight or bias, on whose move the step of the other must not count.

    A layer that is idle as a whole has none: it keeps its factors for its next use.
    """
    partners = np.arange(len(frozen), dtype=np.int32)
    for block in stacks.preconditioner.blocks:
        partners[list(block.leaves)] = block.leaves[::-1]
    return stacks.by_row(frozen & ~frozen[partners])


def _without(sides: Sides, left_out: list[Array]) -> Sides:
    pairs = zip(sides, left_out, strict=True)
    return tuple((None if a is None else without_rows(a, rows), g) for (a, g), rows in pairs)


@precise
def _relative_inverse(
    stacks: Stacks, sides: Sides, damping: Array, left_out: list[Array]
) -> tuple[Sides, Array]:
    """(X/x̄ + damping·I)⁻¹ for each factor or diagonal X, and whether all are finite."""
    pairs = zip(sides, left_out, strict=True)
    used = [(None if a is None else ~rows, jnp.ones(g.shape[:2], bool)) for (a, g), rows in pairs]
    factors, structure = jax.tree.flatten(sides)
    inverses, finite = relative_inverses(factors, jax.tree.leaves(used), damping, stacks.preconditioner.mesh)
    return jax.tree.unflatten(structure, inverses), finite


def _relatively_damped(factor: Array, damping: Array) -> Array:
    """X + damping·x̄·I."""
    shift = damping * diagonal_of(factor).mean(1, keepdims=True)
    return factor + in_form(jnp.broadcast_to(shift, factor.shape[:2]), factor.ndim)


def _trace_ratios(part: Sides, whole: Sides) -> tuple[Array, ...]:
    """For each group of the layers, tr(A ⊗ G) in `part` over that in `whole`, or 1 if both are zero."""
    traces = ([trace_of(a) * trace_of(g) for a, g in sides if a is not None] for sides in (part, whole))
    return tuple(jnp.where(x < total, x / total, 1) for x, total in zip(*traces, strict=True))
