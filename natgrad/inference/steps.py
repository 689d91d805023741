"""The step that Fisher scoring proposes, and two ways to turn it into one that lowers the loss L.

`LineSearch` keeps the step's direction and changes its length. `TrustRegion` bends it towards the gradient,
as Levenberg and Marquardt do. Each returns the next point, or None if it finds no lower one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from natgrad.inference import objective
from natgrad.inference.information import Information
from natgrad.inference.least_absolute import absolute_step
from natgrad.inference.objective import FitProblem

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
# Corrected steps are longer. While the run is still choosing its valley, they often leap into a wrong one.
CAUTIOUS_STEPS = 30


class Point(NamedTuple):
    theta: np.ndarray
    loss: float
    gradient: np.ndarray

    @classmethod
    def at(cls, problem: FitProblem, theta: np.ndarray) -> "Point":
        return cls(theta, *problem.total(objective.loss_and_gradient, theta))


class Proposal(NamedTuple):
    """A full step.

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


Search = Callable[[FitProblem, Point, Information, Proposal], Point | None]


def propose(problem: FitProblem, point: Point, information: Information) -> Proposal:
    rounding = OUTPUT_ROUNDING * float(np.linalg.norm(information.root * point.theta))
    if problem.is_absolute:
        step, gain, loss, drop_to = absolute_step(problem, point.theta, information.basis)
        negligible = SUM_ROUNDING * loss + rounding * np.sqrt(problem.weights.sum())
        return Proposal(step, gain, 0.0, negligible, drop_to)
    whitened, unit = information.basis.T @ point.gradient, problem.unit(point.loss)
    step, gain = -information.basis @ whitened, whitened @ whitened
    return Proposal(step, gain, unit, NEGLIGIBLE_GAIN * unit + rounding**2)


def _attempt(problem: FitProblem, point: Point, proposal: Proposal, step: np.ndarray) -> tuple[Point, float]:
    """The point after `step`, and how far L drops: −∞ where L or its gradient is not finite."""
    trial = Point.at(problem, point.theta + step)
    if not (np.isfinite(trial.loss) and np.isfinite(trial.gradient).all()):
        return trial, -np.inf
    drop = proposal.drop_to(trial.theta) if proposal.drop_to else point.loss - trial.loss
    if max(abs(drop), -point.gradient @ step) < QUADRATIC_GAIN * proposal.unit:
        drop = -(point.gradient + trial.gradient) @ step / 2
    return trial, drop


class LineSearch:
    """The first of step, step/2, … that lowers L as promised, or else the best of them.

    If L falls along the whole step as if it had no curvature, F overstates that, as it does far out in a
    heavy tail. Then the step is doubled for as long as L keeps falling.
    """

    def __init__(self) -> None:
        self.short_steps = 0

    def __call__(
        self, problem: FitProblem, point: Point, information: Information, proposal: Proposal
    ) -> Point | None:
        if self.short_steps == MAX_SHORT_STEPS and not problem.is_absolute:  # which has no other search
            return None
        best, record, length = None, (0.0, np.inf), 1.0
        for _ in range(MAX_TRIALS):
            if (point.theta + length * proposal.step == point.theta).all():
                break
            trial, drop = _attempt(problem, point, proposal, length * proposal.step)
            if (drop, -trial.loss) > record:  # far from the optimum, drops differ by less than their rounding
                best, record = trial, (drop, -trial.loss)
            elif best is not None:
                break
            promised = length * proposal.gain
            if length >= 1 and drop > GOOD * promised and not problem.is_absolute:
                length *= 2
            elif length <= 1 and drop < POOR * promised:
                length /= 2
            else:
                break
        self.short_steps = self.short_steps + 1 if length < SHORT_STEP else 0
        return best


class TrustRegion:
    """Levenberg–Marquardt steps −(nF + λD²)⁻¹∇L, with the λ that keeps ‖D·step‖ within a radius (Moré).

    D holds the largest √diag(nF) seen so far. So a parameter that the model stops depending on does not get
    ever longer steps, which is how plain scoring strands it on a plateau.

    Later steps are corrected for the bend of the outputs along them, so that they follow a curved valley
    (geodesic acceleration, after Transtrum and Sethna).
    """

    def __init__(self) -> None:
        self.scales: np.ndarray | float = 0.0
        self.radius, self.steps = 0.0, 0

    def __call__(
        self, problem: FitProblem, point: Point, information: Information, proposal: Proposal
    ) -> Point | None:
        self.scales, self.steps = np.maximum(self.scales, information.scales), self.steps + 1
        scales = np.where(self.scales > 0, self.scales, 1)
        self.radius = self.radius or float(np.linalg.norm(scales * point.theta) or np.sqrt(proposal.gain))
        _, singular, rotation = np.linalg.svd(information.root / scales)
        rotation = rotation / scales
        for _ in range(MAX_TRIALS):
            step, correction = proposal.step, 0.0
            if np.linalg.norm(scales * step) > self.radius:
                curvatures = singular**2 + _damping(singular**2, rotation @ point.gradient, self.radius)
                step = -rotation.T @ (rotation @ point.gradient / curvatures)
                if self.steps > CAUTIOUS_STEPS:
                    bend = problem.total(objective.bend, point.theta, step)
                    correction = -rotation.T @ (rotation @ bend / curvatures) / 2
            if (point.theta + step == point.theta).all():
                break
            length = float(np.linalg.norm(scales * step))
            if not np.linalg.norm(scales * correction) <= MAX_CORRECTION * length:
                correction = 0.0
            trial, drop = _attempt(problem, point, proposal, step + correction)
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
