"""`natgrad.kfac`: momentum, Kronecker whitening and steps of a set size, as a chain of optax pieces."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from natgrad import ewc
from natgrad.checks import PyTree, require_count
from natgrad.estimation.in_step import BatchFisher
from natgrad.model import Data, Objective, as_data, shapes_of
from natgrad.operators.space import Space, working_dtype
from natgrad.optimizer import arguments
from natgrad.optimizer.arguments import Hyperparameters
from natgrad.optimizer.preconditioner import Preconditioner
from natgrad.optimizer.sizing import scale_by_balance, scale_to_size
from natgrad.optimizer.stacks import Matrices, Stacks
from natgrad.optimizer.state import Diagnostics
from natgrad.optimizer.whitening import initial_whitening, refreshed, whitened
from natgrad.sharding import auto_sharded, mesh_of, placed_like

VERSION = 2

_WARM_UP = 5  # steps over which the rate rises, while the factors rest on few batches
_FIRST_HORIZON, _LAST_HORIZON = 4, 20  # steps that the momentum averages
_MAX_SPEED_UP = 1.5  # of the rate on gradients that agree, over its first value on noisy ones
_FIRST_FALL, _LAST_FALL = 100, 10_000  # the steps between which the rate on noise falls as 1/√step
_DRIFT_STEPS = 25  # in which steps on noise alone add as much to ‖θ‖² as a layer has at first
_MAX_FACTOR_SIZE = 4096  # beyond this, inverting a factor outweighs the steps in between


class KfacState(NamedTuple):
    """Users store this in checkpoints. A change of its layout takes a new `version` and a migration."""

    version: Array
    step: Array  # what schedules read: skipped steps count
    taken: Array  # the steps that were not skipped
    momentum: PyTree
    noise: Array  # the norm that the momentum would have if the gradients were unrelated
    stacks: Any  # for migrations: the number of each leaf's stack, or −1 for a bias
    whitening: Any  # a WhiteningState
    shares: Any  # of `scale_by_balance`
    peaks: Any  # of `scale_to_size`
    diagnostics: Diagnostics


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
    """An optimizer for networks. A layer with parameters θ, gradient g and Fisher A ⊗ G takes the step

        m ← β·m + g,   M = g + β·m                              Nesterov momentum
        U = (A + damping·ā·I)⁻¹ · M · (G + damping·ḡ·I)⁻¹       ā and ḡ are the mean eigenvalues
        V = U with its largest singular values and columns levelled
        θ ← θ − rate · (size · V/‖V‖ + weight_decay · θ)        size grows with the layer's width and ‖θ‖

    The rate is `learning_rate` times 0.6 to 20%: more early and while gradients agree, less later on noise.

    Call `tx.update(grads, state, params, batch=batch)`. The gradients may be those of any loss, at any scale,
    and the batch needs no targets. With `penalty=`, an `EWC` whose gradient is not in `grads`, the update
    adds that gradient to them and the penalty's curvature to the factors. A leaf whose `grads` are all zero
    does not move.

    Args:
        model: The model whose Fisher gives the factors A and G.
        batch: An example batch. Only its shapes are read.
        learning_rate: Start at 1, and decay it to zero. The first five steps warm up by themselves.
        weight_decay: Decoupled: a step takes rate·weight_decay·θ off.
        mask: Which parameters decay, as in `optax.adamw`: a tree of booleans, or a function that gives one.
        damping: Added to each factor, as a share of its mean eigenvalue.
        max_factor_size: A larger factor keeps only its diagonal. None stands for 4,096.
        like: The whole parameter tree, under `optax.masked` or `optax.partition`. There `update` also
            takes `all_params=`.
    """
    given = Hyperparameters(learning_rate, damping, weight_decay=weight_decay)
    given.require_valid()
    limit = _MAX_FACTOR_SIZE if max_factor_size is None else max_factor_size
    require_count("max_factor_size", limit)
    example = shapes_of(as_data(model, batch))

    def init(params: PyTree) -> KfacState:
        # For an empty group of a partition, and for optax.tree_map_params, a scalar stands for each part.
        parts: Any = [jnp.zeros((), jnp.float32) for _ in range(4)]
        if jax.tree.leaves(params):
            part, data = arguments.for_init(model, params, like, example)
            parts = _initial_parts(limit, part, params, data)
        return _initial_state(params, *parts)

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
        arguments.require_version(state, VERSION)
        if (checked := arguments.for_update(model, params, all_params, batch, penalty)) is None:
            return updates, state
        part, data = checked
        now = given.at(state.step)
        return _compiled_step(limit, part, updates, state, params, data, penalty, now, _decays(mask, params))

    return optax.GradientTransformationExtraArgs(init, update)


def _step(
    limit: int,
    model: Objective,
    grads: PyTree,
    state: KfacState,
    params: PyTree,
    data: Any,
    penalty: ewc.Penalty | None,
    given: Hyperparameters,
    decays: list[Array],
) -> tuple[PyTree, KfacState]:
    fisher, stacks = _curvature(limit, model, params, data)
    shapes, dtype = stacks.preconditioner.shapes, stacks.preconditioner.dtype
    learning_rate, damping, weight_decay = (
        jnp.asarray(x, dtype) for x in (given.learning_rate, given.damping, given.weight_decay)
    )
    leaves = arguments.as_leaves(grads, params)
    gradient = stacks.matrices(leaves)
    frozen = (magnitudes := stacks.magnitudes(gradient)) == 0
    if penalty is not None:
        leaves = arguments.with_penalty_gradient(leaves, penalty, params, frozen)
        magnitudes = stacks.magnitudes(gradient := stacks.matrices(leaves))
    magnitude = (magnitudes / np.array([max(math.prod(shape), 1) for shape in shapes], dtype)).sum()
    finite = jnp.isfinite(magnitude) & jnp.isfinite(learning_rate) & jnp.isfinite(weight_decay)
    whitening, usable = refreshed(
        state.whitening,
        stacks,
        fisher,
        step=state.taken,
        damping=damping,
        penalty=penalty,
        frozen=frozen,
        # Padding alone is no step. With a gradient, it is the last micro-batch of an accumulation.
        usable=fisher.valid & finite & (fisher.has_weight | (magnitude > 0)),
    )

    taken, momentum = state.taken.astype(dtype), stacks.matrices(jax.tree.leaves(state.momentum))
    unit = jnp.maximum(jnp.maximum(state.noise, magnitude), jnp.finfo(dtype).tiny)  # keeps squares in range
    beta = 1 - 1 / _horizon_at(taken)
    agreement = jnp.where(state.noise > 0, _norm(momentum, unit) / state.noise, 1)
    rows, targets = max(part.outputs.shape[0] for part in fisher.parts), _targets_in_a_row(fisher)
    rate, drift = learning_rate * _rate_at(taken, agreement, targets), jnp.sqrt(1 + taken / _DRIFT_STEPS)
    moving, decaying = stacks.by_row(~frozen), stacks.by_row(jnp.array(decays, bool))
    without_frozen = optax.stateless(lambda matrices, _: _only(moving, matrices))
    chain = optax.named_chain(
        ("momentum", optax.trace(beta, nesterov=True)),
        ("in range", optax.chain(optax.scale(1 / unit), without_frozen)),
        ("whitening", optax.stateless(lambda matrices, _: whitened(whitening, matrices))),
        ("balance", scale_by_balance(stacks.all, None if penalty is None else whitening.data_shares)),
        ("size", scale_to_size(stacks.all, beta, unit, drift, rows * targets)),
        ("decay", optax.stateless(lambda x, w: optax.tree.add_scale(x, weight_decay, _only(decaying, w)))),
        ("rate", optax.chain(optax.scale(-rate), without_frozen)),
    )
    weights = stacks.matrices(arguments.as_leaves(params, params))

    def take(old: KfacState) -> tuple[Matrices, list[Array], KfacState]:
        kept = {"momentum": optax.TraceState(momentum), "balance": old.shares, "size": old.peaks}
        step, parts = chain.update(gradient, chain.init(weights) | kept, _only(moving, weights))
        # The stored momentum is not stacked, so that it stays sharded as the parameters are.
        tree = jax.tree.unflatten(jax.tree.structure(old.momentum), leaves)
        new = old._replace(
            taken=old.taken + 1,
            momentum=optax.tree.add_scale(tree, beta, old.momentum),
            noise=jnp.hypot(beta * old.noise, _norm(gradient, unit)),
            shares=parts["balance"],
            peaks=parts["size"],
        )
        return step, stacks.places, new

    def skip(old: KfacState) -> tuple[Matrices, list[Array], KfacState]:
        return gradient, optax.tree.zeros_like(stacks.places), old  # `as_updates` puts zeros in its place

    # The places come out of the branch, where the compiler no longer takes them for constants.
    step, places, new = jax.lax.cond(usable, take, skip, state._replace(whitening=None))
    readable = state.version == VERSION
    updates = arguments.as_updates(
        stacks.leaves(step, places), grads, params, usable=usable, readable=readable
    )
    return updates, new._replace(
        step=state.step + 1,
        whitening=whitening,
        diagnostics=state.diagnostics._replace(
            damping=whitening.damping,
            rate=jnp.where(usable, rate, 0),
            momentum=beta,
            step_norm=jnp.where(usable, optax.tree.norm(step), 0),
            skipped=state.diagnostics.skipped + jnp.where(usable, 0, 1),
        ),
    )


@functools.partial(jax.jit, static_argnums=0)
def _compiled_step(limit: int, model: Objective, grads: PyTree, state: KfacState, *args: Any) -> Any:
    return auto_sharded(functools.partial(_step, limit, model), grads, state, *args, like=(grads, state))


def _horizon_at(step: Array) -> Array:
    """1/(1 − β). It grows, since gradients go stale fast at first, and their noise matters later."""
    return jnp.minimum(_FIRST_HORIZON + step / 50, _LAST_HORIZON)


def _rate_at(step: Array, agreement: Array, targets: int) -> Array:
    """A step's share of its layer's size.

        rate = (0.135 − 0.07/targets) · min(1.5, max(agreement, 1) / √(1 + min(step, 10,000)/100))

    On noise the best rate falls with the root of a run's length, which is unknown, so the rate falls with the
    steps taken. The agreement is the momentum's norm over what unrelated gradients would give it, so it is
    about 1 for noise. It rises on whole data sets and early in a run, and takes the place of the number of
    rows, which `optax.MultiSteps` hides.
    """
    share = jnp.maximum(agreement, 1) * jax.lax.rsqrt(1 + jnp.minimum(step, _LAST_FALL) / _FIRST_FALL)
    warm = jnp.minimum((step + 1) / _WARM_UP, 1)
    return (0.135 - 0.07 / targets) * jnp.minimum(share, _MAX_SPEED_UP) * warm


def _targets_in_a_row(fisher: BatchFisher) -> int:
    """1 for a classifier. Many tokens or pixels make a gradient less noisy."""
    return max(
        math.prod(part.outputs.shape[1 : part.outputs.ndim - part.model.likelihood.event_ndim])
        for part in fisher.parts
    )


def _norm(matrices: Matrices, unit: Array) -> Array:
    """The norm of entries of about the size of `unit`, whose own squares may be out of range."""
    return unit * optax.tree.norm(optax.tree.scale(1 / unit, matrices))


def _decays(mask: Any, params: PyTree) -> list[Any]:
    """For each leaf, whether it decays. A tree of booleans is callable too if it is an Equinox module."""
    if mask is not None and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    decays = jax.tree.leaves(jax.tree.broadcast(True if mask is None else mask, params))
    if any(map(np.ndim, decays)):
        raise ValueError(
            "mask takes one boolean for each leaf, and not an array. To decay some entries of a leaf, add "
            "their penalty to the loss."
        )
    return decays


def _only(rows: list[Array], matrices: Matrices) -> Matrices:
    """Zero in all other rows."""
    return [jnp.where(own[..., None], x, 0) for own, x in zip(rows, matrices, strict=True)]


def _curvature(limit: int, model: Objective, params: PyTree, data: Any) -> tuple[BatchFisher, Stacks]:
    fisher, shapes = BatchFisher(model, params, data, limit), Space.of(params).shapes
    return fisher, Stacks(
        Preconditioner(fisher.layers, shapes, working_dtype(params), mesh_of((params, data)))
    )


def _initial_parts(limit: int, model: Objective, params: PyTree, data: Any) -> tuple[Any, ...]:
    """The state's `stacks`, `whitening`, `shares` and `peaks`."""
    numbers = np.full(len(jax.tree.leaves(params)), -1, np.int32)

    def parts(params: PyTree, data: Any) -> tuple[Any, Any, Any]:
        _, stacks = _curvature(limit, model, params, data)
        for number, members in enumerate(stacks.members):
            numbers[members] = number
        matrices = [jnp.zeros(stack.sizes, stacks.preconditioner.dtype) for stack in stacks.all]
        sizing = scale_by_balance(stacks.all, None), scale_to_size(stacks.all, 0.0, 1.0, 1.0, 1)
        return initial_whitening(stacks), sizing[0].init(matrices), sizing[1].init(matrices)

    shapes = jax.eval_shape(functools.partial(auto_sharded, parts), params, data)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jnp.asarray(numbers), *zeros


def _initial_state(params: PyTree, stacks: Any, whitening: Any, shares: Any, peaks: Any) -> KfacState:
    dtype, space = working_dtype(params), Space.of(params)

    def zeros(count: int, dtype: Any) -> list[Array]:
        return [jnp.zeros((), dtype) for _ in range(count)]  # separate buffers, so that they can be donated

    momentum = space.unflatten(placed_like([jnp.zeros(shape, dtype) for shape in space.shapes], params))
    report = Diagnostics(*zeros(6, dtype), *zeros(2, jnp.int32))
    step, taken, noise = *zeros(2, jnp.int32), *zeros(1, dtype)
    return KfacState(
        jnp.int32(VERSION), step, taken, momentum, noise, stacks, whitening, shares, peaks, report
    )
