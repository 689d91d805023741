"""The runner's own networks: an MLP, a small CNN and a ResNet."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from natgrad.continual.networks import linen
from natgrad.continual.networks.network import BoundNetwork, Network
from natgrad.continual.settings import Settings


class Classifier(nn.Module):
    """Convolutions of stride 2, if any, and then dense layers."""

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


def _normalised(x: jax.Array, channels: int, size: int, stride: int, train: bool) -> jax.Array:
    x = nn.Conv(channels, (size, size), stride, padding=size // 2, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions beside a shortcut, which is a 1×1 convolution where the shape changes."""

    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.relu(_normalised(x, self.channels, 3, self.stride, train))
        y = _normalised(y, self.channels, 3, 1, train)
        if x.shape != y.shape:
            x = _normalised(x, self.channels, 1, self.stride, train)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """A ResNet for small images: a 3×3 stem, stages that each halve the image after the first, and a mean."""

    channels: tuple[int, ...]
    blocks: int
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(_normalised(x.reshape(*x.shape[:3], -1), self.channels[0], 3, 1, train))
        for stage, channels in enumerate(self.channels):
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                x = ResidualBlock(channels, stride, name=f"Block_{stage * self.blocks + block}")(x, train)
        return nn.Dense(self.outputs)(x.mean((1, 2)))


def _uniform_init(module: nn.Module, key: jax.Array, x: jax.Array, **options: Any) -> Any:
    """Weights and biases uniform in ±1/√fan_in, as in PyTorch, on which the published results rest."""
    shapes = jax.eval_shape(functools.partial(module.init, **options), key, x)
    flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, shapes["params"]))
    drawn = unravel(jax.random.uniform(key, flat.shape, flat.dtype, -1, 1))  # one draw compiles much sooner

    def scaled(layer: dict[str, Any]) -> dict[str, Any]:
        if "kernel" in layer:
            bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
            return {name: bound * leaf for name, leaf in layer.items()}
        if {"scale", "var"} & set(layer):  # BatchNorm starts as the identity
            return {name: jnp.full_like(leaf, name in ("scale", "var")) for name, leaf in layer.items()}
        return {name: scaled(inner) for name, inner in layer.items()}

    return scaled(shapes | {"params": drawn})


def built_in(settings: Settings, outputs: int, example: Any) -> BoundNetwork:
    """The network that `settings` names."""
    if settings.network != "resnet":
        channels = (settings.channels or (16, 32)) if settings.network == "cnn" else ()
        module = Classifier(channels, (*settings.hidden, outputs))
        return linen.from_functions(Network(functools.partial(_uniform_init, module), module.apply), example)
    resnet = ResNet(settings.channels or (16, 32, 64), settings.blocks or 3, outputs)
    start = Network(functools.partial(_uniform_init, resnet, train=False), resnet.apply)
    return linen.from_module(resnet, example)._replace(init=linen.from_functions(start, example).init)
