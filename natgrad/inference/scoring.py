"""Fisher scoring: θ ← θ − F⁻¹∇L on the full data, with step halving, in float64."""

import warnings
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from natgrad.checks import require_count
from natgrad.inference import objective
from natgrad.inference.fit import Fit, check_dispersion, parameter_names, summarise
from natgrad.inference.least_absolute import absolute_step
from natgrad.inference.objective import Objective
from natgrad.likelihoods import Gaussian, Laplace
from natgrad.model import Model


def fisher_scoring(
    model: Model,
    params: Any,
    batch: Any,
    *,
    dispersion: Literal["fixed", "ml", "pearson"] = "fixed",
    max_steps: int = 200,
) -> Fit:
    """The maximum-likelihood fit from the start `params`, with covariance φ·(nF)⁻¹.

    The dispersion φ is 1 if "fixed", so that the likelihood's own scale holds. "ml" fits that scale by
    maximum likelihood, and "pearson" takes Σ(y − μ)²/Var(y) over n − p. Weights count repeated rows.
    A fit that fails warns, and its `message` says why.
    """
    check_dispersion(model.likelihood, dispersion)
    require_count("max_steps", max_steps)
    with jax.enable_x64(True):
        problem = Objective(model, params, batch)
        theta, factors, steps, failure = _climb(problem, max_steps)
        if next(problem.each(objective.couples, theta)):
            raise ValueError(objective.COUPLED)
        fit = summarise(problem, theta, factors.basis, factors.free, dispersion, steps, failure)
    if not fit.converged:
        warnings.warn(fit.message, RuntimeWarning, stacklevel=2)
    return fit


class _Factors(NamedTuple):
    """nF = rootᵀ·root, with inverse basis·basisᵀ, [p, rank]. `free` [p] marks what it leaves open."""

    root: np.ndarray
    basis: np.ndarray
    free: np.ndarray


def _factor(problem: Objective, theta: np.ndarray) -> _Factors:
    """Factor nF scaled to a unit diagonal, so that units matter to neither rank nor accuracy."""
    matrix = problem.total(objective.information, theta)
    if not np.isfinite(matrix).all():
        raise ValueError(
            "The model's derivatives are not finite. Start from other params, or rescale the inputs."
        )
    scale = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1))
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    singular = np.sqrt(np.abs(values))
    if values[0] <= 1e-6 * values[-1]:  # RᵀR has lost too many digits: go through R's own QR factor
        triangle = np.zeros_like(matrix)
        for rows in problem.each(objective.rows, theta):
            triangle = np.linalg.qr(np.vstack([triangle, rows / scale]), mode="r")
        vectors, singular, _ = np.linalg.svd(triangle.T)
    kept = singular > 1e-11 * singular.max()
    free = np.linalg.norm(vectors[:, ~kept], axis=1) > 1e-12 / singular[kept].min(initial=1)
    return _Factors((vectors * singular).T * scale, vectors[:, kept] / singular[kept] / scale[:, None], free)


def _climb(problem: Objective, max_steps: int) -> tuple[np.ndarray, _Factors, int, str]:
    """The last θ, its factors, the number of steps, and the cause if it is no maximum.

    A small gain alone is no convergence: it shrinks as well while θ runs off to infinity. But there each step
    takes away a share of the information, whereas near a maximum the information settles.
    """
    kind, weights = type(problem.model.likelihood), problem.weights
    theta = objective.flatten(problem.like)
    loss, gradient = problem.total(objective.loss_and_gradient, theta)
    factors = _factor(problem, theta)
    rank, sizes = factors.basis.shape[1], np.linalg.norm(factors.root, axis=0)
    settled, last_gain, fall = False, np.inf, None
    for steps in range(max_steps + 1):
        rounding = 4e-15 * np.linalg.norm(factors.root * theta)
        if kind is Laplace:
            step, gain, size, fall = absolute_step(problem, theta, factors.basis)
            unit, enough = 0.0, 1e-13 * size + rounding * np.sqrt(weights.sum())
        else:
            whitened = factors.basis.T @ gradient
            step, gain = -factors.basis @ whitened, whitened @ whitened
            # gain / unit is the step's squared length in standard errors.
            unit = (2 * loss if kind is Gaussian else weights.sum()) / np.count_nonzero(weights)
            enough = 1e-16 * unit + rounding**2
        if settled and (gain <= enough or last_gain <= gain <= 1e4 * enough):
            theta = theta if kind is Laplace else theta + step
            break
        if steps == max_steps:
            return (
                theta,
                factors,
                steps,
                f"no maximum within {steps} steps. Raise max_steps, or start closer.",
            )
        moved = _halve(problem, theta, loss, step, gain, 1e-2 * unit, fall)
        if moved is None and gain <= 1e4 * enough:
            break
        if moved is None:
            return theta, factors, steps, "no step raises the likelihood. Start closer; is the model smooth?"
        theta, loss, gradient = moved
        before, factors, last_gain = factors, _factor(problem, theta), gain
        rank = max(rank, factors.basis.shape[1])
        settled = np.linalg.svd(factors.root @ before.basis, compute_uv=False).min() ** 2 > 0.7
        if not settled and gain <= 1e7 * enough:
            moving = np.abs(step) * sizes
            return theta, factors, steps + 1, _separation(problem, moving >= 1e-3 * moving.max())
    return theta, factors, steps, _separation(problem, factors.free) if factors.basis.shape[1] < rank else ""


def _separation(problem: Objective, involved: np.ndarray) -> str:
    return (
        f"separation, or another boundary. The information on {parameter_names(problem.like, involved)} "
        "vanishes as the likelihood rises, as when a class is predicted perfectly or a group's counts are "
        "all zero. Remove those terms, merge groups, or start closer."
    )


def _halve(
    problem: Objective, theta: Any, loss: float, step: Any, gain: float, small: float, fall: Any
) -> Any:
    """θ, L and ∇L at the first of step, step/2, ... that lowers L as promised, or else at the best."""
    best, record = None, (0.0, np.inf)
    for t in 0.5 ** np.arange(300):
        trial = theta + t * step
        if (trial == theta).all():
            break
        new, gradient = problem.total(objective.loss_and_gradient, trial)
        drop = -np.inf if not np.isfinite(gradient).all() else fall(trial) if fall else loss - new
        if (
            abs(drop) < small and t * gain < small
        ):  # rounding hides so small a change of L, but not its slopes
            drop = t * (gain - gradient @ step) / 2
        if (drop, -new) > record:  # far from the optimum, drops differ by less than their rounding
            best, record = (trial, new, gradient), (drop, -new)
        if best is not None and (drop >= t * gain / 4 or best[0] is not trial):
            break
    return best
