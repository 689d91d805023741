"""`natural_gradient` and `scale_by_fisher` on objectives of several parts, against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad
from natgrad import Batch, Composite, Model
from natgrad.likelihoods import Categorical, Gaussian, Likelihood, SoftCategorical, Weighted
from tests import oracle
from tests.oracle import flatten
from tests.training import train


def heads(p, x):
    hidden = jnp.tanh(x @ p["trunk"])
    return {"label": hidden @ p["label"], "box": hidden @ p["box"]}, hidden


def problem(rows=6):
    """Two heads with an aux, a term with soft targets and rows of its own, and a term with no weight."""
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(3, 3)) / 2 for name in ("trunk", "label", "box")}
    both = Model(heads, {"label": Categorical(smoothing=0.1), "box": Weighted(Gaussian(), 0.3)}, has_aux=True)
    soft = Model(lambda p, x: heads(p, x)[0]["label"], SoftCategorical())
    x = rng.normal(size=(rows, 3))
    data = {
        "both": Batch(x, {"label": x.argmax(1), "box": x}, {"label": np.arange(1.0, rows + 1), "box": None}),
        "soft": Batch(rng.normal(size=(1, 3)), np.array([[0.7, 0.2, 0.1]])),
    }
    counted = Composite({"both": both, "soft": soft})
    idle = Batch(np.full((1, 3), np.nan), data["soft"].targets, np.zeros(1))
    model = Composite({**counted.terms, "idle": soft})
    return model, params, data | {"idle": idle}, oracle.fisher(counted, params, data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "products"), [(6, 2**38), (2, 2**38), (2, 0)], ids=["parameters", "samples", "cg"]
)
def test_the_exact_direction_inverts_the_sum_of_the_parts(rows, products, monkeypatch):
    monkeypatch.setattr("natgrad.optimizer.gram.MAX_PRODUCTS", products)
    model, params, data, fisher = problem(rows)
    tx = natgrad.scale_by_fisher(model, data, structure="dense", damping=0.01)
    direction, _ = tx.update(params, tx.init(params), params, batch=data)
    expected = np.linalg.solve(fisher + 0.01 * np.eye(27), flatten(params))
    np.testing.assert_allclose(flatten(direction), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["diagonal", "kfac", "ekfac"])
def test_the_step_minimises_the_model_of_all_parts_under_a_partition(structure):
    model, params, data, fisher = problem()
    natural = natgrad.natural_gradient(model, data, structure=structure, damping=5.0, like=params)
    labels = {"trunk": "natural", "label": "natural", "box": "frozen"}
    tx = optax.partition({"natural": natural, "frozen": optax.set_to_zero()}, labels)
    grads = jax.jit(jax.grad(model.loss))(params, data)
    updates, state = tx.update(grads, tx.init(params), params, batch=data, all_params=params)
    step, report = flatten(updates), natgrad.diagnostics(state)
    assert report.kl == pytest.approx(step @ fisher @ step / 2) and report.kl > 0
    assert -flatten(grads) @ step == pytest.approx(step @ fisher @ step + 5 * step @ step)


class Rootless(Likelihood):
    """A normal distribution, from its mean and the logarithm of its scale."""

    event_ndim, output_units = 1, "mixed"

    def log_prob(self, outputs, targets):
        return jax.scipy.stats.norm.logpdf(targets, outputs[..., 0], jnp.exp(outputs[..., 1]))

    def sample(self, key, outputs):
        return outputs[..., 0] + jnp.exp(outputs[..., 1]) * jax.random.normal(key, outputs.shape[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["kfac", "dense"])
def test_a_likelihood_with_no_root_reaches_its_maximum(structure):
    y = 3 + np.random.default_rng(0).normal(size=20) / 2
    model, batch = Model(lambda w, x: x @ w, Rootless()), Batch(np.ones((20, 1)), y)
    tx = natgrad.natural_gradient(model, batch, structure=structure)
    w = train(model, tx, jnp.zeros((1, 2)), batch, 60)[0]
    np.testing.assert_allclose(w[0], [y.mean(), np.log(y.std())], atol=1e-6)


@pytest.mark.slow
def test_a_likelihood_with_no_root_is_preconditioned_by_its_fisher():
    model, batch = Model(lambda w, x: x * w[None], Rootless()), Batch(np.ones((2000, 1)))
    tx, w = natgrad.scale_by_fisher(model, batch, structure="dense", damping=0.0), np.array([3, np.log(0.5)])
    np.testing.assert_allclose(
        tx.update(np.ones(2), tx.init(w), w, batch=batch)[0], [1 / 4, 1 / 2], rtol=0.05
    )
