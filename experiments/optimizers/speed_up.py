"""How much sooner `kfac` reaches the loss of tuned Muon and tuned SOAP, against the tokens in a batch.

A transformer with rotary positions learns the next character of a text. At each batch size the peers are
tuned on the same number of tokens, and `kfac` keeps its defaults at the budgets that bracket their losses.
Each run is saved as it ends, so the same command resumes.
"""

import functools
import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import tyro
from tabulate import tabulate

from experiments.common import RESULTS, clock, read_record, write_record
from experiments.optimizers import problems
from experiments.optimizers.optimizers import Setting
from experiments.optimizers.stages import OTHER_RATES
from experiments.optimizers.tables import Bounds, Group, time_to
from experiments.optimizers.timing import run_seconds, side_by_side
from experiments.optimizers.training import Trainer
from experiments.optimizers.tuning import best_rate, search

Compared = Literal["muon", "soap", "kfac"]
FIRST_SETTINGS = {"muon": Setting(0.02, 0.9, 0.04), "soap": Setting(0.016, 0.9, 0.04)}
FIRST_BUDGET, BUDGET_RATIO, MAX_BUDGETS = 0.75, 4 / 3, 4  # of kfac, as shares of the peers' steps
TRIAL_SHARE, FEWEST_TRIAL_STEPS = 0.25, 200
_TIMED_TOKENS, _TIMED_STEPS = 2**20, (48, 448)  # the least and the most
_HELD_OUT_CHARACTERS = 2**16


@dataclass(frozen=True)
class Size:
    width: int = 64
    """A multiple of 64, the width of a head."""
    depth: int = 2
    length: int = 32
    """The characters in a row."""
    budget: int = 200 * 32768
    """The tokens in a run of Muon or SOAP."""


SIZE = Size()


def steps_at(record: dict[str, Any], tokens: int) -> int:
    return record["size"]["budget"] // tokens


def complete(
    record: dict[str, Any], trainer: Callable[[], Trainer], name: str, tokens: int, seeds: int, out: Path
) -> None:
    """Add the trials and runs of one optimizer at one batch size that the record lacks. Peers come first."""
    steps, settings = steps_at(record, tokens), record["settings"].setdefault(name, {})

    def loss(split: str, steps: int, seed: int, setting: Setting) -> float:
        key = {"tokens": tokens, "optimizer": name, "steps": steps, "seed": seed, "setting": list(setting)}
        if not any(key.items() <= each.items() for each in record["runs"]):
            result = trainer().run(steps, seed, setting)
            record["runs"].append(key | {x: round(result[x], 5) for x in ("validation_loss", "test_loss")})
            write_record("speed_up", record, directory=out)
            print(record["runs"][-1], f"{result['seconds']:.0f} s", flush=True)
        return _number(next(x for x in record["runs"] if key.items() <= x.items())[f"{split}_loss"])

    def tested(steps: int) -> float:
        setting = Setting(*settings[str(tokens)])
        return float(np.mean([loss("test", steps, seed, setting) for seed in range(seeds)]))

    if name == "kfac":
        settings[str(tokens)] = list(Setting())
        goals = [ladder(record, peer, tokens)[0].values.mean() for peer in FIRST_SETTINGS]
        _bracket(lambda share: tested(round(share * steps)), goals)
        for rate in OTHER_RATES:
            loss("test", round(FIRST_BUDGET * steps), 0, Setting(rate))
        return
    if str(tokens) not in settings:
        nearest = min(settings, key=lambda other: abs(math.log(int(other) / tokens)), default=None)
        guess = Setting(*settings[nearest]) if nearest else FIRST_SETTINGS[name]
        trial = min(steps, max(round(TRIAL_SHARE * steps), FEWEST_TRIAL_STEPS))
        found = search(functools.partial(loss, "validation", trial, 0), guess, has_head=True)
        rate = best_rate(lambda x: loss("validation", steps, 0, found._replace(rate=x)), found.rate)
        settings[str(tokens)] = list(found._replace(rate=rate))
    tested(steps)


def _bracket(loss_at: Callable[[float], float], goals: list[float]) -> None:
    """Try shorter budgets until one misses every goal, and longer ones until one meets them all."""
    for i in range(MAX_BUDGETS):
        if not loss_at(FIRST_BUDGET / BUDGET_RATIO**i) <= max(goals):
            break
    for i in range(MAX_BUDGETS):
        if loss_at(FIRST_BUDGET * BUDGET_RATIO**i) <= min(goals):
            break


def ladder(record: dict[str, Any], name: str, tokens: int, *, compiling: bool = True) -> list[Group]:
    """The optimizer's runs at its chosen setting, by rising budget. Before they are timed they take NaN."""
    if (setting := record["settings"].get(name, {}).get(str(tokens))) is None:
        raise ValueError(f"The record has no tuned {name} at {tokens} tokens. Name it first in --optimizers.")
    key = {"tokens": tokens, "optimizer": name, "setting": setting}
    key |= {} if name == "kfac" else {"steps": steps_at(record, tokens)}
    runs = [run for run in record["runs"] if key.items() <= run.items()]
    times = record["times"].get(str(tokens), {}).get(name)
    return [
        Group(
            steps,
            run_seconds(times, steps) + compiling * times["compile"] if times else math.nan,
            np.array([_number(run["test_loss"]) for run in runs if run["steps"] == steps]),
            [],
        )
        for steps in sorted({run["steps"] for run in runs})
    ]


def table(record: dict[str, Any]) -> str:
    """A row for each peer at each batch size that is timed."""

    def sooner(peer: str, tokens: int, compiling: bool) -> str:
        (theirs,), ours = (ladder(record, name, tokens, compiling=compiling) for name in (peer, "kfac"))
        low, high = time_to(ours, float(theirs.values.mean()))
        return str(Bounds(theirs.seconds / high, theirs.seconds / low if low else np.inf))

    rows = []
    for tokens in sorted(map(int, record["times"])):
        for peer in FIRST_SETTINGS:
            (theirs,) = ladder(record, peer, tokens)
            row = [f"{tokens:,}", peer, f"{theirs.steps:,}", f"{theirs.values.mean():.3f}"]
            rows.append([*row, f"{theirs.seconds:.0f}", *(sooner(peer, tokens, x) for x in (True, False))])
    header = ["tokens a step", "peer", "steps", "test loss", "seconds", "times sooner", "without compiling"]
    return tabulate(rows, header, "github", disable_numparse=True)


def rates_table(record: dict[str, Any]) -> str:
    """kfac's test loss at other rates, on seed 0."""
    rows = []
    for tokens in sorted(map(int, record["times"])):
        steps = round(FIRST_BUDGET * steps_at(record, tokens))
        key = {"tokens": tokens, "optimizer": "kfac", "steps": steps, "seed": 0}
        runs = sorted(
            (run for run in record["runs"] if key.items() <= run.items()), key=lambda x: x["setting"]
        )
        rows.append([f"{tokens:,}", f"{steps:,}", *(f"{_number(run['test_loss']):.3f}" for run in runs)])
    header = ["tokens a step", "steps", "half the rate", "default", "twice the rate"]
    return tabulate(rows, header, "github", disable_numparse=True)


def _number(loss: float | None) -> float:
    """A record holds null for a run that diverged."""
    return np.nan if loss is None else loss


def main(
    text: Path,
    tokens: tuple[int, ...] = (4096, 32768, 512),
    size: Size = SIZE,
    seeds: int = 2,
    optimizers: tuple[Compared, ...] = get_args(Compared),
    out: Path = RESULTS / "optimizers",
) -> None:
    """Complete the record speed_up.json, and print its table. A CPU's seconds are those of all threads.

    Args:
        text: Longer than the budget, or the runs overfit.
        tokens: In a batch. Each is a multiple of the length. A search starts from the nearest one's result.
        optimizers: Those to run. All are timed once `kfac` has run.
    """
    if size.width % 64 or any(count % size.length or count > size.budget for count in tokens):
        raise ValueError(
            "The width must be a multiple of 64, and each batch a multiple of the length, within the budget."
        )
    content = text.read_bytes()
    protocol = {"size": asdict(size), "text": {"bytes": len(content), "crc32": zlib.crc32(content)}}
    empty: dict[str, Any] = {"settings": {}, "times": {}, "runs": []}
    stored = read_record("speed_up", directory=out) or protocol | empty
    if not protocol.items() <= stored.items():
        raise ValueError(f"{out} holds runs of another size or text. Give another --out.")
    record = protocol | {name: stored[name] for name in empty}
    for count in tokens:
        rows, data = count // size.length, problems.Data(text=text)
        problem = problems.rotary(size.width, size.depth, rows, size.length, data, _HELD_OUT_CHARACTERS)
        trainer = functools.cache(functools.partial(Trainer, problem, clock=clock))
        for name in optimizers:
            complete(record, functools.partial(trainer, name), name, count, seeds, out)
        if "kfac" in optimizers and str(count) not in record["times"]:
            chosen = {trainer(x): Setting(*own[str(count)]) for x, own in record["settings"].items()}
            timed = int(np.clip(_TIMED_TOKENS // count, *_TIMED_STEPS))
            record["times"][str(count)] = side_by_side(chosen, max(steps_at(record, count), timed + 1), timed)
        write_record("speed_up", record, directory=out)
    print(table(record), rates_table(record), sep="\n\n")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
