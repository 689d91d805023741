"""Pictures of calibration: reliability diagrams, and histograms of the probability integral transform."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from natgrad import likelihoods
from natgrad.inference.calibration import reliability


def pit_values(
    likelihood: likelihoods.Likelihood, outputs: ArrayLike, targets: ArrayLike, *, key: jax.Array
) -> np.ndarray:
    """P(Y < y) + U·P(Y = y) with U uniform, shaped like `targets`. It is uniform if the model is right."""
    f: Any = np.asarray(outputs, np.float64)
    y: Any = np.asarray(targets, np.float64)
    if y.shape != f.shape[: f.ndim - likelihood.event_ndim]:
        raise ValueError(f"Targets {y.shape} do not fit outputs {f.shape} under {likelihood}.")
    law: Any
    match likelihood:
        case likelihoods.Gaussian():
            law = stats.norm(f, likelihood.scale)
        case likelihoods.HeteroscedasticGaussian():
            law = stats.norm(f[..., 0], np.exp(f[..., 1]))
        case likelihoods.Laplace():
            law = stats.laplace(f, likelihood.scale)
        case likelihoods.Gamma():
            law = stats.gamma(likelihood.shape, scale=np.exp(f) / likelihood.shape)
        case likelihoods.Poisson():
            law = stats.poisson(np.exp(f))
        case likelihoods.Bernoulli() | likelihoods.Binomial():
            law = stats.binom(getattr(likelihood, "trials", 1), special.expit(f))
        case likelihoods.Categorical():
            law = None
        case _:
            raise TypeError(f"The distribution function of {likelihood} is not known to pit_values.")
    discrete = law is None or hasattr(law, "pmf")
    if np.isnan(f).any() or not np.all(likelihood.in_support(f, y)) or (discrete and (y % 1).any()):
        raise ValueError(f"The outputs hold NaN, or {likelihood} cannot draw some of the targets.")
    if law is None:
        p, classes = special.softmax(f, axis=-1), np.arange(f.shape[-1])
        upper, mass = (p * (classes <= y[..., None])).sum(-1), (p * (classes == y[..., None])).sum(-1)
    else:
        upper, mass = law.cdf(y), law.pmf(y) if discrete else 0.0
    return np.clip(upper - mass * np.asarray(jax.random.uniform(key, y.shape)), 0, 1)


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
