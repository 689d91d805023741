"""One run on its way through the tasks: its state, its batches, and all that follows each task."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from natgrad.checks import NotFiniteError
from natgrad.continual.checkpoints import checkpoint_path, resumed, save_checkpoint, weights_path
from natgrad.continual.measuring import Evaluator, Metrics
from natgrad.continual.methods import steps_of
from natgrad.continual.records import Run
from natgrad.continual.strategies.base import CurrentTask, RunState, Strategy
from natgrad.continual.streams import Stream, TaskView
from natgrad.continual.trained import Encoding, TrainedModel, output_names
from natgrad.environment import environment
from natgrad.memory import require_room


class Event(NamedTuple):
    """What a callback is told, at each point of a run's learning curves.

    Attributes:
        run: The run, with its results so far: `method`, `values`, `seed` and `split` say which it is.
        task: The task's number, from 0.
        step: The steps so far. A task counts in full even where a frozen method takes none.
        scalars: "loss" and, in a final run, "accuracy/1" and so on for each task; "r2/1" in a regression.
        model: At the end of a task, the model so far. Otherwise None.
    """

    run: Run
    task: int
    step: int
    scalars: dict[str, float]
    model: TrainedModel | None


class Shared(NamedTuple):
    """What all the runs of one call have in common."""

    stream: Stream
    encoding: Encoding
    folder: Path | None
    metrics: Metrics
    callback: Callable[[Event], None] | None
    keep_weights: bool


class StepBlock(NamedTuple):
    """Some steps of a task: the rows [steps, B] to draw, their tasks, and the rest of each `Step`."""

    rows: Any
    tasks: Any
    total: Any
    task: Any
    values: dict[str, Any]
    key: Any
    view: TaskView


class ActiveRun:
    """A run that has begun. Each draw depends on the seed and the task alone, so it resumes from any task.

    Args:
        strategy: That of the run's method.
        new_optimizer: `new_optimizer(state, block, pool)` gives the optimizer's first state.
        run: Which run it is.
        pool: The inputs and the labels of the whole data set, on the device.
        shared: The rest. If its folder holds a checkpoint of the run, the run goes on from there.
    """

    def __init__(
        self, strategy: Strategy, new_optimizer: Callable[..., Any], run: Run, pool: Any, shared: Shared
    ) -> None:
        self.strategy, self._new_optimizer, self.pool, self.shared = strategy, new_optimizer, pool, shared
        self.stream, settings = shared.stream, shared.stream.settings
        self.final, self.tasks = run.split == "test", self.stream.draw(run.seed)
        self.evaluator = Evaluator(self.strategy, self.stream, self.tasks, shared.metrics)
        self.train = self.tasks.train
        if self.final and settings.refit:
            self.train = [np.append(*rows) for rows in zip(self.train, self.tasks.validation, strict=True)]
        self.most = steps_of(self.strategy.method, settings.steps)
        self.steps = self.most if self.final else max(1, round(self.most * settings.sweep_fraction))
        self.done, self.run = 0, dataclasses.replace(run, tasks=self.tasks.names, environment=environment())
        self.path = checkpoint_path(shared.folder, run) if shared.folder else None
        with self.guarded():
            self._start()

    def _start(self) -> None:
        task, _ = self.task()
        first = self.strategy.start(RunState(*self.strategy.learner.init(self.run.seed), None, {}), task)
        require_room(
            f"The memory of {self.run.method!r}",
            sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(first.memory)),
            "Keep the penalty online, store less, or take a smaller network.",
        )
        self.state: RunState = jax.device_put(first)
        self.renew_optimizer()
        first = self.state
        if self.path and self.path.exists():
            self.done, self.run, self.state = resumed(self.path, first, self.strategy, task)
        self.run.stored_bytes = max(self.run.stored_bytes, self.strategy.stored_bytes(self.state, task))
        if self.final and not self.run.initial:
            self.run.sizes = [len(rows) for rows in self.tasks.test]
            self.run.initial = self.evaluator.scores(self.strategy.predictor(first), self.tasks.test)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever is not finite ends this run alone."""
        try:
            yield
        except NotFiniteError:
            self.run.status = "diverged"

    def task(self) -> tuple[CurrentTask, np.random.Generator]:
        """The task at hand, and the generator of its batches."""
        rng = np.random.default_rng([self.run.seed, 1, self.done])
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        values = {name: np.float32(value) for name, value in self.run.values.items()}
        pool, view = (self.stream.x, self.stream.y), self.evaluator.view
        return CurrentTask(self.done, self.run.seed, self.steps, values, key, view, pool, self.train), rng

    def blocks(self) -> Iterator[StepBlock]:
        """The task at hand, in blocks of one shape. A sweep draws as many, and so shares its step."""
        (task, rng), strategy = self.task(), self.strategy
        steps = strategy.steps(task)
        shape = max(self.most, steps), self.stream.settings.batch_size
        own_draw = type(strategy).draw is not Strategy.draw
        length = 0
        for drawn in (
            [strategy.draw(task, rng, shape)] if own_draw else strategy.draw_blocks(task, rng, shape)
        ):
            length = length or len(drawn[0])
            rows, tasks = (np.resize(part, (length, *np.shape(part)[1:])) for part in drawn)
            yield StepBlock(
                rows, tasks, np.int32(steps), np.int32(task.number), task.values, task.key, task.view
            )

    def renew_optimizer(self) -> None:
        bare = self.state._replace(optimizer=None)
        self.state = bare._replace(optimizer=self._new_optimizer(bare, next(self.blocks()), self.pool))

    def add_curve_point(self, step: int, loss: float | None, moved: bool) -> None:
        """Add a point to the learning curves, in the course of a task."""
        if not self.final:
            point = None
        elif self.run.curve and not moved:
            point = self.run.curve[-1]
        else:
            point = self.evaluator.curve_point(self.strategy.predictor(self.state))
        self._note(step, loss, point, None)

    def finish_task(self, loss: float | None) -> None:
        """Let the strategy remember the task, measure, and save."""
        task, _ = self.task()
        with self.guarded():  # a Fisher can overflow while the network can still be measured
            self._remember(task)
        predictor, point = self.strategy.predictor(self.state), None
        if self.final:
            point = self.evaluator.test(predictor, self.run, self.strategy.tasks_seen(task))
        elif task.last:  # a sweep never sees the test examples
            self.run.accuracy.append(self.evaluator.scores(predictor, self.tasks.validation))
        else:
            self.evaluator.require_finite(predictor, task.number)
        names = output_names(self.stream, self.tasks)
        model = TrainedModel(self.strategy, predictor, self.tasks.view, names, self.shared.encoding)
        self._note(self.steps, loss, point, model)
        self.done += 1
        if self.run.status == "running":
            self._save(model, task.last)

    def _remember(self, task: CurrentTask) -> None:
        began = time.perf_counter()
        state = jax.block_until_ready(jax.device_put(self.strategy.end_task(self.state, task)))
        self.run.seconds += time.perf_counter() - began
        before, after = (
            {k: len(jax.tree.leaves(v)) for k, v in s.memory.items()} for s in (self.state, state)
        )
        if before != after:
            raise ValueError(
                f"The memory of {self.run.method!r} went from {before} arrays to {after}, so no "
                "checkpoint could restore it. Create every array in `start`; its shape may change later."
            )
        self.state = state
        self.run.stored_bytes = max(self.run.stored_bytes, self.strategy.stored_bytes(state, task))

    def _note(
        self, step: int, loss: float | None, point: list[float] | None, model: TrainedModel | None
    ) -> None:
        if point is not None:
            self.run.curve.append(point)
            self.run.loss.append(None if loss is None else float(f"{loss:.5g}"))
        if self.shared.callback:
            score = "r2" if self.stream.regression else "accuracy"
            scalars = {} if loss is None else {"loss": loss}
            scalars |= {f"{score}/{task + 1}": value for task, value in enumerate(point or ())}
            self.shared.callback(Event(self.run, self.done, self.done * self.steps + step, scalars, model))

    def _save(self, model: TrainedModel, last: bool) -> None:
        if not last:
            if self.path:
                save_checkpoint(self.path, self.done, self.run, self.state)
            return
        if self.final and self.shared.folder and self.shared.keep_weights:
            path = weights_path(self.shared.folder, self.run)
            path.parent.mkdir(exist_ok=True)
            model.save(path)
            self.run.weights = path.relative_to(self.shared.folder).as_posix()
        self.run.status = "finished"
