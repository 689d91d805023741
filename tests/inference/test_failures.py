"""Fits that fail, or all but fail, and what they say."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from natgrad import Model, fisher_scoring
from natgrad.likelihoods import (
    Bernoulli,
    Binomial,
    Gamma,
    Gaussian,
    Laplace,
    Poisson,
    StudentT,
    Weighted,
    from_distribution,
)
from tests.inference.regressions import close, decay, glm, regression

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.mark.parametrize(
    ("likelihood", "x", "y", "start"),
    [
        (Bernoulli(), [-2, -1, 1, 2], [0, 0, 1, 1], 0),
        (Bernoulli(), [-1, 0, 0, 1], [0, 0, 1, 1], 0),
        (Bernoulli(), [-1e-9, 0, 0, 1e-9], [0, 0, 1, 1], 0),
        (Bernoulli(), [4, 5, 5, 6], [0, 0, 1, 1], 0),
        (Bernoulli(), [0, 0, 1, 1], [0, 1, 1, 1], [0, 60]),
        (Bernoulli(), [0, 1, 2, 3], [1, 1, 1, 1], 0),
        (Binomial(1000), [0, 0, 1, 1], [300, 400, 1000, 1000], 0),
        (Poisson(), [0, 0, 1, 1], [3, 5, 0, 0], 0),
        (Poisson(), [0, 0, 1, 1], [0, 0, 3e6, 5e6], 0),
    ],
)
def test_separation_is_named_and_has_no_errors(likelihood, x, y, start):
    with pytest.warns(RuntimeWarning, match="separation"):
        fit = glm(likelihood, x, y, start=np.array(start))
    assert not fit.converged and np.isfinite(fit.params).all()
    assert np.isnan(fit.standard_errors).all() and np.isnan(fit.sandwich_errors).all()


@pytest.mark.slow
def test_separation_agrees_with_a_linear_program():
    verdicts = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = np.column_stack([np.ones(12), rng.integers(0, 3, 12), rng.normal(size=12)])
        y = rng.random(12) < 1 / (1 + np.exp(-x @ [-1, 1, 2]))
        signed = x * (2 * y[:, None] - 1)
        separated = optimize.linprog(-signed.sum(0), -signed, np.zeros(12), bounds=(-1, 1)).fun < -1e-7
        if separated:
            with pytest.warns(RuntimeWarning, match="separation"):
                assert not glm(Bernoulli(), x, y).converged
        else:
            assert glm(Bernoulli(), x, y).converged
        verdicts.append(separated)
    assert 5 < sum(verdicts) < 25


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", [Poisson(), Laplace()])
def test_collinear_columns_are_named_and_the_others_keep_their_errors(likelihood):
    rng, x, mean = regression()
    y = rng.poisson(np.exp(mean)) + rng.random(40) * isinstance(likelihood, Laplace)
    with pytest.warns(RuntimeWarning, match=r"rank 3 of 4.* params\[2\], params\[3\]\."):
        fit = glm(likelihood, np.column_stack([x, 1e6 * x[:, 2]]), y)
    full = glm(likelihood, x, y)
    assert not fit.converged
    close(fit.standard_errors, [*full.standard_errors[:2], np.nan, np.nan])
    close(fit.log_likelihood, full.log_likelihood)


@pytest.mark.slow
def test_a_stationary_point_that_is_no_maximum_and_a_short_run_are_flagged():
    circle = Model(lambda t, x: x * jnp.array([jnp.cos(t), jnp.sin(t)]), Gaussian())
    with pytest.warns(RuntimeWarning, match="saddle"):
        assert not fisher_scoring(circle, 0.0, (np.ones((1, 1)), np.array([[-1.0, 0.0]]))).converged
    with pytest.warns(RuntimeWarning, match="max_steps"):
        assert glm(Poisson(), [0, 1], [2, 6], max_steps=1).steps == 1


@pytest.mark.parametrize(
    ("likelihood", "x", "y", "options", "message"),
    [
        (Bernoulli(), [0, 1, 2, 3], [0, 2, 3, 1], {}, "support"),
        (Poisson(), [0, 1, 2, 3], [0, 2, -1, 1], {}, "support"),
        (Gamma(), [0, 1, 2, 3], [0, 2, 3, 1], {}, "support"),
        (Gaussian(), [0, 1, np.nan, 3], [0, 2, 3, 1], {}, "NaN"),
        (Gaussian(), [0, 1, 2, 3], [[0], [2], [3], [1]], {}, "shape"),
        (Gaussian(), [0, 1], [0, 2], {"dispersion": "pearson"}, "more observations"),
        (Poisson(), [0, 1], [1, 2], {"dispersion": "ml"}, "one of"),
        (Laplace(), [0, 1], [1, 2], {"dispersion": "pearson"}, "one of"),
        (StudentT(), [0, 1], [1, 2], {"dispersion": ("size",)}, "a tuple from"),
        (Poisson(), [0, 1], [1, 2], {"weight_kind": "analytic"}, "weight_kind"),
        (Poisson(), [0, 1], [1, 2], {"clusters": [1, 2, 3]}, "one label for each"),
        (Poisson(), [0, 1], [1, 2], {"clusters": ["a", "a"]}, "one cluster"),
        (Weighted(Poisson(), 2.0), [0, 1], [1, 2], {}, "weighted or smoothed"),
        (from_distribution(print, 0), [0, 1], [1, 2], {}, "no `root`"),
    ],
)
def test_bad_data_and_options_are_named(likelihood, x, y, options, message):
    with pytest.raises(ValueError, match=message):
        glm(likelihood, x, y, **options)


@pytest.mark.parametrize(
    "clusters",
    [
        ["a", "a", "b", "b", np.nan],
        ["a", "a", "b", "b", None],
        ["a", "a", "b", "b", ""],
        [1, 1, 2, 2, np.nan],
        np.array(["a", "a", "b", "b", np.nan]),
        np.array(["2020", "2020", "2021", "2021", "NaT"], "datetime64[Y]"),
        np.ma.masked_less([1, 1, 2, 2, -1], 0),
        pd.Series(["a", "a", "b", "b", None], dtype="string"),
        pd.Series([1, 1, 2, 2, None], dtype="Int64"),
        pd.Categorical(["a", "a", "b", "b", None]),
    ],
)
def test_a_missing_cluster_is_refused_with_its_row_unless_that_has_no_weight(clusters):
    data = Poisson(), [0, 1, 0, 1, 2], [1, 2, 2, 5, 7]
    with pytest.raises(ValueError, match=r"no cluster for row 4 \("):
        glm(*data, clusters=clusters)
    assert glm(*data, np.array([1, 1, 1, 1, 0]), clusters=clusters).clusters == 2


@pytest.mark.parametrize(
    ("apply", "params", "message"),
    [
        (lambda w, x: w * (x - x.mean()), 0.0, "couples"),
        (lambda w, x: (w * x).astype(jnp.float32), 0.0, "float64"),
        (lambda w, x: w * x, 0, "0.0, not 0"),
        (lambda w, x: w[0] * x, np.zeros(10**6), "1,000,000"),
    ],
)
def test_unfit_models_are_refused(apply, params, message):
    with pytest.raises(ValueError, match=message):
        fisher_scoring(Model(apply, Gaussian()), params, (np.array([1.0, 3.0]), np.array([0.0, 1.0])))


def hill(b, x):
    return b[0] + b[1] / (1 + (x / b[2]) ** b[3])


def dose_response(slope):
    x = np.repeat([0, 0.1, 0.3, 1, 3, 10], 5)
    return x, hill([1, 4, 0.8, slope], x) + 0.05 * np.random.default_rng(0).normal(size=30)


@pytest.mark.slow
def test_a_hessian_that_is_nan_costs_only_the_sandwich():
    x, y = dose_response(1.4)
    fit = fisher_scoring(Model(hill, Gaussian()), np.array([0, 3, 1, 1.5]), (x, y), dispersion="pearson")
    best, covariance = optimize.curve_fit(
        lambda x, *b: hill(b, x), x, y, [0, 3, 1, 1.5], xtol=1e-14, ftol=1e-14
    )
    close([fit.params, fit.standard_errors], [best, np.sqrt(np.diag(covariance))], 1e-6)
    assert fit.converged and "no sandwich" in fit.message and np.isnan(fit.sandwich_errors).all()


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0.7, 1.0, 1.5])
def test_rows_without_a_derivative_are_named_at_the_start_or_on_the_way(slope):
    with pytest.raises(ValueError, match=r"not finite in rows 0, 1, 2, 3, 4 \("):
        fisher_scoring(Model(hill, Gaussian()), np.array([0, 3, 1, slope]), dose_response(0.8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("curve", "x", "start", "truth"),
    [
        (
            lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
            1 / np.array([0.25, 0.5, 1, 2, 4, 6, 8, 10, 12, 14, 16]),
            [25, 39, 41.5, 39],
            [0.19, 0.19, 0.12, 0.14],
        ),
        (
            lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
            np.arange(50.0, 130, 5),
            [2.0, 400_000, 25_000],
            [0.0056, 6181, 345],
        ),
    ],
)
def test_damped_steps_arrive_from_a_far_start(curve, x, start, truth):
    """The models and the far starts of NIST's MGH09 and MGH10, on data made from a known answer."""
    with jax.enable_x64(True):
        model, data = Model(curve, Gaussian()), (x, np.asarray(curve(truth, x)))
    fit = fisher_scoring(model, np.array(start), data)
    assert fit.converged
    close(fit.params, truth)
    with pytest.warns(RuntimeWarning, match="within 5 steps"):
        assert not fisher_scoring(model, np.array(start), data, max_steps=5).converged


@pytest.mark.slow
def test_a_gaussian_fit_that_runs_off_is_not_called_separated():
    with pytest.warns(RuntimeWarning, match=r"plateau.* k "):
        fisher_scoring(
            Model(decay, Gaussian()), {"a": 1.0, "k": 2.0}, (np.arange(30.0), np.eye(30)[0] - 0.01)
        )


@pytest.mark.slow
def test_a_users_wrong_root_is_caught():
    wrong = type("Mine", (Poisson,), {"root": lambda *args: 1.15 * Poisson.root(*args)})
    with pytest.raises(ValueError, match="root disagrees"):
        glm(wrong(), [0, 1], [2, 6])


def test_an_integer_start_is_named():
    with pytest.warns(UserWarning, match=r"held fixed, not fitted: a\."):
        fit = fisher_scoring(
            Model(decay, Gaussian(1.0)), {"a": 1, "k": 0.0}, (np.ones(2), np.exp([-2.0, -2.0]))
        )
    close([fit.params["a"], fit.params["k"], fit.standard_errors["a"]], [1, 2, 0])
