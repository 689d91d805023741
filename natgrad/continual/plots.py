"""The path at which `plot` was released."""

from natgrad.continual.reports.plots import plot

__all__ = ["plot"]
