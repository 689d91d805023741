"""`natural_gradient` is one method at every size: a change that means nothing leaves its steps alone.

Each model has one output. Random signs then square to 1, so the estimates of the Fisher hold no noise.
"""

import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad.likelihoods import Bernoulli
from natgrad.operators import Diagonal
from tests.training import train

pytestmark = pytest.mark.slow
MODEL = natgrad.Model(lambda w, x: x @ w, Bernoulli())
X = np.random.default_rng(0).normal(size=(8, 4)) * np.array([3, 1, 0.3, 0.1])
Y = np.float64(X[:, 3] > 0)


def weights_after_training(x, y, structure="kfac", **extra):
    """Short steps, so that the run is far from its end once the momentum has risen."""
    tx = natgrad.natural_gradient(MODEL, (x, y), 0.02, structure=structure)
    return train(MODEL, tx, jnp.zeros(x.shape[1]), (x, y), 60, **extra)[0]


def test_the_number_of_rows_does_not_change_the_method():
    few, many = (weights_after_training(np.tile(X, (copies, 1)), np.tile(Y, copies)) for copies in (1, 64))
    np.testing.assert_allclose(many, few, rtol=1e-5)


@pytest.mark.parametrize("strength", [0.0, 1e-14])
def test_a_vanishing_penalty_is_no_penalty(strength):
    batch, penalty = (
        (np.tile(X, (32, 1)), np.tile(Y, 32)),
        natgrad.EWC(Diagonal.of(np.ones(4)), np.ones(4), strength),
    )
    np.testing.assert_allclose(
        weights_after_training(*batch, penalty=penalty), weights_after_training(*batch), rtol=1e-5
    )
