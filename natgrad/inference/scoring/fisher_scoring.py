"""Fisher scoring: θ ← θ − (nF)⁻¹∇L on all the data, with the covariance φ·(nF)⁻¹ at the maximum."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from natgrad import likelihoods
from natgrad.checks import require_count
from natgrad.inference.scoring.dispersion import (
    Measures,
    default_dispersion,
    fitted_fields,
    maximise_with_fields,
    measure,
)
from natgrad.inference.scoring.fit import Fit, Origin, Predictor
from natgrad.inference.scoring.iteration import Ending, ScoringRun
from natgrad.inference.scoring.observations import Observations, read_observations
from natgrad.inference.scoring.problem import unflatten, with_fields
from natgrad.inference.scoring.sandwich import sandwich
from natgrad.inference.scoring.tables import listed
from natgrad.model import Model

_NO_SANDWICH = (
    " There is no sandwich, because the second derivatives of the loss are not finite in some rows."
)
_NO_DISPERSION = " There are no errors, because no observation is left to estimate the variance from."


def fisher_scoring(
    model: Model,
    params: Any,
    batch: Any,
    *,
    dispersion: Literal["fixed", "ml", "pearson"] | Sequence[str] | None = None,
    weight_kind: Literal["frequency", "variance"] | None = None,
    clusters: Any = None,
    max_steps: int = 200,
) -> Fit:
    """The maximum-likelihood fit from the start `params`, with covariance φ·(nF)⁻¹.

    A fit that fails warns, and its `message` says why.

    Args:
        model: It may be nonlinear, and needs one likelihood with a `root`.
        params: The start.
        batch: All the data. The inputs may be a DataFrame, whose column names then label the summary.
        dispersion: By default a scale, shape or size that the likelihood was given holds, as in
            `Gaussian(2.0)`, and one that was left out is estimated, as in `Gaussian()`. "fixed" takes φ = 1.
            "pearson" takes Σ(y − μ)²/Var(y) over n − p. "ml" fits the scale, shape or size by maximum
            likelihood, and `("scale", "df")` fits both fields of a `StudentT`.
        weight_kind: A "frequency" weight counts repeats of a row. A "variance" weight divides the variance of
            one. The default is "frequency", unless repeats cannot give the data: where the weights are not
            whole numbers, or the weighted targets are shares or rates.
        clusters: A label for each row. Rows of one cluster may be dependent, and the sandwich allows for it.
        max_steps: The limit for plain steps, and again for the damped ones that follow if those fail.
    """
    _require_likelihood(model)
    method = default_dispersion(model.likelihood) if dispersion is None else dispersion
    fields = fitted_fields(model.likelihood, method)
    require_count("max_steps", max_steps)
    with jax.enable_x64(True):
        data = read_observations(model, params, batch, weight_kind, clusters)
        run, unbounded = maximise_with_fields(data.problem, fields, max_steps)
        data.audit(run.point.theta)
        measures = measure(data, model.likelihood, run.point.theta, run.information.rank, method)
        if dispersion == "pearson" and measures.freedom <= 0:
            raise ValueError(
                f'"pearson" needs more observations than parameters; there are {data.counts.sum():g}. '
                'If the weights are inverse variances, pass weight_kind="variance".'
            )
        if model.likelihood.needs_check:
            fitted = with_fields(model.likelihood, data.problem.fields)
            likelihoods.check(fitted, measures.outputs, jax.random.key(0))
        fit = _fit(model, data, run, measures, method, unbounded or _failure(data, run))
    if not fit.converged:
        warnings.warn(fit.message, RuntimeWarning, stacklevel=2)
    return fit


def _require_likelihood(model: Any) -> None:
    likelihood = getattr(model, "likelihood", None)
    if not isinstance(likelihood, likelihoods.Likelihood):
        raise TypeError(
            "fisher_scoring takes a Model with one likelihood, not several or a Composite. Write the parts "
            "as one Likelihood of your own, or train with natural_gradient and use natgrad.posterior."
        )
    if likelihood.is_tempered:
        raise ValueError(
            f"{likelihood} is weighted or smoothed, so its standard errors and tests would be wrong. Use the "
            "plain likelihood, with any weights in the batch."
        )
    if not likelihood.has_root:
        raise ValueError(
            f"fisher_scoring needs the exact Fisher, but {type(likelihood).__name__} has no `root`. Give it "
            "one, or train with natural_gradient and pass a sampled Fisher to natgrad.posterior."
        )


def _fit(
    model: Model, data: Observations, run: ScoringRun, measures: Measures, dispersion: Any, failure: str
) -> Fit:
    basis, undetermined, fields = run.information.basis, run.information.undetermined, data.problem.fields
    robust = sandwich(data, run.point, basis)
    if not (failure or robust.is_maximum):
        failure = "a saddle or a minimum of the likelihood. Start from other params."
    is_saturated = np.isnan(measures.dispersion)
    shown = np.where(undetermined | undetermined[:, None] | bool(failure) | is_saturated, np.nan, 1.0)
    failure = failure or ("" if run.isolated else _rank_deficiency(data, run))
    note = "" if np.isfinite(robust.covariance).all() or data.problem.is_absolute else _NO_SANDWICH
    note = _NO_DISPERSION if is_saturated else note

    stated: Any = model.likelihood
    rank, phi = run.information.rank, measures.dispersion
    has_scale = "scale" in fields or (dispersion != "fixed" and stated.provides("ml_dispersion"))
    counted = rank + len(fields.keys() - {"scale"})
    limits = tuple(stated.limiting_families[name] for name in fields if name in stated.limiting_families)
    is_quasi = dispersion == "pearson" and stated.residual_loss != "squared"
    noise = None if measures.variance is None else phi * stated.scale**2
    return Fit(
        params=unflatten(run.point.theta, data.problem.like),
        covariance=shown * phi * (basis @ basis.T),
        sandwich_covariance=shown * robust.covariance,
        log_likelihood=measures.log_likelihood,
        dispersion=(fields["scale"] / stated.scale) ** 2 if "scale" in fields else phi,
        variance=measures.variance,
        degrees_of_freedom=measures.freedom,
        rank=rank,
        steps=run.steps,
        converged=not failure,
        message=f"Not converged: {failure}" if failure else f"Converged in {run.steps} steps.{note}",
        deviance=measures.deviance,
        aic=2 * (counted - measures.log_likelihood),
        likelihood=measures.likelihood,
        names=data.names,
        clusters=None if data.clusters is None else int(data.clusters.max()) + 1,
        _origin=Origin(data.digest, counted + has_scale, is_quasi, limits),
        _predictor=Predictor(model, data.context, data.columns, noise),
    )


def _failure(data: Observations, run: ScoringRun) -> str:
    if run.ending is Ending.OUT_OF_STEPS:
        return f"no maximum within {run.steps} steps. Raise max_steps, or start closer."
    if run.ending is Ending.STUCK:
        return "no step raises the likelihood. Start closer; is the model smooth?"
    if run.ending is Ending.STATIONARY:
        return ""
    names = listed(np.array(data.names)[run.running])
    if data.problem.model.likelihood.output_units == "targets":
        return (
            f"a plateau. The outputs cease to depend on {names} as the likelihood rises. Start closer, or "
            "simplify the model."
        )
    return (
        f"separation, or another boundary. The information on {names} vanishes as the likelihood rises, as "
        "when a class is predicted perfectly or a group's counts are all zero. Remove those terms, merge "
        "groups, or start closer."
    )


def _rank_deficiency(data: Observations, run: ScoringRun) -> str:
    likelihood, names = data.problem.model.likelihood, np.array(data.names)
    has_classes = likelihood.has_logits and likelihood.event_ndim > 0
    return (
        f"rank deficiency. F has rank {run.information.rank} of {len(names)}, and the data do not determine "
        f"{listed(names[run.information.undetermined])}. Remove redundant parameters"
        + (": of a Categorical's logits, one must be fixed at 0." if has_classes else ".")
    )
