"""Operators and penalties on disk: a safetensors file whose header describes the object."""

import dataclasses
import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from natgrad.checks import PyTree
from natgrad.ewc import EWC, Penalty, PenaltySum
from natgrad.files import write_atomically
from natgrad.operators import Dense, Diagonal, EigenKronecker, Kronecker, Operator, Sum
from natgrad.operators.blocks import Atom, Block, Factors, Spectrum
from natgrad.operators.space import Space

VERSION = 1
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
# These names, and the names of the fields, are the format. To rename one, migrate in `load`.
_KINDS: dict[str, Any] = {
    "dense": Dense,
    "diagonal": Diagonal,
    "kfac": Kronecker,
    "ekfac": EigenKronecker,
    "sum": Sum,
    "ewc": EWC,
    "penalties": PenaltySum,
    "block": Block,
    "atom": Atom,
}


def save(path: str | os.PathLike[str], value: Operator | Penalty) -> None:
    """Write an operator or a penalty to `path`. An interrupted write leaves the earlier file whole."""
    if not isinstance(value, Operator | Penalty):
        raise TypeError(f"save takes a path and then an operator or a penalty; got {type(value).__name__}.")
    space = value.space if isinstance(value, Operator) else value.terms[0].fisher.space
    arrays: dict[str, np.ndarray] = {}
    header = json.dumps(
        {"paths": space.paths, "shapes": space.shapes, "value": _encode(value, arrays)}, default=int
    )
    metadata = {
        "format": "natgrad",
        "version": str(VERSION),
        "header": header,
        "sha256": _digest(header, arrays),
    }
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def load(path: str | os.PathLike[str], *, like: PyTree) -> Any:
    """The operator or penalty saved at `path`, for parameters with the paths and shapes of `like`."""
    header, arrays = _read(Path(path))
    space = Space.of(like)
    try:
        shapes = {
            str(name): tuple(shape) for name, shape in zip(header["paths"], header["shapes"], strict=True)
        }
    except _MALFORMED as error:
        raise _damaged(path, error) from error
    Space(None, tuple(shapes), tuple(shapes.values())).require(
        space, f"{path} was saved for other parameters. Load it with those, then call grow if they grew."
    )
    if jnp.result_type(float) != np.float64 and any(x.dtype == np.float64 for x in arrays.values()):
        warnings.warn(
            f"{path} holds float64, which is rounded to float32 unless jax_enable_x64 is on.", stacklevel=2
        )
    try:
        return _decode(header["value"], arrays, space)
    except _MALFORMED as error:
        raise _damaged(path, error) from error


def _read(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    path.open("rb").close()  # a missing or unreadable file raises the usual error
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            ours = metadata.get("format") == "natgrad"
            arrays = {name: file.get_tensor(name) for name in file.keys() if ours}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError, OSError) as error:
        raise _damaged(path, error) from error
    if not ours:
        raise ValueError(f"{path} was not written by natgrad.save.")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, not {VERSION}. Upgrade natgrad to read it."
        )
    if metadata.get("sha256") != _digest(metadata.get("header", ""), arrays):
        raise _damaged(path, "its checksum does not match")
    return json.loads(metadata["header"]), arrays


def _damaged(path: Any, cause: Any) -> ValueError:
    return ValueError(
        f"{path} is truncated, damaged or no natgrad file ({cause}). Restore it, or save it again."
    )


def _digest(header: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON, in which a string names an array and an object with a "kind" is one of `_KINDS`."""
    if isinstance(value, jax.Array | np.ndarray):
        arrays[name := str(len(arrays))] = np.asarray(value, order="C")
        return name
    kind = next((name for name, cls in _KINDS.items() if type(value) is cls), None)
    if kind is None and isinstance(value, Operator):
        raise ValueError(
            'An implicit operator holds a model, so it cannot be saved. Use structure="dense" or "kfac".'
        )
    if kind is None:
        return [_encode(item, arrays) for item in value] if isinstance(value, tuple | list) else value
    fields = (
        value._asdict()
        if isinstance(value, Atom | Block)
        else {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    )
    fields.pop("space", None)
    if kind == "ewc":
        fields["anchor"] = jax.tree.leaves(fields["anchor"])
    return {"kind": kind, **{name: _encode(item, arrays) for name, item in fields.items()}}


def _decode(value: Any, arrays: dict[str, np.ndarray], space: Space) -> Any:
    if isinstance(value, str):
        return jnp.asarray(arrays[value])
    if isinstance(value, list):
        return tuple(_decode(item, arrays, space) for item in value)
    if not isinstance(value, dict):
        return value
    cls = _KINDS[value["kind"]]
    fields = {name: _decode(item, arrays, space) for name, item in value.items() if name != "kind"}
    if part := {Kronecker: Factors, EigenKronecker: Spectrum}.get(cls):
        fields["parts"] = tuple(part(*arrays) for arrays in fields["parts"])
    if cls is EWC:
        fields["anchor"] = space.unflatten(fields["anchor"])
    return cls(space=space, **fields) if issubclass(cls, Operator) else cls(**fields)
