"""Another import path for `natgrad.data.idx`."""

from natgrad.data.idx import MAX_BYTES, download_idx, find_idx, read_idx

__all__ = ["MAX_BYTES", "download_idx", "find_idx", "read_idx"]
