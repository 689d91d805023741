import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize, special, stats

from natgrad import Model, fisher, posterior
from natgrad.likelihoods import Bernoulli, Categorical, Gaussian
from natgrad.operators import Diagonal
from tests import mixed
from tests.oracle import flatten, per_entry
from tests.promotion import free_promotion

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 3))
Y = X @ [1.0, -2.0, 0.5] + 0.5 * RNG.normal(size=20)
LINEAR = Model(lambda w, x: x @ w, Gaussian(0.5))


def regression(tau, x=X, y=Y):
    mode = np.linalg.solve(4 * x.T @ x + tau * np.eye(3), 4 * x.T @ y)
    return posterior(fisher(LINEAR, mode, (x, y), structure="dense"), mode, prior_precision=tau)


def evidence(tau):
    return stats.multivariate_normal(cov=X @ X.T / tau + np.eye(20) / 4).logpdf(Y)


@pytest.mark.slow
def test_it_is_exact_for_bayesian_linear_regression():
    belief, new = regression(2.0), X[:4] + 1
    kernel, cross = X @ X.T / 2 + np.eye(20) / 4, new @ X.T / 2  # the same model as a Gaussian process
    mean, variance = belief.predict(LINEAR, new)
    np.testing.assert_allclose(mean, cross @ np.linalg.solve(kernel, Y))
    np.testing.assert_allclose(variance, np.diag(new @ new.T / 2 - cross @ np.linalg.solve(kernel, cross.T)))
    assert belief.log_evidence(LINEAR.loss(belief.mean, (X, Y))) == pytest.approx(evidence(2.0), rel=1e-12)


@pytest.mark.slow
def test_refitting_under_the_fitted_prior_reaches_the_best_evidence():
    tau = 100.0
    for _ in range(6):
        tau = regression(tau).fit_prior().prior_precision
    best = optimize.minimize_scalar(lambda log_tau: -evidence(np.exp(log_tau)))
    assert tau == pytest.approx(np.exp(best.x), rel=1e-5)


PARAMS, TOKENS = mixed.params(), mixed.batch().inputs
THETA, UNRAVEL = ravel_pytree(PARAMS)
PRIOR = {"gain": None, "head": {"b": 0.2, "w": 3.0}, "shared": {"b": 5.0, "w": 0.7}, "table": 1.5}
TAUS = per_entry(PARAMS, [np.inf, 0.2, 3.0, 5.0, 0.7, 1.5])
FREE = np.isfinite(TAUS)


@functools.cache
@free_promotion()
def jacobian():
    return np.asarray(jax.jit(jax.jacobian(lambda t: mixed.apply(UNRAVEL(t), TOKENS)))(THETA))[..., FREE]


def layered(structure):
    """A posterior with a prior for each leaf and one leaf held, its nF, and its outputs' covariance."""
    operator = mixed.fisher(structure)
    information = 50 * np.asarray(operator.to_dense())[FREE][:, FREE]
    covariance = jacobian() @ np.linalg.solve(information + np.diag(TAUS[FREE]), jacobian().mT)
    belief = posterior(operator, PARAMS, prior_precision=PRIOR, prior_mean=mixed.params(1), count=50)
    return belief, information, covariance


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["dense", "diagonal", "kfac"])
def test_every_structure_agrees_with_its_dense_matrix(structure):
    belief, information, covariance = layered(structure)
    precision, offset = information + np.diag(TAUS[FREE]), (THETA - flatten(mixed.params(1)))[FREE]
    np.testing.assert_allclose(belief.predict(mixed.MODEL, TOKENS, covariance=True)[1], covariance)

    draw = jax.jit(jax.vmap(lambda key: ravel_pytree(belief.sample(key))[0]))
    noise = np.asarray(draw(jax.random.split(jax.random.key(0), 8000)) - THETA[None])
    white = noise[:, FREE] @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.T @ white / 8000, np.eye(23), atol=0.06)
    assert not noise[:, ~FREE].any()

    log_det = np.linalg.slogdet(precision / TAUS[FREE])[1]
    assert belief.log_evidence(0.3) == pytest.approx(-50 * 0.3 - (TAUS[FREE] @ offset**2 + log_det) / 2)
    taus = per_entry(PARAMS, [np.inf, *jax.tree.leaves(belief.fit_prior().prior_precision)])[FREE]
    determined = np.diag(np.linalg.solve(information + np.diag(taus), information))
    for tau in np.unique(taus[taus > 1e-9]):
        assert tau * (offset**2)[taus == tau].sum() == pytest.approx(determined[taus == tau].sum(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.free_promotion  # the test calls the model itself
def test_class_probabilities_of_a_network_are_the_monte_carlo_average():
    belief, _, covariance = layered("kfac")
    logits = np.asarray(mixed.apply(PARAMS, TOKENS))
    draws = [RNG.multivariate_normal(*pair, 100_000) for pair in zip(logits, covariance, strict=True)]
    for options in {}, {"method": "sampled", "key": jax.random.key(1), "samples": 1000}:
        actual = belief.predict_probabilities(mixed.MODEL, TOKENS, **options)
        np.testing.assert_allclose(actual, special.softmax(draws, 2).mean(1), atol=0.005)


# Each row of the inputs holds the logits, and then their derivative in each parameter.
LOGITS = Model(lambda w, x: x[..., 0] + x[..., 1:] @ w, Categorical())


def standard_normal(size, tau=1.0):
    return posterior(Diagonal.of(jnp.zeros(size)), jnp.zeros(size), prior_precision=tau)


@pytest.mark.float32
@pytest.mark.parametrize("options", [{}, {"method": "probit"}])
def test_uncertainty_that_the_logits_share_changes_no_probability(options):
    logits, own = np.array([3.0, 0.0, -1.0, -np.inf, -np.inf]), 0.5 * np.eye(5)
    x = np.stack([np.column_stack([logits, own, np.full(5, shared)]) for shared in (0, 10, 1e4)])
    expected = special.softmax(logits + np.random.default_rng(0).normal(size=(100_000, 5)) @ own, 1).mean(0)
    actual = standard_normal(6).predict_probabilities(LOGITS, x, **options)
    np.testing.assert_allclose(actual, [expected] * 3, atol=0.01)


@pytest.mark.slow
@pytest.mark.float32
def test_class_probabilities_hold_for_large_and_correlated_uncertainty_at_each_token():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 2, 10, 7)) * np.array([1, 5, 30])[:, None, None, None]
    draws = x[..., :1] + x[..., 1:] @ rng.normal(size=(6, 50_000))
    actual = standard_normal(6).predict_probabilities(LOGITS, x)
    np.testing.assert_allclose(actual, special.softmax(draws, 2).mean(3), atol=0.02)


@pytest.mark.slow
def test_the_probability_of_a_success():
    model, x = Model(LOGITS.apply, Bernoulli()), np.array([[[2.0, 3.0], [-1.0, 0.0]]])
    expected = stats.norm(2, 3).expect(special.expit), special.expit(-1)
    np.testing.assert_allclose(standard_normal(1).predict_probabilities(model, x)[0], expected, atol=1e-3)
    probit = standard_normal(1).predict_probabilities(model, x, method="probit")
    np.testing.assert_allclose(probit, special.expit(x[..., 0] / np.sqrt(1 + np.pi / 8 * x[..., 1] ** 2)))


@pytest.mark.slow
def test_class_probabilities_have_a_gradient_in_the_prior():
    x = np.column_stack([[2.0, 0, -1, 1], np.eye(4)])[None]  # whose covariance has repeated eigenvalues

    @jax.jit
    def probability(tau):
        return standard_normal(4, tau).predict_probabilities(LOGITS, x)[0, 0]

    slope = (probability(1 + 1e-3) - probability(1 - 1e-3)) / 2e-3
    assert jax.grad(probability)(1.0) == pytest.approx(slope, rel=1e-3)


@pytest.mark.float32
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_draws_around_a_half_precision_weight_keep_their_spread(dtype):
    belief = posterior(Diagonal.of(jnp.zeros(4000)), jnp.ones(4000, dtype), prior_precision=1e6)
    draw = belief.sample(jax.random.key(0))
    assert draw.dtype == np.float32 and np.std(draw) == pytest.approx(1e-3, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "traced"), [(False, "everything"), (True, "everything"), (False, "inputs")])
def test_an_implicit_fisher_predicts_under_jit(x64, traced):
    """A mean that is not traced stays in float64, even though x64 is off."""

    def belief(w, x):
        return posterior(fisher(LINEAR, w, (x,), structure="implicit"), w, prior_precision=2.0)

    with jax.enable_x64(x64):
        if traced == "inputs":
            actual = jax.jit(functools.partial(belief(np.ones(3), X).predict, LINEAR))(X)[1]
        else:
            actual = jax.jit(lambda w, x: belief(w, x).predict(LINEAR, x))(np.ones(3), X)[1]
    expected = np.diag(X @ np.linalg.solve(4 * X.T @ X + 2 * np.eye(3), X.T))
    np.testing.assert_allclose(actual, expected, rtol=1e-10 if x64 else 1e-4)


@pytest.mark.slow
def test_the_last_layer_alone_is_the_model_with_its_body_as_context():
    prior = dict.fromkeys(PARAMS) | {"head": 2.0}
    held = posterior(mixed.fisher("kfac"), PARAMS, prior_precision=prior).predict(mixed.MODEL, TOKENS)
    head = Model(lambda head, x, body: mixed.apply(body | {"head": head}, x), Categorical())
    operator = fisher(head, PARAMS["head"], (TOKENS, None, None, PARAMS), structure="kfac")
    belief = posterior(operator, PARAMS["head"], prior_precision=2.0)
    np.testing.assert_allclose(held, belief.predict(head, TOKENS, context=PARAMS))


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_the_evidence_has_gradients_in_the_prior_and_the_noise(structure):
    """Two outputs make eigenvalues repeat, where those of eigenvectors have none."""
    model = Model(lambda p, x: x @ p["w"] + p["b"], Gaussian())
    y, design = np.column_stack([Y, Y[::-1]]), np.column_stack([X, np.ones(20)])
    point, taus = np.log([0.5, 2.0, 0.3]), np.array([2.0, 2.0, 2.0, 0.3])
    mode = np.linalg.solve(4 * design.T @ design + np.diag(taus), 4 * design.T @ y)
    params = {"w": mode[:3], "b": mode[3]}
    unit = fisher(model, params, (X, y), structure=structure)

    def ours(logs):
        scale, w, b = jnp.exp(logs)
        belief = posterior(scale**-2 * unit, params, prior_precision={"w": w, "b": b})
        return belief.log_evidence(Model(model.apply, Gaussian(scale)).loss(params, (X, y)))

    def exact(logs):
        scale, w, b = np.exp(logs)
        return stats.multivariate_normal(cov=X @ X.T / w + 1 / b + scale**2 * np.eye(20)).logpdf(y.T).sum()

    value, slopes = jax.jit(jax.value_and_grad(ours))(point)
    np.testing.assert_allclose(value, exact(point))
    np.testing.assert_allclose(
        slopes, [(exact(point + h) - exact(point - h)) / 2e-5 for h in 1e-5 * np.eye(3)], 1e-6
    )


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_in_float32_the_variances_are_right_or_it_warns(structure):
    rng, model, warned = np.random.default_rng(0), Model(LINEAR.apply, Gaussian(0.01)), []
    for spread in 10 ** np.arange(-4, -0.9, 0.25):
        x = np.float32(rng.normal(size=(2000, 1)) + spread * rng.normal(size=(2000, 5)))
        operator = fisher(model, np.ones(5, np.float32), (x,), structure=structure)
        with warnings.catch_warnings(record=True, action="always") as caught:
            belief = posterior(operator, np.ones(5, np.float32))
        warned.append(any("float64" in str(warning.message) for warning in caught))
        if not warned[-1]:
            expected = np.diag(np.linalg.inv(np.float64(x).T @ x / 1e-4 + np.eye(5)))
            np.testing.assert_allclose(belief.predict(model, np.eye(5))[1], expected, rtol=0.1)
    assert warned[0] and not any(warned[-5:])


@pytest.mark.slow
def test_the_penalty_makes_learning_in_two_parts_equal_learning_at_once():
    penalty = regression(2.0, X[:12], Y[:12]).to_ewc(count=8)
    gradient = jax.grad(lambda w: LINEAR.loss(w, (X[12:], Y[12:])) + penalty(w))(regression(2.0).mean)
    np.testing.assert_allclose(gradient, 0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.float32
def test_a_float64_mean_stays_float64_and_integers_stay_fixed():
    params = {"w": np.array([1 + 1e-12]), "index": np.int32(3)}
    belief = posterior(Diagonal.of({"w": np.array([2.0**100]), "index": 0.0}), params)
    mean, variance = belief.predict(Model(lambda p, x: x @ p["w"], Gaussian()), np.ones((1, 1)))
    draw = belief.sample(jax.random.key(0))
    np.testing.assert_allclose(
        [mean, draw["w"], variance], [[1 + 1e-12], [1 + 1e-12], [2.0**-100]], rtol=1e-14
    )
    assert draw["index"] == 3
    assert belief.log_evidence(0.0) == pytest.approx(-(1 + 100 * np.log(2)) / 2, rel=1e-12)


@pytest.mark.parametrize(
    "total",
    [sum, lambda parts: sum(parts) * 0.1, lambda parts: functools.reduce(lambda a, b: a.merge(b), parts)],
)
def test_a_sum_of_fishers_needs_its_count(total):
    model, w = Model(LINEAR.apply, Gaussian()), np.zeros(1)
    parts = [fisher(model, w, (np.ones((10, 1)),), structure="dense")] * 10
    with pytest.raises(ValueError, match="sum of several means"):
        posterior(total(parts), w)
    belief = posterior(sum(F.count * F for F in parts), w, prior_precision=0.0, count=1)
    assert belief.predict(model, np.ones((1, 1)))[1] == pytest.approx(0.01)


def test_predictions_read_what_the_model_closes_over_at_each_call():
    model = Model(lambda w, x: gain * x @ w, Gaussian())
    for gain in (1.0, 3.0):
        np.testing.assert_allclose(standard_normal(3).predict(model, X)[1], gain**2 * (X**2).sum(1))


@pytest.mark.slow
def test_misuse_is_named():
    ones = Diagonal.of(np.ones(3))
    with pytest.raises(TypeError, match="dense"):
        posterior(ones + regression(1.0).information, np.ones(3))
    with pytest.raises(ValueError, match="prior_precision"):
        posterior(ones, np.ones(3), prior_precision=-1.0)
    with pytest.raises(ValueError, match="shape"):
        posterior(ones, np.ones(4))
    with pytest.raises(ValueError, match="prior_precision"):
        posterior(ones, np.ones(3), prior_precision=0.0).log_evidence(1.0)
    with pytest.raises(ValueError, match="No prior precision is best"):
        posterior(ones, np.zeros(3)).fit_prior()
    with pytest.raises(ValueError, match="singular"):
        posterior(0 * ones, np.ones(3), prior_precision=0.0).predict(LINEAR, X)
    with pytest.raises(ValueError, match="couples"):
        posterior(ones, np.ones(3)).predict(Model(lambda w, x: (x - x.mean(0)) @ w, Gaussian()), X)
    with pytest.raises(ValueError, match="not logits"):
        posterior(ones, np.ones(3)).predict_probabilities(LINEAR, X)
    for prior, message in [({"head": 1.0}, "shaped like params"), (PRIOR | {"table": 0.0}, "table.*above 0")]:
        with pytest.raises(ValueError, match=message):
            posterior(mixed.fisher("kfac"), PARAMS, prior_precision=prior)
    with pytest.raises(ValueError, match="both fixed or neither"):
        posterior(
            mixed.fisher("kfac"), PARAMS, prior_precision=PRIOR | {"head": {"w": 1.0, "b": None}}
        ).log_evidence(0)
