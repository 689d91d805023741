import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, special, stats
from sklearn import metrics

from natgrad import likelihoods
from natgrad.inference import (
    brier_score,
    expected_calibration_error,
    fit_temperature,
    pit_histogram,
    pit_values,
    reliability,
    reliability_diagram,
)

LOGITS = np.array([[2.0, 0.0]] * 4)
N, KEY = 20_000, jax.random.key(0)


def predictions(seed=0, n=300, classes=4, temperature=2.5):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(n, classes))
    return temperature * logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("scale", [1e-6, 1, 1000, 1e30])
def test_temperature_has_its_closed_form_at_any_scale(scale):
    fit = fit_temperature(scale * LOGITS, [0, 0, 0, 1])
    assert fit.converged
    assert fit.temperature == pytest.approx(scale * 2 / np.log(3), rel=1e-12)
    assert fit.loss_after == pytest.approx(0.562335, abs=1e-6)
    if scale == 1:
        assert (fit.temperature, fit.loss_before) == pytest.approx((1.820478, 0.626928), abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_true_logit_equals_expected_logit_at_the_optimum_and_accuracy_is_unchanged(seed):
    logits, labels = predictions(seed, temperature=3.0 ** (seed - 4))
    fit = fit_temperature(logits, labels)
    p = special.softmax(logits / fit.temperature, axis=1)
    assert logits[np.arange(300), labels].mean() == pytest.approx((p * logits).sum(1).mean(), rel=1e-10)
    np.testing.assert_array_equal(p.argmax(1), logits.argmax(1))
    best = optimize.minimize_scalar(
        lambda t: -special.log_softmax(logits / np.exp(t), axis=1)[np.arange(300), labels].mean()
    )
    assert (fit.temperature, fit.loss_after) == pytest.approx((np.exp(best.x), best.fun), rel=1e-6)


@pytest.mark.parametrize(
    ("labels", "cause"), [([0, 0, 0, 0], "T → 0"), ([1, 1, 1, 0], "T → ∞"), ([1, 1, 0, 0], "T → ∞")]
)
def test_no_finite_optimum_is_flagged_and_never_worse(labels, cause):
    with pytest.warns(RuntimeWarning, match=cause):
        fit = fit_temperature(LOGITS, labels)
    assert not fit.converged
    assert 0 < fit.temperature < np.inf
    assert fit.loss_after <= fit.loss_before


@pytest.mark.parametrize(
    "p",
    [
        [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]],
        [[0.67, 0.17, 0.17], [0.0, 1.0, 0.0], [0.5, 0.25, 0.25]],
        [0.1, 0.8, 0.4],
        [[0.1], [0.8], [0.4]],
    ],
)
def test_probabilities_given_as_logits_are_refused(p):
    with pytest.raises(ValueError, match="probabilities=True"):
        fit_temperature(p, [0, 1, 1])


def test_probabilities_and_their_logarithms_give_the_temperature_of_the_logits():
    logits, labels = predictions()
    p, expected = special.softmax(logits, axis=1), pytest.approx(fit_temperature(logits, labels)[:3])
    assert fit_temperature(p, labels, probabilities=True)[:3] == expected
    assert fit_temperature(np.log(p), labels)[:3] == expected


def test_binary_logits_equal_two_columns():
    logits, labels = predictions(classes=2)
    z, expected = logits[:, 1] - logits[:, 0], pytest.approx(fit_temperature(logits, labels).temperature)
    assert fit_temperature(z, labels).temperature == expected
    assert fit_temperature(z[:, None], labels == 1).temperature == expected
    assert fit_temperature(special.expit(z / 4), labels, probabilities=True).temperature * 4 == expected


@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_a_masked_class_changes_nothing(mask):
    logits, labels = predictions()
    masked = np.column_stack([logits, np.full(300, mask)])
    assert fit_temperature(masked, labels)[:3] == pytest.approx(fit_temperature(logits, labels)[:3])


@pytest.mark.parametrize(
    "measure",
    [
        lambda p, y, **kw: fit_temperature(p, y, probabilities=True, **kw).temperature,
        expected_calibration_error,
        brier_score,
    ],
)
def test_weights_repeat_rows_and_zero_hides_them(measure):
    logits, labels = predictions()
    p, counts = special.softmax(logits, axis=1), np.arange(100) % 3
    p, labels = p.reshape(100, 3, 4), labels.reshape(100, 3)
    expected = measure(p.repeat(counts, 0).reshape(-1, 4), labels.repeat(counts, 0).ravel())
    p[counts == 0], labels[counts == 0] = np.nan, -1
    assert measure(p, labels, weights=counts) == pytest.approx(expected)


def test_calibration_error_by_hand():
    p, labels = [0.6, 0.75, 0.1, 1.0], [1, 0, 0, 1]
    confidence, accuracy, share = reliability(p, labels, bins=4)
    np.testing.assert_allclose(confidence, [np.nan, np.nan, 0.675, 0.95])
    np.testing.assert_allclose(accuracy, [np.nan, np.nan, 0.5, 1])
    np.testing.assert_allclose(share, [0, 0, 0.5, 0.5])
    assert expected_calibration_error(p, labels, bins=4) == pytest.approx((0.175 + 0.05) / 2)


def test_brier_score_agrees_with_scikit_learn():
    logits, labels = predictions()
    p = special.softmax(logits, axis=1)
    assert brier_score(p, labels) == pytest.approx(((p - np.eye(4)[labels]) ** 2).sum(1).mean())
    assert brier_score(p[:, 0], labels == 0) == pytest.approx(metrics.brier_score_loss(labels == 0, p[:, 0]))


@pytest.mark.parametrize(
    ("logits", "labels", "options", "message"),
    [
        (LOGITS, [0, 0, 0, -1], {}, "from 0 to 1"),
        (LOGITS, [0, 0, 0, 2], {}, "from 0 to 1"),
        (LOGITS, [0, 0, 0, 0.5], {}, "whole numbers"),
        (LOGITS, [0, 0, np.nan, 1], {"weights": [0, 1, 1, 1]}, "nan, in row 2"),
        (LOGITS, [[0], [0], [0], [1]], {}, "Expected predictions"),
        (LOGITS, np.eye(2)[[0, 0, 0, 1]], {}, "one-hot"),
        (LOGITS[:0], [], {}, "n > 0"),
        (LOGITS * np.nan, [0, 0, 0, 1], {}, "NaN"),
        ([[0, -np.inf]], [1], {}, "probability 0"),
        (LOGITS, [0, 0, 0, 1], {"weights": [0, 0, 0, 0]}, "all zero"),
        (LOGITS, [0, 0, 0, 1], {"weights": [1, 1, 1, -1]}, "negative"),
        (LOGITS, [0, 0, 0, 1], {"weights": [1]}, "Weights"),
        (LOGITS, [0, 0, 0, 1], {"probabilities": True}, "sum to 1"),
    ],
)
def test_bad_input_is_named(logits, labels, options, message):
    with pytest.raises(ValueError, match=message):
        fit_temperature(logits, labels, **options)


@pytest.mark.parametrize("measure", [expected_calibration_error, brier_score])
def test_measures_refuse_logits(measure):
    with pytest.raises(ValueError, match="logits"):
        measure(*predictions())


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


@pytest.mark.parametrize("weighted", [False, True])
def test_a_subclass_with_another_density_does_not_get_its_parents_transform(weighted):
    class Heavier(likelihoods.Gaussian):
        def log_prob(self, outputs, targets):
            return jax.scipy.stats.cauchy.logpdf(targets, outputs)

    likelihood = likelihoods.Weighted(Heavier(), 2.0) if weighted else Heavier()
    with pytest.raises(TypeError, match="target_cdf"):
        pit_values(likelihood, [0.0], [1.0], key=KEY)


def test_the_diagrams_draw_the_numbers():
    left, right = Figure().subplots(1, 2)
    reliability_diagram([0.6, 0.75, 0.1, 1.0], [1, 0, 0, 1], bins=4, ax=left)
    np.testing.assert_allclose(left.lines[-1].get_xydata(), [[0.675, 0.5], [0.95, 1]])
    pit_histogram([0.1, 0.2, 0.3, 0.9], bins=2, ax=right)
    np.testing.assert_allclose(right.patches[0].get_data().values, [1.5, 0.5])
    with pytest.raises(ValueError, match="pit_values"):
        pit_histogram([2.0], ax=right)
