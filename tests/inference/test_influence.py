import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import natgrad
from natgrad import Batch, Model
from natgrad.likelihoods import Bernoulli, Gaussian
from natgrad.operators import Diagonal
from natgrad.tracing.interpreter import equations
from tests import mixed

PARAMS, TRAIN = mixed.params(), mixed.batch()
X = np.random.default_rng(0).normal(size=(4, 3))
LINEAR, W, IDENTITY = Model(lambda w, x: x @ w, Gaussian()), np.ones(3), Diagonal.of(np.ones(3))


@functools.cache
def gradients(seed):
    def of(x, y):
        return ravel_pytree(jax.grad(mixed.MODEL.loss)(PARAMS, (x[None], y[None])))[0]

    return np.asarray(jax.jit(jax.vmap(of))(*mixed.batch(seed)[:2]))


def dense_formula(fisher, seed):
    return gradients(seed) @ np.linalg.solve(fisher.to_dense() + 0.01 * np.eye(25), gradients(0).T)


@pytest.mark.slow
@pytest.mark.parametrize("structure", [*mixed.STRUCTURES, "implicit"])
def test_self_influence_is_the_dense_formula(structure):
    scores = natgrad.self_influence(mixed.MODEL, PARAMS, mixed.fisher(structure), TRAIN, damping=0.01)
    np.testing.assert_allclose(scores, np.diag(dense_formula(mixed.fisher(structure), 0)), rtol=1e-8)


@pytest.mark.slow
def test_influence_is_the_dense_formula_on_a_stream():
    fisher, queries = mixed.fisher("ekfac"), [mixed.batch(1), mixed.batch(0)]
    scores = natgrad.influence(mixed.MODEL, PARAMS, fisher, iter([TRAIN] * 3), queries, damping=0.01)
    np.testing.assert_allclose(scores, np.tile(np.vstack([dense_formula(fisher, s) for s in (1, 0)]), 3))


@pytest.mark.slow
def test_several_likelihoods_weights_and_a_composites_terms():
    heads = Model(lambda w, x: ({"a": x @ w, "b": 2 * x @ w}, 0), {"a": Gaussian(), "b": Bernoulli()}, True)
    x, weights = np.where([[1], [1], [1], [0]], X, np.nan), np.array([1.0, 2.0, 0.5, 0.0])
    data = {
        "heads": Batch(x, {"a": np.zeros(4), "b": np.ones(4)}, weights),
        "line": Batch(X[:2], np.zeros(2)),
    }
    model, f = natgrad.Composite({"heads": heads, "line": LINEAR}), X @ W
    g = {"heads": (weights * (f - 2 / (1 + np.exp(2 * f))))[:, None] * X, "line": (f[:, None] * X)[:2]}
    scores = natgrad.influence(model, W, IDENTITY, data, data, damping=1.0)
    own = natgrad.self_influence(model, W, IDENTITY, data, damping=1.0)
    np.testing.assert_allclose(scores["line"]["heads"], g["line"] @ g["heads"].T / 2)
    np.testing.assert_allclose(own["heads"], (g["heads"] ** 2).sum(1) / 2)


def test_no_gradient_is_built_for_an_unshared_layer_or_a_table():
    model = Model(lambda p, x: jnp.tanh(p["table"][x].sum(1)) @ p["w"], Gaussian())
    params = {"table": np.ones((17, 11)), "w": np.ones((11, 13))}
    batch = Batch(np.zeros((7, 2), int), np.zeros((7, 13)))

    def scores(batch):
        return natgrad.self_influence(model, params, Diagonal.of(params), batch, damping=1.0)

    used = jax.interpreters.partial_eval.dce_jaxpr(jax.make_jaxpr(scores)(batch).jaxpr, [True])[0]
    sizes = {np.prod(v.aval.shape) for eqn in equations(used) for v in eqn.outvars}
    assert 7 * 13 in sizes and max(sizes) < 7 * 11 * 13


@pytest.mark.parametrize(
    ("model", "data", "damping", "message"),
    [
        (LINEAR, Batch(X), 1.0, "needs targets"),
        (LINEAR, (X, np.full(4, np.nan)), 1.0, "support"),
        (LINEAR, (X, np.zeros(4)), 0.0, "singular"),
        (LINEAR, [], 1.0, "empty"),
        (Model(lambda w, x: (x - x.mean(0)) @ w, Gaussian()), (X, np.zeros(4)), 1.0, "couples"),
    ],
)
def test_misuse_is_named(model, data, damping, message):
    with pytest.raises(ValueError, match=message):
        natgrad.self_influence(model, W, 0 * IDENTITY, data, damping=damping)


def test_it_reads_what_the_model_closes_over_at_each_call():
    model = Model(lambda w, x: x @ w + offset, Gaussian())
    for offset in (0.0, 5.0):
        scores = natgrad.self_influence(model, W, IDENTITY, (X, np.zeros(4)), damping=0.0)
        np.testing.assert_allclose(scores, (X @ W + offset) ** 2 * (X**2).sum(1))
