"""Whether stored runs are those of the method at hand.

Equal digests settle that. Unequal ones may not: a comment changes the digest of a hook, and an upgrade of JAX
that of every trace. One stored run is then repeated, and its numbers decide.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from natgrad.continual.active_run import Shared
from natgrad.continual.checkpoints import checkpoint_path
from natgrad.continual.identity import code_digest, digest, software_digest
from natgrad.continual.learner import Learner
from natgrad.continual.methods import CODE, Method, from_python, grid
from natgrad.continual.records import Identity, Record, Run, as_json
from natgrad.continual.strategies.base import RunState
from natgrad.continual.training import Trainer
from natgrad.files import to_numpy
from natgrad.migrations.records import same_source
from natgrad.tracing.digest import digest as traced_digest

_TOLERANCE = 2e-4  # a record rounds its losses to five digits
# Whether a method, run again for up to so many tasks, gives a record's numbers.
Repeats = Callable[[Method, Record, int], bool]


class Verdict(enum.Enum):
    SAME = enum.auto()
    OUTDATED = enum.auto()  # other software gave other results
    CHANGED = enum.auto()  # the user's code may be what gives other results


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


def verdict_on(method: Method, stored: Method, old: Record, new: Record, repeats: Repeats) -> Verdict:
    """Whether the runs of `stored` in the record `old` are those of `method` in `new`."""
    before, now = old.identities.get(method.name), new.identities[method.name]
    outdated, tasks = method.name in old.outdated, old.settings.tasks or 1
    readable = now.code and now.metrics  # a digest is empty if the code cannot be read
    if before and readable and dataclasses.replace(before, backend=now.backend) == now:
        return Verdict.SAME

    same_software = before and (before.software, before.backend) == (now.software, now.backend)
    if before and same_software and (_has_own_code(method) or new.network or new.metrics):
        same = before.step == now.step and not outdated and repeats(method, old, tasks)
        return Verdict.SAME if same else Verdict.CHANGED

    if outdated:  # no run can be repeated, so only the source can tell
        same = all(same_source(as_json(stored)[name], as_json(method)[name]) for name in CODE)
        return Verdict.OUTDATED if same else Verdict.CHANGED

    if repeats(method, old, tasks):
        return Verdict.SAME
    same_code = before and readable and (before.code, before.metrics) == (now.code, now.metrics)
    has_code = _has_own_code(method) or (before and new.metrics)
    return Verdict.CHANGED if has_code and not same_code else Verdict.OUTDATED


def shared_code_changes(old: Record, new: Record, repeats: Repeats) -> list[str]:
    """Whether the user's network or metrics differ from those of `old`, as a change or none."""
    now, earlier = next(iter(new.identities.values())), old.identities.values()
    same_network = not new.network or any(each.network == now.network for each in earlier)
    same_metrics = not new.metrics or any(each.metrics == now.metrics != "" for each in earlier)
    if same_network and same_metrics:
        return []
    if not same_network and any(each.software == now.software for each in earlier):
        return ["the network has changed"]
    # The digests cannot decide, as after an upgrade of JAX. The first task of any stored run can.
    runnable = {m.name: m for m in old.methods if not _has_own_code(m)} | {m.name: m for m in new.methods}
    unrepeatable = set(old.outdated) - old.identities.keys()
    names = [m.name for m in old.methods if m.name in runnable and m.name not in unrepeatable]
    if names:
        same = any(repeats(runnable[name], old, 1) for name in names)
    else:  # a record without digests has nothing better to go by than the source
        labels = [(old.network, new.network), *((old.metrics[k], label) for k, label in new.metrics.items())]
        same = not earlier and all(same_source(*pair) for pair in labels)
    suspects = ["the network"] * (not same_network) + ["a metric"] * (not same_metrics)
    return [] if same else [f"{' or '.join(suspects)} has changed"]


def _has_own_code(method: Method) -> bool:
    return any(from_python(as_json(method)[name]) for name in CODE)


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
