"""The optimizer benchmark: `python -m experiments.optimizers {tune,final,report,one} --help`."""

import json
import os
import sys
from typing import Annotated, get_args

import tyro

from experiments.common import read_record
from experiments.optimizers import plots, stages, tables, training
from experiments.optimizers.stages import Budgets, OptimizerName, ProblemName, Setup

Common = Annotated[Setup, tyro.conf.arg(name="")]
SETUP, BUDGETS = Setup(), Budgets()


def tune(setup: Common = SETUP, problems: tuple[ProblemName, ...] = get_args(ProblemName)) -> None:
    """Find the rates of SGD, Adam and Muon. Resumes from its record."""
    stages.tune(setup, problems)


def final(
    setup: Common = SETUP,
    budgets: Annotated[Budgets, tyro.conf.arg(name="")] = BUDGETS,
    problems: tuple[ProblemName, ...] = get_args(ProblemName),
    optimizers: tuple[OptimizerName, ...] = get_args(OptimizerName),
    seeds: int = 3,
    redo: tuple[OptimizerName, ...] = (),
) -> None:
    """Do the timed runs that the record lacks, then report.

    Args:
        redo: First discard these optimizers' runs on the chosen problems. Leave it out when resuming.
    """
    crashes = stages.final(setup, budgets, problems, optimizers, seeds, redo)
    report(setup)
    if crashes:
        sys.exit(f"{crashes} runs crashed and are not in the record. The same command tries them again.")


def report(setup: Common = SETUP) -> None:
    """Print the tables and draw the figure, from the record."""
    record = read_record(setup.name, directory=setup.out)
    if record is None:
        raise ValueError(f"{setup.out} has no {setup.name}.json: run `final` first.")
    groups = tables.grouped(record["runs"])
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
    settings = {"size": setup.size, "data": setup.data, "rate": rate, "options": json.loads(options)}
    result = training.run(problem, optimizer, steps, seed, **settings, verbose=True)
    print(json.dumps({name: value for name, value in result.items() if name != "curve"}, indent=1))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves the GPU to each run's process
    try:
        tyro.extras.subcommand_cli_from_dict({f.__name__: f for f in (tune, final, report, one)})
    except (ValueError, OSError) as error:
        sys.exit(str(error))
