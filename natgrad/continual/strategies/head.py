"""Exact heads: predictors that follow from sums over the features, and so forget only as those drift.

The sums are formed in float64 on the host, and stored in float32, a symmetric matrix as one triangle.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy

from natgrad.checks import NotFiniteError
from natgrad.continual.learner import Examples
from natgrad.continual.strategies.base import CurrentTask, RunState, Step, Strategy
from natgrad.memory import require_room
from natgrad.model import Batch

_BLOCK_ROWS = 4096  # of expanded features at once


class ExactHead(Strategy):
    """The network's last layer only trains the features. The statistics in the memory's "head" predict."""

    def empty(self, width: int) -> dict[str, np.ndarray]:
        """The statistics of no examples, for features of this width."""
        raise NotImplementedError

    def added(
        self, statistics: Any, blocks: Iterator[tuple[np.ndarray, np.ndarray]], task: CurrentTask
    ) -> Any:
        """`statistics` with a task's examples, in `blocks` of (features, one-hot or real targets)."""
        raise NotImplementedError

    def fitted(self, statistics: Any) -> dict[str, np.ndarray]:
        """What `scores` needs."""
        raise NotImplementedError

    def scores(self, fitted: Any, features: np.ndarray, task: int) -> np.ndarray:
        """The scores [B, width]."""
        raise NotImplementedError

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        shape = jax.eval_shape(self.learner.features, state.params, next(self.batches(state, task, 1))).shape
        expansion = np.array([task.seed, shape[1]], np.int32)  # all that the random features depend on
        return (
            super()
            .start(state, task)
            .remember(head=self.empty(self.method.expand or shape[1]), expansion=expansion)
        )

    def batch(self, state: RunState, examples: Examples, step: Step) -> Batch:
        """A task trains the features through a softmax over its own classes, unless others are replayed."""
        batch = super().batch(state, examples, step)
        if self.learner.settings.regression or self.method.replay:
            return batch
        return batch._replace(context=batch.context._replace(allowed=step.view.outputs))

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        state = super().end_task(state, task)
        batches = self.batches(state, task)
        parts = [jax.device_get((self.learner.features(state.params, b), b.targets)) for b in batches]
        features, targets = (
            np.concatenate(part)[: len(task.rows[task.number])] for part in zip(*parts, strict=True)
        )
        if not np.isfinite(features).all():
            raise NotFiniteError(f"The features of {self.method.name!r} are not finite.")
        if targets.ndim == 1:
            targets = targets[:, None] == np.arange(self.learner.width)
        projection = self._projection(state)
        blocks = (
            (_expanded(features[rows], projection).astype(float), targets[rows].astype(float))
            for rows in (slice(start, start + _BLOCK_ROWS) for start in range(0, len(features), _BLOCK_ROWS))
        )
        statistics = self.added(
            jax.tree.map(lambda x: np.array(x, float), state.memory["head"]), blocks, task
        )
        return state.remember(head=jax.tree.map(lambda x: np.asarray(x, np.float32), statistics))

    def predictor(self, state: RunState) -> RunState:
        fitted = self.fitted(jax.device_get(state.memory["head"]))
        return state._replace(optimizer=None, memory={"head": fitted, "projection": self._projection(state)})

    def predict(self, predictor: RunState, batch: Batch) -> Any:
        features = _expanded(
            np.asarray(self.learner.features(predictor.params, batch)), predictor.memory["projection"]
        )
        return self.scores(predictor.memory["head"], features, int(batch.context.task))

    def _projection(self, state: RunState) -> np.ndarray | None:
        seed, width = np.asarray(state.memory["expansion"]).tolist()
        return random_projection(seed, width, self.method.expand) if self.method.expand else None


@functools.lru_cache(maxsize=1)
def random_projection(seed: int, width: int, expand: int) -> np.ndarray:
    """[width, expand], with entries from N(0, 1 / width). NumPy keeps this stream fixed forever."""
    return np.asarray(np.random.RandomState(seed).normal(0, width**-0.5, (width, expand)), np.float32)


def _expanded(features: np.ndarray, projection: np.ndarray | None) -> np.ndarray:
    return features if projection is None else np.maximum(features @ projection, 0)


def empty_triangles(count: int, width: int) -> np.ndarray:
    """`count` symmetric matrices of zeros, packed."""
    size = count * width * (width + 1) // 2
    require_room("The exact head's statistics", 8 * size, "Lower --expand, or take fewer features.")
    return np.zeros((count, size // count), np.float32)


def packed(matrix: np.ndarray) -> np.ndarray:
    return matrix[np.tri(len(matrix), dtype=bool)]


def unpacked(triangle: np.ndarray, width: int) -> np.ndarray:
    matrix, lower = np.empty((width, width)), np.tri(width, dtype=bool)
    matrix[lower] = matrix.T[lower] = triangle
    return matrix


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """L, with L·Lᵀ = `matrix`, which is used up."""
    try:
        return scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True)
    except ValueError as error:
        raise NotFiniteError("A head's sums overflowed, or its shrinkage is below their rounding.") from error


def merged(count: float, mean: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean with the rows `x` added, and D such that they add DᵀD to the scatter Σ (x − μ)(x − μ)ᵀ.

    This is the update of Chan, Golub and LeVeque, which subtracts no large sums.
    """
    own, share = x.mean(0), len(x) / (count + len(x))
    return mean + share * (own - mean), np.vstack([x - own, np.sqrt(count * share) * (own - mean)])
