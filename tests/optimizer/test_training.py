"""Whole runs: the faults that users of other second-order optimizers have met."""

import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from sklearn.datasets import load_digits

import natgrad
from natgrad.likelihoods import Bernoulli, Categorical, Gaussian
from tests.training import MODEL, problem, stepper, train
from tests.zoo import ZOO

pytestmark = pytest.mark.float32
# One model for each way of taking products with the Jacobian. tests/estimation has the factors of them all.
KINDS = [
    "jax_custom_vjp",
    "jax_tied_autoencoder",
    "jax_lora",
    "linen_cnn",
    "linen_transformer",
    "linen_bfloat16_parameters",
]
KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["diagonal", "kfac", "ekfac", "dense"])
def test_it_learns_and_skips_nan_batches(structure):
    params, batch = problem()

    def batches(i):
        return batch._replace(inputs=batch.inputs * jnp.where((i == 0) | (i == 20), jnp.nan, 1))

    _, state, losses = train(
        MODEL, natgrad.natural_gradient(MODEL, batch, structure=structure), params, batches, 60
    )
    assert losses[-1] < 0.1 * losses[1]
    assert natgrad.diagnostics(state).skipped == 2
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow
def test_it_trains_each_kind_of_model(name):
    case = ZOO[name]()
    _, state, losses = train(
        case.model, natgrad.natural_gradient(case.model, case.batch), case.params, case.batch, 100
    )
    assert natgrad.diagnostics(state).skipped == 0
    assert losses[-10:].max() < losses[0]


@pytest.mark.slow
def test_a_factor_that_defeats_cholesky_still_gives_a_descent_direction():
    model, batch = (
        natgrad.Model(lambda w, x: x @ w, Gaussian()),
        natgrad.Batch(100 * jax.random.normal(KEY, (4, 64))),
    )
    tx, g = natgrad.scale_by_fisher(model, batch, damping=1e-3), jnp.ones(64)
    assert 0 < g @ tx.update(g, tx.init(g), g, batch=batch)[0] < np.inf


@pytest.mark.slow
@pytest.mark.parametrize("damping", [None, 0.0])
def test_zero_factors(damping):
    params, batch = problem()
    tx = natgrad.natural_gradient(MODEL, batch, damping=damping)
    update, gradient = jax.jit(tx.update), jax.jit(jax.grad(MODEL.loss))
    blank, headless = batch._replace(inputs=0 * batch.inputs), params | {"w2": 0 * params["w2"]}
    zero = jax.tree.map(jnp.zeros_like, params)
    for g, p, b in (
        (gradient(params, blank), params, blank),
        (gradient(headless, batch), headless, batch),
        (zero, params, batch),
    ):
        updates, state = update(g, tx.init(p), p, batch=b)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((updates, state)))
        assert natgrad.diagnostics(state).skipped == 0
        assert (optax.tree.norm(updates) > 0) == (optax.tree.norm(g) > 0)


@pytest.mark.slow
def test_an_easy_task_stays_learnt_and_a_task_switch_is_learnt_too():
    x, y = load_digits(return_X_y=True)
    rows = jnp.array([np.flatnonzero(np.isin(y, pair))[:340] for pair in ((0, 1), (2, 3))])
    x, y = jnp.asarray(x / 16), jnp.asarray(y)
    net = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(32), nn.relu, nn.Dense(10)])
    model = natgrad.Model(net.apply, Categorical())

    def batches(i):
        chosen = jax.random.choice(jax.random.fold_in(KEY, i), rows[i // 1000], (128,))
        return x[chosen], y[chosen]

    _, _, losses = train(model, natgrad.natural_gradient(model, batches(0)), net.init(KEY, x), batches, 1300)
    assert losses[100:1000].max() < 0.02
    assert losses[1000] > 5
    assert losses[-100:].max() < 0.02


@pytest.mark.slow
def test_dropout_and_batchnorm_in_training_mode():
    net = nn.Sequential(
        [
            nn.Dense(16),
            nn.BatchNorm(use_running_average=False),
            nn.relu,
            nn.Dropout(0.1, deterministic=False),
            nn.Dense(3),
        ]
    )
    _, batch = problem(rows=64)
    variables = net.init(KEY, batch.inputs)

    def apply(params, x, key):
        return net.apply(variables | {"params": params}, x, rngs={"dropout": key}, mutable="batch_stats")[0]

    def batches(i):
        return batch._replace(context=jax.random.fold_in(KEY, i))

    model = natgrad.Model(apply, Categorical())
    _, _, losses = train(model, natgrad.natural_gradient(model, batches(0)), variables["params"], batches, 80)
    assert losses[-10:].mean() < 0.15 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "x64"), [("float32", False), ("float32", True), ("bfloat16", False), ("bfloat16", True)]
)
def test_the_state_keeps_its_types_so_the_step_traces_once(dtype, x64):
    with jax.enable_x64(x64):
        params, batch = problem(dtype)
        tx = natgrad.natural_gradient(MODEL, batch, optax.linear_schedule(1.0, 0.0, 10))
        before = params, tx.init(params)
        for penalty in (None, natgrad.EWC.zero(MODEL, params, batch, structure="kfac")):
            after = jax.eval_shape(stepper(MODEL, tx), *before, batch, penalty=penalty)[:2]
            assert jax.tree.structure(after) == jax.tree.structure(before)
            for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
                assert (old.shape, old.dtype, old.weak_type) == (new.shape, new.dtype, new.weak_type)


def run_steps(count, saved=None):
    params, batch = problem()
    tx = natgrad.natural_gradient(MODEL, batch)
    carry, step = (params, tx.init(params)), jax.jit(stepper(MODEL, tx))
    carry = carry if saved is None else serialization.from_bytes(carry, saved.read_bytes())
    history = []
    for _ in range(count):
        history.append(carry := step(*carry, batch)[:2])
    return history


@pytest.mark.slow
def test_it_resumes_bit_for_bit_in_a_new_process(tmp_path):
    history, path = run_steps(7), tmp_path / "state"
    path.write_bytes(serialization.to_bytes(history[3]))
    script = (
        "import tests.conftest; from tests.optimizer.test_training import *;"
        "jax.config.update('jax_enable_x64', False);"
        "path = Path(sys.argv[1]); path.write_bytes(serialization.to_bytes(run_steps(3, path)[-1]))"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, cwd=Path(__file__).parents[2])
    jax.tree.map(
        np.testing.assert_array_equal, serialization.from_bytes(history[0], path.read_bytes()), history[6]
    )

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", history[3])
        checkpointer.wait_until_finished()
        jax.tree.map(
            np.testing.assert_array_equal, checkpointer.restore(tmp_path / "orbax", history[0]), history[3]
        )


@pytest.mark.slow
def test_online_ewc_over_200_tasks_and_100_000_steps_stays_finite_and_compiles_once():
    params, batch = problem(rows=8)
    tx, traces = natgrad.natural_gradient(MODEL, batch), []

    @jax.jit
    def task(params, state, penalty, key):
        traces.append(1)
        data = batch._replace(inputs=batch.inputs @ jax.random.orthogonal(key, 3))
        carry = jax.lax.fori_loop(
            0, 500, lambda _, c: stepper(MODEL, tx)(*c, data, penalty=penalty)[:2], (params, state)
        )
        return *carry, penalty.consolidate(
            natgrad.fisher(MODEL, carry[0], data, structure="kfac"), carry[0], decay=0.95
        )

    carry, live = (
        (params, tx.init(params), natgrad.EWC.zero(MODEL, params, batch, structure="kfac", strength=3.0)),
        [],
    )
    for i in range(200):
        carry = jax.block_until_ready(task(*carry, jax.random.key(i)))
        live.append(len(jax.live_arrays()))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(carry))
    assert (len(traces), carry[1].step, natgrad.diagnostics(carry[1]).skipped) == (1, 100_000, 0)
    assert live[-1] <= live[1]


@pytest.mark.slow
def test_a_small_ill_conditioned_logistic_regression_converges_to_rounding_error():
    rng = np.random.default_rng(0)
    white, rotation = rng.normal(size=(200, 16)), np.linalg.qr(rng.normal(size=(16, 16)))[0]
    y = rng.logistic(size=200) < white @ rng.normal(size=16) / 2
    batch = np.float32(white * np.geomspace(1, 0.03, 16) @ rotation), np.float32(y)
    model = natgrad.Model(lambda w, x: x @ w, Bernoulli())
    w = train(model, natgrad.natural_gradient(model, batch), jnp.zeros(16), batch, 150)[0]
    assert jnp.linalg.norm(jax.grad(model.loss)(w, batch)) < 1e-6
