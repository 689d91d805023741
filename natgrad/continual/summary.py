"""The path at which `summarize` was released."""

from natgrad.continual.reports.summary import summarize

__all__ = ["summarize"]
