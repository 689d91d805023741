"""The update of `natural_gradient`: propose a step, measure what it does, and judge it.

Proposing and judging compile apart, so that a user's `value_fn` can run between them. A new closure at each
call then compiles nothing anew.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.branching import when
from natgrad.checks import PyTree, is_float
from natgrad.model import parts_of
from natgrad.operators.space import Leaves, Space, inner
from natgrad.optimizer import length
from natgrad.optimizer.damping import (
    Automatic,
    DampingState,
    Departure,
    adjusted,
    reduction_ratio,
    rounding_of,
    unit_of,
)
from natgrad.optimizer.length import Alignment, LengthState
from natgrad.optimizer.policy import POLICY
from natgrad.optimizer.problem import Problem
from natgrad.optimizer.quadratic import Plane, QuadraticModel, form
from natgrad.optimizer.state import Parts, Report
from natgrad.optimizer.update import Hyperparameters, Inputs, Layout, finished, refreshed
from natgrad.sharding import automatically


class _Choice(NamedTuple):
    """A point of the plane."""

    c: Array
    predicted: Array  # m there
    allowed: Array  # the share of m's minimiser that `length` allowed
    share: Array  # the share that the limits left


class _Trial(NamedTuple):
    """The numbers that judging a proposed step takes."""

    healthy: Array
    fingerprint: Array
    damping: Automatic
    alignment: Alignment
    choice: _Choice
    report: Report  # before `learning_rate`
    penalty_curvature: Array
    known: Array  # the objective's change, but for the departure
    measured: Array
    departure: Departure


def natural_step(
    layout: Layout, inputs: Inputs, parts: Parts, value_fn: Callable[[PyTree], Array] | None
) -> tuple[PyTree, Parts, Report]:
    if any(part.batch.targets is None for part in parts_of(inputs.model, inputs.data)):
        raise ValueError(
            "natural_gradient measures the loss, so it needs targets: batch=Batch(inputs, targets)."
        )
    step, parts, trial = _proposal(layout, value_fn is None, inputs, parts)
    if value_fn is not None:
        trial = trial._replace(measured=jnp.array(True), departure=_departure(value_fn, inputs, step))
    return _verdict(layout, inputs._replace(data=None, penalty=None), step, parts, trial)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _proposal(layout: Layout, measure: bool, inputs: Inputs, parts: Parts) -> tuple[Leaves, Parts, _Trial]:
    return automatically(
        functools.partial(_propose, layout, measure), inputs, parts, like=(inputs.grads, parts)
    )


@functools.partial(jax.jit, static_argnums=0)
def _verdict(
    layout: Layout, inputs: Inputs, step: Leaves, parts: Parts, trial: _Trial
) -> tuple[PyTree, Parts, Report]:
    return automatically(
        functools.partial(_judge, layout), inputs, step, parts, trial, like=(inputs.grads, parts)
    )


def _propose(layout: Layout, measure: bool, inputs: Inputs, parts: Parts) -> tuple[Leaves, Parts, _Trial]:
    problem = inputs.problem(layout)
    given, steps, dtype = inputs.given.cast(problem.dtype), parts.counts.steps, problem.dtype
    # Compiled together with the user's gradient of the same loss, this one costs nothing.
    own = problem.flatten(jax.grad(inputs.model.loss, allow_int=True)(inputs.params, inputs.data))
    users = problem.flatten(inputs.grads)
    overlap = problem.products([users, own], [users, own])
    alignment = Alignment.of(overlap[0, 0], overlap[0, 1], overlap[1, 1])
    healthy = problem.fisher.valid & jnp.isfinite(overlap[0, 0] + problem.fingerprint)

    gradient = problem.gradient(users)
    model = QuadraticModel(problem, gradient)
    # A raised momentum and a tilted damping amplify a small batch's noise, and forget more under a penalty.
    large_batch = problem.has_large_batch() & ~problem.penalised & (not layout.exact)
    automatic = _automatic_damping(layout, model, parts.damping.value, large_batch)
    damping, options = given.damping, {}
    if damping is None:
        damping = automatic.value * automatic.unit
        options = {
            "tilt": jnp.where(large_batch, POLICY.tilt, 1.0),
            "follows_inputs": problem.large_classifier,
        }
    direction = layout.direction(problem, damping + problem.weight_decay, **options)
    parts = refreshed(direction, problem, parts, given.damping, healthy)
    inverse = functools.partial(direction.apply, parts.direction)

    plane = model.plane(
        [-x for x in inverse(gradient)], parts.length.previous, _penalty_curvature(problem, parts)
    )
    sacrifice = jnp.where(large_batch, length.sacrifice_at(steps), 0).astype(dtype)
    choice = _choose(model, plane, damping, given, alignment, parts.length.step_scale, sacrifice)
    c = choice.c
    if layout.exact and all(x is None for x in (given.damping, given.rate, given.momentum, given.max_kl)):
        plane = model.plane(model.straightened(plane.step(c), plane.output_changes(c), inverse))
        c = jnp.ones(1, dtype)
    step = plane.step(c)

    def departure(_: Departure) -> Departure:
        return Departure(*(alignment.multiple * x for x in model.departure(step, plane.output_changes(c))))

    # Measuring costs a forward pass. Do it when the damping is due, or if nothing else guards the step.
    measured = (steps % layout.rule.period == 0) | (parts.damping.ratio < 0)
    found = Departure(jnp.zeros((), dtype), jnp.zeros((), dtype))
    if measure and (layout.rule.period == 1 or not problem.capped):
        measured, found = jnp.array(True), departure(found)
    elif measure:
        found = when(measured, departure, found)
    squared, curvature = jnp.maximum(form(plane.lengths, c), 0), form(plane.penalty, c)
    known = (c * plane.slope).sum() + (curvature + problem.weight_decay * squared) / 2
    report = Report(choice.c[0], choice.c[1], jnp.sqrt(squared), form(plane.fisher, c) / 2)
    return (
        step,
        parts,
        _Trial(
            healthy,
            problem.fingerprint,
            automatic,
            alignment,
            choice,
            report,
            curvature,
            known,
            measured,
            found,
        ),
    )


def _automatic_damping(layout: Layout, model: QuadraticModel, stored: Array, large_batch: Array) -> Automatic:
    floor, unit = jnp.zeros_like(stored), jnp.ones_like(stored)
    if model.problem.large_classifier and not layout.exact:
        floor = jnp.where(large_batch, floor, POLICY.classifier_floor)
    if model.problem.capped and not layout.exact:
        unit = unit_of(jnp.stack([tangent.spread for tangent in model.tangents]).max())
    return Automatic(jnp.maximum(stored, floor), floor, unit)


def _penalty_curvature(problem: Problem, parts: Parts) -> Array | None:
    """previousᵀ·P·previous, which the last step left unless the penalty has changed since."""
    if problem.hessian is None:
        return None
    previous, changed = parts.length.previous, problem.fingerprint != parts.fingerprint

    def anew(_: Array) -> Array:
        return problem.products([previous], [problem.penalty_product(previous)])[0, 0]

    return when(changed, anew, parts.length.penalty_curvature)


def _choose(
    model: QuadraticModel,
    plane: Plane,
    damping: Array,
    given: Hyperparameters,
    alignment: Alignment,
    step_scale: Array,
    sacrifice: Array,
) -> _Choice:
    """Minimise m over whichever of rate and momentum is not given, then shorten the step to its limits."""
    hessian = alignment.multiple * (plane.fisher + damping * plane.lengths)
    hessian += plane.penalty + model.problem.weight_decay * plane.lengths
    c = length.minimiser(hessian, plane.slope, given.rate, given.momentum, sacrifice)
    allowed = limit = jnp.ones((), c.dtype)
    if given.max_kl is not None:
        limit = jnp.sqrt(2 * given.max_kl / jnp.maximum(form(plane.fisher, c), jnp.finfo(c.dtype).tiny))
    if given.rate is None:
        limit = jnp.minimum(limit, model.output_limit(plane, c))
        overshoot = jnp.where(hessian[1, 1] > 0, plane.slope[1] / hessian[1, 1], 0)
        overshoot *= jnp.minimum(step_scale, limit)
        allowed = length.allowed_share(step_scale, alignment, overshoot, given.learning_rate)
    share = jnp.minimum(allowed, limit)
    c *= share
    return _Choice(c, (c * plane.slope).sum() + form(hessian, c) / 2, allowed, share)


def _departure(value_fn: Callable[[PyTree], Array], inputs: Inputs, step: Leaves) -> Departure:
    leaves, treedef = jax.tree.flatten(inputs.params)
    moved = [
        (jnp.asarray(x, dx.dtype) + dx).astype(jnp.result_type(x)) if is_float(x) else x
        for x, dx in zip(leaves, step, strict=True)
    ]
    before, after = (jnp.asarray(value_fn(x)) for x in (inputs.params, jax.tree.unflatten(treedef, moved)))
    dtype, eps = step[0].dtype, max(float(jnp.finfo(jnp.result_type(x)).eps) for x in leaves if is_float(x))
    tangent = inner([g.astype(dtype) for g in Space.of(inputs.params).flatten(inputs.grads)], step)
    return Departure((after - before).astype(dtype) - tangent, rounding_of(before, eps).astype(dtype))


def _judge(
    layout: Layout, inputs: Inputs, step: Leaves, parts: Parts, trial: _Trial
) -> tuple[PyTree, Parts, Report]:
    """Reject a step that raised the objective, and adjust the damping and the next step's length."""
    given, choice = inputs.given.cast(parts.damping.value.dtype), trial.choice
    measured = trial.measured & (choice.predicted < 0)
    ratio = reduction_ratio(trial.known + trial.departure.value, choice.predicted, trial.departure.rounding)
    rejected = measured & (ratio < 0) & (given.rate is None)

    damping = given.damping
    if damping is None:
        used, due = trial.damping.value, measured & (parts.counts.steps % layout.rule.period == 0)
        damping = jnp.maximum(adjusted(layout.rule, used, ratio, due, rejected), trial.damping.floor)
        # The floor of one short batch, at the end of an epoch, must not outlast it.
        damping *= jnp.where(trial.fingerprint != 0, 1, parts.damping.value / used)
    # More damping mends a rejection only if it is automatic, and the fault lies with the loss.
    shorten = rejected & (~trial.alignment.holds | (given.damping is not None))
    scale = jnp.where(shorten, choice.share / POLICY.shortening, choice.allowed) / trial.alignment.multiple

    taken = jnp.where(rejected, 0, 1).astype(damping.dtype)
    new = parts._replace(
        counts=parts.counts._replace(rejected=parts.counts.rejected + rejected.astype(jnp.int32)),
        fingerprint=trial.fingerprint,
        damping=DampingState(damping, jnp.where(measured, ratio, parts.damping.ratio)),
        length=LengthState([taken * x for x in step], scale, taken * trial.penalty_curvature),
    )
    (rate, momentum, norm, kl), applied = trial.report, taken * given.learning_rate
    report = Report(taken * rate, taken * momentum, applied * norm, applied**2 * kl)
    return finished(inputs, [applied * x for x in step], parts, new, report, trial.healthy)
