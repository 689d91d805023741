"""One method on one equation for a given time, and the record of many such runs."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from experiments.common import RESULTS, clock, read_record, walked, write_record
from experiments.pde.methods import METHODS, Setting
from experiments.pde.problems import PROBLEMS, Problem

Size = Literal["tiny", "small", "full"]
FOLDER = RESULTS / "pde"
PACKAGES = ("optimistix", "lineax")
CURVE_POINTS = 40
# The width of a hidden layer and the number of points, as multiples of those of "small".
SIZES = {"tiny": (0.25, 0.05), "small": (1, 1), "full": (2, 3)}
WITH_RATE = ("adam", "lbfgs", "soap")
FIRST_SETTING = Setting(rate=0.01, edge_weight=30.0)  # where the tuning starts
GRID_RATIOS = {"rate": 3.0, "edge_weight": 30.0}


@functools.cache
def sized(name: str, size: Size) -> Problem:
    problem, (wider, more) = PROBLEMS[name](), SIZES[size]
    first, *hidden, last = problem.widths
    widths = (first, *(round(wider * width) for width in hidden), last)
    return dataclasses.replace(problem, widths=widths, points=round(more * problem.points))


class Solver:
    """A method on a problem. It is compiled once, and every run is charged the `compile_seconds`."""

    def __init__(self, problem: Problem, method: str, *, float64: bool = True, **options: Any) -> None:
        self.problem, self.float64 = problem, float64
        with jax.enable_x64(float64):
            params = problem.init(0)
            points = problem.draw(np.random.default_rng(0), params)
            start = clock()
            self.method = METHODS[method](problem, **options)
            self._init = jax.jit(self.method.init)
            state = self._init(params, points)
            self._step = jax.jit(self.method.step).lower(params, state, points, 0.0, Setting()).compile()
            self.compile_seconds = clock() - start

    def run(
        self,
        seconds: float,
        seed: int,
        setting: Setting,
        *,
        target: float = 0.0,
        period: int | None = None,
        calls: float = math.inf,
    ) -> dict[str, Any]:
        """Step until the `seconds` are spent or the error is under `target`. Measuring that is not timed.

        Args:
            period: The calls of the step between new points, in place of the method's own.
            calls: The most calls of the step.
        """
        problem, rng, begun = self.problem, np.random.default_rng(seed), self.compile_seconds
        with jax.enable_x64(self.float64):
            params, points = problem.init(seed), problem.draw(rng)
            state, spent, done = self._init(params, points), begun, 0
            curve = [[round(spent, 2), problem.error(params)]]
            while done == 0 or (spent < seconds and done < calls and curve[-1][1] > target):
                start = clock()
                if done and done % (period or self.method.period) == 0:
                    points = problem.draw(rng, params)
                progress = (spent - begun) / (seconds - begun) if done else 0.0
                params, state = jax.block_until_ready(self._step(params, state, points, progress, setting))
                spent, done = spent + clock() - start, done + 1
                if done == calls or spent >= min(curve[-1][0] + min(seconds / CURVE_POINTS, 2), seconds):
                    curve.append([round(spent, 2), float(f"{problem.error(params):.3g}")])
        figures = {"error": curve[-1][1], "steps": done * self.method.steps, "seconds": round(spent, 2)}
        return figures | {"budget": seconds, "compile_seconds": round(begun, 2), "curve": curve}


def run(
    problem: str = "burgers",
    method: str = "natgrad",
    seconds: float = 60,
    seed: int = 0,
    size: Size = "small",
) -> dict[str, Any]:
    """One run in float64: its relative L2 `error`, `steps`, `seconds`, `compile_seconds` and `curve`.

    A peer takes the setting that the published record has for it.
    """
    record = read_record("race", directory=FOLDER) or {"runs": []}
    known = runs_of(record["runs"], problem, method)
    setting = Setting(*known[0]["setting"]) if known else FIRST_SETTING
    return Solver(sized(problem, size), method).run(seconds, seed, setting)


def tuned(solver: Solver, fields: list[str], seconds: float) -> tuple[Setting, list[Any]]:
    """The best setting on seed 0, and all trials."""
    trials = []

    def error(setting: dict[str, float]) -> float:
        found = solver.run(solver.compile_seconds + seconds, 0, Setting(**setting))["error"]
        trials.append([*setting.values(), found if math.isfinite(found) else math.inf])
        return trials[-1][-1]

    return Setting(**walked(error, FIRST_SETTING._asdict(), {x: GRID_RATIOS[x] for x in fields})), trials


def race(
    problems: tuple[str, ...] = tuple(PROBLEMS),
    methods: tuple[str, ...] = tuple(METHODS),
    seeds: int = 3,
    seconds: float = 30,
    trial_seconds: float = 3,
    size: Size = "small",
    out: Path = FOLDER,
) -> None:
    """Tune each peer, and run each method on seeds 1, 2, …. Runs that `out`/race.json holds are not repeated.

    Args:
        seconds: For each run, with compiling.
        trial_seconds: For each trial of the tuning, without compiling.
    """
    record = read_record("race", directory=out) or {"size": size, "trials": {}, "runs": []}
    if record["size"] != size:
        raise ValueError(f"{out} holds a race at the size {record['size']!r}. Give another --out.")
    for problem in problems:
        for method in methods:
            done = runs_of(record["runs"], problem, method)
            if len(done) >= seeds:
                continue
            solver = Solver(sized(problem, size), method)
            # optimistix is too slow for a short trial to tell anything, so it takes the loop's weight.
            if known := done or (runs_of(record["runs"], problem, "loop") if method == "optimistix" else []):
                setting = Setting(*known[0]["setting"])
            elif method == "natgrad":
                setting = Setting()
            else:
                fields = ["rate", "edge_weight"] if method in WITH_RATE else ["edge_weight"]
                setting, trials = tuned(solver, fields, trial_seconds)
                record["trials"][f"{problem} {method}"] = trials
            for seed in range(len(done) + 1, seeds + 1):
                run = {"problem": problem, "method": method, "seed": seed, "setting": setting}
                record["runs"].append(run | solver.run(seconds, seed, setting))
                write_record("race", record, directory=out, packages=PACKAGES)
                print({name: x for name, x in record["runs"][-1].items() if name != "curve"}, flush=True)


def runs_of(runs: list[dict[str, Any]], problem: str, method: str) -> list[dict[str, Any]]:
    return [run for run in runs if (run["problem"], run["method"]) == (problem, method)]
