"""Squared against absolute error under outliers, and the coverage of intervals under a wrong model."""

from pathlib import Path

import numpy as np
import tyro

import natgrad
from experiments.common import RESULTS, write_record
from natgrad.continual.reports.style import COLORS, figure, save_figure
from natgrad.likelihoods import Gaussian, Laplace

ROWS, TRUTH = 200, np.array([1.0, 2.0])
SHARES = (0.0, 0.02, 0.05, 0.1, 0.2)
POWERS = (0.0, 0.5, 1.0, 2.0)


def line(w: np.ndarray, x: np.ndarray) -> np.ndarray:
    return w[0] + w[1] * x


MODELS = {"Squared error": natgrad.Model(line, Gaussian()), "Absolute error": natgrad.Model(line, Laplace())}


def contaminated(rng: np.random.Generator, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Unit normal noise, but each row is, with probability `share`, an outlier of standard deviation 15."""
    x = rng.uniform(-2, 2, ROWS)
    return x, line(TRUTH, x) + rng.normal(size=ROWS) * np.where(rng.random(ROWS) < share, 15, 1)


def fits(data: tuple) -> list[np.ndarray]:
    results = [natgrad.fisher_scoring(model, np.zeros(2), data) for model in MODELS.values()]
    assert all(fit.converged for fit in results)
    return [fit.params for fit in results]


def covered(rng: np.random.Generator, power: float) -> list[bool]:
    """Whether each 95% interval holds the slope, when noise of scale |x|^power is taken as constant."""
    x = rng.uniform(-2, 2, ROWS)
    y = line(TRUTH, x) + rng.normal(size=ROWS) * np.abs(x) ** power
    fit = natgrad.fisher_scoring(MODELS["Squared error"], np.zeros(2), (x, y))
    return [low[1] <= TRUTH[1] <= high[1] for low, high in (fit.intervals(sandwich=s) for s in (False, True))]


def main(
    *, outlier_repeats: int = 80, coverage_repeats: int = 400, out: Path = RESULTS / "inference"
) -> None:
    """Write noise_models.json and its figure to `out`."""
    rng = np.random.default_rng(0)
    example = contaminated(rng, 0.2)
    estimates = np.array(
        [[fits(contaminated(rng, share)) for _ in range(outlier_repeats)] for share in SHARES]
    )
    squares = (estimates[..., 1] - TRUTH[1]) ** 2
    error = np.sqrt(squares.mean(1)).T
    error_se = squares.std(1, ddof=1).T / outlier_repeats**0.5 / (2 * error)
    coverage = (
        np.array([[covered(rng, power) for _ in range(coverage_repeats)] for power in POWERS]).mean(1).T
    )
    coverage_se = np.sqrt(coverage * (1 - coverage) / coverage_repeats)
    kinds = ("Fisher", "Sandwich")
    record = {
        "rows": ROWS,
        "outliers": {"shares": SHARES, "repeats": outlier_repeats}
        | {name: {"slope_rmse": error[i], "standard_error": error_se[i]} for i, name in enumerate(MODELS)},
        "intervals": {"powers": POWERS, "repeats": coverage_repeats}
        | {name: {"coverage": coverage[i], "standard_error": coverage_se[i]} for i, name in enumerate(kinds)},
    }
    write_record("noise_models", record, directory=out)

    with figure(1, 3, size=(7.8, 2.7)) as (fig, (left, middle, right)):
        ends, bars = np.array([-2, 2]), {"marker": "o", "markersize": 3, "capsize": 2}
        left.scatter(*example, s=4, color="#999999")
        for i, (name, w) in enumerate(zip(MODELS, fits(example), strict=True)):
            left.plot(ends, line(w, ends), label=name)
            middle.errorbar(100 * np.array(SHARES), error[i], error_se[i], label=name, **bars)
            right.errorbar(
                POWERS, 100 * coverage[i], 100 * coverage_se[i], color=COLORS[2 + i], label=kinds[i], **bars
            )
        left.plot(ends, line(TRUTH, ends), ":", color="black", linewidth=1, label="Truth")
        right.axhline(95, linestyle=":", color="black", linewidth=1)
        left.set(xlabel="x", ylabel="y", title="20% outliers, most out of view", ylim=(-7, 11))
        middle.set(
            xlabel="Outliers, %", ylabel="RMS error of the slope", title="Under outliers", ylim=(0, 0.58)
        )
        right.set(
            xlabel="k, for noise of scale $|x|^k$", ylabel="Coverage, %", title="95% intervals for the slope"
        )
        for ax, place in ((left, "upper left"), (middle, "upper left"), (right, "lower left")):
            ax.legend(loc=place, frameon=ax is left, edgecolor="none", framealpha=0.9)
        save_figure(fig, out / "noise_models.png")


if __name__ == "__main__":
    tyro.cli(main)
