"""A user's .npz or CSV file as one labelled table, with the values as they were written."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from natgrad.data.labels import Column, encode
from natgrad.data.npz_files import read_npz
from natgrad.data.raw_tables import RawTable, with_test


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


def read_table(
    path: str | os.PathLike[str],
    *,
    test: Path | None = None,
    label: str | None = None,
    task: str | None = None,
    text: str | None = None,
    regression: bool = False,
    predictions: bool = False,
) -> Table:
    """Read a .npz or CSV file, or raise a ValueError or OSError whose message is fit to print.

    With `predictions` the features are a classifier's outputs: −inf is the logit of an impossible class, and
    a CSV's columns of text are left out. The other options are those of `load_file`.
    """

    def read(path: Path) -> RawTable:
        if not path.is_file():
            raise FileNotFoundError(
                f"{path}: {'not a regular' if path.exists() else 'no such'} file. Check the path."
            )
        try:
            if path.suffix.lower() in (".csv", ".tsv", ".txt"):
                from natgrad.data.csv_files import read_csv  # Arrow is slow to import

                file = read_csv(path, label, task, text, regression=regression, predictions=predictions)
            elif path.suffix.lower() != ".npz":
                raise ValueError("not a .npz, .csv, .tsv or .txt file. Unpack it, or save it as one.")
            elif text is not None:
                raise ValueError("--text-column names a column of a CSV file. Save the texts as one.")
            else:
                file = read_npz(path, label, task, regression=regression, predictions=predictions)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        labels = _placed(file.labels, path) if isinstance(file.labels, Column) else file.labels
        return file._replace(labels=labels, tasks=file.tasks and _placed(file.tasks, path))

    file = read(path := Path(path).expanduser())
    if test is not None:
        file = with_test(file, read(test), path, test)
    x = file.features
    if x.dtype != object and not (x.dtype == np.uint8 and x.ndim > 2):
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
