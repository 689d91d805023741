"""The ReLU classifier that these experiments share, its training by Adam, and its data."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import optax

import natgrad
from natgrad.data.datasets import load_dataset
from natgrad.likelihoods import Categorical

Params = list[dict[str, jax.Array]]
Data = tuple[np.ndarray, np.ndarray]
BATCH = 128


def logits(params: Params, x: jax.Array) -> jax.Array:
    x = x.reshape(len(x), -1)
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


MODEL = natgrad.Model(logits, Categorical())


def images(name: str, folder: Path | None) -> tuple[Data, Data]:
    """The training and the test images with their labels."""
    data = load_dataset(name, data_dir=folder)
    return (data.train_x, data.train_y), (data.test_x, data.test_y)


def rows(data: Data, index: slice | np.ndarray) -> Data:
    return data[0][index], data[1][index]


def initial(seed: int, data: Data, hidden: Sequence[int]) -> Params:
    """LeCun-normal weights for ten classes."""
    rng = np.random.default_rng(seed)
    return [
        {"w": np.float32(rng.normal(size=(m, n)) / m**0.5), "b": np.zeros(n, np.float32)}
        for m, n in itertools.pairwise([data[0][0].size, *hidden, 10])
    ]


@functools.partial(jax.jit, static_argnames="steps")
def trained(params: Params, data: Data, seed: int, *, steps: int, rate: float, decay: float = 0.0) -> Params:
    """Adam on loss + decay/2·‖θ‖², in random batches, at a rate that falls linearly to zero."""
    tx = optax.chain(optax.add_decayed_weights(decay), optax.adam(lambda step: rate * (1 - step / steps)))

    def step(carry: tuple, index: jax.Array) -> tuple:
        params, state = carry
        updates, state = tx.update(jax.grad(MODEL.loss)(params, rows(data, index)), state, params)
        return (optax.apply_updates(params, updates), state), None

    order = jax.random.randint(jax.random.key(seed), (steps, BATCH), 0, len(data[0]))
    return jax.lax.scan(step, (params, tx.init(params)), order)[0][0]


def accuracy(params: Params, data: Data) -> float:
    return float(np.mean(np.argmax(jax.jit(logits)(params, data[0]), 1) == data[1]))
