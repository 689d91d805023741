"""How much sooner `kfac` reaches the loss of tuned Muon and tuned SOAP, against the tokens in a batch.

A transformer with rotary positions learns the next character of a text. At each batch size the peers are
tuned, and `kfac` keeps its defaults at the budgets that bracket their losses. Each run is saved as it ends,
so the same command resumes. The default size wants a GPU.
"""

import functools
import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tabulate import tabulate

from experiments.common import RESULTS, clock, read_record, walked, write_record
from experiments.optimizers import problems
from experiments.optimizers.optimizers import Setting
from experiments.optimizers.tables import Bounds, Group, time_to
from experiments.optimizers.training import Trainer
from experiments.optimizers.tuning import search

FIRST_SETTINGS = {"muon": Setting(0.02, 0.9, 0.02), "soap": Setting(0.004, 0.9, 0.02)}
SHORTER, LONGER = (0.7, 0.5, 0.35), 1.4  # budgets of kfac, as shares of the peers' steps
_SMALL_BATCH = 512


@dataclass(frozen=True)
class Size:
    width: int = 256
    """A multiple of 64, the width of a head."""
    depth: int = 4
    length: int = 128
    """The characters in a row."""
    steps: int = 4000
    """Of Muon and SOAP at 512 tokens a step. A batch of four times the size takes half as many."""


SIZE = Size()


def steps_at(record: dict[str, Any], tokens: int) -> int:
    return round(record["size"]["steps"] * math.sqrt(_SMALL_BATCH / tokens))


def complete(
    record: dict[str, Any], trainer: Callable[[], Trainer], name: str, tokens: int, seeds: int, out: Path
) -> None:
    """Add the trials and runs of one optimizer at one batch size that the record lacks. Peers come first."""
    steps, settings = steps_at(record, tokens), record["settings"]

    def run(steps: int, seed: int, setting: Setting) -> dict[str, Any]:
        key = {"tokens": tokens, "optimizer": name, "steps": steps, "seed": seed, "setting": list(setting)}
        if not any(key.items() <= each.items() for each in record["runs"]):
            result = trainer().run(steps, seed, setting)
            figures = {x: result[x] for x in ("validation_loss", "test_loss", "seconds")}
            record["runs"].append(key | figures | {"compile_seconds": trainer().compile_seconds})
            write_record("speed_up", record, directory=out)
            print(record["runs"][-1], flush=True)
        return next(each for each in record["runs"] if key.items() <= each.items())

    def tested(steps: int, setting: Setting) -> float:
        return float(np.mean([_number(run(steps, seed, setting)["test_loss"]) for seed in range(seeds)]))

    def validated(setting: Setting) -> float:
        return float(np.nan_to_num(_number(run(steps, 0, setting)["validation_loss"]), nan=np.inf))

    if f"{name} {tokens}" not in settings:
        earlier = [Setting(*x) for key, x in settings.items() if key.split()[0] == name]
        if name == "kfac":
            setting = Setting()
        elif earlier:  # large batches are costly, so only the rate is tuned again
            setting = Setting(**walked(lambda x: validated(Setting(**x)), earlier[-1]._asdict(), {"rate": 2}))
        else:
            setting = search(validated, FIRST_SETTINGS[name], has_head=True)
        settings[f"{name} {tokens}"] = list(setting)
    loss = tested(steps, Setting(*settings[f"{name} {tokens}"]))
    if name == "kfac":
        goals = [ladder(record, peer, tokens)[0].values.mean() for peer in FIRST_SETTINGS]
        if not loss <= min(goals):
            tested(round(LONGER * steps), Setting())
        for share in SHORTER:
            loss = tested(round(share * steps), Setting()) if loss <= max(goals) else loss
    write_record("speed_up", record, directory=out)


def ladder(record: dict[str, Any], name: str, tokens: int, *, compiling: bool = True) -> list[Group]:
    """The optimizer's runs at its chosen setting, by rising budget."""
    key = {"tokens": tokens, "optimizer": name, "setting": record["settings"][f"{name} {tokens}"]}
    runs = [run for run in record["runs"] if key.items() <= run.items()]
    groups = []
    for steps in sorted({run["steps"] for run in runs}):
        own = [run for run in runs if run["steps"] == steps]
        seconds = float(np.median([run["seconds"] + compiling * run["compile_seconds"] for run in own]))
        groups.append(Group(steps, seconds, np.array([_number(run["test_loss"]) for run in own]), []))
    return groups


def table(record: dict[str, Any]) -> str:
    """A row for each batch size at which every optimizer is done."""

    def sooner(peer: str, tokens: int, compiling: bool) -> str:
        (theirs,), ours = (ladder(record, name, tokens, compiling=compiling) for name in (peer, "kfac"))
        low, high = time_to(ours, float(theirs.values.mean()))
        return str(Bounds(theirs.seconds / high, theirs.seconds / low if low else np.inf))

    rows = []
    for tokens in sorted({run["tokens"] for run in record["runs"]}):
        if any(f"{name} {tokens}" not in record["settings"] for name in ("kfac", *FIRST_SETTINGS)):
            continue
        row = [f"{tokens:,}", f"{steps_at(record, tokens):,}"]
        for peer in FIRST_SETTINGS:
            (theirs,) = ladder(record, peer, tokens)
            row += [f"{theirs.values.mean():.3f} in {theirs.seconds:.0f} s"]
            row += [sooner(peer, tokens, compiling) for compiling in (True, False)]
        rows.append(row)
    each = ["times sooner", "without compiling"]
    header = ["tokens a step", "the peers' steps", "Muon", *each, "SOAP", *each]
    return tabulate(rows, header, "github", disable_numparse=True)


def _number(loss: float | None) -> float:
    """A record holds null for a run that diverged."""
    return np.nan if loss is None else loss


def main(
    text: Path,
    tokens: tuple[int, ...] = (512, 2048, 8192, 32768),
    size: Size = SIZE,
    seeds: int = 3,
    out: Path = RESULTS / "optimizers",
) -> None:
    """Complete the record speed_up.json, and print its table. A CPU's seconds are those of all threads.

    Args:
        text: Long enough that the largest batch passes over it only once, or the runs overfit.
        tokens: In a batch. Each is a multiple of the length.
    """
    if size.width % 64 or any(count % size.length for count in tokens):
        raise ValueError("The width must be a multiple of 64, and each batch a multiple of the length.")
    content = text.read_bytes()
    protocol = {"size": asdict(size), "text": {"bytes": len(content), "crc32": zlib.crc32(content)}}
    stored = read_record("speed_up", directory=out) or protocol | {"settings": {}, "runs": []}
    if not protocol.items() <= stored.items():
        raise ValueError(f"{out} holds runs of another size or text. Give another --out.")
    record = protocol | {name: stored[name] for name in ("settings", "runs")}
    for count in tokens:
        rows, data = count // size.length, problems.Data(text=text)
        problem = problems.rotary(size.width, size.depth, rows, size.length, data)
        for name in (*FIRST_SETTINGS, "kfac"):
            trainer = functools.partial(Trainer, problem, name, clock=clock)
            complete(record, functools.cache(trainer), name, count, seeds, out)
    print(table(record))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
