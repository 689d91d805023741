"""The three ten-class networks that `speed` times, in plain JAX, with random weights and inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

CLASSES = 10
WORDS, LENGTH, WIDTH, HEADS, DEPTH = 256, 32, 64, 4, 2

Params = dict[str, dict[str, Any]]


def dense(p: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ p["w"] + p["b"]


def mlp(p: Params, x: jax.Array) -> jax.Array:
    return dense(p["last"], jax.nn.relu(dense(p["second"], jax.nn.relu(dense(p["first"], x)))))


def cnn(p: Params, x: jax.Array) -> jax.Array:
    for name in ("first", "second"):
        x = jax.lax.conv_general_dilated(
            x, p[name]["w"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + p[name]["b"])
        rows, height, width, channels = x.shape
        x = x.reshape(rows, height // 2, 2, width // 2, 2, channels).mean((2, 4))
    x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)  # PyTorch's order, so that both share one matrix
    return dense(p["last"], jax.nn.relu(dense(p["third"], x)))


def transformer(p: Params, ids: jax.Array) -> jax.Array:
    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * p[name]["scale"]

    x = p["words"]["table"][ids] + p["positions"]["table"][jnp.arange(LENGTH)]
    for i in range(DEPTH):
        qkv = dense(p[f"qkv{i}"], norm(f"before{i}", x)).reshape(len(x), LENGTH, 3, HEADS, -1)
        x += dense(p[f"out{i}"], jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2)).reshape(x.shape))
        x += dense(p[f"down{i}"], jax.nn.relu(dense(p[f"up{i}"], norm(f"after{i}", x))))
    return dense(p["last"], x.mean(1))


class Network(NamedTuple):
    title: str
    apply: Callable[[Params, jax.Array], jax.Array]
    kernels: dict[str, tuple[int, ...]]
    input_shape: tuple[int, ...]
    examples: int


_BLOCK = {
    "qkv": (WIDTH, 3 * WIDTH),
    "out": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}
NETWORKS = {
    "mlp": Network(
        "MLP 784-400-400-10",
        mlp,
        {"first": (784, 400), "second": (400, 400), "last": (400, CLASSES)},
        (784,),
        2048,
    ),
    "cnn": Network(
        "CNN, 4 layers",
        cnn,
        {"first": (3, 3, 1, 16), "second": (3, 3, 16, 32), "third": (32 * 7 * 7, 64), "last": (64, CLASSES)},
        (28, 28, 1),
        256,
    ),
    "transformer": Network(
        "Transformer, 2 blocks",
        transformer,
        {f"{name}{i}": shape for i in range(DEPTH) for name, shape in _BLOCK.items()}
        | {"last": (WIDTH, CLASSES)},
        (LENGTH,),
        128,
    ),
}


def draw(name: str, examples: int) -> tuple[Params, np.ndarray, np.ndarray]:
    """Parameters, inputs and labels, as float32 and int32 numpy arrays."""
    network, rng = NETWORKS[name], np.random.default_rng(0)

    def normal(shape: tuple[int, ...], scale: float) -> np.ndarray:
        return rng.normal(0, scale, shape).astype(np.float32)

    params: Params = {
        layer: {"w": normal(shape, np.prod(shape[:-1]) ** -0.5), "b": normal(shape[-1:], 0.1)}
        for layer, shape in network.kernels.items()
    }
    shape = (examples, *network.input_shape)
    if name == "transformer":
        params["words"] = {"table": normal((WORDS, WIDTH), 1)}
        params["positions"] = {"table": normal((LENGTH, WIDTH), 1)}
        for i in range(DEPTH):
            params |= {f"{norm}{i}": {"scale": 1 + normal((WIDTH,), 0.1)} for norm in ("before", "after")}
        inputs = rng.integers(WORDS, size=shape, dtype=np.int32)
    else:
        inputs = rng.random(shape, np.float32)
    return params, inputs, rng.integers(CLASSES, size=examples, dtype=np.int32)
