"""The figures and table files of a record. Lines are means over seeds, and bands one standard error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from natgrad.continual.methods import axes as grid_axes
from natgrad.continual.records import Record
from natgrad.continual.reports.metrics import averages_so_far, mean_and_error
from natgrad.continual.reports.style import COLORS, figure, plain, save_figure
from natgrad.continual.reports.summary import Series, caption, export_tables, score_name, series_of
from natgrad.files import write_atomically

_FORMATS = ("png", "svg", "pdf")
_MARKERS = "osD^vP<>"


def plot(records: Record | dict[str, Record], out: str | Path, *, formats: Sequence[str] = ("png",)) -> None:
    """Write the tables and the figures of a record, or of several as {name: record}, to the folder `out`.

    A figure that `out` holds in another format is redrawn too, so that none shows earlier numbers.
    """
    if unknown := set(formats) - set(_FORMATS):
        raise ValueError(f"Figures are png, svg or pdf, not {sorted(unknown)}.")
    out, every = Path(out).expanduser(), series_of(records)
    out.mkdir(parents=True, exist_ok=True)
    for suffix, text in export_tables(records).items():
        write_atomically(out / f"table.{suffix}", text.encode())
    for name, draw in FIGURES.items():
        fig = draw(every)
        for suffix in _FORMATS:
            path = out / f"{name}.{suffix}"
            if fig is None:
                path.unlink(missing_ok=True)  # it would show an earlier record
            elif suffix in formats or path.exists():
                save_figure(fig, path)


def _band(ax: Any, x: Any, values: Any, **style: Any) -> Any:
    """Draw the mean of `values` [seeds, points] in percent, within its standard error. Returns the line."""
    mean, error = mean_and_error(100 * np.asarray(values))
    ax.fill_between(x, mean - error, mean + error, color=style["color"], alpha=0.18, linewidth=0)
    return ax.plot(x, mean, **style)[0]


def _legend(fig: Figure, artists: dict[str, Any]) -> None:
    """The names are set afterwards, since matplotlib 3.9 leaves out one that starts with an underscore."""
    legend = fig.legend(artists.values(), [" "] * len(artists), loc="outside right center")
    for text, name in zip(legend.get_texts(), artists, strict=True):
        text.set_text(plain(name))


def _style(index: int, one: Series) -> dict[str, Any]:
    if one.method.joint:
        return {"color": "#555555", "linestyle": "--", "linewidth": 1.1}
    return {
        "color": COLORS[index % len(COLORS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 3.5,
    }


def _average(every: list[Series]) -> Figure | None:
    """The mean accuracy on the tasks so far, after each task."""
    if not any(one.finished for one in every):
        return None
    with figure(size=(5.8, 3.2)) as (fig, ax):
        lines = {}
        for index, one in enumerate(every):
            if one.finished:
                a = np.array([run.accuracy for run in one.finished])  # [seed, after, on]
                count = np.arange(1, a.shape[1] + 1)
                means = np.array([averages_so_far(matrix) for matrix in a])
                if one.method.joint:  # the ceiling: its final network, on the same tasks
                    means = a[:, -1].cumsum(1) / count
                lines[one.label] = _band(
                    ax, count, means, markevery=1 + len(count) // 12, **_style(index, one)
                )
        ax.set(
            xlabel="Tasks learned",
            ylabel=f"Mean {score_name(every)} on tasks so far (%)",
            title=plain(caption(every)),
        )
        ax.title.set_wrap(True)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _legend(fig, lines)
        return fig


def _memory(every: list[Series]) -> Figure | None:
    """The final accuracy against the bytes that each method stores."""
    if not any(one.finished for one in every):
        return None
    with figure(size=(5.8, 3.2)) as (fig, ax):
        points, stored = {}, []
        for index, one in enumerate(every):
            if one.finished:
                mean, error = mean_and_error([100 * np.mean(run.accuracy[-1]) for run in one.finished])
                stored.append(np.mean([run.stored_bytes for run in one.finished]))
                style = {"marker": "*"} | _style(index, one) | {"linestyle": "", "markersize": 6}
                points[one.label] = ax.errorbar(stored[-1], mean, np.nan_to_num(error), **style)
        least = min((size for size in stored if size), default=1)
        first, last = np.floor(np.log10(least)), np.ceil(np.log10(1.2 * max(*stored, least)))
        # The axis starts linear, to show a method that stores nothing, and leaves room there for two labels.
        ax.set_xscale("symlog", linthresh=10**first, linscale=(last - first) / 6)
        ax.set_xlim((-0.3 if 0 in stored else 0.9) * 10**first, 10**last)
        ax.xaxis.set_major_formatter(EngFormatter("B"))
        ax.set(
            xlabel="Stored bytes", ylabel=f"Final mean {score_name(every)} (%)", title=plain(caption(every))
        )
        ax.title.set_wrap(True)
        _legend(fig, points)
        return fig


@contextmanager
def _panels(series: list[Series], height: float) -> Iterator[tuple[Figure, Any]]:
    """A titled panel for each of `series`, in rows of at most four."""
    rows = -(-len(series) // 4)
    columns = -(-len(series) // rows)
    with figure(rows, columns, size=(2.1 * columns + 1.2, height * rows + 0.6), squeeze=False) as (fig, axes):
        for ax in axes.flat[len(series) :]:
            ax.remove()
        for ax, one in zip(axes.flat, series, strict=False):
            # Titles and labels left to find their own places would double the time to draw.
            ax.set_title(plain(one.label), y=1)
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_label_coords(0.5, 0.5)
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        fig.suptitle(plain(caption(series)), fontsize=9, wrap=True)
        yield fig, axes.flat[: len(series)]


def _tasks(every: list[Series]) -> Figure | None:
    """Each task's accuracy through training."""
    if not (series := [one for one in every if one.finished]):
        return None
    most = max(one.record.settings.tasks or 1 for one in series)
    palette = matplotlib.colors.ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0, 0.9, most)))
    with _panels(series, 1.9) as (fig, axes):
        for ax, one in zip(axes, series, strict=True):
            curves, points = np.array([run.curve for run in one.finished]), one.record.settings.curve_points
            time = np.arange(1, curves.shape[1] + 1) / points
            for task in range(curves.shape[2]):
                start = 0 if one.method.joint else max(0, task * points - 1)
                _band(ax, time[start:], curves[:, start:, task], color=palette(task), linewidth=1.1)
            ax.set(xlim=(0, time[-1]), ylim=(-2, 102))
        scale = ScalarMappable(Normalize(0.5, most + 0.5), palette)
        fig.colorbar(scale, ax=axes, label="Task", ticks=MaxNLocator(integer=True, min_n_ticks=1), aspect=30)
        fig.supxlabel("Training time, in tasks", fontsize=9)
        fig.supylabel(f"Test {score_name(series)} (%)", fontsize=9)
        return fig


def _matrices(every: list[Series]) -> Figure | None:
    """The accuracy on each task, after each task."""
    if not (series := [one for one in every if one.finished]):
        return None
    with _panels(series, 2.1) as (fig, axes):
        for ax, one in zip(axes, series, strict=True):
            mean = 100 * np.mean([run.accuracy for run in one.finished], 0)
            end = len(mean) + 0.5
            image = ax.imshow(mean, cmap="viridis", vmin=0, vmax=100, extent=(0.5, end, end, 0.5))
            ax.grid(False)
            ax.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            for (after, on), value in np.ndenumerate(mean) if len(mean) <= 6 else ():
                color = "white" if value < 55 else "black"
                style = {"ha": "center", "va": "center", "fontsize": 7, "color": color, "in_layout": False}
                ax.text(on + 1, after + 1, f"{value:.0f}", **style)
        fig.colorbar(image, ax=axes, label=f"Test {score_name(series)} (%)", aspect=30, shrink=0.9)
        fig.supxlabel("Tested on task", fontsize=9)
        fig.supylabel("After task", fontsize=9)
        return fig


def _sweeps(every: list[Series]) -> Figure | None:
    """Validation accuracy along each swept number, with the others at their chosen values."""
    swept: dict[str, list[tuple[int, Series]]] = {}
    for index, one in enumerate(every):
        for name, axis in grid_axes(one.method).items():
            if len(axis) > 1 and one.method.name in one.record.chosen:
                swept.setdefault(name, []).append((index, one))
    if not swept:
        return None
    with figure(1, len(swept), size=(3.2 * len(swept) + 2, 3.2), squeeze=False, sharey=True) as (fig, axes):
        lines = {}
        for ax, (name, members) in zip(axes.flat, swept.items(), strict=True):
            values = sorted({value for _, one in members for value in grid_axes(one.method)[name]})
            if values[0] > 0:
                ax.set_xscale("log")
            else:
                ax.set_xscale("symlog", linthresh=min(abs(value) for value in values if value))
            ax.set_xlabel(plain(name))
            for index, one in members:
                axis, chosen = grid_axes(one.method)[name], one.record.chosen[one.method.name]
                trials = [one.record.trials(one.method, chosen | {name: value}) for value in axis]
                seeds = max(map(len, trials))
                scores = np.full((max(1, seeds), len(axis)), np.nan)  # a gap where a run diverged
                for column, runs in enumerate(trials):
                    scores[: len(runs), column] = [np.mean(run.accuracy) for run in runs]
                lines[one.label] = _band(ax, axis, scores, **_style(index, one))
        axes.flat[0].set_ylabel(f"Final validation {score_name(every)} (%)")
        fig.suptitle(plain(caption(every)), fontsize=9, wrap=True)
        _legend(fig, lines)
        return fig


FIGURES = {"average": _average, "tasks": _tasks, "matrices": _matrices, "memory": _memory, "sweeps": _sweeps}


def reports_in(folder: Path) -> list[Path]:
    """The files in `folder` that `plot` would replace."""
    tables = [folder / f"table.{suffix}" for suffix in ("csv", "md", "tex")]
    figures = [folder / f"{name}.{suffix}" for name in FIGURES for suffix in _FORMATS]
    return [path for path in tables + figures if path.exists()]


def refuse_to_replace(folder: Path) -> None:
    """Raise if `folder` holds a file with the name of one of the tables or figures."""
    if paths := reports_in(folder):
        raise FileExistsError(f"{paths[0]} exists. Choose another --out, or pass --overwrite.")
