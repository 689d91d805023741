"""The runs, as a CSV file with a line for each. A run that is there is not done again."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

from experiments.optimizers.optimizers import Setting

FIGURES = [f"{split}_{name}" for split in ("train", "validation", "test") for name in ("loss", "error")]


class Run(NamedTuple):
    """Everything that decides a run's figures."""

    problem: str
    optimizer: str
    steps: int
    seed: int
    setting: Setting


class Runs(dict[Run, dict[str, Any]]):
    """Each run's figures, and its "curve"."""

    def __missing__(self, run: Run) -> dict[str, Any]:
        raise ValueError(f"The record lacks {run}: use `losses` first.")


def read_runs(path: Path) -> Runs:
    runs = Runs()
    for row in csv.DictReader(path.read_text().splitlines() if path.exists() else []):
        setting = Setting(*(float(row[name]) for name in Setting._fields[:3]), row["adam_head"] == "True")
        run = Run(row["problem"], row["optimizer"], int(row["steps"]), int(row["seed"]), setting)
        runs[run] = {name: float(row[name]) for name in (*FIGURES, "seconds") if row.get(name)}
        runs[run]["curve"] = [float(x) for x in row.get("curve", "").split()]
    return runs


def add_run(path: Path, run: Run, figures: dict[str, Any], *, timed: bool = False) -> None:
    """The last column has the seconds of a run that was `timed`, and the curve of any other."""
    numbers = [f"{figures[name]:.6g}" if name in figures else "" for name in FIGURES]
    last = f"{figures['seconds']:.3g}" if timed else " ".join(f"{x:.4g}" for x in figures["curve"])
    columns = [*Run._fields[:-1], *Setting._fields, *FIGURES, "seconds" if timed else "curve"]
    header = [] if path.exists() else [columns]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([*header, [*run[:-1], *run.setting, *numbers, last]])
