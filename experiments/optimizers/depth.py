"""Each optimizer's time to compile, against the depth of a transformer whose blocks are unrolled."""

from pathlib import Path

import jax
import tyro
from tabulate import tabulate

from experiments.common import RESULTS, clock, write_record
from experiments.optimizers import problems
from experiments.optimizers.stages import OPTIMIZERS
from experiments.optimizers.training import Trainer

WIDTH, ROWS, LENGTH = 64, 16, 32


def compile_seconds(problem: problems.Problem, optimizer: str) -> float:
    jax.clear_caches()
    trainer = Trainer(problem, optimizer, clock=clock)
    trainer.compiled(adam_head=False)
    return round(trainer.compile_seconds, 2)


def main(
    text: Path, depths: tuple[int, ...] = (2, 24), rounds: int = 2, out: Path = RESULTS / "optimizers"
) -> None:
    """Write the record depth.json, and print each optimizer's least time.

    Args:
        text: Only the size of its alphabet matters.
        rounds: In each, the optimizers take turns.
    """
    seconds, rows = {}, []
    for depth in depths:
        problem = problems.rotary(WIDTH, depth, ROWS, LENGTH, problems.Data(text=text))
        turns = [{name: compile_seconds(problem, name) for name in OPTIMIZERS} for _ in range(rounds)]
        least = {name: min(turn[name] for turn in turns) for name in OPTIMIZERS}
        seconds[str(depth)] = turns
        rows.append([depth, *least.values(), least["kfac"] / least["muon"]])
    write_record("depth", {"seconds": seconds}, directory=out)
    print(tabulate(rows, ["blocks", *OPTIMIZERS, "kfac / Muon"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    tyro.cli(main)
