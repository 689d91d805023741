"""Equinox modules, which take one example at a time."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from natgrad.continual.networks.network import BoundNetwork, switches


def from_module(made: Any, make: Callable[[jax.Array], Any]) -> BoundNetwork:
    """`made` is a module, or a module and its state. Its floating-point arrays are trained."""
    module, state = _with_state(made)
    params, static = eqx.partition(module, eqx.is_inexact_array)
    structure = jax.tree.structure((params, state))
    random = "key" in inspect.signature(module.__call__).parameters
    axis = next((layer.axis_name for layer in _layers(module, eqx.nn.BatchNorm)), None)

    def init(key: jax.Array) -> tuple[Any, Any]:
        module, state = _with_state(make(key))
        return jax.tree.unflatten(
            structure, jax.tree.leaves((eqx.filter(module, eqx.is_inexact_array), state))
        )

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Any]:
        module = eqx.nn.inference_mode(eqx.combine(params, static), key is None)

        def one(x: jax.Array, row_key: jax.Array | None) -> tuple[jax.Array, Any]:
            options = switches(module.__call__, key is not None) | ({"key": row_key} if random else {})
            if state is None:
                return module(x, **options), None
            copy = jax.tree.map(lambda leaf: leaf, state)  # a call uses a state up
            return module(x, state=copy, **options)

        keys = None if key is None else jax.random.split(key, len(x))
        outputs, changed = jax.vmap(one, out_axes=(0, None), axis_name=axis)(x, keys)
        return outputs, state if key is None else changed

    return BoundNetwork(init, apply)


def _with_state(made: Any) -> tuple[Any, Any]:
    if isinstance(made, tuple):
        return made
    return eqx.nn.make_with_state(lambda: made)() if _layers(made, eqx.nn.StateIndex) else (made, None)


def _layers(module: Any, kind: type) -> list[Any]:
    return [x for x in jax.tree.leaves(module, is_leaf=lambda x: isinstance(x, kind)) if isinstance(x, kind)]
