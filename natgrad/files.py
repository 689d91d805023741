"""The files that natgrad writes: atomic writes, locks, and the one container of arrays.

The container is a safetensors file whose metadata name a format, its version, a JSON header and a checksum.
Operators, penalties, checkpoints and weights all use it. docs/formats.md describes each.
"""

import contextlib
import errno
import hashlib
import json
import os
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from natgrad.checks import is_key

Arrays = dict[str, np.ndarray]
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Afterwards `path` holds all of `data`, or whatever it held before."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def locked(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Keep other runs out of `folder`."""
    import filelock  # an extra

    # A lock that is only a file would outlive a killed run, and block the run that resumes it.
    lock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    warnings.warn(f"The file system of {folder} has no locks, so start no second run in it.", stacklevel=1)
    return contextlib.nullcontext()


def to_numpy(leaf: Any) -> np.ndarray:
    """An array on the host. A random key becomes its integers."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")


def from_numpy(array: np.ndarray, like: Any) -> jax.Array:
    """An array on the device, which is a random key again if `like` is one."""
    data = jax.numpy.asarray(array)
    return jax.random.wrap_key_data(data, dtype=like.dtype) if is_key(like) else data


def _checksum(header: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


class Contents(NamedTuple):
    version: int
    header: Any
    arrays: Arrays


class Format(NamedTuple):
    """A kind of file in the container.

    Attributes:
        name: What the file's metadata call it.
        version: The version that is written.
        writer: What writes such files, for messages.
        advice: The way out if one is damaged.
        earlier: Each earlier version that was written in this container, with its checksum.
    """

    name: str
    version: int
    writer: str
    advice: str
    earlier: Mapping[int, Callable[[str, Arrays], str]] = {}

    def write(self, path: str | os.PathLike[str], header: Any, arrays: Arrays) -> None:
        text = json.dumps(header, default=int)
        metadata = {"format": self.name, "version": str(self.version), "header": text}
        metadata["sha256"] = _checksum(text, arrays)
        write_atomically(path, safetensors.numpy.save(arrays, metadata))

    def read(self, path: str | os.PathLike[str]) -> Contents:
        """What `write` stored. A file of another format, a later version or a wrong checksum is an error."""
        Path(path).open("rb").close()  # a missing or unreadable file raises the usual error
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                ours = metadata.get("format") == self.name
                arrays = {name: file.get_tensor(name) for name in file.keys() if ours}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError, ValueError, AttributeError, OSError) as error:
            raise self.damaged(path, error) from error
        if not ours:
            raise ValueError(f"{path} was not written by {self.writer}. Check the path.")
        checksums = {str(number): each for number, each in {**self.earlier, self.version: _checksum}.items()}
        version, header = metadata.get("version", ""), metadata.get("header", "")
        if version not in checksums:
            raise ValueError(
                f"{path} has format version {version}, and this natgrad reads up to {self.version}. "
                "Upgrade natgrad to read it."
            )
        if metadata.get("sha256") != checksums[version](header, arrays):
            raise self.damaged(path, "its checksum does not match")
        return Contents(int(version), json.loads(header), arrays)

    def damaged(self, path: str | os.PathLike[str], cause: Any) -> ValueError:
        return ValueError(f"{path} is truncated or damaged ({cause}). {self.advice}")
