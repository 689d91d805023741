"""Synaptic intelligence (Zenke, Poole and Ganguli, 2017)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import PyTree
from natgrad.continual.strategies.base import CurrentTask, RunState, Step
from natgrad.continual.strategies.quadratic import Quadratic
from natgrad.model import Batch
from natgrad.operators import Diagonal, Operator


class SynapticIntelligence(Quadratic):
    """F = max(ω, 0) / (Δ² + ξ) for each weight.

    ω = −Σ g·δ, over the task's steps δ and the loss's gradients g, is the weight's share in the fall of the
    loss, and Δ is how far it moved in the task. The paper has ω itself, but a negative F would push a
    weight away from its anchor without bound.
    """

    hyperparameters: ClassVar = {"xi": 0.1}
    hyperparameter_help: ClassVar = {
        "xi": "The constant that +si adds to a weight's squared move before it divides by that move."
    }
    strength = 1.0

    @classmethod
    def check_method(cls, method: Any) -> None:
        super().check_method(method)
        if not method.online:
            raise ValueError("SI keeps one term, so it is always online. Leave out online=False.")

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        return super().start(state.remember(omega=jax.tree.map(np.zeros_like, state.params)), task)

    def update(self, state: RunState, grads: PyTree, batch: Batch, step: Step) -> RunState:
        new = super().update(state, grads, batch, step)
        delta = jax.tree.map(jnp.subtract, new.params, state.params)
        omega = jax.tree.map(lambda omega, g, delta: omega - g * delta, state.memory["omega"], grads, delta)
        return new.remember(omega=omega)

    def importance(self, state: RunState, task: CurrentTask, limit: int | None) -> Operator:
        def ratio(omega: np.ndarray, end: np.ndarray, start: np.ndarray) -> np.ndarray:
            return np.maximum(omega, 0) / ((end - start) ** 2 + task.values["xi"])

        origin = state.memory["penalty"][0].anchor if "penalty" in state.memory else state.params
        return Diagonal.of(
            jax.tree.map(ratio, *jax.device_get((state.memory["omega"], state.params, origin)))
        )

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        return super().end_task(state, task).remember(omega=jax.tree.map(np.zeros_like, state.params))
