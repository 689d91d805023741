"""Temperature scaling, and measures and diagrams of calibration, in numpy float64.

Predictions have shape [..., classes] beside labels [...]. Binary ones may have the labels' shape instead, and
then belong to class 1. Weights have the labels' leading axes; a row of weight zero is never looked at.
"""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from natgrad.checks import require_count
from natgrad.likelihoods import Likelihood

_FLAT = 1e-6  # the range of logits that leaves a distribution all but uniform
_SETTLED, _MAX_STEPS = 1e-8, 100  # of Newton's method: after so small a relative step, the next is rounding
_LOSS_ROUNDING, _TINY = 1e-14, 1e-300
_ENTRY_ROUNDING, _SUM_ROUNDING = 1e-6, 0.02  # of probabilities in float32; in bfloat16 or short decimals


class TemperatureFit(NamedTuple):
    """T, and the mean negative log-likelihood at 1 and at T. If no T is best, `message` says why."""

    temperature: float
    loss_before: float
    loss_after: float
    converged: bool
    message: str


def fit_temperature(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, probabilities: bool = False
) -> TemperatureFit:
    """The T that maximises the likelihood of softmax(logits / T), by Newton's method in a = 1/T.

    The loss is convex in a, with slope mean(E[z] − z_label) and curvature mean(Var[z]) under softmax(a·z).
    With `probabilities=True` the predictions are probabilities, and their logarithms are the logits.
    Without it, rows that sum to 1 are refused.
    """
    z, y, w = _rows(logits, labels, weights)
    if probabilities:
        with np.errstate(divide="ignore"):
            z = np.log(_distributions(z))
    elif _are_probabilities(z):
        raise ValueError(
            "These logits look like probabilities: pass probabilities=True. If they are logits, give a "
            "column for each class and subtract 2 from all, which changes no prediction."
        )
    fit = best_temperature(np.hstack([np.zeros_like(z), z]) if z.shape[1] == 1 else z, y, w)
    if not fit.converged:
        warnings.warn(fit.message, RuntimeWarning, stacklevel=2)
    return fit


def best_temperature(z: np.ndarray, y: np.ndarray, w: np.ndarray) -> TemperatureFit:
    """The fit, with no warning, to float64 logits [n, classes], labels [n] and weights [n] that sum to 1."""
    true = z[np.arange(len(y)), y]
    if not (z < np.inf).all():
        raise ValueError("The logits hold NaN or +inf. Remove those rows, or give them weight zero.")
    if np.isinf(true).any():
        raise ValueError(
            f"{np.isinf(true).sum()} rows give their own label probability 0, so the loss is infinite at any "
            "temperature. Use unrounded logits, or clip the probabilities away from 0."
        )
    allowed = np.isfinite(z)
    z = np.where(allowed, z - z.max(1, keepdims=True), 0.0)
    true = z[np.arange(len(y)), y]

    def derivatives(a: float) -> tuple[float, float, float]:
        p = allowed * np.exp(a * z)
        total = p.sum(1)
        mean = (p * z).sum(1) / total
        variance = ((np.sqrt(p) * (z - mean[:, None])) ** 2).sum(1) / total
        return float(w @ (np.log(total) - a * true)), float(w @ (mean - true)), float(w @ variance)

    a, problem = 1.0, ""
    if not true.any():
        problem = "every label has the largest logit, so the likelihood never falls as T → 0. T stays at 1"
    elif w @ (z.sum(1) / allowed.sum(1) - true) >= 0:
        problem = "the logits do no better than chance, so the likelihood rises as T → ∞. T flattens them"
        a = min(1.0, _FLAT / float(-z.min()))
    else:
        # Saturated logits have no curvature, so come within a factor of 4 of the optimum first.
        while derivatives(a)[1] < 0:
            a *= 4
        while derivatives(a)[1] > 0 and a > _TINY:
            a /= 4
        for _ in range(_MAX_STEPS):
            loss, slope, curvature = derivatives(a)
            step = float(np.clip(-slope / max(curvature, _TINY), -a / 2, 3 * a))
            while derivatives(a + step)[0] > loss + _LOSS_ROUNDING * (1 + loss):
                step /= 2
            a += step
            if abs(step) <= _SETTLED * a:
                break
        else:
            problem = f"Newton's method did not settle in {_MAX_STEPS} steps"
    message = f"No best temperature: {problem}." if problem else "Converged."
    return TemperatureFit(1 / a, derivatives(1.0)[0], derivatives(a)[0], not problem, message)


def reliability(
    probabilities: ArrayLike, labels: ArrayLike, *, bins: int = 15, weights: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean confidence, accuracy and share of the rows, each [bins]. An empty bin has NaN, NaN and 0.

    Confidence is the probability of the likeliest class. Bin i holds those in (i/bins, (i + 1)/bins].
    """
    require_count("bins", bins)
    p, y, w = _rows(probabilities, labels, weights)
    p = _distributions(p)
    index = np.searchsorted(np.arange(1, bins) / bins, p.max(1))
    confidence, right, share = (np.bincount(index, w * v, bins) for v in (p.max(1), p.argmax(1) == y, 1))
    with np.errstate(invalid="ignore"):
        return confidence / share, right / share, share


def expected_calibration_error(
    probabilities: ArrayLike, labels: ArrayLike, *, bins: int = 15, weights: ArrayLike | None = None
) -> float:
    """Σ share · |accuracy − confidence| over the bins of `reliability`."""
    confidence, accuracy, share = reliability(probabilities, labels, bins=bins, weights=weights)
    return float(np.nansum(share * np.abs(accuracy - confidence)))


def brier_score(probabilities: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """The mean of Σₖ (pₖ − [y = k])² over the columns given: (p − y)² for one binary probability a row."""
    given, y, w = _rows(probabilities, labels, weights)
    p = _distributions(given)
    errors = (p - (y[:, None] == np.arange(p.shape[1]))) ** 2
    return float(w @ errors[:, -given.shape[1] :].sum(1))


def _rows(predictions: Any, labels: Any, weights: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Predictions [n, classes or 1], labels [n] and positive weights [n] that sum to 1."""
    z, y = np.asarray(predictions, np.float64), np.asarray(labels, np.float64)
    if z.shape == y.shape:
        if y.ndim > 1 and y.shape[-1] > 1 and (y.sum(-1) == 1).all():
            raise ValueError(
                "The labels look one-hot: pass labels.argmax(-1). If binary, flatten both arrays."
            )
        z = z[..., None]
    if z.shape[:-1] != y.shape or not z.size:
        raise ValueError(
            f"Expected predictions [n, classes] or [n] and labels [n], n > 0; got {z.shape}, {y.shape}."
        )
    w = np.asarray(1.0 if weights is None else weights, np.float64)
    if w.shape != y.shape[: w.ndim] or not (np.isfinite(w).all() and (w >= 0).all() and w.any()):
        raise ValueError(
            f"Weights must be finite, not negative, not all zero, and fit the labels' {y.shape}."
        )
    w = np.broadcast_to(w.T, y.T.shape).T
    classes = max(z.shape[-1], 2)
    if (bad := (w > 0) & ~np.isin(y, np.arange(classes))).any():
        raise ValueError(
            f"Labels must be whole numbers from 0 to {classes - 1}, but one is {y[bad][0]:g}, in row "
            f"{np.argwhere(bad)[0, 0]} (counted from 0)."
        )
    return z[w > 0], y[w > 0].astype(int), w[w > 0] / w.sum()


def _are_probabilities(p: np.ndarray) -> bool:
    """Whether rows [n, classes or 1] are distributions, but for the rounding of a file or of bfloat16."""
    sums_to_one = p.shape[1] == 1 or (abs(p.sum(1) - 1) <= _SUM_ROUNDING).all()
    return bool(sums_to_one and ((p >= 0) & (p <= 1 + _ENTRY_ROUNDING)).all())


def _distributions(p: np.ndarray) -> np.ndarray:
    if not _are_probabilities(p):
        raise ValueError(
            "Probabilities must lie in [0, 1] and sum to 1 in each row. "
            "Apply a softmax to logits, and remove rows with NaN."
        )
    return np.hstack([np.maximum(1 - p, 0), p]) if p.shape[1] == 1 else p


def pit_values(
    likelihood: Likelihood, outputs: ArrayLike, targets: ArrayLike, *, key: jax.Array
) -> np.ndarray:
    """P(Y < y) + U·P(Y = y) with U uniform, one for each term. It is uniform if the model is right."""
    f: Any = np.asarray(outputs, np.float64)
    y: Any = np.asarray(targets, np.float64)
    needed = likelihood.target_shape(f)
    if y.ndim != len(needed) or any(n not in (None, size) for n, size in zip(needed, y.shape, strict=True)):
        raise ValueError(f"Targets {y.shape} do not fit outputs {f.shape} under {likelihood}.")
    if not likelihood.provides("target_cdf"):
        raise TypeError(
            f"The distribution function of {likelihood} is not known to pit_values. Give it a `target_cdf`."
        )
    upper, mass = likelihood.target_cdf(f, y)
    if np.isnan(f).any() or not np.all(likelihood.in_support(f, y)) or (mass is not None and (y % 1).any()):
        raise ValueError(
            f"The outputs hold NaN, or {likelihood} cannot draw some of the targets. "
            "Remove those rows, or choose a likelihood that allows such targets."
        )
    if mass is None:
        return upper
    return np.clip(upper - mass * np.asarray(jax.random.uniform(key, upper.shape)), 0, 1)


def pit_histogram(values: ArrayLike, *, bins: int = 20, ax: Any = None, **style: Any) -> Any:
    """Draw the density of `pit_values` on matplotlib's `ax`, and return that. `style` goes to `stairs`."""
    if not np.all((np.asarray(values) >= 0) & (np.asarray(values) <= 1)):
        raise ValueError("PIT values lie in [0, 1]. Compute them with pit_values.")
    ax = _axes(ax, (1, 1), xlabel="Probability integral transform", ylabel="Density")
    ax.stairs(
        *np.histogram(values, bins, range=(0, 1), density=True), **{"baseline": None, "lw": 1.5} | style
    )
    return ax


def reliability_diagram(
    probabilities: ArrayLike,
    labels: ArrayLike,
    *,
    bins: int = 15,
    weights: ArrayLike | None = None,
    ax: Any = None,
    **style: Any,
) -> Any:
    """Draw `reliability` on `ax`, and return that. Dots grow with their share; `style` goes to `plot`."""
    confidence, accuracy, share = reliability(probabilities, labels, bins=bins, weights=weights)
    ax = _axes(ax, (0, 1), xlabel="Confidence", ylabel="Accuracy")
    (line,) = ax.plot(confidence[share > 0], accuracy[share > 0], **style)
    ax.scatter(confidence, accuracy, s=4 + 120 * share, color=line.get_color(), clip_on=False)
    return ax


def _axes(ax: Any, ideal: tuple[int, int], **labels: str) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.gca()
    ax.plot((0, 1), ideal, color="grey", linestyle=":", linewidth=1)
    ax.set(xlim=(0, 1), **labels)
    return ax
