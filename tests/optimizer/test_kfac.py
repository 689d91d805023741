"""`natgrad.kfac` as users call it. Most tests share one compiled update."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import natgrad
from natgrad.likelihoods import Categorical, Gaussian
from natgrad.operators import Diagonal
from tests.oracle import flatten
from tests.training import MODEL, apply, problem, train

pytestmark = pytest.mark.float32
gradient = jax.jit(jax.grad(MODEL.loss))
apply_updates = jax.jit(optax.apply_updates)
STORED = Path(__file__).parents[1] / "formats" / "kfac-v1.msgpack"  # after three steps from `start`
LINEAR = natgrad.Model(lambda w, x: x @ w, Gaussian())


@pytest.fixture
def start():
    params, batch = problem(np.float32)
    return params, batch._replace(weights=np.ones(32, np.float32))


def run(params, batch, steps, change=lambda grads, step: grads, seen=None, **options):
    """Every step's update, and the last state. The optimizer sees no targets."""
    tx = natgrad.kfac(MODEL, batch, **options)
    state, history = tx.init(params), []
    for step in range(steps):
        data = (batch if seen is None else seen(step))._replace(targets=None)
        updates, state = tx.update(change(gradient(params, batch), step), state, params, batch=data)
        params = apply_updates(params, updates)
        history.append(flatten(updates))
    return np.array(history), state


def times(factor, tree):
    return jax.tree.map(lambda x: np.float32(factor) * np.asarray(x), tree)


def test_a_linear_model_takes_the_steps_of_the_formula():
    normal = np.random.default_rng(0).normal
    x, grads = normal(size=(32, 4)) * [1, 3, 10, 0.1], normal(size=(7, 4))
    batch, w = natgrad.Batch(x.astype(np.float32)), jnp.full(4, 2.0)
    tx = natgrad.kfac(LINEAR, batch, 0.5, weight_decay=0.3)
    a = x.T @ x / 32
    inverse = np.linalg.inv(a + 0.1 * np.trace(a) / 4 * np.eye(4))
    state, momentum, peak = tx.init(w), 0, 0
    for t, g in enumerate(grads):
        beta = 1 - 1 / (4 + t / 50)
        momentum = beta * momentum + g
        direction = inverse @ (g + beta * momentum)
        peak = max(np.linalg.norm(direction), beta**0.5 * peak)
        length = max(np.linalg.norm(direction), peak / 3)
        rate = 0.5 * 0.08 * (32 / (32 + 128)) ** 0.5 * min((t + 1) / 5, 1)
        step, state = tx.update(g.astype(np.float32), state, w, batch=batch)
        np.testing.assert_allclose(step, -rate * (4**0.5 * direction / length + 0.3 * 2.0), rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-25, 128, 1e25])
def test_the_scale_of_the_gradients_does_not_matter(start, scale):
    scaled, _ = run(*start, 6, lambda grads, _: times(scale, grads))
    np.testing.assert_allclose(scaled, run(*start, 6)[0], atol=1e-5)
    assert np.abs(scaled).min(1).all()  # every parameter moves


@pytest.mark.slow
def test_rows_of_weight_zero_change_nothing(start):
    params, batch = start
    padded = natgrad.Batch(*(np.concatenate([x, np.zeros_like(x)]) for x in batch[:3]))
    padded.inputs[32:] = np.nan
    np.testing.assert_allclose(run(params, batch, 3, seen=lambda _: padded)[0], run(*start, 3)[0], atol=1e-6)


@pytest.mark.parametrize("fault", ["gradient", "inputs", "weights"])
def test_a_bad_batch_is_skipped_and_leaves_no_trace(start, fault):
    _, batch = start
    bad = batch if fault == "gradient" else batch._replace(**{fault: getattr(batch, fault) * np.nan})
    steps, state = run(
        *start,
        6,
        lambda grads, step: times(np.inf if step == 2 and fault == "gradient" else 1, grads),
        lambda step: bad if step == 2 else batch,
    )
    assert not steps[2].any() and natgrad.diagnostics(state).skipped == 1
    np.testing.assert_allclose(np.delete(steps, 2, 0), run(*start, 5)[0], atol=1e-7)


def test_a_late_change_of_damping_takes_effect_at_once(start):
    steady, _ = run(*start, 203, learning_rate=0.1, damping=1e-3)
    jumping, _ = run(*start, 203, learning_rate=0.1, damping=lambda step: 1e3 if step > 200 else 1e-3)
    np.testing.assert_array_equal(jumping[:201], steady[:201])
    assert np.linalg.norm(jumping[201] - steady[201]) > 0.5 * np.linalg.norm(steady[201])


def test_a_layer_comes_to_rest_when_its_gradient_stops(start):
    steps, _ = run(*start, 150, lambda grads, step: times(step < 5, grads), learning_rate=0.1)
    assert np.abs(steps[-1]).max() < 0.01 * np.abs(steps[4]).max()


def test_weight_decay_is_apart_from_the_gradient_and_follows_its_mask(start):
    params, _ = start
    mask = {name: name.startswith("w") for name in params}
    plain, state = run(*start, 1)
    expected = (
        -0.5 * natgrad.diagnostics(state).rate * flatten({k: x * float(mask[k]) for k, x in params.items()})
    )
    for form in (mask, lambda params: jax.tree.map(lambda x: x.ndim > 1, params)):
        np.testing.assert_allclose(
            (run(*start, 1, weight_decay=0.5, mask=form)[0] - plain)[0], expected, atol=1e-7
        )


def test_a_stored_state_carries_on_and_a_newer_one_gives_no_step(start):
    (params, batch), (_, state) = start, run(*start, 3)
    tx, grads, batch = natgrad.kfac(MODEL, batch), gradient(*start), batch._replace(targets=None)
    restored = serialization.from_bytes(tx.init(params), STORED.read_bytes())
    np.testing.assert_allclose(
        *(flatten(tx.update(grads, s, params, batch=batch)[0]) for s in (restored, state)), atol=1e-5
    )
    newer = state._replace(version=jnp.int32(99))
    with pytest.raises(ValueError, match="version 99"):
        tx.update(grads, newer, params, batch=batch)
    assert np.isnan(flatten(jax.jit(tx.update)(grads, newer, params, batch=batch)[0])).all()


def test_optax_finds_the_parameters_in_the_state_and_may_leave_kfac_none(start):
    params, batch = start
    tx = natgrad.kfac(MODEL, batch, like=params)
    state = optax.tree_map_params(tx, jnp.ones_like, tx.init(params))
    assert flatten(state.momentum).all() and not flatten(state.whitening).any()
    split = optax.partition({"kfac": tx, "sgd": optax.sgd(1.0)}, dict.fromkeys(params, "sgd"))
    updates, _ = split.update(params, split.init(params), params, batch=batch, all_params=params)
    np.testing.assert_array_equal(flatten(updates), -flatten(params))


@pytest.mark.slow
@pytest.mark.free_promotion  # optax's MultiSteps promotes
def test_wrappers_change_nothing_and_a_partition_equals_a_model_of_that_part(start):
    params, batch = start
    injected = optax.inject_hyperparams(natgrad.kfac, static_args="like")(MODEL, batch, 0.5, like=params)
    labels = {name: "kfac" if name == "w2" else "frozen" for name in params}
    split = optax.partition({"kfac": injected, "frozen": optax.set_to_zero()}, labels)
    wrapped = optax.MultiSteps(optax.apply_if_finite(split, 3), 2)
    actual, _, _ = train(MODEL, wrapped, params, batch, 6, all_params=params)
    head = natgrad.Model(lambda w, x: apply(params | {"w2": w}, x), MODEL.likelihood)
    expected, _, _ = train(head, natgrad.kfac(head, batch, 0.5), params["w2"], batch, 3)
    np.testing.assert_allclose(flatten(actual), flatten(params | {"w2": expected}), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["gradient", "penalty"])
def test_a_further_term_leads_to_the_optimum_of_the_sum(way):
    normal = np.random.default_rng(0).normal
    x, y, w = normal(size=(128, 4)).astype(np.float32), normal(size=128).astype(np.float32), jnp.zeros(4)
    batch, pull = natgrad.Batch(x, y), natgrad.EWC(Diagonal.of(jnp.ones(4)), jnp.ones(4), 3.0)
    tx = natgrad.kfac(LINEAR, batch, optax.linear_schedule(1.0, 0.0, 300))
    if way == "gradient":
        tx = optax.chain(optax.stateless(lambda g, w: g + 3 * (w - 1)), tx)
    w, _, _ = train(LINEAR, tx, w, batch, 300, **({"penalty": pull} if way == "penalty" else {}))
    np.testing.assert_allclose(
        w, np.linalg.solve(x.T @ x / 128 + 3 * np.eye(4), x.T @ y / 128 + 3), atol=1e-3
    )


@pytest.mark.slow
def test_bfloat16_trains_a_composite_whose_rows_are_coupled():
    params, batch = problem(jnp.bfloat16)
    normed = natgrad.Model(lambda p, x: jax.nn.standardize(x @ p["w1"], 0) @ p["w2"], Categorical())
    model, data = natgrad.Composite({"plain": MODEL, "normed": normed}), {"plain": batch, "normed": batch}
    tx = natgrad.kfac(model, data, optax.linear_schedule(1.0, 0.0, 100))
    params, state, losses = train(model, tx, params, data, 100)
    assert losses[-1] < losses[0] / 4
    assert (params["w1"].dtype, state.momentum["w1"].dtype) == (jnp.bfloat16, jnp.float32)


def test_wrong_arguments_are_named(start):
    params, batch = start
    tx = natgrad.kfac(MODEL, batch)
    with pytest.raises(ValueError, match="weight_decay must be"):
        natgrad.kfac(MODEL, batch, weight_decay=-1.0)
    with pytest.raises(ValueError, match="batch=batch"):
        tx.update(params, tx.init(params), params)
    with pytest.raises(TypeError, match=r"natgrad\.EWC"):
        tx.update(params, tx.init(params), params, batch=batch, penalty=lambda p: 0.0)
    with pytest.raises(ValueError, match="shaped like params"):
        tx.update(params["w1"], tx.init(params), params, batch=batch)
