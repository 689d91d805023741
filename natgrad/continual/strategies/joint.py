"""Joint training, which has every task at hand and so forgets none."""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from natgrad.continual.strategies.base import (
    CurrentTask,
    Epochs,
    Option,
    RunState,
    Step,
    Strategy,
    block_shapes,
)


class Joint(Strategy):
    """Each row of a batch comes from a random task, for as many steps as the tasks would take in turn."""

    method_options: ClassVar = {
        "joint": Option(bool, False, "Train on all tasks at once.", flag=False),
    }

    @classmethod
    def check_method(cls, method: Any) -> None:
        if method.optimizer == "ng" or method.penalty or method.replay or method.head != "linear":
            raise ValueError(
                "Joint training goes with no penalty, replay or exact head, nor with ng. Leave those out."
            )
        if method.mask_unseen:
            raise ValueError(
                "Joint training sees every class from the start, so it has none to mask. "
                "Leave out mask_unseen."
            )

    def draw_blocks(
        self, task: CurrentTask, rng: np.random.Generator, shape: tuple[int, int]
    ) -> Iterator[tuple[Any, Any]]:
        def chosen_tasks(rng: np.random.Generator) -> Iterator[np.ndarray]:
            return (rng.integers(len(task.rows), size=block, dtype=np.int32) for block in block_shapes(shape))

        # `rng` gives every row's task, and then the epochs of each task in turn. Each of these sequences is
        # read from a copy that stands at its start, so the rows do not depend on the length of a block.
        blocks, epochs = chosen_tasks(copy.deepcopy(rng)), []
        counts = np.zeros(len(task.rows), int)
        for tasks in chosen_tasks(rng):
            counts += np.bincount(tasks.ravel(), minlength=len(counts))
        for own, count in zip(task.rows, counts, strict=True):
            epochs.append(Epochs(copy.deepcopy(rng), own))
            for _ in range(count // len(own) + 1):
                rng.permutation(own)
        for tasks in blocks:
            rows = np.empty(tasks.shape, np.int32)
            for number, sequence in enumerate(epochs):
                rows[tasks == number] = sequence.take(int((tasks == number).sum()))
            yield rows, tasks

    def schedule(self, step: Step) -> Any:
        number, total = step.task * step.total + step.number, step.total * self.learner.settings.tasks
        return super().schedule(step._replace(number=number, total=total))

    def tasks_seen(self, task: CurrentTask) -> int:
        return len(task.rows)

    def stored_bytes(self, state: RunState, task: CurrentTask) -> int:
        return super().stored_bytes(state, task) + sum(map(len, task.rows)) * task.pool[0][0].nbytes
