"""`standard_errors` and `rms_residual`, against the textbook's formulas."""

import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad import Batch, Composite, Model
from natgrad.likelihoods import Categorical, Gaussian

LINEAR = Model(lambda w, x: x @ w, Gaussian())


def ordinary(x, y):
    """The least-squares fit, and its standard errors."""
    w = np.linalg.lstsq(x, y, rcond=None)[0]
    variance = np.sum((y - x @ w) ** 2) / (len(x) - x.shape[1])
    return w, np.sqrt(variance * np.diag(np.linalg.inv(x.T @ x)))


def data(rows=12):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 3)) * np.array([1, 1e4, 1e-3]), rng.normal(size=rows)


def test_weighted_least_squares_with_padding():
    (x, y), weights = data(), np.arange(12.0)
    w, expected = ordinary((x * weights[:, None] ** 0.5)[1:], (y * weights**0.5)[1:])
    np.testing.assert_allclose(natgrad.standard_errors(LINEAR, w, Batch(x, y, weights)), expected, rtol=1e-9)


def test_an_exact_term_is_a_constraint_however_many_rows_it_has():
    """The constraint w₀ = w₂ leaves the fit of y to x₀ + x₂ and x₁."""
    (x, y), model = data(), Composite({"data": LINEAR, "law": Model(LINEAR.apply, Gaussian(1e-5))})
    (shared, other), errors = ordinary(np.c_[x[:, 0] + x[:, 2], x[:, 1]], y)
    batch = {"data": (x, y), "law": (np.tile([1.0, 0, -1], (500, 1)), np.zeros(500))}
    found = natgrad.standard_errors(model, np.array([shared, other, shared]), batch)
    np.testing.assert_allclose(found, errors[[0, 1, 0]], rtol=1e-6)


def test_redundant_parameters_are_undetermined_and_leave_the_others_errors_alone():
    (x, y), model = data(), Model(lambda p, x: x @ jnp.append(p["w"], p["a"] + p["b"]), Gaussian())
    w, expected = ordinary(x, y)
    errors = natgrad.standard_errors(model, {"w": w[:2], "a": w[2], "b": 0.0, "unused": 1.0}, (x, y))
    np.testing.assert_allclose(errors.pop("w"), expected[:2], rtol=1e-9)
    assert list(errors.values()) == [np.inf] * 3


def test_what_has_no_standard_errors_is_refused():
    with pytest.raises(ValueError, match="fit every row exactly"):
        natgrad.standard_errors(LINEAR, np.zeros(3), data(3))
    with pytest.raises(TypeError, match="fisher_scoring"):
        natgrad.standard_errors(Model(LINEAR.apply, Categorical()), np.eye(3), (np.eye(3), np.arange(3)))


def test_the_residual_shows_what_the_loss_hides():
    model, w = Composite({"a": LINEAR, "b": Model(LINEAR.apply, Gaussian(5.0))}), 1e-12 * np.eye(2)
    x = np.array([[3.0, 4], [np.nan, 0], [1, 1]])
    batch = {"a": Batch(x, np.zeros((3, 2)), np.array([1.0, 0, 3])), "b": Batch(x[:1], np.zeros((1, 2)))}
    assert model.loss(w, batch) == model.loss(0 * w, batch)
    expected = {"a": 1e-12 * (31 / 8) ** 0.5, "b": 1e-12 * 12.5**0.5}
    assert model.rms_residual(w, batch) == pytest.approx(expected, rel=1e-12, abs=0)
    with pytest.raises(ValueError, match="read `loss`"):
        Model(LINEAR.apply, Categorical()).rms_residual(w, (x[:1], np.zeros(1, int)))


def test_each_output_has_its_own_noise_and_a_point_that_is_no_minimum_warns():
    y = np.random.default_rng(0).normal(size=(20, 2)) * np.array([0.01, 1])
    batch = np.ones((20, 1)), y
    errors = natgrad.standard_errors(LINEAR, y.mean(0, keepdims=True), batch)
    np.testing.assert_allclose(errors[0], y.std(0, ddof=1) / 20**0.5)
    with pytest.warns(RuntimeWarning, match="not to minimise"):
        natgrad.standard_errors(LINEAR, np.full((1, 2), 5.0), batch)


@pytest.mark.parametrize("leak", [0, 1e-7], ids=["exactly", "nearly"])
def test_an_error_cannot_rest_on_a_term_too_short_to_show_its_noise(leak):
    """A law ties w₀ to w₁, one observation gives both, and twelve others give w₂."""
    (_, y), model = data(), Composite(dict.fromkeys(("law", "single", "others"), LINEAR))
    law = np.tile([1.0, -1, 0], (12, 1)) + leak * y[:, None] * np.array([[1, 0, 0]])
    batch = {
        "law": (law, 1e-8 * y[::-1]),
        "single": (np.eye(3)[:1], np.full(1, 1e-3)),
        "others": (np.tile([0.0, 0, 1], (12, 1)), y),
    }
    w = np.array([1e-3, 1e-3, y.mean()])
    error = y.std(ddof=1) / 12**0.5
    np.testing.assert_allclose(natgrad.standard_errors(model, w, batch), [np.inf, np.inf, error])
    batch["single"] = tuple(x.repeat(2, 0) for x in batch["single"])  # which shows that it is exact
    np.testing.assert_allclose(natgrad.standard_errors(model, w, batch), [0, 0, error], atol=1e-7)
