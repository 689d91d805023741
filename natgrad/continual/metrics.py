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
