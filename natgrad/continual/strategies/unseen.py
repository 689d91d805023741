"""A softmax over the classes so far, as if the last layer grew with each task.

Over all classes, every task pushes down the scores of those still to come. Under Adam they can sink so far
that the network learns no later task, even with replay. Every method without replay has measured better
with that push than without, so the mask is the default only of strategies that set `masks_unseen`.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from natgrad.checks import PyTree
from natgrad.continual.learner import Examples, with_context
from natgrad.continual.strategies.base import CurrentTask, Option, RunState, Step, Strategy
from natgrad.continual.streams import TaskView
from natgrad.model import Batch


class MaskUnseen(Strategy):
    """Classes still to come take no part in the loss, in a penalty's importance, or in predictions.

    The memory's "allowed" is the mask of the latest task. A squared loss sinks no score, so under it only the
    predictions are masked.
    """

    method_options: ClassVar = {
        "mask_unseen": Option(
            bool | None,
            None,
            "Whether the classes of later tasks are left out of the softmax in the class scenario. "
            "Default: True for methods with +replay, and otherwise False.",
            flag=lambda method: not (method.joint or method.frozen),
        ),
    }

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        state = super().start(state, task)
        return state.remember(allowed=_so_far(task.view, len(task.rows)))

    def batch(self, state: RunState, examples: Examples, step: Step) -> Batch:
        batch = super().batch(state, examples, step)
        return with_context(batch, allowed=_so_far(step.view, step.task))

    def batches(self, state: RunState, task: CurrentTask, limit: int | None = None) -> Iterator[Batch]:
        for batch in super().batches(state, task, limit):
            yield with_context(batch, allowed=_so_far(task.view, task.number))

    def update(self, state: RunState, grads: PyTree, batch: Batch, step: Step) -> RunState:
        state = super().update(state, grads, batch, step)
        return state.remember(allowed=_so_far(step.view, step.task))

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        state = super().end_task(state, task)  # a task may have had no steps
        return state.remember(allowed=_so_far(task.view, task.number))

    def predictor(self, state: RunState) -> RunState:
        if type(self).predict is MaskUnseen.predict:  # then nothing else in the memory is read
            state = state._replace(memory={"allowed": state.memory["allowed"]})
        return super().predictor(state)

    def predict(self, predictor: RunState, batch: Batch) -> Any:
        if "allowed" not in predictor.memory:
            raise ValueError(
                'The predictor has lost the memory\'s "allowed". Keep it, or set mask_unseen=False.'
            )
        return super().predict(predictor, with_context(batch, allowed=predictor.memory["allowed"]))

    def stored_bytes(self, state: RunState, task: CurrentTask) -> int:
        return super().stored_bytes(state.remember(allowed=None), task)  # it follows from the stream


def _so_far(view: TaskView, task: Any) -> jax.Array:
    """bool [tasks, width]: in every row, the outputs of the tasks up to this one."""
    begun = jnp.arange(len(view.outputs), dtype=jnp.int32) <= task
    return jnp.broadcast_to((view.outputs & begun[:, None]).any(0), view.outputs.shape)
