"""Another import path for `natgrad.data.npz_files`."""

from natgrad.data.npz_files import MAX_BYTES, MAX_VALUES, Arrays, Parts, read_npz

__all__ = ["MAX_BYTES", "MAX_VALUES", "Arrays", "Parts", "read_npz"]
