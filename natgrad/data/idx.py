"""IDX files, the format of MNIST: read one, find one in a folder, or download one."""

import gzip
import hashlib
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from natgrad.data.downloads import download

MAX_BYTES = 2**28


def read_idx(path: Path, *, sha256: str | None = None) -> np.ndarray:
    """The uint8 array in an IDX file, gzipped or not.

    `sha256` is that of the unpacked content, because gzip wrappers of one file differ.
    """
    try:
        return _read(path, sha256)
    except ValueError as error:
        raise ValueError(f"{path}: {error}. Delete the file and get it again.") from None


def _read(path: Path, sha256: str | None) -> np.ndarray:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"larger than the limit of {MAX_BYTES:,} bytes")
    with path.open("rb") as raw:
        # By content, not by name: browsers unpack a download and keep its ".gz".
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            magic = file.read(4)
            if magic not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
                raise ValueError("not an IDX file of images or labels")
            sizes = file.read(4 * magic[3])
            shape = struct.unpack(f">{magic[3]}I", sizes)
            count = math.prod(shape)
            if not 0 < count <= MAX_BYTES:
                raise ValueError(f"its header promises {count:,} bytes, outside 1 to {MAX_BYTES:,}")
            data = file.read(count + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error, struct.error):
            raise ValueError("damaged or cut short") from None
    if len(data) != count:
        raise ValueError(f"{'shorter' if len(data) < count else 'longer'} than its header says")
    if sha256 is not None and hashlib.sha256(magic + sizes + data).hexdigest() != sha256:
        raise ValueError("wrong checksum, so it is damaged or belongs to another dataset")
    return np.frombuffer(data, np.uint8).reshape(shape)


def find_idx(folder: Path, name: str) -> Path:
    """The file `name` in `folder`: plain, gzipped, or with the dot that some archives have before "idx"."""
    for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    raise FileNotFoundError(f"{folder}: no {name} or {name}.gz. Give --data-dir the folder that holds it.")


def download_idx(folder: Path, name: str, *, mirrors: Sequence[str], sha256: str) -> Path:
    """`name`.gz in the cache `folder`, fetched if absent from the first mirror that has it intact."""
    advice = "give --data-dir a folder that holds the four IDX files"
    return download(folder, f"{name}.gz", mirrors, check=lambda path: _read(path, sha256), advice=advice)
