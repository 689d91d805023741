"""The interface of a strategy, and plain training, on which every other strategy builds.

A method with several parts, such as adam+ewc+replay, is one class that inherits from the class of each. So a
hook calls `super()`, and each part keeps what it remembers under a name of its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from natgrad.branching import when
from natgrad.checks import PyTree
from natgrad.continual.learner import Examples, Learner, padded_size
from natgrad.continual.networks.network import NetworkState
from natgrad.continual.strategies.optimizers import make_optimizer, recipe_of
from natgrad.continual.streams import TaskView
from natgrad.ewc import Penalty
from natgrad.model import Batch
from natgrad.tracing.surgery import depends_on

_BLOCK_ROWS = 2**20  # drawn at once, so that memory does not grow with the number of steps


class Option(NamedTuple):
    """A keyword of `Method` that a strategy declares in its `method_options`, and reads from `self.method`.

    Attributes:
        kind: Its type, which pydantic checks.
        default: Its value where a method gives none.
        help: What it means.
        needs: The strategy in words, if a method without the strategy must not set the option.
        flag: Which methods a flag of `natgrad run` sets it in: True for those that have the strategy, or a
            function of the method. False gives it no flag.
    """

    kind: Any
    default: Any
    help: str
    needs: str | None = None
    flag: bool | Callable[[Any], bool] = True


class RunState(NamedTuple):
    """All that passes from step to step and from task to task. A checkpoint holds exactly this.

    Attributes:
        params: What is trained.
        network: The network's own state, and its frozen weights.
        optimizer: The optimizer's state.
        memory: Pytrees of arrays, by name. Its size is the method's stored bytes.
    """

    params: PyTree
    network: NetworkState
    optimizer: PyTree
    memory: dict[str, PyTree]

    def remember(self, **entries: PyTree) -> "RunState":
        """The state with these entries in its memory."""
        return self._replace(memory=self.memory | entries)


class Step(NamedTuple):
    """What the compiled hooks know of a step. Every field is traced.

    Attributes:
        number: The step's number in its task, from 0.
        total: The steps in the task.
        task: The task's number, from 0.
        values: The rate, the strength and the other hyperparameters, by name.
        key: A random key for the strategy.
        network_key: That of dropout and augmentation.
        view: How the tasks show examples.
    """

    number: Any
    total: Any
    task: Any
    values: dict[str, Any]
    key: Any
    network_key: Any
    view: TaskView


@dataclass(frozen=True)
class CurrentTask:
    """What the other hooks know of a task.

    Attributes:
        number: The task's number, from 0.
        seed: The run's seed.
        steps: The steps that the method has for it.
        values: The rate, the strength and the other hyperparameters, by name.
        key: A random key, which depends on the seed and the task alone.
        view: How the tasks show examples.
        pool: The inputs and the labels of the whole data set, on the host.
        rows: For each task, its training rows of the pool, in random order.
    """

    number: int
    seed: int
    steps: int
    values: dict[str, Any]
    key: Any
    view: TaskView
    pool: tuple[np.ndarray, np.ndarray]
    rows: list[np.ndarray]

    @property
    def last(self) -> bool:
        """Whether no task follows."""
        return self.number == len(self.rows) - 1

    def examples(self, limit: int | None = None) -> Examples:
        """The task's training examples in random order, or the first `limit` of them."""
        rows = self.rows[self.number][:limit]
        return Examples(self.pool[0][rows], self.pool[1][rows], np.int32(self.number))


class Strategy:
    """Plain training. Subclass it, override some hooks, and pass the class as `Method(strategy=...)`.

    `batch`, `loss`, `penalty`, `schedule`, `optimizer` and `update` are compiled into the training step. The
    other hooks are ordinary Python. One object serves all of a method's runs, so keep what changes in the
    state's memory, and not in `self`.

    Attributes:
        hyperparameters: The defaults of the strategy's own numbers. They reach the hooks in `values`.
        hyperparameter_help: A sentence on each of those numbers, for the `--help` of a built-in strategy.
        method_options: The strategy's other keywords of `Method`, by name. They are not swept.
        implied_options: The values that it imposes on the options of other strategies.
        strength: The default of the method's `strength`, if the strategy takes one.
        masks_unseen: Whether a method with this strategy masks the classes still to come by default.
        method: The `Method`, with each option as an attribute.
        learner: The network, its batches and its models.
    """

    hyperparameters: ClassVar[dict[str, float]] = {}
    hyperparameter_help: ClassVar[dict[str, str]] = {}
    method_options: ClassVar[dict[str, Option]] = {}
    implied_options: ClassVar[dict[str, Any]] = {}
    strength: ClassVar[float | None] = None
    masks_unseen: ClassVar[bool] = False

    def __init__(self, method: Any, learner: Learner) -> None:
        self.method, self.learner = method, learner

    @classmethod
    def check_method(cls, method: Any) -> None:
        """Raise a `ValueError` if the strategy does not go with the rest of `method`."""

    def start(self, state: RunState, task: CurrentTask) -> RunState:
        """The state before the first task, with every entry that its memory will have."""
        return state

    def steps(self, task: CurrentTask) -> int:
        """How many steps to take in `task`."""
        return task.steps

    def draw(self, task: CurrentTask, rng: np.random.Generator, shape: tuple[int, int]) -> tuple[Any, Any]:
        """The rows [steps, B] of the pool that the steps train on, and their tasks, [steps] or [steps, B]."""
        rows, tasks = map(np.concatenate, zip(*self.draw_blocks(task, rng, shape), strict=True))
        return rows, tasks

    def draw_blocks(
        self, task: CurrentTask, rng: np.random.Generator, shape: tuple[int, int]
    ) -> Iterator[tuple[Any, Any]]:
        """What `draw` gives, a block of steps at a time. The runner takes these unless `draw` is replaced."""
        epochs = Epochs(rng, task.rows[task.number])
        for steps, size in block_shapes(shape):
            yield epochs.take(steps * size).reshape(steps, size), np.full(steps, task.number, np.int32)

    def batch(self, state: RunState, examples: Examples, step: Step) -> Batch:
        """The step's batch, from the examples drawn for it."""
        return self.learner.batch(state.network, examples, step.view, step.network_key)

    def loss(self, state: RunState, batch: Batch, outputs: jax.Array, step: Step) -> jax.Array:
        """The step's loss. It is differentiated through `state.params` and `outputs`, those of all heads."""
        return self.learner.loss(outputs, batch)

    def penalty(self, state: RunState) -> Penalty | None:
        """A quadratic penalty. It stays out of the loss, so that an optimizer can use its curvature."""
        return None

    def schedule(self, step: Step) -> Any:
        """The factor on the rate."""
        if self.method.schedule == "constant":
            return 1.0
        number, total = jnp.float32(step.number), jnp.float32(step.total)
        decayed, warm_up = 1 - number / total, recipe_of(self.method).warm_up
        return decayed * jnp.minimum(1, (number + 1) / (warm_up * total)) if warm_up else decayed

    def optimizer(
        self, state: RunState, batch: Batch, values: dict[str, Any]
    ) -> optax.GradientTransformation:
        """The optimizer at `values`, for batches like `batch`."""
        batch = self.learner.separable(batch, state.network)
        return make_optimizer(self.method, self.learner.model, batch, values)

    def update(self, state: RunState, grads: PyTree, batch: Batch, step: Step) -> RunState:
        """The state after the step, from the gradient of the loss."""
        values = step.values | {"rate": step.values["rate"] * self.schedule(step)}
        tx = optax.with_extra_args_support(self.optimizer(state, batch, values))
        extras: dict[str, Any] = {"batch": self.learner.separable(batch, state.network)}
        if type(self).loss is not Strategy.loss:
            extras["value_fn"] = lambda params: self.objective(params, state, batch, step)[0]

        def updates_under(penalty: Penalty) -> PyTree:
            return tx.update(grads, state.optimizer, state.params, penalty=penalty, **extras)[0]

        if (penalty := self.penalty(state)) is not None:
            applied = (
                recipe_of(self.method).applies_penalty if type(self).optimizer is Strategy.optimizer else None
            )
            if not (depends_on(updates_under, penalty) if applied is None else applied):
                grads = _with_penalty_gradient(grads, penalty, state.params)
            extras["penalty"] = penalty
        updates, optimizer = tx.update(grads, state.optimizer, state.params, **extras)
        return state._replace(params=optax.apply_updates(state.params, updates), optimizer=optimizer)

    def end_task(self, state: RunState, task: CurrentTask) -> RunState:
        """The state after the task's last step, and before it is tested."""
        return state

    def predictor(self, state: RunState) -> RunState:
        """What `predict` needs of the state, or derives from it. The last one is saved as the weights."""
        reads_memory = type(self).predict is not Strategy.predict
        return state._replace(optimizer=None, memory=state.memory if reads_memory else {})

    def predict(self, predictor: RunState, batch: Batch) -> Any:
        """The scores [B, width] of the classes, or the values in a regression."""
        return self.learner.outputs(predictor.params, batch)

    def tasks_seen(self, task: CurrentTask) -> int:
        """How many tasks the network has trained on by the end of `task`."""
        return task.number + 1

    def stored_bytes(self, state: RunState, task: CurrentTask) -> int:
        """What the method keeps beside the network and the optimizer."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(state.memory))

    def batches(self, state: RunState, task: CurrentTask, limit: int | None = None) -> Iterator[Batch]:
        """No hook: the task's training examples, or `limit` of them, as batches for `natgrad.fisher`."""
        most, fisher_rows = padded_size(*task.rows), self.learner.settings.fisher_rows
        if limit and fisher_rows:  # every limited call shares one shape, and so one compilation
            most = min(most, fisher_rows)
        return self.learner.batches(state.network, task.examples(limit), task.view, most)

    def objective(
        self, params: PyTree, state: RunState, batch: Batch, step: Step
    ) -> tuple[Any, NetworkState]:
        """No hook: the loss at `params`, and the network's new state."""
        outputs, network = self.learner.forward(params, batch)
        return self.loss(state._replace(params=params), batch, outputs, step), network


class Epochs:
    """An endless sequence of `rows`, shuffled anew for each epoch."""

    def __init__(self, rng: np.random.Generator, rows: np.ndarray) -> None:
        self._rng, self._rows, self._left = rng, rows, rows[:0]

    def take(self, count: int) -> np.ndarray:
        """The next `count` rows."""
        more = range(math.ceil((count - len(self._left)) / len(self._rows)))
        rows = np.concatenate([self._left, *(self._rng.permutation(self._rows) for _ in more)])
        self._left = rows[count:]
        return rows[:count]


def block_shapes(shape: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """The shape [steps, B] cut into blocks of equal length, and a last one that may be shorter."""
    steps, size = shape
    length = max(1, _BLOCK_ROWS // size)
    return ((min(length, steps - start), size) for start in range(0, steps, length))


def _with_penalty_gradient(grads: PyTree, penalty: Penalty, params: PyTree) -> PyTree:
    """`grads` plus the penalty's gradient, which can cost more than the step, and is zero before any data."""
    begun = jnp.array([term.fisher.count for term in penalty.terms]).any()
    return when(begun, lambda grads: jax.tree.map(jnp.add, grads, jax.grad(penalty)(params)), grads)
