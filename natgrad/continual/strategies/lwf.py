"""Learning without forgetting (Li and Hoiem, 2016)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from natgrad.continual.learner import EXCLUDED
from natgrad.continual.strategies.base import CurrentTask, RunState, Step, Strategy
from natgrad.model import Batch


class LearningWithoutForgetting(Strategy):
    """Adds λ·T²·KL(teacher ‖ network) on the current inputs, over the earlier tasks' outputs in each head.

    The teacher is the network after the last task, and T is the temperature of both softmaxes. Under a
    squared loss the term is λ/2·‖f − teacher‖².
    """

    hyperparameters: ClassVar = {"temperature": 2.0}
    hyperparameter_help: ClassVar = {
        "temperature": "The temperature at which +lwf compares the old network's predictions with the new."
    }
    strength = 1.0

    @classmethod
    def check_method(cls, method: Any) -> None:
        if not method.online:
            raise ValueError("LwF keeps one teacher, so it is always online. Leave out online=False.")

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        return super().start(state, task).remember(teacher=(state.params, state.network.own))

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        return super().end_task(state, task).remember(teacher=(state.params, state.network.own))

    def loss(self, state: RunState, batch: Batch, outputs: jax.Array, step: Step) -> jax.Array:
        params, own = state.memory["teacher"]
        context = batch.context._replace(key=None, network=state.network._replace(own=own))
        taught, _ = self.learner.forward(params, batch._replace(context=context))
        old = self._earlier_outputs(step)
        taught, learnt = (z.reshape(len(z), *old.shape) for z in (taught, outputs))
        if self.learner.squared:
            terms = (learnt - taught) ** 2 / 2
        else:
            t = step.values["temperature"]
            log_p, log_q = (jax.nn.log_softmax(jnp.where(old, z / t, EXCLUDED)) for z in (taught, learnt))
            terms = t**2 * jnp.exp(log_p) * (log_p - log_q)
        distillation = jnp.where(old, terms, 0).sum() / len(outputs)
        return super().loss(state, batch, outputs, step) + step.values["strength"] * distillation

    def _earlier_outputs(self, step: Step) -> jax.Array:
        """bool [heads, width]."""
        earlier = step.view.outputs & (jnp.arange(len(step.view.outputs)) < step.task)[:, None]
        return earlier if self.learner.heads > 1 else earlier.any(0, keepdims=True)
