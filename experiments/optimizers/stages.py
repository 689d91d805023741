"""The benchmark's two stages: whole runs give the losses, and short runs side by side give the seconds."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from experiments.common import RESULTS, read_record, write_record
from experiments.optimizers.optimizers import Setting
from experiments.optimizers.problems import Data
from experiments.optimizers.protocol import CPU, GPU, OTHERS, TINY, Protocol
from experiments.optimizers.records import Run, add_run, read_runs
from experiments.optimizers.timing import side_by_side
from experiments.optimizers.training import Trainer
from experiments.optimizers.tuning import search

OPTIMIZERS = ("adam", "muon", "kfac")
OTHER_RATES = (0.5, 2.0)  # at which kfac must still train


@dataclass(frozen=True)
class Setup:
    """The size, the data, and where the records are."""

    size: Literal["cpu", "gpu", "tiny"] = "cpu"
    """The size of the problems. JAX chooses the device. The tiny size has only the problem `bigrams`."""
    data: Data = field(default_factory=Data)
    out: Path = RESULTS / "optimizers"
    """The folder of the records and figures."""
    cpu_time: bool = False
    """Measure CPU seconds. Pinned to one core, that suits a busy machine."""

    def trainer(self, problem: str, optimizer: str) -> Trainer:
        clock = time.process_time if self.cpu_time else time.perf_counter
        return Trainer(problem, optimizer, self.size, self.data, clock=clock)

    @property
    def protocols(self) -> dict[str, Protocol]:
        return {"cpu": CPU, "gpu": GPU, "tiny": TINY}[self.size]

    def protocol(self, problem: str) -> Protocol:
        if problem not in self.protocols:
            raise ValueError(
                f"The size {self.size} has no {problem}: give --problems of {list(self.protocols)}."
            )
        return self.protocols[problem]

    @property
    def runs(self) -> Path:
        return self.out / f"{self.size}-runs.csv"

    @property
    def others(self) -> Path:
        return self.out / f"{self.size}-others.csv"

    def times(self) -> dict[str, Any]:
        """By problem and optimizer, the seconds of a "step", of a "refresh" beyond that, and to "compile"."""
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
    protocol = setup.protocol(problem)
    trainer = functools.cache(lambda: setup.trainer(problem, optimizer))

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


def time_steps(setup: Setup, problem: str) -> None:
    """Time the optimizers side by side, each at its tuned setting."""
    protocol, runs = setup.protocol(problem), read_runs(setup.runs)
    trainers = {setup.trainer(problem, x): tuned(protocol, problem, x, runs.__getitem__) for x in OPTIMIZERS}
    times = side_by_side(trainers, protocol.steps, protocol.timed_steps)
    print(problem, times, flush=True)
    record = {"cpu_time": setup.cpu_time, "times": setup.times() | {problem: times}}
    write_record(f"{setup.size}-times", record, directory=setup.out)


def complete_others(setup: Setup, seeds: int) -> None:
    """Do the runs outside the race that the record lacks. Each is timed as a whole."""
    for problem, optimizer, steps, setting in OTHERS:
        runs = [Run(problem, optimizer, steps, seed, setting) for seed in range(seeds)]
        if missing := [run for run in runs if run not in read_runs(setup.others)]:
            trainer = setup.trainer(problem, optimizer)
            for run in missing:
                add_run(setup.others, run, trainer.run(steps, run.seed, setting), timed=True)
