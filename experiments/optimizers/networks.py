"""The benchmark's networks, in plain JAX. Weights are LeCun-normal and biases zero."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

HEAD_WIDTH = 32


def init_layer(key: Array, *shape: int) -> dict[str, Array]:
    return {"w": jax.nn.initializers.lecun_normal()(key, shape), "b": jnp.zeros(shape[-1])}


def dense(layer: dict[str, Array], x: Array) -> Array:
    return x @ layer["w"] + layer["b"]


def init_mlp(key: Array, widths: Sequence[int]) -> list[dict[str, Array]]:
    return [init_layer(jax.random.fold_in(key, i), *shape) for i, shape in enumerate(pairwise(widths))]


def mlp(layers: Any, x: Array) -> Array:
    """Tanh after every layer but the last."""
    for layer in layers[:-1]:
        x = jnp.tanh(dense(layer, x))
    return dense(layers[-1], x)


def autoencoder(params: Any, x: Array) -> Array:
    """Pixels [B, D] to their logits [B, D], through a linear code layer."""
    return mlp(params["decoder"], mlp(params["encoder"], x))


def init_cnn(key: Array, channels: tuple[int, int], hidden: int) -> Any:
    first, second = channels
    shapes = [(5, 5, 1, first), (4, 4, first, second), (25 * second, hidden), (hidden, 10)]
    return [init_layer(jax.random.fold_in(key, i), *shape) for i, shape in enumerate(shapes)]


def cnn(layers: Any, x: Array) -> Array:
    """Images [B, 28, 28, 1] to logits [B, 10]: two convolutions of stride 2, two dense layers, ReLU."""
    for layer in layers[:2]:
        x = jax.lax.conv_general_dilated(
            x, layer["w"], (2, 2), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + layer["b"])
    return dense(layers[3], jax.nn.relu(dense(layers[2], x.reshape(len(x), -1))))


def init_transformer(key: Array, vocabulary: int, length: int, width: int) -> Any:
    keys = iter(jax.random.split(key, 11))
    shapes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {
        "tokens": jax.random.normal(next(keys), (vocabulary, width)),
        "positions": jax.random.normal(next(keys), (length, width)),
        "blocks": [
            {name: init_layer(next(keys), m * width, n * width) for name, (m, n) in shapes.items()}
            for _ in range(2)
        ],
        "head": init_layer(next(keys), width, vocabulary),
    }


def transformer(params: Any, tokens: Array) -> Array:
    """Characters [B, T] to logits [B, T, V]. Causal; each branch starts with a layer norm of fixed scale."""
    size, length = tokens.shape
    x = params["tokens"][tokens] + params["positions"]
    for block in params["blocks"]:
        qkv = dense(block["qkv"], jax.nn.standardize(x)).reshape(size, length, 3, -1, HEAD_WIDTH)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        scores = jnp.where(jnp.tri(length, dtype=bool), q @ k.mT / HEAD_WIDTH**0.5, -1e9)
        x += dense(block["mix"], (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape))
        x += dense(block["down"], jax.nn.relu(dense(block["up"], jax.nn.standardize(x))))
    return dense(params["head"], jax.nn.standardize(x))


def solution(layers: Any, points: Array) -> Array:
    """u [B] at points [B, 2]: a network times 16·x(1−x)y(1−y), which is zero on the square's edge."""
    x, y = points[:, 0], points[:, 1]
    return 16 * x * (1 - x) * y * (1 - y) * mlp(layers, points)[:, 0]


def residual(layers: Any, points: Array) -> Array:
    """Δu + 2π² sin πx sin πy, of shape [B], at points [B, 2]."""

    def second_derivative(axis: int) -> Array:
        along = jnp.zeros_like(points).at[:, axis].set(1)

        def slope(at: Array) -> Array:
            return jax.jvp(lambda p: solution(layers, p), (at,), (along,))[1]

        return jax.jvp(slope, (points,), (along,))[1]

    return second_derivative(0) + second_derivative(1) + 2 * jnp.pi**2 * jnp.sin(jnp.pi * points).prod(-1)
