"""`kfac`'s use of the preconditioner: when it estimates the factors, and when it inverts them.

Only the shapes of the factors matter, so the direction has no meaningful length. `sizing` gives it one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad import ewc
from natgrad.branching import when
from natgrad.estimation.in_step import BatchFisher
from natgrad.operators.blocks import trace_of
from natgrad.optimizer import arguments
from natgrad.optimizer.damping import has_moved
from natgrad.optimizer.preconditioner import Blocks, Preconditioner, relatively_damped

# The factors change fast at first and slowly later, so the gaps between estimates grow, up to the period.
_EARLY_ESTIMATES = (0, 1, 2, 4, 8, 16, 32, 48, 72, 96, 128, 160, 200, 240, 288, 336, 392, 448)
PERIOD = 64
_ESTIMATE_WEIGHT = 0.5  # of a new estimate in the running mean


class WhiteningState(NamedTuple):
    fisher: Blocks  # the running mean of the estimates
    inverse: Blocks
    estimates: Array  # how many the mean has taken in
    damping: Array  # that the inverse holds
    fingerprint: Array  # of the penalty that the inverse holds
    data_shares: tuple[Array, ...]  # tr F / tr(F + the penalty's Hessian), for each group of each layer


def initial_whitening(preconditioner: Preconditioner) -> WhiteningState:
    dtype = preconditioner.dtype
    shares = tuple(jnp.zeros(block.sizes[0], dtype) for block in preconditioner.blocks)
    return WhiteningState(*preconditioner.init(), jnp.int32(0), jnp.zeros((), dtype), jnp.uint32(0), shares)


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
    state: WhiteningState, preconditioner: Preconditioner, fisher: BatchFisher, step: Array, allowed: Array
) -> tuple[WhiteningState, Array, Array]:
    """The state with the batch's factors in its mean if they are due, whether they were, and if finite.

    A batch of padding has no factors, so the estimate waits for the next batch.
    """
    count = state.estimates
    due = allowed & fisher.has_weight & (step >= _due_at(count))
    weight = jnp.maximum(_ESTIMATE_WEIGHT, 1 / (count + 1).astype(preconditioner.dtype))
    mean, finite = when(
        due,
        lambda old: preconditioner.averaged(old[0], fisher.thinned(count), step, weight),
        (state.fisher, jnp.array(True)),
    )
    return state._replace(fisher=mean, estimates=count + jnp.where(due & finite, 1, 0)), due, finite


def refreshed(
    state: WhiteningState,
    preconditioner: Preconditioner,
    fisher: BatchFisher,
    *,
    step: Array,
    damping: Array,
    penalty: ewc.Penalty | None,
    frozen: list[Array],
    usable: Array,
) -> tuple[WhiteningState, Array]:
    """The state for this step, and whether the step is still `usable`. One that is not changes nothing."""
    state, fresh, finite = _estimated(state, preconditioner, fisher, step, usable)
    mean, fingerprint, usable = state.fisher, arguments.fingerprint(penalty), usable & finite
    stale = fresh | has_moved(state.damping, damping) | (fingerprint != state.fingerprint) | (step == 0)

    def invert(old: tuple[WhiteningState, Array]) -> tuple[WhiteningState, Array]:
        if penalty is None:
            inverse, sound = preconditioner.relative_inverse(mean, damping, frozen)
            shares = jax.tree.map(jnp.ones_like, state.data_shares)
        else:
            # The damping is relative to the data's Fisher alone, or a stiff penalty would raise it until it
            # drowned the directions that the penalty leaves free.
            own = relatively_damped(preconditioner.without_frozen(mean, frozen), damping)
            total = preconditioner.with_penalty(own, ewc.curvature(penalty))
            inverse, sound = preconditioner.relative_inverse(total, jnp.zeros_like(damping), frozen)
            shares = _trace_ratios(own, preconditioner.without_frozen(total, frozen))
        new = old[0]._replace(inverse=inverse, damping=damping, fingerprint=fingerprint, data_shares=shares)
        return optax.tree.where(sound, new, old[0]), sound

    no_factors: Any = ()  # they stay outside the branch, which would copy them
    state, sound = when(stale & usable, invert, (state._replace(fisher=no_factors), jnp.array(True)))
    return state._replace(fisher=mean), usable & sound


def _trace_ratios(part: Blocks, whole: Blocks) -> tuple[Array, ...]:
    """For each group of each layer, tr(A ⊗ G) in `part` over that in `whole`, or 1 if both are zero."""
    traces = ([trace_of(a) * trace_of(g) for a, g in blocks.factors] for blocks in (part, whole))
    return tuple(jnp.where(x < total, x / total, 1) for x, total in zip(*traces, strict=True))
