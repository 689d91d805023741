"""From the settings and a user's function to the network that the runner trains."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from natgrad.continual.identity import digest
from natgrad.continual.networks import linen
from natgrad.continual.networks.builtin import built_in
from natgrad.continual.networks.network import Adapter, Network, StatefulNetwork
from natgrad.continual.networks.parts import on_backbone, partly_frozen, with_features
from natgrad.continual.settings import Settings


def make_network(
    settings: Settings, outputs: int, own: Callable[..., Any] | None, example: Any, backbone: Any = None
) -> Adapter:
    """`own(outputs)` or the built-in network, for inputs like `example`, on `backbone` if there is one."""
    inputs = example if backbone is None else np.zeros((1, backbone.width), np.float32)
    network = with_features(
        built_in(settings, outputs, inputs) if own is None else _adapted(own, outputs, inputs)
    )
    freeze = settings.freeze
    if backbone is not None:
        network = on_backbone(backbone, network)
        freeze += () if settings.fine_tune else ("backbone",)
    return partly_frozen(network, freeze, settings.lora, example)


def _adapted(own: Callable[..., Any], outputs: int, example: Any) -> Adapter:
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
        return Adapter(jax.jit(lambda key: made.init(key, example)), made.apply, made.features)
    if isinstance(made, nn.Module):
        return linen.from_module(made, example)
    if _is_module(made, "flax.nnx"):
        from natgrad.continual.networks import nnx as library
    elif _is_module(made[0] if isinstance(made, tuple) and len(made) == 2 else made, "equinox"):
        from natgrad.continual.networks import equinox as library  # type: ignore[no-redef]
    elif hasattr(made, "init") and hasattr(made, "apply"):
        return linen.from_functions(Network(made.init, made.apply), example)
    else:
        raise ValueError(
            f"network(outputs) gave a {type(made).__name__}. Return a linen, NNX or Equinox module, "
            "a Network or a StatefulNetwork."
        )
    network = library.from_module(made, make)
    return network if seeded else network._replace(weights=digest(network.init(jax.random.key(0))))


def _is_module(made: Any, library: str) -> bool:
    """Whoever made such a module has imported its library, which the runner itself does not need."""
    return library in sys.modules and isinstance(made, sys.modules[library].Module)
