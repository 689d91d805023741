"""The task streams on which earlier releases began a run's folder. Only on those can its runs go on."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def stream_as_in(
    folder: Path, record: Any, stream: Any, tasks: Sequence[Any] | None, new_stream: Callable[..., Any]
) -> Any:
    """`stream` with the pixels and the heads that the runs of `record` were given.

    Before version 3 of the record, the uint8 images of a user's `tasks` were not scaled. In version 1, the
    head of each given task had an output for every class. `new_stream(tasks, whole_heads=False)` makes a
    stream with the settings of `stream`.
    """
    if tasks and record.checksum != stream.checksum and stream.x.dtype == np.uint8:
        integers = [_with_integer_inputs(task) for task in tasks]
        if (unscaled := new_stream(integers)).checksum == record.checksum:
            warnings.warn(f"The network gets pixels from 0 to 255 as int32, as in {folder}.", stacklevel=3)
            stream, tasks = unscaled, integers
    same = (record.checksum, record.settings.scenario) == (stream.checksum, stream.settings.scenario)
    if not (same and record.whole_heads):
        return stream
    if stream.width < len(stream.classes):
        warnings.warn(
            f"Each head in {folder} has an output for all {len(stream.classes)} classes, as in the version "
            "that began it. In a new folder, a head has only its own task's.",
            stacklevel=3,
        )
    return new_stream(tasks, whole_heads=True)


def _with_integer_inputs(task: Any) -> Any:
    train, test = ((np.asarray(x, np.int32), y) for x, y in (task.train, task.test))
    return task._replace(train=train, test=test)
