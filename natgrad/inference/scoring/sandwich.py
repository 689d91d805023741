"""The sandwich covariance H⁻¹(Σ ggᵀ)H⁻¹, from the observed information H and the independent scores g."""

from typing import NamedTuple

import numpy as np

from natgrad.inference.scoring.iteration import Point
from natgrad.inference.scoring.least_absolute import absolute_hessian
from natgrad.inference.scoring.observations import Observations
from natgrad.inference.scoring.problem import FitProblem, hessian_and_scores

# In standard errors. Central differences over it err by about its square, which leaves H's signs clear.
DIFFERENCE_STEP = 1e-4


class Sandwich(NamedTuple):
    """The covariance [p, p], NaN if H is not finite, and whether L curves upwards in every direction."""

    covariance: np.ndarray
    is_maximum: bool


def sandwich(data: Observations, point: Point, basis: np.ndarray) -> Sandwich:
    """Everything is formed along `basis` [p, k], in which nF is the identity and H is near it."""
    problem, k = data.problem, basis.shape[1]
    hessian, meat = _hessian_and_meat(data, point.theta, basis)
    if problem.is_absolute:
        hessian = absolute_hessian(problem, point.theta, basis)
    if np.isfinite(hessian).all():
        spread = basis @ np.linalg.pinv(hessian, hermitian=True)[:k]
        return Sandwich(spread @ meat @ spread.T, problem.is_absolute or _is_positive(hessian[:k, :k]))
    unknown = np.full((len(basis), len(basis)), np.nan)
    return Sandwich(unknown, problem.is_absolute or _is_positive(_differenced_hessian(problem, point, basis)))


def _hessian_and_meat(
    data: Observations, theta: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With G clusters, Σ ggᵀ has the factor G/(G − 1)·(n − 1)/(n − p), as in statsmodels."""
    size, clusters = basis.shape[1] + len(data.problem.fields), data.clusters
    repeats = data.counts.reshape(len(data.counts), -1).max(1)
    hessian, meat, start = np.zeros((size, size)), np.zeros((size, size)), 0
    totals = np.zeros((0 if clusters is None else clusters.max() + 1, size))
    for more, scores in data.problem.each(hessian_and_scores, theta, basis):
        rows = slice(start, start := start + len(scores))
        hessian += more
        if clusters is None:  # a row that stands for m has the score m·g, and adds m·ggᵀ
            scores = scores / np.sqrt(np.where(repeats[rows] > 0, repeats[rows], np.inf))[:, None]
            meat += scores.T @ scores
        else:
            np.add.at(totals, clusters[rows], scores)
    if clusters is not None:
        groups, n = len(totals), data.counts.sum()
        correction = groups / (groups - 1) * (n - 1) / (n - size) if n > size else np.nan
        meat = correction * totals.T @ totals
    return hessian, meat


def _differenced_hessian(problem: FitProblem, point: Point, basis: np.ndarray) -> np.ndarray:
    """H from gradients, for a model whose second derivatives JAX gives as NaN."""
    # Where the fit is all but perfect, a standard error is lost in the rounding of θ.
    resolution = np.finfo(float).eps * np.linalg.norm(np.linalg.pinv(basis) @ point.theta)
    h = max(DIFFERENCE_STEP * np.sqrt(problem.unit(point.loss)), resolution / DIFFERENCE_STEP)
    ahead, behind = [[Point.at(problem, point.theta + s * h * v).gradient for v in basis.T] for s in (1, -1)]
    return np.subtract(ahead, behind) @ basis / (2 * h)


def _is_positive(hessian: np.ndarray) -> bool:
    return bool(np.isfinite(hessian).all() and (np.linalg.eigvalsh(hessian) > 0).all())
