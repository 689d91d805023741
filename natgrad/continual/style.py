"""Another path to `natgrad.continual.reports.style`."""

from natgrad.continual.reports.style import COLORS, figure, plain, save_figure

__all__ = ["COLORS", "figure", "plain", "save_figure"]
