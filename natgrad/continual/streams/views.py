"""How a task shows the pool's examples and their targets."""

from typing import Any, NamedTuple

import jax
import numpy as np


class TaskView(NamedTuple):
    """Task t shows class c as `labels[t, c]`, and pixel d as Σₖ weights[t, k, d] · x[pixels[t, k, d]].

    `labels` is None in regression. `outputs[t]` marks the outputs of a head that task t's classes use.
    In uint8 images, `black` and `white` are the values that are shown as 0 and 1.
    """

    labels: Any
    pixels: Any = None
    weights: Any = None
    outputs: Any = None
    black: Any = np.float32(0)
    white: Any = np.float32(255)


def inputs_of(pool: jax.Array, view: TaskView, rows: jax.Array, task: jax.Array) -> jax.Array:
    """`rows` [B] of the pool as they look in `task`, which is one index or one for each row."""
    return shown(pool[rows], view, task)


def targets_of(pool: jax.Array, view: TaskView, rows: jax.Array, task: jax.Array) -> jax.Array:
    """The outputs [B] that `task` wants for `rows`, or in regression their values [B, width]."""
    return pool[rows] if view.labels is None else view.labels[task, pool[rows]]


def shown(x: Any, view: TaskView, task: Any) -> Any:
    """Examples [B, ...], in the form that the pool holds them, as they look in `task`."""
    if x.dtype == np.uint8:
        x = (x.astype(np.float32) - view.black) / (view.white - view.black)
    if view.pixels is None:
        return x

    def move(image: jax.Array, task: jax.Array) -> jax.Array:
        picked = image.ravel().at[view.pixels[task]].get(mode="promise_in_bounds")
        return (picked if view.weights is None else picked * view.weights[task]).sum(0).reshape(image.shape)

    return jax.vmap(move, (0, 0 if np.ndim(task) else None))(x, task)


def padded(x: np.ndarray, pad: int, black: Any = 0) -> np.ndarray:
    """Images [n, H, W, ...] with a border that is shown as zeros. `black` is that of their view."""
    if not pad:
        return x
    widths = [(pad, pad) if axis in (1, 2) else (0, 0) for axis in range(x.ndim)]
    return np.pad(x, widths, constant_values=black if x.dtype == np.uint8 else 0)


def rotation(shape: tuple[int, ...], degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights [4, pixels] of a bilinear anticlockwise rotation about the centre; zero outside."""
    row, column, *channels = np.indices(shape).reshape(len(shape), -1)
    centre = (shape[0] - 1) / 2 + 1j * (shape[1] - 1) / 2
    source = (row + 1j * column - centre) * np.exp(-1j * np.deg2rad(degrees)) + centre
    r = np.floor(source.real).astype(int) + np.array([[0], [0], [1], [1]])
    c = np.floor(source.imag).astype(int) + np.array([[0], [1], [0], [1]])
    inside = (r >= 0) & (r < shape[0]) & (c >= 0) & (c < shape[1])
    weights = (1 - abs(source.real - r)) * (1 - abs(source.imag - c)) * inside
    return np.ravel_multi_index((r, c, *channels), shape, mode="clip").astype(np.int32), weights.astype("f4")
