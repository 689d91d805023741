"""What a reader finds in a file, and how a file of test rows joins one of training rows."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from natgrad.data.labels import Column, fold, joined, quote


class RawTable(NamedTuple):
    """A `Table` whose labels and tasks are still as they are spelled. In regression the labels are [n, k]."""

    features: np.ndarray
    columns: tuple[str, ...]
    labels: Column | np.ndarray
    tasks: Column | None
    is_test: np.ndarray | None = None
    has_header: bool = False
    skipped: tuple[str, ...] = ()


def first_not_finite(values: np.ndarray, *, minus_infinity: bool = False) -> tuple[int, ...] | None:
    """The index of the first value that is not allowed."""
    good = values < np.inf if minus_infinity else np.isfinite(values)
    return None if good.all() else tuple(map(int, np.unravel_index(good.argmin(), good.shape)))


def with_test(train: RawTable, test: RawTable, path: Path, test_path: Path) -> RawTable:
    """The rows of both files. Columns with headers are matched by name."""
    if train.is_test is not None or test.is_test is not None:
        owner = test_path if train.is_test is None else path
        raise ValueError(f"{owner} has training and test parts of its own. Leave out --test-data.")
    if (train.tasks is None) != (test.tasks is None):
        raise ValueError(f"Only one of {path} and {test_path} names its rows' tasks. Name them in both.")

    def stacked(kind: str, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        if ours.shape[1:] != theirs.shape[1:]:
            raise ValueError(
                f"{test_path}: {kind} has shape {theirs.shape[1:]}, but {ours.shape[1:]} in {path}. "
                "Give both the same form."
            )
        return np.concatenate([ours, theirs])

    x = test.features
    if train.has_header and test.has_header and x.ndim == 2:
        places = {fold(name): j for j, name in enumerate(test.columns)}
        places |= {name: j for j, name in enumerate(test.columns)}
        order = [places.get(name, places.get(fold(name), -1)) for name in train.columns]
        lone = [name for name, j in zip(train.columns, order, strict=True) if j < 0]
        if lone := lone or [name for j, name in enumerate(test.columns) if j not in order]:
            raise ValueError(
                f"Only one of {path} and {test_path} has a column {quote(lone[0])}. Give both the same."
            )
        x = x[:, order]
    x = stacked("an example", train.features, x)
    labels: Column | np.ndarray
    if isinstance(train.labels, Column) and isinstance(test.labels, Column):
        labels = joined(train.labels, test.labels)
    else:
        labels = stacked("a target", np.asarray(train.labels), np.asarray(test.labels))
    tasks = train.tasks and test.tasks and joined(train.tasks, test.tasks)
    return RawTable(x, train.columns, labels, tasks, np.arange(len(x)) >= len(train.features))
