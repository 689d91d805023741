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

from natgrad.checks import PyTree
from natgrad.estimation.in_step import BatchFisher
from natgrad.ewc import EWC
from natgrad.files import Arrays, from_numpy
from natgrad.migrations import states
from natgrad.model import Batch, Model, as_data
from natgrad.operators import EigenKronecker, Kronecker

_FIRST_LINES = {b"natgrad checkpoint 1\n": 1, b"natgrad checkpoint 2\n": 2}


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


def checkpoint_leaves(old: OldCheckpoint, like: Any, model: Model, batch: Callable[[], Batch]) -> list[Any]:
    """The arrays of `old` as the leaves of today's run state, whose structure is that of `like`."""
    arrays = iter(old.leaves)
    leaves, memory = states.upgraded_leaves(arrays, like._replace(memory={})), list(arrays)
    zeros = like.memory.get("penalty")
    if old.version > 1 or not zeros or not isinstance(zeros[0].fisher, Kronecker | EigenKronecker):
        return leaves + memory
    zero = _in_blocks_of_version_1(zeros[0], model, like.params, batch())
    wanted, structure = jax.tree.flatten(like.memory | {"penalty": (zero,) * len(zeros)})
    if zero.fisher.blocks == zeros[0].fisher.blocks or len(wanted) != len(memory):  # type: ignore[attr-defined]
        return leaves + memory
    stored = jax.tree.unflatten(structure, map(from_numpy, memory, wanted))
    terms = (
        dataclasses.replace(zero.consolidate(term.fisher, term.anchor), strength=term.strength)
        for zero, term in zip(zeros, stored["penalty"], strict=True)
    )
    return leaves + jax.tree.leaves(stored | {"penalty": tuple(terms)})


def _in_blocks_of_version_1(zero: Any, model: Model, params: PyTree, batch: Batch) -> EWC:
    """The penalty `zero` with a diagonal for each weight that is sliced, stacked or scaled."""
    derived: set[int] = set()

    def find(params: PyTree, data: Any) -> None:
        layers = BatchFisher(model, params, data).layers
        derived.update(layer.block.weight for layer in layers if any(s.view.derived for s in layer.sites))

    jax.eval_shape(find, params, as_data(model, batch))
    fisher = zero.fisher
    kept = {b: part for b, part in zip(fisher.blocks, fisher.parts, strict=True) if b.weight not in derived}
    taken = {leaf for block in kept for leaf in block.leaves}
    rest = tuple(None if i in taken else leaf for i, leaf in enumerate(jax.tree.leaves(params)))
    return dataclasses.replace(
        zero, fisher=dataclasses.replace(fisher, blocks=tuple(kept), parts=tuple(kept.values()), rest=rest)
    )
