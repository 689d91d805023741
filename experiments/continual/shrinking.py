"""Smaller copies of data sets and of a backbone's input, so that the comparisons fit on a CPU."""

import io
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from natgrad.data import load_dataset, load_file
from natgrad.files import write_atomically


def smaller_cifar100(
    data_dir: Path | None, folder: Path, *, pool: int = 1, per_class: tuple[int, int] = (500, 100)
) -> Path:
    """A .npz file in `folder` with a part of CIFAR-100.

    Args:
        data_dir: CIFAR-100's archive, or its images as train/CLASS/ and test/CLASS/. None downloads it.
        folder: Where the file is kept.
        pool: Each square of this side becomes one pixel, its mean.
        per_class: Keep only the first so many training and test images of each class.
    """
    path = folder / f"cifar100-{32 // pool}px-{per_class[0]}-{per_class[1]}.npz"
    if path.exists():
        return path
    if data_dir and (data_dir / "train").is_dir():
        data = load_file(data_dir, keep_uint8=True)
    else:
        data = load_dataset("cifar100", data_dir=data_dir, keep_uint8=True)
    arrays: dict[str, Any] = {}
    parts = {"train": (data.train_x, data.train_y), "test": (data.test_x, data.test_y)}
    for (part, (x, y)), count in zip(parts.items(), per_class, strict=True):
        rows = np.sort(np.concatenate([np.flatnonzero(y == c)[:count] for c in np.unique(y)]))
        height, width, *colours = x.shape[1:]
        squares = x[rows].reshape(len(rows), height // pool, pool, width // pool, pool, *colours)
        arrays[f"x_{part}"] = squares.mean((2, 4), np.float32).round().astype(np.uint8)
        arrays[f"y_{part}"] = y[rows]
    np.savez(content := io.BytesIO(), **arrays)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
    return path


def write_backbone(name: str, folder: Path, side: int) -> None:
    """Copy an image model, from a folder or from huggingface.co, and let it see whole images of this side."""
    files = ["config.json", "model.safetensors", "preprocessor_config.json"]
    source = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    folder.mkdir(parents=True, exist_ok=True)
    for file in files[:-1]:
        shutil.copyfile(source / file, folder / file)
    options = json.loads((source / files[-1]).read_bytes())
    options |= {"size": {"height": side, "width": side}, "do_center_crop": False}
    write_atomically(folder / files[-1], json.dumps(options).encode())
