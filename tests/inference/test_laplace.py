import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

from natgrad import Model, fisher, posterior
from natgrad.likelihoods import Categorical, Gaussian
from natgrad.operators import Diagonal

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 3))
Y = X @ [1.0, -2.0, 0.5] + 0.5 * RNG.normal(size=20)
LINEAR = Model(lambda w, x: x @ w, Gaussian(0.5))
NETWORK = Model(lambda p, x, gain: gain * jnp.tanh(x @ p["w1"]) @ p["w2"], Categorical())
PARAMS = {"w1": RNG.normal(size=(3, 2)), "w2": RNG.normal(size=(2, 3))}


def regression(tau, x=X, y=Y):
    mode = np.linalg.solve(4 * x.T @ x + tau * np.eye(3), 4 * x.T @ y)
    return posterior(fisher(LINEAR, mode, (x, y), structure="dense"), mode, prior_precision=tau)


def evidence(tau):
    return stats.multivariate_normal(cov=X @ X.T / tau + np.eye(20) / 4).logpdf(Y)


def test_it_is_exact_for_bayesian_linear_regression():
    belief, new = regression(2.0), X[:4] + 1
    kernel, cross = X @ X.T / 2 + np.eye(20) / 4, new @ X.T / 2  # the same model as a Gaussian process
    mean, variance = belief.predict(LINEAR, new)
    np.testing.assert_allclose(mean, cross @ np.linalg.solve(kernel, Y))
    np.testing.assert_allclose(variance, np.diag(new @ new.T / 2 - cross @ np.linalg.solve(kernel, cross.T)))
    assert belief.log_evidence(LINEAR.loss(belief.mean, (X, Y))) == pytest.approx(evidence(2.0), rel=1e-12)


def test_refitting_under_the_fitted_prior_reaches_the_best_evidence():
    tau = 100.0
    for _ in range(6):
        tau = regression(tau).fit_prior().prior_precision
    best = optimize.minimize_scalar(lambda log_tau: -evidence(np.exp(log_tau)))
    assert tau == pytest.approx(np.exp(best.x), rel=1e-5)


@pytest.mark.parametrize("structure", ["dense", "diagonal", "kfac", "ekfac"])
def test_every_structure_agrees_with_its_dense_matrix(structure):
    operator = fisher(NETWORK, PARAMS, (X, None, None, 1.5), structure=structure)
    belief = posterior(operator, PARAMS, prior_precision=0.7, count=50)
    theta, unravel = ravel_pytree(PARAMS)
    information = 50 * np.asarray(operator.to_dense())
    precision = information + 0.7 * np.eye(12)

    jacobian = jax.jit(jax.jacobian(lambda t: NETWORK.apply(unravel(t), X, 1.5)))(theta)
    expected = np.einsum("nkp,pq,nkq->nk", jacobian, np.linalg.inv(precision), jacobian)
    np.testing.assert_allclose(belief.predict(NETWORK, X, context=1.5)[1], expected)

    draw = jax.jit(jax.vmap(lambda key: ravel_pytree(belief.sample(key))[0]))
    white = np.asarray(draw(jax.random.split(jax.random.key(0), 4000)) - theta) @ np.linalg.cholesky(
        precision
    )
    np.testing.assert_allclose(white.T @ white / 4000, np.eye(12), atol=0.08)

    tau, values = belief.fit_prior().prior_precision, np.linalg.eigvalsh(information)
    assert tau * (theta @ theta) == pytest.approx(np.sum(values / (values + tau)), rel=1e-5)
    assert belief.to_ewc(count=8)(unravel(theta + 1)) == pytest.approx(precision.sum() / 2 / 8)


def test_the_penalty_makes_learning_in_two_parts_equal_learning_at_once():
    penalty = regression(2.0, X[:12], Y[:12]).to_ewc(count=8)
    gradient = jax.grad(lambda w: LINEAR.loss(w, (X[12:], Y[12:])) + penalty(w))(regression(2.0).mean)
    np.testing.assert_allclose(gradient, 0, atol=1e-12)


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
