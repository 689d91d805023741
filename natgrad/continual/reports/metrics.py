"""Scores of a sequence of tasks."""

from typing import Any

import numpy as np

from natgrad.inference.calibration import best_temperature, expected_calibration_error


def scores(accuracy: Any) -> dict[str, float]:
    """The scores of a[i, j], the accuracy after task i on task j, for T tasks.

    average = meanⱼ a[T, j]; over j < T, backward transfer = meanⱼ (a[T, j] − a[j, j]), and
    forgetting = meanⱼ (max over j ≤ i < T of a[i, j] − a[T, j]). Both are 0 for one task.
    """
    a = np.asarray(accuracy, float)
    earlier = range(len(a) - 1)
    return {
        "average": float(a[-1].mean()),
        "forgetting": sum(a[j:-1, j].max() - a[-1, j] for j in earlier) / max(1, len(earlier)),
        "backward transfer": sum(a[-1, j] - a[j, j] for j in earlier) / max(1, len(earlier)),
    }


def averages_so_far(accuracy: Any, sizes: Any = None) -> np.ndarray:
    """After each task i, the mean of a[i, j] over j ≤ i. With the test sets' `sizes`, the mean over examples.

    The mean of these is the average incremental accuracy.
    """
    weights = np.tri(len(accuracy)) * (1 if sizes is None else np.asarray(sizes))
    return np.sum(weights * accuracy, 1) / weights.sum(1)


def forward_transfer(accuracy: Any, initial: Any) -> float:
    """The mean over j > 1 of a[j − 1, j] − bⱼ, for the accuracies b before training; 0 for one task."""
    gains = np.diagonal(accuracy, 1) - np.asarray(initial)[1:]
    return float(gains.sum() / max(1, len(gains)))


def r_squared(outputs: np.ndarray, targets: np.ndarray) -> float:
    """1 − Σ (y − f)² / Σ (y − ȳ)², over all the targets' columns. Where they are constant, whether f = y."""
    y = targets.astype(float)
    residual, total = np.sum((y - outputs) ** 2), np.sum((y - y.mean(0)) ** 2)
    return float(1 - residual / total if total else residual == 0)


def mean_and_error(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and its standard error, which is NaN for one seed."""
    values = np.asarray(values, float)
    mean, count = values.mean(0), len(values)
    return mean, values.std(0, ddof=1) / np.sqrt(count) if count > 1 else np.full_like(mean, np.nan)


def calibration_error(logits: np.ndarray, labels: np.ndarray, temperature: float = 1.0) -> float:
    """The 15-bin expected calibration error of softmax(logits [n, classes] / temperature)."""
    odds = np.exp((logits.astype(float) - logits.max(1, keepdims=True)) / temperature)
    return float(expected_calibration_error(odds / odds.sum(1, keepdims=True), labels))


def shared_temperature(predictions: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """One temperature for the (logits, labels) of several tasks. It is 1 if every label is predicted."""
    logits, labels = map(np.concatenate, zip(*predictions, strict=True))
    weights = np.full(len(labels), 1 / len(labels))
    return float(best_temperature(logits.astype(float), labels, weights).temperature)
