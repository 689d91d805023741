"""`natural_gradient` and `scale_by_fisher` on what users really pass: any gradient, raw data, odd states."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import natgrad
from natgrad.likelihoods import Categorical, Gaussian
from tests.oracle import flatten
from tests.training import MODEL, problem, train

LINEAR = natgrad.Model(lambda w, x: x @ w, Gaussian())
BOTH = pytest.mark.parametrize("make", [natgrad.natural_gradient, natgrad.scale_by_fisher])


def layers(widths, seed):
    rng = np.random.default_rng(seed)
    shapes = itertools.pairwise(widths)
    return [(np.float32(rng.normal(size=s) / s[0] ** 0.5), np.zeros(s[1], np.float32)) for s in shapes]


def mlp(params, x):
    for i, (w, b) in enumerate(params):
        x = (jax.nn.relu(x) if i else x) @ w + b[None]
    return x


def drawn(x, y, step):
    rows = jax.random.randint(jax.random.key(step), (128,), 0, len(x))
    return x[rows], y[rows]


@functools.partial(jax.jit, static_argnums=0)
def regression_error(name, gradient_scale, target_scale, max_norm):
    """The squared error after 500 steps, over the targets' variance."""
    x = jax.random.normal(jax.random.key(0), (2048, 8))
    y = target_scale * (jnp.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3])
    model = natgrad.Model(mlp, Gaussian())
    natural = natgrad.natural_gradient(model, (x, y), optax.linear_schedule(1.0, 0.0, 500))
    tx = optax.chain(
        optax.scale(gradient_scale),
        optax.clip_by_global_norm(max_norm),
        optax.adam(1e-3) if name == "adam" else natural,
    )
    params = train(model, tx, layers((8, 32, 32, 1), 0), functools.partial(drawn, x, y), 500)[0]
    return jnp.mean((mlp(params, x) - y) ** 2) / y.var()


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize("case", [(128.0, 1.0, 1e30), (1.0, 100.0, 1.0)], ids=["summed", "clipped"])
def test_a_rescaled_gradient_trains_better_than_under_adam(case):
    assert regression_error("natural", *case) < min(0.05, regression_error("adam", *case))


@pytest.mark.slow
@pytest.mark.parametrize("strength", [3.0, 300.0])
@pytest.mark.parametrize("judged", [True, False], ids=["value_fn", "alone"])
def test_another_term_in_the_loss_is_minimised_too(judged, strength):
    rng = np.random.default_rng(0)
    batch = x, y = rng.normal(size=(128, 4)), rng.normal(size=128)
    tx = natgrad.natural_gradient(LINEAR, batch)

    def objective(w, batch, strength):
        return LINEAR.loss(w, batch) + strength / 2 * ((w - 1) ** 2).sum()

    @jax.jit
    def step(w, state, strength):
        extra = {"value_fn": objective, "strength": strength} if judged else {}
        updates, state = tx.update(jax.grad(objective)(w, batch, strength), state, w, batch=batch, **extra)
        return w + updates, state

    w, state = np.zeros(4), tx.init(np.zeros(4))
    for _ in range(100):
        w, state = step(w, state, strength)
    expected = np.linalg.solve(x.T @ x / 128 + strength * np.eye(4), x.T @ y / 128 + strength)
    np.testing.assert_allclose(w, expected, atol=1e-6 if judged else 1e-2)


def test_a_value_fn_that_gives_no_number_is_refused():
    batch, w = (np.eye(2), np.ones(2)), np.zeros(2)
    tx = natgrad.natural_gradient(LINEAR, batch)
    for value_fn, message in ((1.0, "a function of the parameters"), (lambda w: (w.sum(), w), "no aux")):
        with pytest.raises(TypeError, match=message):
            tx.update(w, tx.init(w), w, batch=batch, value_fn=value_fn)


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize(
    ("widths", "brightest", "steps", "least"),
    [((64, 128, 32, 10), 255, 300, 0.9), ((64, *[24] * 16, 10), 1, 400, 0.8)],
    ids=["unscaled pixels", "deep and plain"],
)
def test_signals_far_from_unit_size_still_train(widths, brightest, steps, least):
    x, y = load_digits(return_X_y=True)
    x, y, held = jnp.float32(x * brightest / 16), jnp.int32(y), np.arange(len(x)) % 4 == 0
    model, batches = natgrad.Model(mlp, Categorical()), functools.partial(drawn, x[~held], y[~held])
    tx = natgrad.natural_gradient(model, batches(0), optax.linear_schedule(1.0, 0.0, steps))
    outputs = jax.jit(lambda params: mlp(train(model, tx, params, batches, steps)[0], x[held]))
    accuracies = [np.mean(np.argmax(outputs(layers(widths, seed)), 1) == y[held]) for seed in range(3)]
    assert min(accuracies) >= least


@pytest.mark.slow
@pytest.mark.float32
def test_a_classifier_ends_as_well_with_one_more_row_in_each_batch():
    """A raised momentum, with a cap that follows the logits' spread, can drive that spread ever higher."""
    x, y = load_digits(return_X_y=True)
    x, y, model = jnp.float32(x / 16), jnp.int32(y), natgrad.Model(mlp, Categorical())

    def noisy(step, rows, size=256):
        first, second = jax.random.split(jax.random.key(step))
        chosen = jax.random.randint(first, (size,), 0, len(x))
        inputs = x[chosen] + 0.4 * jax.random.normal(second, (size, 64))
        return natgrad.Batch(inputs, y[chosen], jnp.float32(jnp.arange(size) < rows))

    @jax.jit
    def held_out_loss(rows):
        tx = natgrad.natural_gradient(model, noisy(0, rows), optax.linear_schedule(1.0, 0.0, 300))
        params = train(model, tx, layers((64, 64, 64, 10), 0), functools.partial(noisy, rows=rows), 300)[0]
        return model.loss(params, noisy(300, 8192, 8192))

    assert held_out_loss(256) == pytest.approx(held_out_loss(255), rel=0.05)


@pytest.mark.slow
@BOTH
def test_rows_of_padding_change_no_step(make):
    rng, model = np.random.default_rng(0), natgrad.Model(LINEAR.apply, Categorical())
    x, y, w = rng.normal(size=(128, 100)), rng.integers(0, 100, 128), rng.normal(size=(100, 100)) / 30
    padded = natgrad.Batch(np.r_[x, np.nan * x], np.r_[y, 0 * y - 1], np.repeat([1.0, 0], 128))
    actual, expected = (train(model, make(model, b), w, b, 3)[0] for b in (padded, (x, y)))
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [-1e9, -np.inf])
def test_a_masked_class_does_not_lift_the_cap_on_the_outputs(masked):
    allowed = np.array([[True, True, False], [False, True, True]])
    model = natgrad.Model(lambda w, x: jnp.where(x[1], x[0] @ w, masked), Categorical())
    batch, w = ((10 * np.eye(2), allowed), np.array([0, 2])), np.zeros((2, 3))
    moved = train(model, natgrad.natural_gradient(model, batch), w, batch, 1)[0]
    assert np.sqrt(np.mean((10 * moved * allowed.astype(float)) ** 2)) == pytest.approx(0.5)


@pytest.mark.slow
@BOTH
def test_a_late_change_of_the_damping_counts_at_once(make):
    batch, w = (np.array([[1.0, 0], [1, 2]]), np.array([1.0, 5])), np.zeros(2)

    def last(damping):  # at step 201, where no inverse is due
        tx = make(LINEAR, batch, damping=damping, **{"rate": 1.0, "momentum": 0.0} if takes_steps else {})
        update, state, g = jax.jit(tx.update), tx.init(w), jax.grad(LINEAR.loss)(w, batch)
        for _ in range(202):
            updates, state = update(g, state, w, batch=batch)
        return updates

    takes_steps = make is natgrad.natural_gradient
    np.testing.assert_allclose(last(lambda step: jnp.where(step < 201, 1e-3, 1e3)), last(1e3))


@BOTH
def test_optax_maps_over_the_state_and_takes_an_empty_group(make):
    params, batch = problem()
    tx = optax.chain(make(MODEL, batch, like=params), optax.trace(0.9))
    state = tx.init(params)
    mapped = optax.tree_map_params(tx, lambda x: x + 1, state)
    assert (flatten(mapped[1]) == 1).all()
    jax.tree.map(np.testing.assert_array_equal, mapped[0], state[0])

    tx = optax.partition({"natural": tx, "sgd": optax.sgd(1.0)}, dict.fromkeys(params, "sgd"))
    updates, _ = tx.update(params, tx.init(params), params, batch=batch, all_params=params)
    np.testing.assert_array_equal(flatten(updates), -flatten(params))


@pytest.mark.slow
@BOTH
def test_a_state_of_another_version_never_gives_a_plausible_step(make):
    batch, w = (np.eye(2), np.ones(2)), np.zeros(2)
    tx = make(LINEAR, batch)
    state = tx.init(w)._replace(version=jnp.int32(99))
    with pytest.raises(ValueError, match=r"version 99.*upgrade_state"):
        tx.update(w + 1, state, w, batch=batch)
    assert np.isnan(jax.jit(tx.update)(w + 1, state, w, batch=batch)[0]).all()


@pytest.mark.slow
@pytest.mark.float32
def test_products_rounded_as_on_a_gpu_still_give_an_undamped_step(monkeypatch):
    """A softmax's factor is singular, and along its null vector such a gradient is only rounding error."""
    monkeypatch.setattr("natgrad.optimizer.directions.PRODUCT_EPS", {jax.default_backend(): 2.0**-10})
    params, batch = problem()
    params |= {"w2": 0 * params["w2"]}
    model = natgrad.Model(lambda p, x: MODEL.apply(p, x), MODEL.likelihood)  # not yet compiled
    tx = natgrad.natural_gradient(model, batch, damping=0.0)
    exact = jax.jit(jax.grad(model.loss))(params, batch)
    rounded = jax.tree.map(lambda g: jax.lax.reduce_precision(g, 8, 10), exact)
    steps = [
        np.asarray(tx.update(g, tx.init(params), params, batch=batch)[0]["w2"]) for g in (exact, rounded)
    ]
    steps = [step - step.mean(1, keepdims=True) for step in steps]  # a shift of all logits changes nothing
    assert np.linalg.norm(steps[1] - steps[0]) < 0.1 * np.linalg.norm(steps[0])
