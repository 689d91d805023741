"""The benchmark's two stages: whole runs give the losses, and short runs side by side give the seconds."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from experiments.common import RESULTS, read_record, write_record
from experiments.optimizers.optimizers import Setting
from experiments.optimizers.problems import Data
from experiments.optimizers.protocol import CPU, GPU, OTHERS, Protocol
from experiments.optimizers.records import Run, add_run, read_runs
from experiments.optimizers.training import Trainer
from experiments.optimizers.tuning import search
from natgrad.optimizer.whitening import PERIOD

OPTIMIZERS = ("adam", "muon", "kfac")
OTHER_RATES = (0.5, 2.0)  # at which kfac must still train


@dataclass(frozen=True)
class Setup:
    """The size, the data, and where the records are."""

    size: Literal["cpu", "gpu"] = "cpu"
    """The size of the problems. JAX chooses the device."""
    data: Data = field(default_factory=Data)
    out: Path = RESULTS / "optimizers"
    """The folder of the records and figures."""

    @property
    def protocols(self) -> dict[str, Protocol]:
        return CPU if self.size == "cpu" else GPU

    @property
    def runs(self) -> Path:
        return self.out / f"{self.size}-runs.csv"

    @property
    def others(self) -> Path:
        return self.out / f"{self.size}-others.csv"

    def times(self) -> dict[str, Any]:
        """By problem and optimizer, the seconds of a "step", of the "start" beyond it, and to "compile"."""
        return (read_record(f"{self.size}-times", directory=self.out) or {"times": {}})["times"]


def tuned(protocol: Protocol, problem: str, optimizer: str, figures: Callable[[Run], dict]) -> Setting:
    """A peer's best setting on seed 0, given each run's `figures`. kfac keeps its defaults."""
    if optimizer == "kfac":
        return Setting()

    def score(setting: Setting) -> float:
        return figures(Run(problem, optimizer, protocol.trial_steps or protocol.steps, 0, setting))[
            protocol.figures[0]
        ]

    return search(score, getattr(protocol, optimizer), has_head=problem != "autoencoder")


def complete(setup: Setup, problem: str, optimizer: str, seeds: int) -> None:
    """Do the trials and runs of one optimizer on one problem that the record lacks."""
    protocol = setup.protocols[problem]
    trainer = functools.cache(lambda: Trainer(problem, optimizer, setup.size, setup.data))

    def figures(run: Run) -> dict[str, Any]:
        if run not in read_runs(setup.runs):
            result = trainer().run(run.steps, run.seed, run.setting)
            add_run(setup.runs, run, result)
            print(
                *run,
                f"{protocol.figures[0]}={result[protocol.figures[0]]:.4f}",
                f"{result['seconds']:.0f} s",
                flush=True,
            )
        return read_runs(setup.runs)[run]

    setting = tuned(protocol, problem, optimizer, figures)
    for seed in range(seeds):
        for steps in protocol.budgets_of(optimizer):
            figures(Run(problem, optimizer, steps, seed, setting))
    for rate in OTHER_RATES if optimizer == "kfac" else ():
        figures(Run(problem, optimizer, protocol.budgets[0], 0, Setting(rate)))


def time_steps(setup: Setup, problem: str, optimizers: Sequence[str] = OPTIMIZERS) -> None:
    """Time the optimizers in turns of one refresh period, so that a drift in the machine's speed meets all.

    A step's time is that of the median turn. The first turn holds kfac's early refreshes, and what it takes
    beyond the median is charged to every run once.
    """
    protocol, runs = setup.protocols[problem], read_runs(setup.runs)
    stops = [PERIOD * turn for turn in range(protocol.turns + 2)]
    trainers, turns = {}, []
    for name in optimizers:
        setting = tuned(protocol, problem, name, runs.__getitem__)
        trainers[name] = Trainer(problem, name, setup.size, setup.data)
        next(trainers[name].stretches(1, 0, setting, [0, 1]))  # compiles, and loads what the first step needs
        turns.append(trainers[name].stretches(protocol.steps, 0, setting, stops))
    seconds = zip(*([elapsed for _, elapsed in turn] for turn in zip(*turns, strict=True)), strict=True)
    times = {}
    for (name, trainer), (first, *later) in zip(trainers.items(), seconds, strict=True):
        period = statistics.median(later)
        measured = {
            "step": period / PERIOD,
            "start": max(first - period, 0),
            "compile": trainer.compile_seconds,
        }
        times[name] = {what: float(f"{x:.4g}") for what, x in measured.items()}
    print(problem, times, flush=True)
    write_record(f"{setup.size}-times", {"times": setup.times() | {problem: times}}, directory=setup.out)


def complete_others(setup: Setup, seeds: int) -> None:
    """Do the runs outside the race that the record lacks. Each is timed as a whole."""
    for problem, optimizer, steps, setting in OTHERS:
        runs = [Run(problem, optimizer, steps, seed, setting) for seed in range(seeds)]
        if missing := [run for run in runs if run not in read_runs(setup.others)]:
            trainer = Trainer(problem, optimizer, setup.size, setup.data)
            for run in missing:
                add_run(setup.others, run, trainer.run(steps, run.seed, setting), timed=True)
