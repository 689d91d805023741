import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

from natgrad import likelihoods
from natgrad.inference import pit_histogram, pit_values, reliability_diagram

N = 20_000
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("likelihood", "draw"),
    [
        (likelihoods.Gaussian(2.0), lambda rng, f: rng.normal(f, 2)),
        (likelihoods.Laplace(2.0), lambda rng, f: rng.laplace(f, 2)),
        (likelihoods.Gamma(3.0), lambda rng, f: rng.gamma(3, np.exp(f) / 3)),
        (likelihoods.Poisson(), lambda rng, f: rng.poisson(np.exp(f))),
        (likelihoods.Bernoulli(), lambda rng, f: rng.binomial(1, special.expit(f))),
        (likelihoods.Binomial(4), lambda rng, f: rng.binomial(4, special.expit(f))),
        (likelihoods.Categorical(), lambda rng, f: (f + rng.gumbel(size=f.shape)).argmax(1)),
        (likelihoods.HeteroscedasticGaussian(), lambda rng, f: rng.normal(f[:, 0], np.exp(f[:, 1]))),
    ],
)
def test_the_transform_is_uniform_only_under_the_true_model(likelihood, draw):
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(N, 2)[: 1 + likelihood.event_ndim])
    targets = draw(rng, outputs)
    assert stats.kstest(pit_values(likelihood, outputs, targets, key=KEY), "uniform").pvalue > 0.001
    assert stats.kstest(pit_values(likelihood, 3 * outputs, targets, key=KEY), "uniform").pvalue < 1e-6


@pytest.mark.parametrize(
    ("outputs", "targets"),
    [([0, 0], [1, -1]), ([0, 0], [1, 0.5]), ([0, np.nan], [1, 1]), ([0, 0], [[1], [1]])],
)
def test_targets_that_the_model_cannot_draw_are_refused(outputs, targets):
    with pytest.raises(ValueError, match="argets"):
        pit_values(likelihoods.Poisson(), outputs, targets, key=KEY)


def test_the_diagrams_draw_the_numbers():
    left, right = Figure().subplots(1, 2)
    reliability_diagram([0.6, 0.75, 0.1, 1.0], [1, 0, 0, 1], bins=4, ax=left)
    np.testing.assert_allclose(left.lines[-1].get_xydata(), [[0.675, 0.5], [0.95, 1]])
    pit_histogram([0.1, 0.2, 0.3, 0.9], bins=2, ax=right)
    np.testing.assert_allclose(right.patches[0].get_data().values, [1.5, 0.5])
    with pytest.raises(ValueError, match="pit_values"):
        pit_histogram([2.0], ax=right)
