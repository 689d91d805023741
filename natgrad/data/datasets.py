"""The runner's datasets, built in or from a user's file, split and scaled for training."""

import dataclasses
import hashlib
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from natgrad.data.idx import download_idx, find_idx, read_idx
from natgrad.data.labels import quote
from natgrad.data.tables import Table, read_table


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test rows: x is float32 [n, ...], and y is int32 [n] and indexes `classes`.

    Built-in images are [n, H, W] in [0, 1]. `train_task` and `test_task` are int32 [n] and index
    `task_names`, if the data come with tasks. `checksum` is a SHA-256 of the content, not of the files.
    """

    name: str
    train_x: np.ndarray
    train_y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray
    classes: tuple[str, ...]
    train_task: np.ndarray | None = None
    test_task: np.ndarray | None = None
    task_names: tuple[str, ...] = ()
    checksum: str = ""


class _Source(NamedTuple):
    classes: tuple[str, ...]
    mirrors: tuple[str, ...]
    sha256: tuple[str, ...]  # of each of _FILES, unpacked


_DIGITS = tuple("0123456789")
_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_SOURCES = {
    "mnist": _Source(
        _DIGITS,
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": _Source(
        (
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}


def load_dataset(name: str, *, data_dir: str | os.PathLike[str] | None = None) -> Dataset:
    """Load "digits", "mnist" or "fashion-mnist".

    The last two are read from the IDX files in `data_dir`, or else downloaded once into the user's cache.
    """
    if name == "digits":
        if data_dir is not None:
            raise ValueError("digits needs no --data-dir. Leave it out, or choose mnist or fashion-mnist.")
        return _digits()
    if name not in _SOURCES:
        raise ValueError(f"Unknown dataset {name!r}. Choose from digits, {', '.join(_SOURCES)}.")
    import pooch

    source, arrays = _SOURCES[name], []
    for file, sha256 in zip(_FILES, source.sha256, strict=True):
        if data_dir is None:
            path = download_idx(pooch.os_cache("natgrad") / name, file, mirrors=source.mirrors, sha256=sha256)
        else:
            path = find_idx(Path(data_dir).expanduser(), file)
        arrays.append(read_idx(path, sha256=sha256))
    train_x, test_x = (np.divide(images, 255, dtype=np.float32) for images in arrays[::2])
    train_y, test_y = (labels.astype(np.int32) for labels in arrays[1::2])
    return Dataset(name, train_x, train_y, test_x, test_y, source.classes, checksum=_checksum(source.sha256))


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = (digits.images / 16).astype(np.float32), digits.target.astype(np.int32)
    test = _test_rows(y)
    return Dataset("digits", x[~test], y[~test], x[test], y[test], _DIGITS, checksum=_checksum(x, y, test))


def load_file(path: str | os.PathLike[str], *, label: str | None = None, task: str | None = None) -> Dataset:
    """Load a user's .npz or CSV file; `label` and `task` name its columns or arrays.

    Unless the file has a test part, a fixed fifth of each class in each task is held out. Features are
    scaled by statistics of the training rows: vectors column by column to mean 0 and variance 1, and
    images as a whole to [0, 1].
    """
    table = read_table(path, label=label, task=task)
    y, tasks, test = table.labels, table.tasks, table.is_test
    if len(table.classes) < 2:
        raise ValueError(f"{path}: every label is {quote(table.classes[0])}. Check --label.")
    if test is None:
        test = _test_rows(y if tasks is None else tasks.astype(np.int64) * len(table.classes) + y)
    for kind, indices, names in (("class", y, table.classes), ("task", tasks, table.task_names)):
        if indices is not None and (lone := _on_one_side(indices, test)).size:
            raise ValueError(
                f"{path}: {kind} {quote(names[lone[0]])}, with {np.sum(indices == lone[0])} row(s), "
                "is not in both the training and the test data. Check its spelling, add rows or delete it."
            )
    _warn_of_row_numbers(table)
    x = _scaled(table.features, ~test)
    if not np.isfinite(x).all():
        raise ValueError(
            f"{path}: a test value is over 1e38 times the spread of the training data. Correct it."
        )
    train_task, test_task = (None, None) if tasks is None else (tasks[~test], tasks[test])
    checksum = _checksum(table.features, y, test, tasks, table.classes, table.task_names)
    rows = x[~test], y[~test], x[test], y[test]
    return Dataset(Path(path).name, *rows, table.classes, train_task, test_task, table.task_names, checksum)


def _test_rows(groups: np.ndarray) -> np.ndarray:
    """bool [n]: a fifth of each group, and at least one row of a group that has two."""
    order = np.random.RandomState(0).permutation(len(groups))  # NumPy keeps this stream fixed forever
    order = order[np.argsort(groups[order], kind="stable")]
    _, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    held_out = np.maximum(np.round(counts / 5), counts > 1)
    test = np.empty(len(groups), bool)
    test[order] = np.arange(len(groups)) < np.repeat(starts + held_out, counts)
    return test


def _on_one_side(indices: np.ndarray, test: np.ndarray) -> np.ndarray:
    return np.setxor1d(indices[test], indices[~test])


def _warn_of_row_numbers(table: Table) -> None:
    """In a file sorted by class, a column of row numbers gives the label away."""
    if table.features.shape[1:] == (len(table.columns),) and len(table.features) >= 10:
        for name, values in zip(table.columns, table.features.T, strict=True):
            if np.array_equal(values, values[0] + np.arange(len(values))) and values[0] != values[1]:
                warnings.warn(
                    f"Column {quote(name)} counts the rows, yet is used as a feature.", stacklevel=3
                )


def _scaled(features: np.ndarray, train: np.ndarray) -> np.ndarray:
    """(x − shift) / spread in float32, and 0 wherever the training rows have no spread."""
    x = features.reshape(len(features), -1) if features.ndim < 3 else features
    seen = x[train]
    with np.errstate(over="ignore", invalid="ignore"):  # the caller checks the result
        if x.ndim == 2:
            peak = np.abs(seen).max(axis=0)
            seen /= np.where(peak > 0, peak, 1)  # so that no square overflows, and a constant is exactly ±1
            shift, spread = peak * seen.mean(axis=0), peak * seen.std(axis=0)
        else:
            shift, spread = seen.min(), np.ptp(seen)
        del seen
        x = x - shift
        x /= np.where(spread > 0, spread, np.inf)
        return x.astype(np.float32)


def _checksum(*parts: np.ndarray | tuple[str, ...] | None) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(repr(part.shape).encode())
            digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()
