"""How a task shows the pool's examples and their targets: scaled, moved, padded and augmented."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MARGIN = 8  # a crop moves by up to this part of the side: 4 pixels of CIFAR's 32, as is the custom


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


def augment(key: jax.Array, images: jax.Array, kinds: Collection[str]) -> jax.Array:
    """`images` [B, H, W(, C)], each changed in its own way by those of "crop" and "flip" that are in `kinds`.

    A crop shifts the image along both axes and fills the gap with zeros. A flip mirrors half the images.
    """
    if not kinds:
        return images
    crop_key, flip_key = jax.random.split(key)
    if "crop" in kinds:
        shape = images.shape[1:]
        margins = [max(1, side // _MARGIN) for side in shape[:2]] + [0] * len(shape[2:])
        framed = jnp.pad(images, [(margin, margin) for margin in (0, *margins)])
        corners = jax.random.randint(crop_key, (len(images), len(shape)), 0, 2 * jnp.array([margins]) + 1)
        images = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, shape))(framed, corners)
    if "flip" in kinds:
        mirrored = jax.random.bernoulli(flip_key, shape=(len(images), *[1] * (images.ndim - 1)))
        images = jnp.where(mirrored, images[:, :, ::-1], images)
    return images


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
