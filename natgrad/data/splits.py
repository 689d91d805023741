"""Which rows are held out for testing, and a checksum of a data set's content."""

import hashlib

import numpy as np

_HASHED_ROWS = 1024  # at a time, so that no whole copy is made


def held_out_rows(groups: np.ndarray) -> np.ndarray:
    """bool [n]: a fifth of each group, and at least one row of a group that has two."""
    order = np.random.RandomState(0).permutation(len(groups))  # NumPy keeps this stream fixed forever
    order = order[np.argsort(groups[order], kind="stable")]
    _, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    held_out = np.maximum(np.round(counts / 5), counts > 1)
    test = np.empty(len(groups), bool)
    test[order] = np.arange(len(groups)) < np.repeat(starts + held_out, counts)
    return test


def checksum(*parts: np.ndarray | tuple[str, ...] | None, uint8_as: type = np.uint8) -> str:
    """A SHA-256 of arrays and names, the same on every machine."""
    digest = hashlib.sha256()
    for part in parts:
        if not isinstance(part, np.ndarray):
            digest.update(ascii(part).encode())
        elif part.dtype == object:
            digest.update(ascii(part.tolist()).encode())
        else:
            digest.update(repr(part.shape).encode())
            dtype = np.dtype(uint8_as if part.dtype == np.uint8 else part.dtype).newbyteorder("<")
            for start in range(0, len(part), _HASHED_ROWS):
                digest.update(np.ascontiguousarray(part[start : start + _HASHED_ROWS], dtype).data)
    return digest.hexdigest()
