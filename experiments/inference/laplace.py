"""A Fashion-MNIST classifier's Laplace posterior beside temperature scaling, with MNIST as foreign data."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from scipy import special
from sklearn.metrics import roc_auc_score

import natgrad
from experiments.common import RESULTS, write_record
from experiments.inference.networks import MODEL, Data, Params, images, initial, logits, rows, trained
from natgrad import inference
from natgrad.continual.reports.style import COLORS, figure, save_figure

RATE, DECAY = 2e-3, 1e-4
PRIORS = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
MEASURES = {"loss": "Held-out loss", "ece": "Calibration error", "auroc": "AUROC, digits as foreign"}
Predict = Callable[[np.ndarray], np.ndarray]


def log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log(np.float64(probabilities[np.arange(len(labels)), labels])).mean())


def measure(predict: Predict, test: Data, foreign: np.ndarray) -> dict[str, float]:
    """Foreign images are told from the test set's by the entropy of the prediction."""
    own, other = np.asarray(predict(test[0])), np.asarray(predict(foreign))
    entropy = special.entr(np.vstack([own, other])).sum(1)
    return {
        "accuracy": np.mean(own.argmax(1) == test[1]),
        "loss": log_loss(own, test[1]),
        "ece": inference.expected_calibration_error(own, test[1]),
        "auroc": roc_auc_score(np.arange(len(entropy)) >= len(own), entropy),
    }


def methods(params: Params, train: Data, validation: Data, priors: tuple[float, ...]) -> tuple[dict, dict]:
    """Each method's predictions, and what was chosen for it."""

    def softened(temperature: float) -> Predict:
        return lambda x: special.softmax(np.float64(logits(params, x)) / temperature, 1)

    def probit(belief: inference.Posterior) -> Predict:
        return lambda x: belief.predict_probabilities(MODEL, x, method="probit")

    def sampled(belief: inference.Posterior) -> Predict:
        return lambda x: belief.predict_probabilities(MODEL, x)

    temperature = natgrad.fit_temperature(logits(params, validation[0]), validation[1]).temperature
    fisher = natgrad.fisher(MODEL, params, train, structure="kfac")
    start = DECAY * len(train[0])  # the prior that the network was trained under
    layers = natgrad.posterior(fisher, params, prior_precision=[start] * len(params)).fit_prior()
    last = replace(layers, prior_precision=[None] * (len(params) - 1) + [start]).fit_prior()
    beliefs = {tau: replace(layers, prior_precision=tau) for tau in priors}
    losses = {
        tau: log_loss(np.asarray(sampled(b)(validation[0])), validation[1]) for tau, b in beliefs.items()
    }
    best = min(losses, key=losses.get)
    predictors = {
        "The network alone": softened(1.0),
        "Temperature scaling": softened(temperature),
        "Last layer, evidence": sampled(last),
        "All layers, evidence": sampled(layers),
        "All layers, evidence, probit": probit(layers),
        "All layers, validation": sampled(beliefs[best]),
    }
    chosen = {
        "temperature": temperature,
        "evidence_priors": layers.prior_precision,
        "last_layer_prior": last.prior_precision[-1],
        "validation_prior": best,
        "validation_losses": losses,
    }
    return predictors, chosen


def draw(runs: list[dict], path: Path) -> None:
    names = list(runs[0]["methods"])
    with figure(1, 3, size=(7.6, 2.3), sharey=True) as (fig, axes):
        for ax, (key, title) in zip(axes, MEASURES.items(), strict=True):
            for row, name in enumerate(names):
                values = [run["methods"][name][key] for run in runs]
                ax.plot(values, [row] * len(runs), "o", color=COLORS[row < 2], alpha=0.7, markersize=4)
            ax.set(xlabel=title)
        axes[0].set_yticks(range(len(names)), names)
        axes[0].invert_yaxis()
        save_figure(fig, path)


def study(
    data: tuple[Data, Data],
    foreign: np.ndarray,
    out: Path,
    *,
    hidden: tuple[int, ...] = (128, 128),
    steps: int = 8000,
    held_out: int = 5000,
    seeds: int = 3,
    priors: tuple[float, ...] = PRIORS,
) -> list[dict]:
    train, validation = rows(data[0], slice(-held_out)), rows(data[0], slice(-held_out, None))
    runs = []
    for seed in range(seeds):
        params = trained(initial(seed, train, hidden), train, seed, steps=steps, rate=RATE, decay=DECAY)
        predictors, chosen = methods(params, train, validation, priors)
        runs.append(
            chosen | {"methods": {name: measure(p, data[1], foreign) for name, p in predictors.items()}}
        )
        print(runs[-1], flush=True)
    settings = {"hidden": hidden, "steps": steps, "rate": RATE, "decay": DECAY, "held_out": held_out}
    write_record("laplace", {"settings": settings, "runs": runs}, directory=out)
    draw(runs, out / "laplace.png")
    return runs


def main(
    *, fashion: Path | None = None, mnist: Path | None = None, out: Path = RESULTS / "inference"
) -> None:
    """Write laplace.json and its figure.

    Args:
        fashion: A folder with Fashion-MNIST's files, in place of a download.
        mnist: The same for MNIST.
        out: The folder of the record.
    """
    study(images("fashion-mnist", fashion), images("mnist", mnist)[1][0], out)


if __name__ == "__main__":
    tyro.cli(main)
