"""Fisher scoring: θ ← θ − F⁻¹∇L on the full data, in float64.

`sample` checks the data, `iteration` finds the maximum, `dispersion` and `sandwich` measure it, and this
module gathers the result and words a failure.
"""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from natgrad import likelihoods
from natgrad.checks import require_count
from natgrad.inference import objective
from natgrad.inference.dispersion import Measures, fitted_fields, maximise_with_fields, measure
from natgrad.inference.fit import Fit, Origin
from natgrad.inference.iteration import Ending, ScoringRun
from natgrad.inference.labels import listed
from natgrad.inference.prediction import Predictor
from natgrad.inference.sample import Sample, read_sample
from natgrad.inference.sandwich import sandwich
from natgrad.model import Model

_NO_SANDWICH = (
    " There is no sandwich, because the second derivatives of the loss are not finite in some rows."
)


def fisher_scoring(
    model: Model,
    params: Any,
    batch: Any,
    *,
    dispersion: Literal["fixed", "ml", "pearson"] | Sequence[str] = "fixed",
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
        dispersion: φ is 1 if "fixed", so that the likelihood's own scale holds. "pearson" takes
            Σ(y − μ)²/Var(y) over n − p. "ml" fits the scale, shape or size by maximum likelihood, and
            `("scale", "df")` fits both fields of a `StudentT`.
        weight_kind: A "frequency" weight, the default, counts repeats of a row. A "variance" weight divides
            the variance of one. With none given, weights on shares of successes are taken as their trials,
            with a warning. Fractional weights, and weights on fractional counts, warn too.
        clusters: A label for each row. Rows of one cluster may be dependent, and the sandwich allows for it.
        max_steps: The limit for plain steps, and again for the damped ones that follow if those fail.
    """
    _require_likelihood(model)
    fields = fitted_fields(model.likelihood, dispersion)
    require_count("max_steps", max_steps)
    with jax.enable_x64(True):
        sample = read_sample(model, params, batch, weight_kind, clusters)
        run, unbounded = maximise_with_fields(sample.problem, fields, max_steps)
        sample.audit(run.point.theta)
        measures = measure(sample, run.point.theta, run.information.rank, dispersion)
        if model.likelihood.needs_check:
            fitted = objective.with_fields(model.likelihood, sample.problem.fields)
            likelihoods.check(fitted, measures.outputs, jax.random.key(0))
        fit = _fit(model, sample, run, measures, dispersion, unbounded or _failure(sample, run))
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
    model: Model, sample: Sample, run: ScoringRun, measures: Measures, dispersion: Any, failure: str
) -> Fit:
    basis, undetermined, fields = run.information.basis, run.information.undetermined, sample.problem.fields
    robust = sandwich(sample, run.point, basis)
    if not (failure or robust.is_maximum):
        failure = "a saddle or a minimum of the likelihood. Start from other params."
    shown = np.where(undetermined | undetermined[:, None] | bool(failure), np.nan, 1.0)
    failure = failure or ("" if run.isolated else _rank_deficiency(sample, run))
    note = "" if np.isfinite(robust.covariance).all() or sample.problem.is_absolute else _NO_SANDWICH

    stated: Any = model.likelihood
    rank, phi = run.information.rank, measures.dispersion
    has_scale = dispersion != "fixed" and stated.provides("ml_dispersion")
    is_quasi = dispersion == "pearson" and stated.residual_loss != "squared"
    noise = None if measures.variance is None else phi * stated.scale**2
    return Fit(
        params=objective.unflatten(run.point.theta, sample.problem.like),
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
        aic=2 * (rank + len(fields) - measures.log_likelihood),
        likelihood=measures.likelihood,
        names=sample.names,
        clusters=None if sample.clusters is None else int(sample.clusters.max()) + 1,
        _origin=Origin(sample.digest, rank + len(fields) + has_scale, is_quasi),
        _predictor=Predictor(model, sample.context, sample.columns, noise),
    )


def _failure(sample: Sample, run: ScoringRun) -> str:
    if run.ending is Ending.OUT_OF_STEPS:
        return f"no maximum within {run.steps} steps. Raise max_steps, or start closer."
    if run.ending is Ending.STUCK:
        return "no step raises the likelihood. Start closer; is the model smooth?"
    if run.ending is Ending.STATIONARY:
        return ""
    names = listed(np.array(sample.names)[run.running])
    if sample.problem.model.likelihood.output_units == "targets":
        return (
            f"a plateau. The outputs cease to depend on {names} as the likelihood rises. Start closer, or "
            "simplify the model."
        )
    return (
        f"separation, or another boundary. The information on {names} vanishes as the likelihood rises, as "
        "when a class is predicted perfectly or a group's counts are all zero. Remove those terms, merge "
        "groups, or start closer."
    )


def _rank_deficiency(sample: Sample, run: ScoringRun) -> str:
    likelihood, names = sample.problem.model.likelihood, np.array(sample.names)
    has_classes = likelihood.has_logits and likelihood.event_ndim > 0
    return (
        f"rank deficiency. F has rank {run.information.rank} of {len(names)}, and the data do not determine "
        f"{listed(names[run.information.undetermined])}. Remove redundant parameters"
        + (": of a Categorical's logits, one must be fixed at 0." if has_classes else ".")
    )
