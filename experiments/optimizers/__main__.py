"""The optimizer benchmark. `python -m experiments.optimizers --help` lists its commands."""

import json
import sys
from typing import Annotated, Literal, get_args

import tyro

from experiments.optimizers import plots, stages, tables
from experiments.optimizers.optimizers import Setting
from experiments.optimizers.stages import Setup
from experiments.optimizers.training import Trainer

Network = Literal["autoencoder", "cnn", "transformer", "wide_transformer", "resnet", "vit"]
Raced = Literal[Network, "bigrams"]
Compared = Literal["adam", "muon", "kfac"]
Common = Annotated[Setup, tyro.conf.arg(name="")]
SETUP, SETTING, NETWORKS = Setup(), Setting(), get_args(Network)


def run(setup: Common = SETUP, problems: tuple[Raced, ...] = NETWORKS, seeds: int = 3) -> None:
    """Do `losses`, `seconds` and `report`."""
    losses(setup, problems, seeds=seeds)
    seconds(setup, problems)
    report(setup)


def losses(
    setup: Common = SETUP,
    problems: tuple[Raced, ...] = NETWORKS,
    optimizers: tuple[Compared, ...] = get_args(Compared),
    seeds: int = 3,
) -> None:
    """Do the tuning and the runs that the record lacks. The machine need not be idle."""
    for problem in problems:
        for optimizer in optimizers:
            stages.complete(setup, problem, optimizer, seeds)


def seconds(setup: Common = SETUP, problems: tuple[Raced, ...] = NETWORKS) -> None:
    """Time the optimizers side by side, on an idle machine."""
    for problem in problems:
        stages.time_steps(setup, problem)


def others(setup: Common = SETUP, seeds: int = 3) -> None:
    """Do the runs of natural_gradient and its peers that the record lacks, on an idle machine."""
    stages.complete_others(setup, seeds)
    print(tables.others_table(setup))


def report(setup: Common = SETUP) -> None:
    """Print the tables and draw the figure, from the records."""
    if not (results := tables.comparisons(setup)):
        raise ValueError(f"{setup.out} has no times of size {setup.size}: use `run` first.")
    print(tables.tables(results))
    plots.plot(results, setup.out / f"{setup.size}.png")


def one(
    problem: Literal[Network, "poisson", "logistic"],
    optimizer: Literal[Compared, "natural_gradient", "sgd", "kfac-jax"],
    steps: int,
    /,
    setup: Common = SETUP,
    setting: Annotated[Setting, tyro.conf.arg(name="")] = SETTING,
    seed: int = 0,
    options: str = "{}",
) -> None:
    """Do one run and print its figures. Nothing is stored.

    Args:
        options: A JSON object of further arguments for natgrad's optimizer.
    """
    if optimizer == "muon" and not setting.adam_rate:
        raise ValueError("Muon needs --rate, --momentum and --adam-rate.")
    trainer = Trainer(problem, optimizer, setup.size, setup.data, **json.loads(options))
    print(json.dumps(trainer.run(steps, seed, setting) | {"compile_seconds": trainer.compile_seconds}))


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict(
            {f.__name__: f for f in (run, losses, seconds, others, report, one)}
        )
    except (ValueError, OSError) as error:
        sys.exit(str(error))
