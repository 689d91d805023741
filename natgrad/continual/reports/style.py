"""The look of every figure: colour-blind-safe colours, print-sized text, and names drawn as plain text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from natgrad.files import write_atomically

# Okabe and Ito's palette without its yellow, which is faint on white, then two of Paul Tol's.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#882255", "#999999")

_STYLE: Any = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "font.size": 9,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "text.usetex": False,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}


def plain(text: str) -> str:
    """`text` escaped so that matplotlib draws it as it stands, and never as a formula."""
    return text.replace("$", r"\$")


@contextmanager
def figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] | None = None, **subplots: Any
) -> Iterator[tuple[Figure, Any]]:
    """`with figure(1, 2) as (fig, axes):` draws in the project's style; no global setting changes.

    `size` is in inches. `axes` and the other options are those of `Figure.subplots`.
    """
    with matplotlib.rc_context(_STYLE):
        fig = Figure(figsize=size or (3.6 * columns, 2.8 * rows), layout="constrained")
        yield fig, fig.subplots(rows, columns, **subplots)


def save_figure(fig: Figure, path: str | Path) -> None:
    """Write `fig` atomically, in the format that the suffix of `path` names."""
    path, buffer = Path(path), io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        if path.suffix == ".png":  # `savefig` would draw it twice
            fig.set_dpi(_STYLE["savefig.dpi"])
            FigureCanvasAgg(fig).print_png(buffer)
        else:
            fig.savefig(buffer, format=path.suffix[1:])
    write_atomically(path, buffer.getvalue())
