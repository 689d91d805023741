"""Names for the entries of θ."""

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
