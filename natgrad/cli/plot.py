"""`natgrad plot`: redraw a run from its record, or compare several."""

import os
from pathlib import Path
from typing import Literal

from rich.console import Console

from natgrad import continual
from natgrad.continual.reports.plots import refuse_to_replace
from natgrad.continual.reports.summary import terminal_table
from natgrad.continual.settings import Described

Formats = tuple[Literal["png", "svg", "pdf"], ...]


def plot(
    runs: tuple[Path, ...],
    /,
    *,
    out: Described[Path | None] = None,
    formats: Formats = ("png",),
    overwrite: bool = False,
) -> None:
    """Redraw the tables and figures of a run from its record, or compare several runs.

    Args:
        runs: The runs to draw, each as a folder that `natgrad run` wrote or as its record file.
        out: The folder for the tables and figures. Default: the run's own folder, if you name one folder.
        formats: The file formats in which the figures are saved.
        overwrite: Replace the tables and figures that --out already holds.
    """
    if not runs:
        raise ValueError("Name the folder of a run, or several to compare.")
    runs, out = tuple(path.expanduser() for path in runs), out and out.expanduser()
    records = [continual.read_record(path) for path in runs]
    own = runs[0] if len(runs) == 1 and runs[0].is_dir() else None
    if (out := out or own) is None:
        raise ValueError("Say where the tables and figures should go, with --out.")
    if not overwrite and not (own and out.resolve() == own.resolve()):
        refuse_to_replace(out)
    paths = [(path.resolve().parent if path.name == "record.json" else path.resolve()) for path in runs]
    if len(set(paths)) < len(paths):
        raise ValueError("A run is named twice. Name each run once.")
    names = [os.path.relpath(path, os.path.commonpath(paths)).removesuffix(".json") for path in paths]
    show(records[0] if len(runs) == 1 else dict(zip(names, records, strict=True)), out, formats)


def show(records: continual.Record | dict[str, continual.Record], out: Path, formats: Formats) -> None:
    """Print the table, and write the tables and figures."""
    console, table = Console(), terminal_table(records)
    console.width = max(console.width, Console(width=1000).measure(table).maximum)  # never cut a number short
    console.print(table)
    continual.plot(records, out, formats=formats)
    print(f"Tables and figures are in {out}")
