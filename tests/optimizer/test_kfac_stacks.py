"""`kfac` stacks layers of one shape. Each must still step, and be restored, as if it were alone."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import natgrad
from natgrad.likelihoods import Gaussian
from tests.oracle import flatten

SHAPES = {"b": (3,), "scale": (3,), "w": (3, 3)}
BATCH = natgrad.Batch(np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32))


def apply(layers, x):
    for layer in layers:
        b, scale, w = (layer[name].reshape(shape) for name, shape in SHAPES.items())
        x = jnp.tanh(x @ w + b) * scale
    return x


MODEL = natgrad.Model(apply, Gaussian())


def random_layers(seed, dtype=np.float64):
    normal = np.random.default_rng(seed).normal
    return [{name: normal(size=shape).astype(dtype) for name, shape in SHAPES.items()} for _ in range(3)]


def apart(layers):
    """The same numbers, in shapes that no two layers share."""
    return [jax.tree.map(lambda x, i=i: x.reshape((1,) * i + x.shape), own) for i, own in enumerate(layers)]


@pytest.mark.slow
@pytest.mark.parametrize("penalised", [False, True])
def test_stacked_layers_step_as_they_do_apart_with_frozen_leaves_and_masked_decay(penalised):
    def steps(form):
        params, history = form(random_layers(0)), []
        tx = natgrad.kfac(
            MODEL, BATCH, weight_decay=0.5, mask=[True, False, {"b": False, "scale": True, "w": True}]
        )
        fisher = natgrad.fisher(MODEL, params, BATCH, structure="kfac") if penalised else None
        penalty, state = (
            natgrad.EWC(fisher, form(random_layers(9)), 0.3) if penalised else None,
            tx.init(params),
        )
        for seed in range(1, 5):
            grads = random_layers(seed)
            grads[0]["b"][:], grads[1]["scale"][:] = 0, 0
            grads[2]["w"] *= seed < 3
            updates, state = tx.update(form(grads), state, params, batch=BATCH, penalty=penalty)
            params = optax.apply_updates(params, updates)
            history.append(flatten(updates))
        return np.array(history), len(state.peaks)

    (together, few), (alone, many) = steps(list), steps(apart)
    assert (few, many) == (2, 6) and (together != 0).sum(1).tolist() == [39, 39, 30, 30]
    np.testing.assert_allclose(together, alone, atol=1e-12)


@pytest.mark.float32
def test_version_1_of_the_state_gives_each_member_of_a_stack_its_own_arrays():
    stored = serialization.msgpack_restore(
        (Path(__file__).parents[1] / "formats/kfac-deep-v1.msgpack").read_bytes()
    )
    like = natgrad.kfac(MODEL, BATCH).init(random_layers(0, np.float32))
    state = natgrad.upgrade_state(stored, like=like)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, like)
    assert state.stacks.tolist() == [-1, 1, 0] * 3
    for name in ("fisher", "inverse"):
        old, ((a, g), (_, diagonal)) = stored["whitening"][name], getattr(state.whitening, name)
        for i in range(3):
            np.testing.assert_array_equal(a[i], old["factors"][str(i)]["0"][0])
            np.testing.assert_array_equal(g[i], old["factors"][str(i)]["1"][0])
            np.testing.assert_array_equal(diagonal[i], old["diagonal"][str(3 * i + 1)])
            np.testing.assert_array_equal(state.shares[0][i], stored["size"]["shares"][str(i)][0])
    np.testing.assert_array_equal(np.concatenate(state.peaks), stored["size"]["peaks"])
