"""The runner's networks, and what it asks of a user's."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from natgrad.continual.settings import Settings


class Network(NamedTuple):
    """Any model: `init(key, inputs)` gives its parameters, and `apply(params, inputs)` logits [B, outputs].

    Training calls `train(params, inputs, key)` in the place of `apply` where it is given, as for dropout.
    """

    init: Callable[..., Any]
    apply: Callable[..., Any]
    train: Callable[..., Any] | None = None


class _Classifier(nn.Module):
    channels: tuple[int, ...]
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in self.channels:
            x = x.reshape(*x.shape[:3], -1)
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2)(x))
        x = x.reshape(len(x), -1)
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


def _uniform_init(module: _Classifier, key: jax.Array, x: jax.Array) -> Any:
    """Weights and biases uniform in ±1/√fan_in, as in PyTorch, on which the published results rest."""
    shapes = jax.eval_shape(module.init, key, x)["params"]
    flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))
    layers = unravel(jax.random.uniform(key, flat.shape, flat.dtype, -1, 1))  # one draw compiles much sooner
    for layer in layers.values():
        bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
        layer.update(kernel=bound * layer["kernel"], bias=bound * layer["bias"])
    return {"params": layers}


def make_network(settings: Settings, outputs: int, own: Callable[[int], Any] | None) -> Network:
    """`own(outputs)`, which is a `Network` or a linen module, or else the network that `settings` names."""
    if own is None:
        module = _Classifier((16, 32) if settings.network == "cnn" else (), (*settings.hidden, outputs))
        return Network(functools.partial(_uniform_init, module), module.apply)
    made = own(outputs)
    if isinstance(made, Network):
        return made

    def init(key: jax.Array, x: jax.Array) -> Any:
        variables = made.init(key, x)
        if others := sorted(set(variables) - {"params"}):
            raise ValueError(
                f"The runner keeps parameters only, but the network also has {others}. "
                "Use LayerNorm or GroupNorm in the place of BatchNorm."
            )
        return variables

    return Network(init, made.apply)


def select_head(network: Network, heads: int, width: int) -> Callable[..., jax.Array]:
    """`apply(params, inputs, (task, key))` -> the logits [B, width] of the task's head, among all heads'."""

    def apply(params: Any, x: jax.Array, context: tuple[jax.Array, jax.Array | None]) -> jax.Array:
        task, key = context
        logits = (
            network.train(params, x, key) if network.train and key is not None else network.apply(params, x)
        )
        if logits.shape != (len(x), heads * width):
            raise ValueError(f"The network gave logits {logits.shape}, not {(len(x), heads * width)}.")
        if heads == 1:
            return logits
        chosen = jax.nn.one_hot(task, heads, dtype=bool)[..., None]
        return jnp.where(chosen, logits.reshape(len(x), heads, width), 0).sum(1)

    return apply
