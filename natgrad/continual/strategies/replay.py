"""Experience replay from a reservoir (Vitter, 1985)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import NonNegativeInt

from natgrad.continual.learner import Examples
from natgrad.continual.strategies.base import CurrentTask, Option, RunState, Step, Strategy
from natgrad.model import Batch


class Replay(Strategy):
    """Each batch is joined by as many stored examples. All earlier examples are equally likely to be kept."""

    method_options: ClassVar = {
        "replay": Option(
            NonNegativeInt,
            0,
            "The number of earlier examples that each method with +replay stores. Default: 1000.",
        ),
    }
    masks_unseen = True

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        capacity = min(self.method.replay, sum(map(len, task.rows)))
        empty = Examples(*(np.zeros((capacity, *x.shape[1:]), x.dtype) for x in _by_row(task.examples(1))))
        return super().start(state, task).remember(replay={"examples": empty, "seen": np.int32(0)})

    def batch(self, state: RunState, examples: Examples, step: Step) -> Batch:
        stored, seen = state.memory["replay"]["examples"], state.memory["replay"]["seen"]
        count = len(examples.inputs)
        rows = jax.random.randint(
            jax.random.fold_in(step.key, 1), (count,), 0, jnp.minimum(seen, len(stored.inputs))
        )

        def joined(new: jax.Array, old: jax.Array) -> jax.Array:
            # In the first task the batch is joined by itself, which changes no mean.
            return jnp.concatenate([new, jnp.where(seen > 0, old[rows], new)])

        examples = examples._replace(tasks=jnp.broadcast_to(examples.tasks, count))
        return super().batch(state, jax.tree.map(joined, examples, stored), step)

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        state, new = super().end_task(state, task), _by_row(task.examples())
        stored = jax.tree.map(np.array, state.memory["replay"]["examples"])
        seen = int(state.memory["replay"]["seen"])
        slots = reservoir_slots(np.random.default_rng(task.key), seen, len(new.inputs), len(stored.inputs))
        for row in np.flatnonzero(slots < len(stored.inputs)):
            for kept, offered in zip(stored, new, strict=True):
                kept[slots[row]] = offered[row]
        return state.remember(replay={"examples": stored, "seen": np.int32(seen + len(slots))})


def reservoir_slots(rng: np.random.Generator, seen: int, count: int, capacity: int) -> np.ndarray:
    """Where the next `count` examples go: the n-th to slot n while there is room, and then to one of 0 to n.

    A slot beyond the capacity drops the example.
    """
    n = np.arange(seen, seen + count)
    return np.where(n < capacity, n, rng.integers(n + 1))


def _by_row(examples: Examples) -> Examples:
    return examples._replace(tasks=np.full(len(examples.inputs), examples.tasks))
