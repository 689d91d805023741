"""The table and the figure of the language-model experiment, from its record."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from tabulate import tabulate

from natgrad.continual.reports.style import COLORS, figure, save_figure

LABELS = {"plain": "a lower rate", "l2": "L2", "diagonal": "diagonal EWC", "kfac": "K-FAC EWC"}
_COLORS = dict(zip(("kfac", "diagonal", "l2", "plain"), COLORS, strict=False))


def table(record: dict[str, Any]) -> str:
    """Each method's forgetting at the target gain, with the two runs between which it was read."""
    rows = []
    for method, tuned in record["tuned"].items():
        validation, test = tuned["validation"], tuned["test"]
        rows.append(
            [
                LABELS[method],
                *(" to ".join(f"{x:g}" for x in test[name]) if test else "" for name in ("rate", "strength")),
                f"{validation['forgetting']:.3f}" if validation else "gain not reached",
                f"{test['forgetting']:.3f} ± {test['standard_error']:.3f}" if test else "gain not reached",
                str(sum(run["method"] == method for run in record["runs"])),
            ]
        )
    headers = ["method", "rate", "strength", "forgetting, validation", "forgetting, test", "runs"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def _draw(ax: Axes, record: dict[str, Any], runs: list[dict[str, Any]], *marks: str, **style: Any) -> None:
    start = record["pretrained"]["test"]
    new = [start["new"] - run["test"]["gain"] for run in runs]
    ax.plot(new, [start["old"] + run["test"]["forgetting"] for run in runs], *marks, **style)


def plot(record: dict[str, Any], path: Path) -> None:
    """Test losses. A line joins the runs at a method's chosen rate, and its other runs are hollow."""
    start = record["pretrained"]["test"]
    useful = [run for run in record["runs"] if run["test"]["gain"] > 0]
    with figure(size=(6.4, 3.8)) as (fig, ax):
        for method, tuned in record["tuned"].items():
            runs = [run for run in useful if run["method"] == method]
            runs.sort(key=lambda run: (run["strength"], run["rate"]))
            if method == "plain":
                chosen = [run for run in runs if run["rate"] <= record["peak_rate"]]
            else:
                chosen = [run for run in runs if run["rate"] == tuned["rate"]]
            style = {"color": _COLORS[method], "markersize": 4}
            _draw(ax, record, runs, "o", markerfacecolor="none", alpha=0.6, **style)
            _draw(ax, record, chosen, "o-", label=LABELS[method], **style)
        replay = [run for run in useful if run["method"] == "replay"]
        if replay:
            _draw(ax, record, replay, "s", color=COLORS[4], markersize=5, label="replay, untuned")
        ax.plot(start["new"], start["old"], "k*", markersize=9, label="pretrained")
        ax.axvline(start["new"] - record["target_gain"]["test"], c="k", ls=":", lw=1, label="equal gain")
        ax.set(xlabel="Test loss on the new text (nats a token)")
        ax.set(ylabel="Test loss on the old text (nats a token)")
        ax.set_title(f"After {record['settings']['steps']} steps of fine-tuning; lower left is better")
        fig.legend(loc="outside right center")
        save_figure(fig, path)
