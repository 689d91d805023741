"""The benchmark's work: a process for each problem and optimizer tunes it, and then does its timed runs."""

import importlib.util
import multiprocessing
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from experiments.common import RESULTS, read_record, write_record
from experiments.optimizers.problems import Data
from experiments.optimizers.training import Trainer
from experiments.optimizers.tuning import PEERS, SEARCH, Trial, best_rate, next_rate
from experiments.turns import turn

ProblemName = Literal["autoencoder", "cnn", "transformer", "poisson", "logistic"]
OptimizerName = Literal["sgd", "adam", "muon", "kfac-jax", "natgrad"]

# Steps. SGD and Muon take Adam's unless they are named. A time to an error takes several budgets.
# On a CPU, kfac-jax takes seconds for each step of the CNN, so that budget shows its cost alone.
BUDGETS: dict[str, dict[str, dict[str, tuple[int, ...]]]] = {
    "cpu": {
        "autoencoder": {"adam": (2000,), "kfac-jax": (500,), "natgrad": (250, 300, 500)},
        "cnn": {"adam": (2400,), "kfac-jax": (10,), "natgrad": (1200,)},
        "transformer": {"adam": (1000,), "kfac-jax": (250,), "natgrad": (500, 650)},
        "poisson": {"adam": (10000,), "kfac-jax": (1000,), "natgrad": (200,)},
        "logistic": {"adam": (10000,), "kfac-jax": (1000,), "natgrad": (50,)},
    },
    "gpu": {
        "autoencoder": {
            "sgd": (8000,),
            "adam": (4000, 8000, 16000),
            "muon": (1000, 2000, 4000),
            "kfac-jax": (500, 1000, 2000),
            "natgrad": (500, 1000, 2000),
        },
        "cnn": {"adam": (2000,), "kfac-jax": (500,), "natgrad": (500, 1000)},
        "transformer": {"adam": (1400,), "kfac-jax": (350,), "natgrad": (350, 700)},
        "poisson": {"adam": (20000,), "kfac-jax": (1000,), "natgrad": (400,)},
        "logistic": {"adam": (10000,), "kfac-jax": (1000,), "natgrad": (50,)},
    },
}


@dataclass(frozen=True)
class Setup:
    """The size, the data, and where the records are."""

    size: Literal["cpu", "gpu"] = "cpu"
    """The size of the problems. JAX chooses the device."""
    data: Data = field(default_factory=Data)
    out: Path = RESULTS / "optimizers"
    """The folder of the records and figures."""

    @property
    def name(self) -> str:
        return f"optimizers-{self.size}"

    def budgets(self, problem: str, optimizer: str) -> tuple[int, ...]:
        budgets = BUDGETS[self.size][problem]
        return budgets.get(optimizer, budgets["adam"])

    def read(self, kind: Literal["runs", "trials"], **key: Any) -> list[dict[str, Any]]:
        """The final runs or the tuning's trials that match `key`."""
        record = read_record(self.name + "-tuning" * (kind == "trials"), directory=self.out) or {kind: []}
        return [entry for entry in record[kind] if key.items() <= entry.items()]

    def write(self, kind: Literal["runs", "trials"], entries: list[dict[str, Any]]) -> None:
        write_record(self.name + "-tuning" * (kind == "trials"), {kind: entries}, directory=self.out)

    def add(self, kind: Literal["runs", "trials"], entry: dict[str, Any]) -> None:
        with turn():
            self.write(kind, [*self.read(kind), entry])
        print({name: value for name, value in entry.items() if name != "curve"}, flush=True)


def tuned_rate(setup: Setup, problem: str, optimizer: str, trainer: Trainer | None = None) -> float | None:
    """A peer's best rate on seed 0. With a trainer, finish the search; without, None if it is unfinished."""
    if optimizer not in PEERS:
        return None
    figure, share, guesses = SEARCH[problem]
    steps = round(share * statistics.median_low(setup.budgets(problem, optimizer)))
    key: Trial = {"problem": problem, "optimizer": optimizer, "steps": steps}
    while (rate := next_rate(setup.read("trials", **key), guesses[optimizer])) is not None:
        if trainer is None:
            return None
        setup.add("trials", key | {"rate": rate, "score": trainer.run(steps, 0, rate, points=1)[figure]})
    return best_rate(setup.read("trials", **key))


def complete(setup: Setup, problem: str, optimizer: str, seeds: int) -> None:
    """Do the trials and runs of one optimizer on one problem that the records lack."""
    keys = [
        {"problem": problem, "optimizer": optimizer, "steps": steps, "seed": seed}
        for seed in range(seeds)
        for steps in setup.budgets(problem, optimizer)
    ]
    if missing := [key for key in keys if not setup.read("runs", **key)]:
        trainer = Trainer(problem, optimizer, setup.size, setup.data)
        rate = tuned_rate(setup, problem, optimizer, trainer)
        for key in missing:
            setup.add("runs", key | {"rate": rate} | trainer.run(key["steps"], key["seed"], rate))


def benchmark(
    setup: Setup, problems: Sequence[str], optimizers: Sequence[str], seeds: int, jobs: int, redo: bool
) -> list[str]:
    """`complete` every pair, each in a fresh process. Return a line about each one that crashed."""
    if "kfac-jax" in optimizers and importlib.util.find_spec("kfac_jax") is None:
        print("kfac_jax is not installed, so its runs are left out.")
        optimizers = [name for name in optimizers if name != "kfac-jax"]
    pairs = [(problem, optimizer) for problem in problems for optimizer in optimizers]
    if redo:
        with turn():
            setup.write(
                "runs", [r for r in setup.read("runs") if (r["problem"], r["optimizer"]) not in pairs]
            )
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {pair: pool.submit(complete, setup, *pair, seeds) for pair in pairs}
    return [f"{pair}: {future.exception()!r}" for pair, future in futures.items() if future.exception()]
