"""Sliced, indexed, split, stacked, scaled and masked weights get Kronecker blocks, and right ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad.likelihoods import Gaussian
from tests import oracle
from tests.builders import ROWS, dense, layer, normal, plain

MASK = np.tril(np.arange(1.0, 17).reshape(4, 4))
PAIR = {"a": layer(4, 2), "b": layer(4, 2)}


def stacked(p):
    return jax.tree.map(lambda *x: jnp.stack(x), p["a"], p["b"])


def fused(p, x):
    return [x @ w + b for w, b in zip(jnp.split(p["w"], 3, 1), jnp.split(p["b"], 3), strict=True)]


def layers(p, x):
    return jnp.hstack([x[:, 2 * i : 2 * i + 2] @ p["w"][i] + p["b"][i] for i in (1, 0)])


def scanned(p, x):
    return jax.lax.scan(lambda _, one: (None, dense(one, x)), None, stacked(p))[1].swapaxes(0, 1)


# Linear models, in which no two weights meet in one output. K-FAC is the Fisher of each.
LINEAR = {
    "slices": (lambda w, x: x @ w[1:][::-2, 1:3], (8, 4)),
    "through a reshape": (lambda w, x: x @ w.reshape(4, 3, 2)[:, 1], (4, 6)),
    "within a merged axis": (lambda w, x: x[:, :2] @ w.reshape(6, 2)[4:6], (2, 3, 2)),
    "fixed dynamic slice": (lambda w, x: x @ jax.lax.dynamic_slice_in_dim(w, 1, 4), (6, 2)),
    "split": (lambda p, x: jnp.hstack(fused(p, x)), layer(4, 6)),
    "indexed layers": (layers, {"w": (3, 2, 2), "b": (3, 2)}),
    "unstacked": (lambda w, x: jnp.hstack([x @ one for one in jnp.unstack(w, axis=1)]), (4, 2, 3)),
    "stacked": (lambda p, x: jnp.einsum("bi,eio->beo", x, stacked(p)["w"]) + stacked(p)["b"], PAIR),
    "stacked groups": (
        lambda p, x: jnp.einsum("bei,eio->beo", x.reshape(-1, 2, 2), jnp.stack(p)),
        [(2, 3), (2, 3)],
    ),
    "stacked and scanned": (scanned, PAIR),
    "stacked and indexed": (lambda p, x: jnp.hstack([x @ jnp.stack(p)[i] for i in (0, 1)]), [(4, 2), (4, 2)]),
    "placed and offset": (lambda p, x: x @ (jax.device_put(p["w"]) + MASK) + p["b"], layer(4, 4)),
    "scaled": (lambda p, x: x @ (3 * p["w"] / MASK[:, :1]) + p["b"], layer(4, 2)),
    "scaled outputs": (lambda w, x: x @ (w * MASK[3])[:, 1:], (4, 4)),
    "masked": (lambda p, x: x @ (p["w"] * MASK).T + p["b"], layer(4, 4)),
    "triangular": (lambda w, x: x @ jnp.tril(w[1]), (2, 4, 3)),
    "positions": (lambda w, x: x.reshape(-1, 2, 2) + w[None, :2] * 0.5, (5, 2)),
    "whole table": (lambda w, x: x.reshape(-1, 2, 2) + w, (1, 2, 2)),
    "one row of a table": (lambda w, x: x.reshape(-1, 2, 2) + w[1], (3, 2)),
    "sliced table": (lambda w, x: (w * MASK[:, :1])[1:, :2][(x > 0).astype(int)], (4, 3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LINEAR)
def test_kfac_is_the_fisher_of_a_linear_gaussian_layer(name):
    case = plain(*LINEAR[name], normal(ROWS, 4), Gaussian(0.5), weights=jnp.array([1.0, 0.25, 2.0]))
    arguments = (case.model, case.params, case.batch)
    assert {entry.block for entry in natgrad.explain(*arguments, strict=True).values()} == {"kronecker"}
    actual = jax.jit(lambda F: F.to_dense())(natgrad.fisher(*arguments, structure="kfac"))
    oracle.assert_close(actual, oracle.fisher(*arguments))


def test_a_split_weight_keeps_what_couples_its_parts():
    def apply(p, x):
        q, k, v = fused(p, x)
        return jnp.tanh(q * k) * v

    case = plain(apply, layer(4, 6), normal(1, 4))
    arguments = (case.model, case.params, case.batch)
    oracle.assert_close(natgrad.fisher(*arguments, structure="kfac").to_dense(), oracle.fisher(*arguments))


@pytest.mark.slow
def test_ekfac_of_a_masked_weight_has_the_true_trace_and_zeros():
    case = plain(lambda w, x, mask: jnp.tanh(x @ (w * mask)), (4, 4), normal(9, 4), context=MASK > 0)
    arguments = (case.model, case.params, case.batch)
    diagonal = natgrad.fisher(*arguments, structure="ekfac").diagonal()
    assert diagonal.sum() == pytest.approx(np.trace(oracle.fisher(*arguments)))
    np.testing.assert_allclose(diagonal[MASK == 0], 0, atol=1e-15)
    assert "max_factor_size=8 allows" in natgrad.explain(*arguments, max_factor_size=7)[""].reason


@pytest.mark.parametrize(
    ("apply", "shape", "reason"),
    [
        (lambda w, x: x @ w[:8].reshape(4, 2) @ w[8:].reshape(2, 2), (12,), "disagree"),
        (lambda w, x: x @ (w * MASK) @ (w * MASK.T), (4, 4), "different masks"),
        (lambda w, x: jax.vmap(lambda row: row @ (w * row))(x), (4, 4), "used by mul"),
    ],
)
def test_what_is_no_single_block_says_why(apply, shape, reason):
    case = plain(apply, shape, normal(ROWS, 4))
    entry = natgrad.explain(case.model, case.params, case.batch)[""]
    assert entry.block == "diagonal" and reason in entry.reason


def test_a_position_table_has_one_block_at_every_length():
    model = natgrad.Model(lambda w, x: x + w[: x.shape[1]], Gaussian())
    stream = [natgrad.Batch(np.zeros((2, length, 2))) for length in (1, 3)]
    fisher = natgrad.fisher(model, np.zeros((3, 2)), stream, structure="kfac")
    np.testing.assert_allclose(fisher.diagonal(), [[1, 1], [0.5, 0.5], [0.5, 0.5]])
