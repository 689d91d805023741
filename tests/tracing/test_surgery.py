import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from natgrad.tracing.surgery import dense_layers, weight_axes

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


def test_a_dense_layer_is_a_weight_that_is_multiplied_as_it_stands():
    def network(p, x):
        x = x @ p["forward"] @ p["transposed"].T @ p["reshaped"].reshape(4, 4)
        return jax.lax.scan(lambda x, w: (x @ w, None), x + p["table"][0], p["stack"])[0]

    shapes = {"forward": (3, 5), "reshaped": (16,), "stack": (2, 4, 4), "table": (2, 4), "transposed": (4, 5)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    found = dense_layers(network, weights, np.ones((1, 3), np.float32))
    assert found == [((0,), (1,)), None, None, None, ((1,), (0,))]
