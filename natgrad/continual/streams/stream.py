"""Task streams. A task is a set of rows of one pool of examples, a map of labels and a map of pixels.

No task holds a copy of its inputs: batches are permuted or rotated on the device as they are drawn.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from natgrad.continual.settings import Settings
from natgrad.data.datasets import Dataset, load_dataset, load_file


class Task(NamedTuple):
    """A task of your own. `train` and `test` are (inputs [n, ...], integer labels [n] counted from 0)."""

    train: tuple[Any, Any]
    test: tuple[Any, Any]
    name: str = ""


class View(NamedTuple):
    """Task t shows class c as `labels[t, c]`, and pixel d as Σₖ weights[t, k, d] · x[pixels[t, k, d]]."""

    labels: Any
    pixels: Any = None
    weights: Any = None


class Tasks(NamedTuple):
    """The tasks of one seed: their names, their rows of the pool, and their view of it."""

    names: list[str]
    train: list[np.ndarray]
    validation: list[np.ndarray]
    test: list[np.ndarray]
    view: View


def inputs_of(pool: jax.Array, view: View, rows: jax.Array, task: jax.Array) -> jax.Array:
    """`rows` [B] of the pool as they look in `task`, which is one index or one for each row."""
    x = pool[rows]
    if view.pixels is None:
        return x

    def move(image: jax.Array, task: jax.Array) -> jax.Array:
        picked = image.ravel().at[view.pixels[task]].get(mode="promise_in_bounds")
        return (picked if view.weights is None else picked * view.weights[task]).sum(0).reshape(image.shape)

    return jax.vmap(move, (0, 0 if task.ndim else None))(x, task)


class Stream:
    """The pool of examples (training rows, then test rows), and the way in which tasks are cut from it."""

    def __init__(self, settings: Settings, tasks: Sequence[Task] | None, data_dir: str | Path | None) -> None:
        data = _load(settings, tasks, data_dir)
        self.settings = settings = _resolve(settings, data)
        self.name, self.checksum, self.classes = data.name, data.checksum, data.classes
        self.x, self.y = (
            np.concatenate([data.train_x, data.test_x]),
            np.concatenate([data.train_y, data.test_y]),
        )
        if settings.pad:
            widths = [(settings.pad,) * 2 if axis in (1, 2) else (0, 0) for axis in range(self.x.ndim)]
            self.x = np.pad(self.x, widths)
        self.first_test_row, self.task_names = len(data.train_y), data.task_names
        owners = [part for part in (data.train_task, data.test_task) if part is not None]
        self.owner = np.concatenate(owners) if owners else None
        self.count: int = settings.tasks or 0
        self.heads = self.count if settings.scenario == "task" else 1
        self.width = int(self._labels(np.arange(len(self.classes))).max()) + 1  # outputs of one head

    def _labels(self, order: np.ndarray) -> np.ndarray:
        """[task, class] -> target. A split stream deals the classes to the tasks in `order`."""
        labels = np.tile(np.arange(len(order), dtype=np.int32), (self.count, 1))
        stream, apart = self.settings.stream, self.settings.scenario == "class"
        if stream == "split":
            return (
                labels if apart else np.argsort(order).astype(np.int32)[labels] % (len(order) // self.count)
            )
        if apart and stream != "given":
            return np.arange(labels.size, dtype=np.int32).reshape(labels.shape)
        return labels

    def draw(self, seed: int) -> Tasks:
        """The tasks of `seed`, which fixes the class groups, the permutations and the validation rows."""
        rng, shape, stream = np.random.default_rng([seed, 0]), self.x.shape[1:], self.settings.stream
        order = rng.permutation(len(self.classes))
        rows = rng.permutation(len(self.y))  # shuffled, so that the first rows of any part are a fair sample
        view, members = View(self._labels(order)), [rows] * self.count
        names = [f"permutation {task + 1}" for task in range(self.count)]
        if stream == "permuted":
            pixels = [rng.permutation(self.x[0].size) for _ in range(self.count)]
            view = view._replace(pixels=np.array(pixels, np.int32)[:, None])
        elif stream == "rotated":
            angles = np.arange(self.count) * 180 / self.count
            view = View(view.labels, *map(np.stack, zip(*(_rotation(shape, a) for a in angles), strict=True)))
            names = [f"{angle:.3g}°" for angle in angles]
        elif stream == "split":
            groups = order.reshape(self.count, -1)
            members = [rows[np.isin(self.y[rows], group)] for group in groups]
            names = [" / ".join(self.classes[c] for c in group) for group in groups]
        elif self.owner is not None:
            members = [rows[self.owner[rows] == task] for task in range(self.count)]
            names = list(self.task_names)
        # Tasks that share their rows share these arrays too.
        parts = {id(rows): self._parts(rows, name) for rows, name in zip(members, names, strict=True)}
        train, validation, test = map(list, zip(*(parts[id(rows)] for rows in members), strict=True))
        return Tasks(names, train, validation, test, view)

    def _parts(self, rows: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = rows.astype(np.int32)
        train, test = rows[rows < self.first_test_row], rows[rows >= self.first_test_row]
        held = int(np.ceil(self.settings.validation * len(train)))
        if held >= len(train) or not len(test):
            raise ValueError(
                f"Task {name!r} has {len(train) - held} training and {len(test)} test examples, and needs at "
                "least one of each. Add examples, or hold out fewer for validation."
            )
        return train[held:], train[:held], test


def _rotation(shape: tuple[int, ...], degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights [4, pixels] of a bilinear anticlockwise rotation about the centre; zero outside."""
    row, column, *channels = np.indices(shape).reshape(len(shape), -1)
    centre = (shape[0] - 1) / 2 + 1j * (shape[1] - 1) / 2
    source = (row + 1j * column - centre) * np.exp(-1j * np.deg2rad(degrees)) + centre
    r = np.floor(source.real).astype(int) + np.array([[0], [0], [1], [1]])
    c = np.floor(source.imag).astype(int) + np.array([[0], [1], [0], [1]])
    inside = (r >= 0) & (r < shape[0]) & (c >= 0) & (c < shape[1])
    weights = (1 - abs(source.real - r)) * (1 - abs(source.imag - c)) * inside
    return np.ravel_multi_index((r, c, *channels), shape, mode="clip").astype(np.int32), weights.astype("f4")


def _resolve(settings: Settings, data: Dataset) -> Settings:
    """`settings` with the stream and the number of tasks filled in and checked against `data`."""
    given, classes, shape = data.train_task is not None, len(data.classes), data.train_x.shape[1:]
    stream = settings.stream or ("given" if given else "permuted")
    if given != (stream == "given"):
        raise ValueError(
            f"The data names its own tasks, so it makes no {stream} stream. Leave out one or the other."
            if given
            else "A given stream needs data that names its tasks: see --task-column."
        )
    usual = {"given": len(data.task_names or ()), "split": max(1, classes // 2)}.get(stream, 5)
    count = settings.tasks or usual
    if given and count != usual:
        raise ValueError(f"The data has {usual} tasks, not {count}. Leave out --tasks.")
    if stream == "split" and (classes % count or (classes == count and settings.scenario != "class")):
        raise ValueError(
            f"{classes} classes do not split into {count} equal groups of two or more: see --tasks."
        )
    if len(shape) not in (2, 3) and (stream == "rotated" or settings.pad or settings.network == "cnn"):
        raise ValueError(f"Rotation, padding and the CNN need images, but an example has the shape {shape}.")
    return dataclasses.replace(settings, stream=stream, tasks=count)  # type: ignore[arg-type]


def _load(settings: Settings, tasks: Sequence[Task] | None, data_dir: str | Path | None) -> Dataset:
    if settings.data is not None and (tasks is not None or settings.dataset != Settings.dataset):
        raise ValueError("--data takes the place of a data set or a list of tasks: give only one of them.")
    if settings.data is not None:
        return load_file(settings.data, label=settings.label, task=settings.task_column)
    if settings.label or settings.task_column:
        raise ValueError("--label and --task-column name columns of a file: give it with --data.")
    return load_dataset(settings.dataset, data_dir=data_dir) if tasks is None else _pool(tasks)


def _pool(tasks: Sequence[Task]) -> Dataset:
    """A user's tasks as one data set."""
    if not tasks:
        raise ValueError("The list of tasks is empty.")
    names = tuple(task.name or f"task {index + 1}" for index, task in enumerate(tasks))
    shape, fields, digest = np.shape(tasks[0].train[0])[1:], {}, hashlib.sha256()
    for part in ("train", "test"):
        pairs = [tuple(map(np.asarray, getattr(task, part))) for task in tasks]
        for name, (x, y) in zip(names, pairs, strict=True):
            if y.ndim != 1 or x.shape != (len(y), *shape):
                raise ValueError(
                    f"{name!r}: expected inputs [n, *{shape}] and labels [n], not {x.shape}, {y.shape}."
                )
            if y.dtype.kind not in "iu" or (y < 0).any() or not np.isfinite(x).all():
                raise ValueError(f"{name!r}: inputs must be finite, and labels integers counted from 0.")
        x, y = map(np.concatenate, zip(*pairs, strict=True))
        fields[f"{part}_x"] = x.astype(np.int32 if x.dtype.kind in "iu" else np.float32)
        fields[f"{part}_y"] = y.astype(np.int32)
        fields[f"{part}_task"] = np.repeat(np.arange(len(tasks), dtype=np.int32), [len(y) for _, y in pairs])
    for array in fields.values():
        digest.update(array.tobytes())
    classes = tuple(map(str, range(np.append(fields["train_y"], fields["test_y"]).max(initial=0) + 1)))
    return Dataset(name="own tasks", classes=classes, task_names=names, checksum=digest.hexdigest(), **fields)
