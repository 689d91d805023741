"""What is measured of one run as it learns."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from natgrad.checks import NotFiniteError
from natgrad.continual.learner import EXCLUDED, Examples, padded_size
from natgrad.continual.records import Run
from natgrad.continual.reports.metrics import calibration_error, r_squared, shared_temperature
from natgrad.continual.strategies.base import RunState, Strategy
from natgrad.continual.streams import Stream, Tasks, TaskView, targets_of

Metrics = Mapping[str, Callable[[np.ndarray, np.ndarray], Any]]
_SAMPLE = 512  # rows of a task behind a point of the learning curves
_TEMPERATURE_ROWS = 1024  # validation rows of each task behind the temperature


def outputs_of(
    strategy: Strategy, predictor: RunState, examples: Examples, view: TaskView, most: int
) -> np.ndarray:
    """The strategy's outputs [n, width] for the `examples` of one task, at `most` that many at a time."""
    batches = strategy.learner.batches(predictor.network, examples, view, most)
    outputs = np.concatenate(jax.device_get([strategy.predict(predictor, batch) for batch in batches]))
    if outputs.shape[1:] != (width := strategy.learner.width,):
        raise ValueError(
            f"The predictions of {strategy.method.name!r} are {outputs.shape}, not [n, {width}]. "
            "Let `predict` return a score for each output of the task's head."
        )
    return outputs[: len(examples.inputs)]


class Evaluator:
    """Scores a run's predictors: by their accuracy, or in a regression by R²."""

    def __init__(self, strategy: Strategy, stream: Stream, tasks: Tasks, metrics: Metrics) -> None:
        self.strategy, self.stream, self.tasks, self.metrics = strategy, stream, tasks, metrics
        self.view, self._most = jax.device_put(tasks.view), padded_size(*tasks.test, *tasks.validation)

    def scores(self, predictor: RunState, rows: list[np.ndarray]) -> list[float]:
        """The score on each task's `rows`."""
        return [self._score(*self._predict(predictor, own, task)) for task, own in enumerate(rows)]

    def curve_point(self, predictor: RunState) -> list[float]:
        """The scores on a fixed sample of each task's test examples."""
        return self.scores(predictor, [rows[:_SAMPLE] for rows in self.tasks.test])

    def require_finite(self, predictor: RunState, task: int) -> None:
        self._predict(predictor, self.tasks.train[task][:_SAMPLE], task)

    def test(self, predictor: RunState, run: Run, seen: int) -> list[float]:
        """Add to `run` all that follows a task, and return the point of the curves."""
        settings, temperature = self.stream.settings, None
        if settings.validation and not (settings.refit or settings.regression):
            held = enumerate(self.tasks.validation[:seen])
            temperature = shared_temperature(
                [self._predict(predictor, rows[:_TEMPERATURE_ROWS], t) for t, rows in held]
            )
        scores, point, errors, own = [], [], [], []
        for task, rows in enumerate(self.tasks.test):
            outputs, targets = self._predict(predictor, rows, task)
            scores.append(self._score(outputs, targets))
            point.append(self._score(outputs[:_SAMPLE], targets[:_SAMPLE]))
            own.append(self._own_metrics(outputs, targets))
            if task < seen and not settings.regression:
                errors.append([calibration_error(outputs, targets, t) for t in (1.0, temperature or 1.0)])
        run.accuracy.append(scores)
        for name in own[0]:
            run.metrics.setdefault(name, []).append([values[name] for values in own])
        if errors:
            raw, scaled = np.mean(errors, 0).round(6).tolist()
            run.ece.append(raw)
            if temperature:
                run.temperature.append(temperature)
                run.scaled_ece.append(scaled)
        return point

    def _predict(self, predictor: RunState, rows: np.ndarray, task: int) -> tuple[np.ndarray, np.ndarray]:
        examples = Examples(self.stream.x[rows], self.stream.y[rows], np.int32(task))
        outputs = outputs_of(self.strategy, predictor, examples, self.view, self._most)
        if not np.isfinite(outputs).all():
            raise NotFiniteError(f"The outputs of {self.strategy.method.name!r} are not finite.")
        return outputs, np.asarray(targets_of(self.stream.y, self.tasks.view, rows, task))  # type: ignore[arg-type]

    def _score(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        if self.stream.regression:
            return round(r_squared(outputs, targets), 6)
        guesses = outputs.max(1) <= EXCLUDED  # a head that has seen no class yet scores as chance does
        return round(float(np.where(guesses, 1 / outputs.shape[1], outputs.argmax(1) == targets).mean()), 6)

    def _own_metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float | None]:
        metrics = dict(self.metrics)
        if self.stream.regression:  # in the user's units
            scale, shift = self.stream.target_scale, self.stream.target_shift
            outputs, targets = (np.asarray(x, float) * scale + shift for x in (outputs, targets))
            metrics = {"rmse": lambda outputs, targets: np.sqrt(np.mean((outputs - targets) ** 2))} | metrics
        values = {name: np.asarray(metric(outputs, targets), float) for name, metric in metrics.items()}
        for name, value in values.items():
            if value.size != 1:
                raise ValueError(f"The metric {name!r} must give one number, not the shape {value.shape}.")
        return {name: value.item() if np.isfinite(value) else None for name, value in values.items()}
