"""A pretrained backbone in a run, and its features: computed once, in batches of few shapes, and cached."""

import functools
import hashlib
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from natgrad.continual.settings import Settings
from natgrad.continual.streams import Stream
from natgrad.files import write_atomically
from natgrad.pretrained import Backbone, load_backbone
from natgrad.pretrained.tokenizer import PADDING
from natgrad.tracing.digest import digest

_SHARD = 2048  # rows in one file of the cache, and so the most that a kill loses
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16384  # in one batch
_SHORTEST = 8  # tokens in the narrowest batch


def backbone_of(settings: Settings) -> Backbone | None:
    """The pretrained model that `settings` names, or None."""
    if settings.backbone is None:
        return None
    return load_backbone(settings.backbone, max_tokens=settings.max_tokens)


def has_fixed_features(settings: Settings) -> bool:
    """Whether a backbone gives an example the same features throughout, so that one pass finds them all."""
    moved = settings.stream in ("permuted", "rotated") or settings.augment
    return not (settings.fine_tune or settings.lora or moved)


def through_backbone(stream: Stream, backbone: Backbone | None) -> Stream:
    """`stream` with the inputs that the network takes: the backbone's features, or else its tokens."""
    if backbone is None:
        return stream
    if has_fixed_features(stream.settings):
        return stream.with_inputs(features(backbone, stream.x, show=stream.show))
    return stream.with_inputs(backbone.prepare(stream.x))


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
    if not len(x):
        return np.empty((0, backbone.width), np.float32)
    tokens = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
    if backbone.tokenizer:
        order = np.argsort(-(x != PADDING).sum(1), kind="stable")
        batches = functools.partial(_text_batches, tokens=tokens)
    else:
        order, size = np.arange(len(x)), max(1, tokens // len(backbone.params["positions"]))
        batches = functools.partial(_image_batches, size=min(size, len(x)), show=show or _unit_range)
    longest, _ = next(batches(x[order[:1]]))
    program = f"{jax.default_backend()} {digest(backbone.apply, backbone.params, longest)}"
    params = functools.cache(lambda: jax.device_put(backbone.params))
    apply, result = jax.jit(backbone.apply), np.empty((len(x), backbone.width), np.float32)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        line = bar.add_task("Features", total=len(x))
        for start in range(0, len(x), _SHARD):
            rows = order[start : start + _SHARD]
            path = _cache_path(backbone, program, batches(x[rows]))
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


def _cache_path(backbone: Backbone, program: str, batches: Iterator[tuple[np.ndarray, int]]) -> Path:
    """A file that is named after the model, the program that computes its features, and its inputs."""
    name = hashlib.sha256(f"{backbone.checksum} {program}".encode())
    for batch, count in batches:
        name.update(repr((batch.shape, count)).encode() + batch.tobytes())
    return platformdirs.user_cache_path("natgrad") / "features-1" / f"{name.hexdigest()}.npy"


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
