"""The benchmark's networks, in plain JAX. Weights are LeCun-normal and biases zero."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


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


def convolve(x: Array, kernel: Array, stride: int, padding: str) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def init_cnn(key: Array, channels: tuple[int, int], hidden: int) -> Any:
    first, second = channels
    shapes = [(5, 5, 1, first), (4, 4, first, second), (25 * second, hidden), (hidden, 10)]
    *body, head = (init_layer(jax.random.fold_in(key, i), *shape) for i, shape in enumerate(shapes))
    return {"body": body, "head": head}


def cnn(params: Any, x: Array) -> Array:
    """Images [B, 28, 28, 1] to logits [B, 10]: two convolutions of stride 2, two dense layers, ReLU."""
    *convolutions, hidden = params["body"]
    for layer in convolutions:
        x = jax.nn.relu(convolve(x, layer["w"], 2, "VALID") + layer["b"])
    return dense(params["head"], jax.nn.relu(dense(hidden, x.reshape(len(x), -1))))


def init_resnet(key: Array) -> Any:
    keys = iter(jax.random.split(key, 11))

    def unit(*shape: int) -> dict[str, Array]:
        return init_layer(next(keys), *shape) | {"scale": jnp.ones(shape[-1])}

    def block(before: int, after: int) -> Any:
        skip = {"skip": unit(1, 1, before, after)} if before != after else {}
        return {"first": unit(3, 3, before, after), "second": unit(3, 3, after, after), **skip}

    blocks = [block(*widths) for widths in pairwise((16, 16, 32, 64))]
    return {"stem": unit(3, 3, 1, 16), "blocks": blocks, "head": init_layer(next(keys), 64, 10)}


def resnet(params: Any, x: Array) -> Array:
    """Images [B, 28, 28, 1] to logits [B, 10]: a ResNet-8 whose BatchNorm reads the batch's statistics."""

    def unit(layer: Any, x: Array, stride: int) -> Array:
        x = convolve(x, layer["w"], stride, "SAME")
        return jax.nn.standardize(x, (0, 1, 2)) * layer["scale"] + layer["b"]

    x = jax.nn.relu(unit(params["stem"], x, 2))
    for block in params["blocks"]:
        stride, skip = (2, unit(block["skip"], x, 2)) if "skip" in block else (1, x)
        x = jax.nn.relu(skip + unit(block["second"], jax.nn.relu(unit(block["first"], x, stride)), 1))
    return dense(params["head"], x.mean((1, 2)))


def init_blocks(key: Array, width: int, depth: int) -> list[Any]:
    keys = iter(jax.random.split(key, 4 * depth))
    shapes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    return [
        {name: init_layer(next(keys), m * width, n * width) for name, (m, n) in shapes.items()}
        for _ in range(depth)
    ]


def attention(
    block: Any, x: Array, head_width: int, *, causal: bool, encode: Callable[[Array], Array] = lambda x: x
) -> Array:
    """Self-attention on [B, T, D]. Queries and keys pass through `encode`."""
    size, length, _ = x.shape
    q, k, v = dense(block["qkv"], x).reshape(size, length, 3, -1, head_width).transpose(2, 0, 3, 1, 4)
    scores = encode(q) @ encode(k).mT / head_width**0.5
    if causal:
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e9)
    return dense(block["mix"], (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape))


def init_transformer(key: Array, vocabulary: int, width: int, depth: int, length: int | None = None) -> Any:
    """With a `length`, there is a table of positions."""
    keys = jax.random.split(key, 4)
    return {
        "tokens": jax.random.normal(keys[0], (vocabulary, width)),
        "blocks": init_blocks(keys[1], width, depth),
        "head": init_layer(keys[2], width, vocabulary),
    } | ({"positions": jax.random.normal(keys[3], (length, width))} if length else {})


def transformer(params: Any, tokens: Array) -> Array:
    """Characters [B, T] to logits [B, T, V]: learned positions, layer norms of fixed scale, ReLU."""
    x = params["tokens"][tokens] + params["positions"]
    for block in params["blocks"]:
        x += attention(block, jax.nn.standardize(x), 32, causal=True)
        x += dense(block["down"], jax.nn.relu(dense(block["up"], jax.nn.standardize(x))))
    return dense(params["head"], jax.nn.standardize(x))


def rotary_transformer(params: Any, tokens: Array) -> Array:
    """The same with rotary positions, RMS norms of fixed scale (on queries and keys too) and GELU."""

    def norm(x: Array) -> Array:
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    def rotated(x: Array) -> Array:
        angles = np.outer(np.arange(x.shape[-2]), np.geomspace(1, 1e-4, x.shape[-1] // 2))
        cos, sin = (f(angles).astype(x.dtype)[None, None] for f in (np.cos, np.sin))
        first, second = jnp.split(norm(x), 2, -1)
        return jnp.concatenate([cos * first - sin * second, sin * first + cos * second], -1)

    x = params["tokens"][tokens]
    for block in params["blocks"]:
        x += attention(block, norm(x), 64, causal=True, encode=rotated)
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(x))))
    return dense(params["head"], norm(x))


def init_vision_transformer(key: Array, width: int = 64, depth: int = 3) -> Any:
    keys = jax.random.split(key, 4)
    return {
        "patches": init_layer(keys[0], 49, width),
        "positions": 0.02 * jax.random.normal(keys[1], (16, width)),
        "blocks": init_blocks(keys[2], width, depth),
        "norms": [{"scale": jnp.ones(width), "b": jnp.zeros(width)} for _ in range(2 * depth + 1)],
        "head": init_layer(keys[3], width, 10),
    }


def vision_transformer(params: Any, x: Array) -> Array:
    """Images [B, 28, 28, 1] to logits [B, 10]: 16 patches of 7×7, learned layer norms, GELU, mean pooling."""
    norms = iter(params["norms"])

    def norm(x: Array) -> Array:
        layer = next(norms)
        return jax.nn.standardize(x) * layer["scale"] + layer["b"]

    patches = x.reshape(len(x), 4, 7, 4, 7).swapaxes(2, 3).reshape(len(x), 16, 49)
    x = dense(params["patches"], patches) + params["positions"]
    for block in params["blocks"]:
        x += attention(block, norm(x), 16, causal=False)
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(x))))
    return dense(params["head"], norm(x).mean(1))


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
