"""The Gaussian head: linear or quadratic discriminant analysis of the features."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import numpy as np
import scipy

from natgrad.continual.strategies.base import CurrentTask, Option
from natgrad.continual.strategies.mean import MeanHead
from natgrad.continual.strategies.sums import cholesky, empty_triangles, packed, unpacked


class GaussianHead(MeanHead):
    """A class scores log N(x; μ, Σ + shrinkage·v·I), where v is the features' mean variance within classes.

    Σ is the covariance within all classes or, if the method's `covariance` is "per-class", that of the class.
    """

    hyperparameters: ClassVar = {"shrinkage": 0.1}
    method_options: ClassVar = {
        "covariance": Option(
            Literal["pooled", "per-class"],
            "pooled",
            "Whether the head +gaussian pools one covariance over all classes, or keeps one for each class.",
            needs="the gaussian head",
        ),
    }

    def empty(self, width: int) -> dict[str, np.ndarray]:
        means = super().empty(width)
        count = 1 if self.method.covariance == "pooled" else len(means["counts"])
        return means | {"scatters": empty_triangles(count, width), "shrinkage": np.ones((), np.float32)}

    def added(
        self, statistics: Any, blocks: Iterator[tuple[np.ndarray, np.ndarray]], task: CurrentTask
    ) -> Any:
        return super().added(statistics, blocks, task) | {"shrinkage": task.values["shrinkage"]}

    def add_scatter(self, statistics: Any, c: int, deviations: np.ndarray) -> None:
        statistics["scatters"][c % len(statistics["scatters"])] += packed(deviations.T @ deviations)

    def fitted(self, statistics: Any) -> dict[str, np.ndarray]:
        counts, means, scatters = (statistics[name] for name in ("counts", "means", "scatters"))
        width = means.shape[1]
        variance = np.trace(unpacked(scatters.sum(0), width)) / (width * max(counts.sum(), 1))

        def root(scatter: np.ndarray, count: float) -> np.ndarray:
            """L, with L·Lᵀ the shrunk covariance."""
            covariance = unpacked(scatter, width) / max(count, 1)
            covariance[np.diag_indices(width)] += statistics["shrinkage"] * (variance or 1)
            return cholesky(covariance)

        if self.method.covariance == "pooled":
            own = {"solved": scipy.linalg.cho_solve((root(scatters[0], counts.sum()), True), means.T)}
        else:
            own = {
                "roots": np.array([root(*pair) for pair in zip(scatters, counts, strict=True)], np.float32)
            }
        return super().fitted(statistics) | own

    def class_scores(self, fitted: Any, x: np.ndarray) -> np.ndarray:
        means = fitted["means"]
        if self.method.covariance == "pooled":  # xᵀΣ⁻¹μ − μᵀΣ⁻¹μ / 2
            return x @ fitted["solved"] - np.sum(means.T * fitted["solved"], 0) / 2
        scores = np.zeros((len(x), len(means)))
        for c in np.flatnonzero(fitted["seen"]):  # −‖L⁻¹(x − μ)‖² / 2 − log det L
            white = scipy.linalg.solve_triangular(
                fitted["roots"][c], (x - means[c]).T, lower=True, check_finite=False
            )
            scores[:, c] = -np.sum(white**2, 0) / 2 - np.log(np.diag(fitted["roots"][c])).sum()
        return scores
