"""The rules of `natural_gradient` for the length, the damping and the refreshes, each on a few numbers."""

import dataclasses
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from natgrad.optimizer import damping, inverses, length
from natgrad.optimizer.directions import Due
from natgrad.optimizer.policy import POLICY

HESSIAN, SLOPE = np.array([[2.0, 0.6], [0.6, 9.0]]), np.array([-1.0, -0.5])


def quadratic(c):
    return SLOPE @ c + c @ HESSIAN @ c / 2


def minimiser(hessian=HESSIAN, slope=SLOPE, rate=None, momentum=None, sacrifice=0.0):
    return np.asarray(length.minimiser(jnp.array(hessian), jnp.array(slope), rate, momentum, sacrifice))


def test_the_free_coefficients_minimise_the_quadratic():
    np.testing.assert_allclose(minimiser(), np.linalg.solve(HESSIAN, -SLOPE))
    momentum = scipy.optimize.minimize_scalar(lambda x: quadratic(np.array([0.3, x]))).x
    np.testing.assert_allclose(minimiser(rate=0.3), [0.3, momentum], atol=1e-7)
    rate = scipy.optimize.minimize_scalar(lambda x: quadratic(np.array([x, 0.7]))).x
    np.testing.assert_allclose(minimiser(momentum=0.7), [rate, 0.7], atol=1e-7)


@pytest.mark.parametrize("previous", [0.0, 3.0], ids=["zero", "parallel"])
def test_a_previous_step_that_adds_no_direction_gets_no_momentum(previous):
    basis = np.array([1.0, previous])
    np.testing.assert_allclose(minimiser(2 * np.outer(basis, basis), -basis), [0.5, 0])


def test_a_raised_momentum_gives_up_the_stated_share_and_stops_at_its_limit():
    best, raised = minimiser(), minimiser(sacrifice=0.3)
    assert raised[1] > best[1] and quadratic(raised) == pytest.approx(0.7 * quadratic(best))
    assert minimiser(slope=10 * SLOPE, sacrifice=0.5)[1] == 0.9
    np.testing.assert_allclose(length.sacrifice_at(jnp.array([0, 30, 60, 90, 900])), [0, 0, 0.25, 0.5, 0.5])


@pytest.mark.parametrize(
    ("given", "holds", "multiple"), [([128, 0], True, 128), ([1, 1], False, 1), ([-1, 0], False, 1)]
)
def test_only_a_positive_multiple_of_the_losss_gradient_is_aligned(given, holds, multiple):
    g, h = jnp.array(given, float), jnp.array([1.0, 0])
    assert length.Alignment.of(g @ g, g @ h, h @ h) == (holds, multiple)


@pytest.mark.parametrize(
    ("aligned", "scale", "overshoot", "share"),
    [
        (False, 0.2, 2, 0.1),
        (False, 0.2, 0.5, 0.2),
        (False, 0.2, -5, 0.4),
        (True, 0.2, 2, 0.4),
        (True, 1, 0, 1),
    ],
)
def test_the_share_of_the_step_follows_the_overshoot_of_another_term(aligned, scale, overshoot, share):
    alignment = length.Alignment(jnp.array(aligned), jnp.ones(()))
    assert length.allowed_share(scale, alignment, overshoot, 1.0) == pytest.approx(share)


@pytest.mark.parametrize(
    ("before", "ratio", "due", "failed", "after"),
    [
        (1, 0.1, True, False, 0.95**-5),
        (1, 0.5, True, False, 1),
        (1, 1.0, True, False, 0.95**5),
        (1, 1.5, True, False, 0.5),
        (1, 1.5, False, False, 1),
        (1, -1.0, False, True, 2),
        (1e-3, 1.5, True, False, 1e-3),
        (1e10, -1.0, True, True, 1e10),
    ],
)
def test_the_damping_follows_the_reduction_ratio(before, ratio, due, failed, after):
    values = map(jnp.array, (float(before), ratio, due, failed))
    assert damping.adjusted(POLICY.approximate, *values) == pytest.approx(after)


@pytest.mark.parametrize(
    ("actual", "predicted", "ratio"), [(-1, -2, 0.5), (1, -2, -0.5), (np.nan, -2, -1), (1e-9, -1e-9, 1)]
)
def test_the_ratio_fails_on_nan_and_succeeds_below_rounding(actual, predicted, ratio):
    assert damping.reduction_ratio(*jnp.array([actual, predicted, 1e-8])) == ratio


def test_the_damping_fades_with_the_outputs_unless_they_tell_nothing():
    np.testing.assert_allclose(damping.unit_of(jnp.array([0, 1e-12, 1e-3, 1, 50])), [1, 1e-6, 1e-3, 1, 1])


def test_refreshes_thin_out_and_never_take_a_bad_batch():
    def steps(field, healthy=True, stale=False, count=300):
        flags = jnp.array(healthy), jnp.array(stale)
        return [i for i in range(count) if getattr(Due.at(jnp.int32(i), *flags), field)]

    assert steps("estimate", count=130) == [*range(10), *range(10, 100, 5), 100, 110, 120]
    assert steps("invert") == [0, 1, 2, 5, 10, 20, 30, *range(40, 200, 20), 200, 240, 280]
    assert steps("invert", stale=True, count=8) == list(range(8))
    assert steps("estimate", healthy=False, count=2) == steps("invert", False, True, 2) == []


def test_stacked_inverses_are_those_of_each_factor():
    rng = np.random.default_rng(0)
    factors = [x @ x.swapaxes(1, 2) for x in (rng.normal(size=(2, 3, 3)), rng.normal(size=(1, 5, 2)))]
    factors.append(rng.random((1, 4)))
    matrices = [np.diag(x) if x.ndim == 1 else x for factor in factors for x in factor]
    factors, scales, shifts = list(map(jnp.array, factors)), rng.random(4), rng.random(4)
    np.testing.assert_allclose(inverses.mean_eigenvalues(factors), [np.trace(x) / len(x) for x in matrices])
    results = inverses.shifted_inverses(factors, jnp.array(scales), jnp.array(shifts), None)
    for x, matrix, scale, shift in zip(
        [x for r in results for x in r], matrices, scales, shifts, strict=True
    ):
        expected = np.linalg.inv(scale * matrix + shift * np.eye(len(matrix)))
        np.testing.assert_allclose(np.diag(x) if x.ndim == 1 else x, expected, atol=1e-10)


def test_the_docs_show_every_field_of_the_policy_at_its_value():
    page = (Path(__file__).parents[2] / "docs" / "optimizer.md").read_text(encoding="utf-8")
    shown = {name: eval(value) for name, value in re.findall(r"^\| `([\w.]+)` \| `(.+?)` \|", page, re.M)}
    fields = {}
    for name, value in dataclasses.asdict(POLICY).items():
        fields |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    assert shown == fields
