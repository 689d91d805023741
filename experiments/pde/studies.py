"""natgrad alone: long runs, float32, new points at each step, a scaled term, no balance, and sizes."""

import dataclasses
import itertools
import math
import multiprocessing
from pathlib import Path
from typing import Any, NamedTuple

from experiments.common import peak_memory, read_record, write_record
from experiments.pde.benchmark import FOLDER, Solver
from experiments.pde.methods import Setting
from experiments.pde.problems import PROBLEMS, Problem


class Study(NamedTuple):
    """A problem of the race, and what differs from it."""

    problem: str
    seconds: float
    hidden: tuple[int, ...] = ()
    points: int = 0
    scale: float = 1.0  # of the equation's residual
    target: float = 0.0
    period: int | None = None
    float64: bool = True
    balance: bool = True


STUDIES = {
    "burgers_long": Study("burgers", 330, hidden=(28,) * 4, points=5000, target=3e-7),
    "allen_cahn_long": Study("allen_cahn", 180, target=1e-5),
    "float32": Study("kovasznay", 30, float64=False),
    "every_step": Study("kovasznay", 30, period=1),
    "scaled": Study("kovasznay", 30, scale=1e6),
    "unbalanced": Study("kovasznay", 30, balance=False),
}


def problem_of(study: Study) -> Problem:
    problem = PROBLEMS[study.problem]()
    first, *hidden, last = problem.widths
    inside = problem.terms["inside"]
    scaled = inside._replace(residual=lambda u, point: study.scale * inside.residual(u, point))
    return dataclasses.replace(
        problem,
        terms=problem.terms | {"inside": scaled},
        widths=(first, *(study.hidden or hidden), last),
        points=study.points or problem.points,
    )


def study(names: tuple[str, ...] = tuple(STUDIES), out: Path = FOLDER) -> None:
    """Run these studies of natgrad on seed 1, and add them to `out`/studies.json."""
    if unknown := set(names) - set(STUDIES):
        raise ValueError(f"There is no study {unknown.pop()!r}. Choose from {', '.join(STUDIES)}.")
    for name in names:
        own = STUDIES[name]
        solver = Solver(problem_of(own), "natgrad", float64=own.float64, balance=own.balance)
        run = solver.run(own.seconds, 1, Setting(), target=own.target, period=own.period)
        record: dict[str, Any] = read_record("studies", directory=out) or {"studies": {}}
        record["studies"][name] = {"study": own._asdict()} | run
        write_record("studies", record, directory=out)
        print(name, {key: x for key, x in run.items() if key != "curve"}, flush=True)


def sizes(
    widths: tuple[int, ...] = (28, 80, 220),
    points: tuple[int, ...] = (500, 5000, 50_000),
    steps: int = 15,
    out: Path = FOLDER,
) -> None:
    """Solve Poisson's equation with two layers of each width, on each number of points, into sizes.json."""
    record: dict[str, Any] = read_record("sizes", directory=out) or {"runs": []}
    for width, count in itertools.product(widths, points):
        key = {"width": width, "points": count, "steps": steps}
        if not any(key.items() <= run.items() for run in record["runs"]):
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # for its own peak of memory
                record["runs"].append(key | pool.apply(_at_size, (width, count, steps)))
            write_record("sizes", record, directory=out)
            print(record["runs"][-1], flush=True)


def _at_size(width: int, points: int, steps: int) -> dict[str, Any]:
    problem = problem_of(Study("poisson", 0, (width, width), points))
    run = Solver(problem, "natgrad").run(math.inf, 1, Setting(), calls=steps)
    return {
        "parameters": sum((m + 1) * n for m, n in itertools.pairwise(problem.widths)),
        "error": run["error"],
        "step_seconds": (run["seconds"] - run["compile_seconds"]) / steps,
        "memory": peak_memory(),
    }
