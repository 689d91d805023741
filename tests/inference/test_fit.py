"""Weights, clusters, further families, tests, predictions and labels, against statsmodels."""

import copy
import pickle
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.miscmodels.tmodel import TLinearModel

from natgrad import Batch, Model, fisher_scoring
from natgrad.inference import likelihood_ratio
from natgrad.likelihoods import (
    Bernoulli,
    Binomial,
    Gamma,
    Gaussian,
    HeteroscedasticGaussian,
    NegativeBinomial,
    Poisson,
    StudentT,
)
from tests.inference.regressions import close, glm, linear, regression

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("error::RuntimeWarning")]

RNG, X, MEAN = regression()
WEIGHTS = RNG.uniform(0.5, 50, 40)
NORMAL = MEAN + RNG.normal(size=40) / WEIGHTS**0.5
COUNTS = RNG.negative_binomial(2, 2 / (2 + np.exp(MEAN + 1)))
EXACT = {"tol": 0, "maxiter": 50}

# Beetles killed by carbon disulphide (Bliss, 1935).
DOSE = sm.add_constant([1.6907, 1.7242, 1.7552, 1.7842, 1.8113, 1.8369, 1.8610, 1.8839])
KILLED, TRIALS = np.array([[6, 13, 18, 28, 52, 53, 61, 60], [59, 60, 62, 56, 63, 59, 62, 60]])
OUTCOMES = np.column_stack([KILLED, TRIALS - KILLED])


def agree(fit, theirs):
    ours = fit.params, fit.standard_errors, fit.p_values, *fit.intervals()
    close(ours, [theirs.params, theirs.bse, theirs.pvalues, *theirs.conf_int().T], 1e-7)
    close([fit.log_likelihood, fit.aic, fit.dispersion], [theirs.llf, theirs.aic, theirs.scale])


@pytest.mark.slow
def test_trials_for_each_row():
    fit, theirs = glm(Binomial(), DOSE, OUTCOMES), sm.GLM(OUTCOMES, DOSE, sm.families.Binomial()).fit(**EXACT)
    agree(fit, theirs)
    close(fit.deviance, theirs.deviance)
    close(fit.predict(DOSE).value, theirs.fittedvalues)


@pytest.mark.slow
def test_unequal_trials_give_one_answer_in_every_form():
    shares = Bernoulli(), DOSE, KILLED / TRIALS, TRIALS
    with pytest.warns(UserWarning, match="trials"):
        fits = [glm(*shares, dispersion="pearson")]
    fits += [glm(*shares, dispersion="pearson", weight_kind="variance")]
    fits += [glm(Binomial(), np.vstack([DOSE, [1, 2]]), np.vstack([OUTCOMES, [0, 0]]), dispersion="pearson")]
    for fit in fits:
        close([fit.dispersion, fit.standard_errors[1], fit.sandwich_errors[1]], [1.671, 3.76, 3.11], 2e-3)
    assert glm(*shares, dispersion="pearson", weight_kind="frequency").degrees_of_freedom == TRIALS.sum() - 2


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_variance_weights_are_weighted_least_squares(unit):
    weights = unit * WEIGHTS * (np.arange(40) > 0)
    fit = glm(Gaussian(), X, np.r_[np.nan, NORMAL[1:]], weights, dispersion="pearson", weight_kind="variance")
    theirs = sm.WLS(NORMAL[1:], X[1:], weights[1:]).fit()
    agree(fit, theirs)
    close([*fit.sandwich_errors, fit.deviance], [*theirs.HC0_se, theirs.ssr])
    frame = theirs.get_prediction(X, weights=1).summary_frame(0.1)
    close(np.transpose(fit.predict(X, level=0.9)), frame[["mean", "mean_ci_lower", "mean_ci_upper"]])
    close(np.transpose(fit.predict(X, level=0.9, of="targets")[1:]), frame[["obs_ci_lower", "obs_ci_upper"]])


@pytest.mark.slow
def test_variance_weights_multiply_a_gammas_shape():
    y = np.random.default_rng(0).gamma(WEIGHTS) / WEIGHTS * np.exp(MEAN)
    theirs = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log()), var_weights=WEIGHTS)
    fit, ml = (glm(Gamma(), X, y, WEIGHTS, dispersion=d, weight_kind="variance") for d in ("pearson", "ml"))
    agree(fit, theirs.fit(use_t=True, **EXACT))
    close(fit.sandwich_errors, theirs.fit(cov_type="HC0", **EXACT).bse, 1e-7)
    below, at, above = (theirs.loglike(ml.params, ml.dispersion * c) for c in (0.9999, 1, 1.0001))
    assert below < at > above and ml.log_likelihood == pytest.approx(at)


@pytest.mark.slow
def test_clusters():
    groups = np.arange(40) % 7
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    labels = [f"school {g}" for g in groups]
    for fit, theirs in [
        (
            glm(Poisson(), X, COUNTS, clusters=labels),
            sm.GLM(COUNTS, X, sm.families.Poisson()).fit(**options, **EXACT),
        ),
        (
            glm(
                Gaussian(), X, NORMAL, WEIGHTS, clusters=groups, dispersion="pearson", weight_kind="variance"
            ),
            sm.WLS(NORMAL, X, WEIGHTS).fit(use_t=True, **options),
        ),
    ]:
        ours = fit.sandwich_errors, fit.p_values, *fit.intervals()
        close(ours, [theirs.bse, theirs.pvalues, *theirs.conf_int().T], 1e-7)
        assert "7 clusters" in str(fit)


@pytest.mark.slow
def test_a_negative_binomials_size_fixed_and_fitted():
    fixed = glm(NegativeBinomial(2.0), X, COUNTS)
    theirs = sm.GLM(COUNTS, X, sm.families.NegativeBinomial(alpha=0.5)).fit(**EXACT)
    agree(fixed, theirs)
    close(fixed.deviance, theirs.deviance)

    fit = glm(NegativeBinomial(2.0), X, COUNTS, dispersion="ml")
    start = 1.01 * np.r_[fit.params, 1 / fit.likelihood.size]
    joint = sm.NegativeBinomial(COUNTS, X).fit(start, method="newton", tol=1e-12, disp=0, cov_type="HC0")
    close([*fit.params, 1 / fit.likelihood.size, fit.aic], [*joint.params, joint.aic], 1e-7)
    close(fit.sandwich_errors, joint.bse[:3], 1e-6)
    given = sm.GLM(COUNTS, X, sm.families.NegativeBinomial(alpha=joint.params[3])).fit(**EXACT)
    close(fit.standard_errors, given.bse, 1e-7)
    with pytest.warns(RuntimeWarning, match=r"no maximum in size.*Poisson"):
        assert not glm(NegativeBinomial(2.0), X, np.exp(MEAN).round(), dispersion="ml").converged


@pytest.mark.slow
@pytest.mark.parametrize("dispersion", ["fixed", "ml", ("df", "scale")])
def test_students_t_from_a_far_start(dispersion):
    y = 1000 + MEAN + np.random.default_rng(1).standard_t(2, 40)
    fit = glm(StudentT(4.0, 1.0), X, y, dispersion=dispersion)
    df, scale = fit.likelihood.df, fit.likelihood.scale
    assert fit.converged and (df == 4, scale == 1) == (isinstance(dispersion, str), dispersion == "fixed")
    theirs, best = TLinearModel(y, X), np.array([*fit.params, df, scale])
    close(fit.log_likelihood, theirs.loglike(best))
    free = [0, 1, 2] + [3] * (df != 4) + [4] * (scale != 1)
    slopes = [theirs.loglike(best + h) - theirs.loglike(best - h) for h in 1e-5 * np.eye(5)[free]]
    close(slopes, 0, atol=2e-11)
    close(fit.covariance, (df + 3) / (df + 1) * scale**2 * np.linalg.inv(X.T @ X))


@pytest.mark.slow
def test_the_likelihood_ratio():
    small, large = (glm(Gaussian(), x, NORMAL, dispersion="pearson") for x in (X[:, :2], X))
    statistic, p, freedom = sm.OLS(NORMAL, X).fit().compare_lr_test(sm.OLS(NORMAL, X[:, :2]).fit())
    close(likelihood_ratio(small, large), [statistic, freedom, p])

    less, more = (glm(Poisson(), x, COUNTS, dispersion="pearson") for x in (X[:, :2], X))
    expected = stats.chi2.sf((less.deviance - more.deviance) / more.dispersion, 1)
    close(likelihood_ratio(less, more).p_value, expected)
    for pair, message in [
        ((large, small), "smaller model comes first"),
        ((small, more), "different targets"),
        ((less, glm(Poisson(), X, COUNTS)), "both"),
        ([glm(Poisson(), X, COUNTS, WEIGHTS, weight_kind=k) for k in ("frequency", "variance")], "kinds"),
        ((small, glm(Gaussian(), X[::-1], NORMAL, dispersion="pearson")), "does not contain"),
    ]:
        with pytest.raises(ValueError, match=message):
            likelihood_ratio(*pair)


@pytest.mark.slow
def test_gammas_with_pearsons_dispersion_are_compared_by_their_deviances():
    """Each log-likelihood is at its own φ, so the larger model's can be the lower."""
    family, reversals = sm.families.Gamma(sm.families.links.Log()), 0
    for y in np.random.default_rng(0).lognormal(X[:, 1], 1, (8, 40)):
        small, large = (glm(Gamma(), x, y, dispersion="pearson") for x in (X[:, :2], X))
        less, more = (sm.GLM(y, x, family).fit(**EXACT) for x in (X[:, :2], X))
        close(likelihood_ratio(small, large).statistic, (less.deviance - more.deviance) / more.scale, 1e-6)
        reversals += large.log_likelihood < small.log_likelihood
    assert reversals


@pytest.mark.slow
def test_weights_that_cannot_be_repeats_are_variance_weights():
    with pytest.warns(UserWarning, match="the weights are not whole numbers") as caught:
        agree(glm(Gaussian(), X, NORMAL, WEIGHTS), sm.WLS(NORMAL, X, WEIGHTS).fit())
    assert caught[0].filename.endswith("regressions.py")
    exposure = np.ceil(WEIGHTS)
    with pytest.warns(UserWarning, match="the counts are not whole numbers"):
        rates = glm(Poisson(), X, COUNTS / exposure, exposure)
    theirs = sm.GLM(COUNTS, X, sm.families.Poisson(), exposure=exposure).fit(cov_type="HC0", **EXACT)
    close(rates.sandwich_errors, theirs.bse)
    with warnings.catch_warnings(action="error"):
        assert glm(Gaussian(), X, NORMAL, exposure).degrees_of_freedom == exposure.sum() - 3
        assert glm(Gaussian(), X, NORMAL, WEIGHTS, weight_kind="variance").degrees_of_freedom == 37
    with pytest.raises(ValueError, match="predicts the variance"):
        fisher_scoring(Model(linear, HeteroscedasticGaussian()), np.zeros((3, 2)), (X, NORMAL, WEIGHTS))


@pytest.mark.slow
def test_a_poisson_lies_on_the_boundary_of_a_negative_binomial():
    wide = glm(NegativeBinomial(), X, COUNTS)
    same, fewer = (likelihood_ratio(glm(Poisson(), x, COUNTS), wide) for x in (X, X[:, :2]))
    close(same.p_value, stats.norm.sf(same.statistic**0.5))
    close(fewer.p_value, stats.chi2.sf(fewer.statistic, [1, 2]).mean())
    inside = likelihood_ratio(glm(NegativeBinomial(1.0), X, COUNTS), wide)
    close(inside.p_value, stats.chi2.sf(inside.statistic, 1))


def test_lists_and_narrow_integers_are_taken_in_float64():
    model = Model(lambda p, x: p * jnp.log(x), Gaussian())
    for x in ([2, 3], np.int16([2, 3]), jnp.array([2, 3])):
        fit = fisher_scoring(model, 0.0, (x, np.log([8, 27]).tolist()))
        close([fit.params, *fit.predict([5]).value], [3, np.log(125)], 1e-14)


FRAME = pd.DataFrame({"age": X[:, 1], "smoker": X[:, 2] > 0, "dose": X[:, 1] ** 2})


def test_a_data_frames_columns_label_the_summary_and_are_matched_by_name():
    fit = fisher_scoring(Model(linear, Gaussian()), np.zeros(3), (FRAME, pd.Series(NORMAL)))
    assert [line.split()[0] for line in str(fit).splitlines()[-3:]] == list(FRAME) and str(fit).isascii()
    close(
        fit.predict(FRAME[["dose", "age", "smoker"]].assign(note="")).value, FRAME.astype(float) @ fit.params
    )
    with pytest.raises(ValueError, match=r"lack columns.*dose"):
        fit.predict(FRAME[["age", "smoker"]])


@pytest.mark.slow
def test_a_label_follows_the_model_and_not_the_position():
    model = Model(lambda p, x: p["w"][0] + x[:, ::-2] @ p["w"][1:], Gaussian())
    fit = fisher_scoring(model, {"w": np.zeros(3)}, (FRAME, NORMAL))
    assert fit.names == ("w[0]", "w[dose]", "w[age]")
    close([own(fit).predict(FRAME) for own in (copy.copy, copy.deepcopy)], [fit.predict(FRAME)] * 2)
    restored = pickle.loads(pickle.dumps(fit))
    assert str(restored) == str(fit)
    with pytest.raises(ValueError, match="pickled without its model"):
        restored.predict(FRAME)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch(FRAME.assign(dose="high"), NORMAL), "'dose' does not hold numbers"),
        (Batch(dict(FRAME.assign(dose="high")), NORMAL), r"inputs\['dose'\]` does not hold numbers"),
        (Batch(FRAME, pd.Series(["yes", "no"] * 20)), "`targets` does not hold numbers"),
        (Batch(FRAME.assign(age=pd.date_range("2020", periods=40)), NORMAL), "'age' holds dates"),
        (Batch(FRAME.assign(age=pd.date_range("2020", periods=40, tz="UTC")), NORMAL), "'age' holds dates"),
        (Batch(FRAME, pd.Series([True, None] * 20, dtype="boolean")), "support"),
        (Batch(FRAME, np.ma.masked_less(NORMAL, 0)), "support"),
        (Batch(FRAME, pd.Series(NORMAL).sort_values()), "different indexes"),
    ],
)
def test_tables_that_would_mislead_are_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        fisher_scoring(Model(linear, Gaussian()), np.zeros(3), batch)
