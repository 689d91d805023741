"""`natural_gradient`, and its direction alone, `scale_by_fisher`.

An update has three parts, each with its own state. `directions` gives (F + damping·I)⁻¹·g in the chosen
structure, `step_size` a rate and a momentum for any direction, and `damping` the next damping, from what the
step did to the objective. `_propose` and `_judge` put them together. They compile apart, so that a user's
`value_fn` can run between them, and a new closure at each call compiles nothing anew.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.branching import when
from natgrad.checks import PyTree, require_choice, require_count
from natgrad.estimation.estimators import with_root
from natgrad.estimation.fisher import STRUCTURES
from natgrad.estimation.plan import MAX_FACTOR_SIZE
from natgrad.model import Data, Objective, as_data, parts_of, rebuilt, shapes_of
from natgrad.operators.space import Leaves, working_dtype
from natgrad.optimizer import arguments, damping, step_size
from natgrad.optimizer.arguments import Hyperparameters
from natgrad.optimizer.damping import DampingState, Departure
from natgrad.optimizer.directions import EXACT_STRUCTURES, Solve, direction_of
from natgrad.optimizer.problem import Inputs, Problem
from natgrad.optimizer.state import Diagnostics
from natgrad.optimizer.step_size import Proposal
from natgrad.sharding import auto_sharded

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


def natural_gradient(
    model: Objective,
    batch: Data,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    structure: str = "kfac",
    damping: optax.ScalarOrSchedule | None = None,
    rate: optax.ScalarOrSchedule | None = None,
    momentum: optax.ScalarOrSchedule | None = None,
    max_kl: optax.ScalarOrSchedule | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    max_factor_size: int | None = None,
    like: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient: δ = −rate·(F + damping·I)⁻¹·g + momentum·(the previous δ).

    Call `tx.update(grads, state, params, batch=batch)`. With `penalty=`, an `EWC` whose gradient is not in
    `grads`, the update adds that gradient to g and the penalty's curvature to F. With `value_fn=`, the
    function of the parameters whose gradient is `grads`, each step is judged by that and not by `model.loss`.
    A leaf whose gradient is zero throughout is frozen: it stays, and the others step as if it were constant.

    Args:
        model: The model whose loss the gradients are of. They may be summed or clipped, or hold other terms.
        batch: An example batch. Only its shapes are read.
        learning_rate: Multiplies the step that is applied, not the one remembered. Decay it to zero.
        structure: "kfac", "ekfac" or "diagonal"; "dense" and "implicit" both give the exact direction.
        damping: Fixes the damping. By default it follows the Levenberg–Marquardt rule.
        rate: Fixes the rate, and turns the safeguards off. By default it minimises a quadratic model.
        momentum: Fixes the momentum. By default it minimises the same model.
        max_kl: Shortens any step whose ½·δᵀFδ on the batch exceeds this.
        weight_decay: Adds weight_decay/2·|θ|² to the objective, with its curvature.
        max_factor_size: As in `natgrad.fisher`, whose default None stands for.
        like: The whole tree under `optax.masked` or `optax.partition`, where `update` takes `all_params=`.
    """
    decay = None if isinstance(weight_decay, int | float) and weight_decay == 0 else weight_decay
    given = Hyperparameters(learning_rate, damping, rate, momentum, max_kl, decay)
    limit = MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size
    return _transformation(model, batch, like, _Options(structure, limit, takes_steps=True), given)


def scale_by_fisher(
    model: Objective,
    batch: Data,
    *,
    structure: str = "kfac",
    damping: optax.ScalarOrSchedule = 1e-2,
    max_factor_size: int | None = None,
    like: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """The preconditioner alone: g becomes (F + damping·I)⁻¹·g, to be chained with a momentum and a rate.

    The arguments, `update` and frozen leaves are as in `natural_gradient`. The batches need no targets.
    """
    if damping is None:
        raise ValueError(
            "scale_by_fisher takes no step, so it cannot adapt the damping. Pass a number or a schedule."
        )
    limit = MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size
    options = _Options(structure, limit, takes_steps=False)
    return _transformation(model, batch, like, options, Hyperparameters(damping=damping))


class _Options(NamedTuple):
    """What is fixed at compile time."""

    structure: str
    max_factor_size: int
    takes_steps: bool

    @property
    def exact(self) -> bool:
        return self.structure in EXACT_STRUCTURES

    @property
    def rule(self) -> damping.DampingRule:
        return damping.EXACT if self.exact else damping.APPROXIMATE


class _Trial(NamedTuple):
    """The numbers by which a proposed step is judged."""

    proposal: Proposal
    usable: Array
    has_fisher: Array
    fingerprint: Array
    floor: Array  # of the automatic damping
    measured: Array  # whether `departure` was
    departure: Departure


def _propose(
    options: _Options, measure: bool, inputs: Inputs, state: NaturalGradientState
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


def _judge(
    options: _Options, inputs: Inputs, state: NaturalGradientState, step: Leaves, trial: _Trial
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


def _precondition(
    options: _Options, inputs: Inputs, state: NaturalGradientState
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
    options: _Options, problem: Problem, state: NaturalGradientState, step_damping: Array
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(
    function: Callable[..., Any], static: tuple, inputs: Inputs, state: NaturalGradientState, *args: Any
) -> Any:
    """Each phase returns a vector and then the state, which keep the sharding of those that it was given."""
    inputs = inputs._replace(
        given=jax.tree.map(lambda x: jnp.asarray(x, state.damping.value.dtype), inputs.given)
    )
    return auto_sharded(
        functools.partial(function, *static), inputs, state, *args, like=(inputs.grads, state)
    )


def _transformation(
    model: Objective, example: Data, like: PyTree, options: _Options, given: Hyperparameters
) -> optax.GradientTransformationExtraArgs:
    require_choice("structure", options.structure, STRUCTURES)
    require_count("max_factor_size", options.max_factor_size)
    given.require_valid()
    example = shapes_of(as_data(model, example))

    def init(params: PyTree) -> NaturalGradientState:
        if not jax.tree.leaves(params):
            # An empty group of a partition, or optax.tree_map_params, where a leaf stands for any subtree.
            return _initial_state(options, given, params, jnp.zeros(()), jnp.zeros(()))
        part, data = arguments.for_init(model, params, like, example)

        def direction(params: PyTree, data: Any) -> Any:
            problem = Problem(Inputs(part, params, params, data), options.max_factor_size)
            return direction_of(options.structure, problem, jnp.zeros(())).init()

        shapes = jax.eval_shape(functools.partial(auto_sharded, direction), params, data)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return _initial_state(
            options, given, params, zeros, step_size.init(params) if options.takes_steps else ()
        )

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Data | None = None,
        penalty: Any = None,
        all_params: PyTree = None,
        value_fn: Callable[..., Array] | None = None,
        **others: Any,  # for `value_fn`, and the other members of a chain
    ) -> tuple[PyTree, NaturalGradientState]:
        arguments.require_version(state, VERSION)
        if (checked := arguments.for_update(model, params, all_params, batch, penalty)) is None:
            return updates, state
        part, data = checked
        if options.exact:
            part, data = rebuilt(part, data, lambda own, rows: (with_root(own), rows))
        inputs = Inputs(part, updates, params, data, penalty, given.at(state.step))
        if not options.takes_steps:
            return _compiled(_precondition, (options,), inputs, state)

        if any(own.batch.targets is None for own in parts_of(part, data)):
            raise ValueError(
                "natural_gradient measures the loss, so it needs targets: batch=Batch(inputs, targets)."
            )
        step, state, trial = _compiled(_propose, (options, value_fn is None), inputs, state)
        if value_fn is not None:
            value_fn = arguments.own_function(value_fn, all_params, {"batch": batch, **others})
            trial = trial._replace(departure=damping.departure_of(value_fn, params, updates, step))
        return _compiled(_judge, (options,), inputs._replace(data=None, penalty=None), state, step, trial)

    return optax.GradientTransformationExtraArgs(init, update)


def _initial_state(
    options: _Options, given: Hyperparameters, params: PyTree, direction: Any, sizes: Any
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
