"""The two stages, tuning and the final runs. Each writes its record after every run, and resumes from it."""

import importlib.util
import multiprocessing
import statistics
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from experiments.common import RESULTS, read_record, write_record
from experiments.optimizers.problems import PROBLEMS, Data
from experiments.optimizers.training import EXACT, run
from experiments.optimizers.tuning import PEERS, SEARCH, Trial, best_rate, next_rate

ProblemName = Literal["autoencoder", "cnn", "transformer", "poisson", "logistic"]
OptimizerName = Literal["sgd", "adam", "muon", "kfac-jax", "natgrad"]

ADAM_STEPS = {
    "cpu": {"autoencoder": 2000, "cnn": 3600, "transformer": 1400, "poisson": 10000, "logistic": 10000},
    "gpu": {"autoencoder": 8000, "cnn": 2000, "transformer": 1400, "poisson": 20000, "logistic": 10000},
}
# The full autoencoder's target is a time to an error, which takes several budgets.
LADDERS = {
    "sgd": (8000,),
    "adam": (4000, 8000, 16000),
    "muon": (1000, 2000, 4000),
    "kfac-jax": (500, 1000, 2000),
    "natgrad": (500, 1000, 2000),
}
RUN_KEY = ("problem", "optimizer", "steps", "seed", "rate")


@dataclass(frozen=True)
class Setup:
    """What the stages share."""

    size: Literal["cpu", "gpu"] = "cpu"
    """The size of the problems. JAX chooses the device."""
    data: Data = field(default_factory=Data)
    out: Path = RESULTS
    """The folder of the records and figures."""

    @property
    def name(self) -> str:
        return f"optimizers-{self.size}"

    def trials(self) -> list[Trial]:
        record = read_record(f"{self.name}-tuning", directory=self.out)
        return record["trials"] if record else []


@dataclass(frozen=True)
class Budgets:
    """How many steps the final runs take."""

    scale: float = 1.0
    """Multiplies every budget. The tuned rates stay as they are."""
    shares: tuple[float, ...] = (0.25, 0.5)
    """natgrad's budgets as shares of Adam's steps. kfac-jax takes the first."""
    exact_shares: tuple[float, ...] = (0.005, 0.02)
    """The same on the Poisson and logistic problems. kfac-jax takes the last."""

    def steps(self, size: str, problem: str, optimizer: str) -> list[int]:
        adam = ADAM_STEPS[size][problem]
        budgets: Sequence[float]
        if (size, problem) == ("gpu", "autoencoder"):
            budgets = LADDERS[optimizer]
        elif optimizer in PEERS:
            budgets = [adam]
        elif optimizer == "kfac-jax":
            budgets = [adam * (self.exact_shares[-1] if problem in EXACT else self.shares[0])]
        else:
            budgets = [adam * share for share in (self.exact_shares if problem in EXACT else self.shares)]
        return sorted({max(1, round(self.scale * steps)) for steps in budgets})


def tune(setup: Setup, problems: Sequence[str]) -> None:
    """Find each peer's rate on seed 0."""
    trials = setup.trials()
    for problem in problems:
        figure, _, guesses = SEARCH[problem]
        for peer in PEERS:
            search = _search(setup, problem, peer)
            while (rate := next_rate(_matching(trials, search), guesses[peer])) is not None:
                score = run(**search, rate=rate, size=setup.size, data=setup.data, points=1)[figure]
                trials.append(search | {"rate": rate, "score": score})
                write_record(f"{setup.name}-tuning", {"trials": trials}, directory=setup.out)
                print(f"{problem}, {peer} at {rate:g}: {figure} {score}", flush=True)
            print(f"{problem}, {peer}: best rate {tuned_rate(setup, problem, peer):g}")


def tuned_rate(setup: Setup, problem: str, optimizer: str) -> float | None:
    """A peer's best rate, or None for an optimizer that is not tuned or whose search has not finished."""
    trials = _matching(setup.trials(), _search(setup, problem, optimizer))
    return best_rate(trials) if trials and next_rate(trials, guess=0.0) is None else None


def final(
    setup: Setup,
    budgets: Budgets,
    problems: Sequence[str],
    optimizers: Sequence[str],
    seeds: int,
    redo: Sequence[str],
) -> int:
    """Do the runs that the record lacks, a process each and seed by seed. Return how many crashed."""
    for problem in problems:
        if untuned := [p for p in PEERS if p in optimizers and tuned_rate(setup, problem, p) is None]:
            raise ValueError(f"No tuned rate for {', '.join(untuned)} on {problem}: run `tune` first.")
    if "kfac-jax" in optimizers and importlib.util.find_spec("kfac_jax") is None:
        print("kfac_jax cannot be imported, so its runs are left out.")
        optimizers = [name for name in optimizers if name != "kfac-jax"]
    plan = [
        dict(zip(RUN_KEY, (problem, name, steps, seed, tuned_rate(setup, problem, name)), strict=True))
        for seed in range(seeds)
        for problem in PROBLEMS
        for name in LADDERS
        for steps in budgets.steps(setup.size, problem, name)
    ]
    record = read_record(setup.name, directory=setup.out) or {"runs": [], "other_runs": []}
    runs = record["runs"] + record["other_runs"]
    runs = [old for old in runs if not (old["optimizer"] in redo and old["problem"] in problems)]

    def save() -> None:  # Runs at other budgets, seeds or rates are kept, but apart from those reported.
        planned = [old for key in plan for old in _matching(runs, key)]
        content = {"runs": planned, "other_runs": [old for old in runs if old not in planned]}
        write_record(setup.name, content, directory=setup.out)

    save()
    crashes = 0
    for key in plan:
        if key["problem"] not in problems or key["optimizer"] not in optimizers or _matching(runs, key):
            continue
        print("{problem}, {optimizer}, {steps} steps, seed {seed}:".format(**key), end=" ", flush=True)
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(run, **key, size=setup.size, data=setup.data).result()
        except Exception:  # One crash should not cost the hours of runs after it.
            traceback.print_exc()
            crashes += 1
            continue
        runs.append(key | result)
        save()
        print(result["status"], f"in {result['seconds']:.1f} s" if "seconds" in result else "", flush=True)
    return crashes


def _search(setup: Setup, problem: str, optimizer: str) -> dict[str, Any]:
    steps = statistics.median_low(Budgets().steps(setup.size, problem, optimizer))
    return {"problem": problem, "optimizer": optimizer, "steps": round(steps * SEARCH[problem][1])}


def _matching(entries: list[dict[str, Any]], key: dict[str, Any]) -> list[dict[str, Any]]:
    return [entry for entry in entries if key.items() <= entry.items()]
