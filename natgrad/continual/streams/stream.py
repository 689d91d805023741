"""The pool of examples, and the tasks that a seed cuts from it."""

import copy
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from natgrad.continual.settings import Settings, head_count
from natgrad.continual.streams.protocol import class_order, resolve, task_sizes
from natgrad.continual.streams.sources import Task, load
from natgrad.continual.streams.views import TaskView, padded, rotation, shown


class Tasks(NamedTuple):
    """The tasks of one seed: their names, their rows of the pool, and their view of it."""

    names: list[str]
    train: list[np.ndarray]
    validation: list[np.ndarray]
    test: list[np.ndarray]
    view: TaskView


class Stream:
    """The pool of examples (training rows, then test rows), and the way in which tasks are cut from it.

    Attributes:
        x: The inputs: float32, int32, uint8 images or texts. A row is (raw − input_shift) / input_scale.
        y: Classes [n], or in regression values [n, width], which are (raw − target_shift) / target_scale.
        count, heads, width: The numbers of tasks, of heads, and of the outputs of one head.
        moves_pixels: Whether an example looks different in each task.
        whole_heads: Whether the head of each given task has an output for every class of the data.
    """

    def __init__(
        self,
        settings: Settings,
        tasks: Sequence[Task] | None,
        data_dir: str | Path | None,
        *,
        whole_heads: bool = False,
    ) -> None:
        data, self.whole_heads = load(settings, tasks, data_dir), whole_heads
        self.settings = settings = resolve(settings, data)
        self.name, self.checksum, self.classes = data.name, data.checksum, data.classes
        self.black, self.white = np.float32(data.pixel_range[0]), np.float32(data.pixel_range[1])
        self.x = padded(np.concatenate([data.train_x, data.test_x]), settings.pad, self.black)
        self.y = np.concatenate([data.train_y, data.test_y])
        self.input_shift, self.input_scale = data.input_shift, data.input_scale
        self.target_shift, self.target_scale = data.target_shift, data.target_scale
        self.first_test_row, self.task_names = len(data.train_y), data.task_names
        owners = [part for part in (data.train_task, data.test_task) if part is not None]
        self.owner = np.concatenate(owners) if owners else None
        self.regression, self.moves_pixels = settings.regression, settings.stream in ("permuted", "rotated")
        self.count: int = settings.tasks or 0
        self.heads = head_count(settings)
        self._order = class_order(settings.class_order, self.classes) if settings.class_order else None
        if self.regression:
            self.width: int = self.y.shape[1]
            if settings.stream == "split":
                self.owner, self.task_names = self._ranges()
        else:
            self.width = int(self._labels(np.arange(len(self.classes)))[0].max()) + 1

    @property
    def example(self) -> np.ndarray:
        """One row [1, ...] of the type and shape that a network is given."""
        return self.show(self.x[:1])

    def show(self, x: np.ndarray) -> np.ndarray:
        """Rows of the pool, with uint8 images scaled to [0, 1] and no pixel moved."""
        return shown(x, TaskView(None, black=self.black, white=self.white), None)

    def with_inputs(self, x: np.ndarray) -> "Stream":
        """The same tasks, with each example replaced by its row of `x`: its tokens, or its features."""
        if len(x) != len(self.x) or (self.moves_pixels and x.shape != self.x.shape):
            raise ValueError(
                f"A {self.settings.stream} stream of {self.x.shape} cannot take inputs {x.shape}."
            )
        stream = copy.copy(self)
        stream.x = x
        return stream

    def draw(self, seed: int) -> Tasks:
        """The tasks of `seed`, which fixes the class groups, the permutations and the validation rows."""
        rng, shape, stream = np.random.default_rng([seed, 0]), self.x.shape[1:], self.settings.stream
        order = rng.permutation(len(self.classes))
        order = order if self._order is None else self._order
        rows = rng.permutation(len(self.y))  # shuffled, so that the first rows of any part are a fair sample
        labels, outputs = None, np.ones((self.count, self.width), bool)
        if not self.regression:
            labels, present = self._labels(order)
            outputs[:] = False
            outputs[present.nonzero()[0], labels[present]] = True
        view, members = (
            TaskView(labels, outputs=outputs, black=self.black, white=self.white),
            [rows] * self.count,
        )
        names = [f"permutation {task + 1}" for task in range(self.count)]
        if stream == "permuted":
            pixels = [rng.permutation(self.x[0].size) for _ in range(self.count)]
            view = view._replace(pixels=np.array(pixels, np.int32)[:, None])
        elif stream == "rotated":
            angles = np.arange(self.count) * 180 / self.count
            sources, weights = map(np.stack, zip(*(rotation(shape, angle) for angle in angles), strict=True))
            view = view._replace(pixels=sources, weights=weights)
            names = [f"{angle:.3g}°" for angle in angles]
        elif self.owner is not None:
            members = [rows[self.owner[rows] == task] for task in range(self.count)]
            names = list(self.task_names)
        else:
            groups = self._groups(order)
            members = [rows[np.isin(self.y[rows], group)] for group in groups]
            names = [" / ".join(self.classes[c] for c in group) for group in groups]
        # Tasks that share their rows share these arrays too.
        parts = {id(rows): self._parts(rows, name) for rows, name in zip(members, names, strict=True)}
        train, validation, test = map(list, zip(*(parts[id(rows)] for rows in members), strict=True))
        return Tasks(names, train, validation, test, view)

    def _groups(self, order: np.ndarray) -> list[np.ndarray]:
        """The classes of each task of a split stream, which deals them out in `order`."""
        return np.split(order, np.cumsum(task_sizes(self.settings, len(order)))[:-1])

    def _labels(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each [task, class]: the class's output, and whether the task has that class."""
        labels = np.tile(np.arange(len(order), dtype=np.int32), (self.count, 1))
        present, scenario = np.full(labels.shape, self.moves_pixels), self.settings.scenario
        if self.whole_heads:
            present[:] = True
        elif self.owner is not None:
            present[self.owner, self.y] = True
            if scenario == "task" and present.sum(1).max() < len(order):  # a head has its own classes alone
                labels = np.where(present, present.cumsum(1, np.int32) - 1, 0)
        elif self.settings.stream == "split":
            for task, group in enumerate(self._groups(order)):
                present[task, group] = True
                if scenario != "class":
                    labels[:, group] = np.arange(len(group))
        elif scenario == "class":
            labels = np.arange(labels.size, dtype=np.int32).reshape(labels.shape)
        return labels, present

    def _ranges(self) -> tuple[np.ndarray, tuple[str, ...]]:
        """Each row's task and the tasks' names, where tasks are rising ranges of the first target."""
        edges = np.quantile(self.y[: self.first_test_row, 0], np.linspace(0, 1, self.count + 1))
        shift, scale = np.ravel(self.target_shift)[0], np.ravel(self.target_scale)[0]
        raw = np.round(edges * scale + shift, 2 - int(np.floor(np.log10(scale))))  # 3 digits of the spread
        names = tuple(f"{low:zg} to {high:zg}" for low, high in itertools.pairwise(raw))
        return np.searchsorted(edges[1:-1], self.y[:, 0]), names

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
