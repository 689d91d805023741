"""A user's .npz or CSV file as one labelled table, with the values as they were written."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from natgrad.data.csv_files import read_csv
from natgrad.data.labels import Column, encode, quote
from natgrad.data.npz_files import read_npz


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Labelled rows, in the order of the file.

    Attributes:
        features: float64 [n, ...].
        labels: int32 [n], indices into `classes`.
        classes: The labels that occur. Whole numbers are in numeric order and spelled as `str(int)`,
            so `int(classes[labels[i]])` is the number in row i.
        tasks: int32 [n], indices into `task_names`, or None.
        task_names: Whole numbers in numeric order, text in order of appearance.
        columns: The headers of a CSV's features, or the name of an archive's feature array.
        is_test: bool [n] if the file has a test part of its own, else None.
    """

    features: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    tasks: np.ndarray | None
    task_names: tuple[str, ...]
    columns: tuple[str, ...]
    is_test: np.ndarray | None = None


def read_table(
    path: str | os.PathLike[str],
    *,
    label: str | None = None,
    task: str | None = None,
    allow_minus_infinity: bool = False,
) -> Table:
    """Read a .npz or CSV file, or raise a ValueError or OSError whose message is fit to print.

    Args:
        path: The file.
        label: The column or array of labels, if it has none of the usual names.
        task: That of tasks. By default one named "task" is used if there is one.
        allow_minus_infinity: Accept −inf among the features: the logit of an impossible class.
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: {'not a regular' if path.exists() else 'no such'} file.")
    try:
        if path.suffix.lower() == ".npz":
            return _from_npz(path, label, task, allow_minus_infinity)
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return _from_csv(path, label, task, allow_minus_infinity)
        raise ValueError("not a .npz, .csv, .tsv or .txt file. Unpack it, or save it as one of those.")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _from_csv(path: Path, label: str | None, task: str | None, minus_infinity: bool) -> Table:
    features, columns, rows, labels, tasks = read_csv(path, label=label, task=task)
    if at := _not_finite(features, minus_infinity):
        raise ValueError(
            f"row {rows[at[0]]}, column {quote(columns[at[1]])}: {features[at]} is not a finite number. "
            "Replace it or delete the row."
        )
    return _table(features, columns, labels, tasks, None)


def _from_npz(path: Path, label: str | None, task: str | None, minus_infinity: bool) -> Table:
    parts, labels, tasks = read_npz(path, label=label, task=task)
    for key, values in parts.items():
        if at := _not_finite(values, minus_infinity):
            raise ValueError(
                f"{key}{list(at)} is {values[at]}, not a finite number. Replace it or drop the row."
            )
    name = next(iter(parts))
    features = np.concatenate(list(parts.values()), dtype=np.float64)
    is_test = np.arange(len(features)) >= len(parts[name]) if len(parts) > 1 else None
    return _table(features, (name,), labels, tasks, is_test)


def _not_finite(values: np.ndarray, minus_infinity: bool) -> tuple[int, ...] | None:
    """The index of the first value that is not allowed."""
    good = values < np.inf if minus_infinity else np.isfinite(values)
    return None if good.all() else tuple(map(int, np.unravel_index(good.argmin(), good.shape)))


def _table(
    features: np.ndarray,
    columns: tuple[str, ...],
    labels: Column,
    tasks: Column | None,
    is_test: np.ndarray | None,
) -> Table:
    task_indices, task_names = (None, ()) if tasks is None else encode(tasks, sort_text=False)
    return Table(features, *encode(labels, sort_text=True), task_indices, task_names, columns, is_test)
