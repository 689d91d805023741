"""`natgrad.kfac` as users call it. Most tests share one compiled update."""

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
LINEAR = natgrad.Model(lambda w, x: x @ w, Gaussian())


@pytest.fixture
def start():
    params, batch = problem(np.float32)
    return params, batch._replace(weights=np.ones(32, np.float32))


def run(
    params, batch, steps, change=lambda grads, step: grads, seen=None, penalty=lambda step: None, **options
):
    """Every step's update, and the last state. The optimizer sees no targets."""
    tx = natgrad.kfac(MODEL, batch, **options)
    state, history = tx.init(params), []
    for step in range(steps):
        data = (batch if seen is None else seen(step))._replace(targets=None)
        updates, state = tx.update(
            change(gradient(params, batch), step), state, params, batch=data, penalty=penalty(step)
        )
        params = apply_updates(params, updates)
        history.append(flatten(updates))
    return np.array(history), state


def times(factor, tree):
    return jax.tree.map(lambda x: np.float32(factor) * np.asarray(x), tree)


def cosine(x, y):
    return np.dot(x, y) / np.linalg.norm(x) / np.linalg.norm(y)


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
        size = (4 / (1 + t / 25) ** 0.5) ** 0.5
        step, state = tx.update(g.astype(np.float32), state, w, batch=batch)
        rate = float(natgrad.diagnostics(state).rate)
        np.testing.assert_allclose(step, -rate * (size * direction / length + 0.3 * 2.0), rtol=1e-4)


@pytest.mark.slow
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
    steady, _ = run(*start, 23, learning_rate=0.1, damping=1e-3)
    jumping, _ = run(*start, 23, learning_rate=0.1, damping=lambda step: 1e3 if step > 20 else 1e-3)
    np.testing.assert_array_equal(jumping[:21], steady[:21])
    assert np.linalg.norm(jumping[21] - steady[21]) > 0.5 * np.linalg.norm(steady[21])


def test_a_batch_of_padding_alone_is_no_step(start):
    _, batch = start
    padding = batch._replace(weights=0 * batch.weights)
    steps, _ = run(*start, 6, lambda grads, t: times(t != 2, grads), lambda t: padding if t == 2 else batch)
    assert not steps[2].any()
    np.testing.assert_array_equal(np.delete(steps, 2, 0), run(*start, 5)[0])


def test_an_estimate_that_falls_on_padding_waits_for_the_next_batch(start):
    _, batch = start
    padding, other = (
        batch._replace(weights=0 * batch.weights),
        batch._replace(inputs=batch.inputs[:, ::-1] * 5),
    )

    def with_at_17(data):
        return run(*start, 18, seen=lambda t: {16: padding, 17: data}.get(t, batch), learning_rate=0.1)[0]

    same, changed = with_at_17(batch), with_at_17(other)
    assert same[16].all() and cosine(same[17], changed[17]) < 0.99


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["b1", "w1", "scale"])
def test_a_leaf_stops_with_its_gradient_whatever_momentum_decay_and_penalty_would_do(start, frozen):
    params, _ = start
    penalty = natgrad.EWC(Diagonal.of(jax.tree.map(jnp.ones_like, params)), times(2, params), 0.1)
    own = flatten({name: np.full(x.shape, name == frozen, float) for name, x in params.items()}) == 1
    steps, _ = run(
        *start,
        6,
        lambda grads, t: grads | {frozen: times(t < 3, grads[frozen])},
        penalty=lambda _: penalty,
        weight_decay=0.1,
    )
    assert steps[:3].all() and steps[:, ~own].all() and not steps[3:, own].any()


@pytest.mark.slow
@pytest.mark.parametrize("max_factor_size", [None, 1])
def test_a_layer_with_a_frozen_bias_steps_as_one_without_it(start, max_factor_size):
    params, batch = start
    params, batch = params | {"b1": jnp.ones(3)}, batch._replace(inputs=batch.inputs + 3)
    options = {"weight_decay": 0.1, "max_factor_size": max_factor_size}
    freeze = optax.freeze({name: name == "b1" for name in params})
    actual, _, _ = train(MODEL, optax.chain(freeze, natgrad.kfac(MODEL, batch, **options)), params, batch, 5)
    model = natgrad.Model(lambda p, x: apply(p | {"b1": params["b1"]}, x), MODEL.likelihood)
    rest = {name: x for name, x in params.items() if name != "b1"}
    expected, _, _ = train(model, natgrad.kfac(model, batch, **options), rest, batch, 5)
    np.testing.assert_allclose(flatten(actual), flatten(params | expected), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["diagonal", "kfac"])
def test_the_steps_are_continuous_in_the_strength_of_a_penalty_down_to_none(start, structure):
    params, batch = start
    fisher = natgrad.fisher(MODEL, params, batch, structure=structure)

    def under(fisher, strength):
        return run(*start, 6, penalty=lambda _: natgrad.EWC(fisher, times(0.5, params), strength))[0]

    plain, _ = run(*start, 6)
    for steps in (under(fisher, 0.0), under(fisher, 1e-12), under(0 * fisher, 1.0)):
        np.testing.assert_allclose(steps, plain, atol=1e-5)
    distances = [np.linalg.norm(under(fisher, strength) - plain) for strength in (5e-5, 5e-4, 5e-3)]
    np.testing.assert_allclose(np.divide(distances[1:], distances[:-1]), 10, rtol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("before", ["none", "weak", "mirrored"])
def test_a_new_penalty_counts_from_its_first_step(before):
    """The mirrored penalty differs only off its diagonal, where it holds w₀ − w₁ in place of w₀ + w₁."""
    w, batch = jnp.zeros(2), natgrad.Batch(np.eye(2, dtype=np.float32))

    def holding(direction, strength):
        return natgrad.EWC(
            natgrad.fisher(LINEAR, w, natgrad.Batch(np.float32([direction])), structure="kfac"), w, strength
        )

    old = {"none": None, "weak": holding([1, 1], 1e-3), "mirrored": holding([1, -1], 1e4)}[before]
    tx, g = natgrad.kfac(LINEAR, batch), np.float32([1, 0])
    state = tx.init(w)
    for penalty in [old] * 18 + [holding([1, 1], 1e4)]:
        step, state = tx.update(g, state, w, batch=batch, penalty=penalty)
    assert cosine(step, [-1, 1]) > 0.9999


@pytest.mark.slow
def test_a_layer_comes_to_rest_as_its_gradient_fades(start):
    steps, _ = run(*start, 150, lambda grads, step: times(1 if step < 5 else 1e-12, grads), learning_rate=0.1)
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


def test_a_stored_state_carries_on_and_another_version_gives_no_step(start):
    (params, batch), (_, state) = start, run(*start, 3)
    tx, grads, batch = natgrad.kfac(MODEL, batch), gradient(*start), batch._replace(targets=None)
    restored = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    np.testing.assert_array_equal(
        *(flatten(tx.update(grads, s, params, batch=batch)[0]) for s in (restored, state))
    )
    older, newer = (state._replace(version=jnp.int32(version)) for version in (1, 99))
    for other in (older, newer, serialization.to_state_dict(state)):
        with pytest.raises(ValueError, match="upgrade_state"):
            tx.update(grads, other, params, batch=batch)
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


@pytest.mark.slow
def test_a_model_that_reads_a_changed_variable_gets_its_new_factors():
    scales, batch, w = [1.0, 1.0], natgrad.Batch(np.eye(2, dtype=np.float32)), jnp.zeros(2)
    tx = natgrad.kfac(
        natgrad.Model(lambda w, x: (x * np.float32(scales)) @ w, Gaussian()), batch, damping=0.0
    )
    before, _ = tx.update(w + 1, tx.init(w), w, batch=batch)
    scales[1] = 2.0
    after, _ = tx.update(w + 1, tx.init(w), w, batch=batch)
    np.testing.assert_allclose([before[0] / before[1], after[0] / after[1]], [1, 4], rtol=1e-4)


def test_wrong_arguments_are_named(start):
    params, batch = start
    tx = natgrad.kfac(MODEL, batch)
    with pytest.raises(ValueError, match="weight_decay must be"):
        natgrad.kfac(MODEL, batch, weight_decay=-1.0)
    with pytest.raises(ValueError, match="one boolean for each leaf"):
        by_entry = natgrad.kfac(MODEL, batch, mask=jax.tree.map(lambda x: x > 0, params))
        by_entry.update(params, tx.init(params), params, batch=batch)
    with pytest.raises(ValueError, match="batch=batch"):
        tx.update(params, tx.init(params), params)
    with pytest.raises(TypeError, match=r"natgrad\.EWC"):
        tx.update(params, tx.init(params), params, batch=batch, penalty=lambda p: 0.0)
    with pytest.raises(ValueError, match="shaped like params"):
        tx.update(params["w1"], tx.init(params), params, batch=batch)


def test_a_batch_far_larger_than_its_factors_is_whitened_alike_however_its_rows_are_sorted():
    x = np.random.default_rng(0).normal(size=(20_001, 3)) * [1, 3, 10]
    x = x[np.abs(x[:, 2]).argsort()]
    batch, w, g = natgrad.Batch(np.float32(x)), jnp.ones(3), np.float32([1, 3, 10])
    tx, a = natgrad.kfac(LINEAR, batch), x.T @ x / len(x)
    step, _ = tx.update(g, tx.init(w), w, batch=batch)
    assert cosine(-step, np.linalg.solve(a + 0.1 * np.trace(a) / 3 * np.eye(3), g)) > 0.999
