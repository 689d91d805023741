"""What the continual-learning experiments share: their flags, and the way their results reach results/.

Each experiment trains in a folder of its own under --runs, and never repeats a run that the folder holds.
So it can be interrupted, run for a few methods at a time, and run again with more seeds or a wider grid.
A published row that the folder lacks is kept, if it has the same settings and data.
Where the best rate or strength lies at an edge of its grid, the grid grows on that side.
"""

import argparse
import contextlib
import dataclasses
import functools
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from experiments.common import RESULTS
from natgrad.continual import Method, Record, Settings, plot, read_record, run
from natgrad.continual.methods import axes
from natgrad.continual.records import write_record

_WIDENINGS = 4  # of one command; a score that is flat to the end of an axis would never stop them


class Experiment(NamedTuple):
    """A table of results.

    Attributes:
        settings: The protocol.
        methods: The rows.
        seeds: Final runs of each.
        figure: Which of the runner's figures is published, if any.
        files: `files(data_dir, folder)` writes the experiment's data to `folder`, and gives the settings that
            name those files.
    """

    settings: Settings
    methods: list[Method]
    seeds: int = 5
    figure: str | None = None
    files: Callable[[Path | None, Path], dict[str, Any]] | None = None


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
    parser.add_argument("--cpu-time", action="store_true", help="record CPU seconds, as suits a busy machine")
    flags = parser.parse_args(arguments)
    for name in flags.names:
        known = [method.name for method in experiments[name].methods]
        if unknown := set(flags.methods or ()) - set(known):
            parser.error(f"{name} has the methods {known}, not {sorted(unknown)}")
    for name in flags.names:
        _publish(_trained(experiments[name], flags.runs / name, flags), experiments[name], name, flags)


def _trained(experiment: Experiment, out: Path, flags: argparse.Namespace) -> Record:
    changes = experiment.files(flags.data_dir, flags.runs / "data") if experiment.files else {}
    if flags.sweep_fraction is not None:
        changes["sweep_fraction"] = flags.sweep_fraction
    train = functools.partial(
        run,
        dataclasses.replace(experiment.settings, **changes),
        data_dir=None if experiment.files else flags.data_dir,
        out=out,
        keep_weights=False,
    )
    methods = [method for method in experiment.methods if method.name in (flags.methods or [method.name])]
    if (out / "record.json").exists() and not flags.overwrite:
        earlier = {method.name: axes(method) for method in read_record(out).methods}
        methods = [_with_values(method, earlier.get(method.name, {})) for method in methods]
    with mock.patch("time.perf_counter", time.process_time) if flags.cpu_time else contextlib.nullcontext():
        for attempt in range(_WIDENINGS):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*edge of its grid")
                chosen = train(methods, overwrite=flags.overwrite and attempt == 0).chosen
            wider = [_with_values(method, _beyond(method, chosen[method.name])) for method in methods]
            if wider == methods:
                break
            methods = wider
        return train(methods, seeds=experiment.seeds if flags.seeds is None else flags.seeds)


def _beyond(method: Method, best: dict[str, float]) -> dict[str, tuple[float, ...]]:
    """For each axis with `best` at an edge, the next value, at the same ratio."""
    return {
        name: (float(f"{edge**2 / inner:.1g}"),)
        for name, axis in axes(method).items()
        for edge, inner in ((axis[:2], axis[:-3:-1]) if len(axis) > 1 else ())
        if best[name] == edge
    }


def _with_values(method: Method, values: dict[str, tuple[float, ...]]) -> Method:
    swept = [name for name in ("rate", "strength") if len(getattr(method, name)) > 1]
    wider: dict[str, Any] = {name: getattr(method, name) + values.get(name, ()) for name in swept}
    return dataclasses.replace(method, **wider)


def _publish(record: Record, experiment: Experiment, name: str, flags: argparse.Namespace) -> None:
    """The methods that the experiment lists, in its order. Files keep their names, and not their folders."""
    files = {key: getattr(record.settings, key) for key in ("data", "test_data", "backbone")}
    names: dict[str, Any] = {key: Path(x).name for key, x in files.items() if x and Path(x).exists()}
    record.settings = dataclasses.replace(record.settings, **names)
    path, out = flags.results / f"{name}.json", flags.runs / name
    sources = [read_record(path), record] if path.exists() else [record]
    record = _gathered([each for each in sources if _protocol(each) == _protocol(record)], experiment)
    plot(record, out)
    flags.results.mkdir(parents=True, exist_ok=True)
    write_record(record, path)
    for file in (out / "table.md", out / f"{experiment.figure}.png"):
        if file.exists():  # there is no figure if every run diverged
            shutil.copyfile(file, flags.results / f"{name}{file.suffix}")
    print((out / "table.md").read_text("utf-8"))


def _protocol(record: Record) -> tuple[Any, ...]:
    return record.settings, record.checksum, record.backbone, record.seeds


def _gathered(records: list[Record], experiment: Experiment) -> Record:
    """Each of the experiment's methods, from the last of `records` that has it."""
    found = {method.name: (method, record) for record in records for method in record.methods}
    rows = {method.name: found[method.name] for method in experiment.methods if method.name in found}

    def by_method(field: str) -> dict[str, Any]:
        entries = {name: getattr(record, field).get(name) for name, (_, record) in rows.items()}
        return {name: entry for name, entry in entries.items() if entry is not None}

    return dataclasses.replace(
        records[-1],
        methods=[method for method, _ in rows.values()],
        runs=[run for name, (_, record) in rows.items() for run in record.runs if run.method == name],
        outdated=[name for name, (_, record) in rows.items() if name in record.outdated],
        **{field: by_method(field) for field in ("identities", "chosen", "warnings")},
    )
