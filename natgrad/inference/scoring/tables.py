"""Tables, series, lists and masked arrays as arrays of numbers, and the names that they give parameters."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from natgrad.checks import is_float

MAX_LISTED = 6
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


def listed(items: Sequence[Any] | np.ndarray) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return ", ".join(map(str, items[:MAX_LISTED])) + more


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "params"


def parameter_names(params: Any, columns: Sequence[str | None] = ()) -> tuple[str, ...]:
    """A name for each float of `params`. Where it is the coefficient of a column, `columns` names that."""
    names: list[str] = []
    for path, leaf in jax.tree.leaves_with_path(params):
        if not is_float(leaf):
            continue
        own = columns[len(names) : len(names) + np.size(leaf)] or [None] * np.size(leaf)
        uses, name = Counter(own), leaf_name(path)
        for index, column in zip(np.ndindex(np.shape(leaf)), own, strict=True):
            if not index:
                names.append(name)
            elif column is None or uses[column] > 1:
                names.append(f"{name}{list(index)} {column or ''}".rstrip())
            else:
                names.append(f"{name}[{column}]" if path else column)
    return tuple(names)


def coefficient_columns(
    columns: Sequence[str], inputs: np.ndarray, sensitivity: Callable[[np.ndarray], np.ndarray]
) -> list[str | None]:
    """For each parameter, the column that it is the coefficient of, if there is one.

    Matching sizes would mislabel a model such as `w[0] + x @ w[1:]`, so the model is asked instead.
    `sensitivity` gives Σ|∂f/∂θ| for each of some rows. A coefficient's vanishes with just one column, or
    changes with just one.
    """
    typical = np.abs(inputs).max(0)
    rows = np.vstack([typical, np.where(np.eye(len(columns), dtype=bool), 0, typical)])
    whole, *without = sensitivity(rows)
    vanishes, changes = (np.array(without) == 0) & (whole != 0), ~np.isclose(without, whole, atol=0)
    found = np.where(vanishes.sum(0) == 1, vanishes, changes)
    return [columns[hits.argmax()] if hits.sum() == 1 else None for hits in found.T]
