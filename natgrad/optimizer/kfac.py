"""`natgrad.kfac`: momentum, Kronecker whitening and steps of a set size, as a chain of optax pieces."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad import ewc
from natgrad.branching import when
from natgrad.checks import PyTree, is_float, require_count, require_scalar
from natgrad.estimation.in_step import BatchFisher, TracedPart
from natgrad.model import Data, Objective, as_data, row_count, shapes_of
from natgrad.operators.space import Leaves, Space, working_dtype
from natgrad.optimizer import arguments
from natgrad.optimizer.blocks import kronecker_estimate
from natgrad.optimizer.sizing import SizePolicy, SizeState, scale_to_size
from natgrad.optimizer.state import Diagnostics
from natgrad.optimizer.whitening import Whitening, WhiteningState
from natgrad.sharding import automatically, mesh_of, placed_like

VERSION = 1


@dataclass(frozen=True)
class KfacPolicy(SizePolicy):
    """The constants of `kfac`. docs/kfac.md gives the reason for each."""

    rate: float = 0.08
    noisy_batch: int = 128
    first_horizon: int = 4
    last_horizon: int = 20
    horizon_growth: float = 0.02
    warm_up: int = 5
    period: int = 16
    estimate_weight: float = 0.4
    damping_change: float = 2.0

    def rate_at(self, step: Array, terms: Array) -> Array:
        """The rate for a batch of so many terms: as their square root while noise dominates, then level."""
        warm = jnp.minimum((step + 1).astype(terms.dtype) / self.warm_up, 1)
        return self.rate * jnp.sqrt(terms / (terms + self.noisy_batch)) * warm

    def momentum_at(self, step: Array) -> Array:
        """1 − 1/horizon. Gradients go stale fast at first, so the steps that are averaged start few."""
        return 1 - 1 / jnp.minimum(self.first_horizon + self.horizon_growth * step, self.last_horizon)


POLICY = KfacPolicy()


class KfacState(NamedTuple):
    """Users store this in checkpoints. A change of its layout takes a new `version` and a migration."""

    version: Array
    step: Array  # what schedules read: skipped steps count
    taken: Array  # the steps that were not skipped
    damping: Array  # that the inverses hold
    momentum: PyTree
    size: SizeState
    whitening: Any
    diagnostics: Diagnostics


class _Settings(NamedTuple):
    learning_rate: Any
    damping: Any
    weight_decay: Any


def kfac(
    model: Objective,
    batch: Data,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    damping: optax.ScalarOrSchedule = 0.1,
    max_factor_size: int | None = None,
    like: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """An optimizer for networks: each layer steps along A⁻¹·(momentum)·G⁻¹, by a size of its own.

    Call `tx.update(grads, state, params, batch=batch)`. The gradients may be those of any loss, at any scale,
    and the batch needs no targets. With `penalty=`, an `EWC` whose gradient is not in `grads`, the update
    adds that gradient to them and the penalty's curvature to the factors.

    Args:
        model: The model whose Fisher gives the factors A and G.
        batch: An example batch. Only its shapes are read.
        learning_rate: Start at 1, and decay it to zero. The first five steps warm up by themselves.
        weight_decay: Decoupled: a step takes rate·weight_decay·θ off, for a rate of up to 0.08·learning_rate.
        mask: Which parameters decay, as in `optax.adamw`: a tree of booleans, or a function that gives one.
        damping: Added to each factor, as a share of its mean eigenvalue.
        max_factor_size: A larger factor keeps only its diagonal. None stands for 4,096.
        like: The whole parameter tree, under `optax.masked` or `optax.partition`. There `update` also
            takes `all_params=`.
    """
    settings = _Settings(learning_rate, damping, weight_decay)
    for name, value in settings._asdict().items():
        if not callable(value):
            require_scalar(name, value)
    limit = _MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size
    require_count("max_factor_size", limit)
    example = shapes_of(as_data(model, batch))

    def init(params: PyTree) -> KfacState:
        if not jax.tree.leaves(params):  # an empty group of a partition, or optax.tree_map_params asking
            return _initial(params, jnp.zeros(0), jnp.zeros(0))
        part, data = arguments.own_part(model, params, like, example)

        def build(params: PyTree, data: Any) -> tuple[SizeState, WhiteningState]:
            whitening = _whitening(BatchFisher(part, params, data, limit), params, data)
            return scale_to_size(whitening.layers, POLICY, decay=0).init(params), whitening.init()

        shapes = jax.eval_shape(functools.partial(automatically, build), params, data)
        return _initial(params, *jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Data | None = None,
        penalty: Any = None,
        all_params: PyTree = None,
        **others: Any,  # for the other members of a chain
    ) -> tuple[PyTree, KfacState]:
        if batch is None or params is None:
            raise ValueError(arguments.NO_BATCH)
        arguments.require_version(state.version, VERSION)
        if not jax.tree.leaves(params):
            return updates, state
        if penalty is not None:
            arguments.require_penalty_on(params, penalty)
        part, data = arguments.own_part(model, params, all_params, as_data(model, batch))
        now = _Settings(*(value(state.step) if callable(value) else value for value in settings))
        decays = True if mask is None else mask(params) if _is_function(mask) else mask
        decays = jax.tree.leaves(jax.tree.broadcast(decays, params))
        return _compiled_step(limit, part, updates, state, params, data, penalty, now, decays)

    return optax.GradientTransformationExtraArgs(init, update)


_MAX_FACTOR_SIZE = 4096  # beyond this, inverting a factor outweighs the steps in between


def _is_function(mask: Any) -> bool:
    """A tree of booleans is callable too if it is an Equinox module."""
    return all(map(callable, jax.tree.leaves(mask)))


def _initial(params: PyTree, size: Any, whitening: Any) -> KfacState:
    dtype, space = working_dtype(params), Space.of(params)

    def zeros(count: int, dtype: Any) -> list[Array]:
        return [jnp.zeros((), dtype) for _ in range(count)]  # separate buffers, so that they can be donated

    momentum = space.unflatten(placed_like([jnp.zeros(shape, dtype) for shape in space.shapes], params))
    report = Diagnostics(*zeros(6, dtype), *zeros(2, jnp.int32))
    step, taken = zeros(2, jnp.int32)
    return KfacState(jnp.int32(VERSION), step, taken, jnp.zeros((), dtype), momentum, size, whitening, report)


def _whitening(fisher: BatchFisher, params: PyTree, data: Any) -> Whitening:
    return Whitening(fisher.layers, Space.of(params).shapes, working_dtype(params), mesh_of((params, data)))


@functools.partial(jax.jit, static_argnums=0)
def _compiled_step(limit: int, model: Objective, grads: PyTree, state: KfacState, *args: Any) -> Any:
    return automatically(functools.partial(_step, limit, model), grads, state, *args, like=(grads, state))


def _step(
    limit: int,
    model: Objective,
    grads: PyTree,
    state: KfacState,
    params: PyTree,
    data: Any,
    penalty: Any,
    settings: _Settings,
    decays: list[Array],
) -> tuple[PyTree, KfacState]:
    fisher = BatchFisher(model, params, data, limit)
    whitening = _whitening(fisher, params, data)
    settings = _Settings(*(jnp.asarray(x, whitening.dtype) for x in settings))
    gradient = _gradient(grads, params, penalty)
    largest = jnp.stack([jnp.where(jnp.isnan(g), jnp.inf, jnp.abs(g)).max(initial=0) for g in gradient]).max()
    state, healthy = _refreshed(state, whitening, fisher, penalty, settings.damping, jnp.isfinite(largest))

    terms = jnp.stack([_effective_terms(part, whitening.dtype) for part in fisher.parts]).max()
    rate = settings.learning_rate * POLICY.rate_at(state.taken, terms)
    decay = POLICY.momentum_at(state.taken.astype(whitening.dtype))
    chain = optax.chain(
        optax.trace(decay, nesterov=True),
        optax.stateless(lambda momentum, _: whitening.apply(state.whitening, momentum)),
        # A penalty holds some directions more than others, which balancing them would undo.
        scale_to_size(whitening.layers, POLICY, decay, balance=penalty is None),
        optax.stateless(
            functools.partial(_decayed, [jnp.where(x, settings.weight_decay, 0) for x in decays])
        ),
        optax.scale(-rate),
    )
    old, none = (jax.tree.leaves(state.momentum), state.size), optax.EmptyState()
    before = optax.TraceState(old[0]), none, state.size, none, none
    leaves = [x.astype(whitening.dtype) for x in Space.of(params).flatten(params)]
    steps, (trace, _, size, *_) = chain.update(gradient, before, leaves, largest=largest)

    healthy &= jnp.isfinite(rate * size.step_norm)
    momentum, size = optax.tree.where(healthy, (trace.trace, size), old)
    report = state.diagnostics._replace(
        damping=state.damping,
        rate=jnp.where(healthy, rate, 0),
        momentum=decay,
        step_norm=jnp.where(healthy, rate * size.step_norm, 0),
        skipped=state.diagnostics.skipped + jnp.where(healthy, 0, 1),
    )
    readable = state.version == VERSION  # no error can be raised here, so another version's step is NaN
    updates = [
        jnp.where(healthy & readable, step, jnp.where(readable, 0, jnp.nan)).astype(jnp.result_type(leaf))
        if is_float(leaf)
        else jnp.zeros_like(leaf)
        for step, leaf in zip(steps, jax.tree.leaves(params), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(grads), updates), state._replace(
        step=state.step + 1,
        taken=state.taken + jnp.where(healthy, 1, 0),
        momentum=jax.tree.unflatten(jax.tree.structure(state.momentum), momentum),
        size=size,
        diagnostics=report,
    )


def _gradient(grads: PyTree, params: PyTree, penalty: Any) -> Leaves:
    """The gradient with the penalty's, in the working precision."""
    dtype = working_dtype(params)
    gradient = [g.astype(dtype) for g in Space.of(params).flatten(grads, "grads must be shaped like params.")]
    if penalty is None:
        return gradient
    return [g + pull.astype(dtype) for g, pull in zip(gradient, ewc.gradient(penalty, params), strict=True)]


def _effective_terms(part: TracedPart, dtype: Any) -> Array:
    """The batch's rows, or its tokens, times the share of them that counts: (Σ w)² / (n·Σ w²)."""
    terms, weights = max(row_count(part.batch), math.prod(part.outputs.shape[:-1])), part.batch.weights
    if weights is None:
        return jnp.asarray(terms, dtype)
    weights = weights.astype(dtype) / weights.max().astype(dtype)
    return jnp.nan_to_num(terms * weights.mean() ** 2 / (weights**2).mean())


def _decayed(strengths: list[Array], steps: Leaves, leaves: Leaves) -> Leaves:
    return [step + strength * x for step, strength, x in zip(steps, strengths, leaves, strict=True)]


def _refreshed(
    state: KfacState, whitening: Whitening, fisher: BatchFisher, penalty: Any, damping: Array, finite: Array
) -> tuple[KfacState, Array]:
    """The state with new factors if they are due, and whether the step may be taken.

    They are due at steps 0, 1, 2, 4, 8, ..., then once a period, and whenever the damping has moved far.
    """
    taken, change = state.taken, POLICY.damping_change
    early = (taken < POLICY.period) & (taken & (taken - 1) == 0)
    moved = (damping > change * state.damping) | (state.damping > change * damping)
    due = early | (taken % POLICY.period == 0) | moved

    def refresh(old: tuple[WhiteningState, Array, Array]) -> Any:
        weight = jnp.maximum(POLICY.estimate_weight, 1 / (taken + 1).astype(whitening.dtype))
        hessian = None if penalty is None else ewc.curvature(penalty)
        new = whitening.refresh(old[0], kronecker_estimate(fisher, taken), weight, damping, hessian)
        sound = new.fisher.is_finite() & new.inverse.is_finite()
        return *optax.tree.where(sound, (new, damping), old[:2]), sound

    healthy = finite & fisher.valid
    factors, held, sound = when(due & healthy, refresh, (state.whitening, state.damping, jnp.array(True)))
    return state._replace(whitening=factors, damping=held), healthy & sound
