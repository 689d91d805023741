"""Another path to `natgrad.continual.reports.plots`."""

from natgrad.continual.reports.plots import plot

__all__ = ["plot"]
