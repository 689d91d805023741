"""Another import path for the CSV reader of `natgrad.data`."""

from natgrad.data.csv_cells import MAX_LINE
from natgrad.data.csv_files import MAX_BYTES, Cells, read_csv

__all__ = ["MAX_BYTES", "MAX_LINE", "Cells", "read_csv"]
