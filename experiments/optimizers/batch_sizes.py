"""Held-out loss and accuracy of both optimizers across batch sizes, beside tuned Adam.

A 196-128-128-10 ReLU network learns Fashion-MNIST, pooled to 14×14. `kfac` and `natural_gradient` keep their
defaults, with a linear decay. Adam's rate is chosen for each batch size, on the validation loss of seed 0.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tyro
from jax import Array

import natgrad
from experiments.common import RESULTS, read_record, write_record
from experiments.optimizers import networks
from experiments.optimizers.optimizers import warm_and_decay
from experiments.optimizers.tuning import best_rate
from natgrad.data.datasets import load_dataset
from natgrad.likelihoods import Categorical

OPTIMIZERS = ("adam", "kfac", "natural_gradient")
WIDTHS = (196, 128, 128, 10)
FIRST_ADAM_RATE = 0.016
Splits = dict[str, tuple[Array, Array]]


def logits(layers: Any, x: Array) -> Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(networks.dense(layer, x))
    return networks.dense(layers[-1], x)


MODEL = natgrad.Model(logits, Categorical())


def pooled_splits(folder: Path | None) -> Splits:
    """The last twelfth of the training images validates."""
    data = load_dataset("fashion-mnist", data_dir=folder)
    train, test = (
        x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196) for x in (data.train_x, data.test_x)
    )
    cut = len(train) * 11 // 12
    splits = {
        "train": (train[:cut], data.train_y[:cut]),
        "validation": (train[cut:], data.train_y[cut:]),
        "test": (test, data.test_y),
    }
    return jax.device_put(splits)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def trained(
    optimizer: str, size: int, steps: int, splits: Splits, seed: int, rate: float
) -> dict[str, Array]:
    """The held-out figures after a run whose peak learning rate is `rate`."""
    (x, y), (init_key, key) = splits["train"], jax.random.split(jax.random.key(seed))
    if optimizer == "adam":
        tx = optax.with_extra_args_support(optax.adam(functools.partial(warm_and_decay, rate, steps)))
    else:
        tx = getattr(natgrad, optimizer)(MODEL, (x[:size], y[:size]), lambda step: rate * (1 - step / steps))

    def step(index: Array, carry: Any) -> Any:
        (params, state), rows = carry, jax.random.randint(jax.random.fold_in(key, index), (size,), 0, len(x))
        batch = x[rows], y[rows]
        updates, state = tx.update(jax.grad(MODEL.loss)(params, batch), state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    params = networks.init_mlp(init_key, WIDTHS)
    params, _ = jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))
    images, labels = splits["test"]
    return {
        "validation_loss": MODEL.loss(params, splits["validation"]),
        "test_loss": MODEL.loss(params, splits["test"]),
        "test_accuracy": (logits(params, images).argmax(1) == labels).mean(),
    }


def runs_of(optimizer: str, size: int, steps: int, splits: Splits, seeds: int) -> list[dict[str, Any]]:
    @functools.cache
    def figures(seed: int, rate: float) -> dict[str, float]:
        return {
            name: round(float(x), 4)
            for name, x in trained(optimizer, size, steps, splits, seed, rate).items()
        }

    rate = 1.0
    if optimizer == "adam":
        rate = best_rate(lambda x: figures(0, x)["validation_loss"], FIRST_ADAM_RATE)
    run = {"optimizer": optimizer, "batch_size": size, "rate": rate}
    return [run | {"seed": seed} | figures(seed, rate) for seed in range(seeds)]


def table(runs: list[dict[str, Any]]) -> str:
    """The means over the seeds, in Markdown."""

    def cell(optimizer: str, size: int) -> str:
        own = [run for run in runs if (run["optimizer"], run["batch_size"]) == (optimizer, size)]
        if not own:
            return ""
        loss, accuracy = (np.mean([run[name] for run in own]) for name in ("test_loss", "test_accuracy"))
        return f"{loss:.3f}, {accuracy:.1%}"

    sizes = sorted({run["batch_size"] for run in runs})
    rows = [f"| {size:,} | {' | '.join(cell(name, size) for name in OPTIMIZERS)} |" for size in sizes]
    return "\n".join(["| batch size | Adam | `kfac` | `natural_gradient` |", "|--:|--:|--:|--:|", *rows])


def main(
    sizes: tuple[int, ...] = (32, 255, 256, 512, 1024),
    steps: int = 500,
    seeds: int = 3,
    optimizers: tuple[str, ...] = OPTIMIZERS,
    fashion_mnist: Path | None = None,
    out: Path = RESULTS / "optimizers",
) -> None:
    """Write the record batch_sizes.json, and print its table.

    Args:
        optimizers: Those to run. The others keep the rows that the record has for these sizes and steps.
        fashion_mnist: A folder of Fashion-MNIST's IDX files; without it they are downloaded.
        out: The folder of the record.
    """
    splits, record = pooled_splits(fashion_mnist), read_record("batch_sizes", directory=out)
    runs = record["runs"] if record and record["steps"] == steps else []
    runs = [run for run in runs if run["optimizer"] not in optimizers and run["batch_size"] in sizes]
    for optimizer in optimizers:
        for size in sizes:
            runs += runs_of(optimizer, size, steps, splits, seeds)
            print(optimizer, size, *(run["test_loss"] for run in runs[-seeds:]), flush=True)
    write_record("batch_sizes", {"steps": steps, "runs": runs}, directory=out)
    print(table(runs))


if __name__ == "__main__":
    tyro.cli(main)
