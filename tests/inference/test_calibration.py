from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, special
from sklearn import metrics

from natgrad.inference import brier_score, expected_calibration_error, fit_temperature, reliability

CIFAR = Path(__file__).parents[3] / "shared/data/cifar10_probabilities.npz"
LOGITS = np.array([[2.0, 0.0]] * 4)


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


def test_probabilities_given_as_logits_warn_and_the_option_mends_it():
    logits, labels = predictions()
    p = special.softmax(logits, axis=1)
    with pytest.warns(UserWarning, match="probabilities=True"):
        fit_temperature(p, labels)
    assert fit_temperature(p, labels, probabilities=True)[:3] == pytest.approx(
        fit_temperature(logits, labels)[:3]
    )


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


@pytest.mark.skipif(not CIFAR.exists(), reason="needs the CIFAR-10 predictions")
def test_a_real_network():
    data = np.load(CIFAR)
    p, labels = data["probabilities"].astype(float), data["labels"]
    temperature = fit_temperature(p[:5000], labels[:5000], probabilities=True).temperature
    after = special.softmax(np.log(p[5000:]) / temperature, axis=1)
    assert temperature == pytest.approx(1.735878, abs=1e-6)
    assert expected_calibration_error(p[5000:], labels[5000:]) == pytest.approx(0.037422, abs=1e-6)
    assert expected_calibration_error(after, labels[5000:]) == pytest.approx(0.016717, abs=1e-6)
