"""A scale, shape or size that a likelihood was not given is estimated by a fit, and is 1 everywhere else."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

from natgrad import Composite, Model, fisher, fisher_scoring, posterior
from natgrad.likelihoods import Gamma, Gaussian, Laplace, NegativeBinomial, StudentT, Weighted
from tests.inference.regressions import close, glm, linear, regression

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("error::RuntimeWarning")]

RNG, X, MEAN = regression()
NOISE, ONES = 100 * RNG.normal(size=40), np.ones((40, 1))


def test_a_gaussian_is_ordinary_least_squares():
    fit, theirs = glm(Gaussian(), X, NOISE), sm.OLS(NOISE, X).fit()
    close([fit.standard_errors, fit.p_values], [theirs.bse, theirs.pvalues])
    close([fit.likelihood.scale**2, fit.log_likelihood], [theirs.scale, theirs.llf])
    frame = theirs.get_prediction(X).summary_frame()
    close(np.transpose(fit.predict(X, of="targets")[1:]), frame[["obs_ci_lower", "obs_ci_upper"]])


@pytest.mark.parametrize(
    ("likelihood", "options", "scale"),
    [(Gaussian(1.0), {}, 1), (Gaussian(scale=3), {}, 3), (Gaussian(), {"dispersion": "fixed"}, 1)],
)
def test_a_stated_scale_holds(likelihood, options, scale):
    close(glm(likelihood, X, NOISE, **options).covariance, scale**2 * np.linalg.inv(X.T @ X))


def test_a_copy_of_an_unstated_scale_is_unstated():
    for likelihood in copy.deepcopy(Gaussian()), pickle.loads(pickle.dumps(Gaussian())):
        close(glm(dataclasses.replace(likelihood), X, NOISE).standard_errors, sm.OLS(NOISE, X).fit().bse)


@pytest.mark.slow
def test_a_gamma_has_pearsons_dispersion():
    y = np.random.default_rng(0).gamma(0.3, np.exp(MEAN))
    theirs = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log())).fit(tol=0, use_t=True)
    fit = glm(Gamma(), X, y)
    close([fit.standard_errors, fit.p_values], [theirs.bse, theirs.pvalues], 1e-6)


@pytest.mark.slow
def test_laplace_and_students_t_have_their_likeliest_scale():
    fit, (_, scale) = glm(Laplace(), ONES, NOISE), stats.laplace.fit(NOISE)
    close(fit.standard_errors, scale / 40**0.5)
    close(fit.aic, 2 - 2 * stats.laplace.logpdf(NOISE, fit.params, scale).sum())

    def exactly(f, start, args, **_):
        return optimize.fmin(f, start, args, xtol=1e-9, ftol=1e-13, disp=0)

    fit, (_, loc, scale) = glm(StudentT(df=5.0), ONES, NOISE), stats.t.fit(NOISE, fdf=5, optimizer=exactly)
    close([*fit.params, *fit.standard_errors], [loc, scale * (8 / 6 / 40) ** 0.5], 1e-5)
    close(fit.aic, 2 - 2 * stats.t.logpdf(NOISE, 5, loc, scale).sum())
    y = 100 * np.random.default_rng(0).standard_t(2, 40)
    both = glm(StudentT(), ONES, y, dispersion=("df",)).likelihood
    close([both.df, both.scale], stats.t.fit(y, optimizer=exactly)[::2], 1e-5)


@pytest.mark.slow
def test_a_negative_binomial_has_its_likeliest_size():
    y = np.random.default_rng(0).negative_binomial(0.3, 0.3 / (0.3 + np.exp(MEAN + 2)))
    fit, joint = glm(NegativeBinomial(), X, y), sm.NegativeBinomial(y, X).fit(disp=0, gtol=1e-9, maxiter=200)
    given = sm.GLM(y, X, sm.families.NegativeBinomial(alpha=joint.params[3])).fit()
    close([1 / fit.likelihood.size, *fit.standard_errors], [joint.params[3], *given.bse], 1e-4)


@pytest.mark.parametrize("likelihood", [Gaussian(), pytest.param(Laplace(), marks=pytest.mark.slow)])
def test_as_many_parameters_as_rows_leave_no_errors(likelihood):
    fit = glm(likelihood, [0, 1], [1, 3])
    close(fit.params, [1, 2])
    assert np.isnan([fit.standard_errors, fit.sandwich_errors, fit.p_values]).all()
    assert "no observation is left" in str(fit)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (Model(linear, Weighted(Gaussian(), 2.0)), ValueError, "plain likelihood"),
        (Composite({"a": Model(linear, Gaussian())}), TypeError, "one likelihood"),
        (Model(linear, {"a": Gaussian()}), TypeError, "one likelihood"),
        (
            Model(linear, type("Censored", (Gaussian,), {"log_prob": Laplace.log_prob})()),
            ValueError,
            "scale=1",
        ),
    ],
)
def test_a_scale_that_cannot_be_estimated_is_not_taken_as_1(model, error, message):
    with pytest.raises(error, match=message):
        fisher_scoring(model, np.zeros(3), (X, NOISE))


def test_the_loss_and_the_fisher_take_it_as_1():
    model, w = Model(linear, Gaussian()), np.zeros(3, np.float32)
    close(model.loss(w, (X, NOISE)), -stats.norm.logpdf(NOISE).mean(), 1e-6)
    close(fisher(model, w, (X,), structure="dense").to_dense(), X.T @ X / 40, 1e-5, atol=1e-6)


@pytest.mark.slow
def test_the_fitted_likelihood_gives_a_posterior_the_fits_covariance():
    fit = glm(Gaussian(), X, NOISE)
    model = Model(linear, fit.likelihood)
    belief = posterior(fisher(model, fit.params, (X,), structure="dense"), fit.params, prior_precision=0.0)
    close(belief.predict(model, np.eye(3))[1], sm.OLS(NOISE, X).fit().bse ** 2, 1e-5)
