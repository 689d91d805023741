"""The state of an unfinished run after its latest task: one file, replaced atomically, with no pickle."""

import hashlib
import operator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization

from natgrad.continual.records import Run, as_json
from natgrad.files import write_atomically

_MAGIC = b"natgrad checkpoint 1\n"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def checkpoint_path(out: Path, run: Run) -> Path:
    """Where `run` keeps its checkpoint. Users' names stay out of file names."""
    return out / f"{_digest(run.method)}-{_digest(run.key)}.checkpoint"


def checkpoints_of(out: Path, method: str | None = None) -> list[Path]:
    """The checkpoints in `out` of one method, or of all."""
    return list(out.glob(f"{'?' * 12 if method is None else _digest(method)}-{'?' * 12}.checkpoint"))


def save_checkpoint(path: Path, done: int, run: Run, state: Any) -> None:
    """Store `state` and the results so far, after `done` tasks."""
    content = {"done": done, "run": as_json(run), "leaves": jax.device_get(jax.tree.leaves(state))}
    body = serialization.msgpack_serialize(content)
    write_atomically(path, _MAGIC + hashlib.sha256(body).digest() + body)


def load_checkpoint(path: Path, like: Any) -> tuple[int, Run, Any]:
    """What `save_checkpoint` stored, with the state in the structure of `like`."""
    data, advice = path.read_bytes(), "Delete it to start that run again."
    body = data[len(_MAGIC) + 32 :]
    try:
        if not data.startswith(_MAGIC + hashlib.sha256(body).digest()):
            raise ValueError("wrong first line or checksum")
        content = serialization.msgpack_restore(body)
        done, run = operator.index(content["done"]), Run(**content["run"])
        stored = [jnp.asarray(leaf) for leaf in content["leaves"]]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is of another version. {advice}") from error
    leaves, structure = jax.tree.flatten(like)
    if [leaf.shape for leaf in stored] != [jnp.shape(leaf) for leaf in leaves]:
        raise ValueError(f"{path} is for another network or optimizer. {advice}")
    return done, run, jax.tree.unflatten(structure, stored)
