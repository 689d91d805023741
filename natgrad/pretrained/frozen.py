"""A frozen backbone's features: computed once, in batches of few shapes, and kept in the user's cache."""

import functools
import hashlib
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pooch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from natgrad.files import write_atomically
from natgrad.pretrained.backbone import Backbone
from natgrad.pretrained.text import PADDING

_VERSION = 1  # of the cache. Raise it when an encoder's outputs change.
_SHARD = 2048  # rows in one file of the cache, and so the most that a kill loses
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16384  # in one batch
_SHORTEST = 8  # tokens in the narrowest batch


def features(
    backbone: Backbone, examples: Any, *, show: Callable[[np.ndarray], np.ndarray] | None = None
) -> np.ndarray:
    """The features [n, width] of texts or images, from the cache where they were computed before.

    Args:
        backbone: The encoder.
        examples: Texts [n], or images [n, H, W(, C)] that are uint8 or lie in [0, 1].
        show: What maps a batch of images to [0, 1], if not a division of uint8 by 255.
    """
    x = backbone.prepare(examples)
    tokens = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
    if backbone.tokenizer:
        order = np.argsort(-(x != PADDING).sum(1), kind="stable")
        batches = functools.partial(_text_batches, tokens=tokens)
    else:
        order, size = np.arange(len(x)), max(1, tokens // len(backbone.params["positions"]))
        batches = functools.partial(_image_batches, size=min(size, len(x)), show=show or _unit_range)
    params = functools.cache(lambda: jax.device_put(backbone.params))
    apply, result = jax.jit(backbone.apply), np.empty((len(x), backbone.width), np.float32)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        line = bar.add_task("Features", total=len(x))
        for start in range(0, len(x), _SHARD):
            rows = order[start : start + _SHARD]
            path = _cache_path(backbone, batches(x[rows]))
            if (shard := _cached(path, (len(rows), backbone.width))) is None:
                parts = []
                for batch, count in batches(x[rows]):
                    parts.append(np.asarray(apply(params(), batch))[:count])
                    bar.advance(line, count)
                shard = np.concatenate(parts)
                if not (finite := np.isfinite(shard).all(axis=1)).all():
                    raise ValueError(
                        f"{backbone.name} gives example {rows[finite.argmin()]} features that are not "
                        "finite. Check the example, and the model's weights."
                    )
                _store(path, shard)
                if not bar.console.is_terminal:  # a log file shows no bar
                    bar.console.print(f"Features: {start + len(rows):,} of {len(x):,} examples")
            result[rows] = shard
            bar.update(line, completed=start + len(rows))
    return result


def _text_batches(ids: np.ndarray, *, tokens: int) -> Iterator[tuple[np.ndarray, int]]:
    """Batches of `ids`, whose longest rows come first, and the number of real rows in each.

    Lengths are rounded up to 8, 12, 16, 24, 32, ...: each costs a compilation, and padding costs time.
    """
    start = 0
    while start < len(ids):
        longest = max(_SHORTEST, int(np.sum(ids[start] != PADDING)))
        power = 1 << (longest - 1).bit_length()
        length = min(power * 3 // 4 if longest <= power * 3 // 4 else power, ids.shape[1])
        size = max(1, tokens // length)
        part = ids[start : start + size, :length]
        yield np.resize(part, (size, length)), len(part)
        start += size


def _image_batches(
    images: np.ndarray, *, size: int, show: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[np.ndarray, int]]:
    """Batches of one shape, and the number of real rows in each."""
    for start in range(0, len(images), size):
        part = np.asarray(show(images[start : start + size]), np.float32)
        yield np.resize(part, (size, *part.shape[1:])), len(part)


def _unit_range(images: np.ndarray) -> np.ndarray:
    if images.dtype == np.uint8:
        return images / np.float32(255)
    if images.min() < 0 or images.max() > 1:
        raise ValueError("A backbone takes images that are uint8 or lie in [0, 1]. Do not normalise them.")
    return images


def _cache_path(backbone: Backbone, batches: Iterator[tuple[np.ndarray, int]]) -> Path:
    """A file that is named after the model and all that it is shown."""
    digest = hashlib.sha256(backbone.checksum.encode())
    for batch, count in batches:
        digest.update(repr((batch.shape, count)).encode() + batch.tobytes())
    return pooch.os_cache("natgrad") / f"features-{_VERSION}" / f"{digest.hexdigest()}.npy"


def _cached(path: Path, shape: tuple[int, int]) -> np.ndarray | None:
    if not path.is_file():
        return None
    try:
        return np.load(path).reshape(shape)
    except (ValueError, EOFError, OSError):
        warnings.warn(f"{path} cannot be read, so its features are computed again.", stacklevel=3)
        return None


def _store(path: Path, shard: np.ndarray) -> None:
    np.save(content := io.BytesIO(), shard)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())
    except OSError as error:
        warnings.warn(f"Features are not cached in {path.parent}: {error.strerror}.", stacklevel=3)
