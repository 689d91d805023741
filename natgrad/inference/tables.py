"""Data as a statistician holds it (tables, series, lists, masked arrays), as arrays of numbers."""

from functools import partial
from typing import Any

import jax
import numpy as np

# Even under x64, JAX takes the logarithm or the quotient of these in float32. uint32 may be a raw key.
_NARROW_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16")
_NUMBER_KINDS, _TIME_KINDS = "biuf", {"m", "M"}


def columns_of(inputs: Any) -> tuple[str, ...]:
    """The names of a table's columns, and none for any other inputs."""
    return tuple(map(str, getattr(inputs, "columns", ())))


def as_numbers(name: str, field: Any) -> Any:
    """The batch's field of this `name`, with arrays of numbers as its leaves. What is missing becomes NaN."""
    if isinstance(field, list) and all(map(np.isscalar, jax.tree.leaves(field))):
        field = np.asarray(field)
    return jax.tree.map_with_path(partial(_as_array, name), field)


def _as_array(name: str, path: Any, leaf: Any) -> Any:
    if np.ma.is_masked(leaf):
        return leaf.astype(float).filled(np.nan)
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if str(array.dtype) in _NARROW_INTEGERS:
        return np.asarray(array, np.int64)
    if isinstance(array, jax.Array) or array.dtype.kind in _NUMBER_KINDS:
        return array
    if columns_of(leaf):  # of mixed types, such as dummies among floats
        return np.column_stack([_as_floats(f"The column {c!r}", leaf[c]) for c in leaf.columns])
    return _as_floats(f"`{name}{jax.tree_util.keystr(path)}`", leaf)


def _as_floats(label: str, column: Any) -> np.ndarray:
    dtypes = getattr(column, "dtype", None), np.asarray(column).dtype
    if {getattr(dtype, "kind", None) for dtype in dtypes} & _TIME_KINDS:
        raise ValueError(
            f"{label} holds dates or durations, which have no unit as numbers. Choose one, as "
            "(dates - dates.min()).dt.days does."
        )
    try:
        return np.asarray(column, float)
    except (TypeError, ValueError):
        raise ValueError(
            f"{label} does not hold numbers. Encode it, as pandas.get_dummies does, or drop it."
        ) from None


def require_aligned(*fields: Any) -> None:
    """Rows are matched by position, whereas a pandas user expects that they are matched by index."""
    indexes = [x.index for x in jax.tree.leaves(fields) if hasattr(getattr(x, "index", None), "equals")]
    if not all(index.equals(indexes[0]) or len(index) != len(indexes[0]) for index in indexes):
        raise ValueError(
            "The tables and series have different indexes, so their rows may not match. Align them, or pass "
            "them as arrays with .to_numpy() to match rows by position."
        )
