"""Names for the entries of θ, and tables (pandas, Polars) as inputs."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from natgrad.checks import is_float

MAX_LISTED = 6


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


def columns_of(inputs: Any) -> tuple[str, ...]:
    """The names of a table's columns, and none for any other inputs."""
    return tuple(map(str, getattr(inputs, "columns", ())))


def as_numbers(inputs: Any) -> Any:
    """`inputs` with each table as an array. Columns of mixed types, such as dummies among floats, convert."""

    def convert(table: Any) -> Any:
        if not columns_of(table) or np.asarray(table).dtype != object:
            return table
        return np.column_stack([_column(table, name) for name in table.columns])

    return jax.tree.map(convert, inputs)


def _column(table: Any, name: Any) -> np.ndarray:
    try:
        return np.asarray(table[name], float)
    except (TypeError, ValueError):
        raise ValueError(
            f"The column {name!r} does not hold numbers. Encode it, as pandas.get_dummies does, or drop it."
        ) from None


def require_aligned(*fields: Any) -> None:
    """Rows are matched by position, whereas a pandas user expects that they are matched by index."""
    indexes = [x.index for x in jax.tree.leaves(fields) if hasattr(getattr(x, "index", None), "equals")]
    if not all(index.equals(indexes[0]) or len(index) != len(indexes[0]) for index in indexes):
        raise ValueError(
            "The tables and series have different indexes, so their rows may not match. Align them, or pass "
            "them as arrays with .to_numpy() to match rows by position."
        )
