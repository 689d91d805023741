"""What every update does: refresh the direction, and skip a step that is not finite.

`precondition` does no more than that. `step` adds a length and a damping.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad.checks import PyTree, all_finite, is_float
from natgrad.model import Objective, rebuilt
from natgrad.operators.space import Leaves
from natgrad.optimizer.damping import has_moved
from natgrad.optimizer.directions import (
    DiagonalDirection,
    Direction,
    Due,
    EigenbasisDirection,
    KroneckerDirection,
)
from natgrad.optimizer.exact import ExactDirection
from natgrad.optimizer.policy import POLICY, DampingRule
from natgrad.optimizer.problem import Problem
from natgrad.optimizer.sampled_root import with_root
from natgrad.optimizer.state import EXACT_STRUCTURES, VERSION, Parts, Report
from natgrad.sharding import automatically


class Layout(NamedTuple):
    """What is fixed at compile time."""

    structure: str
    max_factor_size: int

    @property
    def exact(self) -> bool:
        return self.structure in EXACT_STRUCTURES

    @property
    def rule(self) -> DampingRule:
        return POLICY.exact if self.exact else POLICY.approximate

    def direction(self, problem: Problem, damping: Array, **kronecker: Any) -> Direction:
        """Only a `KroneckerDirection` takes options."""
        if self.exact:
            return ExactDirection(problem, damping)
        layers = [] if self.structure == "diagonal" else problem.fisher.layers
        shared = layers, problem.space.shapes, problem.dtype, problem.mesh, problem, damping
        if self.structure == "kfac":
            return KroneckerDirection(*shared, **kronecker)
        return EigenbasisDirection(*shared) if self.structure == "ekfac" else DiagonalDirection(*shared)


class Hyperparameters(NamedTuple):
    """Numbers or schedules. None is automatic, or off."""

    learning_rate: Any = 1.0
    damping: Any = None
    rate: Any = None
    momentum: Any = None
    max_kl: Any = None
    weight_decay: Any = None

    def at(self, step: Array | int) -> "Hyperparameters":
        return Hyperparameters(*(value(step) if callable(value) else value for value in self))

    def cast(self, dtype: Any) -> "Hyperparameters":
        return jax.tree.map(lambda x: jnp.asarray(x, dtype), self)


class Inputs(NamedTuple):
    """The arguments of one update, checked."""

    model: Objective
    grads: PyTree
    params: PyTree
    data: Any
    penalty: Any
    given: Hyperparameters  # at this step

    def problem(self, layout: Layout) -> Problem:
        model, data = self.model, self.data
        if layout.exact:
            model, data = rebuilt(model, data, lambda own, rows: (with_root(own), rows))
        return Problem(
            model, self.params, data, layout.max_factor_size, self.penalty, self.given.weight_decay
        )


def initial_direction(layout: Layout, model: Objective, params: PyTree, data: Any) -> Any:
    def build(params: PyTree, data: Any) -> Any:
        return layout.direction(Problem(model, params, data, layout.max_factor_size), jnp.zeros(())).init()

    shapes = jax.eval_shape(functools.partial(automatically, build), params, data)
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def refreshed(
    direction: Direction, problem: Problem, parts: Parts, fixed: Array | None, healthy: Array
) -> Parts:
    """`parts` with the direction up to date. A new penalty or a moved `fixed` damping counts at once."""
    stale = problem.fingerprint != parts.fingerprint
    if fixed is not None:
        stale |= has_moved(parts.damping.value, fixed)
    due = Due.at(parts.counts.steps - parts.counts.skipped, healthy, stale)
    return parts._replace(direction=direction.refresh(parts.direction, due))


def finished(
    inputs: Inputs, step: Leaves, old: Parts, new: Parts, report: Report, healthy: Array
) -> tuple[PyTree, Parts, Report]:
    """The update `step` and the state `new`, or else zeros, and `old` with a count of the skip."""
    healthy &= jnp.isfinite(report.step_norm + report.kl)
    skipped = old._replace(counts=old.counts._replace(skipped=old.counts.skipped + 1), direction=())
    parts = optax.tree.where(healthy, new._replace(direction=()), skipped)
    parts = parts._replace(counts=parts.counts._replace(steps=old.counts.steps + 1), direction=old.direction)
    readable = old.version == VERSION  # no error can be raised here, so another version's step is NaN
    instead = jnp.where(readable, 0, jnp.nan)
    updates = [
        jnp.where(healthy & readable, x, instead).astype(jnp.result_type(leaf))
        if is_float(leaf)
        else jnp.zeros_like(leaf)
        for x, leaf in zip(step, jax.tree.leaves(inputs.params), strict=True)
    ]
    report = Report(*(jnp.where(healthy, x, 0) for x in report))
    return jax.tree.unflatten(jax.tree.structure(inputs.grads), updates), parts, report


@functools.partial(jax.jit, static_argnums=0)
def precondition(layout: Layout, inputs: Inputs, parts: Parts) -> tuple[PyTree, Parts, Report]:
    """The update of `scale_by_fisher`."""
    return automatically(functools.partial(_precondition, layout), inputs, parts, like=(inputs.grads, parts))


def _precondition(layout: Layout, inputs: Inputs, parts: Parts) -> tuple[PyTree, Parts, Report]:
    problem = inputs.problem(layout)
    damping, gradient = (
        inputs.given.cast(problem.dtype).damping,
        problem.gradient(problem.flatten(inputs.grads)),
    )
    healthy = problem.fisher.valid & all_finite(problem.packed(gradient))
    direction = layout.direction(problem, damping)
    parts = refreshed(direction, problem, parts, damping, healthy)
    result = direction.apply(parts.direction, gradient)
    zero, norm = jnp.zeros_like(damping), jnp.sqrt(problem.products([result], [result])[0, 0])
    new = parts._replace(fingerprint=problem.fingerprint, damping=parts.damping._replace(value=damping))
    return finished(inputs, result, parts, new, Report(zero, zero, norm, zero), healthy)
