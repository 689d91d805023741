"""One figure for the benchmark: a column for each problem, against steps above and seconds below."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from experiments.optimizers.tables import NAMES, Group
from experiments.optimizers.training import EXACT
from natgrad.continual.reports.style import COLORS, figure, save_figure

PANELS = {  # title, the figure that is drawn, its label
    "autoencoder": ("Autoencoder", "train_error", "training squared error"),
    "cnn": ("CNN", "test_loss", "held-out loss"),
    "transformer": ("Transformer", "test_loss", "held-out loss"),
    "poisson": ("Poisson solver", "test_error", "relative error"),
    "logistic": ("Logistic regression", "train_error", "excess training loss"),
}
COLOR = dict(zip(("natgrad", "adam", "muon", "sgd", "kfac-jax"), COLORS, strict=False))
FLOOR = 1e-16  # an error at float64's resolution may come out zero or negative


def plot(groups: list[Group], path: Path) -> None:
    """Lines are medians over seeds, and bands their range. A dot ends each budget."""
    groups = [group for group in groups if all(run["status"] == "ok" for run in group.runs)]
    problems = [problem for problem in PANELS if any(group.problem == problem for group in groups)]
    if not problems:
        return
    size = (max(2.8 * len(problems), 5), 5.2)
    with figure(2, len(problems), size=size, squeeze=False, sharey="col") as (fig, axes):
        for problem, column in zip(problems, axes.T, strict=True):
            column[0].set_title(PANELS[problem][0])
            for ax, x in zip(column, ("step", "seconds"), strict=True):
                _panel(ax, [group for group in groups if group.problem == problem], x)
        shown = [name for name in COLOR if any(group.optimizer == name for group in groups)]
        handles = [Line2D([], [], color=COLOR[name], label=NAMES[name]) for name in shown]
        fig.legend(handles=handles, loc="outside lower center", ncols=len(handles))
        save_figure(fig, path)


def _panel(ax: Any, groups: list[Group], x: str) -> None:
    problem = groups[0].problem
    _, y, label = PANELS[problem]
    ends = []
    for group in groups:
        xs, ys = (np.array([run["curve"][name][1:] for run in group.runs], float) for name in (x, y))
        xs, ys, color = np.median(xs, 0), np.maximum(ys, FLOOR), COLOR[group.optimizer]
        ax.plot(xs, np.median(ys, 0), color=color, marker="o", markersize=3.5, markevery=[-1])
        ax.fill_between(xs, ys.min(0), ys.max(0), color=color, alpha=0.15, linewidth=0)
        ends.append(np.median(ys[:, -1]))
    ax.set(xlabel="steps" if x == "step" else x, ylabel=label)
    if problem in EXACT:
        ax.set(xscale="log", yscale="log")
        ax.xaxis.set_minor_formatter(NullFormatter())
    elif problem == "autoencoder":
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    else:  # The first evaluations would flatten the part in which the optimizers differ.
        ax.set_ylim(0.95 * min(ends), 1.6 * min(ends))
