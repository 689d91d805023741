"""A model may close over values that change between two calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad import Batch, Model
from natgrad.likelihoods import Gaussian

W, BATCH = np.ones(1), Batch(np.ones((2, 1)))


@pytest.mark.parametrize("structure", ["diagonal", "kfac", "ekfac", "dense", "implicit"])
def test_each_task_gets_the_fisher_of_its_own_head(structure):
    model, params, fishers = Model(lambda p, x: x @ p[task], Gaussian()), [W, W], []
    for task in (0, 1):  # noqa: B007
        fishers.append(natgrad.fisher(model, params, BATCH, structure=structure))
    np.testing.assert_allclose([F.to_dense() for F in fishers], [np.diag([1, 0]), np.diag([0, 1])])


def test_explain_sees_the_head_in_use():
    model = Model(lambda p, x: x @ p[task], Gaussian())
    for task in (0, 1):
        assert natgrad.explain(model, [W, W], BATCH)[f"[{task}]"].block == "kronecker"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [float, lambda x: np.full(2, x), lambda x: jnp.full(2, x)])
def test_a_number_or_an_array_that_is_replaced(kind):
    model = Model(lambda w, x: jnp.mean(gain) * x @ w, Gaussian())
    for value in (1.0, 3.0, 1.0):
        gain = kind(value)
        assert natgrad.fisher(model, W, BATCH).trace() == value**2


@pytest.mark.parametrize("structure", ["diagonal", "implicit"])
def test_an_array_that_is_changed_in_place(structure):
    gain = np.ones((1, 1))
    model = Model(lambda w, x: (x * gain) @ w, Gaussian())
    first = natgrad.fisher(model, W, BATCH, structure=structure)
    gain *= 3
    assert (first.trace(), natgrad.fisher(model, W, BATCH, structure=structure).trace()) == (1, 9)


def test_a_value_that_only_a_derivative_rule_reads():
    scaled_gradient = jax.custom_vjp(lambda x: x)
    scaled_gradient.defvjp(lambda x: (x, None), lambda _, g: (gain * g,))
    model = Model(lambda w, x: scaled_gradient(x @ w), Gaussian())
    for gain in (1.0, 3.0):
        assert natgrad.fisher(model, W, BATCH).trace() == gain**2


@pytest.mark.slow
def test_a_surrogate_gradient_for_relu():
    surrogate = jax.custom_jvp(jax.nn.relu)
    surrogate.defjvps(lambda tangent, *_: gain * tangent)
    model = Model(lambda w, x: surrogate(x @ w), Gaussian())
    for gain in (1.0, 3.0):
        assert natgrad.fisher(model, W, BATCH).trace() == gain**2


def test_an_attribute_that_a_method_reads():
    class Network:
        def apply(self, w, x):
            return jax.jit(lambda f: self.gain * f)(x @ w)

    network = Network()
    model = Model(network.apply, Gaussian())
    for network.gain in (1.0, 3.0):
        assert natgrad.fisher(model, W, BATCH).trace() == network.gain**2


@pytest.mark.slow
def test_a_matrix_that_is_replaced_by_its_transpose():
    matrix = np.triu(np.ones((3, 3)))
    model = Model(lambda w, x: x @ mixing @ w, Gaussian())
    for mixing in (matrix, matrix.T):
        F = natgrad.fisher(model, np.ones(3), Batch(np.ones((2, 3))))
        np.testing.assert_allclose(F.diagonal(), mixing.sum(0) ** 2)


def test_a_loader_that_changes_the_model_is_refused():
    gain = 1.0

    def loader(gains):
        nonlocal gain
        for gain in gains:  # noqa: B007
            yield BATCH

    model = Model(lambda w, x: gain * x @ w, Gaussian())
    assert natgrad.fisher(model, W, loader([3.0, 3.0])).trace() == 9
    with pytest.raises(ValueError, match="changed while the stream was read"):
        natgrad.fisher(model, W, loader([3.0, 1.0]))


def test_a_value_that_only_the_likelihood_reads():
    class Annealed(natgrad.likelihoods.Likelihood):
        def log_prob(self, outputs, targets):
            return -((gain * (outputs - targets)) ** 2) / 2

        def root(self, outputs, v):
            return gain * v

    model = Model(lambda w, x: x @ w, Annealed())
    for gain in (1.0, 3.0):
        assert natgrad.fisher(model, W, Batch(np.ones((2, 1, 1)))).trace() == gain**2


def test_a_traced_value_under_the_users_own_jit():
    def trace(gain):
        return natgrad.fisher(Model(lambda w, x: gain * x @ w, Gaussian()), W, BATCH).trace()

    assert jax.jit(trace)(3.0) == 9


@pytest.mark.parametrize("structure", ["diagonal", "ekfac"])
def test_a_second_call_traces_once_and_compiles_nothing(structure, caplog):
    calls = []

    def apply(w, x):
        calls.append(1)
        return jax.nn.relu(x * jnp.array([[2.0]])) @ w

    natgrad.fisher(Model(apply, Gaussian()), W, [BATCH] * 2, structure=structure)
    calls.clear()
    with jax.log_compiles():
        natgrad.fisher(Model(apply, Gaussian()), 2 * W, [BATCH] * 3, structure=structure)
    assert len(calls) == 1 and "Compiling" not in caplog.text
