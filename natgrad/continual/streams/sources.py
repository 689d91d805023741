"""Where a stream's examples come from: a data set by name, a user's files, or a user's tasks."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from natgrad.continual.settings import Settings
from natgrad.data import Dataset, load_dataset, load_file

_FILE_OPTIONS = ("label", "task_column", "text_column", "test_data", "image_size")


class Task(NamedTuple):
    """A task of your own. `train` and `test` are (inputs [n, ...], targets).

    Inputs are numbers, or texts for a backbone. uint8 images [n, H, W(, C)] reach the network as float32 in
    [0, 1], and other integers as int32. Targets are integer labels [n] counted from 0, or numbers to
    predict, [n] or [n, k].
    """

    train: tuple[Any, Any]
    test: tuple[Any, Any]
    name: str = ""


def load(settings: Settings, tasks: Sequence[Task] | None, data_dir: str | Path | None) -> Dataset:
    """The one source that is given."""
    if settings.data is not None:
        if tasks is not None or settings.dataset != Settings.dataset:
            raise ValueError(
                "--data takes the place of a data set or a list of tasks: give only one of them."
            )
        return load_file(
            settings.data,
            label=settings.label,
            task=settings.task_column,
            text=settings.text_column,
            test=settings.test_data,
            regression=settings.regression,
            image_size=settings.image_size,
            keep_uint8=True,
        )
    for name in _FILE_OPTIONS:
        if getattr(settings, name):
            raise ValueError(f"--{name.replace('_', '-')} is for your own examples: give them with --data.")
    if tasks is not None:
        return _pool(tasks, settings.regression)
    if settings.regression:
        raise ValueError(f"{settings.dataset} has classes. For --regression, give your own --data.")
    return load_dataset(settings.dataset, data_dir=data_dir, keep_uint8=True)


def _pool(tasks: Sequence[Task], regression: bool) -> Dataset:
    """A user's tasks as one data set. Fractional targets make it a regression."""
    if not tasks:
        raise ValueError("The list of tasks is empty. Give at least one Task(train, test).")
    names = tuple(task.name or f"task {index + 1}" for index, task in enumerate(tasks))
    pairs = [(_inputs(x), np.asarray(y)) for task in tasks for x, y in (task.train, task.test)]
    regression |= any(y.dtype.kind == "f" and (np.floor(y) < y).any() for _, y in pairs)
    if regression:
        pairs = [(x, y[:, None] if y.ndim == 1 else y) for x, y in pairs]
    for index, (x, y) in enumerate(pairs):
        _check(f"{names[index // 2]!r}, {('train', 'test')[index % 2]}", x, y, pairs[0], regression)

    fields: dict[str, Any] = {}
    dtype = np.result_type(*(x.dtype for x, _ in pairs))
    images = dtype == np.uint8 and any(x.max(initial=0) > 1 for x, _ in pairs)  # and not masks of 0 and 1
    if dtype != np.dtype(object) and not images:
        dtype = np.dtype(np.int32 if dtype.kind in "iu" else np.float32)
    for part, own in (("train", pairs[::2]), ("test", pairs[1::2])):
        fields[f"{part}_x"] = np.concatenate([x for x, _ in own]).astype(dtype, copy=False)
        fields[f"{part}_y"] = np.concatenate([y for _, y in own]).astype(
            np.float32 if regression else np.int32
        )
        fields[f"{part}_task"] = np.repeat(np.arange(len(tasks), dtype=np.int32), [len(y) for _, y in own])
    digest = hashlib.sha256()
    for array in fields.values():
        digest.update(ascii(array.tolist()).encode() if array.dtype == object else array.tobytes())
    count = 0 if regression else np.append(fields["train_y"], fields["test_y"]).max(initial=0) + 1
    classes = tuple(map(str, range(count)))
    return Dataset(name="own tasks", classes=classes, task_names=names, checksum=digest.hexdigest(), **fields)


def _inputs(x: Any) -> np.ndarray:
    """`x` as an array: of objects for texts, and of uint8 only for images."""
    if isinstance(x, list | tuple) and any(isinstance(example, str) for example in x):
        return np.array(x, object)
    x = np.asarray(x)
    if x.dtype.kind in "UT":
        return x.astype(object)
    return x.astype(np.int32) if x.dtype == np.uint8 and x.ndim < 3 else x


def _check(name: str, x: np.ndarray, y: np.ndarray, first: tuple[np.ndarray, ...], regression: bool) -> None:
    """Refuse a part of a task that is faulty, or unlike the `first`."""
    shape, target = first[0].shape[1:], first[1].shape[1:2] if regression else ()
    if not y.ndim or x.shape != (len(y), *shape) or y.shape[1:] != target:
        wanted = f"targets [n, *{target}]" if regression else "labels [n]"
        raise ValueError(f"{name}: expected inputs [n, *{shape}] and {wanted}, not {x.shape}, {y.shape}.")
    if x.dtype != first[0].dtype and {x.dtype.name, first[0].dtype.name} & {"uint8", "object"}:
        raise ValueError(
            f"{name}: inputs are {x.dtype}, but the first task's are {first[0].dtype}. Use one type."
        )
    if y.dtype.kind not in ("biuf" if regression else "iu") or (not regression and (y < 0).any()):
        raise ValueError(
            f"{name}: labels must be integers counted from 0. For numbers to predict, set regression=True."
        )
    if x.dtype == object:
        faults = {"input is not text": np.array([not isinstance(example, str) for example in x], bool)}
    else:
        faults = {"input is not finite": ~np.isfinite(x).all(axis=tuple(range(1, x.ndim)))}
    faults["target is not finite"] = ~np.isfinite(y).all(axis=tuple(range(1, y.ndim)))
    for fault, rows in faults.items():
        if rows.any():
            raise ValueError(f"{name}, row {rows.argmax()}: the {fault}. Replace it or drop the row.")
