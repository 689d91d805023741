"""Ordinary input on which an optimizer that trusts scales fails without a sign."""

from itertools import pairwise

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import natgrad
from natgrad.likelihoods import Categorical, Gaussian
from tests.training import stepper

pytestmark = [pytest.mark.float32, pytest.mark.slow, pytest.mark.free_promotion]


def mlp(params, x):
    """ReLU layers. The hidden ones are stacked, so that depth costs no compiling."""
    first, hidden, last = params
    x, _ = jax.lax.scan(
        lambda x, p: (jax.nn.relu(x @ p[0] + p[1]), None), jax.nn.relu(x @ first[0] + first[1]), hidden
    )
    return x @ last[0] + last[1]


def init(seed, widths, hidden):
    normal = np.random.default_rng(seed).normal
    shapes = zip(((), (hidden,), ()), pairwise(widths), strict=True)
    layers = [(normal(size=(*stack, m, n)) / m**0.5, np.zeros((*stack, n))) for stack, (m, n) in shapes]
    return jax.tree.map(np.float32, layers)


def fitter(model, steps, before=None):
    @jax.jit
    def fit(params, x, y, *args):
        def batch(step):
            rows = jax.random.randint(jax.random.key(step), (128,), 0, len(x))
            return natgrad.Batch(x[rows], y[rows])

        tx = natgrad.kfac(model, batch(0), optax.linear_schedule(1.0, 0.0, steps))
        tx = optax.chain(before(*args), tx) if before else tx

        def step(i, carry):
            return stepper(model, tx)(*carry, batch(i))[:2]

        return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0]

    return fit


def test_a_summed_loss_and_clipped_gradients_fit_a_regression():
    x = np.random.default_rng(0).normal(size=(2048, 8)).astype(np.float32)
    y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    fit = fitter(
        natgrad.Model(mlp, Gaussian()),
        500,
        lambda s, c: optax.chain(optax.scale(s), optax.clip_by_global_norm(c)),
    )
    for targets, scale, clip in ((y, 128.0, np.inf), (100 * y, 1.0, 1.0)):
        params = fit(init(0, (8, 32, 32, 1), 1), x, targets, scale, clip)
        assert np.mean((mlp(params, x) - targets) ** 2) < 0.02 * targets.var()


@pytest.mark.parametrize(("scale", "hidden", "seeds", "accuracy"), [(255, 1, 1, 0.85), (1, 15, 3, 0.8)])
def test_unscaled_pixels_and_a_deep_plain_network_are_classified(scale, hidden, seeds, accuracy):
    x, y = load_digits(return_X_y=True)
    x, fit = np.float32(x * scale / 16), fitter(natgrad.Model(mlp, Categorical()), 400)
    for seed in range(seeds):
        params = fit(init(seed, (64, 24, 24, 10), hidden), x[:1400], y[:1400])
        assert np.mean(mlp(params, x[1400:]).argmax(1) == y[1400:]) >= accuracy
