"""The tables and the figure of the frontier, from its records."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from experiments.common import RESULTS
from experiments.finetuning.frontier import AIM, run_name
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


def runs_of(record: dict[str, Any], task: str, method: str, *, longer: bool = False) -> list[dict[str, Any]]:
    """The tested runs of the chosen setting: each seed's, or those that were given more steps."""
    if (setting := record["chosen"].get(method, {}).get(task)) is None:
        return []
    usual = run_name(task, method, setting, record["steps"], 0).removesuffix("0")
    return [
        run
        for name, run in record["runs"].items()
        if name.startswith(usual.partition("steps=")[0] + "steps=")
        and name.startswith(usual) != longer
        and "aim" in run.get("test", {})
    ]


def cell(runs: list[dict[str, Any]], *, scaled: bool = True) -> str:
    """The mean KL with its range over the seeds, and the mean rise in loss. A miss has its best gain."""
    tests = [run["test"] for run in runs]
    points = [x["at_aim"] or x for x in tests] if scaled else tests
    if not points:
        return "not run"
    kls, rise = np.array([x["kl"] for x in points]), np.mean([x["rise"] for x in points])
    text = f"{kls.mean():.4f}" + f" ± {np.ptp(kls) / 2:.4f}" * (len(kls) > 1) + f" ({rise:+.3f})"
    short = [AIM * x["gains"][-1] / x["aim"] for x in tests if scaled and not x["at_aim"]]
    return text + (f", but gains only {np.mean(short):.0%}" if short else "")


def table(record: dict[str, Any]) -> str:
    tasks = [task for task in TASKS if runs_of(record, task, "plain")]
    aims = [np.mean([run["test"]["aim"] for run in runs_of(record, task, "plain")]) for task in tasks]
    header = [record["model"], *(f"{TITLES[x]}, gain {aim:.2f}" for x, aim in zip(tasks, aims, strict=True))]
    rows = [[*header, "seconds"], ["---", *["--:"] * (len(tasks) + 1)]]
    lines = [
        (label + ", scaled down" * (method == "plain") + ", for longer" * longer, method, longer, True)
        for method, label in METHODS.items()
        for longer in (False, True)
    ]
    for label, method, longer, scaled in [*lines, ("plain LoRA", "plain", False, False)]:
        runs = [runs_of(record, task, method, longer=longer) for task in tasks]
        if seconds := [run["seconds"] for own in runs for run in own]:
            cells = [cell(own, scaled=scaled) for own in runs]
            rows.append([label, *cells, f"{np.median(seconds):.0f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(records: list[dict[str, Any]], path: Path) -> None:
    """A line for each seed, from the adapter as it was trained to its point at the aim."""
    lines, layout = {}, {"size": (9, 2.7 * len(records)), "squeeze": False, "sharex": True}
    with figure(len(records), len(TASKS), **layout) as (fig, grid):
        for record, row in zip(records, grid, strict=True):
            for task, axes in zip(TASKS, row, strict=True):
                for (method, label), color in zip(METHODS.items(), COLORS, strict=False):
                    for test in (run["test"] for run in runs_of(record, task, method)):
                        points = [test | {"gain": test["gains"][-1]}, *filter(None, [test["at_aim"]])]
                        x, y = np.array([[p["kl"], 100 * AIM * p["gain"] / test["aim"]] for p in points]).T
                        style = {"color": color, "markersize": 4, "linewidth": 0.8}
                        (lines[label],) = axes.plot(x, y, "o-", **style)
                axes.axhline(100 * AIM, color="black", linestyle=":", linewidth=0.5)
                title = f"{record['model']} on {TITLES[task]}"
                axes.set(title=title, xscale="log", xlabel="KL on news (nats a token)")
            row[0].set_ylabel("gain (% of plain LoRA's)")
        fig.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(METHODS))
        save_figure(fig, path)


def main(folder: Path = RESULTS / "finetuning") -> None:
    """Print a table for each record of the frontier in `folder`, and draw frontier.png there."""
    paths = sorted(folder.glob("frontier_*.json"), key=lambda path: path.name.lower())
    records = [json.loads(path.read_bytes()) for path in paths]
    print(*map(table, records), sep="\n\n")
    draw(records, folder / "frontier.png")


if __name__ == "__main__":
    tyro.cli(main)
