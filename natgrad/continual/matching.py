"""Whether stored runs are those of the method at hand: by its identity, or else by repeating one of them."""

from typing import Any

import jax
import numpy as np

from natgrad.continual.checkpoints import checkpoint_path
from natgrad.continual.identity import code_digest, digest, software_digest
from natgrad.continual.learner import Learner
from natgrad.continual.methods import CODE, grid
from natgrad.continual.records import Identity, Record, Run
from natgrad.continual.sequence import Shared
from natgrad.continual.strategies.base import RunState
from natgrad.continual.training import Trainer
from natgrad.files import to_numpy
from natgrad.tracing.digest import digest as traced_digest

_TOLERANCE = 2e-4  # a record rounds its losses to five digits


def identity_of(trainer: Trainer, shared: Shared, pool: Any) -> Identity:
    """The digests of the method's traced step, of its network, and of the user's own code."""
    method, learner = trainer.strategy.method, trainer.strategy.learner
    run = Run(method=method.name, values=grid(method)[0], seed=0, split="validation")
    active, traces = trainer.begin(run, pool, shared._replace(folder=None)), []
    if active.run.status == "running":  # or its `start` diverged, and there is no state
        carry, block = (active.state, np.float32(0)), next(active.blocks())
        traces.append(traced_digest(trainer.step, carry, block, pool, np.int32(0)))
    if method.head != "linear":
        traces.append(traced_digest(learner.network.features, *learner.shapes, learner.example))  # type: ignore[arg-type]
    return Identity(
        step=digest(traces),
        code=code_digest([getattr(method, name) for name in CODE]),
        network=_network_digest(learner) if shared.encoding.own_network else "",
        metrics=code_digest(sorted(shared.metrics.items())),
        software=software_digest(),
        backend=jax.default_backend(),
    )


def _network_digest(learner: Learner) -> str:
    network, key = learner.network, jax.random.key(0)
    calls = [traced_digest(network.apply, *learner.shapes, learner.example, k) for k in (None, key)]
    return digest([traced_digest(network.init, key), *calls])


def repeats(trainer: Trainer, record: Record, shared: Shared, pool: Any, tasks: int) -> bool:
    """Whether the method, run again for up to so many `tasks`, gives the numbers that the folder holds of it.

    One finished final run decides. Without one, a run in the record and a checkpoint must both agree.
    """
    assert shared.folder is not None
    method, folder, shared = trainer.strategy.method, shared.folder, shared._replace(callback=None)

    def agrees(stored: Run, done: int, state: RunState | None) -> bool:
        run = Run(method=stored.method, values=stored.values, seed=stored.seed, split=stored.split)
        again = trainer.begin(run, pool, shared._replace(folder=None))
        last = min(done, tasks) if again.final else done  # a sweep's run measures only at its end
        while again.run.status == "running" and again.done < last:
            trainer.learn_task([again])
            if not _begins_like(again.run, stored):
                return False
        if again.final and tasks < shared.stream.count:
            return again.done == last or again.run.status == stored.status
        return again.run.status == stored.status and (
            state is None or _close((again.state.params, again.state.memory), (state.params, state.memory))
        )

    own = [run for run in record.runs if run.method == method.name]
    best = max(own, key=lambda run: (run.status == "finished", run.split == "test"), default=None)
    if best and not agrees(best, shared.stream.count, None):
        return False
    if best and (best.status, best.split) == ("finished", "test"):
        return True
    for run in record.sweep(method) + record.finals(method, record.seeds):
        if checkpoint_path(folder, run).exists():
            checkpoint = trainer.begin(run, pool, shared)
            return agrees(checkpoint.run, checkpoint.done, checkpoint.state)
    return best is not None


def _begins_like(run: Run, stored: Run) -> bool:
    """Whether all that `run` has measured so far is what `stored` holds."""
    pairs: list[tuple[Any, Any]] = [(run.loss, stored.loss), (run.accuracy, stored.accuracy)]
    pairs += [(run.metrics.get(name, []), values) for name, values in stored.metrics.items()]
    return all(
        len(new) <= len(old)
        and np.allclose(np.array(new, float), np.array(old[: len(new)], float), _TOLERANCE, equal_nan=True)
        for new, old in pairs
    )


def _close(tree: Any, other: Any) -> bool:
    pairs = zip(
        *([to_numpy(x).astype(float) for x in jax.tree.leaves(t)] for t in (tree, other)), strict=True
    )
    return all(
        x.shape == y.shape and np.linalg.norm(x - y) <= _TOLERANCE * np.linalg.norm(y) for x, y in pairs
    )
