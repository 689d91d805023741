"""Linen modules, and plain functions, which may wrap one."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.core import unfreeze

from natgrad.continual.networks.network import BoundNetwork, Network, switches

_RECORDED = ("intermediates", "perturbations")  # what a call notes down, and no later call reads


def from_module(module: nn.Module, example: Any) -> BoundNetwork:
    """The collection "params" is trained, and the others are the state."""

    def init(key: jax.Array) -> tuple[Any, Any]:
        with nn.intercept_methods(_evaluating):
            variables = unfreeze(module.init(key, example, **switches(module.__call__, False)))
        params = {"params": variables.pop("params", {})}
        return params, {name: value for name, value in variables.items() if name not in _RECORDED}

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array | None) -> tuple[Any, Any]:
        fields, keywords = (switches(part, key is not None) for part in (type(module), module.__call__))
        call = functools.partial(
            module.clone(**fields).apply, params | state, x, mutable=list(state), **keywords
        )
        if key is None:
            with nn.intercept_methods(_evaluating):
                return call()[0], state
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)}  # any other stream draws on "params"
        with contextlib.nullcontext() if fields or keywords else nn.intercept_methods(_training):
            outputs, changed = call(rngs=rngs)
        return outputs, unfreeze(changed)

    return BoundNetwork(jax.jit(init), apply)


def from_functions(network: Network, example: Any) -> BoundNetwork:
    """All that `init` gives is trained, but for the "batch_stats" of a linen module inside."""

    def init(key: jax.Array) -> tuple[Any, Any]:
        variables = network.init(key, example)
        if not (hasattr(variables, "keys") and "batch_stats" in variables):
            return variables, {}
        params = unfreeze(variables)
        return params, {"batch_stats": params.pop("batch_stats")}

    def call(variables: Any, x: jax.Array, key: jax.Array | None) -> jax.Array:
        return (
            network.train(variables, x, key)
            if network.train and key is not None
            else network.apply(variables, x)
        )

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Any]:
        if not state:
            return call(params, x, key), state
        variables = unfreeze(params | state)  # new dictionaries, since the module writes into them
        with nn.intercept_methods(_evaluating if key is None else _training):
            if key is None:
                return call(variables, x, key), state
            return _tracking(lambda: call(variables, x, key))

    return BoundNetwork(jax.jit(init), apply)


def _switched(training: bool, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """An interceptor that sets the mode of BatchNorm and dropout. Dropout that is turned off stays off."""
    layer = context.module
    if context.method_name != "__call__" or not isinstance(layer, nn.BatchNorm | nn.Dropout):
        return call(*args, **kwargs)
    name = "use_running_average" if isinstance(layer, nn.BatchNorm) else "deterministic"
    if name == "deterministic" and any(
        off is True for off in (layer.deterministic, kwargs.get(name), *args[1:2])
    ):
        return call(*args, **kwargs)
    object.__setattr__(layer, name, None)  # it is a bound copy, and linen refuses a mode that is given twice
    return call(*args[:1], **kwargs | {name: not training})


_training, _evaluating = (functools.partial(_switched, training) for training in (True, False))


def _tracking(function: Callable[[], jax.Array]) -> tuple[jax.Array, Any]:
    """The result of `function`, and the statistics that the linen module which it applies has updated."""
    found = []

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        scope = module.scope
        while scope is not None:
            scope.mutable, scope = ["batch_stats"], scope.parent
        result = call(*args, **kwargs)
        if module.scope is not None and not module.path:
            found.append(unfreeze(module.variables).get("batch_stats"))
        return result

    with nn.intercept_methods(intercept):
        outputs = function()
    if not found or found[-1] is None:
        raise ValueError(
            'The network\'s "batch_stats" are no weights, but no linen module updates them. '
            "Return a StatefulNetwork, whose apply gives the new state."
        )
    return outputs, {"batch_stats": found[-1]}
