"""What `kfac`'s whitening, balance and size do to a step, for gradients that the tests make up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad.likelihoods import Gaussian
from natgrad.operators import Diagonal

ZEROS = {"scale": np.zeros(3), "table": np.zeros((50, 4)), "w": np.zeros((4, 3))}
MODEL = natgrad.Model(lambda p, x: jnp.tanh(p["table"][x] @ p["w"]) * p["scale"], Gaussian())
BATCH = natgrad.Batch(jnp.arange(6))
LINEAR = natgrad.Model(lambda w, x: x @ w, Gaussian())
NO_WHITENING = 1e12  # a damping that leaves the factors no say


def random_tree(seed=0):
    normal = np.random.default_rng(seed).normal
    return {name: normal(size=x.shape) for name, x in ZEROS.items()}


def steps(gradients, params=ZEROS, model=MODEL, batch=BATCH, penalty=None, damping=NO_WHITENING, **options):
    """Each gradient's step over its rate, with the sign of the gradient. The parameters stay put."""
    tx = natgrad.kfac(model, batch, damping=damping, **options)
    state, history = tx.init(params), []
    for grads in gradients:
        updates, state = tx.update(grads, state, params, batch=batch, penalty=penalty)
        rate = float(natgrad.diagnostics(state).rate)
        history.append(jax.tree.map(lambda x, rate=rate: -np.asarray(x) / rate, updates))
    return history


def assert_parallel(actual, expected):
    np.testing.assert_allclose(*(np.ravel(x) / np.linalg.norm(x) for x in (actual, expected)), atol=1e-9)


def damped(matrix, damping):
    return matrix + damping * np.linalg.eigvalsh(matrix).mean() * np.eye(len(matrix))


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_direction_solves_with_the_mean_of_the_batches_under_a_relative_damping(scale):
    normal = np.random.default_rng(0).normal
    inputs, g, w = scale * normal(size=(2, 8, 4)) * [1, 3, 10, 0.1], normal(size=4), np.zeros(4)
    tx = natgrad.kfac(LINEAR, natgrad.Batch(inputs[0]), damping=0.3)
    state = tx.init(w)
    for x in inputs:
        step, state = tx.update(g, state, w, batch=natgrad.Batch(x))
    rows = inputs.reshape(16, 4)
    assert_parallel(step, -np.linalg.solve(damped(rows.T @ rows, 0.3), g))


def test_zero_factors_leave_the_gradient_as_it_is():
    g = np.arange(4.0)
    (step,) = steps([g], np.zeros(4), LINEAR, natgrad.Batch(np.zeros((8, 4))), damping=0.0)
    assert_parallel(step, g)


def test_a_leaf_outside_the_layers_is_divided_by_its_diagonal_fisher():
    params, grads = random_tree(1), random_tree()
    fisher = (np.tanh(params["table"][:6] @ params["w"]) ** 2).mean(0)
    (step,) = steps([grads], params, damping=0.3)
    assert_parallel(step["scale"], grads["scale"] / (fisher + 0.3 * fisher.mean()))


@pytest.mark.slow
def test_a_stiff_penalty_leaves_the_step_to_the_directions_that_it_does_not_hold():
    params, held = random_tree(1), {name: 1e8 * np.ones(x.shape) for name, x in ZEROS.items()}
    for x in held.values():
        x[0] = 0
    (step,) = steps([random_tree()], params, penalty=natgrad.EWC(Diagonal.of(held), params), damping=0.1)
    for x in step.values():
        assert np.abs(x[1:]).max() < 1e-3 * np.abs(x[0]).max()


@pytest.mark.parametrize(("own", "size"), [(0.0, 3**0.5), (1.0, 3**0.5), (16 * 3**0.5, 4 * 3**0.5)])
def test_a_step_has_the_norm_of_unit_outputs_or_its_geometric_mean_with_the_layers_own(own, size):
    params = jax.tree.map(lambda x: own * x / np.linalg.norm(x), random_tree(1))
    (step,) = steps([random_tree()], params)
    np.testing.assert_allclose([np.linalg.norm(step[name]) for name in ("w", "scale")], size)


@pytest.mark.slow
def test_the_largest_entry_of_a_wide_scale_moves_about_as_far_as_the_rate():
    scaled, batch = natgrad.Model(lambda s, x: x * s, Gaussian()), natgrad.Batch(np.ones((2, 500)))
    history = steps(np.random.default_rng(0).normal(size=(30, 500)), np.zeros(500), scaled, batch)
    assert np.abs(history).max(1).mean() == pytest.approx(1, rel=0.1)


def rates(gradients):
    """Of a model with one target in a row, after the warm-up."""
    w, batch = np.zeros(gradients.shape[1]), natgrad.Batch(np.ones((8, gradients.shape[1])))
    tx = natgrad.kfac(LINEAR, batch, max_factor_size=1)

    def step(state, g):
        _, state = tx.update(g, state, w, batch=batch)
        return state, natgrad.diagnostics(state).rate

    return np.asarray(jax.jit(lambda g: jax.lax.scan(step, tx.init(w), g)[1])(gradients))[4:]


@pytest.mark.slow
def test_the_rate_stays_high_while_gradients_agree_and_falls_with_the_steps_on_noise():
    rng = np.random.default_rng(0)
    noise, signal = rng.normal(size=(1000, 2000)), rng.normal(size=(1, 2000))
    floor = 0.065 / np.sqrt(1 + np.arange(4, 1000) / 100)
    np.testing.assert_allclose(rates(signal + noise / 10), 0.0975)
    np.testing.assert_allclose(rates(noise * rng.lognormal(size=(1000, 1))), floor, rtol=0.07)
    np.testing.assert_allclose(rates(signal * (-1.0) ** np.arange(1000)[:, None]), floor)
    between = rates(signal / 4 + noise)[-200:]
    np.testing.assert_allclose(between, floor[-200:] * np.sqrt((1 + 39 / 16) / (1 + 1 / 16)), rtol=0.07)


@pytest.mark.slow
def test_the_rate_stops_falling_after_10_000_steps():
    alternating = (-1.0) ** np.arange(12_000)[:, None] * np.ones(2)
    np.testing.assert_allclose(rates(alternating)[10_000:], 0.065 / 101**0.5)


@pytest.mark.slow
def test_on_noise_alone_a_layer_grows_and_its_steps_do_not():
    w, batch = np.eye(16), natgrad.Batch(np.eye(16))
    tx = natgrad.kfac(LINEAR, batch)

    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0], batch=batch)
        report = natgrad.diagnostics(state)
        return (carry[0] + updates, state), report.step_norm / report.rate

    (w, _), sizes = jax.lax.scan(step, (w, tx.init(w)), np.random.default_rng(0).normal(size=(3000, 16, 16)))
    assert np.linalg.norm(w) > 8 * 4
    np.testing.assert_allclose(sizes, 4, rtol=0.25)


@pytest.mark.slow
def test_the_factors_are_estimated_ever_more_rarely_but_every_64_steps_at_least():
    inputs, w = np.random.default_rng(0).normal(size=(700, 2, 4)), np.zeros(4)
    tx = natgrad.kfac(LINEAR, natgrad.Batch(inputs[0]))

    def step(state, x):
        return tx.update(w + 1, state, w, batch=natgrad.Batch(x))[::-1]

    updates = np.asarray(jax.lax.scan(step, tx.init(w), inputs)[1])
    turns = np.diff(updates / np.linalg.norm(updates, axis=1, keepdims=True), axis=0)
    gaps = np.diff(np.flatnonzero(np.abs(turns).max(1) > 1e-9))
    assert gaps[0] == 1 and (np.diff(gaps) >= 0).all() and list(gaps[-3:]) == [64] * 3


@pytest.mark.parametrize("rows", [1, 5, 50])
def test_a_row_of_a_table_moves_as_far_however_few_rows_move(rows):
    table = 7 * np.sign(random_tree()["table"]) * (np.arange(50) < rows)[:, None]
    (step,) = steps([random_tree() | {"table": table}])
    np.testing.assert_allclose(step["table"], np.sign(table))


@pytest.mark.slow
def test_a_table_that_is_also_the_last_layer_is_sized_as_that():
    tied = natgrad.Model(lambda table, x: jnp.tanh(table[x]) @ table.T, Gaussian())
    (step,) = steps([random_tree()["table"]], ZEROS["table"], tied)
    assert np.linalg.norm(step) == pytest.approx(50**0.5)


@pytest.mark.slow
def test_steps_shorten_after_a_burst_of_gradient_and_then_recover():
    scales = [1.0, 1e4, *[1.0] * 150]
    history = steps([jax.tree.map(lambda x, s=s: s * x, random_tree()) for s in scales])
    lengths = np.array([np.linalg.norm(step["w"]) for step in history])
    assert lengths.min() < lengths[0] / 10
    np.testing.assert_allclose([lengths.max(), lengths[-1]], lengths[0])


@pytest.mark.slow
def test_a_layer_is_sized_alike_whichever_term_of_a_composite_uses_it_and_an_empty_leaf_does_no_harm():
    model = natgrad.Composite({x: natgrad.Model(lambda p, a, x=x: a @ p[x], Gaussian()) for x in "uv"})
    params = {"u": ZEROS["w"], "v": ZEROS["w"], "empty": np.zeros((0, 3))}
    grads = params | dict.fromkeys("uv", random_tree()["w"])
    (step,) = steps([grads], params, model, dict.fromkeys("uv", natgrad.Batch(np.eye(4))))
    np.testing.assert_allclose(step["u"], step["v"], atol=1e-9)
    assert np.linalg.norm(step["v"]) == pytest.approx(3**0.5) and step["empty"].shape == (0, 3)


def test_no_output_takes_the_whole_step():
    grads = random_tree()
    grads["w"] = np.outer(grads["w"][:, 0], [1, 0.5, 0.2])
    columns = np.linalg.norm(steps([grads])[0]["w"], axis=0)
    assert columns.min() > 0.9 * columns.max()


def test_large_singular_values_are_levelled_and_small_ones_keep_their_proportions():
    basis = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2  # equal columns
    gradient = np.diag([1, 0.2, 2e-3, 1e-3]) @ basis
    (step,) = steps([gradient], np.zeros((4, 4)), LINEAR, natgrad.Batch(np.eye(4)))
    values = np.diag(step @ basis.T)
    np.testing.assert_allclose(step, np.diag(values) @ basis, atol=1e-9)
    assert 0.5 < values[1] / values[0] < 2
    assert values[2] / values[3] == pytest.approx(2, rel=1e-3)


@pytest.mark.slow
def test_the_momentum_remembers_longer_as_the_run_goes_on():
    first, second = np.eye(4)[:2]

    def turn_after(count):
        step = steps([first] * count + [second], np.zeros(4), LINEAR, natgrad.Batch(np.ones((8, 4))))[-1]
        return step[1] / step[0]

    assert 0 < turn_after(120) < turn_after(30) / 1.2
