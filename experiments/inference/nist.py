"""NIST's nonlinear regressions (StRD): digits of agreement with the certified values, beside scipy.

NIST's two starts are well known, so the fits are also run from random starts around them.
"""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tyro
from jax.numpy import arctan, cos, exp, pi, sin
from scipy import optimize

import natgrad
from experiments.common import RESULTS, write_record
from natgrad.inference import Fit
from natgrad.likelihoods import Gaussian

CERTIFIED_DIGITS, REQUIRED_DIGITS = 11, 6
SCATTER = 0.5  # the standard deviation of the logarithm of a random start's entries
SCIPY_EVALUATIONS = 3000


def _rational(b: Any, x: Any) -> Any:
    degree = len(b) // 2
    above = sum(b[k] * x**k for k in range(degree + 1))
    return above / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def _cycles(b: Any, x: Any) -> Any:
    waves = ((12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8]))
    return b[0] + sum(c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period) for period, c, s in waves)


def _peaks(b: Any, x: Any) -> Any:
    return b[0] * exp(-b[1] * x) + sum(b[k] * exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))


_FAMILIES: dict[str, Callable[[Any, Any], Any]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1 Gauss2 Gauss3": _peaks,
    "Hahn1 Kirby2 Thurber": _rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(b[k] * exp(-b[k + 1] * x) for k in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
CURVES = {name: curve for names, curve in _FAMILIES.items() for name in names.split()}


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    estimates: np.ndarray
    errors: np.ndarray


def read(path: Path) -> Problem:
    text = path.read_text("ascii")
    table = np.loadtxt(re.findall(r"^\s*b\d+ =(.*)", text, re.M)).T
    data = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:])
    y = np.log(data[:, 0]) if "log[y]" in text else data[:, 0]
    return Problem(data[:, 1:].squeeze(), y, table[:2], table[2], table[3])


def digits(values: np.ndarray, certified: np.ndarray) -> float:
    """The log relative error of the worst entry, from 0 to the digits that are certified."""
    worst = np.nan_to_num(np.abs(values / certified - 1), nan=1).max()
    return float(np.floor(-10 * np.log10(np.clip(worst, 10.0**-CERTIFIED_DIGITS, 1))) / 10)


@functools.cache
def _compiled(curve: Callable) -> tuple[Callable, Callable]:
    return jax.jit(curve), jax.jit(jax.jacfwd(curve))


def residuals(curve: Callable, problem: Problem, b: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(_compiled(curve)[0](b, problem.x)) - problem.y


def by_scipy(curve: Callable, problem: Problem, start: np.ndarray) -> np.ndarray:
    """`least_squares` with the exact Jacobian and its tightest tolerances."""
    with jax.enable_x64(True):
        return optimize.least_squares(
            functools.partial(residuals, curve, problem),
            start,
            lambda b: np.asarray(_compiled(curve)[1](b, problem.x)),
            max_nfev=SCIPY_EVALUATIONS,
            **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15),
        ).x


def by_natgrad(curve: Callable, problem: Problem, start: np.ndarray) -> Fit:
    model = natgrad.Model(curve, Gaussian())
    return natgrad.fisher_scoring(model, start, (problem.x, problem.y))


def agreement(curve: Callable, problem: Problem, start: np.ndarray) -> dict:
    fit = by_natgrad(curve, problem, start)
    return {
        "converged": fit.converged,
        "steps": fit.steps,
        "estimate_digits": digits(fit.params, problem.estimates),
        "error_digits": digits(fit.standard_errors, problem.errors),
        "scipy_estimate_digits": digits(by_scipy(curve, problem, start), problem.estimates),
    }


def outcomes(curve: Callable, problem: Problem, start: np.ndarray) -> tuple[str, str]:
    """Where natgrad and scipy end. Residuals judge that, since some models' terms can swap places."""

    def is_as_good(b: np.ndarray, other: np.ndarray) -> bool:
        own, others = (np.linalg.norm(residuals(curve, problem, x)) for x in (b, other))
        return own <= others * (1 + 10.0**-REQUIRED_DIGITS) + 1e-14 * np.linalg.norm(problem.y)

    if not np.isfinite(residuals(curve, problem, start)).all():
        return "no finite loss at the start", "no finite loss at the start"
    theirs = "certified" if is_as_good(by_scipy(curve, problem, start), problem.estimates) else "elsewhere"
    try:
        fit = by_natgrad(curve, problem, start)
    except ValueError:
        return "failure reported", theirs
    if not fit.converged:
        return "failure reported", theirs
    if is_as_good(fit.params, problem.estimates):
        return "certified", theirs
    is_minimum = is_as_good(fit.params, by_scipy(curve, problem, fit.params))
    return "another local minimum" if is_minimum else "wrongly called converged", theirs


def main(folder: Path, /, *, random_starts: int = 2, out: Path = RESULTS / "inference") -> None:
    """Write nist.json.

    Args:
        folder: NIST's .dat files for nonlinear regression. Each that is there is run.
        random_starts: How many to draw around each of NIST's.
        out: The folder of the record.
    """
    paths = [path for name in sorted(CURVES) if (path := folder / f"{name}.dat").exists()]
    if not paths:
        raise SystemExit(f"{folder} holds none of NIST's files, such as MGH09.dat.")
    rng, runs, ends = np.random.default_rng(0), {}, []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the record holds the verdicts
        for path in paths:
            curve, problem = CURVES[path.stem], read(path)
            for number, start in enumerate(problem.starts, 1):
                runs[label := f"{path.stem}, start {number}"] = agreement(curve, problem, start)
                around = start * rng.lognormal(0, SCATTER, (random_starts, start.size))
                ends += (more := [outcomes(curve, problem, other) for other in around])
                print(label, runs[label], more, flush=True)
    solved = {
        "natgrad": sum(r["converged"] and r["estimate_digits"] >= REQUIRED_DIGITS for r in runs.values()),
        "scipy": sum(r["scipy_estimate_digits"] >= REQUIRED_DIGITS for r in runs.values()),
    }
    scattered = {name: Counter(end[i] for end in ends) for i, name in enumerate(solved)}
    print(f"Solved to {REQUIRED_DIGITS} digits, of {len(runs)}: {solved}. From random starts: {scattered}")
    record = {"solved": solved, "random_starts": scattered, "runs": runs}
    write_record("nist", record, directory=out, packages=("scipy",))


if __name__ == "__main__":
    tyro.cli(main)
