"""What a fit estimates of its likelihood: a dispersion φ, or fields such as a `size`."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.inference.scoring.iteration import SUM_ROUNDING, Ending, ScoringRun, maximise
from natgrad.inference.scoring.observations import Observations
from natgrad.inference.scoring.problem import FitProblem, flatten, is_location, outputs, with_fields
from natgrad.likelihoods import Likelihood

# These four concern the logarithms of the fields.
SETTLED = 1e-9  # a change that no reported figure shows
MAX_CHANGE = 2.0  # in one of Newton's steps, whose quadratic model is poor far away
FLAT = 1e-6  # a slope and a curvature that leave a standard error of 1,000: the field has run off
MAX_ROUNDS = 200  # of Newton's method, and of its turns with θ; a dozen usually do


def default_dispersion(likelihood: Likelihood) -> str:
    """Hold a variance that was stated, and estimate one that was not, by the estimator that R uses."""
    if not (unstated := likelihood.unstated_fields):
        return "fixed"
    if likelihood.provides("ml_dispersion"):
        return "ml" if _is_robust(likelihood) else "pearson"
    if likelihood.nuisance_fields:
        return "ml"
    name, field = type(likelihood).__name__, unstated[0]
    raise ValueError(
        f"{name} was given no `{field}`, and has no `ml_dispersion` of its own to estimate one. State it, as "
        f"{name}({field}=1.0), or choose a `dispersion`."
    )


def _is_robust(likelihood: Likelihood) -> bool:
    """Under a robust loss the score is bounded, so its square does not measure the noise."""
    return is_location(likelihood) and likelihood.residual_loss != "squared"


def fitted_fields(likelihood: Likelihood, dispersion: str | Sequence[str]) -> tuple[str, ...]:
    """The fields that `dispersion` asks to fit beside θ. It raises if the likelihood has no such option."""
    fields = getattr(likelihood, "__dataclass_fields__", {})
    named = [name for name in fields if isinstance(getattr(likelihood, name), float | int)]
    if likelihood.nuisance_fields and isinstance(dispersion, tuple | list) and {*dispersion} <= {*named}:
        return tuple({*dispersion, *likelihood.unstated_fields})
    allowed = ["fixed"] + ["ml"] * (likelihood.provides("ml_dispersion") or bool(likelihood.nuisance_fields))
    allowed += ["pearson"] * (likelihood.event_ndim == 0 and not _is_robust(likelihood))
    if dispersion not in allowed:
        more = f" or a tuple from {named}" if likelihood.nuisance_fields else ""
        raise ValueError(
            f"Under {likelihood}, dispersion must be one of {allowed}{more}, not {dispersion!r}."
        )
    return likelihood.nuisance_fields if dispersion == "ml" else ()


def maximise_with_fields(
    problem: FitProblem, names: tuple[str, ...], max_steps: int
) -> tuple[ScoringRun, str]:
    """Fit θ and the fields in turn, which is quick since their scores are uncorrelated.

    It leaves the fields in `problem`, and says why, if they have no maximum.
    """
    theta, steps, was_bounded = flatten(problem.like), 0, True
    stated = problem.fields = {name: float(getattr(problem.model.likelihood, name)) for name in sorted(names)}
    if "scale" in names:  # a scale far below the residuals would make every row a local maximum
        problem.fields = stated = stated | _best_fields(problem, theta, {"scale": stated["scale"]})[0]
    for _ in range(MAX_ROUNDS):
        run = maximise(problem, theta, max_steps)
        theta, steps, before = run.point.theta, steps + run.steps, problem.fields
        run = run._replace(steps=steps)
        if not names or run.ending is not Ending.STATIONARY:
            return run, ""
        after, is_bounded = _best_fields(problem, theta, before if was_bounded else stated)
        if is_bounded and max(abs(np.log(after[name] / before[name])) for name in names) <= SETTLED:
            return run, ""
        if not (is_bounded or was_bounded):
            break
        problem.fields, was_bounded = after, is_bounded
    likelihood = with_fields(problem.model.likelihood, problem.fields)
    limits = [
        f" As {name} grows without end, use {limit.__name__}()."
        for name, limit in likelihood.limiting_families.items()
        if name in names
    ]
    return run, (
        f"the likelihood has no maximum in {' and '.join(names)}, and still rises at {likelihood}. State "
        f"that value and leave out `dispersion`, to hold it fixed.{''.join(limits)}"
    )


def _best_fields(problem: FitProblem, theta: np.ndarray, start: dict[str, float]) -> tuple[dict, bool]:
    """Newton's method on the logarithms at a fixed θ, and whether it ended at a maximum."""
    data = jax.device_put(_observed(problem, theta))
    mean_weight, names, logs = float(data[2].mean()), tuple(start), np.log(list(start.values()))

    def at(logs: np.ndarray) -> Any:
        return jax.device_get(_field_derivatives(problem.model, names, logs, *data))

    is_bounded, (loss, slope, hessian) = False, at(logs)
    for _ in range(MAX_ROUNDS):
        if not np.isfinite(hessian).all():
            break
        values, vectors = np.linalg.eigh(hessian)
        slopes = slope @ vectors
        is_flat = np.maximum(np.abs(values), np.abs(slopes)) < FLAT * mean_weight
        step = -vectors @ (~is_flat * slopes / np.maximum(np.abs(values), FLAT * mean_weight))
        if np.abs(step).max() <= SETTLED / 10:
            is_bounded = values[0] > FLAT * mean_weight
            break
        step *= min(1.0, MAX_CHANGE / np.abs(step).max())
        while (
            not (trial := at(logs + step))[0] <= loss + SUM_ROUNDING * abs(loss) and abs(step).max() > SETTLED
        ):
            step /= 2
        logs, (loss, slope, hessian) = logs + step, trial
    return dict(zip(names, np.exp(logs).tolist(), strict=True)), is_bounded


@partial(jax.jit, static_argnums=1)
def _field_derivatives(model: Any, names: tuple[str, ...], logs: Any, f: Any, y: Any, w: Any) -> tuple:
    def loss(logs: jax.Array) -> jax.Array:
        return -w @ with_fields(model.likelihood, dict(zip(names, jnp.exp(logs), strict=True))).log_prob(f, y)

    return *jax.value_and_grad(loss)(logs), jax.hessian(loss)(logs)


def _observed(problem: FitProblem, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The outputs, the targets and the weights of the terms that count."""
    used = problem.weights > 0
    return problem.stacked(outputs, theta)[used], problem.targets[used], problem.weights[used]


@dataclasses.dataclass(frozen=True)
class Measures:
    """φ with its degrees of freedom, the likelihood that results, and how well that fits."""

    dispersion: float
    freedom: float
    likelihood: Any
    log_likelihood: float
    deviance: float
    variance: float | None
    outputs: Any


class _Terms(NamedTuple):
    log_prob: Any
    deviance: Any
    residual: Any  # Pearson's: the score of each output over the root of its information


def measure(data: Observations, stated: Any, theta: np.ndarray, rank: int, dispersion: Any) -> Measures:
    """Pearson's φ is Σ w·(y − μ)²/Var(y) over n − p. An estimated φ is NaN unless n exceeds p."""
    problem = data.problem
    likelihood, (f, y, w) = with_fields(stated, problem.fields), _observed(problem, theta)
    counts = data.counts[problem.weights > 0]
    terms = jax.device_get(_terms(problem.model, problem.fields, f, y))

    phi, freedom, is_scalable = 1.0, np.inf, stated.provides("ml_dispersion")
    likeliest = stated.ml_dispersion(terms.deviance, counts, w / counts) if is_scalable else 1.0
    spare = counts.sum() - rank
    if dispersion == "pearson":
        phi, freedom = w @ terms.residual**2 / spare if spare > 0 else np.nan, spare
    elif dispersion == "ml":
        phi = likeliest if spare > 0 else np.nan

    is_squared = stated.residual_loss == "squared"
    if not is_scalable:
        log_likelihood = w @ terms.log_prob
    elif not phi > 0:  # a perfect fit
        log_likelihood = np.inf
    else:  # as in statsmodels, a Gaussian's is at the likeliest variance even under "pearson"
        at = likeliest if is_squared and dispersion == "pearson" else phi
        log_likelihood = counts @ np.asarray(_dispersed_log_prob(problem.model, f, y, at * counts / w))
        likelihood = stated if dispersion == "fixed" else stated.with_dispersion(float(phi))
    return Measures(
        dispersion=float(phi),
        freedom=float(freedom),
        likelihood=likelihood,
        log_likelihood=float(log_likelihood - data.log_spreads),
        deviance=float(w @ terms.deviance),
        variance=float(likeliest * stated.scale**2) if is_squared else None,
        outputs=f,
    )


@jax.jit
def _terms(model: Any, fields: dict[str, float], f: jax.Array, y: jax.Array) -> _Terms:
    likelihood = with_fields(model.likelihood, fields)
    log_prob, pull = jax.vjp(lambda f: likelihood.log_prob(f, y), f)
    trials = likelihood.multiplicity(y)
    root = likelihood.root(f, jnp.ones_like(f)) * (1 if trials is None else jnp.sqrt(trials))
    deviance = likelihood.unit_deviance(f, y) if likelihood.provides("unit_deviance") else jnp.nan * log_prob
    return _Terms(log_prob, deviance, jnp.where(root == 0, 0, pull(jnp.ones_like(log_prob))[0] / root))


@jax.jit
def _dispersed_log_prob(model: Any, f: jax.Array, y: jax.Array, dispersions: jax.Array) -> jax.Array:
    return jax.vmap(lambda f, y, phi: model.likelihood.with_dispersion(phi).log_prob(f, y))(f, y, dispersions)
