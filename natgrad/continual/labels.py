"""Another import path for `natgrad.data.labels`."""

from natgrad.data.labels import NUMBER, Column, encode, fold, quote

__all__ = ["NUMBER", "Column", "encode", "fold", "quote"]
