"""Another path to `natgrad.continual.reports.summary`."""

from natgrad.continual.reports.summary import (
    Series,
    caption,
    export_tables,
    one_line,
    series_of,
    summarize,
    terminal_table,
)

__all__ = ["Series", "caption", "export_tables", "one_line", "series_of", "summarize", "terminal_table"]
