"""natgrad's method and its peers. All train the same adapter on the same batches, with the same schedule."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

import natgrad
from natgrad.finetuning.lora import Adapter
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.replay import turns
from natgrad.finetuning.rows import Rows
from natgrad.finetuning.sketch import FisherSketch
from natgrad.finetuning.training import Training, accumulated, kl_gradient, loss_gradient, schedule
from natgrad.operators import Operator

_penalty_gradient = jax.jit(lambda penalty, adapter: jax.grad(penalty)(adapter))


@jax.jit
def _adam_step(adapter: Adapter, moments: Any, gradient: Adapter, rate: float, momentum: float) -> Any:
    direction, moments = optax.scale_by_adam(momentum, 0.99).update(gradient, moments)
    return optax.tree.add_scale(adapter, -rate, direction), moments


def peer(
    problem: TuningProblem,
    train: Rows,
    *,
    steps: int,
    entries: int,
    seed: int,
    rate: float,
    momentum: float = 0.5,
    strength: float = 0.0,
    penalty: Callable[[Adapter], jax.Array] | None = None,
    kept: KeptRows | None = None,
) -> Iterator[Adapter]:
    """The adapter after each step of Adam on loss + strength · (the `penalty`, or the KL on `kept` rows)."""
    lora, old = problem.change, kept and turns(problem, kept, entries, seed)
    adapter = lora.init(jax.random.key(seed))
    moments = optax.scale_by_adam().init(adapter)
    for step, chunks in enumerate(itertools.islice(problem.batches(train, entries, seed), steps)):
        _, gradient = accumulated(loss_gradient, lora, adapter, chunks, 1.0, None)
        if old and (turn := next(old)).replayed:
            weight = strength * turn.weight
            _, gradient = accumulated(kl_gradient, lora, adapter, turn.replayed, weight, gradient)
        if penalty:
            gradient = optax.tree.add_scale(gradient, strength, _penalty_gradient(penalty, adapter))
        adapter, moments = _adam_step(adapter, moments, gradient, rate * schedule(step, steps), momentum)
        yield jax.block_until_ready(adapter)


def ours(
    problem: TuningProblem, train: Rows, kept: KeptRows, fisher: FisherSketch, **options: Any
) -> Adapter:
    """The adapter that `natgrad.finetune` trains, before it chooses its scale."""
    training = Training(problem, train, [kept], fisher, **options)
    return training.coordinates(collections.deque(training.run(training.start), maxlen=1).pop().z)


def _only(params: Any, paths: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: x if jax.tree_util.keystr(path) in paths else None, params)


def _adapted_part(problem: TuningProblem) -> tuple[natgrad.Model, Any]:
    """The model as a function of the adapted matrices alone, and those. The rest comes as the context."""

    def apply(own: Any, inputs: Any, whole: Any) -> jax.Array:
        params = jax.tree.map(lambda x, y: x if y is None else y, whole, own, is_leaf=lambda x: x is None)
        return problem.model.apply(params, inputs)

    return natgrad.Model(apply, problem.model.likelihood), _only(problem.params, problem.change.matrices)


def ewc_fisher(problem: TuningProblem, rows: Rows, structure: str) -> Operator:
    """`natgrad.fisher` of the adapted matrices."""
    batches = [chunk._replace(context=problem.params) for chunk in problem.chunks(rows)]
    model, own = _adapted_part(problem)
    return natgrad.fisher(
        model, own, batches, structure=structure, estimator="sampled", key=jax.random.key(0)
    )


def ewc_penalty(problem: TuningProblem, rows: Rows, fisher: Operator) -> Callable[[Adapter], jax.Array]:
    """EWC of the adapter's product, at strength 1."""
    model, own = _adapted_part(problem)
    batch = rows.groups[0]._replace(context=problem.params)
    return natgrad.LoRA(model, own, batch, rank=problem.change.rank).penalty(natgrad.EWC(fisher, own))
