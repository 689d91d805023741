"""The likelihoods that regressions need, in `natgrad.fisher`, against F = Σ w·JᵀHJ / Σ w."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import natgrad
from natgrad.likelihoods import Binomial, NegativeBinomial, StudentT

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X, W, WEIGHTS = RNG.normal(size=(6, 3)), RNG.normal(size=3), np.array([1, 2, 0.5, 0, 1, 3])
OUTCOMES = np.array([[3, 4], [0, 1], [20, 9], [2, 2], [0, 0], [5, 0]])
OUTPUTS = np.tanh(X @ W)
JACOBIAN = (1 - OUTPUTS[:, None] ** 2) * X


def apply(w, x):
    return jnp.tanh(x @ w)


def information(law, draws, spacing=1.0, h=1e-5):
    """The mean squared score of each output, by sums over scipy's distribution."""
    below, at, above = (law(OUTPUTS + shift, draws[:, None]) for shift in (-h, 0, h))
    scores = np.subtract(above, below, out=np.zeros_like(at), where=at > -np.inf) / (2 * h)
    return spacing * (np.exp(at) * scores**2).sum(0)


TRIALS = information(lambda f, y: stats.binom.logpmf(y, OUTCOMES.sum(1), special.expit(f)), np.arange(30))
COUNTS = information(lambda f, y: stats.nbinom.logpmf(y, 2, 2 / (2 + np.exp(f))), np.arange(200))
TAILS = information(lambda f, y: stats.t.logpdf(y, 4, f, 0.5), np.arange(-100, 100, 0.05), 0.05)


@pytest.mark.parametrize(
    ("likelihood", "targets", "h", "structure"),
    [
        (Binomial(), OUTCOMES, TRIALS, "dense"),
        (Binomial(), OUTCOMES, TRIALS, "implicit"),
        (Binomial(), OUTCOMES, TRIALS, "ekfac"),
        (NegativeBinomial(size=2.0), None, COUNTS, "dense"),
        (StudentT(df=4.0, scale=0.5), None, TAILS, "dense"),
    ],
)
def test_the_exact_fisher(likelihood, targets, h, structure):
    fisher = natgrad.fisher(natgrad.Model(apply, likelihood), W, (X, targets, WEIGHTS), structure=structure)
    expected = JACOBIAN.T * WEIGHTS * h @ JACOBIAN / WEIGHTS.sum()
    kept = np.trace if structure == "ekfac" else np.asarray
    np.testing.assert_allclose(kept(fisher.to_dense()), kept(expected), rtol=1e-7)


def test_sampling_counts_each_rows_trials():
    data = np.tile(X, (4000, 1)), np.tile(OUTCOMES, (4000, 1))
    options = {"structure": "diagonal", "estimator": "sampled", "key": jax.random.key(0)}
    fisher = natgrad.fisher(natgrad.Model(apply, Binomial()), W, data, **options)
    np.testing.assert_allclose(fisher.diagonal(), TRIALS @ JACOBIAN**2 / 6, rtol=0.05)
