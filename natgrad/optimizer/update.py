"""One update, compiled: direction, then step, then damping."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.branching import when
from natgrad.checks import PyTree, all_finite, is_float
from natgrad.model import Objective, rebuilt
from natgrad.operators.space import Leaves, inner
from natgrad.optimizer import damping as rules
from natgrad.optimizer.curvature import Preconditioner
from natgrad.optimizer.exact import exact_inverse
from natgrad.optimizer.problem import Problem
from natgrad.optimizer.sampled_root import with_root
from natgrad.optimizer.state import State, initial_state
from natgrad.optimizer.step import QuadraticModel
from natgrad.sharding import automatically, placed_like


class Method(NamedTuple):
    """What is fixed at compile time."""

    structure: str
    max_factor_size: int
    direction_only: bool

    @property
    def exact(self) -> bool:
        return self.structure in ("dense", "implicit")

    @property
    def rule(self) -> rules.Rule:
        return rules.EXACT if self.exact else rules.APPROXIMATE


class Settings(NamedTuple):
    """Numbers or schedules. None is automatic, or off."""

    learning_rate: Any = 1.0
    damping: Any = None
    rate: Any = None
    momentum: Any = None
    max_kl: Any = None
    weight_decay: Any = 0.0

    def at(self, step: Array | int) -> "Settings":
        return Settings(*(value(step) if callable(value) else value for value in self))


def init(method: Method, model: Objective, params: PyTree, batch: Any, damping: Any) -> State:
    def build(params: PyTree, batch: Any) -> tuple[Any, Leaves]:
        problem = Problem(model, params, batch, method.max_factor_size)
        curvature = () if method.exact else Preconditioner(problem, method.structure).init()
        return curvature, [jnp.zeros(shape, problem.dtype) for shape in problem.space.shapes]

    shapes = jax.eval_shape(functools.partial(automatically, build), params, batch)
    curvature, previous = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    damping = method.rule.initial if damping is None else damping
    return initial_state(
        curvature, () if method.direction_only else placed_like(previous, params), damping, previous[0].dtype
    )


@functools.partial(jax.jit, static_argnums=0)
def update(method: Method, model: Objective, grads: PyTree, state: State, *args: Any) -> tuple[PyTree, State]:
    return automatically(functools.partial(_update, method, model), grads, state, *args, like=(grads, state))


def _update(
    method: Method,
    model: Objective,
    grads: PyTree,
    state: State,
    params: PyTree,
    batch: Any,
    penalty: Any,
    settings: Settings,
) -> tuple[PyTree, State]:
    if method.exact:
        model, batch = rebuilt(model, batch, lambda own, rows: (with_root(own), rows))
    problem = Problem(model, params, batch, method.max_factor_size, penalty, settings.weight_decay)
    settings = jax.tree.map(lambda x: jnp.asarray(x, problem.dtype), settings)
    report = state.diagnostics
    damping = settings.damping
    if damping is None:
        damping = method.rule.floored(report.damping, problem.cautious)
    gradient = problem.gradient(grads)
    healthy = problem.valid & all_finite(problem.packed(gradient))
    changed = problem.fingerprint != state.fingerprint

    total = damping + problem.weight_decay
    if method.exact:
        inverse = exact_inverse(problem, total)
    else:
        tilt = jnp.where(problem.bold & (settings.damping is None), rules.AUTOMATIC_TILT, 1.0)
        preconditioner = Preconditioner(problem, method.structure, tilt)
        curvature = preconditioner.refresh(
            state.curvature, state.step - report.skipped, total, healthy, changed
        )
        state = state._replace(curvature=curvature)
        inverse = functools.partial(preconditioner.apply, curvature, damping=total)

    new = state._replace(fingerprint=problem.fingerprint)
    if method.direction_only:
        delta = inverse(gradient)
        norm = jnp.sqrt(inner(problem.packed(delta), problem.packed(delta)))
        new = new._replace(diagnostics=report._replace(damping=damping, step_norm=norm))
    else:
        delta, new = _stepped(method, problem, new, gradient, inverse, damping, settings, changed)
    healthy &= jnp.isfinite(new.diagnostics.step_norm + new.diagnostics.kl)
    new, zero = new._replace(curvature=()), jnp.zeros_like(damping)
    old = state._replace(
        curvature=(), diagnostics=report._replace(step_norm=zero, kl=zero, skipped=report.skipped + 1)
    )
    new = jax.tree.map(functools.partial(jnp.where, healthy), new, old)
    updates = [
        jnp.where(healthy, x, 0).astype(leaf.dtype) if is_float(leaf) else jnp.zeros_like(leaf)
        for x, leaf in zip(delta, problem.examples.leaves, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(grads), updates), new._replace(
        step=state.step + 1, curvature=state.curvature
    )


def _stepped(
    method: Method,
    problem: Problem,
    state: State,
    gradient: Leaves,
    inverse: Callable[[Leaves], Leaves],
    damping: Array,
    settings: Settings,
    changed: Array,
) -> tuple[Leaves, State]:
    report, previous = state.diagnostics, list(state.previous)
    model = QuadraticModel(problem, state.step, method.exact)
    stiffness = jnp.zeros_like(state.stiffness)
    if problem.hessian is not None:
        stiffness = when(
            changed, lambda _: inner(previous, problem.penalty_product(previous)), state.stiffness
        )
    options = {"rate": settings.rate, "momentum": settings.momentum, "max_kl": settings.max_kl}
    direction = [-x for x in inverse(gradient)]
    step = model.step(gradient, direction, previous, stiffness, damping, reach=state.reach, **options)
    if method.exact and all(value is None for value in (settings.damping, *options.values())):
        step = model.straightened(step, gradient, inverse)

    due = state.step % method.rule.period == 0
    # The ratio costs a forward pass. Take it when it is due, and whenever nothing else guards the step.
    wary = (report.reduction_ratio < 0) | (not problem.capped)
    ratio, measured = when(
        due | wary, lambda _: model.reduction_ratio(step), (report.reduction_ratio, jnp.array(False))
    )
    rejected = measured & (ratio < 0) & (settings.rate is None)
    reach = state.reach
    if settings.damping is None:
        # The floor of one short batch, at the end of an epoch, must not outlast it.
        share = jnp.where(problem.penalised, 1, report.damping / damping)
        damping = method.rule.adjusted(damping, ratio, measured & due, rejected)
        damping = share * method.rule.floored(damping, problem.cautious)
    else:  # or the same step would be rejected for ever
        reach = jnp.where(rejected, reach / 4, jnp.minimum(2 * reach, 1))

    taken = jnp.where(rejected, 0, 1).astype(problem.dtype)
    scale = taken * settings.learning_rate
    report = report._replace(
        damping=damping,
        rate=taken * step.rate,
        momentum=taken * step.momentum,
        step_norm=scale * step.norm,
        kl=scale**2 * step.kl,
        reduction_ratio=jnp.where(measured, ratio, report.reduction_ratio),
        rejected=report.rejected + rejected,
    )
    state = state._replace(
        previous=tuple(taken * x for x in step.delta),
        reach=reach,
        stiffness=taken * step.stiffness,
        diagnostics=report,
    )
    return [scale * x for x in step.delta], state
