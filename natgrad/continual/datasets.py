"""Another import path for `natgrad.data`."""

from natgrad.data import Dataset, load_dataset, load_file

__all__ = ["Dataset", "load_dataset", "load_file"]
