"""Every model of the zoo keeps one contract, and K-FAC is the Fisher wherever theory says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad.likelihoods import Gaussian
from tests import oracle
from tests.builders import ROWS, STEPS, WORDS, dense, layer, normal, plain, tokens
from tests.zoo import ZOO


def blocks(case):
    return {key: entry.block for key, entry in natgrad.explain(case.model, case.params, case.batch).items()}


def kfac(case, batch):
    return np.asarray(
        jax.jit(lambda F: F.to_dense())(natgrad.fisher(case.model, case.params, batch, structure="kfac"))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_contract(name):
    case = ZOO[name]()
    sums, counts = oracle.fisher_by_example(case.model, case.params, case.batch)
    exact = np.diag(sums.sum(0)) / counts.sum()

    F = natgrad.fisher(case.model, case.params, case.batch)
    oracle.assert_close(oracle.flatten(F.diagonal()), exact, case.tolerance)
    assert blocks(case) == case.plan

    kronecker = oracle.per_entry(case.params, [block == "kronecker" for block in case.plan.values()])
    if case.unshared:  # one example: the Fisher without what couples two layers
        first = jax.tree.map(lambda x: x[:1], case.batch._replace(context=None))
        layers = oracle.per_entry(case.params, [name.rpartition("/")[0] for name in case.names])
        kept = (layers[:, None] == layers) & np.outer(kronecker, kronecker) | np.eye(len(layers), dtype=bool)
        actual = kfac(case, first._replace(context=case.batch.context))
        oracle.assert_close(actual, kept * sums[0] / counts[0], case.tolerance)
    else:  # an approximation: still exact outside its blocks, and blind to nothing inside them
        F = natgrad.fisher(case.model, case.params, case.batch, structure="kfac")
        actual = oracle.flatten(jax.jit(lambda F: F.diagonal())(F))
        np.testing.assert_allclose(actual[~kronecker], exact[~kronecker], rtol=case.tolerance, atol=1e-14)
        assert np.all(actual[exact > 1e-14] > 0)


def convolution(layout, inputs, kernel, *, strides=None, padding="VALID", **options):
    """One convolution with a bias; `inputs` and `kernel` are shapes in the `layout` "input kernel output"."""
    _, kernel_axes, output_axes = axes = tuple(layout.split())

    def apply(p, x):
        y = jax.lax.conv_general_dilated(
            x.swapaxes(0, axes[0].index("N")),
            p["w"],
            strides or (1,) * (x.ndim - 2),
            padding,
            dimension_numbers=axes,
            **options,
        )
        y += p["b"].reshape([-1 if axis == "C" else 1 for axis in output_axes])
        return jnp.moveaxis(y, output_axes.index("N"), 0)

    return apply, {"w": kernel, "b": (kernel[kernel_axes.index("O")],)}, (ROWS, *inputs)


def over_time(p, x):
    return jax.lax.scan(lambda _, x_t: (None, dense(p, x_t)), None, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def side_by_side(p, x):
    return jax.lax.scan(lambda _, one: (None, dense(one, x)), None, p)[1].swapaxes(0, 1)


LINEAR = {
    "dense": (dense, layer(4, 2), (ROWS, 4)),
    "positions": (dense, layer(4, 2), (ROWS, 2, STEPS, 4)),
    "two uses": (
        lambda p, x: jnp.hstack([dense(p, x[:, :1]), dense(p, x[:, 1:])]),
        layer(4, 2),
        (ROWS, STEPS, 4),
    ),
    "shared in scan": (over_time, layer(4, 2), (ROWS, STEPS, 4)),
    "stacked in scan": (side_by_side, {"w": (3, 4, 2), "b": (3, 2)}, (ROWS, 4)),
    "many axes": (lambda w, x: jnp.einsum("btij,jhik->bkth", x, w), (3, 2, 2, 2), (ROWS, STEPS, 2, 3)),
    "groups": (lambda w, x: jnp.einsum("bgi,igo->bgo", x, w), (4, 3, 2), (ROWS, 3, 4)),
    "lookup": (lambda w, ids: w[ids], (WORDS, 2), None),
    "1-D strided": convolution("NWC WIO NWC", (7, 2), (3, 2, 3), strides=(2,), padding="SAME"),
    "1-D dilated": convolution("NCW OIW NCW", (2, 6), (3, 2, 2), rhs_dilation=(3,), padding=[(3, 0)]),
    "1-D cropped": convolution("WNC IWO CWN", (6, 2), (2, 2, 3), padding=[(-1, 2)]),
    "2-D": convolution("NHWC HWIO NHWC", (3, 4, 2), (2, 3, 2, 2), strides=(1, 2), padding=[(1, 0), (1, 2)]),
    "2-D mixed layout": convolution("NCHW WOHI NWCH", (2, 4, 3), (2, 2, 3, 2), rhs_dilation=(2, 1)),
    "2-D grouped": convolution("NCHW OIHW NCHW", (4, 3, 3), (6, 2, 2, 1), feature_group_count=2),
    "2-D depthwise": convolution("NHWC HWIO NHWC", (3, 3, 3), (2, 2, 1, 6), feature_group_count=3),
    "2-D transposed": convolution(
        "NHWC HWIO NHWC", (2, 2, 2), (3, 2, 2, 2), lhs_dilation=(2, 3), padding=[(2, 1), (1, 1)]
    ),
    "3-D": convolution("NCDHW OIDHW NCDHW", (2, 3, 2, 3), (2, 2, 2, 1, 2), strides=(2, 1, 1), padding="SAME"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LINEAR)
def test_kfac_is_the_fisher_of_a_linear_gaussian_layer(name):
    apply, shapes, inputs = LINEAR[name]
    inputs = tokens() if inputs is None else normal(*inputs)
    case = plain(apply, shapes, inputs, Gaussian(scale=0.5), weights=jnp.array([1.0, 0.25, 2.0]))
    assert blocks(case) == case.plan
    oracle.assert_close(kfac(case, case.batch), oracle.fisher(case.model, case.params, case.batch))


def test_kfac_of_a_recurrent_weight_averages_inputs_and_sums_cotangents_over_time():
    def run(w, x):  # with x [B, T, 2] added to the layer's output, ∂/∂x is the output's cotangent
        def step(h, x_t):
            return jnp.tanh(h @ w + x_t), h

        return jax.lax.scan(step, jnp.full((len(x), 2), 0.5), x.swapaxes(0, 1))

    case = plain(lambda w, x: run(w, x)[0], (2, 2), normal(ROWS, STEPS, 2), Gaussian())
    g, a = jax.jit(jax.jacrev(run, argnums=1, has_aux=True))(case.params, case.batch.inputs)
    A = np.einsum("tbi,tbj->ij", a, a) / (ROWS * STEPS)
    G = np.einsum("ckbti,ckbtj->ij", g, g) / ROWS
    oracle.assert_close(kfac(case, case.batch), np.kron(A, G))
