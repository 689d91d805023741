"""What the continual-learning experiments share: their flags, and the way their results reach results/.

Each experiment works in a folder of its own under --runs, and never repeats a run that the folder holds.
So it can be interrupted, run for a few methods at a time, and run again with more seeds or a wider grid.
A new folder starts from the published record; --overwrite runs afresh.
"""

import argparse
import dataclasses
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.common import RESULTS
from natgrad.continual import Method, Settings, plot, run


class Experiment(NamedTuple):
    settings: Settings
    methods: list[Method]
    seeds: int = 5
    figure: str = "average"


def powers(low: float, high: float, step: float = 1) -> tuple[float, ...]:
    """10^low to 10^high, to one digit."""
    return tuple(float(f"{10**exponent:.0e}") for exponent in np.arange(low, high + step / 2, step))


def main(
    experiments: dict[str, Experiment], description: str | None, arguments: list[str] | None = None
) -> None:
    """Run the experiments that the command line names; publish each one's record, table and figure."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="+", choices=list(experiments))
    parser.add_argument("--methods", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, help="final runs of each method")
    parser.add_argument("--sweep-fraction", type=float, help="the length of the sweeps; 1 suits a GPU")
    parser.add_argument("--data-dir", type=Path, help="the data set's files, in the place of a download")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the working folder")
    parser.add_argument("--results", type=Path, default=RESULTS / "continual")
    parser.add_argument("--overwrite", action="store_true", help="run these methods afresh")
    flags = parser.parse_args(arguments)
    for name in flags.names:
        known = [method.name for method in experiments[name].methods]
        if unknown := set(flags.methods or ()) - set(known):
            parser.error(f"{name} has the methods {known}, not {sorted(unknown)}")
    for name in flags.names:
        (settings, methods, seeds, figure), out = experiments[name], flags.runs / name
        if flags.sweep_fraction is not None:
            settings = dataclasses.replace(settings, sweep_fraction=flags.sweep_fraction)
        chosen = [method for method in methods if method.name in (flags.methods or [method.name])]
        seeds = seeds if flags.seeds is None else flags.seeds
        if not out.exists() and (published := flags.results / f"{name}.json").exists():
            out.mkdir(parents=True)
            shutil.copyfile(published, out / "record.json")
        record = run(
            settings, chosen, seeds=seeds, data_dir=flags.data_dir, out=out, overwrite=flags.overwrite
        )
        order = {method.name: index for index, method in enumerate(methods)}
        record.methods.sort(key=lambda method: order.get(method.name, len(order)))
        plot(record, out)
        flags.results.mkdir(parents=True, exist_ok=True)
        for file in (out / "record.json", out / "table.md", out / f"{figure}.png"):
            if file.exists():  # there is no figure if every run diverged
                shutil.copyfile(file, flags.results / f"{name}{file.suffix}")
        print((out / "table.md").read_text("utf-8"))
