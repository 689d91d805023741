"""Wrappers whose examples are in docs/integrations.md run there. These are their guards and identities."""

import functools

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import natgrad
from natgrad.likelihoods import Gaussian
from tests.oracle import flatten
from tests.training import MODEL, apply, problem, stepper, train

both = pytest.mark.parametrize("optimizer", [natgrad.kfac, natgrad.natural_gradient])


def test_a_forgotten_batch_shows_the_line_to_write():
    params, batch = problem()
    state = TrainState.create(apply_fn=apply, params=params, tx=natgrad.natural_gradient(MODEL, batch))
    with pytest.raises(ValueError, match=r"tx\.update\(grads, opt_state, params, batch=batch\)"):
        state.apply_gradients(grads=params)


@pytest.mark.slow
def test_a_partition_equals_a_model_of_that_part():
    params, batch = problem()
    labels = {name: "natural" if name == "w2" else "frozen" for name in params}

    def partition(**options):
        natural = natgrad.natural_gradient(MODEL, batch, **options)
        return optax.partition({"natural": natural, "frozen": optax.set_to_zero()}, labels)

    with pytest.raises(ValueError, match="like=params"):
        partition().init(params)
    actual, _, _ = train(MODEL, partition(like=params), params, batch, 3, all_params=params)
    head = natgrad.Model(lambda w, x: apply(params | {"w2": w}, x), MODEL.likelihood)
    expected, _, _ = train(head, natgrad.natural_gradient(head, batch), params["w2"], batch, 3)
    np.testing.assert_allclose(flatten(actual), flatten(params | {"w2": expected}), atol=1e-10)


@pytest.mark.slow
@pytest.mark.free_promotion  # optax's wrappers promote
def test_wrappers_change_nothing():
    params, batch = problem()
    injected = optax.inject_hyperparams(natgrad.natural_gradient)(MODEL, batch, learning_rate=0.5)
    guarded = optax.apply_if_finite(optax.chain(injected, optax.identity()), 3)
    wrapped = optax.MultiSteps(guarded, 2, accumulator_dtype=float)  # its default rounds to float32
    actual, state, _ = train(MODEL, wrapped, params, batch, 6)
    expected, plain, _ = train(MODEL, natgrad.natural_gradient(MODEL, batch, 0.5), params, batch, 3)
    np.testing.assert_allclose(
        *(flatten((p, natgrad.diagnostics(s))) for p, s in ((actual, state), (expected, plain))), atol=1e-9
    )


def accumulated(tx, params, batches):
    """The parameters and the state after each step under `MultiSteps`, on micro-batches [steps, k, ...]."""
    wrapped = optax.MultiSteps(tx, batches.inputs.shape[1], accumulator_dtype=float)

    def micro_step(carry, batch):
        return stepper(MODEL, wrapped)(*carry, batch)[:2], None

    def step(carry, batches):
        return (jax.lax.scan(micro_step, carry, batches)[0],) * 2

    return jax.lax.scan(step, (params, wrapped.init(params)), batches)[1]


@pytest.mark.slow
@pytest.mark.free_promotion
def test_kfac_steps_as_far_and_trains_as_well_on_micro_batches_of_any_size():
    params, batch = problem(rows=128)
    tx, lengths, losses = natgrad.kfac(MODEL, batch, optax.linear_schedule(1.0, 0.0, 40)), [], []
    order = np.random.default_rng(0).permuted(np.tile(np.arange(128), (40, 1)), axis=1)
    for size in (128, 64, 2):
        micro = jax.tree.map(lambda x, n=size: np.asarray(x)[order.reshape(40, -1, n)], batch)
        path, _ = accumulated(tx, params, micro)
        path = [params, *(jax.tree.map(lambda x, t=t: np.asarray(x)[t], path) for t in range(40))]
        lengths.append(np.linalg.norm(np.diff([flatten(p) for p in path], axis=0), axis=1))
        losses.append(MODEL.loss(path[-1], batch))
    np.testing.assert_allclose(lengths[1:], [lengths[0]] * 2, rtol=0.1)
    assert max(losses) < 1.2 * losses[0] and losses[0] < MODEL.loss(params, batch) / 2


@pytest.mark.slow
@pytest.mark.free_promotion
def test_kfac_takes_the_accumulated_step_wherever_the_padding_falls():
    params, batch = problem()
    tx, plain = natgrad.kfac(MODEL, batch), batch._replace(weights=np.ones(32))
    padding = batch._replace(inputs=batch.inputs * np.nan, weights=np.zeros(32))
    expected, state, _ = train(MODEL, tx, params, plain, 20)

    def after(*pairs):
        micro = jax.tree.map(lambda *x: np.reshape(x, (20, 2, *x[0].shape)), *pairs * (40 // len(pairs)))
        return jax.tree.map(lambda x: x[-1], accumulated(tx, params, micro))

    np.testing.assert_allclose(flatten(after(padding, plain)[0]), flatten(expected), atol=1e-9)
    for order in [(plain, padding), (plain, padding, padding, plain)]:
        actual, state = after(*order)
        assert natgrad.diagnostics(state).skipped == 0
        assert MODEL.loss(actual, batch) < 1.5 * MODEL.loss(expected, batch) < MODEL.loss(params, batch)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["freeze", "stop_gradient"])
def test_kfac_never_moves_a_frozen_bias(way):
    model = natgrad.Model(lambda p, x: x @ p["w"] + p["b"], Gaussian())
    x = np.random.default_rng(0).normal(1, size=(16, 3))
    batch, start = natgrad.Batch(x, x[:, :2]), {"w": np.ones((3, 2)), "b": np.ones(2)}
    tx = natgrad.kfac(model, batch)
    if way == "freeze":
        tx = optax.chain(optax.freeze({"w": False, "b": True}), tx)

    def loss(p):
        return model.loss(p if way == "freeze" else p | {"b": jax.lax.stop_gradient(p["b"])}, batch)

    params, state = start, tx.init(start)
    for _ in range(3):
        updates, state = tx.update(jax.grad(loss)(params), state, params, batch=batch)
        params = optax.apply_updates(params, updates)
    assert (params["b"] == 1).all() and loss(params) < loss(start)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["diagonal", "kfac", "dense"])
def test_proximal_solves_its_equation_for_the_leaves_that_are_not_frozen(structure):
    params, batch = problem()
    fisher = natgrad.fisher(MODEL, params, batch, structure=structure)
    penalty = natgrad.EWC(fisher, jax.tree.map(lambda x: x + 1, params), 100.0)
    freeze = optax.freeze({name: name == "b1" for name in params})
    tx, grads = optax.chain(freeze, optax.sgd(0.1), natgrad.proximal(0.1)), jax.tree.map(np.ones_like, params)
    updates, _ = tx.update(grads, tx.init(params), params, penalty=penalty)
    pull = jax.grad(penalty)(optax.apply_updates(params, updates))
    assert not updates["b1"].any()
    for name in ("w1", "scale", "w2"):
        np.testing.assert_allclose(updates[name], -0.1 * (1 + pull[name]), atol=1e-8)


@both
def test_orbax_restores_the_state_of_an_empty_group(optimizer, tmp_path):
    params, batch = problem()
    natural = optimizer(MODEL, batch, like=params)
    tx = optax.partition({"natural": natural, "sgd": optax.sgd(1.0)}, dict.fromkeys(params, "sgd"))
    state = tx.init(params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        restored = checkpointer.restore(tmp_path / "state", state)
    updates, _ = tx.update(params, restored, params, batch=batch, all_params=params)
    np.testing.assert_array_equal(flatten(updates), -flatten(params))


@both
def test_flatten_is_refused_with_the_way_out(optimizer):
    params, batch = problem()
    with pytest.raises(ValueError, match=r"optax\.flatten.*leave that wrapper off"):
        optax.flatten(optimizer(MODEL, batch)).init(params)


@pytest.mark.slow
@pytest.mark.free_promotion
@both
def test_lookahead_works_as_its_error_says(optimizer):
    params, batch = problem()
    tx, pair = optimizer(MODEL, batch), optax.LookaheadParams.init_synced(params)
    grads, state = jax.grad(MODEL.loss)(params, batch), optax.lookahead(tx, 1, 0.5).init(pair)
    with pytest.raises(ValueError, match=r"optax\.lookahead(.|\n)*partial\(tx\.update, batch=batch\)"):
        optax.lookahead(tx, 1, 0.5).update(grads, state, pair)
    bound = optax.GradientTransformation(tx.init, functools.partial(tx.update, batch=batch))
    updates, _ = optax.lookahead(bound, 1, 0.5).update(grads, state, pair)
    plain, _ = tx.update(grads, tx.init(params), params, batch=batch)
    np.testing.assert_allclose(flatten(updates.slow), flatten(plain) / 2)


@pytest.mark.slow
def test_integer_leaves_stay_as_they_are():
    params, batch = problem()
    params |= {"count": np.int32(2**30 + 1)}
    tx = natgrad.natural_gradient(MODEL, batch)
    updates, _ = tx.update(
        jax.grad(MODEL.loss, allow_int=True)(params, batch), tx.init(params), params, batch=batch
    )
    assert optax.apply_updates(params, updates)["count"] == 2**30 + 1


def test_wrong_arguments_are_named():
    params, batch = problem()
    tx = natgrad.natural_gradient(MODEL, batch)
    with pytest.raises(ValueError, match="damping must be"):
        natgrad.natural_gradient(MODEL, batch, damping=-1.0)
    with pytest.raises(TypeError, match=r"natgrad\.EWC"):
        tx.update(params, tx.init(params), params, batch=batch, penalty=lambda p: 0.0)
    with pytest.raises(ValueError, match="needs targets"):
        tx.update(params, tx.init(params), params, batch=natgrad.Batch(batch.inputs))
    with pytest.raises(ValueError, match="found 0"):
        natgrad.diagnostics(optax.adam(1.0).init(params))
