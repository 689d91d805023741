"""Faults that other libraries' users have met, each with its right value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad import Batch, Model
from natgrad.likelihoods import Bernoulli, Categorical, Gaussian
from tests import oracle
from tests.builders import with_ballast

STRUCTURES = ["dense", "implicit", "diagonal", "kfac", "ekfac"]
LOGISTIC = Model(lambda w, x: w * x, Bernoulli())
LINEAR = Model(lambda w, x: x @ w, Gaussian())
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def dense(*args, **options):
    return np.asarray(natgrad.fisher(*args, **options).to_dense())


@pytest.mark.parametrize("estimator", ["exact", "empirical"])
def test_gradients_are_squared_before_they_are_summed(estimator):
    assert dense(LOGISTIC, 0.0, (np.ones(2), np.array([0, 1])), estimator=estimator) == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["diagonal", "implicit"])
def test_the_three_estimators(structure):
    def value(rows, label, estimator):
        batch = (np.ones(rows), np.full(rows, label))
        return dense(LOGISTIC, np.log(3), batch, estimator=estimator, key=KEY, structure=structure).item()

    assert [value(1, y, "exact") for y in (0, 1)] == pytest.approx([0.1875, 0.1875])
    assert [value(1, y, "empirical") for y in (0, 1)] == pytest.approx([0.5625, 0.0625])
    assert value(20_000, 1, "sampled") == pytest.approx(0.1875, rel=0.03)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("structure", ["diagonal", "implicit"])
def test_a_short_last_batch_counts_for_its_rows(size, structure):
    x = np.array([1.0, 2, 3])
    fisher = natgrad.fisher(
        LOGISTIC, 0.0, ([x[i : i + size]] for i in range(0, 3, size)), structure=structure
    )
    assert (fisher.trace(), fisher.count) == pytest.approx((7 / 6, 3))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_outputs_are_summed_not_averaged(structure):
    actual = dense(LINEAR, np.zeros((1, 3)), Batch(np.array([[2.0]])), structure=structure)
    np.testing.assert_allclose(actual, 4 * np.eye(3))


def test_kfac_is_exact_for_a_linear_gaussian_model():
    batch = (np.array([[1.0, 0], [1, 2]]), np.array([1.0, 5]))
    np.testing.assert_allclose(dense(LINEAR, np.zeros(2), batch, structure="kfac"), [[1, 1], [1, 2]])


SHARED = {
    "twice": lambda w, x: x @ w + x @ w,
    "tied": lambda w, x: x @ w + x @ w.T,
    "recurrent": lambda w, x: jax.lax.scan(lambda h, _: (h + x @ w, None), 0 * x, length=2)[0],
}


@pytest.mark.parametrize(
    ("sharing", "structure"),
    [("twice", s) for s in STRUCTURES] + [("tied", "diagonal"), ("recurrent", "ekfac")],
)
def test_a_shared_weights_uses_are_summed_before_squaring(sharing, structure):
    actual = dense(
        Model(SHARED[sharing], Gaussian()), np.ones((1, 1)), Batch(np.ones((1, 1))), structure=structure
    )
    assert actual.item() == pytest.approx(2 if structure == "kfac" else 4)


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES)
def test_padding_contributes_nothing(structure):
    model = Model(lambda w, x: x @ w, Bernoulli())
    batch = Batch(np.array([[1.0], [2], [np.nan]]), np.array([0, 1, 9]), np.array([1.0, 1, 0]))
    stream = [batch, batch._replace(weights=np.zeros(3))]
    assert dense(model, np.zeros(1), stream, structure=structure).item() == pytest.approx(0.625)


@pytest.mark.slow
def test_kfac_with_token_weights_is_exact_for_a_linear_gaussian_model():
    x, weights = RNG.normal(size=(3, 4, 2)), np.array([[1, 2, 0, 0], [0.5, 1, 1, 3], [0, 0, 0, 0]])
    expected = np.kron(np.einsum("bt,bti,btj->ij", weights, x, x) / weights.sum(), np.eye(2))
    x[weights == 0] = np.nan
    np.testing.assert_allclose(
        dense(LINEAR, np.ones((2, 2)), Batch(x, weights=weights), structure="kfac"), expected
    )


def test_the_empirical_fisher_squares_one_gradient_an_example():
    batch = Batch(np.ones((1, 3)), np.array([[1, 1, 0]]), np.array([[1.0, 1, 0]]))
    assert dense(LOGISTIC, 0.0, batch, estimator="empirical") == (0.5 + 0.5) ** 2 / 2


def test_a_masked_class_has_no_information():
    model = Model(lambda b, x: x + b, Categorical())
    actual = dense(model, np.zeros(3), Batch(np.array([[0, 0, -np.inf]] * 2)), structure="dense")
    np.testing.assert_allclose(actual, [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0, 0, 0]], atol=1e-15)


@pytest.mark.slow
@pytest.mark.float32
def test_saturation():
    assert np.isfinite(dense(Model(jnp.multiply, Categorical()), 1.0, Batch(np.array([[200.0, 0]])))).all()
    assert dense(Model(jnp.add, Bernoulli()), 20.0, Batch(np.zeros(1))).item() == pytest.approx(
        2.0612e-9, rel=1e-4
    )


CENTRED = Model(lambda w, x: w * (x - x.mean()), Gaussian())


@pytest.mark.parametrize("w", [1.0, 0.0])
def test_coupled_examples_are_refused(w):
    x = np.array([1.0, 3])
    for data in (Batch(x), [Batch(x[:1]), Batch(np.ones(2)), Batch(x)]):
        with pytest.raises(ValueError, match="coupled"):
            natgrad.fisher(CENTRED, w, data)
    assert np.isnan(jax.jit(lambda x: natgrad.fisher(CENTRED, w, Batch(x)).trace())(x))


@pytest.mark.parametrize("structure", ["dense", "implicit"])
def test_the_whole_matrix_needs_no_separate_examples(structure):
    assert dense(CENTRED, 1.0, Batch(np.array([1.0, 3])), structure=structure).item() == pytest.approx(1)


def test_a_model_that_squeezes_its_outputs():
    model = Model(lambda w, x: (x @ w).squeeze(), Gaussian())
    assert dense(model, np.ones((1, 1)), Batch(np.array([[1.0], [3]]))).item() == pytest.approx(5)


@pytest.mark.slow
def test_dropout_gives_each_row_its_own_mask_whatever_the_chunks():
    model = Model(lambda w, x, key: (x * jax.random.bernoulli(key, 0.5, x.shape) * 2) @ w, Gaussian())
    batch = Batch(np.ones((4000, 3)), context=KEY)
    whole, chunked = (dense(model, np.ones(3), batch, chunk_size=size) for size in (None, 300))
    np.testing.assert_allclose(whole, 2 * np.eye(3), rtol=0.05)
    np.testing.assert_allclose(whole, chunked)


@pytest.mark.slow
def test_odd_leaves():
    params = {"w": np.ones((1, 1)), "unused": np.ones(2), "steps": np.int32(3), "none": None}
    model = Model(lambda p, x: p["steps"] * x @ p["w"], Gaussian())
    for structure in ("dense", "implicit", "kfac"):
        fisher = natgrad.fisher(model, params, Batch(np.ones((2, 1))), structure=structure)
        np.testing.assert_allclose(fisher.to_dense(), np.diag([0, 0, 0, 9]))
        assert fisher.diagonal()["none"] is None
    with pytest.raises(TypeError, match=r"eqx\.partition"):
        natgrad.fisher(model, params | {"act": jnp.tanh}, Batch(np.ones((2, 1))))


@pytest.mark.slow
def test_a_huge_side_goes_diagonal():
    model, w, batch = Model(lambda w, x: x @ w, Categorical()), np.zeros((8, 50_257)), Batch(np.ones((2, 8)))
    fisher = natgrad.fisher(model, w, batch, structure="kfac", estimator="sampled", key=KEY)
    assert max(leaf.size for leaf in jax.tree.leaves(fisher)) == 50_257
    entry = natgrad.explain(model, w, batch)[""]
    assert (entry.block, entry.memory) == ("kronecker", 8 * (64 + 50_257))
    assert "output factor diagonal (50257 exceeds max_factor_size" in entry.reason


def test_huge_requests_are_refused_with_their_size_and_the_way_out():
    with pytest.raises(ValueError, match=r"1,000,000 parameters takes 8\.0 TB.*implicit"):
        natgrad.fisher(LINEAR, np.zeros((1000, 1000)), Batch(np.ones((2, 1000))), structure="dense")
    with pytest.raises(ValueError, match=r"1,024 × 50,257.*sampled"):
        natgrad.fisher(
            Model(LINEAR.apply, Categorical()), np.zeros((1, 50_257)), Batch(np.ones((1, 1024, 1)))
        )
    with pytest.raises(ValueError, match=r"TB.*max_factor_size"):
        natgrad.fisher(
            LINEAR, np.zeros(10**6), Batch(np.ones((1, 10**6))), structure="kfac", max_factor_size=10**7
        )


def test_strict_names_the_matrix_that_falls_back():
    model, params = (
        Model(lambda p, x: x @ jnp.tanh(p["w"]) * p["s"], Gaussian()),
        {"w": np.ones((2, 2)), "s": np.ones(2)},
    )
    assert "tanh" in str(natgrad.explain(model, params, Batch(np.ones((2, 2)))))
    with pytest.raises(ValueError, match=r"do:\n  params\['w'\]: used by tanh[^\n]*\nTheir"):
        natgrad.fisher(model, params, Batch(np.ones((2, 2))), structure="kfac", strict=True)


@pytest.mark.float32
@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_no_tf32(structure):
    """It bites on a GPU. The lowered program shows the request for full precision on any device."""
    batch = Batch(jnp.full((256, 256), 1 + 2**-12))
    estimate = jax.jit(
        lambda batch: natgrad.fisher(LINEAR, jnp.zeros(256), batch, structure=structure).to_dense()
    )
    np.testing.assert_allclose(estimate(batch), 1.000488, atol=2e-5)
    assert all(
        "HIGHEST" in line for line in estimate.lower(batch).as_text().splitlines() if "dot_general" in line
    )


NET = nn.Sequential([nn.Dense(3, param_dtype=float), nn.tanh, nn.Dense(2, param_dtype=float)])
X = RNG.normal(size=(7, 2, 3))  # two positions an example
MLP, PARAMS = Model(NET.apply, Categorical()), NET.init(KEY, X)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["implicit", "kfac"])
def test_neither_batches_nor_chunks_change_a_sampled_fisher(structure):
    options = {"structure": structure, "estimator": "sampled", "key": KEY}
    pieces = dense(MLP, PARAMS, [Batch(X[:5]), Batch(X[5:])], chunk_size=4, **options)
    np.testing.assert_allclose(pieces, dense(MLP, PARAMS, Batch(X), **options), atol=1e-13)


@pytest.mark.slow
def test_a_large_host_batch_goes_in_slices():
    model, options = Model(lambda w, x: w * x[0], Bernoulli()), {"estimator": "sampled", "key": KEY}
    sliced = dense(model, 0.3, Batch(with_ballast(X, rows_in_a_slice=4)), **options)
    np.testing.assert_allclose(sliced, dense(LOGISTIC, 0.3, Batch(X), **options))


@pytest.mark.slow
def test_kfac_and_ekfac_equal_their_definitions():
    first, last = (PARAMS["params"][f"layers_{i}"] for i in (0, 2))
    hidden = np.tanh(X @ first["kernel"] + first["bias"][None, None])
    jacobian = (1 - hidden**2)[..., None] * np.asarray(last["kernel"])
    h = oracle.output_fisher(Categorical(), np.asarray(NET.apply(PARAMS, X)))
    a = np.concatenate([np.ones((7, 2, 1)), X], -1).reshape(
        14, 4
    )  # the bias comes first in the ravelled order
    factors = a.T @ a / 14, np.einsum("btic,btcd,btjd->ij", jacobian, h, jacobian) / 7
    np.testing.assert_allclose(
        dense(MLP, PARAMS, Batch(X), structure="kfac")[:12, :12], np.kron(*factors), atol=1e-13
    )

    exact = oracle.fisher(MLP, PARAMS, Batch(X))
    basis = np.kron(*(np.linalg.eigh(factor)[1] for factor in factors))
    expected = basis * np.diag(basis.T @ exact[:12, :12] @ basis) @ basis.T
    np.testing.assert_allclose(
        dense(MLP, PARAMS, Batch(X), structure="ekfac")[:12, :12], expected, atol=1e-12
    )
    for structure in ("dense", "implicit"):
        np.testing.assert_allclose(dense(MLP, PARAMS, Batch(X), structure=structure), exact, atol=1e-13)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no rows"),
        ([X, X], {}, "bare array"),
        (X, {}, "Wrap one batch"),
        (Batch(X), {"structure": "full"}, "one of 'dense'"),
        (Batch(X), {"estimator": "sampled"}, "pass key="),
        (Batch(X), {"estimator": "empirical"}, "needs targets"),
        (Batch(X), {"chunk_size": 0}, "at least 1"),
        (iter([Batch(X)]), {"structure": "ekfac"}, "twice"),
    ],
)
def test_a_wrong_request_names_the_way_out(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        natgrad.fisher(MLP, PARAMS, data, **options)


@pytest.mark.slow
@pytest.mark.float32
def test_batchnorm_is_caught_in_bfloat16_where_many_positions_hide_it():
    def apply(w, x):
        return jax.nn.standardize(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), (0, 1))

    with pytest.raises(ValueError, match="coupled"):
        natgrad.fisher(Model(apply, Gaussian()), np.eye(2), Batch(RNG.normal(size=(4, 256, 2))))


def test_a_coupled_dense_fisher_is_the_same_under_jit():
    trace = jax.jit(lambda x: natgrad.fisher(CENTRED, 1.0, Batch(x), structure="dense").trace())
    assert trace(np.array([1.0, 3])) == pytest.approx(1)


def test_complex_activations():
    model, batch = Model(lambda w, x: (jnp.fft.fft(x) @ w).imag, Gaussian()), Batch(X[:, 0])
    np.testing.assert_allclose(
        dense(model, np.ones(3), batch), np.diag((np.fft.fft(X[:, 0]).imag ** 2).mean(0))
    )


def test_flags_in_the_context_are_compiled_in():
    model = Model(lambda w, x, c: c["act"](w * x) if c["on"] else x, Gaussian())
    assert dense(model, 0.0, Batch(np.full(2, 2.0), context={"act": jnp.tanh, "on": True})) == 4


def test_an_implicit_fisher_outlives_a_loader_that_refills_its_buffer():
    def loader(buffer):
        for value in (1, 3):
            buffer[:] = value
            yield Batch(buffer)

    assert dense(LOGISTIC, 0.0, loader(np.zeros(2)), structure="implicit") == 5 / 4
