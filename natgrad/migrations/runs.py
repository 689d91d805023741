"""The checkpoints and weights that earlier releases left in a run's folder."""

import dataclasses
import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization

from natgrad.ewc import EWC, zero_of_version_1
from natgrad.files import Arrays, from_numpy
from natgrad.model import Batch, Model
from natgrad.operators import EigenKronecker, Kronecker

_FIRST_LINES = {b"natgrad checkpoint 1\n": 1, b"natgrad checkpoint 2\n": 2}
_STRUCTURES = {Kronecker: "kfac", EigenKronecker: "ekfac"}


def weights_checksum_1(header: str, arrays: Arrays) -> str:
    """The checksum of version 1 of a run's weights."""
    content = hashlib.sha256()
    for name in sorted(arrays):
        content.update(f"{arrays[name].dtype} {arrays[name].shape}".encode())
        content.update(arrays[name].tobytes())
    return hashlib.sha256(f"{header}{sorted(arrays)}{content.hexdigest()[:16]}".encode()).hexdigest()


class OldCheckpoint(NamedTuple):
    """Version 1 or 2: a line, a SHA-256, and MessagePack with the state's arrays in one list."""

    version: int
    done: int
    run: dict[str, Any]
    leaves: list[np.ndarray]


def read_checkpoint(path: Path) -> OldCheckpoint | None:
    """The checkpoint at `path`, or None if it is of neither version."""
    with path.open("rb") as file:
        version = _FIRST_LINES.get(file.read(max(map(len, _FIRST_LINES))))
        if version is None:
            return None
        checksum, body = file.read(hashlib.sha256().digest_size), file.read()
    if checksum != hashlib.sha256(body).digest():
        raise ValueError("its checksum does not match")
    content = serialization.msgpack_restore(body)
    return OldCheckpoint(version, operator.index(content["done"]), content["run"], list(content["leaves"]))


def upgraded_leaves(old: OldCheckpoint, like: Any, model: Model, batch: Callable[[], Batch]) -> list[Any]:
    """The arrays of `old` as the leaves of today's run state, whose structure is that of `like`."""
    zeros = like.memory.get("penalty")
    if not (old.version == 1 and zeros and (structure := _STRUCTURES.get(type(zeros[0].fisher)))):
        return old.leaves
    # Version 1 gave a sliced, stacked or scaled weight its diagonal, where it now has a Kronecker block.
    zero = zero_of_version_1(model, like.params, batch(), structure)
    leaves, layout = jax.tree.flatten(like.remember(penalty=(zero,) * len(zeros)))
    if zero.fisher.blocks == zeros[0].fisher.blocks or len(leaves) != len(old.leaves):  # type: ignore[attr-defined]
        return old.leaves
    state = jax.tree.unflatten(layout, map(from_numpy, old.leaves, leaves))
    return jax.tree.leaves(state.remember(penalty=tuple(map(_in_blocks_of, zeros, state.memory["penalty"]))))


def _in_blocks_of(zero: EWC, term: EWC) -> EWC:
    return dataclasses.replace(zero.consolidate(term.fisher, term.anchor), strength=term.strength)
