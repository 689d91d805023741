"""Files and data sets, read into arrays."""

from natgrad.data.datasets import Dataset, load_dataset
from natgrad.data.user_data import load_file

__all__ = ["Dataset", "load_dataset", "load_file"]
