"""The tables and the figure of the frontier, from its records."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from experiments.common import RESULTS
from experiments.finetuning.frontier import parsed
from experiments.finetuning.tasks import TASKS
from natgrad.continual.reports.style import COLORS, figure, save_figure

METHODS = {
    "natgrad": "natgrad",
    "replay": "self-replay",
    "kfac": "Kronecker EWC",
    "diagonal": "diagonal EWC",
    "plain": "plain LoRA",
}
TITLES = dict(zip(TASKS, ("Shakespeare", "GSM8K", "E2E"), strict=True))


def runs_of(record: dict[str, Any], task: str, method: str) -> dict[str, Any]:
    """The runs with seed 0 and the fewest steps."""
    settings = {name: parsed(name)[2] for name in record["runs"] if name.startswith(f"{task},")}
    steps = min((x["steps"] for x in settings.values()), default=0)
    names = [name for name, x in settings.items() if (x["steps"], x["seed"]) == (steps, 0)]
    return {name: record["runs"][name] for name in names if parsed(name)[1] == method}


def cell(runs: dict[str, Any], *, scaled: bool = True) -> str:
    """The least KL at the aim or above it, with the rise in loss; or else the best gain."""
    points = [(x, run["aim"]) for run in runs.values() for x in run["points"]]
    reached = [x for x, aim in points if x["gain"] >= aim]
    reached += [run["at_aim"] for run in runs.values() if scaled and run["at_aim"]]
    if not reached:
        best = max((x for x, _ in points), key=lambda x: x["gain"], default=None)
        return f"falls short: gains {best['gain']:.3f} at {best['kl']:.4f}" if best else "not run"
    best = min(reached, key=lambda x: x["kl"])
    return f"{best['kl']:.4f} ({best['rise']:+.4f})"


def table(record: dict[str, Any]) -> str:
    tasks = [task for task in TASKS if runs_of(record, task, "plain")]
    aims = [next(iter(runs_of(record, task, "plain").values()))["aim"] for task in tasks]
    rows = [
        [
            record["model"],
            *(f"{TITLES[task]}, gain {aim:.3f}" for task, aim in zip(tasks, aims, strict=True)),
            "seconds",
        ]
    ]
    rows.append(["---", *["--:"] * (len(tasks) + 1)])
    lines = [
        (label + ", scaled down" * (method == "plain"), method, True) for method, label in METHODS.items()
    ]
    for label, method, scaled in [*lines, ("plain LoRA", "plain", False)]:
        runs = [runs_of(record, task, method) for task in tasks]
        if seconds := [run["seconds"] for own in runs for run in own.values()]:
            rows.append([label, *(cell(own, scaled=scaled) for own in runs), f"{np.median(seconds):.0f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(records: list[dict[str, Any]], path: Path) -> None:
    with figure(len(records), len(TASKS), size=(9, 2.7 * len(records)), squeeze=False) as (fig, grid):
        for record, row in zip(records, grid, strict=True):
            for task, axes in zip(TASKS, row, strict=True):
                for (method, label), color in zip(METHODS.items(), COLORS, strict=False):
                    for i, run in enumerate(runs_of(record, task, method).values()):
                        points = [run["points"][-1], *filter(None, [run["at_aim"]])]
                        x, y = ([point[key] for point in points] for key in ("kl", "gain"))
                        axes.plot(
                            x, y, "o-", color=color, markersize=4, linewidth=0.8, label=None if i else label
                        )
                        axes.axhline(run["aim"], color="black", linestyle=":", linewidth=0.5)
                axes.set(
                    title=f"{record['model']} on {TITLES[task]}",
                    xscale="log",
                    xlabel="KL on news (nats a token)",
                )
            row[0].set_ylabel("fall in test loss (nats a token)")
        fig.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(METHODS))
        save_figure(fig, path)


def main(folder: Path = RESULTS / "finetuning") -> None:
    """Print a table for each record of the frontier in `folder`, and draw frontier.png there."""
    paths = sorted(folder.glob("frontier_*.json"), key=lambda path: path.name.lower())
    records = [json.loads(path.read_bytes()) for path in paths]
    print(*map(table, records), sep="\n\n")
    draw(records, folder / "frontier.png")


if __name__ == "__main__":
    tyro.cli(main)
