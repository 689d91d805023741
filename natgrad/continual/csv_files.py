"""Another import path for `natgrad.data.csv_files`."""

from natgrad.data.csv_files import MAX_BYTES, MAX_LINE, Cells, read_csv

__all__ = ["MAX_BYTES", "MAX_LINE", "Cells", "read_csv"]
