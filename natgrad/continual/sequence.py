"""Takes runs of one method through the tasks: train, measure, remember, save."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from natgrad.continual.checkpoints import checkpoint_path, load_checkpoint, save_checkpoint
from natgrad.continual.methods import steps_of
from natgrad.continual.metrics import calibration_error, shared_temperature
from natgrad.continual.records import Run, environment
from natgrad.continual.training import Lesson, State, Trainer

_SAMPLE = 512  # rows of a task behind a point of the learning curves


class Member:
    """One run on its way. Each draw depends on the seed and the task alone, so it resumes from any task."""

    def __init__(self, trainer: Trainer, run: Run, pool: Any, out: Path | None) -> None:
        self.trainer, self.pool, self.stream = trainer, pool, trainer.learner.stream
        self.settings = settings = self.stream.settings
        self.final, self.tasks = run.split == "test", self.stream.draw(run.seed)
        self.view, self.train = jax.device_put(self.tasks.view), self.tasks.train
        if self.final and settings.refit:
            self.train = [np.append(*rows) for rows in zip(self.train, self.tasks.validation, strict=True)]
        self.most = steps_of(trainer.method, settings.steps)
        self.steps = self.most if self.final else max(1, round(self.most * settings.sweep_fraction))
        self.done, self.run = 0, dataclasses.replace(run, tasks=self.tasks.names, environment=environment())
        self.state: State = trainer.start(run.seed, pool, self.lesson(0))
        self.run.stored_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state.terms))
        if trainer.method.joint:
            self.run.stored_bytes = sum(map(len, self.train)) * self.stream.x[0].nbytes
        self.path = checkpoint_path(out, run) if out else None
        if self.path and self.path.exists():
            self.done, self.run, self.state = load_checkpoint(self.path, self.state)

    def lesson(self, task: int) -> Lesson:
        """The batches of `task`, in shuffled epochs. Joint training draws each row from a random task."""
        rng = np.random.default_rng([self.run.seed, 1, task])
        key, shape = rng.integers(2**32, size=2, dtype=np.uint32), (self.most, self.settings.batch_size)
        if self.trainer.method.joint:
            tasks, rows = (
                rng.integers(self.stream.count, size=shape, dtype=np.int32),
                np.empty(shape, np.int32),
            )
            for index, own in enumerate(self.train):
                rows[tasks == index] = _epochs(rng, own, int((tasks == index).sum()))
        else:
            tasks = np.full(self.most, task, np.int32)
            rows = _epochs(rng, self.train[task], shape[0] * shape[1]).reshape(shape)
        values = {name: np.float32(value) for name, value in self.run.values.items()}
        return Lesson(self.view, rows, tasks, values, key)

    def _predict(self, params: Any, rows: np.ndarray, task: int) -> tuple[np.ndarray, np.ndarray]:
        logits, labels = self.trainer.learner.predict(params, self.pool, self.view, rows, task)
        if not np.isfinite(logits).all():
            raise _Diverged
        return logits, labels

    def sample_curve(self, params: Any, loss: float) -> None:
        """Add a point to the learning curves, from a fixed sample of each task's test examples."""
        if not np.isfinite(loss):
            raise _Diverged
        if self.final:
            tests = (self._predict(params, rows[:_SAMPLE], task) for task, rows in enumerate(self.tasks.test))
            self.run.curve.append([_accuracy(*test) for test in tests])
            self.run.loss.append(float(f"{loss:.5g}"))

    def finish_task(self, lesson: Lesson) -> None:
        """Measure the network, add the task to the penalty, and save."""
        task, params, last = self.done, self.state.params, self.done == self.stream.count - 1
        if self.final:
            self._test(params, self.stream.count if self.trainer.method.joint else task + 1)
        elif last:  # a sweep never sees the test examples
            held = enumerate(self.tasks.validation)
            self.run.accuracy.append([_accuracy(*self._predict(params, rows, index)) for index, rows in held])
        else:
            self._predict(params, self.train[task][:_SAMPLE], task)  # the last step may have diverged
        self.done += 1
        if last:
            self.run.status = "finished"
            return
        if self.state.terms:
            began, rows = time.perf_counter(), self.train[task][: self.settings.fisher_rows]
            try:
                self.state = self.trainer.remember(self.state, self.pool, lesson, rows, task)
            except ValueError as error:  # the Fisher can overflow while the logits are still finite
                if "not finite" in str(error):
                    raise _Diverged from error
                raise
            jax.block_until_ready(self.state)
            self.run.seconds += time.perf_counter() - began
        if self.path:
            save_checkpoint(self.path, self.done, self.run, self.state)

    def _test(self, params: Any, seen: int) -> None:
        temperature = None
        if self.settings.validation and not self.settings.refit:
            held = enumerate(self.tasks.validation[:seen])
            temperature = shared_temperature(
                [self._predict(params, rows[: 2 * _SAMPLE], t) for t, rows in held]
            )
        accuracy, errors = [], []
        for task, rows in enumerate(self.tasks.test):
            test = self._predict(params, rows, task)
            accuracy.append(_accuracy(*test))
            if task < seen:
                errors.append([calibration_error(*test), calibration_error(*test, temperature or 1.0)])
        raw, scaled = np.mean(errors, 0).round(6).tolist()
        self.run.accuracy.append(accuracy)
        self.run.ece.append(raw)
        if temperature:
            self.run.temperature.append(temperature)
            self.run.scaled_ece.append(scaled)


class _Diverged(Exception):
    """A loss or a logit is not finite."""


def _epochs(rng: np.random.Generator, rows: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([rng.permutation(rows) for _ in range(size // len(rows) + 1)])[:size]


def _accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return round(float(np.mean(logits.argmax(1) == labels)), 6)


def learn(trainer: Trainer, members: list[Member], report: Callable[[Member], None]) -> None:
    """Take `members` through their remaining tasks, side by side, and `report` each after each task."""
    for task in range(trainer.learner.stream.count):
        if group := [member for member in members if member.done == task and member.run.status == "running"]:
            _learn_task(trainer, group, task)
            for member in group:
                report(member)


def _learn_task(trainer: Trainer, group: list[Member], task: int) -> None:
    first, method, lessons = group[0], trainer.method, [member.lesson(task) for member in group]
    for member, lesson in zip(group, lessons, strict=True):
        if method.fresh:
            optimizer = trainer.new_optimizer(member.state.params, member.pool, lesson)
            member.state = member.state._replace(optimizer=optimizer)
    live = trainer.stack([member.state[:2] for member in group])
    fixed = (trainer.stack([member.state.terms for member in group]), trainer.stack(lessons), first.pool)
    # Joint training is one long task, so its schedule spans them all.
    before, total = (task, first.stream.count) if method.joint else (0, 1)
    span = np.array([before, total], np.float32) * first.steps

    def attempt(member: Member, action: Callable[..., None], *arguments: Any) -> None:
        try:
            if member.run.status == "running":
                action(*arguments)
        except _Diverged:
            member.run.status = "diverged"

    stops = np.linspace(0, first.steps, 1 + (first.settings.curve_points if first.final else 1))
    stops = np.ceil(stops).astype(np.int32)
    live, _ = jax.block_until_ready(trainer.loop(live, *fixed, stops[0], stops[0], span))  # compiles, untimed
    for start, stop in itertools.pairwise(stops):
        began = time.perf_counter()
        if stop > start:
            live, loss = jax.block_until_ready(trainer.loop(live, *fixed, start, stop, span))
        seconds = (time.perf_counter() - began) / len(group)
        for lane, member in enumerate(group):
            member.run.seconds += seconds
            attempt(member, member.sample_curve, trainer.lane(live[0], lane), float(trainer.lane(loss, lane)))
    for lane, (member, lesson) in enumerate(zip(group, lessons, strict=True)):
        params, optimizer = trainer.lane(live, lane)
        member.state = State(params, optimizer, member.state.terms)
        attempt(member, member.finish_task, lesson)
