"""The state of an unfinished run after its latest task: one file, replaced atomically, with no pickle."""

import hashlib
import operator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization

from natgrad.continual.identity import is_key, to_numpy
from natgrad.continual.records import Run, as_json
from natgrad.files import write_atomically

# One reader serves both versions. What differs in their penalties is in `migrations`.
_FIRST_LINES = (b"natgrad checkpoint 1\n", b"natgrad checkpoint 2\n")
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


def save_checkpoint(path: Path, done: int, run: Run, state: Any) -> None:
    """Store `state` and the results so far, after `done` tasks."""
    content = {
        "done": done,
        "run": as_json(run),
        "leaves": [to_numpy(leaf) for leaf in jax.tree.leaves(state)],
    }
    body = serialization.msgpack_serialize(content, in_place=True)
    write_atomically(path, _FIRST_LINES[-1] + hashlib.sha256(body).digest() + body)


def is_of_version_1(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_FIRST_LINES[0])) == _FIRST_LINES[0]


def load_checkpoint(path: Path, like: Any, *, resizable: int = 0) -> tuple[int, Run, Any]:
    """What `save_checkpoint` stored, with the state in the structure of `like`.

    Its last `resizable` arrays may have other shapes than those of `like`, as in a memory that grows.
    """
    data, advice = path.read_bytes(), "Delete it to start that run again."
    body = data[len(_FIRST_LINES[0]) + hashlib.sha256().digest_size :]
    try:
        checksum = hashlib.sha256(body).digest()
        if not data.startswith(tuple(line + checksum for line in _FIRST_LINES)):
            raise ValueError("wrong first line or checksum")
        content = serialization.msgpack_restore(body)
        done, run = operator.index(content["done"]), Run(**content["run"])
        stored = [jnp.asarray(leaf) for leaf in content["leaves"]]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is of another version. {advice}") from error
    leaves, structure = jax.tree.flatten(like)
    restored = [_like(array, leaf) for array, leaf in zip(stored, leaves, strict=False)]
    fixed = range(len(leaves) - resizable)
    if len(stored) != len(leaves) or any(restored[i].shape != jnp.shape(leaves[i]) for i in fixed):
        raise ValueError(f"{path} is for another network or optimizer. {advice}")
    return done, run, jax.tree.unflatten(structure, restored)


def _like(array: Any, leaf: Any) -> jax.Array:
    """A stored array, as a random key again if `leaf` is one."""
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        if is_key(leaf)
        else jnp.asarray(array)
    )
