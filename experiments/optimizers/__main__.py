"""The optimizer benchmark: `python -m experiments.optimizers {run,report,one} --help`."""

import json
import os
import sys
from typing import Annotated, get_args

import tyro

from experiments.optimizers import plots, stages, tables
from experiments.optimizers.stages import OptimizerName, ProblemName, Setup
from experiments.optimizers.training import Trainer

Common = Annotated[Setup, tyro.conf.arg(name="")]
SETUP = Setup()


def run(
    setup: Common = SETUP,
    problems: tuple[ProblemName, ...] = get_args(ProblemName),
    optimizers: tuple[OptimizerName, ...] = get_args(OptimizerName),
    seeds: int = 3,
    jobs: int = 5,
    redo: bool = False,
) -> None:
    """Do the tuning and the timed runs that the records lack, then report.

    Args:
        jobs: Processes at a time. They take turns, so a drift in the machine's speed meets them alike.
        redo: First discard the timed runs of these optimizers on these problems. Leave it out when resuming.
    """
    crashes = stages.benchmark(setup, problems, optimizers, seeds, jobs, redo)
    if crashes:
        sys.exit("\n".join([*crashes, "These crashed. The same command tries them again."]))
    report(setup)


def report(setup: Common = SETUP) -> None:
    """Print the tables and draw the figure, from the record."""
    groups = tables.grouped(setup.read("runs"))
    if not groups:
        raise ValueError(f"{setup.out} has no runs in {setup.name}.json: use `run` first.")
    print(tables.measurements(groups), tables.targets(groups, setup.size), sep="\n\n")
    plots.plot(groups, setup.out / f"{setup.name}.png")


def one(
    problem: ProblemName,
    optimizer: OptimizerName,
    steps: int,
    /,
    setup: Common = SETUP,
    seed: int = 0,
    rate: float | None = None,
    options: str = "{}",
) -> None:
    """Do one run and print its curve. Nothing is stored.

    Args:
        rate: The peak rate. By default the tuned one, and 1 for natgrad.
        options: A JSON object of further arguments for natgrad.natural_gradient.
    """
    rate = stages.tuned_rate(setup, problem, optimizer) if rate is None else rate
    result = Trainer(problem, optimizer, setup.size, setup.data, **json.loads(options)).run(steps, seed, rate)
    curve = result.pop("curve", {})
    for point in zip(*curve.values(), strict=True):
        print(*(f"{name}={value:.5g}" for name, value in zip(curve, point, strict=True) if value is not None))
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves the GPU to each run's process
    try:
        tyro.extras.subcommand_cli_from_dict({f.__name__: f for f in (run, report, one)})
    except (ValueError, OSError) as error:
        sys.exit(str(error))
