"""Penalties λ/2 · (θ − θ*)ᵀF(θ − θ*), which differ only in their F."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import NonNegativeFloat

from natgrad.checks import NotFiniteError, PyTree
from natgrad.continual.learner import Learner
from natgrad.continual.networks.network import longest_prefixes
from natgrad.continual.strategies.base import CurrentTask, Option, RunState, Strategy
from natgrad.ewc import EWC, Penalty
from natgrad.operators import Operator


class Quadratic(Strategy):
    """A penalty whose F, for each task, a subclass gives as `importance`.

    The memory's "penalty" is one `natgrad.EWC` if the method is online, and else one for each earlier task.
    """

    method_options: ClassVar = {
        "emphasis": Option(
            dict[str, NonNegativeFloat],
            {},
            'Factors on the strength for some layers, by their paths: {"Dense_0": 100}.',
            needs="a quadratic penalty",
            flag=False,
        ),
        "unit_trace": Option(
            bool,
            False,
            "Whether +ewc and +kfac-ewc divide each task's Fisher by its trace, so that all tasks "
            "weigh the same.",
            needs="a quadratic penalty",
            flag=lambda method: method.penalty in ("ewc", "kfac-ewc"),
        ),
        "online": Option(
            bool,
            True,
            "Whether a quadratic penalty merges all earlier tasks into one term. False keeps a term for "
            "each task.",
            flag=lambda method: method.penalty not in (None, "si", "lwf"),
        ),
    }
    strength = 10.0

    @classmethod
    def check_method(cls, method: Any) -> None:
        if sum(issubclass(part, Quadratic) for part in method.parts) > 1:
            raise ValueError("A method takes one quadratic penalty: leave out the penalty, or the strategy.")

    def __init__(self, method: Any, learner: Learner) -> None:
        super().__init__(method, learner)
        if method.emphasis:  # refuses unknown layers before any run
            layer_weights(method, learner.shapes[0])

    def importance(self, state: RunState, task: CurrentTask, limit: int | None) -> Operator:
        """The F that protects `task`, from at most `limit` of its examples."""
        raise NotImplementedError

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        state = super().start(state, task)
        if task.last:
            return state.remember(penalty=())
        # A real estimate, so that compiling is over before any is timed.
        term = self._term(state, task, limit=1)
        term = term.consolidate(term.fisher, state.params) if self.method.online else term
        zero = dataclasses.replace(term, fisher=jax.device_put(jax.tree.map(np.zeros_like, term.fisher)))
        return state.remember(penalty=(zero,) * (1 if self.method.online else len(task.rows) - 1))

    def penalty(self, state: RunState) -> Penalty | None:
        terms = state.memory["penalty"]
        return sum(terms[1:], terms[0]) if terms else None

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        state = super().end_task(state, task)
        if task.last:
            return state
        term = self._term(state, task, self.learner.settings.fisher_rows)
        terms = list(state.memory["penalty"])
        if self.method.online:
            terms[0] = terms[0].consolidate(term.fisher, state.params)
        else:
            terms[task.number] = term
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(term.fisher)):
            raise NotFiniteError(f"The penalty of {self.method.name!r} is not finite.")
        return state.remember(penalty=tuple(terms))

    def _term(self, state: RunState, task: CurrentTask, limit: int | None) -> EWC:
        fisher = self.importance(state, task, limit)
        if self.method.unit_trace:
            trace = fisher.trace()
            fisher *= 1 / jnp.where(trace > 0, trace, 1)
        if self.method.emphasis:
            fisher = fisher.weighted(layer_weights(self.method, state.params))
        return EWC(fisher, anchor=state.params, strength=task.values["strength"])


def layer_weights(method: Any, params: PyTree) -> Any:
    """For each leaf, the emphasis of the longest path that leads to it, or else 1."""
    paths = longest_prefixes(params, method.emphasis, f"The emphasis of {method.name!r}")
    weights = [1.0 if path is None else method.emphasis[path] for path in paths]
    return jax.tree.unflatten(jax.tree.structure(params), weights)
