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
from natgrad import inference
from natgrad.continual.reports.style import figure, save_figure
from natgrad.data.datasets import load_dataset
from natgrad.likelihoods import Categorical

ROWS, STEPS, BATCH = 10_000, 4_000, 128


def trained_logits(data_dir: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Test logits and labels of a 784-128-10 ReLU network, trained on the first `ROWS` of Fashion-MNIST."""
    data = load_dataset("fashion-mnist", data_dir=data_dir)
    x, y = jax.device_put((data.train_x[:ROWS].reshape(ROWS, -1), data.train_y[:ROWS]))
    net = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])
    model, tx = natgrad.Model(net.apply, Categorical()), optax.adam(optax.linear_schedule(3e-3, 0, STEPS))

    def step(carry: tuple, rows: jax.Array) -> tuple:
        updates, state = tx.update(jax.grad(model.loss)(carry[0], (x[rows], y[rows])), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    params = net.init(jax.random.key(0), x[:1])
    order = np.random.default_rng(0).integers(ROWS, size=(STEPS, BATCH))
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), order)
    return np.asarray(net.apply(params, data.test_x.reshape(len(data.test_x), -1)), float), data.test_y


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


def main(*, cifar: Path, data_dir: Path | None = None) -> None:
    """Write results/inference/calibration.json and its figure.

    Args:
        cifar: An .npz of CIFAR-10 test `probabilities` and `labels`, from p-lambda/verified_calibration.
        data_dir: A folder with Fashion-MNIST's files, in place of a download.
    """
    with np.load(cifar) as saved:
        sources = {"CIFAR-10, VGG": (np.log(saved["probabilities"].astype(float)), saved["labels"])}
    sources["Fashion-MNIST, 784-128-10"] = trained_logits(data_dir)
    record = {"training": {"rows": ROWS, "steps": STEPS, "batch": BATCH}}
    with figure(2, 2, size=(6.6, 5.0), height_ratios=(5, 3), sharey="row") as (fig, axes):
        for (top, bottom), (name, data) in zip(axes.T, sources.items(), strict=True):
            record[name] = study(*data, top, bottom)
            top.set(title=name)
            top.legend(loc="upper left")
            bottom.legend(loc="upper left")
        write_record("calibration", record)
        save_figure(fig, RESULTS / "calibration.png")


if __name__ == "__main__":
    tyro.cli(main)
