"""From the records to each optimizer's time to a loss, and the Markdown tables."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from experiments.optimizers.optimizers import Setting
from experiments.optimizers.protocol import Protocol
from experiments.optimizers.records import Run, read_runs
from experiments.optimizers.stages import OPTIMIZERS, OTHER_RATES, Setup, tuned
from experiments.optimizers.timing import run_seconds
from natgrad.optimizer.whitening import PERIOD

NAMES = {"adam": "Adam", "muon": "Muon", "kfac": "kfac"}
PEERS = ("muon", "adam")


class Group(NamedTuple):
    """The seeds of one optimizer at one budget."""

    steps: int
    seconds: float
    values: np.ndarray  # of the compared figure; NaN where a seed diverged, so that no mean hides it
    curves: list[list[float]]


class Bounds(NamedTuple):
    """On a time, or on a ratio of times. They are equal where the budgets bracket the loss."""

    low: float
    high: float

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.low:.2f}"
        return f"over {self.low:.2f}" if self.low else f"under {self.high:.2f}"


@dataclass(frozen=True)
class Comparison:
    """One problem's results, by optimizer."""

    protocol: Protocol
    settings: dict[str, Setting]
    ladders: dict[str, list[Group]]  # by rising budget
    times: dict[str, dict[str, float]]
    other_rates: list[float]

    def race(self, peer: str) -> tuple[Bounds, Bounds]:
        """The seconds that `peer` and kfac take to the goal, or else to the loss at which the peer ends."""
        last, goal = self.ladders[peer][-1], self.protocol.goal
        theirs = time_to(self.ladders[peer], goal) if goal else Bounds(last.seconds, last.seconds)
        return theirs, time_to(self.ladders["kfac"], goal or float(last.values.mean()))

    def costs(self) -> tuple[float, float, float]:
        """kfac's over Muon's: a run of Muon's length, a step late in a long run, and compiling."""
        ours, theirs = self.times["kfac"], self.times["muon"]
        whole = run_seconds(ours, self.protocol.steps) / run_seconds(theirs, self.protocol.steps)
        late = (ours["step"] + ours["refresh"] / PERIOD) / theirs["step"]
        return whole, late, ours["compile"] / theirs["compile"]

    def sooner(self, peer: str) -> Bounds:
        theirs, ours = self.race(peer)
        return Bounds(theirs.low / ours.high, theirs.high / ours.low if ours.low else math.inf)


def time_to(ladder: Sequence[Group], goal: float) -> Bounds:
    """The seconds to a mean figure. Between two budgets they are interpolated, in logarithms."""
    points = [(float(group.values.mean()), group.seconds) for group in ladder]
    if points[0][0] <= goal:
        return Bounds(0, points[0][1])
    for (above, early), (below, late) in pairwise(points):
        if below <= goal:
            share = math.log(above / goal) / math.log(above / below) if above > goal else 1
            return Bounds(*[early * (late / early) ** share] * 2)
    return Bounds(points[-1][1], math.inf)


def comparisons(setup: Setup) -> list[Comparison]:
    """Those of the problems that both stages have done."""
    runs, times = read_runs(setup.runs), setup.times()
    return [_compared(name, p, runs, times[name]) for name, p in setup.protocols.items() if name in times]


def _compared(problem: str, protocol: Protocol, runs: dict[Run, Any], times: dict[str, Any]) -> Comparison:
    settings = {name: tuned(protocol, problem, name, runs.__getitem__) for name in OPTIMIZERS}
    figure = protocol.figures[1]

    def group(name: str, steps: int) -> Group:
        first = Run(problem, name, steps, 0, settings[name])
        seeds = [result for run, result in runs.items() if run._replace(seed=0) == first]
        seconds = run_seconds(times[name], steps)
        return Group(steps, seconds, np.array([s[figure] for s in seeds]), [s["curve"] for s in seeds])

    ladders = {name: [group(name, steps) for steps in protocol.budgets_of(name)] for name in OPTIMIZERS}
    rates = sorted((1.0, *OTHER_RATES))
    others = [runs[Run(problem, "kfac", protocol.budgets[0], 0, Setting(rate))][figure] for rate in rates]
    return Comparison(protocol, settings, ladders, times, others)


def tables(results: Sequence[Comparison]) -> str:
    """The targets, the measurements, and kfac at other rates."""
    targets, measurements, rates = [], [], []
    for result in results:
        title, wanted = result.protocol.title, result.protocol.targets
        sooner = [
            f"{result.sooner(p)}" + (f" ({wanted[i]:g})" if wanted else "") for i, p in enumerate(PEERS)
        ]
        targets.append([title, *sooner, *(f"{x:.2f}" for x in result.costs())])
        rates.append([title, result.protocol.budgets[0], *(f"{x:.4g}" for x in result.other_rates)])
        for name, ladder in result.ladders.items():
            times = f"{1e3 * result.times[name]['step']:.1f}", f"{result.times[name]['compile']:.1f}"
            measurements += [
                [
                    title,
                    NAMES[name],
                    _described(result.settings[name]),
                    g.steps,
                    len(g.values),
                    _mean(g.values),
                    f"{g.seconds:.1f}",
                    *times,
                ]
                for g in ladder
            ]
    headers = [
        [
            "problem",
            "× sooner than Muon (target)",
            "× sooner than Adam (target)",
            "mean step / Muon's (1.05)",
            "late step / Muon's",
            "compiling / Muon's (1.5)",
        ],
        [
            "problem",
            "optimizer",
            "setting",
            "steps",
            "seeds",
            "figure",
            "seconds",
            "ms a step",
            "compiling, s",
        ],
        ["problem", "steps", "half the rate", "default", "twice the rate"],
    ]
    pairs = zip((targets, measurements, rates), headers, strict=True)
    return "\n\n".join(tabulate(rows, header, "github", disable_numparse=True) for rows, header in pairs)


def others_table(setup: Setup) -> str:
    """The runs outside the race, with the held-out error of each seed."""
    groups = defaultdict(list)
    for run, figures in read_runs(setup.others).items():
        groups[run._replace(seed=0)].append(figures)
    rows = []
    for run, seeds in sorted(groups.items()):
        errors = ", ".join(f"{s['test_error']:.3g}".replace("nan", "diverged") for s in seeds)
        seconds = np.median([s["seconds"] for s in seeds])
        rows.append([run.problem, run.optimizer, run.steps, errors, f"{seconds:.1f}"])
    header = ["problem", "optimizer", "steps", "held-out error of each seed", "seconds"]
    return tabulate(rows, header, "github", disable_numparse=True)


def _described(setting: Setting) -> str:
    numbers = ", ".join(f"{x:g}" for x in setting[:3] if x)
    return numbers + ", head to Adam" * setting.adam_head


def _mean(values: np.ndarray) -> str:
    """With its standard error."""
    spread = f" ± {values.std(ddof=1) / len(values) ** 0.5:.3f}" if len(values) > 1 else ""
    return f"{values.mean():.3f}{spread}"
