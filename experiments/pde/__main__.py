"""The PDE benchmark. results/pde/README.md gives its method."""

import json
import sys
from pathlib import Path
from typing import Literal

import tyro

from experiments.pde import benchmark
from experiments.pde.benchmark import race
from experiments.pde.inverse import coverage
from experiments.pde.report import report
from experiments.pde.studies import sizes, study

ProblemName = Literal["burgers", "allen_cahn", "helmholtz", "poisson", "kovasznay"]
MethodName = Literal["natgrad", "loop", "optimistix", "soap", "lbfgs", "adam"]


def one(
    problem: ProblemName,
    /,
    method: MethodName = "natgrad",
    seconds: float = 60,
    seed: int = 0,
    size: benchmark.Size = "small",
) -> None:
    """Do one run and print its figures. Nothing is stored."""
    print(json.dumps(benchmark.run(problem, method, seconds, seed, size)))


def inverse(fits: int = 400, out: Path = benchmark.FOLDER) -> None:
    """Measure how often the standard error of an unknown coefficient covers the truth."""
    print(coverage(fits, out))


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict(
            {f.__name__: f for f in (one, race, report, study, sizes, inverse)}
        )
    except (ValueError, OSError) as error:
        sys.exit(str(error))
