"""NumPy archives: find the arrays by their usual names, and check each header before reading on."""

import math
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from natgrad.data.labels import Column, quote, refuse_missing

MAX_BYTES = 2**31
MAX_VALUES = 2**28
_FEATURES = ("x", "features", "inputs", "images", "data", "logits", "probabilities")
_LABELS = ("y", "labels", "label", "targets", "target")
_TASKS = ("task", "tasks")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeDecodeError)
_BAD_HEADER = (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError)

Parts = dict[str, np.ndarray]  # by name: one array, or the training array and then the test array


class Arrays(NamedTuple):
    """The features, in one or two parts, and the labels and tasks of all their rows.

    In regression the labels are numbers [n, k].
    """

    features: Parts
    labels: Column | np.ndarray
    tasks: Column | None


def read_npz(path: Path, *, label: str | None, task: str | None, regression: bool = False) -> Arrays:
    """Reads only the arrays that it needs, and never a pickle."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, label, task, regression)
        except _DAMAGE:
            raise ValueError("damaged, or not an .npz archive. Save it again with numpy.savez.") from None


def _read(archive: zipfile.ZipFile, label: str | None, task: str | None, regression: bool) -> Arrays:
    size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise ValueError(f"unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}. Use fewer rows.")
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if "logits" in keys:  # they say all that the probabilities do, with less rounding
        keys = [key for key in keys if key != "probabilities"]
    wanted = [
        _find(keys, _LABELS if label is None else [label], "--label"),
        _find(keys, _TASKS if task is None else [task], "--task-column", required=task is not None),
    ]
    if set(wanted[0]) & set(wanted[1]):
        raise ValueError("--label and --task-column name the same array. Choose two.")
    wanted.append(_find([key for key in keys if key not in wanted[0] + wanted[1]], _FEATURES, "features"))
    count = sum(_count(archive, key) for names in wanted for key in names)
    if count > MAX_VALUES:
        raise ValueError(f"holds {count:,} values, over the limit of {MAX_VALUES:,}. Use fewer rows.")

    labels, tasks, features = ({key: _load(archive, key) for key in names} for names in wanted)
    for key, values in (features | labels if regression else features).items():
        if not np.can_cast(values.dtype, np.float64):
            kind = "features" if key in features else "targets"
            raise ValueError(f"array {quote(key)} holds {values.dtype}. Convert {kind} with .astype(float).")
    rows = [len(values) for values in features.values()]
    if len({values.shape[1:] for values in features.values()}) > 1:
        raise ValueError(f"{_shapes(features)} must agree in every axis but the first.")
    for parts in filter(None, (labels, tasks)):
        if [len(values) for values in parts.values()] != rows:
            raise ValueError(f"{_shapes(parts)} must have one row for each row of {_shapes(features)}.")
    return Arrays(
        features, _targets(labels) if regression else _column(labels), _column(tasks) if tasks else None
    )


def first_not_finite(values: np.ndarray, *, minus_infinity: bool = False) -> tuple[int, ...] | None:
    """The index of the first value that is not allowed."""
    good = values < np.inf if minus_infinity else np.isfinite(values)
    return None if good.all() else tuple(map(int, np.unravel_index(good.argmin(), good.shape)))


def check_finite(parts: Parts, *, minus_infinity: bool = False) -> None:
    """Name the first value that is not allowed."""
    for key, values in parts.items():
        if at := first_not_finite(values, minus_infinity=minus_infinity):
            raise ValueError(
                f"{key}{list(at)} is {values[at]}, not a finite number. Replace it or drop the row."
            )


def _targets(parts: Parts) -> np.ndarray:
    """float64 [n, k] from [n] or [n, k]."""
    check_finite(parts)
    targets = [values[:, None] if values.ndim == 1 else values for values in parts.values()]
    if targets[0].ndim > 2 or targets[0].shape[1:] != targets[-1].shape[1:]:
        raise ValueError(f"{_shapes(parts)} must hold one number a row, or rows of one length.")
    return np.concatenate(targets, dtype=np.float64)


def _find(keys: list[str], names: Sequence[str], role: str, *, required: bool = True) -> list[str]:
    """The key of the array for `role`, followed by that of its test part if there is one."""

    def spelled(*forms: str) -> list[str]:
        spellings = {form.format(name.lower()) for form in forms for name in names}
        return [key for key in keys if key.lower() in spellings]

    train, test = spelled("{}", "{}_train", "train_{}"), spelled("{}_test", "test_{}")
    if len(train) > 1 or len(test) > 1:
        raise ValueError(f"any of {_listed(train + test)} could be the array for {role}. Keep one.")
    if not train and (required or test):
        raise ValueError(f"no array for {role} among {_listed(keys)}. Expected {' or '.join(names)}.")
    return train + test


def _count(archive: zipfile.ZipFile, key: str) -> int:
    """The number of values that an array's header promises, if it is one that is safe to read."""
    member = archive.getinfo(f"{key}.npy")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile  # NumPy writes no others, and Python unpacks them without a bound
    with archive.open(member) as file:
        try:
            if np.lib.format.read_magic(file) != (1, 0):  # later versions are for structured arrays
                raise zipfile.BadZipFile
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        except _BAD_HEADER:
            raise zipfile.BadZipFile from None
        stored = member.file_size - file.tell()
    if dtype.kind not in "biufSU":
        raise ValueError(
            f"array {quote(key)} has type {dtype.name}; only numbers and text are read, and nothing is "
            "unpickled. Convert it with .astype(float) or .astype(str)."
        )
    if not shape or min(shape) < 1:
        raise ValueError(f"array {quote(key)} has shape {shape}, and so no rows of data.")
    if not 0 < stored == math.prod(shape) * dtype.itemsize:
        raise zipfile.BadZipFile
    return math.prod(shape)


def _load(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except _BAD_HEADER:
            raise zipfile.BadZipFile from None


def _column(parts: Parts) -> Column:
    spellings: dict[str, int] = {}
    codes = []
    for key, values in parts.items():
        if (
            values.dtype.kind == "U"
            and values.ravel().view(f"{values.dtype.str[0]}u4").max() > sys.maxunicode
        ):
            raise zipfile.BadZipFile
        distinct, inverse = np.unique(_vector(key, values), return_inverse=True)
        texts = [
            v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in distinct.tolist()
        ]
        codes.append(np.array([spellings.setdefault(text, len(spellings)) for text in texts])[inverse])
    keys, split = list(parts), len(codes[0])

    def where(i: int) -> str:
        return f"{keys[0]}[{i}]" if i < split else f"{keys[1]}[{i - split}]"

    column, names = Column(list(spellings), np.concatenate(codes), where), list(spellings)
    advice = "Fill it in or drop the row."  # "nan" is what `.astype(str)` makes of a missing value
    refuse_missing(column, lambda row: names[column.codes[row]] not in ("nan", "?"), advice)
    return column


def _vector(key: str, values: np.ndarray) -> np.ndarray:
    """[n] from [n], [n, 1] or one-hot [n, classes]."""
    if values.size == len(values):
        return values.ravel().astype(np.int8) if values.dtype == bool else values.ravel()
    if values.ndim == 2 and values.dtype.kind in "biuf":
        one_hot = ((values != 0).sum(axis=1) == 1) & (values.max(axis=1) == 1)
        if one_hot.all():
            return values.argmax(axis=1)
    raise ValueError(f"array {quote(key)} has shape {values.shape}. Give one value a row, or one-hot rows.")


def _shapes(parts: Parts) -> str:
    return " and ".join(f"{key} {list(values.shape)}" for key, values in parts.items())


def _listed(keys: list[str]) -> str:
    return ", ".join(map(quote, keys[:8])) or "no arrays"
