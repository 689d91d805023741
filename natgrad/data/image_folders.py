"""Images in a folder for each class, read into one array."""

import math
import os
import unicodedata
import warnings
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from natgrad.data.images import read_image, to_16_bits
from natgrad.data.labels import quote
from natgrad.data.tables import Table

MAX_BYTES = 2**33
_PIXEL_BYTES, _DEEP_PIXEL_BYTES = 3, 12  # three colours as uint8, and as the float32 that 16 bits become
_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_LITTER = {"__macosx", "thumbs.db", "desktop.ini"}  # file managers leave these, and names with a leading dot
_TRAINING, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")


def read_images(folder: Path, *, test: Path | None = None, size: int | None = None) -> Table:
    """The images of `folder`/train/CLASS/ and `folder`/test/CLASS/, or else of `folder`/CLASS/.

    They are [n, H, W] if all are grey, and otherwise [n, H, W, 3]. They are uint8, or uint16 if any
    would lose a level in 8 bits.

    Args:
        folder: The training images, with or without a test part.
        test: The test images, in the place of that part.
        size: Scale each image's shorter side to this, and crop it to a square about its centre.
    """
    training = _part(folder, _TRAINING)
    if training is None and (part := _part(folder, _TEST[:1])):
        raise ValueError(f"{folder} holds {part.name}/ but no train/. Name the training images' folder so.")
    if test is not None:
        if not test.is_dir():
            raise FileNotFoundError(f"{test}: no such folder. --test-data takes the form of --data.")
        test = _part(test, _TEST) or test
    elif training:
        test = _part(folder, _TEST)
    files = _listed(training or folder)
    first_test_row = len(files)
    files += _listed(test) if test else []

    def numbers_first(name: str) -> tuple[float, str]:
        return int(name) if name.isdecimal() else math.inf, name

    index = {name: i for i, name in enumerate(sorted({name for name, _ in files}, key=numbers_first))}
    labels = np.array([index[name] for name, _ in files], np.int32)
    is_test = np.arange(len(files)) >= first_test_row if test else None
    return Table(_stacked([path for _, path in files], size), labels, tuple(index), None, (), (), is_test)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _part(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The subfolder with the first of `names` that any has."""
    found = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    return next((found[name] for name in names if name in found), None)


def _listed(folder: Path) -> list[tuple[str, Path]]:
    """The class and path of each image, in an order that does not depend on the file system."""

    def fail(error: OSError) -> None:
        raise error

    images: list[tuple[str, Path]] = []
    others = []
    for entry in sorted((path for path in folder.iterdir() if _visible(path.name)), key=str):
        if not entry.is_dir():
            if entry.suffix.lower() in _SUFFIXES:
                raise ValueError(f"{entry} has no class. Put each image in a folder named after its class.")
            continue
        name, count = unicodedata.normalize("NFC", entry.name), len(images)
        for root, folders, files in os.walk(entry, onerror=fail, followlinks=True):
            folders[:] = sorted(filter(_visible, folders))
            for file in sorted(filter(_visible, files)):
                if file.lower().endswith(_SUFFIXES):
                    images.append((name, Path(root, file)))
                else:
                    others.append(Path(root, file))
        if len(images) == count:
            raise ValueError(f"{entry}: class {quote(name)} has no image ({' '.join(_SUFFIXES)}). Add some.")
    if not images:
        raise ValueError(f"{folder}: no images. Expected CLASS/*.png, or train/CLASS/*.png.")
    if others:
        warnings.warn(
            f"Left out {len(others)} file(s) that are not images, such as {others[0]}.", stacklevel=3
        )
    return images


def _stacked(paths: list[Path], size: int | None) -> np.ndarray:
    sides = (size, size) if size else read_image(paths[0], None).shape[:2]
    _check_size(len(paths), sides, _PIXEL_BYTES)
    images, console = np.zeros((len(paths), *sides, 3), np.uint8), Console(stderr=True)
    colour = False
    for i, path in enumerate(track(paths, "Images", console=console, disable=not console.is_terminal)):
        pixels = read_image(path, size)
        if pixels.shape[:2] != sides:
            raise ValueError(
                f"{path} has {pixels.shape[1]} × {pixels.shape[0]} pixels, but {paths[0]} has "
                f"{sides[1]} × {sides[0]}. Give --image-size to bring all to one size."
            )
        if pixels.itemsize > images.itemsize:
            _check_size(len(paths), sides, _DEEP_PIXEL_BYTES)
            images = to_16_bits(images)
        elif pixels.itemsize < images.itemsize:
            pixels = to_16_bits(pixels)
        images[i], colour = np.atleast_3d(pixels), colour or pixels.ndim == 3
    return images if colour else images[..., 0].copy()


def _check_size(count: int, sides: tuple[int, ...], pixel_bytes: int) -> None:
    if (total := count * math.prod(sides) * pixel_bytes) > MAX_BYTES:
        raise ValueError(
            f"{count:,} images of {sides[1]} × {sides[0]} pixels take {total:,} bytes, over the limit "
            f"of {MAX_BYTES:,}. Shrink them with --image-size."
        )
