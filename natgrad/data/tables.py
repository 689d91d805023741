"""A user's .npz or CSV file as one labelled table, with the values as they were written."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from natgrad.data.labels import Column, encode, fold, joined, quote
from natgrad.data.npz_files import check_finite, first_not_finite, read_npz


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Labelled rows, in the order of the file.

    Attributes:
        features: float64 [n, ...], uint8 images, or an object array [n] of texts.
        labels: int32 [n], indices into `classes`. In regression float64 [n, k], with no classes.
        classes: The labels that occur. Whole numbers are in numeric order and spelled as `str(int)`,
            so `int(classes[labels[i]])` is the number in row i.
        tasks: int32 [n], indices into `task_names`, or None.
        task_names: Whole numbers in numeric order, text in order of appearance.
        columns: The headers of a CSV's features, or the name of an archive's feature array.
        is_test: bool [n] if the file has a test part of its own, else None.
        where: The place of a row's label in its file, for messages.
        skipped: The headers of a CSV's columns that were left out.
    """

    features: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    tasks: np.ndarray | None
    task_names: tuple[str, ...]
    columns: tuple[str, ...]
    is_test: np.ndarray | None = None
    where: Callable[[int], str] = "row {}".format
    skipped: tuple[str, ...] = ()


class _File(NamedTuple):
    """A table whose labels and tasks are still as they are spelled."""

    features: np.ndarray
    columns: tuple[str, ...]
    labels: Column | np.ndarray
    tasks: Column | None
    is_test: np.ndarray | None
    is_csv: bool = False
    skipped: tuple[str, ...] = ()


def read_table(
    path: str | os.PathLike[str],
    *,
    label: str | None = None,
    task: str | None = None,
    text: str | None = None,
    test: str | os.PathLike[str] | None = None,
    regression: bool = False,
    keep_uint8: bool = False,
    predictions: bool = False,
) -> Table:
    """Read a .npz or CSV file, or raise a ValueError or OSError whose message is fit to print.

    Args:
        path: The file.
        label: The column or array of labels, if it has none of the usual names.
        task: That of tasks. By default one named "task" is used if there is one.
        text: The column of a CSV whose text is the input, in the place of numbers.
        test: A second file, with the test rows.
        regression: The labels are numbers to predict.
        keep_uint8: Leave uint8 images as they are.
        predictions: The features are a classifier's outputs. Accept −inf, the logit of an impossible class,
            and leave out a CSV's columns of text.
    """

    def read(path: Path) -> _File:
        if not path.is_file():
            raise FileNotFoundError(f"{path}: {'not a regular' if path.exists() else 'no such'} file.")
        try:
            if path.suffix.lower() in (".csv", ".tsv", ".txt"):
                file = _from_csv(path, label, task, text, regression, predictions)
            elif path.suffix.lower() != ".npz":
                raise ValueError(
                    "not a .npz, .csv, .tsv or .txt file. Unpack it, or save it as one of those."
                )
            elif text is not None:
                raise ValueError("--text-column names a column of a CSV file. Save the texts as one.")
            else:
                file = _from_npz(path, label, task, regression, predictions)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        labels = _placed(file.labels, path) if isinstance(file.labels, Column) else file.labels
        return file._replace(labels=labels, tasks=file.tasks and _placed(file.tasks, path))

    file = read(Path(path).expanduser())
    if test is not None:
        file = _with_test(file, read(Path(test).expanduser()), path, test)
    x = file.features
    if x.dtype != object and not (keep_uint8 and x.dtype == np.uint8 and x.ndim > 2):
        x = np.ascontiguousarray(x, np.float64)
    tasks, task_names = (None, ()) if file.tasks is None else encode(file.tasks, sort_text=False)
    if not isinstance(file.labels, Column):
        return Table(x, file.labels, (), tasks, task_names, file.columns, file.is_test)
    labels, classes = encode(file.labels, sort_text=True)
    return Table(
        x, labels, classes, tasks, task_names, file.columns, file.is_test, file.labels.where, file.skipped
    )


def _placed(column: Column, path: Path) -> Column:
    return column._replace(where=lambda i: f"{path}: {column.where(i)}")


def _from_csv(
    path: Path, label: str | None, task: str | None, text: str | None, regression: bool, predictions: bool
) -> _File:
    """The input is the column `text`, or else every column but the label and the task."""
    from natgrad.data import csv_files  # Arrow is slow to import

    cells = csv_files.read_csv(path, label=label, text=text)
    header = cells.table.column_names
    label = csv_files.find_column(header, label, "label")
    if text is not None:
        text = csv_files.find_column(header, text, "text")
    if task is not None or csv_files.matching(header, None, "task"):
        task = csv_files.find_column(header, task, "task")
    if label in (task, text) or (task and task == text):
        raise ValueError("Two of --label, --task-column and --text-column name the same column.")
    others = [name for name in header if name not in (label, task, text)]
    if text:
        skipped = others
    elif predictions:
        skipped = [name for name in others if not cells.has_numbers(name)]
    else:
        skipped = [name for name in others if cells.is_remark(name)]
    features = [name for name in others if name not in skipped]
    if not text and not features:
        raise ValueError("the table has no column of features.")

    numeric = [*features, label] if regression else features
    numbers = cells.numbers(numeric) if numeric else np.empty((0, 0))
    if at := first_not_finite(numbers, minus_infinity=predictions):
        raise ValueError(
            f"{cells.where(at[0], numeric[at[1]])}: {numbers[at]} is not a finite number. "
            "Replace it or delete the row."
        )
    labels = numbers[:, -1:] if regression else cells.categories(label)
    tasks = cells.categories(task) if task else None
    x, columns = (cells.texts(text), [text]) if text else (numbers[:, : len(features)], features)
    if skipped and not predictions:  # whose report names them
        reason = "the text is the only input" if text else "a text that never changes is no feature"
        unused = ", ".join(map(quote, skipped[:8]))
        warnings.warn(f"{path}: {reason}, so these columns are not used: {unused}.", stacklevel=4)
    del cells
    csv_files.release_memory()
    return _File(x, tuple(columns), labels, tasks, None, is_csv=True, skipped=tuple(skipped))


def _from_npz(
    path: Path, label: str | None, task: str | None, regression: bool, minus_infinity: bool
) -> _File:
    parts, labels, tasks = read_npz(path, label=label, task=task, regression=regression)
    check_finite(parts, minus_infinity=minus_infinity)
    name, x = next(iter(parts)), np.concatenate(list(parts.values()))
    return _File(x, (name,), labels, tasks, np.arange(len(x)) >= len(parts[name]) if len(parts) > 1 else None)


def _with_test(train: _File, test: _File, path: object, test_path: object) -> _File:
    """The rows of both files. A CSV's columns are matched by name."""
    if train.is_test is not None or test.is_test is not None:
        owner = test_path if train.is_test is None else path
        raise ValueError(f"{owner} has training and test parts of its own. Leave out --test-data.")
    if (train.tasks is None) != (test.tasks is None):
        raise ValueError(f"Only one of {path} and {test_path} names its rows' tasks. Name them in both.")
    x = test.features
    if train.is_csv and test.is_csv and x.ndim == 2:
        places = {fold(name): j for j, name in enumerate(test.columns)}
        places |= {name: j for j, name in enumerate(test.columns)}
        order = [places.get(name, places.get(fold(name), -1)) for name in train.columns]
        lone = [name for name, j in zip(train.columns, order, strict=True) if j < 0]
        for name in lone or [test.columns[j] for j in sorted(set(range(x.shape[1])) - set(order))]:
            raise ValueError(
                f"Only one of {path} and {test_path} has a column {quote(name)}. Give both the same."
            )
        x = x[:, order]
    for kind, ours, theirs in (("an example", train.features, x), ("a target", train.labels, test.labels)):
        if (
            isinstance(ours, np.ndarray)
            and isinstance(theirs, np.ndarray)
            and ours.shape[1:] != theirs.shape[1:]
        ):
            raise ValueError(
                f"{test_path}: {kind} has shape {theirs.shape[1:]}, but {ours.shape[1:]} in {path}. "
                "Give both the same form."
            )
    labels: Column | np.ndarray
    if isinstance(train.labels, Column) and isinstance(test.labels, Column):
        labels = joined(train.labels, test.labels)
    else:
        labels = np.concatenate([train.labels, test.labels])
    x = np.concatenate([train.features, x])
    tasks = train.tasks and test.tasks and joined(train.tasks, test.tasks)
    return _File(x, train.columns, labels, tasks, np.arange(len(x)) >= len(train.features))
