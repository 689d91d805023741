"""`natgrad.kfac` on the modules of linen, NNX and Equinox, and on several devices."""

import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import natgrad
from natgrad.likelihoods import Categorical
from tests.training import train

pytestmark = [pytest.mark.float32, pytest.mark.slow, pytest.mark.free_promotion]
TOKENS = np.arange(128, dtype=np.int32) % 8
BATCH = natgrad.Batch(TOKENS, TOKENS % 3)
STEPS = 100
RATE = optax.linear_schedule(1.0, 0.0, STEPS)


def assert_learned(start, params, loss):
    assert loss < 0.02
    assert all((x != y).all() for x, y in zip(*map(jax.tree.leaves, (start, params)), strict=True))


def test_linen_trains_its_embedding_norm_and_layer():
    net = nn.Sequential([nn.Embed(8, 4), nn.LayerNorm(), nn.Dense(3)])
    model, start = natgrad.Model(net.apply, Categorical()), jax.jit(net.init)(jax.random.key(0), TOKENS)
    params, _, losses = train(model, natgrad.kfac(model, BATCH, RATE), start, BATCH, STEPS)
    assert_learned(start, params, losses[-1])


def test_nnx_trains_through_its_own_optimizer():
    net = nnx.Sequential(nnx.Embed(8, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 3, rngs=nnx.Rngs(1)))
    graph, start = nnx.graphdef(net), jax.tree.map(np.array, nnx.state(net))
    model = natgrad.Model(lambda params, x: nnx.merge(graph, params)(x), Categorical())
    optimizer = nnx.Optimizer(net, natgrad.kfac(model, BATCH, RATE), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer):
        loss, grads = nnx.value_and_grad(lambda net: model.loss(nnx.state(net), BATCH))(net)
        optimizer.update(net, grads, batch=BATCH)
        return loss

    losses = [step(net, optimizer) for _ in range(STEPS)]
    assert_learned(start, nnx.state(net), losses[-1])


def test_equinox_trains_with_a_mask_that_is_itself_a_callable_module():
    start, static = eqx.partition(eqx.nn.MLP(8, 3, 8, 1, jax.nn.tanh, key=jax.random.key(0)), eqx.is_array)
    model = natgrad.Model(lambda p, x: jax.vmap(eqx.combine(p, static))(jax.nn.one_hot(x, 8)), Categorical())
    tx = natgrad.kfac(model, BATCH, RATE, weight_decay=0.01, mask=jax.tree.map(lambda x: x.ndim > 1, start))
    params, _, losses = train(model, tx, start, BATCH, STEPS)
    assert_learned(start, params, losses[-1])


def test_four_devices_take_the_steps_of_one():
    command = [sys.executable, "-m", "tests.optimizer.kfac_sharded"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    assert (
        subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, timeout=400).returncode == 0
    )
