"""A user's file or folder as a data set: split into training and test rows, and scaled."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from natgrad.data.datasets import Dataset
from natgrad.data.labels import quote
from natgrad.data.leaks import refuse_row_order
from natgrad.data.splits import checksum, held_out_rows
from natgrad.data.tables import Table, read_table


def load_file(
    path: str | os.PathLike[str],
    *,
    label: str | None = None,
    task: str | None = None,
    text: str | None = None,
    test: str | os.PathLike[str] | None = None,
    regression: bool = False,
    image_size: int | None = None,
    keep_uint8: bool = False,
) -> Dataset:
    """Load a .npz or CSV file, or a folder of images.

    Unless the data have a test part, a fixed fifth of each class in each task is held out. Numbers are scaled
    by statistics of the training rows: vectors and regression targets column by column to mean 0 and
    variance 1, and an archive's images as a whole to [0, 1]. A folder's pixels are divided by the
    largest value of their bit depth.

    Args:
        path: The file or folder.
        label: The column or array of labels, if it has none of the usual names.
        task: That of tasks. By default one named "task" is used if there is one.
        text: The column of a CSV whose text is the input, in the place of numbers.
        test: A second file or folder, with the test examples.
        regression: The labels are numbers to predict.
        image_size: Scale and crop a folder's images to squares of this side.
        keep_uint8: Leave 8-bit images as uint8, for the caller to scale by `pixel_range`.
    """
    path, test = Path(path).expanduser(), None if test is None else Path(test).expanduser()
    if test and test.exists() and path.exists() and test.samefile(path):
        raise ValueError(f"--data and --test-data are both {path}. Leave out --test-data.")
    if is_folder := path.is_dir():
        from natgrad.data.image_folders import read_images

        if label or task or text or regression:
            raise ValueError(
                f"{path} is a folder of images, whose subfolders are the classes. "
                "--label, --task-column, --text-column and --regression are for files."
            )
        table = read_images(path, test=test, size=image_size)
    elif image_size is not None:
        raise ValueError(f"--image-size is for a folder of images, and {path} is not one. Leave it out.")
    else:
        table = read_table(path, test=test, label=label, task=task, text=text, regression=regression)
    is_test = _test_rows(table, path)
    refuse_row_order(table, path)

    x, y, tasks = table.features, table.labels, table.tasks
    # A file's numbers have one checksum, whatever their type.
    digest = checksum(
        x, y, is_test, tasks, table.classes, table.task_names, uint8_as=np.uint8 if is_folder else np.float64
    )
    scaling: dict[str, Any] = {}
    if is_folder:
        if not keep_uint8 or x.dtype != np.uint8:
            white = 2.0 ** max(8, int(x.max()).bit_length()) - 1  # cameras put 10 to 14 bits in 16-bit files
            x, scaling["input_scale"] = np.divide(x, white, dtype=np.float32), white
    elif keep_uint8 and x.dtype == np.uint8:
        pixels = x.reshape(len(x), -1)
        darkest, brightest = int(pixels.min(1)[~is_test].min()), int(pixels.max(1)[~is_test].max())
        scaling["pixel_range"] = darkest, max(brightest, darkest + 1)
    elif x.dtype != object:
        x, scaling["input_shift"], scaling["input_scale"] = _scaled(
            x.astype(float, copy=False), ~is_test, path
        )
    if regression:
        y, scaling["target_shift"], scaling["target_scale"] = _scaled(y, ~is_test, path)
        if np.isinf(scaling["target_scale"]).any():
            raise ValueError(f"{path}: a target is the same in every training row. Check --label.")
    train_task, test_task = (None, None) if tasks is None else (tasks[~is_test], tasks[is_test])
    rows = x[~is_test], y[~is_test], x[is_test], y[is_test]
    name = path.resolve().name if is_folder else path.name
    return Dataset(name, *rows, table.classes, train_task, test_task, table.task_names, digest, **scaling)


def _test_rows(table: Table, path: Path) -> np.ndarray:
    """bool [n]: the table's own test part or else a fixed one, with every class and task on both sides."""
    if len(table.classes) == 1:
        advice = "Give the folder above it" if path.is_dir() else "Check --label"
        raise ValueError(f"{path}: every label is {quote(table.classes[0])}. {advice}.")
    y, tasks, test = table.labels if table.classes else None, table.tasks, table.is_test
    if test is None:
        groups = np.zeros(len(table.labels), np.int64) if tasks is None else tasks.astype(np.int64)
        test = held_out_rows(groups if y is None else groups * len(table.classes) + y)
    for kind, indices, names in (("class", y, table.classes), ("task", tasks, table.task_names)):
        if indices is not None and (lone := np.setxor1d(indices[test], indices[~test])).size:
            maybe_number = kind == "class" and path.is_file() and names[lone[0]].isdigit()
            hint = " If the label is a number to predict, see --regression." if maybe_number else ""
            raise ValueError(
                f"{path}: {kind} {quote(names[lone[0]])}, with {np.sum(indices == lone[0])} row(s), "
                "is not in both the training and the test data. Check its spelling, add rows or delete it."
                + hint
            )
    return test


def _scaled(values: np.ndarray, train: np.ndarray, path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(x − shift) / scale in float32, the shift and the scale: infinite where training has no spread."""
    x = values.reshape(len(values), -1) if values.ndim < 3 else values
    seen = x[train]
    with np.errstate(over="ignore", invalid="ignore"):  # the result is checked
        if x.ndim == 2:
            peak = np.abs(seen).max(axis=0)
            seen /= np.where(peak > 0, peak, 1)  # so that no square overflows, and a constant is exactly ±1
            shift, spread = peak * seen.mean(axis=0), peak * seen.std(axis=0)
        else:
            shift, spread = seen.min(), np.ptp(seen)
        del seen
        scale = np.where(spread > 0, spread, np.inf)
        x = x - shift
        x /= scale
        x = x.astype(np.float32)
    if not np.isfinite(x).all():
        raise ValueError(
            f"{path}: a test value is over 1e38 times the spread of the training data. Correct it."
        )
    return x, np.asarray(shift), scale
