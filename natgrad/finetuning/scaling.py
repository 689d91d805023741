"""The size of the finished adapter, chosen by measurement."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from natgrad.checks import PyTree
from natgrad.finetuning.measuring import TOLERANCE, Measurement, mean_kl, mean_loss
from natgrad.finetuning.rows import Rows
from natgrad.finetuning.training import Training, TrainingState

_SCALES = (1.0, 0.75, 1.25)
_AIM = 0.9  # of the budget, so that one more measurement is usually the last
_POWERS, _TINY = (0.5, 8.0), 1e-12
_OVERFLOW = 4.0  # the overshoot that a KL counts as if it is not finite, which halves the scale
_REFINEMENTS, _MOST_ATTEMPTS = 3, 12


class Scaled(NamedTuple):
    """An adapter at the chosen `scale`, the parameters with it, the held-out loss, and each unseen KL."""

    scale: float
    adapter: Any
    params: PyTree
    loss_before: float
    loss: float
    kls: list[Measurement]


def scaled_to_budget(training: Training, state: TrainingState, held_out: Rows) -> Scaled:
    """Take the scale with the lowest loss on `held_out`, and shrink it until the KL on all checked rows fits.

    Should the unseen rows then show a KL far over the budget, it is shrunk until they fit too. Everything is
    measured on the merged parameters, so it includes their rounding.
    """
    problem, budget = training.problem, training.max_kl

    @functools.lru_cache(maxsize=1)
    def at(scale: float) -> tuple[Any, PyTree]:
        adapter = training.coordinates.scaled(scale)(state.z)
        return adapter, problem.change.merge(adapter)

    @functools.cache
    def loss(scale: float) -> float:
        return mean_loss(problem.model, at(scale)[1], problem.measured(held_out)).mean

    @functools.cache
    def kls(part: str, scale: float) -> list[Measurement]:
        sets = (problem.measured(getattr(rows, part)) for rows in training.kept)
        return [mean_kl(problem.model, problem.params, at(scale)[1], chunks) for chunks in sets]

    def overshoot(values: Iterable[float]) -> float:
        return float(np.nan_to_num(np.max(list(values)) / budget, nan=_OVERFLOW, posinf=_OVERFLOW))

    scale = min(_SCALES, key=loss)
    scale = _largest_that_fits(lambda s: overshoot(kl.bound() for kl in kls("checked", s)), scale)
    if overshoot(kl.mean for kl in kls("unseen", scale)) > TOLERANCE:
        scale = _largest_that_fits(lambda s: overshoot(kl.mean for kl in kls("unseen", s)), scale)
    before = mean_loss(problem.model, problem.params, problem.measured(held_out)).mean
    return Scaled(scale, *at(scale), before, loss(scale), kls("unseen", scale))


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
