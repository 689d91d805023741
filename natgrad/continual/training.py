"""One method's compiled step. Seed, task, step count and hyperparameters are all arguments."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.continual.learner import Examples
from natgrad.continual.strategies.base import RunState, Step, Strategy
from natgrad.continual.streams import View
from natgrad.tracing.surgery import convolves


class TaskBatches(NamedTuple):
    """One run's share of a task: the rows [steps, B] to draw, their tasks, and the rest of each `Step`."""

    rows: Any
    tasks: Any
    total: Any
    task: Any
    values: dict[str, Any]
    key: Any
    view: View


class Trainer:
    """Trains `width` runs of one strategy side by side."""

    def __init__(self, strategy: Strategy, width: int) -> None:
        self.strategy, self.width = strategy, width
        self.new_optimizer = jax.jit(self._new_optimizer)
        self._step, self._loop = (self._compiled(function) for function in (self._one_step, self._steps))

    def _compiled(self, function: Any) -> Any:
        function = function if self.width == 1 else jax.vmap(function, (0, 0, None, None))
        return jax.jit(function, donate_argnums=0)

    @functools.cached_property
    def _steps_from_python(self) -> bool:
        """On a CPU, XLA runs the gradient of a convolution about ten times slower inside a loop."""
        learner = self.strategy.learner
        return jax.default_backend() == "cpu" and convolves(
            learner.network.apply, *learner.shapes, learner.example, None
        )

    def prepare(self, state: RunState, batches: TaskBatches, pool: Any) -> None:
        """Compile the step, so that no compiling is timed."""
        function, at = (
            (self._step, np.int32(0)) if self._steps_from_python else (self._loop, np.zeros(2, np.int32))
        )
        function.lower((state, self._zero_loss()), batches, pool, at).compile()

    def train(
        self, state: RunState, batches: TaskBatches, pool: Any, start: int, stop: int
    ) -> tuple[RunState, Any]:
        """The state after steps `start` to `stop`, and their mean loss. The state passed in is used up."""
        carry = state, self._zero_loss()
        if self._steps_from_python:
            for number in range(start, stop):
                carry = self._step(carry, batches, pool, np.int32(number))
        else:
            carry = self._loop(carry, batches, pool, np.array([start, stop], np.int32))
        state, total = jax.block_until_ready(carry)
        return state, np.asarray(total) / (stop - start)

    def stack(self, trees: list[Any]) -> Any:
        """A copy of the runs' `trees`, as `train` takes them. The first fills any spare lanes."""
        if self.width == 1:
            return jax.device_put(trees[0], may_alias=False)
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees, *trees[:1] * (self.width - len(trees)))

    def lane(self, tree: Any, index: int) -> Any:
        """One run's part of what `train` returns."""
        return tree if self.width == 1 else jax.tree.map(lambda leaf: leaf[index], tree)

    def _zero_loss(self) -> jax.Array:
        return jax.device_put(np.zeros(() if self.width == 1 else self.width, np.float32))

    def _batch(self, state: RunState, batches: TaskBatches, pool: Any, number: Any) -> tuple[Any, Step]:
        network_key = jax.random.fold_in(jax.random.wrap_key_data(batches.key, impl="threefry2x32"), number)
        key = jax.random.fold_in(network_key, 2**31 - 1)  # far from the numbers that a network folds in
        step = Step(number, batches.total, batches.task, batches.values, key, network_key, batches.view)
        (x, y), rows = pool, batches.rows[number]
        examples = Examples(x[rows], y[rows], batches.tasks[number])
        return self.strategy.batch(state, examples, step), step

    def _new_optimizer(self, state: RunState, batches: TaskBatches, pool: Any) -> Any:
        batch, _ = self._batch(state, batches, pool, np.int32(0))
        return self.strategy.optimizer(state, batch, batches.values).init(state.params)

    def _one_step(self, carry: tuple[RunState, Any], batches: TaskBatches, pool: Any, number: Any) -> Any:
        state, total = carry
        batch, step = self._batch(state, batches, pool, number)
        objective = jax.value_and_grad(self.strategy.objective, has_aux=True)
        (loss, network), grads = objective(state.params, state, batch, step)
        state = self.strategy.update(state._replace(network=network), grads, batch, step)
        return state, total + loss.astype(jnp.float32)

    def _steps(self, carry: tuple[RunState, Any], batches: TaskBatches, pool: Any, span: Any) -> Any:
        return jax.lax.fori_loop(
            span[0], span[1], lambda number, carry: self._one_step(carry, batches, pool, number), carry
        )
