"""Another import path for `natgrad.data.datasets`."""

from natgrad.data.datasets import Dataset, load_dataset, load_file

__all__ = ["Dataset", "load_dataset", "load_file"]
