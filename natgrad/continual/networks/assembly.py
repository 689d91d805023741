"""From the settings and a user's function to the network that the runner trains."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from natgrad.checks import PyTree
from natgrad.continual.networks import linen
from natgrad.continual.networks.builtin import built_in
from natgrad.continual.networks.frozen import partly_frozen
from natgrad.continual.networks.network import BoundNetwork, Network, StatefulNetwork
from natgrad.continual.settings import Settings
from natgrad.pretrained import Backbone
from natgrad.tracing.surgery import last_layer_inputs


def make_network(
    settings: Settings,
    outputs: int,
    own: Callable[..., Any] | None,
    example: Any,
    backbone: Backbone | None = None,
) -> BoundNetwork:
    """`own(outputs)` or the built-in network, for inputs like `example`, on `backbone` if there is one."""
    inputs = example if backbone is None else np.zeros((1, backbone.width), np.float32)
    network = _with_features(
        built_in(settings, outputs, inputs) if own is None else _from_user(own, outputs, inputs)
    )
    freeze = settings.freeze
    if backbone is not None:
        network = _on_backbone(backbone, network)
        freeze += () if settings.fine_tune else ("backbone",)
    return partly_frozen(network, freeze, settings.lora, example)


def _from_user(own: Callable[..., Any], outputs: int, example: Any) -> BoundNetwork:
    """What `own` returns, by its type. NNX and Equinox modules hold their weights, so each seed makes one."""
    seeded = {"key", "rngs"} & set(inspect.signature(own).parameters)

    def make(key: jax.Array) -> Any:
        if "rngs" in seeded:
            from flax import nnx

            return own(outputs, rngs=nnx.Rngs(key))
        return own(outputs, key=key) if seeded else made

    made = make(jax.random.key(0)) if seeded else own(outputs)
    if isinstance(made, Network):
        return linen.from_functions(made, example)
    if isinstance(made, StatefulNetwork):
        return BoundNetwork(jax.jit(lambda key: made.init(key, example)), made.apply, made.features)
    if isinstance(made, nn.Module):
        return linen.from_module(made, example)
    if _is_module(made, "flax.nnx"):
        from natgrad.continual.networks import nnx as library
    elif _is_module(made[0] if isinstance(made, tuple) and len(made) == 2 else made, "equinox"):
        from natgrad.continual.networks import equinox as library  # type: ignore[no-redef]
    else:
        raise ValueError(
            f"network(outputs) gave a {type(made).__name__}. Return a linen, NNX or Equinox module, "
            "a Network(init, apply) or a StatefulNetwork."
        )
    return library.from_module(made, make)._replace(brings_weights=not seeded)


def _is_module(made: Any, library: str) -> bool:
    """Whoever made such a module has imported its library, which the runner itself does not need."""
    return library in sys.modules and isinstance(made, sys.modules[library].Module)


def _with_features(network: BoundNetwork) -> BoundNetwork:
    """`network`, whose features are the inputs of its last dense layer unless it names others."""

    def features(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        found = last_layer_inputs(lambda weights, x: network.apply(*weights, x, None)[0], (params, state), x)
        if found is None:
            raise ValueError(
                "An exact head reads the inputs of the last dense layer, but the network does not end in "
                "one. Return a StatefulNetwork that has `features`."
            )
        return found

    return network._replace(features=network.features or features)


def _on_backbone(backbone: Backbone, head: BoundNetwork) -> BoundNetwork:
    """`head` on the features of `backbone`, whose weights are under the path "backbone"."""

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        params, state = head.init(key)
        return {"backbone": backbone.params, "params": params}, state

    def above(function: Any, params: PyTree, state: PyTree, x: jax.Array, *key: Any) -> Any:
        return function(params["params"], state, backbone.apply(params["backbone"], x), *key)

    apply, features = (functools.partial(above, function) for function in (head.apply, head.features))
    return BoundNetwork(init, apply, features, head.brings_weights)
