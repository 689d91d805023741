"""The state of an unfinished run after its latest task: one file, which each task replaces."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from natgrad.continual.records import Run, as_json
from natgrad.continual.strategies.base import CurrentTask, RunState, Strategy
from natgrad.files import Format, from_numpy, to_numpy
from natgrad.migrations import runs as migrations

_ADVICE = "Delete it to start that run again."
_FORMAT = Format("natgrad checkpoint", 3, writer="natgrad's runner", advice=_ADVICE)
_CHECKPOINT, _WEIGHTS = "{}.checkpoint", "weights/{}.safetensors"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _stem(run: Run) -> str:
    """Users' names stay out of file names."""
    return f"{_digest(run.method)}-{_digest(run.key)}"


def checkpoint_path(out: Path, run: Run) -> Path:
    return out / _CHECKPOINT.format(_stem(run))


def weights_path(out: Path, run: Run) -> Path:
    return out / _WEIGHTS.format(_stem(run))


def checkpoints_of(out: Path, method: str | None = None, *, weights: bool = False) -> list[Path]:
    """The checkpoints in `out` of one method, or of all, and with `weights` the final weights too."""
    stem = f"{'?' * 12 if method is None else _digest(method)}-{'?' * 12}"
    return [path for form in (_CHECKPOINT, _WEIGHTS)[: 1 + weights] for path in out.glob(form.format(stem))]


def save_checkpoint(path: Path, done: int, run: Run, state: RunState) -> None:
    """Store `state` and the results so far, after `done` tasks."""
    leaves = jax.tree.leaves(state)
    header = {"done": done, "run": as_json(run), "paths": _paths(state)}
    _FORMAT.write(path, header, {str(number): to_numpy(leaf) for number, leaf in enumerate(leaves)})


def resumed(path: Path, first: RunState, strategy: Strategy, task: CurrentTask) -> tuple[int, Run, RunState]:
    """The tasks done, the run and its state. `first` is the run's state before `task`, its first."""
    try:
        old = migrations.read_checkpoint(path)
    except (ValueError, TypeError, KeyError) as error:
        raise _FORMAT.damaged(path, error) from error
    if old is None:
        _, header, arrays = _FORMAT.read(path)
        done, run, leaves = header["done"], header["run"], [arrays[str(i)] for i in range(len(arrays))]
        fixed = _paths(first._replace(memory={}))
        if header["paths"][: len(fixed)] != fixed:
            raise _for_another(path)
    else:
        model, batches = strategy.learner.model, strategy.batches(first, task, 1)
        done, run = old.done, old.run
        leaves = migrations.checkpoint_leaves(old, first, model, lambda: next(batches))
    return done, Run(**run), _restored(first, leaves, path)


def _paths(state: RunState) -> list[str]:
    return [jax.tree_util.keystr(key) for key, _ in jax.tree.leaves_with_path(state)]


def _for_another(path: Path) -> ValueError:
    return ValueError(f"{path} is for another network or optimizer. {_ADVICE}")


def _restored(like: RunState, arrays: list[Any], path: Path) -> RunState:
    """`arrays` in the structure of `like`. Only the memory's, which come last, may have changed shape."""
    leaves, structure = jax.tree.flatten(like)
    restored = list(map(from_numpy, arrays, leaves))
    fixed = range(len(leaves) - len(jax.tree.leaves(like.memory)))
    if len(arrays) != len(leaves) or any(restored[i].shape != np.shape(leaves[i]) for i in fixed):
        raise _for_another(path)
    return jax.tree.unflatten(structure, restored)
