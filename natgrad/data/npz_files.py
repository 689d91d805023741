"""NumPy archives: find the arrays by their usual names, and check their sizes before reading them."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from natgrad.data.labels import Column, joined, quote, refuse_missing
from natgrad.data.raw_tables import RawTable, first_not_finite

MAX_BYTES = 2**31
MAX_VALUES = 2**28
_FEATURES = ("x", "features", "inputs", "images", "data", "logits", "probabilities")
_LABELS = ("y", "labels", "label", "targets", "target")
_TASKS = ("task", "tasks")
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_HEADER_ERRORS = (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError)

Parts = dict[str, np.ndarray]  # by name: one array, or the training array and then the test array


def read_npz(
    path: Path, label: str | None, task: str | None, *, regression: bool, predictions: bool
) -> RawTable:
    """Reads only the arrays that it needs, and never a pickle."""
    labels, tasks, features = _arrays(path, label, task)
    for key, values in (features | labels if regression else features).items():
        if not np.can_cast(values.dtype, np.float64):
            kind = "features" if key in features else "targets"
            raise ValueError(f"array {quote(key)} holds {values.dtype}. Convert {kind} with .astype(float).")
        if at := first_not_finite(values, minus_infinity=predictions):
            raise ValueError(f"{key}{list(at)} is {values[at]}, not a finite number. Replace it.")
    if len({values.shape[1:] for values in features.values()}) > 1:
        raise ValueError(f"{_shapes(features)} must agree in every axis but the first.")
    rows = [len(values) for values in features.values()]
    for parts in filter(None, (labels, tasks)):
        if [len(values) for values in parts.values()] != rows:
            raise ValueError(f"{_shapes(parts)} must have one row for each row of {_shapes(features)}.")
    return RawTable(
        features=np.concatenate(list(features.values())),
        columns=(next(iter(features)),),
        labels=_targets(labels) if regression else _categories(labels),
        tasks=_categories(tasks) if tasks else None,
        is_test=np.arange(sum(rows)) >= rows[0] if len(rows) > 1 else None,
    )


def _arrays(path: Path, label: str | None, task: str | None) -> list[Parts]:
    """The labels, tasks and features."""
    with path.open("rb") as file:
        with _reading():
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            file.seek(0)
            archive = np.load(file, allow_pickle=False)
        if size > MAX_BYTES:
            raise ValueError(f"unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}. Use fewer rows.")
        keys = archive.files
        if "logits" in keys:  # they say all that the probabilities do, with less rounding
            keys = [key for key in keys if key != "probabilities"]
        labels = _find(keys, _LABELS if label is None else [label], "--label")
        tasks = _find(keys, _TASKS if task is None else [task], "--task-column", required=task is not None)
        if set(labels) & set(tasks):
            raise ValueError("--label and --task-column name the same array. Choose two.")
        features = _find([key for key in keys if key not in labels + tasks], _FEATURES, "features")
        if (count := sum(_count(archive.zip, key) for key in labels + tasks + features)) > MAX_VALUES:
            raise ValueError(f"holds {count:,} values, over the limit of {MAX_VALUES:,}. Use fewer rows.")
        with _reading():
            return [{key: archive[key] for key in role} for role in (labels, tasks, features)]


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (*_ARCHIVE_ERRORS, *_HEADER_ERRORS, MemoryError):
        raise ValueError("damaged, or not an .npz archive. Save it again with numpy.savez.") from None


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
    """The number of values that an array's header promises."""
    with _reading(), archive.open(f"{key}.npy") as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.kind not in "biufSU":
        raise ValueError(
            f"array {quote(key)} has type {dtype.name}; only numbers and text are read, and nothing is "
            "unpickled. Convert it with .astype(float) or .astype(str)."
        )
    if not shape or min(shape) < 1:
        raise ValueError(f"array {quote(key)} has shape {shape}, and so no rows of data.")
    return math.prod(shape)


def _targets(parts: Parts) -> np.ndarray:
    """float64 [n, k] from [n] or [n, k]."""
    targets = [values[:, None] if values.ndim == 1 else values for values in parts.values()]
    if targets[0].ndim > 2 or targets[0].shape[1:] != targets[-1].shape[1:]:
        raise ValueError(f"{_shapes(parts)} must hold one number a row, or rows of one length.")
    return np.concatenate(targets, dtype=np.float64)


def _categories(parts: Parts) -> Column:
    def part(key: str) -> Column:
        distinct, codes = np.unique(_vector(key, parts[key]), return_inverse=True)
        texts = [
            v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in distinct.tolist()
        ]
        return Column(texts, codes, lambda row: f"{key}[{row}]")

    column = joined(*map(part, parts)) if len(parts) > 1 else part(*parts)
    advice = "Fill it in or drop the row."  # "nan" is what `.astype(str)` makes of a missing value
    refuse_missing(column, lambda row: column.spellings[column.codes[row]] not in ("nan", "?"), advice)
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
