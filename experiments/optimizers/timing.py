"""What a step costs. Optimizers are timed in short turns, so that a drift in speed meets all alike."""

import statistics
from collections.abc import Mapping
from itertools import pairwise

from experiments.optimizers.optimizers import Setting
from experiments.optimizers.training import Trainer
from natgrad.optimizer.whitening import estimating_steps

Times = dict[str, float]  # the seconds of a "step", of a "refresh" beyond that, and to "compile"


def side_by_side(trainers: Mapping[Trainer, Setting], steps: int, timed_steps: int) -> dict[str, Times]:
    """Each optimizer's times, from the first `timed_steps` of a run of `steps`.

    Each step at which kfac refreshes its factors is a turn of its own, and the steps between two of them are
    another. A step's time is the median over the latter, and a refresh's is what the former take beyond it.
    """
    refreshes = estimating_steps(timed_steps + 1)
    stops = sorted({*refreshes, *(step + 1 for step in refreshes)})
    turns = []
    for trainer, setting in trainers.items():
        next(trainer.stretches(1, 0, setting, [0, 1]))  # compiles, and loads what the first step needs
        turns.append(trainer.stretches(steps, 0, setting, stops))
    seconds = zip(*([elapsed for _, elapsed in turn] for turn in zip(*turns, strict=True)), strict=True)
    times = {}
    for trainer, own in zip(trainers, seconds, strict=True):
        timed, name = list(zip(pairwise(stops), own, strict=True)), trainer.optimizer
        step = statistics.median(x / (stop - first) for (first, stop), x in timed if stop - first > 4)
        refresh = statistics.median(x for (first, _), x in timed if first in refreshes) - step
        measured = {"step": step, "refresh": refresh * (name == "kfac"), "compile": trainer.compile_seconds}
        times[name] = {what: float(f"{max(0, x):.4g}") for what, x in measured.items()}
    return times


def run_seconds(times: Times, steps: int) -> float:
    """Of a whole run, without compiling."""
    return steps * times["step"] + len(estimating_steps(steps)) * times["refresh"]
