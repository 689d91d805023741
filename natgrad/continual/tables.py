"""Another import path for `natgrad.data.tables`."""

from natgrad.data.tables import Table, read_table

__all__ = ["Table", "read_table"]
