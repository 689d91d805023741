import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from natgrad.tracing.surgery import init_low_rank, weight_axes, with_low_rank

pytestmark = [pytest.mark.float32, pytest.mark.free_promotion]

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("layer", "example", "expected"),
    [
        (nn.Dense(3), (4,), ((0,), (1,))),
        (nn.Dense(1), (1,), ((0,), (1,))),
        (nn.Conv(2, (3, 3)), (5, 5, 4), ((0, 1, 2), (3,))),
        (nn.Conv(4, (3, 3), feature_group_count=4), (5, 5, 4), ((0, 1, 2), (3,))),
        (nn.DenseGeneral((2, 3)), (4,), ((0,), (1, 2))),
        (nn.DenseGeneral(5, axis=(1, 2)), (2, 3), ((0, 1), (2,))),
    ],
)
def test_a_linen_layer_has_its_outputs_last(layer, example, expected):
    x = np.ones((2, *example), np.float32)
    assert weight_axes(layer.apply, jax.eval_shape(layer.init, KEY, x), x) == [None, expected]


@pytest.mark.parametrize(
    ("make", "example", "expected"),
    [
        (lambda: eqx.nn.Linear(4, 4, key=KEY), (4,), ((1,), (0,))),
        (lambda: eqx.nn.Conv2d(4, 2, 3, key=KEY), (4, 5, 5), ((1, 2, 3), (0,))),
        (lambda: eqx.nn.Conv2d(4, 4, 3, groups=4, key=KEY), (4, 5, 5), ((1, 2, 3), (0,))),
    ],
)
def test_an_equinox_layer_has_its_outputs_first_and_its_bias_is_no_matrix(make, example, expected):
    x = np.ones((1, *example), np.float32)
    assert weight_axes(lambda layer, x: jax.vmap(layer)(x), jax.eval_shape(make), x) == [expected, None]


def test_a_table_and_a_stack_of_layers_are_matrices():
    def network(params, ids):
        table, stack, scale = params
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), table[ids], stack)[0] * scale

    params = [np.ones(shape, np.float32) for shape in ((5, 3), (2, 3, 3), (1, 3))]
    assert weight_axes(network, params, np.arange(2)) == [((0,), (1,)), ((1,), (2,)), None]


def test_an_adapter_starts_the_same_whichever_way_its_weight_is_stored():
    weight, x = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in ((400, 3), (2, 400)))

    @jax.jit(static_argnums=0)
    def after_a_step(product, weight):
        factors = init_low_rank(KEY, product, {"w": weight}, x, rank=4)
        grads = jax.grad(lambda factors: with_low_rank(product, {"w": weight}, factors, x).sum())(factors)
        return factors["w"], with_low_rank(product, {"w": weight}, jax.tree.map(jnp.add, factors, grads), x)

    start, outputs = after_a_step(lambda weights, x: x @ weights["w"], weight)
    _, transposed = after_a_step(lambda weights, x: x @ weights["w"].T, weight.T)
    assert np.var(start["a"]) == pytest.approx(1 / 400, rel=0.15)
    hidden = x @ start["a"]
    np.testing.assert_allclose(outputs, x @ weight + (hidden @ hidden.sum(0))[:, None], atol=1e-3)
    np.testing.assert_allclose(transposed, outputs, atol=1e-3)
