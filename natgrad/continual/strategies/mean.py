"""The nearest-mean head."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from natgrad.continual.learner import EXCLUDED
from natgrad.continual.strategies.base import CurrentTask
from natgrad.continual.strategies.head import ExactHead
from natgrad.continual.strategies.sums import merged


class MeanHead(ExactHead):
    """A class scores −‖x − μ‖² / 2, for the mean μ of its features.

    In a split stream's domain scenario an output stands for one class of each task. Each keeps its own mean,
    and the output scores as the best of them.
    """

    @property
    def sets(self) -> int:
        """How many classes share an output."""
        settings = self.learner.settings
        apart = settings.scenario == "task" or (settings.scenario, settings.stream) == ("domain", "split")
        return (settings.tasks or 1) if apart else 1

    def empty(self, width: int) -> dict[str, np.ndarray]:
        if self.learner.settings.regression:
            raise ValueError(f"The head of {self.method.name!r} needs classes. For a regression, take ridge.")
        classes = self.sets * self.learner.width
        return {"counts": np.zeros(classes, np.float32), "means": np.zeros((classes, width), np.float32)}

    def added(
        self, statistics: Any, blocks: Iterator[tuple[np.ndarray, np.ndarray]], task: CurrentTask
    ) -> Any:
        counts, means = statistics["counts"], statistics["means"]
        for x, y in blocks:
            classes = task.number % self.sets * self.learner.width + y.argmax(1)
            for c in np.unique(classes):
                means[c], deviations = merged(counts[c], means[c], x[classes == c])
                counts[c] += np.sum(classes == c)
                self.add_scatter(statistics, c, deviations)
        return statistics

    def add_scatter(self, statistics: Any, c: int, deviations: np.ndarray) -> None:
        """Note that the scatter of class `c` grows by DᵀD."""

    def fitted(self, statistics: Any) -> dict[str, np.ndarray]:
        return {"seen": statistics["counts"] > 0, "means": statistics["means"]}

    def class_scores(self, fitted: Any, x: np.ndarray) -> np.ndarray:
        """[B, classes], up to a constant in each row."""
        means = np.asarray(fitted["means"], float)
        return x @ means.T - np.sum(means**2, 1) / 2

    def scores(self, fitted: Any, features: np.ndarray, task: int) -> np.ndarray:
        scores = np.where(fitted["seen"], self.class_scores(fitted, features), -np.inf)
        scores = scores.reshape(len(features), self.sets, self.learner.width)
        scores = scores[:, task] if self.learner.heads > 1 else scores.max(1)
        best = scores.max(1, keepdims=True)
        return np.maximum(scores - np.where(best == -np.inf, 0, best), EXCLUDED)
