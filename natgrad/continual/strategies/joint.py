"""Joint training: the ceiling."""

from typing import Any

import numpy as np

from natgrad.continual.strategies.base import CurrentTask, RunState, Step, Strategy, epochs


class Joint(Strategy):
    """Each row of a batch comes from a random task, for as many steps as the tasks would take in turn."""

    def draw(self, task: CurrentTask, rng: np.random.Generator, shape: tuple[int, int]) -> tuple[Any, Any]:
        tasks, rows = rng.integers(len(task.rows), size=shape, dtype=np.int32), np.empty(shape, np.int32)
        for number, own in enumerate(task.rows):
            rows[tasks == number] = epochs(rng, own, int((tasks == number).sum()))
        return rows, tasks

    def schedule(self, step: Step) -> Any:
        number, total = step.task * step.total + step.number, step.total * self.learner.settings.tasks
        return super().schedule(step._replace(number=number, total=total))

    def tasks_seen(self, task: CurrentTask) -> int:
        return len(task.rows)

    def stored_bytes(self, state: RunState, task: CurrentTask) -> int:
        return super().stored_bytes(state, task) + sum(map(len, task.rows)) * task.pool[0][0].nbytes
