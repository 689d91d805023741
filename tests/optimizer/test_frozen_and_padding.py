"""`natural_gradient` and `scale_by_fisher` where some leaves do not train, or some batches do not count."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad
from natgrad.likelihoods import Gaussian
from natgrad.operators import Diagonal
from tests.oracle import flatten
from tests.training import MODEL, problem, stepper, train

pytestmark = [pytest.mark.slow, pytest.mark.free_promotion]  # optax's wrappers promote
AFFINE = natgrad.Model(lambda p, x: x @ p["w"] + p["b"], Gaussian())
START = {"w": np.full((5, 1), 0.1), "b": np.array([0.5])}


def regression(rows):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 5)) + 1, rng.normal(size=(rows, 1))


@pytest.mark.parametrize(
    ("make", "structure", "rows"),
    [
        (natgrad.natural_gradient, "kfac", 8),
        (natgrad.natural_gradient, "ekfac", 8),
        (natgrad.natural_gradient, "diagonal", 8),
        (natgrad.natural_gradient, "dense", 8),
        (natgrad.natural_gradient, "implicit", 3),
        (natgrad.scale_by_fisher, "kfac", 8),
    ],
)
def test_a_frozen_bias_stays_and_the_weight_trains_as_if_it_were_a_constant(make, structure, rows):
    batch = regression(rows)
    tx = optax.chain(optax.freeze({"w": False, "b": True}), make(AFFINE, batch, structure=structure))
    actual = train(AFFINE, tx, START, batch, 3)[0]
    assert actual["b"] == START["b"]
    alone = natgrad.Model(lambda w, x: x @ w + START["b"], Gaussian())
    expected = train(alone, make(alone, batch, structure=structure), START["w"], batch, 3)[0]
    np.testing.assert_allclose(actual["w"], expected, rtol=1e-6)


def test_neither_momentum_nor_decay_nor_a_penalty_moves_a_leaf_once_it_is_frozen():
    batch = regression(8)
    penalty = natgrad.EWC(Diagonal.of(jax.tree.map(np.ones_like, START)), jax.tree.map(np.negative, START))
    tx = natgrad.natural_gradient(AFFINE, batch, 0.5, momentum=0.5, weight_decay=0.1)

    @jax.jit
    def step(params, state, frozen):
        def loss(p):
            return AFFINE.loss(p | {"b": jnp.where(frozen, jax.lax.stop_gradient(p["b"]), p["b"])}, batch)

        return tx.update(jax.grad(loss)(params), state, params, batch=batch, penalty=penalty)

    updates, state = step(START, tx.init(START), False)
    assert updates["b"] != 0
    updates, _ = step(optax.apply_updates(START, updates), state, True)
    assert updates["b"] == 0 and (updates["w"] != 0).all()


def padded(batch, is_padding):
    inputs = jnp.where(is_padding, jnp.nan, batch.inputs)
    return natgrad.Batch(inputs, batch.targets, jnp.where(is_padding, 0.0, jnp.ones(len(inputs))))


@pytest.mark.parametrize("make", [natgrad.natural_gradient, natgrad.scale_by_fisher])
def test_a_batch_of_padding_changes_no_later_step(make):
    params, batch = problem()
    tx = make(MODEL, batch)
    step = jax.jit(stepper(MODEL, tx))

    def run(paddings):
        carry = params, tx.init(params)
        for is_padding in paddings:
            *carry, loss = step(*carry, padded(batch, is_padding))
            assert (loss == 0) == is_padding
        return flatten(carry[0])

    np.testing.assert_allclose(run([True, False, False, True, False]), run([False] * 3), rtol=1e-12)


@functools.partial(jax.jit, static_argnums=0)
def accumulated(structure, first, period):
    """The loss after 40 updates of two micro-batches, with padding at `first` and once a `period` after."""
    params, batch = problem()
    natural = natgrad.natural_gradient(MODEL, batch, optax.linear_schedule(1.0, 0.0, 40), structure=structure)
    tx = optax.MultiSteps(natural, 2, accumulator_dtype=float)
    trained, state, _ = train(MODEL, tx, params, lambda i: padded(batch, i % period == first), 80)
    return MODEL.loss(trained, batch) / MODEL.loss(params, batch), natgrad.diagnostics(state).skipped


@pytest.mark.parametrize("structure", ["kfac", "dense"])
@pytest.mark.parametrize(
    ("first", "period", "share"),
    [(0, 2, 0.1), (1, 6, 0.1), (1, 2, 0.25)],
    ids=["first", "last at times", "always last"],
)
def test_a_micro_batch_of_padding_does_not_stall_training(structure, first, period, share):
    loss, skipped = accumulated(structure, first, period)
    assert loss < share and skipped == 0
