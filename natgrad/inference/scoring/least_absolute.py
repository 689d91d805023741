"""Laplace errors. Their loss has no curvature, so both the step and the sandwich need a form of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from natgrad.inference.scoring.problem import FitProblem, outputs, root_rows

OUTLIER = 1e3  # times the size of the data: far enough out that no step of the fit changes its sign
# The interior-point method aims at a tenth of its gap, and stops 5% short of the boundary.
CENTRING, MARGIN, MAX_ROUNDS = 0.1, 1.05, 300
ROUNDING = 1e-16


def absolute_step(
    problem: FitProblem, theta: np.ndarray, basis: np.ndarray
) -> tuple[Any, float, float, Callable]:
    """The best step for the linearised model, the fall of L it promises, L, and the true fall to any θ.

    An outlier counts by its sign alone, so all four clip it: a huge one would round the other rows away.
    """
    used = problem.weights > 0
    w, y = problem.weights[used] / problem.model.likelihood.scale, problem.targets[used]
    f = problem.stacked(outputs, theta)[used]
    limit = OUTLIER * (np.abs(f) + (np.median(np.abs(y[y != 0])) if y.any() else 0))
    r = w * np.clip(y - f, -limit, limit)
    x = np.sqrt(problem.weights[used, None]) * problem.stacked(root_rows, theta)[used.ravel()] @ basis
    beta = _least_absolute(x, r)

    def fall(trial: np.ndarray) -> float:
        return np.sum(np.abs(r) - np.abs(r - w * (problem.stacked(outputs, trial)[used] - f)))

    return basis @ beta, np.sum(np.abs(r) - np.abs(r - x @ beta)), np.abs(r).sum(), fall


def _least_absolute(x: np.ndarray, r: np.ndarray) -> np.ndarray:
    """The β [p] that minimises Σ|r − xβ|, for x [n, p] of full rank, by reweighted least squares.

    Weights of 1/|residual| creep to the optimum. These come from the primal–dual (Frisch–Newton) method, and
    need some 30 rounds. The residual is over − under, and its sign is 1 − low = high − 1; all four stay
    positive while over·low and under·high shrink to 0.
    """
    beta, size = np.zeros(x.shape[1]), np.abs(r).mean()
    over, under = np.maximum(r, 0) + size, np.maximum(-r, 0) + size
    low, high = np.ones_like(r), np.ones_like(r)
    for _ in range(MAX_ROUNDS):
        gap = np.mean(over * low + under * high) / 2
        if gap <= ROUNDING * size:
            break
        weights = 1 / (over / low + under / high)
        aim = CENTRING * gap
        goal = over - under - aim * (1 / low - 1 / high)
        root = np.sqrt(weights)
        step = np.linalg.lstsq(root[:, None] * x, root * goal, rcond=10 * ROUNDING)[0]
        turn = weights * (goal - x @ step)
        d_over, d_under = (aim + over * turn) / low - over, (aim - under * turn) / high - under
        t = 1 / max(1.0, MARGIN * np.max([-d_over / over, -d_under / under, turn / low, -turn / high]))
        beta, over, under = beta + t * step, over + t * d_over, under + t * d_under
        low, high = low - t * turn, high + t * turn
    return beta


def absolute_hessian(problem: FitProblem, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """∇²L along `basis`, with the second derivative of |z| smoothed by a normal kernel (Powell).

    The kernel has Silverman's width, 0.9·σ·n^(−1/5), with σ from the median absolute residual.
    """
    used = problem.weights > 0
    w, rows = problem.weights[used], problem.stacked(root_rows, theta)[used.ravel()] @ basis
    z = (problem.targets - problem.stacked(outputs, theta))[used] / problem.model.likelihood.scale
    spread = np.quantile(np.abs(z), 0.5, weights=w, method="inverted_cdf") / scipy.stats.norm.ppf(0.75)
    return rows.T * 2 * scipy.stats.norm.pdf(z, scale=0.9 * (spread or np.nan) * w.sum() ** -0.2) @ rows
