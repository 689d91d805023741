import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

from natgrad import Batch, Model, fisher_scoring
from natgrad.inference.scoring import problem
from natgrad.likelihoods import (
    Bernoulli,
    Categorical,
    Gamma,
    Gaussian,
    HeteroscedasticGaussian,
    Laplace,
    Poisson,
)
from tests.inference.regressions import close, decay, glm, linear, regression

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("error::RuntimeWarning")]


def test_healthy_logistic():
    fit = glm(Bernoulli(), [0] * 4 + [1] * 4, [1, 0, 0, 0, 1, 1, 1, 0])
    assert fit.converged and fit.params.dtype == np.float64 and not jax.config.jax_enable_x64
    close(fit.params, [-np.log(3), 2 * np.log(3)], 1e-14)
    close(fit.standard_errors, np.sqrt([4 / 3, 8 / 3]))
    last = " ".join(str(fit).splitlines()[-1].split())
    assert last == "params[1] 2.19722 1.63299 1.63299 -1.00338 5.39783 0.178457"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "x", "y", "expected"),
    [
        (Poisson(), [0, 1], [2, 6], np.log([2, 3])),
        (Poisson(), [[1], [1]], [1e6, 3e6], np.log([2e6])),
        (Poisson(), [[1], [1]], [1e11, 3e11], np.log([2e11])),
        (Poisson(), [0, 0, 1e8, 1e8], [1, 3, 4, 8], np.log([2, 3]) / [1, 1e8]),
        (Gamma(), [0, 0, 1, 1], [1e20, 3e20, 4e20, 8e20], np.log([2e20, 3])),
        (Gamma(), [0, 0, 1, 1], [1e-20, 3e-20, 4e-20, 8e-20], np.log([2e-20, 3])),
        (Gaussian(), [0, 0, 1, 1], [1e-30, 3e-30, 4e-30, 8e-30], [2e-30, 4e-30]),
        (Gaussian(), [0, 1, 2, 3], [0.1, 0.4, 0.7, 1.0], [0.1, 0.3]),
        (Gaussian(), [0, 1, 2, 3], [0, 0, 0, 0], [0, 0]),
        (Laplace(), [0, 1, 2, 3], [0.1, 0.4, 0.7, 1.0], [0.1, 0.3]),
        (Laplace(), [0, 1, 2, 3], [0.1, 1e30, 0.7, 1.0], [0.1, 0.3]),
        (Bernoulli(), [0] * 4 + [1] * 3 + [1e6], [1, 0, 0, 0, 1, 1, 0, 1], np.log([1 / 3, 6])),
    ],
)
def test_extreme_but_healthy_data_converge(likelihood, x, y, expected):
    fit = glm(likelihood, x, y)
    assert fit.converged and fit.rank == len(expected)
    close(fit.params, expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "likelihood", "family", "dispersion"),
    [
        ("spector", Bernoulli(), sm.families.Binomial(), "fixed"),
        ("cpunish", Poisson(), sm.families.Poisson(), "fixed"),
        ("cpunish", Poisson(), sm.families.Poisson(), "pearson"),
        ("scotland", Gamma(), sm.families.Gamma(sm.families.links.Log()), "pearson"),
        ("longley", Gaussian(), sm.families.Gaussian(), "pearson"),
    ],
)
def test_agrees_with_statsmodels(name, likelihood, family, dispersion):
    data = getattr(sm.datasets, name).load()
    x, y = sm.add_constant(np.asarray(data.exog)), np.asarray(data.endog)
    fit = glm(likelihood, x, y, dispersion=dispersion)
    options = {"tol": 0, "maxiter": 40, "wls_method": "qr"}
    pearson = dispersion == "pearson"
    theirs = sm.GLM(y, x, family).fit(scale="X2" if pearson else None, use_t=pearson, **options)
    assert fit.converged
    close(fit.params, theirs.params)
    close(fit.standard_errors, theirs.bse, 1e-7)
    close(fit.dispersion, theirs.scale)
    close(np.transpose(fit.intervals(level=0.9)), theirs.conf_int(0.1), 1e-6)
    close(fit.p_values, theirs.pvalues, 1e-6)
    close(fit.deviance, theirs.deviance)
    if name != "cpunish" or not pearson:  # statsmodels divides a quasi-likelihood by φ
        close([fit.log_likelihood, fit.aic], [theirs.llf, theirs.aic])
    close(np.transpose(fit.predict(x)), theirs.get_prediction(x).summary_frame().iloc[:, [0, 2, 3]], 1e-6)
    robust = (
        sm.OLS(y, x).fit(cov_type="HC0")
        if name == "longley"
        else sm.GLM(y, x, family).fit(cov_type="HC0", **options)
    )
    close(fit.sandwich_errors, robust.bse, 1e-6)


@pytest.mark.slow
def test_gamma_with_the_inverse_link_agrees_with_statsmodels():
    data = sm.datasets.scotland.load()
    x, y = sm.add_constant(np.asarray(data.exog)), np.asarray(data.endog)
    model = Model(lambda w, x: -jnp.log(x @ w), Gamma())
    fit = fisher_scoring(model, np.eye(8)[0], (x, y), dispersion="pearson")
    with pytest.warns(match="domain"):
        theirs = sm.GLM(y, x, sm.families.Gamma()).fit(tol=1e-14)
    close([fit.params, fit.standard_errors], [theirs.params, theirs.bse], 1e-6)


def test_nearly_collinear_columns_lose_no_more_than_they_must():
    rng = np.random.default_rng(0)
    year, y = np.arange(2000.0, 2020), rng.normal(size=20)
    raw, centred = (glm(Gaussian(), np.vander(t, 4), y, dispersion="ml") for t in (year, year - 2010))
    for field in ("params", "standard_errors", "sandwich_errors"):
        close(getattr(raw, field)[0], getattr(centred, field)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "law", "phi"),
    [
        (Gaussian(3.0), stats.norm, lambda loc, scale: (scale / 3) ** 2),
        (Laplace(3.0), stats.laplace, lambda loc, scale: (scale / 3) ** 2),
        (Gamma(3.0), stats.gamma, lambda shape, loc, scale: 3 / shape),
    ],
)
def test_the_ml_dispersion_agrees_with_scipy(likelihood, law, phi):
    y = np.random.default_rng(0).gamma(2, size=41)
    fit = glm(likelihood, np.ones((41, 1)), y, dispersion="ml")
    best = law.fit(y, **{"floc": 0} if law is stats.gamma else {})
    close(fit.dispersion, phi(*best))
    close(fit.log_likelihood, law.logpdf(y, *best).sum())
    assert fit.variance == (pytest.approx(y.var()) if law is stats.norm else None)


@pytest.mark.parametrize("seed", range(12))
def test_laplace_errors_agree_with_a_linear_program(seed):
    rng, x, mean = regression(seed)
    y, weights = mean + rng.standard_cauchy(40), rng.uniform(0.1, 3, 40) ** (seed % 2)
    if seed % 3 == 0:  # ties, and so perhaps many solutions
        x, y = x.round(), y.round()
    fit = glm(Laplace(), x, y, weights, weight_kind="frequency")
    bounds = [(None, None)] * 3 + [(0, None)] * 80
    program = optimize.linprog(
        [0, 0, 0, *weights, *weights], A_eq=np.hstack([x, np.eye(40), -np.eye(40)]), b_eq=y, bounds=bounds
    )
    assert fit.converged
    close(weights @ np.abs(y - x @ fit.params), program.fun, 1e-12)
    if seed % 3:
        close(fit.params, program.x[:3])


@pytest.mark.slow
def test_a_group_far_from_the_rest_is_not_taken_for_an_outlier():
    close(glm(Laplace(), [0, 0, 0, 1], [1, 2, 4, 1e12]).params, [2, 1e12 - 2], 0, atol=1e-3)


def test_the_medians_sandwich_error_is_that_of_theory():
    y = stats.norm.ppf((np.arange(4001) + 0.5) / 4001)
    fit = glm(Laplace(), np.ones((4001, 1)), y)
    close(fit.sandwich_errors, np.sqrt(np.pi / 2 / 4001), 0.02)


@pytest.mark.parametrize("unit", [1.0, 1e-12, 1e12])
def test_a_nonlinear_model_agrees_with_curve_fit(unit):
    x = np.linspace(0, 4, 30)
    y = 3 * np.exp(-0.8 * x) + 0.1 * np.random.default_rng(0).normal(size=30)
    start = {"a": 0.0, "k": jnp.float32(3), "count": np.int32(7), "none": None}
    with pytest.warns(UserWarning, match="held fixed, not fitted: count"):
        fit = fisher_scoring(Model(decay, Gaussian()), start, (x, unit * y), dispersion="pearson")
    best, covariance = optimize.curve_fit(lambda x, a, k: a * np.exp(-k * x), x, y, xtol=1e-14, ftol=1e-14)
    close([fit.params["a"] / unit, fit.params["k"]], best, 1e-7)
    close(fit.covariance / np.outer([unit, 1], [unit, 1]), covariance, 1e-6)
    assert (fit.params["count"], fit.standard_errors["count"]) == (7, 0)
    assert "held fixed: 1" in fit.summary()


@pytest.mark.slow
def test_nonlinear_least_absolute_deviations_ignore_outliers():
    x = np.linspace(0, 4, 30)
    y = 3 * np.exp(-0.8 * x) + 50.0 ** np.arange(30) * (np.arange(30) % 7 == 3)
    fit = fisher_scoring(Model(decay, Laplace()), {"a": 1.0, "k": 2.0}, (x, y))
    assert fit.converged
    close([fit.params["a"], fit.params["k"]], [3, 0.8], 1e-11)


@pytest.mark.slow
def test_categorical_needs_a_reference_class():
    rng, x, mean = regression()
    y = (np.outer(mean, [0, 0.5, -0.5]) + rng.gumbel(size=(40, 3))).argmax(1)
    theirs = sm.MNLogit(y, x).fit(disp=0)
    with pytest.warns(RuntimeWarning, match="rank 6 of 9.*fixed at 0"):
        free = fisher_scoring(Model(linear, Categorical()), np.zeros((3, 3)), (x, y))
    close(free.log_likelihood, theirs.llf)
    model = Model(lambda w, x: jnp.pad(x @ w, ((0, 0), (1, 0))), Categorical())
    fit = fisher_scoring(model, np.zeros((3, 2)), (x, y))
    close([fit.params, fit.standard_errors], [theirs.params, theirs.bse], 1e-7)
    p, lower, upper = fit.predict(x)
    close(p, theirs.predict(x))
    slopes = -x[:, :, None] * (p[:, 1:] / (1 - p[:, :1]))[:, None]  # of the first class's log odds
    errors = np.sqrt(np.einsum("ni,ij,nj->n", slopes.reshape(40, 6), fit.covariance, slopes.reshape(40, 6)))
    close(special.logit(upper[:, 0]) - special.logit(lower[:, 0]), 2 * stats.norm.ppf(0.975) * errors)


def test_a_predicted_scale_has_its_closed_form():
    y = np.random.default_rng(0).normal(500, 30, size=40)
    fit = fisher_scoring(Model(linear, HeteroscedasticGaussian()), np.zeros((1, 2)), (np.ones((40, 1)), y))
    close(fit.params[0], [y.mean(), np.log(y.std())], 1e-12)
    close(fit.standard_errors[0], [y.std() / 40**0.5, 80**-0.5], 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("likelihood", "dispersion"), [(Poisson(), "pearson"), (Laplace(), "ml")])
def test_weights_repeat_rows_and_zero_hides_them_in_any_chunks(likelihood, dispersion, monkeypatch):
    rng, x, mean = regression()
    y, counts = rng.poisson(np.exp(mean)).astype(float), np.r_[np.zeros(10, int), np.tile([0, 1, 3], 10)]
    y += rng.random(40) * isinstance(likelihood, Laplace)
    expected = glm(likelihood, x.repeat(counts, 0), y.repeat(counts), dispersion=dispersion)
    x[counts == 0], y[counts == 0] = np.nan, np.nan
    monkeypatch.setattr(problem, "CHUNK_ENTRIES", 27)
    fit = glm(likelihood, x, y, counts, dispersion=dispersion)
    for field in ("params", "covariance", "log_likelihood", "dispersion"):
        close(getattr(fit, field), getattr(expected, field), 1e-7)
    close(fit.sandwich_errors, expected.sandwich_errors, 0.2 if dispersion == "ml" else 1e-7)


@pytest.mark.slow
def test_several_outputs_are_one_cluster_and_can_be_masked():
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(20, 3, 2)), rng.random((20, 3)) < 0.8
    mask[:, 0] = True
    y = x.sum(-1) + rng.normal(size=(20, 1)) + rng.normal(size=(20, 3))
    y[~mask] = np.nan
    model = Model(lambda w, inputs, offset: inputs["x"] @ w + offset, Gaussian())
    fit = fisher_scoring(model, np.zeros(2), Batch({"x": x}, y, mask, np.float64(0.1)), dispersion="pearson")
    ols = sm.OLS(y[mask] - 0.1, x[mask])
    clustered = ols.fit(cov_type="cluster", cov_kwds={"groups": mask.nonzero()[0], "use_correction": False})
    close(fit.params, clustered.params, 1e-13)
    close([fit.standard_errors, fit.sandwich_errors], [ols.fit().bse, clustered.bse])


def test_a_second_fit_does_not_compile(caplog):
    glm(Poisson(), [0, 1], [2, 6])
    with jax.log_compiles():
        glm(Poisson(), [0, 2], [3, 5])
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_fits_and_predictions_read_what_the_model_closes_over_at_each_call():
    _, x, y = regression()
    model, fits = Model(lambda w, x: x @ w + offset, Gaussian(1.0)), []
    for offset in (0.0, 5.0):
        fits.append(fisher_scoring(model, np.zeros(3), (x, y)))
        close(fits[-1].params, [0.5 - offset, 1, -0.5])
        close(fits[0].predict(x).value, y + offset)
