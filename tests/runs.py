"""Three small tasks, and a short run on them."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from natgrad.continual import Network, Settings, Task, run
from natgrad.continual.streams import Stream

SMALL = Settings(hidden=(), steps=6, batch_size=16, curve_points=2, validation=0.2)


def make_tasks(count=3):
    rng, tasks = np.random.default_rng(0), []
    for _ in range(count):
        x = rng.normal(size=(120, 4))
        y = (x @ rng.normal(size=(4, 3)) + rng.normal(size=(120, 3))).argmax(1)
        tasks.append(Task((x[:20], y[:20]), (x[20:], y[20:])))
    return tasks


TASKS = make_tasks()


def linear(outputs):
    return Network(lambda key, x: jnp.zeros((x.shape[1], outputs)), lambda w, x: x @ w)


def go(methods, settings=SMALL, **options):
    return run(settings, methods, **{"tasks": TASKS, "network": linear, "progress": False} | options)


def numbers(record):
    return [dataclasses.replace(each, seconds=0, weights=None) for each in record.runs]


def models(methods, settings=SMALL, **options):
    """The record, and each method's model after each task."""
    found = {}

    def keep(event):
        if event.model:
            found.setdefault(event.run.method, []).append(event.model)

    return go(methods, settings, callback=keep, **options), found


def training_rows(settings=SMALL, tasks=TASKS):
    """The (inputs, labels) that each task trains on under seed 0. With `SMALL`, they are one whole batch."""
    stream = Stream(settings, tasks, None)
    return [(np.float64(stream.x[rows]), stream.y[rows]) for rows in stream.draw(0).train]


def interrupt_in(task):
    """A callback that stops the run in the course of `task`."""

    def callback(event):
        if event.task == task:
            raise KeyboardInterrupt

    return callback
