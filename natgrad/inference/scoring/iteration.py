"""The iteration θ ← θ − (nF)⁻¹∇L, and the verdict on where it ends.

`_propose` gives the full step, and one of two searches turns it into a step that lowers the loss L.
`_LineSearch` keeps its direction and changes its length. `_TrustRegion` turns it towards the gradient, as
Levenberg and Marquardt do. Each returns the next point, or None if it finds no lower one.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from natgrad.inference.scoring.least_absolute import absolute_step
from natgrad.inference.scoring.problem import (
    FitProblem,
    Information,
    information_at,
    loss_and_gradient,
    output_curvature,
)

# A step shorter than 1e-8 standard errors changes nothing that is reported. Gains are squared lengths.
NEGLIGIBLE_GAIN = 1e-16
# The relative rounding of a model's outputs, some twenty operations in float64, and of a long sum of them.
OUTPUT_ROUNDING, SUM_ROUNDING = 4e-15, 1e-13
# Within a tenth of a standard error L is quadratic, so its slopes tell a change that rounding hides in L.
QUADRATIC_GAIN = 1e-2
# The usual marks (Nocedal and Wright, chapter 4) for a drop of L, as a share of what was promised.
POOR, GOOD = 0.25, 0.75
# Halving or doubling so often spans 90 orders of magnitude.
MAX_TRIALS = 300
# A far start needs a few steps cut a hundredfold. Ten in a row mean that the direction is wrong.
SHORT_STEP, MAX_SHORT_STEPS = 1e-2, 10
# A second-order term longer than this share of the first is no small correction, and is left out.
MAX_CORRECTION = 0.5
# Corrected steps are longer. Early in a run they often end near a worse local minimum.
CAUTIOUS_STEPS = 30
# Each step towards a boundary leaves about 1/e of the information along it. Near a maximum, all of it stays.
SETTLED_SHARE = 0.7
# Multiples of the negligible gain. Below the first, a gain that no longer shrinks is rounding. Below the
# second, which is reached well before rounding blurs F, information that still fades marks a boundary.
STALLED, FADED = 1e4, 1e7
# A parameter runs off if its step, in its own standard units, is at least this share of the longest.
RUNNING_SHARE = 1e-3


class Point(NamedTuple):
    theta: np.ndarray
    loss: float
    gradient: np.ndarray

    @classmethod
    def at(cls, problem: FitProblem, theta: np.ndarray) -> "Point":
        return cls(theta, *problem.total(loss_and_gradient, theta))


class _FullStep(NamedTuple):
    """The step of Fisher scoring, before any search shortens or turns it.

    Attributes:
        step: −(nF)⁻¹∇L.
        gain: The drop of L that its slope promises, −∇Lᵀ·step.
        unit: The gain of a step of one standard error.
        negligible: A gain that is too small to matter, or to tell from rounding.
        drop_to: Under an absolute loss, the drop of L on the way to a given θ, safe from outliers.
    """

    step: np.ndarray
    gain: float
    unit: float
    negligible: float
    drop_to: Callable[[np.ndarray], float] | None = None


_Search = Callable[[FitProblem, Point, Information, _FullStep], Point | None]


class Ending(enum.Enum):
    STATIONARY = enum.auto()
    BOUNDARY = enum.auto()
    OUT_OF_STEPS = enum.auto()
    STUCK = enum.auto()


class ScoringRun(NamedTuple):
    """Where a run ended, and why. At a boundary, `running` [p] marks the parameters that run off."""

    point: Point
    information: Information
    steps: int
    ending: Ending
    running: np.ndarray | None = None

    @property
    def isolated(self) -> bool:
        return self.ending is Ending.STATIONARY and self.information.rank == self.point.theta.size


def _propose(problem: FitProblem, point: Point, information: Information) -> _FullStep:
    """The step −(nF)⁻¹∇L, where (nF)⁻¹ = basis·basisᵀ."""
    rounding = OUTPUT_ROUNDING * float(np.linalg.norm(information.root * point.theta))
    if problem.is_absolute:
        step, gain, loss, drop_to = absolute_step(problem, point.theta, information.basis)
        negligible = SUM_ROUNDING * loss + rounding * np.sqrt(problem.weights.sum())
        return _FullStep(step, gain, 0.0, negligible, drop_to)
    whitened, unit = information.basis.T @ point.gradient, problem.unit(point.loss)
    step, gain = -information.basis @ whitened, whitened @ whitened
    return _FullStep(step, gain, unit, NEGLIGIBLE_GAIN * unit + rounding**2)


def maximise(problem: FitProblem, theta: np.ndarray, max_steps: int) -> ScoringRun:
    """Plain scoring from `theta`. If that finds no isolated maximum, damped steps from `theta` again.

    The second run starts afresh, because the long early steps of the first are what made it fail.
    """
    start, information = Point.at(problem, theta), information_at(problem, theta)
    if information is None or not np.isfinite(start.gradient).all():
        problem.require_derivatives(theta)
        raise ValueError("The information overflows at the start. Start elsewhere, or rescale the inputs.")
    runs = [_iterate(problem, start, information, _LineSearch(), max_steps)]
    if not (runs[0].isolated or problem.is_absolute):
        runs.append(_iterate(problem, start, information, _TrustRegion(), max_steps))
    best = _better(problem, runs[0], runs[-1])
    if best.ending in (Ending.STUCK, Ending.OUT_OF_STEPS):
        _require_smooth_ahead(problem, best)
    return best


def _better(problem: FitProblem, first: ScoringRun, second: ScoringRun) -> ScoringRun:
    """The run with the lower loss. In a tie the second wins only if it found a maximum."""
    lead, tie = first.point.loss - second.point.loss, QUADRATIC_GAIN * problem.unit(first.point.loss)
    return second if lead > (-tie if second.isolated else tie) else first


def _require_smooth_ahead(problem: FitProblem, run: ScoringRun) -> None:
    """Raise if the run stopped where L goes on falling, but some rows have no derivative."""
    beyond = run.point.theta + SHORT_STEP * _propose(problem, run.point, run.information).step
    if Point.at(problem, beyond).loss < run.point.loss:
        problem.require_derivatives(beyond)


def _iterate(
    problem: FitProblem, point: Point, information: Information, search: _Search, max_steps: int
) -> ScoringRun:
    """Step until the gain is negligible and the information has settled.

    A small gain alone is no convergence: it shrinks as well while θ runs off to infinity. But there each step
    takes away a share of the information.
    """
    rank, scales = information.rank, information.scales
    settled, last_gain = False, np.inf
    for steps in range(max_steps + 1):
        full = _propose(problem, point, information)
        stalled = full.gain <= STALLED * full.negligible
        if settled and (full.gain <= full.negligible or (stalled and full.gain >= last_gain)):
            if not problem.is_absolute:
                point = point._replace(theta=point.theta + full.step)
            break
        if steps == max_steps:
            return ScoringRun(point, information, steps, Ending.OUT_OF_STEPS)
        moved = search(problem, point, information, full)
        if moved is None and stalled:
            break
        if moved is None or (after := information_at(problem, moved.theta)) is None:
            return ScoringRun(point, information, steps, Ending.STUCK)
        kept = np.linalg.svd(after.root @ information.basis, compute_uv=False).min() ** 2
        point, information, settled, last_gain = moved, after, kept > SETTLED_SHARE, full.gain
        rank = max(rank, information.rank)
        if not settled and full.gain <= FADED * full.negligible:
            speeds = np.abs(full.step) * scales
            return ScoringRun(
                point, information, steps + 1, Ending.BOUNDARY, speeds >= RUNNING_SHARE * speeds.max()
            )
    if information.rank < rank:
        return ScoringRun(point, information, steps, Ending.BOUNDARY, information.undetermined)
    return ScoringRun(point, information, steps, Ending.STATIONARY)


def _attempt(problem: FitProblem, point: Point, full: _FullStep, step: np.ndarray) -> tuple[Point, float]:
    """The point after `step`, and how far L drops: −∞ where L or its gradient is not finite."""
    trial = Point.at(problem, point.theta + step)
    if not (np.isfinite(trial.loss) and np.isfinite(trial.gradient).all()):
        return trial, -np.inf
    drop = full.drop_to(trial.theta) if full.drop_to else point.loss - trial.loss
    if max(abs(drop), -point.gradient @ step) < QUADRATIC_GAIN * full.unit:
        drop = -(point.gradient + trial.gradient) @ step / 2
    return trial, drop


class _LineSearch:
    """The first of step, step/2, … that lowers L as promised, or else the best of them.

    If L falls along the whole step as if it had no curvature, F overstates that, as it does far out in a
    heavy tail. Then the step is doubled for as long as L keeps falling.
    """

    def __init__(self) -> None:
        self.short_steps = 0

    def __call__(
        self, problem: FitProblem, point: Point, information: Information, full: _FullStep
    ) -> Point | None:
        if self.short_steps == MAX_SHORT_STEPS and not problem.is_absolute:  # which has no other search
            return None
        best, record, length = None, (0.0, np.inf), 1.0
        for _ in range(MAX_TRIALS):
            if (point.theta + length * full.step == point.theta).all():
                break
            trial, drop = _attempt(problem, point, full, length * full.step)
            if (drop, -trial.loss) > record:  # far from the optimum, drops differ by less than their rounding
                best, record = trial, (drop, -trial.loss)
            elif best is not None:
                break
            promised = length * full.gain
            if length >= 1 and drop > GOOD * promised and not problem.is_absolute:
                length *= 2
            elif length <= 1 and drop < POOR * promised:
                length /= 2
            else:
                break
        self.short_steps = self.short_steps + 1 if length < SHORT_STEP else 0
        return best


class _TrustRegion:
    """Levenberg–Marquardt steps −(nF + λD²)⁻¹∇L, with the λ that keeps ‖D·step‖ within a radius (Moré).

    D holds the largest √diag(nF) seen so far. So a parameter that the model stops depending on does not get
    ever longer steps, which is how plain scoring leaves it on a plateau.

    Later steps are corrected for the curvature of the outputs along them, so that they follow a curved valley
    (geodesic acceleration, after Transtrum and Sethna).
    """

    def __init__(self) -> None:
        self.scales: np.ndarray | float = 0.0
        self.radius, self.steps = 0.0, 0

    def __call__(
        self, problem: FitProblem, point: Point, information: Information, full: _FullStep
    ) -> Point | None:
        self.scales, self.steps = np.maximum(self.scales, information.scales), self.steps + 1
        scales = np.where(self.scales > 0, self.scales, 1)
        self.radius = self.radius or float(np.linalg.norm(scales * point.theta) or np.sqrt(full.gain))
        _, singular, rotation = np.linalg.svd(information.root / scales)
        rotation = rotation / scales
        for _ in range(MAX_TRIALS):
            step, correction = full.step, 0.0
            if np.linalg.norm(scales * step) > self.radius:
                curvatures = singular**2 + _damping(singular**2, rotation @ point.gradient, self.radius)
                step = -rotation.T @ (rotation @ point.gradient / curvatures)
                if self.steps > CAUTIOUS_STEPS:
                    second = problem.total(output_curvature, point.theta, step)
                    correction = -rotation.T @ (rotation @ second / curvatures) / 2
            if (point.theta + step == point.theta).all():
                break
            length = float(np.linalg.norm(scales * step))
            if not np.linalg.norm(scales * correction) <= MAX_CORRECTION * length:
                correction = 0.0
            trial, drop = _attempt(problem, point, full, step + correction)
            promised = -point.gradient @ step - np.sum((information.root @ step) ** 2) / 2
            if not drop > POOR * abs(promised):
                self.radius = length / 2
            elif drop > GOOD * promised:
                self.radius = max(self.radius, 2 * length)
            if drop > 0:
                return trial
        return None


def _damping(curvatures: np.ndarray, slopes: np.ndarray, radius: float) -> float:
    """The least λ that keeps the length of slopes/(curvatures + λ) within `radius`."""

    def excess(log_damping: float) -> float:
        return float(np.linalg.norm(slopes / (curvatures + np.exp(log_damping)) / radius) - 1)

    high = np.log(2 * np.abs(slopes).sum()) - np.log(radius)
    low = high + 2 * np.log(np.finfo(float).eps)  # a smaller λ is lost in the curvatures' rounding
    return np.exp(scipy.optimize.brentq(excess, low, high) if excess(low) > 0 > excess(high) else low)
