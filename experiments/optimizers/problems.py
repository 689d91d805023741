"""The problems. The seed sets the initial weights; the data is the same for every seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import natgrad
from experiments.optimizers import networks
from natgrad.data.datasets import load_dataset
from natgrad.likelihoods import Bernoulli, Categorical, Gaussian

Rows = tuple[Any, ...]  # inputs, targets and, for text, a weight for each token
HELD_OUT_IMAGES = 5000  # to validate on, and as many to test on
HELD_OUT_CHARACTERS = 16384


@dataclass(frozen=True)
class Data:
    """Where the data is."""

    mnist: Path | None = None
    """A folder of MNIST's IDX files; without it they are downloaded."""
    fashion_mnist: Path | None = None
    """A folder of Fashion-MNIST's IDX files; without it they are downloaded."""
    text: Path | None = None
    """The transformers' text: Tiny Shakespeare, from karpathy/char-rnn."""


class Plan(NamedTuple):
    """What differs between the runs of one compiled optimizer. The last two are Muon's and SOAP's."""

    key: Array
    steps: Any
    rate: Any
    momentum: Any = 0.0
    adam_rate: Any = 0.0


@dataclass(frozen=True)
class Problem:
    model: natgrad.Model
    init: Callable[[Array], Any]  # key -> parameters
    data: Any  # what `draw` reads: an argument of the compiled loop, not a constant in it
    draw: Callable[[Any, Array], Rows]  # (data, key) -> a training batch
    splits: dict[str, Rows]  # batches to evaluate on, stacked on a first axis
    measure: Callable[[Any, Rows], dict[str, Array]]  # (params, batch) -> loss and error
    l2: float = 0.0

    def penalty(self, params: Any) -> Any:
        """l2/2 · ‖θ‖²."""
        return self.l2 and self.l2 / 2 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))

    def objective(self, params: Any, batch: Rows) -> Array:
        return self.model.loss(params, batch) + self.penalty(params)


def autoencoder(full_size: bool, data: Data) -> Problem:
    """The deep autoencoder on MNIST. The error is squared error, summed over pixels."""
    widths, size = ((784, 1000, 500, 250, 30), 1024) if full_size else ((196, 128, 96, 64, 16), 256)
    mnist = load_dataset("mnist", data_dir=data.mnist)

    def pixels(x: np.ndarray) -> np.ndarray:
        if not full_size:
            x = (x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]) / 4
        return x.reshape(len(x), -1)

    def draw(images: Array, key: Array) -> Rows:
        x = images[jax.random.randint(key, (size,), 0, len(images))]
        return x, x

    def measure(params: Any, batch: Rows) -> dict[str, Array]:
        squares = (jax.nn.sigmoid(model.outputs(params, batch)) - batch[1]) ** 2
        return {"loss": model.loss(params, batch), "error": squares.sum(-1).mean()}

    def init(key: Array) -> Any:
        first, second = jax.random.split(key)
        return {
            "encoder": networks.init_mlp(first, widths),
            "decoder": networks.init_mlp(second, widths[::-1]),
        }

    model = natgrad.Model(networks.autoencoder, Bernoulli())
    train, test = pixels(mnist.train_x), pixels(mnist.test_x)
    splits = {"train": _stack(train[::6], train[::6], 250), "test": _stack(test, test, 250)}
    return Problem(model, init, train, draw, splits, measure, l2=1e-5)


def cnn(full_size: bool, data: Data) -> Problem:
    channels, hidden, size = ((128, 64), 512, 1024) if full_size else ((32, 32), 128, 128)
    return _images(networks.cnn, partial(networks.init_cnn, channels=channels, hidden=hidden), size, data)


def resnet(full_size: bool, data: Data) -> Problem:
    return _images(networks.resnet, networks.init_resnet, 512 if full_size else 64, data)


def vit(full_size: bool, data: Data) -> Problem:
    return _images(
        networks.vision_transformer, networks.init_vision_transformer, 512 if full_size else 64, data
    )


def _images(apply: Callable, init: Callable, size: int, data: Data) -> Problem:
    """Fashion-MNIST. Training images move by up to a pixel each way, or a long run would overfit."""
    fashion = load_dataset("fashion-mnist", data_dir=data.fashion_mnist)

    def draw(train: Rows, key: Array) -> Rows:
        images, labels = train
        first, second = jax.random.split(key)
        rows = jax.random.randint(first, (size,), 0, len(images))
        corners = jax.random.randint(second, (2, size), 0, 3)
        crop = jax.vmap(lambda row, i, j: jax.lax.dynamic_slice(images[row], (i, j), (28, 28)))
        return crop(rows, *corners)[..., None], labels[rows]

    model = natgrad.Model(apply, Categorical())
    x, y = fashion.train_x, fashion.train_y
    cut = len(x) - HELD_OUT_IMAGES
    splits = {
        "validation": _stack(x[cut:, ..., None], y[cut:], 250),
        "test": _stack(fashion.test_x[:HELD_OUT_IMAGES, ..., None], fashion.test_y[:HELD_OUT_IMAGES], 250),
    }
    train = np.pad(x[:cut], ((0, 0), (1, 1), (1, 1))), y[:cut]
    return Problem(model, init, train, draw, splits, _classified(model))


def transformer(full_size: bool, data: Data) -> Problem:
    size, length = (64, 128) if full_size else (32, 32)
    init = partial(networks.init_transformer, width=128, depth=2, length=length)
    return _text(networks.transformer, init, size, length, data)


def wide_transformer(full_size: bool, data: Data) -> Problem:
    size, length = (32, 256) if full_size else (16, 32)
    return rotary(256, 4, size, length, data)


def rotary(
    width: int, depth: int, size: int, length: int, data: Data, held_out: int = HELD_OUT_CHARACTERS
) -> Problem:
    init = partial(networks.init_transformer, width=width, depth=depth)
    return _text(networks.rotary_transformer, init, size, length, data, held_out)


def bigrams(full_size: bool, data: Data) -> Problem:
    """The next character from the last one alone. It checks the benchmark in seconds."""

    def init(key: Array, vocabulary: int) -> Any:
        return {
            "table": jax.random.normal(key, (vocabulary, 4)),
            "head": networks.init_layer(key, 4, vocabulary),
        }

    return _text(lambda params, x: networks.dense(params["head"], params["table"][x]), init, 4, 8, data)


def _text(
    apply: Callable, init: Callable, size: int, length: int, data: Data, held_out: int = HELD_OUT_CHARACTERS
) -> Problem:
    """The next character of a text, whose first 90% trains, next 5% validates and last 5% tests.

    Weights of one for each token make the loss a mean over characters.
    """
    if data.text is None:
        raise ValueError("The transformers need a text file: give --data.text.")
    alphabet, text = np.unique(np.frombuffer(data.text.read_bytes(), np.uint8), return_inverse=True)
    train, validation, test = np.split(text.astype(np.int32), [len(text) * 18 // 20, len(text) * 19 // 20])

    def draw(text: Array, key: Array) -> Rows:
        window = text[jax.random.randint(key, (size, 1), 0, len(text) - length) + jnp.arange(length + 1)]
        return window[:, :-1], window[:, 1:], jnp.ones((size, length))

    def windows(text: np.ndarray) -> Rows:
        starts = np.random.default_rng(0).permutation(np.arange(0, len(text) - length, length))
        window = text[starts[: held_out // length, None] + np.arange(length + 1)]
        x, y = _stack(window[:, :-1], window[:, 1:], min(size, len(window)))
        return x, y, np.ones(y.shape, np.float32)

    model = natgrad.Model(apply, Categorical())
    init = partial(init, vocabulary=len(alphabet))
    splits = {"validation": windows(validation), "test": windows(test)}
    return Problem(model, init, train, draw, splits, _classified(model))


def poisson(full_size: bool, data: Data) -> Problem:
    """−Δu = 2π² sin πx sin πy on the unit square. The error is ‖u − u*‖/‖u*‖, u* = sin πx sin πy."""
    width, count = (64, 2000) if full_size else (32, 400)

    def measure(params: Any, batch: Rows) -> dict[str, Array]:
        exact = jnp.sin(jnp.pi * batch[0]).prod(-1)
        error = jnp.linalg.norm(networks.solution(params, batch[0]) - exact) / jnp.linalg.norm(exact)
        # Without the Gaussian's constant, which would hide a small residual.
        return {"loss": jnp.mean(model.outputs(params, batch) ** 2) / 2, "error": error}

    model = natgrad.Model(networks.residual, Gaussian())
    rng = np.random.default_rng(0)
    train, test = ((rng.random((n, 2)), np.zeros(n)) for n in (count, 4096))
    splits = {"train": _stack(*train, count), "test": _stack(*test, 4096)}
    init = partial(networks.init_mlp, widths=(2, width, width, 1))
    return Problem(model, init, train, lambda train, _: train, splits, measure)


def logistic(full_size: bool, data: Data) -> Problem:
    """Rotated Gaussian features whose covariance has condition number 1e6; every direction has signal.

    The error is the loss minus that of the maximum-likelihood fit, which Newton's method gives.
    """
    count, width = (65536, 512) if full_size else (4096, 64)
    rng = np.random.default_rng(0)
    white = rng.standard_normal((2, count, width))
    rotation = np.linalg.qr(rng.standard_normal((width, width)))[0]
    x = white * np.geomspace(1, 1e-3, width) @ rotation
    logits = white @ rng.standard_normal((width, 1)) * 2 / width**0.5
    y = (rng.logistic(size=logits.shape) < logits).astype(float)

    design, best = np.c_[x[0], np.ones(count)], np.zeros((width + 1, 1))
    for _ in range(12):
        p = 1 / (1 + np.exp(-design @ best))
        best += np.linalg.solve(design.T @ (p * (1 - p) * design), design.T @ (y[0] - p))

    def measure(params: Any, batch: Rows) -> dict[str, Array]:
        loss = model.loss(params, batch)
        return {"loss": loss, "error": loss - model.loss({"w": best[:-1], "b": best[-1]}, batch)}

    model = natgrad.Model(networks.dense, Bernoulli())
    splits = {"train": (x[:1], y[:1]), "test": (x[1:], y[1:])}
    return Problem(
        model,
        lambda key: networks.init_layer(key, width, 1),
        (x[0], y[0]),
        lambda train, _: train,
        splits,
        measure,
    )


PROBLEMS = {
    build.__name__: build
    for build in (autoencoder, cnn, transformer, wide_transformer, resnet, vit, bigrams, poisson, logistic)
}


def _stack(x: np.ndarray, y: np.ndarray, size: int) -> Rows:
    """[N, ...] to [N // size, size, ...]."""
    count = len(x) // size
    return tuple(a[: count * size].reshape(count, size, *a.shape[1:]) for a in (x, y))


def _classified(model: natgrad.Model) -> Callable[[Any, Rows], dict[str, Array]]:
    def measure(params: Any, batch: Rows) -> dict[str, Array]:
        wrong = model.outputs(params, batch).argmax(-1) != batch[1]
        return {"loss": model.loss(params, batch), "error": wrong.mean()}

    return measure
