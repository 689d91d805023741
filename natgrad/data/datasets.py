"""A data set as training and test arrays, and the data sets that are known by name."""

import dataclasses
import os
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from natgrad.data import cifar
from natgrad.data.idx import download_idx, find_idx, read_idx
from natgrad.data.splits import checksum, held_out_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test rows.

    Attributes:
        train_x, test_x: float32 [n, ...], uint8 images [n, H, W(, C)], or an object array [n] of texts.
        train_y, test_y: int32 [n], indices into `classes`. In regression float32 [n, k], with no classes.
        train_task, test_task: int32 [n], indices into `task_names`, if the data come with tasks.
        checksum: A SHA-256 of the content, not of the files.
        pixel_range: The values of uint8 images that stand for 0 and 1.
        input_shift, input_scale: x is (the file's value − shift) / scale.
        target_shift, target_scale: The same for y in regression.
    """

    name: str
    train_x: np.ndarray
    train_y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray
    classes: tuple[str, ...]
    train_task: np.ndarray | None = None
    test_task: np.ndarray | None = None
    task_names: tuple[str, ...] = ()
    checksum: str = ""
    pixel_range: tuple[int, int] = (0, 255)
    input_shift: np.ndarray | float = 0.0
    input_scale: np.ndarray | float = 1.0
    target_shift: np.ndarray | float = 0.0
    target_scale: np.ndarray | float = 1.0


class IdxSource(NamedTuple):
    classes: tuple[str, ...]
    mirrors: tuple[str, ...]
    sha256: tuple[str, ...]  # of each of _FILES, unpacked


_DIGITS = tuple("0123456789")
_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
IDX_SOURCES = {
    "mnist": IdxSource(
        _DIGITS,
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": IdxSource(
        (
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}


def load_dataset(
    name: str, *, data_dir: str | os.PathLike[str] | None = None, keep_uint8: bool = False
) -> Dataset:
    """Load "digits", "mnist", "fashion-mnist", "cifar10" or "cifar100".

    All but the first are read from their files in `data_dir`, or else downloaded once into the user's cache.
    Their pixels are float32 in [0, 1], or with `keep_uint8` as they are stored.
    """
    if name == "digits":
        if data_dir is not None:
            raise ValueError("digits needs no --data-dir. Leave it out, or choose another --dataset.")
        return _digits()
    if name not in IDX_SOURCES and name not in cifar.SOURCES:
        raise ValueError(
            f"Unknown dataset {name!r}. Choose from digits, {', '.join([*IDX_SOURCES, *cifar.SOURCES])}."
        )
    import pooch

    cache, folder = (
        pooch.os_cache("natgrad") / name,
        None if data_dir is None else Path(data_dir).expanduser(),
    )
    if name in cifar.SOURCES:
        source = cifar.SOURCES[name]
        path = cifar.download_cifar(cache, source) if folder is None else cifar.find_cifar(folder, source)
        (arrays, classes), sums = cifar.read_cifar(path, source), tuple(source.batches.values())
    else:
        (classes, mirrors, sums), arrays = IDX_SOURCES[name], []
        for file, sha256 in zip(_FILES, sums, strict=True):
            path = (
                find_idx(folder, file)
                if folder
                else download_idx(cache, file, mirrors=mirrors, sha256=sha256)
            )
            arrays.append(read_idx(path, sha256))
    train_x, test_x = (x if keep_uint8 else np.divide(x, 255, dtype=np.float32) for x in arrays[::2])
    train_y, test_y = (labels.astype(np.int32) for labels in arrays[1::2])
    return Dataset(name, train_x, train_y, test_x, test_y, classes, checksum=checksum(sums))


def _digits() -> Dataset:
    """scikit-learn's copy, read from its file: importing scikit-learn takes two seconds."""
    path = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), delimiter=",")
    x, y = (rows[:, :-1].reshape(-1, 8, 8) / 16).astype(np.float32), rows[:, -1].astype(np.int32)
    test = held_out_rows(y)
    return Dataset("digits", x[~test], y[~test], x[test], y[test], _DIGITS, checksum=checksum(x, y, test))
