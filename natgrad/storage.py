"""Operators and penalties on disk. The file's header describes the object, and names its arrays."""

import dataclasses
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import PyTree
from natgrad.ewc import EWC, Penalty, PenaltySum
from natgrad.files import Arrays, Format
from natgrad.operators import Dense, Diagonal, EigenKronecker, Kronecker, Operator, Sum
from natgrad.operators.blocks import Atom, Block, Factors, Spectrum
from natgrad.operators.space import Space

_FORMAT = Format("natgrad", 1, writer="natgrad.save", advice="Restore it, or save it again.")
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
    arrays: Arrays = {}
    header = {"paths": space.paths, "shapes": space.shapes, "value": _encode(value, arrays)}
    _FORMAT.write(path, header, arrays)


def load(path: str | os.PathLike[str], *, like: PyTree) -> Any:
    """The operator or penalty saved at `path`, for parameters with the paths and shapes of `like`."""
    _, header, arrays = _FORMAT.read(path)
    space = Space.of(like)
    try:
        shapes = {
            str(name): tuple(shape) for name, shape in zip(header["paths"], header["shapes"], strict=True)
        }
    except _MALFORMED as error:
        raise _FORMAT.damaged(path, error) from error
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
        raise _FORMAT.damaged(path, error) from error


def _encode(value: Any, arrays: Arrays) -> Any:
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


def _decode(value: Any, arrays: Arrays, space: Space) -> Any:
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
