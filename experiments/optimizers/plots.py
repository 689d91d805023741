"""One figure for the benchmark: a column for each problem, with curves above and times to a loss below."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from experiments.optimizers.tables import NAMES, PEERS, Comparison
from experiments.optimizers.training import CURVE_POINTS
from natgrad.continual.reports.style import COLORS, figure, save_figure

COLOR = dict(zip(("kfac", "adam", "muon"), COLORS, strict=False))


def plot(results: Sequence[Comparison], path: Path) -> None:
    size = (max(2.5 * len(results), 5), 4.8)
    with figure(2, len(results), size=size, squeeze=False, height_ratios=(3, 2)) as (fig, axes):
        for result, (above, below) in zip(results, axes.T, strict=True):
            _curves(above, result)
            _bars(below, result)
        fig.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(NAMES))
        save_figure(fig, path)


def _curves(ax: Any, result: Comparison) -> None:
    """Each optimizer's longest run, as the mean over the seeds that did not diverge."""
    for name, ladder in result.ladders.items():
        if whole := [curve for curve in ladder[-1].curves if len(curve) == CURVE_POINTS]:
            seconds = np.linspace(0, ladder[-1].seconds, CURVE_POINTS + 1)[1:]
            ax.plot(
                seconds,
                np.mean(whole, 0),
                color=COLOR[name],
                label=NAMES[name],
                marker="o",
                markevery=[-1],
                markersize=3.5,
            )
    label = "training error" if result.protocol.figures[1] == "train_error" else "held-out loss"
    ax.set(title=result.protocol.title, xlabel="seconds", ylabel=label, xlim=(0, None))


def _bars(ax: Any, result: Comparison) -> None:
    """A hatched bar is a bound: the loss lies outside the budgets."""
    for place, peer in enumerate(PEERS):
        for shift, name, (low, high) in zip((-0.2, 0.2), (peer, "kfac"), result.race(peer), strict=True):
            seconds, sign = (low, ">") if high == math.inf else (high, "<" * (low < high))
            bar = ax.bar(
                place + shift, seconds, 0.38, color=COLOR[name], hatch="//" * bool(sign), edgecolor="white"
            )
            ax.bar_label(bar, [f"{sign}{seconds:.1f}"], fontsize=7)
    goal = result.protocol.goal
    ax.set_xticks(range(len(PEERS)), [f"to {goal}" if goal else f"to {NAMES[peer]}'s loss" for peer in PEERS])
    ax.set(ylabel="seconds", ymargin=0.15)
    ax.grid(axis="x", visible=False)
