"""Small regressions. Tests that use these models at these shapes share their compiled code."""

import jax.numpy as jnp
import numpy as np

from natgrad import Batch, Model, fisher_scoring


def linear(w, x):
    return x @ w


def decay(p, x):
    return p["a"] * jnp.exp(-p["k"] * x)


def glm(likelihood, x, y, weights=None, start=0.0, **options):
    x = np.asarray(x, float)
    x = np.column_stack([np.ones(len(x)), x]) if x.ndim == 1 else x
    batch = Batch(x, np.asarray(y, float), weights)
    return fisher_scoring(Model(linear, likelihood), np.zeros(x.shape[1]) + start, batch, **options)


def close(actual, expected, rtol=1e-8, **options):
    np.testing.assert_allclose(actual, expected, rtol=rtol, **options)


def regression(seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(40), rng.normal(size=(40, 2))])
    return rng, x, x @ [0.5, 1.0, -0.5]
