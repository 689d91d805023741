"""NIST's nonlinear regressions (StRD), from both starts: digits of agreement with the certified values."""

import re
import warnings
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
from natgrad.likelihoods import Gaussian

CERTIFIED_DIGITS, REQUIRED_DIGITS = 11, 6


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
    return float(-np.log10(np.clip(worst, 10.0**-CERTIFIED_DIGITS, 1)))


def scipy_estimates(curve: Callable, problem: Problem, start: np.ndarray) -> np.ndarray:
    """`least_squares` with the exact Jacobian, its tightest tolerances, and steps to spare."""
    with jax.enable_x64(True):
        values, jacobian = jax.jit(curve), jax.jit(jax.jacfwd(curve))
        return optimize.least_squares(
            lambda b: np.asarray(values(b, problem.x)) - problem.y,
            start,
            lambda b: np.asarray(jacobian(b, problem.x)),
            max_nfev=10_000,
            **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15),
        ).x


def run(name: str, problem: Problem, start: np.ndarray) -> dict:
    model = natgrad.Model(CURVES[name], Gaussian())
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the record holds the verdict
        fit = natgrad.fisher_scoring(model, start, (problem.x, problem.y), dispersion="pearson")
        theirs = scipy_estimates(CURVES[name], problem, start)
    return {
        "converged": fit.converged,
        "steps": fit.steps,
        "estimate_digits": digits(fit.params, problem.estimates),
        "error_digits": digits(fit.standard_errors, problem.errors),
        "scipy_estimate_digits": digits(theirs, problem.estimates),
    }


def main(folder: Path, /, *, out: Path = RESULTS / "inference") -> None:
    """Write nist.json.

    Args:
        folder: NIST's .dat files for nonlinear regression. Each that is there is run.
        out: The folder of the record.
    """
    paths = [path for name in sorted(CURVES) if (path := folder / f"{name}.dat").exists()]
    if not paths:
        raise SystemExit(f"{folder} holds none of NIST's files, such as MGH09.dat.")
    runs = {}
    for path in paths:
        problem = read(path)
        for number, start in enumerate(problem.starts, 1):
            runs[label := f"{path.stem}, start {number}"] = run(path.stem, problem, start)
            print(label, runs[label], flush=True)
    solved = {
        "natgrad": sum(r["converged"] and r["estimate_digits"] >= REQUIRED_DIGITS for r in runs.values()),
        "scipy": sum(r["scipy_estimate_digits"] >= REQUIRED_DIGITS for r in runs.values()),
    }
    print(f"Solved to {REQUIRED_DIGITS} digits, of {len(runs)}: {solved}")
    write_record("nist", {"solved": solved, "runs": runs}, directory=out, packages=("scipy",))


if __name__ == "__main__":
    tyro.cli(main)
