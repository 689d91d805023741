"""The iteration of Fisher scoring, and the verdict on where it ends."""

import enum
from typing import NamedTuple

import numpy as np

from natgrad.inference.information import Information, information_at
from natgrad.inference.objective import FitProblem
from natgrad.inference.steps import (
    QUADRATIC_GAIN,
    SHORT_STEP,
    LineSearch,
    Point,
    Search,
    TrustRegion,
    propose,
)

# Each step towards a boundary leaves about 1/e of the information along it. Near a maximum, all of it stays.
SETTLED_SHARE = 0.7
# Multiples of the negligible gain. Below the first, a gain that no longer shrinks is rounding. Below the
# second, which is reached well before rounding blurs F, information that still fades marks a boundary.
STALLED, FADED = 1e4, 1e7
# A parameter runs off if its step, in its own standard units, is at least this share of the longest.
RUNNING_SHARE = 1e-3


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


def maximise(problem: FitProblem, theta: np.ndarray, max_steps: int) -> ScoringRun:
    """Plain scoring from `theta`. If that finds no isolated maximum, damped steps from `theta` again.

    The second run starts afresh, because the long early steps of the first are what led it astray.
    """
    start, information = Point.at(problem, theta), information_at(problem, theta)
    if information is None or not np.isfinite(start.gradient).all():
        problem.require_derivatives(theta)
        raise ValueError("The information overflows at the start. Start elsewhere, or rescale the inputs.")
    runs = [_iterate(problem, start, information, LineSearch(), max_steps)]
    if not (runs[0].isolated or problem.is_absolute):
        runs.append(_iterate(problem, start, information, TrustRegion(), max_steps))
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
    beyond = run.point.theta + SHORT_STEP * propose(problem, run.point, run.information).step
    if Point.at(problem, beyond).loss < run.point.loss:
        problem.require_derivatives(beyond)


def _iterate(
    problem: FitProblem, point: Point, information: Information, search: Search, max_steps: int
) -> ScoringRun:
    """Step until the gain is negligible and the information has settled.

    A small gain alone is no convergence: it shrinks as well while θ runs off to infinity. But there each step
    takes away a share of the information.
    """
    rank, scales = information.rank, information.scales
    settled, last_gain = False, np.inf
    for steps in range(max_steps + 1):
        proposal = propose(problem, point, information)
        stalled = proposal.gain <= STALLED * proposal.negligible
        if settled and (proposal.gain <= proposal.negligible or (stalled and proposal.gain >= last_gain)):
            if not problem.is_absolute:
                point = point._replace(theta=point.theta + proposal.step)
            break
        if steps == max_steps:
            return ScoringRun(point, information, steps, Ending.OUT_OF_STEPS)
        moved = search(problem, point, information, proposal)
        if moved is None and stalled:
            break
        if moved is None or (after := information_at(problem, moved.theta)) is None:
            return ScoringRun(point, information, steps, Ending.STUCK)
        kept = np.linalg.svd(after.root @ information.basis, compute_uv=False).min() ** 2
        point, information, settled, last_gain = moved, after, kept > SETTLED_SHARE, proposal.gain
        rank = max(rank, information.rank)
        if not settled and proposal.gain <= FADED * proposal.negligible:
            speeds = np.abs(proposal.step) * scales
            return ScoringRun(
                point, information, steps + 1, Ending.BOUNDARY, speeds >= RUNNING_SHARE * speeds.max()
            )
    if information.rank < rank:
        return ScoringRun(point, information, steps, Ending.BOUNDARY, information.undetermined)
    return ScoringRun(point, information, steps, Ending.STATIONARY)
