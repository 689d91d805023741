"""Pictures of calibration: reliability diagrams, and histograms of the probability integral transform."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from natgrad import likelihoods
from natgrad.inference.calibration import reliability


def pit_values(
    likelihood: likelihoods.Likelihood, outputs: ArrayLike, targets: ArrayLike, *, key: jax.Array
) -> np.ndarray:
    """P(Y < y) + U·P(Y = y) with U uniform, one for each term. It is uniform if the model is right."""
    f: Any = np.asarray(outputs, np.float64)
    y: Any = np.asarray(targets, np.float64)
    needed = likelihood.target_shape(f)
    if y.ndim != len(needed) or any(n not in (None, size) for n, size in zip(needed, y.shape, strict=True)):
        raise ValueError(f"Targets {y.shape} do not fit outputs {f.shape} under {likelihood}.")
    try:
        upper, mass = likelihood.target_cdf(f, y)
    except NotImplementedError:
        raise TypeError(f"The distribution function of {likelihood} is not known to pit_values.") from None
    if np.isnan(f).any() or not np.all(likelihood.in_support(f, y)) or (mass is not None and (y % 1).any()):
        raise ValueError(f"The outputs hold NaN, or {likelihood} cannot draw some of the targets.")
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
