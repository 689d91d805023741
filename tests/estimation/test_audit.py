"""Right or refused: a model whose examples are not separate never gets a silently wrong Fisher."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad
from natgrad import Batch, Model
from natgrad.likelihoods import Categorical, Gaussian
from tests import oracle
from tests.builders import draw, normal

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
PARAMS, X = draw({"W": (2, 2), "V": (2, 2)}), np.asarray(normal(100, 2))
EDGES = RNG.integers(0, 50, 300), RNG.integers(50, 100, 300)


def graph(p, x, edges):
    return jax.ops.segment_sum((x @ p["W"])[edges[0]], edges[1], len(x)) + x @ p["V"]


def capped(p, x):
    """An expert that takes the first six rows that ask for it."""
    asks = x[:, :1] > 0
    return x @ p["V"] + (asks & (asks.cumsum(0) <= 6)) * (x @ p["W"])


def neighbours(p, x):
    return x @ p["V"] + (x @ p["W"])[(np.arange(len(x))[:, None] + [1, 2]) % len(x)].mean(1)


def dropped(x, key):
    return 2 * x * jax.random.bernoulli(key, 0.5, x.shape)


def assert_refused(apply, params, data, message="coupled", **options):
    with pytest.raises(ValueError, match=message):
        natgrad.fisher(Model(apply, Gaussian()), params, data, **options)


def assert_exact(apply, params, batch, structure, twin=None):
    model, kept = Model(apply, Gaussian()), np.diag if structure == "diagonal" else np.asarray
    actual = natgrad.fisher(model, params, batch, structure=structure).to_dense()
    oracle.assert_close(kept(actual), kept(oracle.fisher(Model(twin or apply, Gaussian()), params, batch)))


@pytest.mark.slow
@pytest.mark.parametrize(("apply", "batch"), [(graph, Batch(X, context=EDGES)), (capped, Batch(X))])
def test_coupled_rows_are_exact_whole_and_otherwise_refused_by_leaf(apply, batch):
    for structure in ("dense", "implicit"):
        assert_exact(apply, PARAMS, batch, structure)
    for structure in ("diagonal", "kfac", "ekfac"):
        assert_refused(apply, PARAMS, batch, r"gradient of params\['W'\] changes", structure=structure)


@pytest.mark.slow
def test_a_layer_that_starts_at_zero_hides_nothing():
    assert_refused(graph, PARAMS | {"W": jnp.zeros((2, 2))}, Batch(X, context=EDGES))


@pytest.mark.slow
def test_a_cap_that_only_a_later_batch_reaches_is_seen():
    assert_exact(capped, PARAMS, Batch(X[:6]), "diagonal")
    assert_refused(capped, PARAMS, [Batch(X[:6]), Batch(X)], "the outputs change")


@pytest.mark.slow
def test_a_compiled_optimizer_takes_rows_that_are_gathered_as_one_batch():
    model, batch = Model(neighbours, Gaussian()), Batch(X[:8])
    tx = optax.chain(natgrad.scale_by_fisher(model, batch, structure="dense", damping=0.1))
    update, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS, batch=batch)
    damped = oracle.fisher(model, PARAMS, batch) + 0.1 * np.eye(8)
    oracle.assert_close(oracle.flatten(update), np.linalg.solve(damped, oracle.flatten(PARAMS)))


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["diagonal", "dense"])
def test_batchnorm_in_batches_of_one_row_is_refused(structure):
    stream = [Batch(X[i : i + 1]) for i in range(3)]
    assert_refused(lambda p, x: jax.nn.standardize(x @ p["W"], 0), PARAMS, stream, structure=structure)


def test_a_model_that_is_written_for_one_row_takes_batches_of_one():
    assert_exact(lambda p, x: (x.reshape(2) @ p["W"])[None], PARAMS, Batch(X[:1]), "diagonal")


@pytest.mark.slow
@pytest.mark.parametrize(
    "apply",
    [
        lambda p, x, c: dropped(graph(p, x, c[0]), c[1]),
        lambda p, x, c: dropped(x @ p["W"] * jnp.arange(1, len(x) + 1)[:, None], c[1]),
        lambda p, x, c: jax.random.permutation(c[1], dropped(x, c[1])) @ p["W"],
        lambda p, x, c: dropped(x, KEY) @ p["W"],
    ],
    ids=["graph", "position", "shuffle", "closed-over key"],
)
def test_dropout_hides_no_coupling(apply):
    assert_refused(apply, PARAMS, Batch(X, context=(EDGES, KEY)))


def accumulated(p, x):
    total = jax.new_ref(jnp.zeros_like(x))
    total[...] += x @ p["W"]
    return total[...] + x @ p["V"]


def ragged(p, x):
    """Two experts, to which the rows are sorted. Each row is separate, but the jaxpr does not show it."""
    second = x[:, 0] > 0
    order, sizes = jnp.argsort(second), jnp.array([(~second).sum(), second.sum()], jnp.int32)
    return jax.lax.ragged_dot(x[order], jnp.stack([p["W"], p["V"]]), sizes)[jnp.argsort(order)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("apply", "twin"),
    [(accumulated, None), (ragged, lambda p, x: jnp.where(x[:, :1] > 0, x @ p["V"], x @ p["W"]))],
)
@pytest.mark.parametrize("structure", ["diagonal", "implicit"])
def test_references_and_primitives_with_no_batching_rule(apply, twin, structure):
    assert_exact(apply, PARAMS, Batch(X[:5]), structure, twin)


def test_a_scan_that_is_made_of_references_is_right_or_refused():
    def apply(p, x):
        return jax.lax.scan(lambda h, _: (jnp.tanh(h @ p["W"]), None), x, length=2)[0]

    model, batch = Model(apply, Gaussian()), Batch(X[:5])
    expected = np.diag(oracle.fisher(model, PARAMS, batch))
    jax.config.update("jax_scan3", True)
    try:
        oracle.assert_close(oracle.flatten(natgrad.fisher(model, PARAMS, batch).diagonal()), expected)
    except ValueError as error:
        assert "JAX cannot take the gradient" in str(error)
    finally:
        jax.config.update("jax_scan3", False)


@pytest.mark.slow
def test_other_generators_draw_the_same_at_any_chunk_size():
    def apply(p, x, raw):
        return dropped(x, jax.random.wrap_key_data(raw, impl="rbg")) @ p["W"]

    key = jax.random.key(1, impl="rbg")
    batch = Batch(np.ones((3000, 2)), context=jax.random.key_data(key))
    whole, chunked = (
        natgrad.fisher(Model(apply, Gaussian()), PARAMS, batch, estimator="sampled", key=key, chunk_size=size)
        for size in (None, 200)
    )
    np.testing.assert_allclose(whole.diagonal()["W"], 2, rtol=0.15)
    np.testing.assert_allclose(whole.diagonal()["W"], chunked.diagonal()["W"])


@pytest.mark.slow
def test_a_frozen_equinox_module_keeps_its_own_numbers():
    def apply(p, x, base):
        return jax.vmap(lambda row: base(row @ p["W"], row, row))(x)

    base = eqx.nn.MultiheadAttention(1, 2, dropout_p=0.0, key=KEY)
    assert_exact(apply, PARAMS, Batch(X[:6].reshape(2, 3, 2), context=base), "diagonal")


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize("structure", ["kfac", "implicit"])
def test_the_scale_of_the_weights_does_not_reach_a_float16_model(structure):
    model = Model(lambda p, x: jnp.tanh(x @ p["W"]) @ p["V"], Categorical())
    params, x = jax.tree.map(jnp.float16, (PARAMS, X))
    plain, tiny, huge = (
        natgrad.fisher(model, params, Batch(x, weights=np.full(100, w)), structure=structure).to_dense()
        for w in (1.0, 1e-12, 1e12)
    )
    np.testing.assert_allclose([tiny, huge], [plain, plain], atol=2e-3 * plain.max())


@pytest.mark.float32
def test_a_coupling_near_rounding_is_seen():
    assert_refused(lambda w, x: (x + 1e-4 * jnp.roll(x, 1, 0)) @ w, np.ones(2), Batch(X))


@pytest.mark.slow
def test_a_key_that_draws_nothing_for_each_row_stays_whole():
    def apply(w, x, keys):
        return (x * jax.random.bernoulli(keys[0], 1.0, x.shape) * jax.random.normal(keys[1], (1, 2))) @ w

    keys = list(jax.random.split(KEY))
    F = natgrad.fisher(Model(apply, Gaussian()), np.ones(2), Batch(np.ones((3, 2)), context=keys))
    np.testing.assert_allclose(F.diagonal(), jax.random.normal(keys[1], (1, 2))[0] ** 2)
