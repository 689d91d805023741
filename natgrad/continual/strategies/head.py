"""Exact heads: predictors that follow from sums over the features, and so forget only as those drift.

The sums are added up in float64 on the host, and stored in float32.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from pydantic import NonNegativeInt

from natgrad.checks import NotFiniteError
from natgrad.continual.learner import Examples, with_context
from natgrad.continual.strategies.base import CurrentTask, Option, RunState, Step, Strategy
from natgrad.memory import require_room
from natgrad.model import Batch

_BLOCK_ROWS = 4096  # of expanded features at once
_NO_SKIP = "let the head read the network's features alone, with --skip 0."


class ExactHead(Strategy):
    """The network's last layer only trains the features. The statistics in the memory's "head" predict."""

    hyperparameter_help: ClassVar = {
        "shrinkage": "The regularisation of +ridge and +gaussian, as a share of the features' variance."
    }
    method_options: ClassVar = {
        "expand": Option(
            NonNegativeInt,
            0,
            "The number of random ReLU units between the network's features and the head +mean, +ridge or "
            "+gaussian. Default: 4000 for frozen+ridge, and otherwise 0.",
            needs="an exact head",
        ),
        "skip": Option(
            NonNegativeInt,
            0,
            "The number of random ReLU features of the inputs that the head +ridge reads beside the "
            "network's features. Default: 2700 for fisher-ridge, and otherwise 0.",
            needs="the ridge head",
            flag=lambda method: method.head == "ridge",
        ),
    }
    implied_options: ClassVar = {"estimator": "sampled"}  # the exact Fisher takes a pass for each feature

    @classmethod
    def check_method(cls, method: Any) -> None:
        if method.skip and method.head != "ridge":
            raise ValueError("skip needs the ridge head. Add that, or leave out skip.")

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

    def corrected(self, statistics: Any, state: RunState, task: CurrentTask, features: np.ndarray) -> Any:
        """The earlier tasks' `statistics`, brought up to date with the network that gave these `features`."""
        return statistics

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        batch = next(self.batches(state, task, 1))
        width, skip = jax.eval_shape(self.learner.features, state.params, batch).shape[1], self.method.skip
        if skip and batch.inputs.dtype.kind != "f":
            raise ValueError(f"The inputs are token ids or other whole numbers, so {_NO_SKIP}")
        require_room(
            "The projection of the inputs", 4 * batch.inputs[0].size * skip, f"Lower --skip, or {_NO_SKIP}"
        )
        expansion = np.array([task.seed, width], np.int32)  # all that the random features depend on
        head = self.empty((self.method.expand or width) + skip)
        state = super().start(state, task).remember(head=head, expansion=expansion)
        return state.remember(centre=self._mean_input(state, task)) if skip else state

    def batch(self, state: RunState, examples: Examples, step: Step) -> Batch:
        """A task trains the features through a softmax over its own classes, unless others are replayed."""
        batch = super().batch(state, examples, step)
        if self.learner.settings.regression or self.method.replay:
            return batch
        return with_context(batch, allowed=step.view.outputs)

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        state = super().end_task(state, task)
        features = self.task_features(state, task)
        statistics = jax.tree.map(lambda x: np.array(x, float), state.memory["head"])
        statistics = self.corrected(statistics, state, task, features)
        statistics = self.added(statistics, self._blocks(state, task, features), task)
        return state.remember(head=jax.tree.map(lambda x: np.asarray(x, np.float32), statistics))

    def predictor(self, state: RunState) -> RunState:
        fitted = self.fitted(jax.device_get(state.memory["head"]))
        return state._replace(optimizer=None, memory={"head": fitted} | self._projections(state))

    def predict(self, predictor: RunState, batch: Batch) -> Any:
        features = np.asarray(self.learner.features(predictor.params, batch))
        columns = _columns(features, np.asarray(batch.inputs), predictor.memory)
        return self.scores(predictor.memory["head"], columns, int(batch.context.task))

    def task_features(self, state: RunState, task: CurrentTask) -> np.ndarray:
        """The features [n, d] of the task's training examples."""
        parts = jax.device_get([self.learner.features(state.params, b) for b in self.batches(state, task)])
        features = np.concatenate(parts)[: len(task.rows[task.number])]
        if not np.isfinite(features).all():
            raise NotFiniteError(f"The features of {self.method.name!r} are not finite.")
        return features

    def _mean_input(self, state: RunState, task: CurrentTask) -> np.ndarray:
        """Random features are taken about it, or an offset that all inputs share would dominate them."""
        total = sum(
            np.asarray(batch.weights) @ np.asarray(batch.inputs, float).reshape(len(batch.inputs), -1)
            for batch in self.batches(state, task)
        )
        return np.asarray(total / len(task.rows[task.number]), np.float32)

    def _blocks(
        self, state: RunState, task: CurrentTask, features: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """What the head reads of the task's examples, and their one-hot or real targets, in large blocks."""
        projections, held, done = self._projections(state), [], 0
        for batch in self.batches(state, task):
            rows = features[done : done + len(batch.inputs)]  # the last batch is filled up
            done += len(rows)
            inputs, targets = (np.asarray(x)[: len(rows)] for x in (batch.inputs, batch.targets))
            if targets.ndim == 1:
                targets = targets[:, None] == np.arange(self.learner.width)
            held.append((_columns(rows, inputs, projections), targets))
            if len(held) * len(batch.inputs) >= _BLOCK_ROWS or done == len(features):
                x, y = (np.concatenate(part, dtype=float) for part in zip(*held, strict=True))
                yield x, y
                held = []

    def _projections(self, state: RunState) -> dict[str, np.ndarray | None]:
        seed, width = np.asarray(state.memory["expansion"]).tolist()
        shapes = {"projection": (width, self.method.expand)}
        shapes["skip"] = (math.prod(self.learner.example.shape[1:]), self.method.skip)
        matrices = {
            name: random_projection(seed, *shape) if shape[1] else None for name, shape in shapes.items()
        }
        return matrices | {"centre": jax.device_get(state.memory.get("centre"))}


@functools.lru_cache(maxsize=2)
def random_projection(seed: int, width: int, expand: int) -> np.ndarray:
    """[width, expand], with entries from N(0, 1 / width). NumPy keeps this stream fixed forever."""
    return np.asarray(np.random.RandomState(seed).normal(0, width**-0.5, (width, expand)), np.float32)


def _columns(features: np.ndarray, inputs: np.ndarray, projections: dict[str, Any]) -> np.ndarray:
    """What the head reads: the features or their random ones, and then any random ones of the inputs."""
    if projections["projection"] is not None:
        features = np.maximum(features @ projections["projection"], 0)
    if projections.get("skip") is None:
        return features
    centred = inputs.reshape(len(inputs), -1) - projections["centre"]
    return np.hstack([features, np.maximum(centred @ projections["skip"], 0)])
