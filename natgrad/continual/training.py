"""The training loop, and its compiled step. Seed, task, step count and hyperparameters are all arguments."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from natgrad.checks import NotFiniteError
from natgrad.continual.active_run import ActiveRun, Shared, StepBlock
from natgrad.continual.learner import Examples
from natgrad.continual.methods import grid
from natgrad.continual.records import Run
from natgrad.continual.strategies.base import RunState, Step, Strategy
from natgrad.continual.streams import Stream, TaskView
from natgrad.memory import require_room
from natgrad.model import Batch
from natgrad.tracing.surgery import convolves

_MOST_SKIPPED = 0.5  # of a task's steps; an optimizer that skips more has diverged, whatever the loss shows
_SKIP_COUNTS = ("skipped", "total_notfinite")  # in the states of natgrad's optimizers and of apply_if_finite


class Trainer:
    """Trains up to `lanes` runs of one strategy side by side."""

    def __init__(self, strategy: Strategy, lanes: int) -> None:
        self.strategy, self.lanes = strategy, lanes
        self._new_optimizer = jax.jit(self._optimizer_state)
        self._step, self._loop = (self._compiled(function) for function in (self.step, self._steps))

    def step(
        self, carry: tuple[RunState, Any], block: StepBlock, pool: Any, number: Any
    ) -> tuple[RunState, Any]:
        """One step of one run. `carry` is its state, and the sum of its losses."""
        state, total = carry
        batch, step = self._batch(state, block, pool, number)
        objective = jax.value_and_grad(self.strategy.objective, has_aux=True)
        (loss, network), grads = objective(state.params, state, batch, step)
        state = self.strategy.update(state._replace(network=network), grads, batch, step)
        return state, total + loss.astype(jnp.float32)

    def require_room(self, stream: Stream) -> None:
        """Refuse, from their shapes, weights that cannot fit with the optimizer's state and a batch."""
        method, learner = self.strategy.method, self.strategy.learner
        values = {name: np.float32(value) for name, value in grid(method)[0].items()}

        def arrays(state: RunState, rows: Any, pool: Any, view: TaskView) -> Any:
            examples = Examples(pool[0][rows], pool[1][rows], np.int32(0))
            batch = learner.batch(state.network, examples, view)
            # A strategy's own `optimizer` may read its memory, which has no shapes before `start` has run.
            optimizer = Strategy.optimizer(self.strategy, state, batch, values)
            return state, batch.inputs, None if method.frozen is True else optimizer.init(state.params)

        rows = jax.ShapeDtypeStruct((stream.settings.batch_size,), np.int32)
        state = RunState(*learner.shapes, None, {})
        shapes = jax.eval_shape(arrays, state, rows, (stream.x, stream.y), stream.draw(0).view)
        require_room(
            f"The network of {method.name!r}, with its optimizer's state and a batch,",
            self.lanes * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes)),
            "Take a smaller network, or lower --batch-size or --side-by-side.",
        )

    def begin(self, run: Run, pool: Any, shared: Shared) -> ActiveRun:
        """`run` before its first task, or at its checkpoint."""
        return ActiveRun(self.strategy, self._new_optimizer, run, pool, shared)

    def learn(self, runs: list[ActiveRun], report: Callable[[ActiveRun], None]) -> None:
        """Take `runs` through their remaining tasks, and `report` each after each task."""
        for each in runs:
            if each.run.status != "running":
                report(each)
        for task in range(runs[0].stream.count):
            if group := [each for each in runs if each.done == task and each.run.status == "running"]:
                self.learn_task(group)
                for each in group:
                    report(each)

    def learn_task(self, group: list[ActiveRun]) -> None:
        """Train `group` on the task at hand, and measure it at each point of the learning curves."""
        lengths = {each.strategy.steps(each.task()[0]) for each in group}
        shapes = {tuple(map(np.shape, jax.tree.leaves(each.state.memory))) for each in group}
        if len(lengths) > 1 or len(shapes) > 1:  # such runs cannot go side by side
            for each in group:
                self.learn_task([each])
            return
        if self.strategy.method.fresh:
            for each in group:
                each.renew_optimizer()
        steps, skipped_before = int(lengths.pop()), [_skipped(each.state.optimizer) for each in group]
        points = group[0].stream.settings.curve_points if group[0].final else 1
        stops = np.ceil(np.linspace(0, steps, points + 1)).astype(int).tolist()
        for point, (state, losses, seconds) in enumerate(self._train_between(group, stops), 1):
            for lane, each in enumerate(group):
                if each.run.status != "running":
                    continue
                each.state = state if self.lanes == 1 else _lane(state, lane)
                each.run.seconds += seconds / len(group)
                skipped = _skipped(each.state.optimizer) - skipped_before[lane] if point == points else 0
                each.run.skipped += skipped
                with each.guarded():
                    if not np.isfinite(losses[lane] or 0) or skipped > _MOST_SKIPPED * steps:
                        raise NotFiniteError
                    if point == points:
                        each.finish_task(losses[lane])
                    else:
                        moved = stops[point] > stops[point - 1]
                        each.add_curve_point(round(point / points * each.steps), losses[lane], moved)
            if all(each.run.status != "running" for each in group):
                return

    def _train_between(
        self, group: list[ActiveRun], stops: list[int]
    ) -> Iterator[tuple[RunState, Any, float]]:
        """For the steps between each two `stops`: the state after them, the mean losses, the seconds."""
        blocks = map(self._stack, zip(*(each.blocks() for each in group), strict=True))
        state, block, pool = self._stack([each.state for each in group]), next(blocks), group[0].pool
        length, losses = block.rows.shape[-2], [None] * len(group)
        if stops[-1]:
            self._compile(state, block, pool)
        for start, stop in itertools.pairwise(stops):
            began, carry = time.perf_counter(), (state, self._zero_loss())
            block_starts = range(math.ceil(start / length) * length, stop, length)
            for first, last in itertools.pairwise(sorted({start, *block_starts, stop})):
                if first and first in block_starts:
                    block = next(blocks)
                carry = jax.block_until_ready(self._train(carry, block, pool, first, last))
            state, total = carry
            if stop > start:
                losses = np.ravel(np.asarray(total) / (stop - start)).tolist()
            yield state, losses, time.perf_counter() - began

    def _train(self, carry: tuple[RunState, Any], block: StepBlock, pool: Any, start: int, stop: int) -> Any:
        """The steps from `start` to `stop`, all of one block. The `carry` passed in is used up."""
        if not self._steps_from_python:
            return self._loop(carry, block, pool, np.array([start, stop], np.int32))
        for number in range(start, stop):
            carry = self._step(carry, block, pool, np.int32(number))
        return carry

    def _steps(self, carry: tuple[RunState, Any], block: StepBlock, pool: Any, span: Any) -> Any:
        return jax.lax.fori_loop(span[0], span[1], lambda n, carry: self.step(carry, block, pool, n), carry)

    def _batch(self, state: RunState, block: StepBlock, pool: Any, number: Any) -> tuple[Batch, Step]:
        network_key = jax.random.fold_in(jax.random.wrap_key_data(block.key, impl="threefry2x32"), number)
        key = jax.random.fold_in(network_key, 2**31 - 1)  # far from the numbers that a network folds in
        step = Step(number, block.total, block.task, block.values, key, network_key, block.view)
        (x, y), index = pool, number % len(block.rows)
        examples = Examples(x[block.rows[index]], y[block.rows[index]], block.tasks[index])
        return self.strategy.batch(state, examples, step), step

    def _optimizer_state(self, state: RunState, block: StepBlock, pool: Any) -> Any:
        batch, _ = self._batch(state, block, pool, np.int32(0))
        return self.strategy.optimizer(state, batch, block.values).init(state.params)

    @functools.cached_property
    def _steps_from_python(self) -> bool:
        """On a CPU, XLA runs the gradient of a convolution about ten times slower inside a loop."""
        learner = self.strategy.learner
        return jax.default_backend() == "cpu" and convolves(
            learner.network.apply, *learner.shapes, learner.example, None
        )

    def _compiled(self, function: Any) -> Any:
        function = function if self.lanes == 1 else jax.vmap(function, (0, 0, None, None))
        return jax.jit(function, donate_argnums=0)

    def _compile(self, state: RunState, block: StepBlock, pool: Any) -> None:
        """Compile ahead, so that no compiling is timed."""
        function, at = (
            (self._step, np.int32(0)) if self._steps_from_python else (self._loop, np.zeros(2, np.int32))
        )
        function.lower((state, self._zero_loss()), block, pool, at).compile()

    def _stack(self, trees: Any) -> Any:
        """A copy of the runs' `trees`, as the compiled step takes them. The first fills any spare lanes."""
        if self.lanes == 1:
            return jax.device_put(trees[0], may_alias=False)
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees, *trees[:1] * (self.lanes - len(trees)))

    def _zero_loss(self) -> jax.Array:
        return jax.device_put(np.zeros(() if self.lanes == 1 else self.lanes, np.float32))


def _lane(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _skipped(optimizer: Any) -> int:
    """The steps that an optimizer has skipped because they were not finite."""
    found = (
        pair for name in _SKIP_COUNTS for pair in optax.tree_utils.tree_get_all_with_path(optimizer, name)
    )
    return max((int(value) for _, value in found if getattr(value, "shape", None) == ()), default=0)
