"""The settings of a stream, filled in and checked against its data."""

import dataclasses
from collections import Counter

import numpy as np

from natgrad.continual.settings import Settings
from natgrad.data import Dataset
from natgrad.data.labels import fold, quote

_USUAL_TASKS = 5


def resolve(settings: Settings, data: Dataset) -> Settings:
    """`settings` with the stream, the number of tasks and `regression` filled in."""
    given, regression = data.train_task is not None, data.train_y.dtype.kind == "f"
    dealt = bool(settings.classes_per_task or settings.class_order)
    is_text = data.train_x.dtype == object
    stream = settings.stream or ("given" if given else "split" if dealt or is_text else "permuted")
    if given != (stream == "given"):
        raise ValueError(
            f"The data names its own tasks, so it makes no {stream} stream. Leave out one or the other."
            if given
            else "A given stream needs data that names its tasks: see --task-column."
        )
    if regression and (dealt or settings.scenario == "class"):
        raise ValueError(
            "A regression has no classes. Leave out --classes-per-task, --class-order and --scenario class."
        )
    if dealt and stream != "split":
        raise ValueError(f"--classes-per-task and --class-order are for a split stream, not a {stream} one.")
    count = len(data.task_names) if given else settings.tasks or _USUAL_TASKS
    if stream == "split" and not regression:
        count = len(task_sizes(settings, len(data.classes)))
    if settings.tasks not in (None, count):
        source = "The data has" if given else "--classes-per-task makes"
        raise ValueError(f"{source} {count} tasks, not {settings.tasks}. Leave out --tasks.")
    settings = dataclasses.replace(settings, stream=stream, tasks=count, regression=regression)
    _check_inputs(settings, data.train_x)
    return settings


def _check_inputs(settings: Settings, x: np.ndarray) -> None:
    shape, is_text = x.shape[1:], x.dtype == object
    if is_text and settings.backbone is None:
        raise ValueError(
            "Text needs a model to read it, such as --backbone sentence-transformers/all-MiniLM-L6-v2."
        )
    if is_text and settings.stream == "permuted":
        raise ValueError("Text has no pixels to permute. Use --stream split, or a column of tasks.")
    uses = {
        "--stream rotated": settings.stream == "rotated",
        "--pad": settings.pad,
        "--augment": settings.augment,
    }
    uses[f"--network {settings.network}"] = settings.network != "mlp"
    if len(shape) not in (2, 3) and (flags := [flag for flag, used in uses.items() if used]):
        found = "is text" if is_text else f"has the shape {shape}"
        raise ValueError(f"Some options need images ({', '.join(flags)}), but an example {found}.")
    if settings.augment and settings.stream == "permuted":
        raise ValueError("Crops and flips mean nothing once pixels are permuted. Choose another --stream.")
    if settings.backbone and len(shape) > 1 and x.dtype != np.uint8 and (x.min() < 0 or x.max() > 1):
        raise ValueError("A backbone takes images that are uint8 or lie in [0, 1]. Do not normalise them.")


def task_sizes(settings: Settings, classes: int) -> list[int]:
    """The number of classes in each task of a split stream."""
    sizes, shared = list(settings.classes_per_task), settings.scenario != "class"
    if not sizes:
        count = settings.tasks or max(1, classes // 2)
        if classes % count or (classes == count and shared):
            raise ValueError(
                f"{classes} classes do not split into {count} equal groups of two or more: "
                "see --tasks, or --classes-per-task for uneven groups."
            )
        return [classes // count] * count
    repeats, over = divmod(classes - sum(sizes), sizes[-1])
    if repeats < 0 or over:
        raise ValueError(
            f"--classes-per-task {' '.join(map(str, sizes))} does not add up to the {classes} classes, "
            "however often the last size repeats. List every task's size."
        )
    if shared and min(sizes) < 2:
        raise ValueError(
            "A task of one class has nothing to tell apart. Use --scenario class, or larger tasks."
        )
    if settings.scenario == "domain" and len(set(sizes)) > 1:
        raise ValueError("Tasks that share one head need equal sizes. Use --scenario class or task.")
    return sizes + sizes[-1:] * repeats


def class_order(entries: tuple[str, ...], classes: tuple[str, ...]) -> np.ndarray:
    """The indices of the classes that `entries` lists, all by name or all by their number from 0."""
    index = {fold(name): i for i, name in enumerate(classes)} | {name: i for i, name in enumerate(classes)}
    if not any(name.isdecimal() for name in classes) and all(entry.isdecimal() for entry in entries):
        index = {str(i): i for i in range(len(classes))}
    order = []
    for entry in entries:
        if (found := index.get(entry, index.get(fold(entry)))) is None:
            known = ", ".join(map(quote, classes[:5])) + ", ..." * (len(classes) > 5)
            raise ValueError(
                f"--class-order: {quote(entry)} is none of the {len(classes)} classes ({known})."
            )
        order.append(found)
    counts = Counter(order)
    for i, name in enumerate(classes):
        if counts[i] != 1:
            raise ValueError(f"--class-order has {quote(name)} {counts[i]} times. List every class once.")
    return np.array(order)
