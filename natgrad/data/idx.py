"""IDX files, the format of MNIST: read one, find one in a folder, or download one."""

import gzip
import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from natgrad.data.downloads import WRONG_CHECKSUM, download

MAX_BYTES = 2**28


def read_idx(path: Path, sha256: str) -> np.ndarray:
    """The uint8 array in an IDX file, gzipped or not, whose unpacked content has this checksum."""
    try:
        content = _content(path, sha256)
    except ValueError as error:
        raise ValueError(f"{path}: {error}. Delete the file and get it again.") from None
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _content(path: Path, sha256: str) -> bytes:
    with path.open("rb") as raw:
        # By content, not by name: browsers unpack a download and keep its ".gz".
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            content = file.read(MAX_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise ValueError("damaged or cut short") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError(WRONG_CHECKSUM)
    return content


def find_idx(folder: Path, name: str) -> Path:
    """The file `name` in `folder`: plain, gzipped, or with the dot that some archives have before "idx"."""
    for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    raise FileNotFoundError(f"{folder}: no {name} or {name}.gz. Give --data-dir the folder that holds it.")


def download_idx(folder: Path, name: str, *, mirrors: Sequence[str], sha256: str) -> Path:
    """`name`.gz in the cache `folder`, fetched if absent from the first mirror that has it intact."""
    advice = "give --data-dir a folder that holds the four IDX files"
    return download(folder, f"{name}.gz", mirrors, check=lambda path: _content(path, sha256), advice=advice)
