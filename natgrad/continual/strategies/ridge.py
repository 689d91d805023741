"""The ridge head, and the transport of its sums as the features drift."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import scipy

from natgrad.continual.learner import EXCLUDED
from natgrad.continual.strategies.base import CurrentTask, Option, RunState
from natgrad.continual.strategies.head import ExactHead
from natgrad.continual.strategies.sums import cholesky, empty_triangles, merged, packed, unpacked

_DRIFT_SHRINKAGE = 0.1  # of the total variance, in the fit of the drift


class RidgeHead(ExactHead):
    """argmin Σ ‖Wᵀx + b − y‖² + λ‖W‖² over every example so far, with λ = shrinkage · mean ‖x − μ‖².

    So W = (Sₓₓ + λI)⁻¹·Sₓᵧ, for the scatters S about the means. In the task scenario each head has its own.
    The method's `skip` columns have a λ of their own, since their scale is not that of the features.

    With `transport` the sums follow the features' drift, through an affine map that is fitted on the current
    task. The memory's "previous" is then the network as the task found it.
    """

    hyperparameters: ClassVar = {"shrinkage": 0.2}
    method_options: ClassVar = {
        "transport": Option(
            bool,
            False,
            "After each task, move the ridge head's sums by an affine map from the old features to the new.",
            needs="the ridge head",
            flag=False,
        ),
    }

    @classmethod
    def check_method(cls, method: Any) -> None:
        super().check_method(method)
        if method.transport and (method.frozen or method.expand):
            raise ValueError(
                "transport follows the network's features, so it goes with neither frozen nor expand. "
                "Leave out transport, or leave out those."
            )

    def empty(self, width: int) -> dict[str, np.ndarray]:
        heads, outputs = self.learner.heads, self.learner.width
        shapes = {"count": (), "x": (width,), "y": (outputs,), "xy": (width, outputs)}
        shapes |= {"weights": (heads, width, outputs), "biases": (heads, outputs)}
        zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        if not self.learner.settings.regression:
            zeros["biases"] += EXCLUDED
        return zeros | {"xx": empty_triangles(1, width)[0]}

    def added(
        self, statistics: Any, blocks: Iterator[tuple[np.ndarray, np.ndarray]], task: CurrentTask
    ) -> Any:
        head, weights, biases = task.number % self.learner.heads, statistics["weights"], statistics["biases"]
        if head:  # a later head starts its own sums
            statistics = {name: np.zeros_like(value) for name, value in statistics.items()}
        count, mean_x, mean_y, xy = (statistics[name] for name in ("count", "x", "y", "xy"))
        xx = unpacked(statistics["xx"], len(mean_x))
        for x, y in blocks:
            (mean_x, dx), (mean_y, dy) = merged(count, mean_x, x), merged(count, mean_y, y)
            single = dx.astype(np.float32)  # twice as fast, and no coarser than what is stored
            xx += single.T @ single
            xy += dx.T @ dy
            count += len(x)
        sums = {"count": count, "x": mean_x, "y": mean_y, "xx": packed(xx), "xy": xy}

        for columns in np.split(np.arange(len(xx)), [len(xx) - self.method.skip]):
            xx[columns, columns] += task.values["shrinkage"] * (xx[columns, columns].sum() / count or 1)
        weights[head] = scipy.linalg.cho_solve((cholesky(xx), True), xy)
        biases[head] = mean_y - mean_x @ weights[head]
        if not self.learner.settings.regression:
            biases[head, mean_y == 0] = EXCLUDED
        return sums | {"weights": weights, "biases": biases}

    def fitted(self, statistics: Any) -> dict[str, np.ndarray]:
        return {name: statistics[name] for name in ("weights", "biases")}

    def scores(self, fitted: Any, features: np.ndarray, task: int) -> np.ndarray:
        head = task % self.learner.heads
        return features @ fitted["weights"][head] + fitted["biases"][head]

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        return self._with_previous(super().start(state, task))

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        return self._with_previous(super().end_task(state, task))

    def _with_previous(self, state: RunState) -> RunState:
        return state.remember(previous=(state.params, state.network.own)) if self.method.transport else state

    def corrected(self, statistics: Any, state: RunState, task: CurrentTask, features: np.ndarray) -> Any:
        # In the task scenario no sums outlive a task.
        if not self.method.transport or task.number == 0 or self.learner.heads > 1:
            return statistics
        params, own = state.memory["previous"]
        before = self.task_features(
            state._replace(params=params, network=state.network._replace(own=own)), task
        )
        count, mean, xy = (statistics[name] for name in ("count", "x", "xy"))
        xx, d = unpacked(statistics["xx"], len(mean)), features.shape[1]
        matrix, offset, noise = drift_map(before, features)
        mean[:d] = mean[:d] @ matrix + offset
        xy[:d] = matrix.T @ xy[:d]
        xx[:d] = matrix.T @ xx[:d]
        xx[:, :d] = xx[:, :d] @ matrix
        xx[:d, :d] += count * noise  # or the head would trust what the map cannot tell
        return statistics | {"xx": packed(xx)}


def drift_map(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, b and C such that `after` = `before`·A + b, plus noise of covariance C, for features [n, d].

    A − I is a ridge fit to the drift, so the map is the identity in directions that these rows do not show.
    """
    mean, identity = before.mean(0, dtype=float), np.eye(before.shape[1])
    centred, drift = before - mean, np.subtract(after, before, dtype=float)
    scatter = centred.T @ centred
    root = cholesky(scatter + _DRIFT_SHRINKAGE * (np.trace(scatter) / len(before) or 1) * identity)
    slope = scipy.linalg.cho_solve((root, True), centred.T @ drift)
    residual = drift - drift.mean(0) - centred @ slope
    return identity + slope, drift.mean(0) - mean @ slope, residual.T @ residual / len(before)
