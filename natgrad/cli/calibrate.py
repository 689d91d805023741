"""`natgrad calibrate`: fit a temperature to saved predictions, and score it on held-out rows."""

import warnings
from pathlib import Path

import numpy as np
import scipy

from natgrad import inference
from natgrad.continual.reports.style import figure, save_figure
from natgrad.continual.settings import Described
from natgrad.data.labels import fold
from natgrad.data.predictions import class_columns
from natgrad.data.tables import read_table


def calibrate(
    file: Path,
    /,
    *,
    label: Described[str | None] = None,
    probabilities: bool = False,
    holdout: float = 0.5,
    shuffle: Described[int | None] = None,
    bins: int = 15,
    plot: Described[Path | None] = None,
) -> None:
    """Fit a temperature to a classifier's saved predictions, and show how it changes their calibration.

    Args:
        file: A CSV or .npz file with the labels and a column of logits for each class.
            For two classes, the column of class 1 is enough.
        label: The column or array that holds the labels.
            The labels are class numbers from 0, or the headers of the classes' columns.
            Default: the one named label or labels, or in an .npz file also y, target or targets.
        probabilities: Read the columns as probabilities, and not as logits.
            An array that is named "probabilities" needs no flag.
        holdout: The share of the rows, taken from the end, on which the temperature is scored and not fitted.
            A file's own test part takes its place.
        shuffle: Shuffle the rows with this seed before holding any out. Default: the rows keep their order.
        bins: The number of equal bins of confidence over which the calibration error is measured.
        plot: Draw the reliability diagram to this new .png, .pdf or .svg file. Default: no diagram is drawn.
    """
    if not 0 < holdout < 1:
        raise ValueError(f"--holdout is a share of the rows, so it must lie between 0 and 1; got {holdout}.")
    if not 0 < bins <= 10_000:
        raise ValueError(f"--bins must be from 1 to 10,000; got {bins}.")
    if (shuffle or 0) < 0:
        raise ValueError(f"--shuffle is a seed, so it must be 0 or more; got {shuffle}.")
    plot = plot and plot.expanduser()
    if plot and (plot.exists() or plot.suffix.lower() not in (".png", ".pdf", ".svg")):
        raise ValueError(f"--plot must name a .png, .pdf or .svg file that does not exist yet, not {plot}.")
    table = read_table(file, label=label, predictions=True)
    if table.features.ndim > 2:
        raise ValueError(f"{file}: expected predictions [rows, classes], got {list(table.features.shape)}.")
    values, labels, notices = class_columns(table)
    held = _held_out(labels, holdout, shuffle) if table.is_test is None else table.is_test

    probabilities |= len(table.columns) == 1 and "probabilities" in fold(table.columns[0])
    temperature, doubts = _fit(values[~held], labels[~held], probabilities)
    values, labels = values[held], labels[held]
    if probabilities:
        inference.brier_score(values, labels)  # raises unless the held-out rows are probabilities too
    logits = _logits(values, probabilities)
    stages = {"before": 1.0, "after": temperature}
    log_p = {stage: scipy.special.log_softmax(logits / t, axis=1) for stage, t in stages.items()}
    p = {stage: np.exp(value[:, -values.shape[1] :]) for stage, value in log_p.items()}  # the file's columns
    scores = {
        "accuracy": [np.mean(value.argmax(1) == labels) for value in log_p.values()],
        "log loss": [-value[np.arange(len(labels)), labels].mean() for value in log_p.values()],
        "Brier score": [inference.brier_score(value, labels) for value in p.values()],
        f"ECE, {bins} bins": [inference.expected_calibration_error(v, labels, bins=bins) for v in p.values()],
    }

    print(f"Temperature {temperature:.7g}, fitted on {np.sum(~held):,} rows of {logits.shape[1]} classes.")
    for notice in notices + doubts:
        print("Warning:", notice)
    print(f"\n{f'{held.sum():,} held-out rows':<24}{'before':>12}{'after':>12}")
    for name, (before, after) in scores.items():
        print(f"{name:<24}{before:12.6f}{after:12.6f}")
    if plot:
        with figure(size=(3.4, 3.2)) as (fig, ax):
            for stage, t in stages.items():
                name = f"{stage}, T = {t:.3g}"
                inference.reliability_diagram(p[stage], labels, bins=bins, ax=ax, label=name)
            ax.legend()
            save_figure(fig, plot)


def _fit(values: np.ndarray, labels: np.ndarray, probabilities: bool) -> tuple[float, list[str]]:
    """The temperature, and the warnings of its fit."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit = inference.fit_temperature(values, labels, probabilities=probabilities)
        except ValueError as error:
            raise ValueError(str(error).replace("probabilities=True", "--probabilities")) from None
    return fit.temperature, [str(warning.message) for warning in caught]


def _logits(values: np.ndarray, probabilities: bool) -> np.ndarray:
    """[n, classes]. A single column of `values` is the prediction for class 1 of two."""
    if values.shape[1] == 1:
        values = np.hstack([np.maximum(1 - values, 0) if probabilities else np.zeros_like(values), values])
    with np.errstate(divide="ignore"):
        return np.log(values) if probabilities else values


def _held_out(labels: np.ndarray, share: float, seed: int | None) -> np.ndarray:
    """Which rows [n] are held out."""
    count = round(share * len(labels))
    if not 0 < count < len(labels):
        raise ValueError(
            f"--holdout {share} of {len(labels)} rows leaves none to fit on, or none to score on. "
            "Change --holdout, or add rows."
        )
    held = np.arange(len(labels)) >= len(labels) - count
    if seed is not None:
        return np.random.default_rng(seed).permutation(held)
    if 0 < np.count_nonzero(np.diff(labels)) == len(np.unique(labels)) - 1:
        raise ValueError(
            "The rows are sorted by label, so the last ones are no fair sample. Add --shuffle 0."
        )
    return held
