"""What users pass to an optimizer's `init` and `update`, checked and put in the form that a step takes."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad import ewc
from natgrad.checks import PyTree, is_float, known, require_scalar
from natgrad.estimation.closures import retraced
from natgrad.model import Batch, Data, Model, Objective, as_data, parts_of, rebuilt
from natgrad.operators.space import Leaves, Space, working_dtype

_NO_BATCH = """natgrad needs the batch that the gradients came from, and the parameters. Write:
    updates, opt_state = tx.update(grads, opt_state, params, batch=batch)
With nnx.Optimizer: optimizer.update(net, grads, batch=batch). Flax's TrainState.apply_gradients forwards no
batch, so call state.tx.update as above, and then:
    params = optax.apply_updates(state.params, updates)
    state = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
optax.lookahead forwards no batch either. Bind it inside your step, and wrap the result:
    bound = optax.GradientTransformation(tx.init, functools.partial(tx.update, batch=batch))"""
_FLATTENED = (
    "The model cannot be applied to params, which is one flat vector. If optax.flatten made it so, leave "
    "that wrapper off natgrad's optimizer, which needs each layer's own array. It can still wrap the other "
    "members of a chain. The model's error was: "
)
_HOLES = (
    "Under optax.masked or optax.partition, params has holes, but the model needs them all. Pass the whole "
    "tree twice: like=params when you build the optimizer, and tx.update(..., all_params=params)."
)
_OWN_PART = (
    "Under optax.masked or optax.partition, penalty= must cover only the parameters that natgrad trains. "
    "Add a penalty on all of them to the loss instead."
)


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

    @property
    def is_automatic(self) -> bool:
        """Whether the damping and the step's length are all left to the optimizer."""
        return all(x is None for x in (self.damping, self.rate, self.momentum, self.max_kl))

    def require_valid(self) -> None:
        for name, value in self._asdict().items():
            if value is not None and not callable(value):
                require_scalar(name, value)


def for_init(model: Objective, params: PyTree, like: PyTree, example: Any) -> tuple[Objective, Any]:
    """The model and data on which `init` works, for `params` that are not empty."""
    part, data = _own_part(model, params, like, example)
    _require_unflattened(part, params, data)
    return retraced(part, params, data), data


def for_update(
    model: Objective, params: PyTree, all_params: PyTree, batch: Data | None, penalty: Any
) -> tuple[Objective, Any] | None:
    """The model and data on which `update` works, or None for an empty group of a partition."""
    if batch is None or params is None:
        raise ValueError(_NO_BATCH)
    if not jax.tree.leaves(params):
        return None
    if penalty is not None:
        _require_penalty_on(params, penalty)
    part, data = _own_part(model, params, all_params, as_data(model, batch))
    return retraced(part, params, data), data


def require_version(state: Any, version: int) -> None:
    """Refuse a state of another version, where that can be seen. A compiled step must give NaN."""
    upgrade = "state = natgrad.upgrade_state(stored, like=tx.init(params))"
    if isinstance(state, Mapping):
        raise ValueError(f"This state is a dict, as restored from a checkpoint. Convert it: {upgrade}.")
    stored = state.version
    if known(stored != version):
        raise ValueError(
            f"This state has version {stored}; this natgrad reads {version}. Convert an older state with "
            f"{upgrade}. For a newer one, upgrade natgrad."
        )


def _require_unflattened(model: Objective, params: PyTree, data: Any) -> None:
    """Refuse the one vector that `optax.flatten` hands to `init`, unless the model is written for it."""
    if getattr(params, "ndim", None) != 1:
        return
    for part in parts_of(model, data):
        try:
            jax.eval_shape(part.model.outputs, params, part.batch)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise ValueError(_FLATTENED + str(error)) from error


def largest_entry(x: Array) -> Array:
    """The largest magnitude, or infinity if there is a NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(initial=0)


def frozen_leaves(grads: Leaves) -> list[Array]:
    """For each leaf, whether the user's gradient is zero throughout, as `optax.freeze` makes it.

    Such a leaf stays where it is, whatever its momentum, weight decay, a penalty or its layer would do.
    """
    return [jnp.abs(g).sum() == 0 for g in grads]


def zero_frozen(leaves: Leaves, frozen: Iterable[Array]) -> Leaves:
    return [jnp.where(flag, 0, x) for x, flag in zip(leaves, frozen, strict=True)]


def as_leaves(tree: PyTree, params: PyTree) -> Leaves:
    """A vector's leaves in the working precision. Those of parameters that are not floats are zero."""
    dtype, leaves = working_dtype(params), Space.of(params).flatten(tree, "grads must be shaped like params.")
    return [
        x.astype(dtype) if is_float(leaf) else jnp.zeros(x.shape, dtype)
        for x, leaf in zip(leaves, jax.tree.leaves(params), strict=True)
    ]


def with_penalty_gradient(
    grads: Leaves, penalty: ewc.Penalty | None, params: PyTree, frozen: Iterable[Array]
) -> Leaves:
    if penalty is None:
        return grads
    pull = as_leaves(Space.of(params).unflatten(ewc.gradient(penalty, params)), params)
    return list(map(jnp.add, grads, zero_frozen(pull, frozen)))


def as_updates(step: Leaves, grads: PyTree, params: PyTree, *, usable: Array, readable: Array) -> PyTree:
    """`step` in the structure of `grads` and the types of `params`. Only floats move.

    It is zero unless `usable`, and NaN unless the state's version is `readable`, as no error can be raised.
    """
    taken, otherwise = usable & readable, jnp.where(readable, 0, jnp.nan)
    step = [jnp.where(taken, x, otherwise) for x in step]
    leaves = [
        x.astype(jnp.result_type(leaf)) if is_float(leaf) else jnp.zeros_like(leaf)
        for x, leaf in zip(step, jax.tree.leaves(params), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(grads), leaves)


def fingerprint(penalty: ewc.Penalty | None) -> Array:
    """A uint32 hash of the penalty's curvature, by which a compiled step sees that it has changed.

    Zeros add nothing to it, so it is 0 for no penalty and for one of strength 0.
    """
    total = jnp.uint32(0)
    for term in () if penalty is None else penalty.terms:
        for i, x in enumerate(filter(is_float, jax.tree.leaves(term.fisher))):
            x = jnp.float32(term.strength) * jnp.ravel(x).astype(jnp.float32)
            bits = jnp.where(x == 0, 0, x.view(jnp.uint32))
            mixed = bits * (2 * jnp.arange(i, i + x.size, dtype=jnp.uint32) + 1)  # so that the order counts
            mixed = (mixed ^ (mixed >> 16)) * jnp.uint32(2654435761)  # or two changes of sign would cancel
            total += (mixed ^ (mixed >> 13)).sum(dtype=jnp.uint32)
    return total


def _require_penalty_on(params: PyTree, penalty: Any) -> None:
    """Refuse anything but a penalty on just these parameters."""
    space = ewc.require_penalty(penalty).terms[0].fisher.space
    space.require(Space.of(params), _OWN_PART if _has_holes(params) else ewc.GROW)


def _own_part(model: Objective, params: PyTree, whole: PyTree, data: Any) -> tuple[Objective, Any]:
    """The model and data for `params`, which may be `whole` with the holes that `optax.masked` leaves."""
    if not _has_holes(params):
        return model, data
    if whole is None:
        raise ValueError(_HOLES)
    part, space = Space.of(params), Space.of(whole)
    if missing := [path for path in part.paths if path not in space.paths]:
        raise ValueError(
            f"like= and all_params= must be the whole parameter tree, but params{missing[0]} is not in it."
        )
    trained = tuple(path in part.paths for path in space.paths)
    others = [leaf for leaf, own in zip(jax.tree.leaves(whole), trained, strict=True) if not own]

    def restricted(model: Model, batch: Batch) -> tuple[Model, Batch]:
        apply = _Restricted(model, space.treedef, trained)
        return Model(apply, model.likelihood), batch._replace(context=(others, batch.context))

    return rebuilt(model, data, restricted)


def own_function(value_fn: Any, whole: PyTree, extras: dict[str, Any]) -> Callable[[PyTree], Array]:
    """`value_fn` of parameters that may have holes. As in optax, it gets the `extras` that it names."""
    if not callable(value_fn):
        raise TypeError(f"value_fn must be a function of the parameters; got {type(value_fn).__name__}.")
    names = list(inspect.signature(value_fn).parameters.values())[1:]
    bound = getattr(value_fn, "keywords", {})  # of a functools.partial
    wanted = {p.name: extras[p.name] for p in names if p.name in extras and p.name not in bound}

    def function(params: PyTree) -> Array:
        if _has_holes(params):
            params = jax.tree.map(lambda x, y: y if _is_hole(x) else x, params, whole, is_leaf=_is_hole)
        value = value_fn(params, **wanted)
        if not (is_float(value) and jnp.ndim(value) == 0):
            raise TypeError(
                f"value_fn must return one float, with no aux; got {jax.tree.map(jax.typeof, value)}."
            )
        return value

    return function


def _is_hole(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _has_holes(params: PyTree) -> bool:
    return any(map(_is_hole, jax.tree.leaves(params, is_leaf=_is_hole)))


@dataclass(frozen=True)
class _Restricted:
    """`apply` as a function of some leaves. The others travel in the context."""

    model: Model
    treedef: Any
    trained: tuple[bool, ...]

    def __call__(self, params: PyTree, inputs: PyTree, context: tuple[Leaves, PyTree]) -> Array:
        own, others = iter(jax.tree.leaves(params)), iter(context[0])
        leaves = [next(own if trained else others) for trained in self.trained]
        return self.model.outputs(jax.tree.unflatten(self.treedef, leaves), Batch(inputs, context=context[1]))
