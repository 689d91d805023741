import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import natgrad
from natgrad import Batch, Model
from natgrad.likelihoods import Bernoulli, Categorical, Gaussian, Poisson

CLASSIFIER = Model(lambda w, x: x @ w, Categorical())
W, X = np.arange(6.0).reshape(2, 3) / 5, np.array([[1.0, -1.0], [0.5, 2.0]])


@pytest.mark.slow
def test_row_weights_sum_within_an_example_and_token_weights_average_over_tokens():
    x, y = np.stack([X, 2 * X]), np.array([[0, 2], [1, 1]])
    terms = -np.take_along_axis(special.log_softmax(x @ W, -1), y[..., None], -1)[..., 0]
    assert CLASSIFIER.loss(W, (x, y)) == pytest.approx(terms.sum() / 2)
    assert CLASSIFIER.loss(W, (x, y, np.array([1, 3]))) == pytest.approx(terms.sum(1) @ [1, 3] / 4)
    mask = np.array([[True, False], [True, True]])
    assert CLASSIFIER.loss(W, (x, y, mask)) == pytest.approx(terms[mask].mean())


def test_a_row_of_weight_zero_reaches_neither_loss_nor_gradient():
    model = Model(lambda w, x: jnp.log(x**2) @ w, Categorical())  # zeros would be outside its domain
    padded = Batch(np.vstack([[np.nan, 0], X]), np.array([-7, 0, 2]), np.array([0.0, 1, 1]))
    both = jax.jit(jax.value_and_grad(model.loss))
    for actual, expected in zip(both(W, padded), both(W, (X, np.array([0, 2]))), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("compile", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("filling", [0.0, np.nan])
def test_a_batch_of_padding_has_no_loss_and_no_gradient(compile, filling):
    model = Model(lambda w, x: jnp.log(x**2) @ w, Categorical())  # zeros are outside its domain
    padding, real = Batch(np.full((2, 2), filling), np.array([-1, 9]), np.zeros(2)), (X, np.array([0, 2]))
    both = natgrad.Composite({"a": model, "b": model})

    def kl(w, batch):
        return natgrad.kl(model, w, 2 * w, batch)

    for function, batch in [(model.loss, padding), (kl, padding), (both.loss, {"a": padding, "b": padding})]:
        value, gradient = compile(jax.value_and_grad(function))(W, batch)
        assert value == 0 and (gradient == 0).all()
    np.testing.assert_allclose(
        compile(jax.grad(both.loss))(W, {"a": padding, "b": real}), jax.grad(model.loss)(W, real)
    )


def test_padding_alone_has_no_fisher():
    padding = Batch(X, weights=np.zeros(2))
    with pytest.raises(ValueError, match="weights are zero"):
        natgrad.fisher(CLASSIFIER, W, padding)
    assert np.isnan(jax.jit(lambda batch: natgrad.fisher(CLASSIFIER, W, batch).trace())(padding))


BAD_VALUES = {
    "label -1": (Batch(X, np.array([0, -1])), "outside the support"),
    "label too large": (Batch(X, np.array([0, 3])), "outside the support"),
    "fractional label": (Batch(X, np.array([0, 0.5])), "outside the support"),
    "negative weight": (Batch(X, np.array([0, 1]), np.array([2.0, -1.0])), "negative"),
    "NaN input": (Batch(X * np.nan, np.array([0, 1])), "NaN"),
}
BAD_SHAPES = {
    "no rows": (Batch(X[:0], np.zeros(0, int)), "no rows"),
    "column of labels": (Batch(X, np.array([[0], [1]])), r"shape \(2, 1\)"),
    "other row count": (Batch(X, np.array([0, 1, 1])), "same number of rows"),
    "weights for classes": (Batch(X, np.array([0, 1]), np.ones((2, 3))), "leading axes"),
    "tuple of batches": ((Batch(X), Batch(X)), "holds Batches"),
    "tuple of pairs": (((X, X[0]), (X, X[0])), "one array"),
}


@pytest.mark.parametrize("case", BAD_VALUES | BAD_SHAPES)
@pytest.mark.parametrize("function", [Model.loss, natgrad.fisher])
def test_bad_data_is_named(case, function):
    batch, message = (BAD_VALUES | BAD_SHAPES)[case]
    with pytest.raises((ValueError, TypeError), match=message):
        function(CLASSIFIER, W, batch)


@jax.jit
def traced(batch):
    return *jax.value_and_grad(CLASSIFIER.loss)(W, batch), natgrad.fisher(CLASSIFIER, W, batch).diagonal()


@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_values_give_nan_under_jit(case):
    assert all(np.isnan(x).all() for x in traced(BAD_VALUES[case][0]))


@pytest.mark.parametrize(
    ("likelihood", "targets", "message"),
    [
        (Gaussian(), [[1.0], [2.0]], "Nothing is broadcast"),
        (Bernoulli(), [0, 2], r"\[0, 1\]"),
        (Poisson(), [1, -1], "at least 0"),
    ],
)
def test_targets_must_suit_the_likelihood(likelihood, targets, message):
    with pytest.raises(ValueError, match=message):
        Model(jnp.multiply, likelihood).loss(1.0, (np.ones(2), np.array(targets)))


def test_labels_that_are_all_out_of_range_give_nan_under_jit():
    assert np.isnan(jax.jit(CLASSIFIER.loss)(W, (X, np.array([3, 4]))))


@pytest.mark.slow
def test_what_has_no_weight_is_still_an_input_to_the_rest():
    graph = Model(lambda w, x: w * x.mean() + 0 * x, Gaussian())
    assert (
        graph.loss(1.0, (np.array([1.0, 9]), np.array([5.0, 0]), np.array([1.0, 0]))) == np.log(2 * np.pi) / 2
    )
    pooled = Model(
        lambda w, x: w * (jax.nn.softmax(x[1]) * x[0]).sum(1, keepdims=True) + 0 * x[0], Gaussian()
    )
    inputs = np.array([[1.0, 1, 100]]), np.array([[0, 0, -np.inf]])
    assert pooled.loss(1.0, (inputs, np.ones((1, 3)), np.array([[1.0, 1, 0]]))) == np.log(2 * np.pi) / 2
