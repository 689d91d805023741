"""The size of the finished adapter, chosen by measurement."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from natgrad.checks import PyTree
from natgrad.finetuning.coordinates import Coordinates, Point
from natgrad.finetuning.measuring import Measurement, mean_kl, mean_loss
from natgrad.finetuning.problem import TuningProblem
from natgrad.finetuning.rows import Rows

_SCALES = (1.0, 0.75, 1.25)
_AIM = 0.9  # of the budget, so that one more measurement is usually the last
_POWERS, _TINY = (0.5, 8.0), 1e-12
_REFINEMENTS, _MOST_ATTEMPTS = 3, 12


class Scaled(NamedTuple):
    """An adapter at the chosen `scale`, the parameters with it, and their held-out loss."""

    scale: float
    adapter: Any
    params: PyTree
    loss: Measurement


def scaled_to_budget(
    problem: TuningProblem,
    coordinates: Coordinates,
    z: Point,
    held_out: Rows,
    checked: Sequence[Rows],
    max_kl: float,
) -> Scaled:
    """Take the scale with the lowest loss on `held_out`, and shrink it until the KL on all of `checked` fits.

    Everything is measured on the merged parameters, so it includes their rounding.
    """
    model, new, old = problem.model, problem.measured(held_out), list(map(problem.measured, checked))

    def at(scale: float) -> tuple[Any, PyTree]:
        adapter = coordinates.scaled(scale)(z)
        return adapter, problem.change.merge(adapter)

    def overshoot(params: PyTree) -> float:
        kls = (mean_kl(model, problem.params, params, chunks) for chunks in old)
        worst = [kl.bound() / max_kl for kl in kls]
        return max(worst) if all(map(math.isfinite, worst)) else 4.0

    losses = {scale: mean_loss(model, at(scale)[1], new) for scale in _SCALES}
    scale = _largest_that_fits(lambda s: overshoot(at(s)[1]), min(losses, key=lambda s: losses[s].mean))
    adapter, params = at(scale)
    return Scaled(scale, adapter, params, losses.get(scale) or mean_loss(model, params, new))


def _largest_that_fits(overshoot: Callable[[float], float], scale: float) -> float:
    """A scale of at most `scale` whose `overshoot`, the KL over the budget, is at most 1 and not far below.

    The KL is taken to grow as a power of the scale: the square at first, and then what the measurements show.
    """
    if (over := overshoot(scale)) <= 1:
        return scale
    fits, power = None, 2.0
    for attempt in range(_MOST_ATTEMPTS):
        trial = max(scale * (_AIM / over) ** (1 / power), 1.01 * (fits or 0))
        measured = overshoot(trial)
        power = float(np.clip(math.log(over / max(measured, _TINY)) / math.log(scale / trial), *_POWERS))
        if measured <= 1:
            fits = trial
        else:
            scale, over = trial, measured
        if fits and (_AIM**2 <= measured <= 1 or attempt >= _REFINEMENTS or 1.02 * fits >= scale):
            return fits
    raise ValueError(
        "No adapter, however small, keeps the KL under max_kl. Look for NaN in keep, or raise max_kl."
    )
