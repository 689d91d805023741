"""One method's compiled functions. Seed, task, step count, rate, strength and damping are all arguments."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import natgrad
from natgrad.branching import when
from natgrad.continual.methods import Method, importance, make_optimizer
from natgrad.continual.networks import Network, select_head
from natgrad.continual.streams import Stream, View, inputs_of
from natgrad.likelihoods import Categorical, Gaussian


class State(NamedTuple):
    """All that passes from one task to the next. `terms` holds the penalty's terms; unused ones are zero."""

    params: Any
    optimizer: Any
    terms: tuple[natgrad.EWC, ...]


class Lesson(NamedTuple):
    """One run's share of a task: the rows [steps, B] and tasks ([steps], or [steps, B] if joint) to draw."""

    view: View
    rows: Any
    tasks: Any
    values: dict[str, Any]
    key: Any


class Learner:
    """What all methods share: the model, its initialisation and its evaluation."""

    def __init__(self, stream: Stream, network: Network) -> None:
        self.stream, self.network = stream, network
        self.chunk = 512 if jax.default_backend() == "cpu" else 4096  # rows in one call, outside training
        self.model = natgrad.Model(select_head(network, stream.heads, stream.width), Categorical())
        self.init = jax.jit(lambda seed: network.init(jax.random.key(seed), stream.x[:1]))
        self._batch, self._outputs = jax.jit(self.batch), jax.jit(self.model.outputs)

    def batch(self, pool: Any, view: View, rows: Any, task: Any, key: Any = None) -> natgrad.Batch:
        """`rows` of `pool` = (inputs, labels) as `task` shows them."""
        x, y = pool
        return natgrad.Batch(inputs_of(x, view, rows, task), view.labels[task, y[rows]], context=(task, key))

    def batches(self, pool: Any, view: View, rows: np.ndarray, task: int) -> Iterator[natgrad.Batch]:
        """`rows` in batches of one shape, the last filled up with rows of weight zero."""
        for start in range(0, len(rows), self.chunk):
            part = rows[start : start + self.chunk]
            batch = self._batch(pool, view, np.resize(part, self.chunk), np.int32(task))
            yield batch._replace(weights=np.float32(np.arange(self.chunk) < len(part)))

    def predict(self, params: Any, pool: Any, view: View, rows: np.ndarray, task: int) -> tuple[Any, Any]:
        """The logits [n, width] and the targets [n] of `rows`."""
        batches = self.batches(pool, view, rows, task)
        chunks = jax.device_get([(self._outputs(params, batch), batch.targets) for batch in batches])
        logits, targets = (np.concatenate(part)[: len(rows)] for part in zip(*chunks, strict=True))
        return logits, targets


class Trainer:
    """Trains `width` runs of one method side by side."""

    def __init__(self, learner: Learner, method: Method, width: int) -> None:
        self.learner, self.method, self.width = learner, method, width
        self.squared = method.loss == "squared"
        self.model = natgrad.Model(learner.model.apply, Gaussian()) if self.squared else learner.model
        loop = self._loop if width == 1 else jax.vmap(self._loop, (0, 0, 0, None, None, None, None))
        self.loop = jax.jit(loop, donate_argnums=0)
        self.new_optimizer = jax.jit(self._new_optimizer)

    def _optimizer(self, pool: Any, lesson: Lesson, values: dict[str, Any]) -> Any:
        return make_optimizer(self.method, self.model, self._batch(pool, lesson, 0), values)

    def _batch(self, pool: Any, lesson: Lesson, step: Any) -> natgrad.Batch:
        key = jax.random.fold_in(lesson.key, step) if self.learner.network.train else None
        return self._encoded(
            self.learner.batch(pool, lesson.view, lesson.rows[step], lesson.tasks[step], key)
        )

    def _encoded(self, batch: natgrad.Batch) -> natgrad.Batch:
        """`batch` with the targets that the method's loss takes."""
        if not self.squared:
            return batch
        return batch._replace(targets=jax.nn.one_hot(batch.targets, self.learner.stream.width))

    def _new_optimizer(self, params: Any, pool: Any, lesson: Lesson) -> Any:
        return self._optimizer(pool, lesson, lesson.values).init(params)

    def _loop(
        self, live: Any, terms: Any, lesson: Lesson, pool: Any, start: Any, stop: Any, span: Any
    ) -> Any:
        """Steps `start` to `stop` on `live` = (params, optimizer state), and their mean loss.

        The rate's schedule is `span[1]` steps long, of which `span[0]` came before this task.
        """
        penalty = sum(terms[1:], terms[0]) if terms else None

        def step(index: jax.Array, carry: Any) -> Any:
            (params, state), total = carry
            batch = self._batch(pool, lesson, index)
            loss, grads = jax.value_and_grad(self.model.loss)(params, batch)
            left = 1 - (span[0] + index) / span[1] if self.method.schedule == "linear" else 1
            tx = self._optimizer(pool, lesson, lesson.values | {"rate": lesson.values["rate"] * left})
            if self.method.optimizer == "ng":
                updates, state = tx.update(grads, state, params, batch=batch, penalty=penalty)
            else:
                if penalty is not None:  # it is zero in the first task, and can cost more than all the rest
                    pull = functools.partial(jax.grad(penalty), params)
                    grads = when(lesson.tasks[0] > 0, lambda g: jax.tree.map(jnp.add, g, pull()), grads)
                updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), total + loss.astype(jnp.float32)

        live, total = jax.lax.fori_loop(start, stop, step, (live, jnp.float32(0)))
        return live, total / (stop - start)

    def start(self, seed: int, pool: Any, lesson: Lesson) -> State:
        """The state before the first task. Its zero terms have the structure of the later ones."""
        params, terms = self.learner.init(seed), []
        if self.method.penalty is not None and self.learner.stream.count > 1:
            # A real estimate, so that compiling is over before any is timed.
            term = self._term(params, pool, lesson, lesson.rows[0][:1], 0)
            term = term.consolidate(term.fisher, params) if self.method.online else term
            zero = jax.device_put(jax.tree.map(np.zeros_like, term.fisher))
            term = dataclasses.replace(term, fisher=zero)
            terms = [term] * (1 if self.method.online else self.learner.stream.count - 1)
        return State(params, self.new_optimizer(params, pool, lesson), tuple(terms))

    def _term(self, params: Any, pool: Any, lesson: Lesson, rows: np.ndarray, task: int) -> natgrad.EWC:
        batches = map(self._encoded, self.learner.batches(pool, lesson.view, rows, task))
        fisher = importance(self.method, self.model, params, batches, lesson.key)
        return natgrad.EWC(fisher, anchor=params, strength=lesson.values["strength"])

    def remember(self, state: State, pool: Any, lesson: Lesson, rows: np.ndarray, task: int) -> State:
        """`state` with `task`, whose examples are `rows`, in its penalty."""
        term, terms = self._term(state.params, pool, lesson, rows, task), list(state.terms)
        if self.method.online:
            terms[0] = terms[0].consolidate(term.fisher, state.params)
        else:
            terms[task] = term
        return state._replace(terms=tuple(terms))

    def stack(self, trees: list[Any]) -> Any:
        """The runs' `trees` as the loop takes them. The first fills any spare lanes, so one width serves."""
        if self.width == 1:
            return jax.device_put(trees[0])
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees, *trees[:1] * (self.width - len(trees)))

    def lane(self, tree: Any, index: int) -> Any:
        """One run's part of what the loop returns."""
        return tree if self.width == 1 else jax.tree.map(lambda leaf: leaf[index], tree)
