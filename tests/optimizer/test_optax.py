"""Wrappers whose examples are in docs/integrations.md run there. These are their guards and identities."""

import jax
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import natgrad
from tests.oracle import flatten
from tests.training import MODEL, apply, problem, train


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
