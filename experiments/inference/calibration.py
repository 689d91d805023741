"""Before and after temperature scaling: a VGG's CIFAR-10 predictions, and a network trained here."""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import tyro
from scipy import special

import natgrad
from experiments.common import RESULTS, write_record
from experiments.inference.networks import Data, images, rows
from natgrad import inference
from natgrad.continual.reports.style import figure, save_figure
from natgrad.likelihoods import Categorical

ROWS, STEPS, BATCH = 10_000, 4_000, 128


def trained_logits(train: Data, test: Data, steps: int = STEPS) -> tuple[np.ndarray, np.ndarray]:
    """Test logits and labels of a 784-128-10 ReLU network, trained by Adam with no regulariser."""
    x, y = jax.device_put((train[0].reshape(len(train[0]), -1), train[1]))
    net = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])
    model, tx = natgrad.Model(net.apply, Categorical()), optax.adam(optax.linear_schedule(3e-3, 0, steps))

    def step(carry: tuple, index: jax.Array) -> tuple:
        updates, state = tx.update(jax.grad(model.loss)(carry[0], (x[index], y[index])), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    params = net.init(jax.random.key(0), x[:1])
    order = np.random.default_rng(0).integers(len(x), size=(steps, BATCH))
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), order)
    return np.asarray(net.apply(params, test[0].reshape(len(test[0]), -1)), float), test[1]


def study(logits: np.ndarray, labels: np.ndarray, top: object, bottom: object) -> dict:
    """Fit on the first half; score and draw the second."""
    half = len(labels) // 2
    fit = natgrad.fit_temperature(logits[:half], labels[:half])
    logits, labels = logits[half:], labels[half:]
    order = np.argsort(-logits, axis=1)  # the transform is most telling with the likeliest class first
    ranked, ranks = np.take_along_axis(logits, order, 1), (order == labels[:, None]).argmax(1)
    result = {"temperature": fit.temperature, "fitted_rows": half, "held_out_rows": len(labels)}
    for i, (stage, t) in enumerate({"before": 1.0, "after": fit.temperature}.items()):
        p = special.softmax(logits / t, axis=1)
        result[stage] = {
            "accuracy": np.mean(p.argmax(1) == labels),
            "log_loss": -np.log(p[np.arange(len(labels)), labels]).mean(),
            "brier": inference.brier_score(p, labels),
            "ece": inference.expected_calibration_error(p, labels),
        }
        label = f"{stage.title()}: T = {t:.2f}, ECE {result[stage]['ece']:.3f}"
        inference.reliability_diagram(p, labels, ax=top, label=label, color=f"C{1 - i}")
        values = inference.pit_values(Categorical(), ranked / t, ranks, key=jax.random.key(0))
        inference.pit_histogram(values, ax=bottom, label=stage.title(), color=f"C{1 - i}")
    return result


def compare(sources: dict[str, tuple[np.ndarray, np.ndarray]], out: Path) -> dict:
    """One column of the figure for each pair of logits and labels."""
    record = {"training": {"rows": ROWS, "steps": STEPS, "batch": BATCH}}
    with figure(2, 2, size=(6.6, 5.0), height_ratios=(5, 3), sharey="row") as (fig, axes):
        for (top, bottom), (name, data) in zip(axes.T, sources.items(), strict=True):
            record[name] = study(*data, top, bottom)
            top.set(title=name)
            top.legend(loc="upper left")
            bottom.legend(loc="upper left")
        write_record("calibration", record, directory=out)
        save_figure(fig, out / "calibration.png")
    return record


def main(*, cifar: Path, data_dir: Path | None = None, out: Path = RESULTS / "inference") -> None:
    """Write calibration.json and its figure.

    Args:
        cifar: An .npz of CIFAR-10 test `probabilities` and `labels`, from p-lambda/verified_calibration.
        data_dir: A folder with Fashion-MNIST's files, in place of a download.
        out: The folder of the record.
    """
    with np.load(cifar) as saved:
        sources = {"CIFAR-10, VGG": (np.log(saved["probabilities"].astype(float)), saved["labels"])}
    train, test = images("fashion-mnist", data_dir)
    sources["Fashion-MNIST, 784-128-10"] = trained_logits(rows(train, slice(ROWS)), test)
    compare(sources, out)


if __name__ == "__main__":
    tyro.cli(main)
