"""natgrad alone: long runs, float32, new points at each step, a scaled term, and no balance."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from experiments.common import read_record, write_record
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
