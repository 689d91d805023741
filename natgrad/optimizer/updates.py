"""The state of `natural_gradient`, and the compiled updates that move it on.

An update has three parts, each with its own state. `directions` gives (F + damping·I)⁻¹·g in the chosen
structure, `step_size` a rate and a momentum for any direction, and `damping` the next damping, from what the
step did to the objective. `propose` and `judge` put them together. They compile apart, so that a user's
`value_fn` can run between them, and a new closure at each call compiles nothing anew.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from natgrad.branching import when
from natgrad.checks import PyTree
from natgrad.operators.space import Leaves, working_dtype
from natgrad.optimizer import arguments, damping, least_squares, step_size
from natgrad.optimizer.arguments import Hyperparameters
from natgrad.optimizer.damping import DampingState, Departure
from natgrad.optimizer.directions import EXACT_STRUCTURES, direction_of
from natgrad.optimizer.problem import Inputs, Problem, Solve
from natgrad.optimizer.state import Diagnostics
from natgrad.optimizer.step_size import Proposal

VERSION = 2


class NaturalGradientState(NamedTuple):
    """Users store this in checkpoints. A change of its layout takes a new `version` and a migration."""

    version: Array
    step: Array  # what schedules read: skipped steps count
    batches: Array  # the steps that were not skipped and whose batch was not padding
    fingerprint: Array  # of the penalty that the last step saw
    direction: Any
    step_size: Any  # a StepSizeState; () under `scale_by_fisher`
    damping: DampingState
    diagnostics: Diagnostics


class StaticOptions(NamedTuple):
    """What is fixed at compile time."""

    structure: str
    max_factor_size: int
    takes_steps: bool
    balance: bool = False

    @property
    def exact(self) -> bool:
        return self.structure in EXACT_STRUCTURES

    @property
    def rule(self) -> damping.DampingRule:
        return damping.EXACT if self.exact else damping.APPROXIMATE


def initial_state(
    options: StaticOptions, given: Hyperparameters, params: PyTree, direction: Any, sizes: Any
) -> NaturalGradientState:
    dtype, first = working_dtype(params), given.at(0).damping
    first = options.rule.initial if first is None else first

    def scalars(dtype: Any, *values: Any) -> list[Array]:
        return [jnp.array(value, dtype) for value in values]  # separate buffers, so that they can be donated

    version, step, batches = scalars(jnp.int32, VERSION, 0, 0)
    report = Diagnostics(*scalars(dtype, first, 0, 0, 0, 0, 0), *scalars(jnp.int32, 0, 0))
    return NaturalGradientState(
        version,
        step,
        batches,
        jnp.uint32(0),
        direction,
        sizes,
        DampingState(*scalars(dtype, first, 0)),
        report,
    )


class _Trial(NamedTuple):
    """The numbers by which a proposed step is judged."""

    proposal: Proposal
    usable: Array
    has_fisher: Array
    fingerprint: Array
    floor: Array  # of the automatic damping
    measured: Array  # whether `departure` was
    departure: Departure


def propose(
    options: StaticOptions, measure: bool, inputs: Inputs, state: NaturalGradientState
) -> tuple[Leaves, NaturalGradientState, _Trial]:
    """δ = −rate·(F + damping·I)⁻¹·g + momentum·previous, and the state with its direction up to date."""
    problem, given, rule = Problem(inputs, options.max_factor_size), inputs.given, options.rule
    step_damping = given.damping
    if step_damping is None:
        step_damping = state.damping.value * (1 if options.exact else damping.unit_of(problem))
    inverse, state = _direction(options, problem, state, step_damping)
    step, changes, proposal = step_size.propose(
        problem,
        inverse,
        state.step_size,
        step_damping,
        step=state.step,
        new_penalty=problem.fingerprint != state.fingerprint,
        exact=options.exact,
    )

    # Measuring costs a forward pass. Do it when the damping is due, or if nothing else guards the step.
    measured, departure = jnp.array(True), Departure(*jnp.zeros(2, problem.dtype))
    loss_departure = functools.partial(damping.loss_departure, problem, step, changes, proposal.multiple)
    if measure and problem.unitless and rule.period > 1:
        measured = (state.batches % rule.period == 0) | (state.damping.ratio < 0)
        departure = when(measured, lambda _: loss_departure(), departure)
    elif measure:
        departure = loss_departure()
    floor = jnp.asarray(damping.floor_of(rule, problem), problem.dtype)
    has_fisher = problem.fisher.has_weight
    return (
        step,
        state,
        _Trial(proposal, problem.usable, has_fisher, problem.fingerprint, floor, measured, departure),
    )


def judge(
    options: StaticOptions, inputs: Inputs, state: NaturalGradientState, step: Leaves, trial: _Trial
) -> tuple[PyTree, NaturalGradientState]:
    """Reject a step that raised the objective, adjust the damping, and give the update learning_rate·δ."""
    given, proposal = inputs.given, trial.proposal
    measured = trial.measured & trial.has_fisher & (proposal.predicted < 0)
    ratio = damping.reduction_ratio(proposal.known, trial.departure, proposal.predicted)
    rejected = measured & (ratio < 0) & (given.rate is None)
    value = given.damping
    if value is None:
        due = measured & (state.batches % options.rule.period == 0)
        value = damping.adjusted(state.damping.value, ratio, due, rejected, trial.floor)
    ratio = jnp.where(measured, ratio, state.damping.ratio)

    (rate, momentum), applied = (
        jnp.where(rejected, 0, proposal.c),
        jnp.where(rejected, 0, given.learning_rate),
    )
    new = state._replace(
        batches=state.batches + trial.has_fisher.astype(jnp.int32),
        fingerprint=trial.fingerprint,
        step_size=step_size.state_after(step, proposal, rejected, given.damping is not None),
        damping=DampingState(value, ratio),
        diagnostics=state.diagnostics._replace(
            damping=value,
            rate=rate,
            momentum=momentum,
            step_norm=applied * proposal.norm,
            kl=applied**2 * proposal.kl,
            reduction_ratio=ratio,
            rejected=state.diagnostics.rejected + rejected.astype(jnp.int32),
        ),
    )
    return _unless_skipped(trial.usable, inputs, [applied * x for x in step], state, new)


def fit_residuals(
    options: StaticOptions, inputs: Inputs, state: NaturalGradientState
) -> tuple[PyTree, NaturalGradientState]:
    """The update on a least-squares loss, which chooses its own damping and needs no separate judge."""
    problem = Problem(inputs, options.max_factor_size)
    outcome = least_squares.step(
        problem, state.direction, state.damping.value, state.batches, balance=options.balance
    )
    step, rejected = outcome.state.previous, outcome.ratio <= 0
    usable = outcome.finite & problem.has_gradient
    state = state._replace(direction=optax.tree.where(usable, outcome.state, state.direction))
    new = state._replace(
        batches=state.batches + problem.fisher.has_weight.astype(jnp.int32),
        fingerprint=problem.fingerprint,
        damping=DampingState(outcome.damping, outcome.ratio),
        diagnostics=state.diagnostics._replace(
            damping=outcome.damping,
            rate=(~rejected).astype(problem.dtype),
            momentum=jnp.zeros((), problem.dtype),
            step_norm=jnp.sqrt(jnp.dot(step, step, precision="highest")),
            kl=outcome.kl,
            reduction_ratio=outcome.ratio,
            rejected=state.diagnostics.rejected + rejected.astype(jnp.int32),
        ),
    )
    return _unless_skipped(usable, inputs, problem.space.unravel(step), state, new)


def precondition(
    options: StaticOptions, inputs: Inputs, state: NaturalGradientState
) -> tuple[PyTree, NaturalGradientState]:
    """The update of `scale_by_fisher`."""
    problem, value = Problem(inputs, options.max_factor_size), inputs.given.damping
    inverse, state = _direction(options, problem, state, value)
    result = inverse(problem.gradient)
    new = state._replace(
        batches=state.batches + problem.fisher.has_weight.astype(jnp.int32),
        fingerprint=problem.fingerprint,
        damping=state.damping._replace(value=value),
        diagnostics=state.diagnostics._replace(damping=value, step_norm=problem.norm(result)),
    )
    return _unless_skipped(problem.usable, inputs, result, state, new)


def _direction(
    options: StaticOptions, problem: Problem, state: NaturalGradientState, step_damping: Array
) -> tuple[Solve, NaturalGradientState]:
    """A new penalty counts at once, and so does a change of the user's damping."""
    stale = problem.fingerprint != state.fingerprint
    if problem.given.damping is not None:
        stale |= damping.has_moved(state.damping.value, step_damping)
    direction = direction_of(options.structure, problem, step_damping + problem.weight_decay)
    inverse, new = direction.update(state.direction, state.batches, stale)
    return inverse, state._replace(direction=new)


def _unless_skipped(
    usable: Array, inputs: Inputs, step: Leaves, old: NaturalGradientState, new: NaturalGradientState
) -> tuple[PyTree, NaturalGradientState]:
    """The update `step` and the state `new`, or else zeros, and `old` with a count of the skip."""
    usable &= jnp.isfinite(new.diagnostics.step_norm + new.diagnostics.kl)
    zero = jnp.zeros_like(old.diagnostics.rate)
    report = old.diagnostics._replace(
        rate=zero, momentum=zero, step_norm=zero, kl=zero, skipped=old.diagnostics.skipped + 1
    )
    # The direction has looked after its own state, which is too large to copy.
    state = optax.tree.where(
        usable, new._replace(direction=()), old._replace(direction=(), diagnostics=report)
    )
    readable = old.version == VERSION
    updates = arguments.as_updates(step, inputs.grads, inputs.params, usable=usable, readable=readable)
    return updates, state._replace(step=old.step + 1, direction=old.direction)
