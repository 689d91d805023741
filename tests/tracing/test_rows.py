"""The proof that rows are separate holds for the usual layers, and for nothing that mixes rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from natgrad.tracing.rows import rows_are_separate
from tests.zoo import ZOO

X = jax.ShapeDtypeStruct((4, 4, 4), float)  # every axis as long as the batch's


def through_a_reference(x):
    total = jax.new_ref(jnp.zeros((4, 4)))
    total[...] = x.sum(0)
    return x + total[...]


SEPARATE = {
    "merged rows": lambda x: jnp.tanh(x.reshape(-1, 4) @ np.eye(4)).reshape(x.shape),
    "rows second": lambda x: x.swapaxes(0, 1).reshape(-1, 4).reshape(4, -1, 4).swapaxes(0, 1),
    "along other axes": lambda x: jnp.sort(x.cumsum(1), 2)[:, ::-1] + jnp.roll(x, 1, 1),
    "gathered within a row": lambda x: jnp.take_along_axis(x, x.argsort(1), 1)[:, np.array([0, 2])],
    "written within a row": lambda x: x.at[:, 0].set(x[:, 1]).at[:, np.array([1, 1])].add(x[:, :2]),
    "top k": lambda x: lax.top_k(x, 2)[0],
    "a map": lambda x: lax.map(jnp.sum, x),
    "a branch": lambda x: lax.cond(jnp.array(True), jnp.sin, jnp.cos, x),
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    "a statistic that is dropped": jax.jit(lambda x: jax.jit(lambda x: (x, x.mean(0)))(x)[0]),
}
MIXED = {
    "mean": lambda x: x - x.mean(0),
    "integer sum": lambda x: x * (x > 0).sum(),
    "cumulative sum": lambda x: x.cumsum(0),
    "sort": lambda x: jnp.sort(x, 0),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: jnp.roll(x, 1, 0),
    "shift": lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "gather": lambda x: x[x[:, 0, 0].astype(int)],
    "scatter": lambda x: jnp.zeros_like(x).at[x[:, 0, 0].astype(int)].add(x),
    "first row": lambda x: x.at[0].set(0),
    "position": lambda x: x + jnp.arange(len(x))[:, None, None],
    "position as a constant": lambda x: x + np.arange(len(x))[:, None, None],
    "count": lambda x: x / len(x),
    "count as a shape": lambda x: x * jnp.ones(len(x) // 2).sum(),
    "a branch on the count": lambda x: x if len(x) > 50 else x - x.mean(0),
    "reshape": lambda x: x.swapaxes(0, 1).reshape(x.shape),
    "attention over rows": lambda x: jnp.einsum("aij,bij,bkl->akl", x, x, x),
    "fft": lambda x: jnp.fft.fft(x, axis=0).real,
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    "convolution": lambda x: lax.conv(x.T, np.ones((4, 4, 3)), (1,), "SAME").T,
    "scan": lambda x: lax.scan(lambda h, row: (row, h), jnp.zeros((4, 4)), x)[1],
    "a carry": lambda x: lax.scan(lambda h, _: ((h[1], h[0][::-1]), None), (x, x), length=3)[0][0],
    "a branch on the batch": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "a loop": lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x),
    "a reference": through_a_reference,
    "a fixed size": lambda x: x.reshape(4, -1),
}


@pytest.mark.free_promotion
@pytest.mark.parametrize("name", SEPARATE | MIXED)
def test_proof(name):
    assert rows_are_separate(lambda _, x: (SEPARATE | MIXED)[name](x), None, X) == (name in SEPARATE)


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_is_proven_but_for_a_custom_backward_rule(name):
    case = ZOO[name]()

    def outputs(shared, inputs):
        return case.model.outputs(shared[0], (inputs, None, None, shared[1]))

    proven = rows_are_separate(outputs, (case.params, case.batch.context), case.batch.inputs)
    assert proven == (name != "jax_custom_vjp")
