"""Models in half precision: neither their sums nor their range may reach the Fisher."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad import Batch, Model
from natgrad.likelihoods import Gaussian

pytestmark = pytest.mark.float32
TABLE, ONE_ID = np.ones((2, 1), np.float32), np.zeros((4, 512), np.int32)


def test_a_lookup_sums_its_rows_in_float32():
    model = Model(lambda table, ids: table.astype(jnp.bfloat16)[ids], Gaussian())
    F = natgrad.fisher(model, TABLE, Batch(np.zeros(4000, np.int32)), structure="implicit")
    np.testing.assert_allclose(F.matvec(TABLE), [[1], [0]], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [jnp.positive, jax.nn.relu])
def test_a_float16_product_has_the_range_of_float32(activation):
    model, batch = (
        Model(lambda w, x: activation(x @ w), Gaussian()),
        Batch(np.full((400, 1), 200, np.float16)),
    )
    F = natgrad.fisher(model, np.ones(1, np.float16), batch, structure="implicit")
    for size in (1.0, 1e-12, 1e12):
        np.testing.assert_allclose(F.matvec(np.float32([size])), 40_000 * size, rtol=1e-5)
    np.testing.assert_allclose(F.solve(np.float32([1])), 1 / 40_000, rtol=1e-5)


@pytest.mark.parametrize("structure", ["diagonal", "dense", "implicit"])
def test_a_pooled_lookup_is_not_taken_for_coupled(structure):
    model = Model(lambda table, ids: table.astype(jnp.bfloat16)[ids].mean(1), Gaussian())
    F = natgrad.fisher(model, TABLE, Batch(ONE_ID), structure=structure)
    np.testing.assert_allclose(F.to_dense(), [[1, 0], [0, 0]], rtol=1e-5)


def in_a_scan(w, ids):
    def step(total, x):
        return total + (w[0] * x.astype(w.dtype)).astype(jnp.float32), None

    return jax.lax.scan(step, jnp.zeros(len(ids)), 1 + ids.T)[0]


def in_a_branch(w, ids):
    return jax.lax.cond(w[0] > 0, lambda: w[ids], lambda: -w[ids]).sum(1)


def in_a_custom_rule(w, ids):
    lookup = jax.custom_vjp(lambda w, ids: w[ids])
    lookup.defvjp(lambda w, ids: (w[ids], ids), lambda ids, g: (jnp.zeros(2, g.dtype).at[ids].add(g), None))
    return lookup(w, ids).sum(1)


def in_a_scatter(w, ids):
    return jax.vmap(lambda i: jax.ops.segment_sum(w[i], i, 1))(ids)


@pytest.mark.slow
@pytest.mark.parametrize("apply", [in_a_scan, in_a_branch, in_a_custom_rule, in_a_scatter])
def test_a_gradient_sums_its_positions_in_float32(apply):
    F = natgrad.fisher(Model(apply, Gaussian()), jnp.ones(2, jnp.bfloat16), Batch(ONE_ID))
    np.testing.assert_allclose(F.diagonal(), [512**2, 0])


@pytest.mark.slow
def test_noise_that_is_drawn_in_half_precision():
    model = Model(lambda w, x, key: w * jax.random.uniform(key, x.shape, x.dtype), Gaussian())
    batch = Batch(jnp.ones(2000, jnp.bfloat16), context=jax.random.key(0))
    assert natgrad.fisher(model, jnp.bfloat16(1), batch).trace() == pytest.approx(1 / 3, rel=0.06)


@pytest.mark.parametrize("structure", ["diagonal", "kfac"])
def test_bfloat16_sums_in_float32(structure):
    x = jnp.ones((1000, 1), jnp.bfloat16)
    fisher = natgrad.fisher(
        Model(lambda w, x: x @ w, Gaussian()),
        x[0],
        Batch(x, weights=x[:, 0]),
        structure=structure,
        chunk_size=1,
    )
    assert (fisher.count, fisher.trace(), fisher.trace().dtype) == (1000, 1, jnp.float32)


@pytest.mark.slow
def test_a_bfloat16_scale_sums_its_positions_in_float32():
    ones = jnp.ones((2, 1000), jnp.bfloat16)
    model = Model(lambda s, x: (s * x).sum(1, dtype=jnp.float32), Gaussian())
    assert natgrad.fisher(model, ones[0, 0], Batch(ones)).trace() == 1000**2
