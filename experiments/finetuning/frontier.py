"""Gain on a new task against forgetting, for natgrad and its peers. It saves each run, and resumes.

Plain LoRA's best gain on a task sets the aim, 95% of it, and every adapter is scaled until it just reaches
the aim. The peers are tuned for the least KL there, with seed 0 on validation data. natgrad keeps its default
budget, unless that is too tight to reach the aim.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from experiments.common import RESULTS, read_record, walked, write_record
from experiments.finetuning.bench import Bench, Setup, Split
from experiments.finetuning.tasks import TASKS
from natgrad.finetuning.lora import Adapter
from natgrad.finetuning.tuning import MAX_KL

AIM = 0.95
METHODS = ("plain", "natgrad", "replay", "kfac", "diagonal")
Setting = dict[str, float]
# Where tuning starts on the first task. The other rates start at twice plain LoRA's.
_FIRST: dict[str, Setting] = {
    "plain": {"rate": 0.002},
    "replay": {"strength": 1.0},
    "kfac": {"strength": 100.0},
    "diagonal": {"strength": 1000.0},
}
_BUDGETS = (MAX_KL, 0.2)
_RATIOS = {"strength": 3.0, "rate": 2.0}
_WIDE_RATIOS = {"strength": 10.0, "rate": 2.0}  # for EWC, whose strength has no natural size


@dataclass(frozen=True)
class Plan:
    tasks: tuple[str, ...] = TASKS
    """The tasks, in order. Tuning starts from the setting that the last one chose."""
    methods: tuple[str, ...] = METHODS
    """The methods to run."""
    tune: tuple[str, ...] = ("strength", "rate")
    """The settings that are tuned. The others stay where tuning would start."""
    steps: int = 60
    """The steps of a run."""
    seeds: int = 2
    """The seeds of natgrad and of self-replay, which are the closest. The others take one."""
    equal_time: tuple[str, ...] = ("replay",)
    """The peers that also run for as long as natgrad takes with its Fisher."""
    out: Path = RESULTS / "finetuning"
    """The folder for the record."""


def run_name(task: str, method: str, setting: Setting, steps: int, seed: int) -> str:
    pairs = sorted(setting.items())
    return ",".join([task, method, *(f"{k}={x:g}" for k, x in pairs), f"steps={steps}", f"seed={seed}"])


class Frontier:
    """The record of one model, which grows as runs are asked for."""

    def __init__(self, bench: Bench, plan: Plan) -> None:
        self.bench, self.plan = bench, plan
        sizes = {name: getattr(bench.setup, name) for name in ("length", "samples", "test_rows")}
        sizes |= {"model": Path(bench.setup.model).name, "steps": plan.steps}
        empty: dict[str, Any] = {"costs": {}, "chosen": {}, "runs": {}}
        self.record = read_record(bench.name, directory=plan.out) or sizes | empty
        if not sizes.items() <= self.record.items():
            raise ValueError(f"{plan.out} holds a record at other sizes. Give another --out.")

    def extend(self) -> None:
        plan = self.plan
        for task in plan.tasks:
            for method in plan.methods:
                setting = self.choose(task, method)
                for seed in range(plan.seeds if method in ("natgrad", "replay") else 1):
                    self.measured(task, method, setting, "test", seed=seed)
                if method in plan.equal_time:
                    self.measured(task, method, setting, "test", steps=self.steps_in_equal_time(task, method))
                if method == "kfac" and task == plan.tasks[0]:
                    self.add_underrating(task)

    def choose(self, task: str, method: str) -> Setting:
        chosen = self.record["chosen"].setdefault(method, {})
        if task not in chosen and method == "natgrad":
            budgets = [{"max_kl": x} for x in _BUDGETS]
            enough = (x for x in budgets if self.measured(task, method, x, "validation")["at_aim"])
            chosen[task] = next(enough, None) or min(budgets, key=lambda x: self.badness(task, method, x))
        if task not in chosen:
            setting = [_FIRST[method], *chosen.values()][-1]
            if method != "plain" and not chosen:
                setting = setting | {"rate": 2 * self.choose(task, "plain")["rate"]}
            ratios = _WIDE_RATIOS if method in ("kfac", "diagonal") else _RATIOS
            ratios = {name: ratios[name] for name in self.plan.tune if name in setting}
            chosen[task] = walked(lambda x: self.badness(task, method, x), setting, ratios)
        return chosen[task]

    def badness(self, task: str, method: str, setting: Setting) -> tuple[bool, float]:
        """A run that misses the aim is worse than any that reaches it, and is judged by its gain."""
        if method == "plain":
            return True, -max(self.gains(task, method, setting, "validation"))
        found = self.measured(task, method, setting, "validation")
        return (False, found["at_aim"]["kl"]) if found["at_aim"] else (True, -found["gains"][-1])

    def steps_in_equal_time(self, task: str, method: str) -> int:
        ours, theirs = (
            self.trained(task, x, self.choose(task, x))[0]["seconds"] for x in ("natgrad", method)
        )
        costs = self.record["costs"]
        spare = costs["natgrad"] + costs["samples"] * (method == "plain") - costs.get(method, 0)
        return round(self.plan.steps * (ours + spare) / theirs)

    def trained(
        self, task: str, method: str, setting: Setting, *, steps: int | None = None, seed: int = 0
    ) -> tuple[dict[str, Any], list[Adapter]]:
        """A run's entry in the record, and its adapters. Its seconds leave out compiling."""
        bench, steps = self.bench, steps or self.plan.steps
        name = run_name(task, method, setting, steps, seed)

        def train() -> tuple[float, list[Adapter]]:
            bench.shared(("compiled", method), bench.trainer(task, method, steps=2, seed=0, **setting))
            run, start = bench.trainer(task, method, steps=steps, seed=seed, **setting), time.process_time()
            adapters = run()
            return time.process_time() - start, adapters

        seconds, adapters = bench.once(name, train)
        self.record["costs"] |= {kind: x for kind, x in bench.costs.items() if "," not in kind}
        return self.record["runs"].setdefault(name, {"seconds": seconds}), adapters

    def gains(self, task: str, method: str, setting: Setting, split: Split, **run: int) -> list[float]:
        entry, adapters = self.trained(task, method, setting, **run)
        if split not in entry:
            entry[split] = {"gains": [self.bench.gain(task, split, x) for x in adapters]}
            self.save()
        return entry[split]["gains"]

    def measured(self, task: str, method: str, setting: Setting, split: Split, **run: int) -> dict[str, Any]:
        """The gains of a run, and its point at the aim. In the test, also its forgetting as it is trained."""
        plain = self.gains(task, "plain", self.choose(task, "plain"), split)
        gain, aim = self.gains(task, method, setting, split, **run)[-1], AIM * max(plain)
        entry, (*_, adapter) = self.trained(task, method, setting, **run)
        if (found := entry[split]).get("aim") != aim:
            found |= self.bench.forgetting(split, adapter) if split == "test" else {}
            found |= {"aim": aim, "at_aim": self.bench.at_aim(task, split, adapter, gain, aim)}
            print(task, method, setting, run, split, f"{entry['seconds']:.0f} s", found, flush=True)
            self.save()
        return found

    def add_underrating(self, task: str) -> None:
        for method in ("plain", "kfac"):
            entry, (*_, adapter) = self.trained(task, method, self.choose(task, method))
            entry["own_text"] = entry.get("own_text") or self.bench.underrating(adapter)
        self.save()

    def save(self) -> None:
        write_record(self.bench.name, self.record, directory=self.plan.out)


def main(setup: Setup, plan: Plan) -> None:
    """Tune each peer, and test each method. Runs that the folders hold are not repeated."""
    Frontier(Bench(setup), plan).extend()


if __name__ == "__main__":
    tyro.cli(main, config=(tyro.conf.OmitArgPrefixes,))
