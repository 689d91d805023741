"""Several likelihoods, several terms, and likelihoods with no root: loss and Fisher are sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import natgrad
from natgrad import EWC, Batch, Composite, Model
from natgrad import likelihoods as lik
from tests import oracle
from tests.builders import dense, draw, layer, normal, with_ballast

PARAMS = draw({"trunk": layer(2, 3), "label": layer(3, 3), "box": layer(3, 2)})
X, KEY = np.asarray(normal(5, 2)), jax.random.key(0)
TARGETS = {"label": np.array([0, 2, 1, 1, 0]), "box": np.asarray(normal(5, 2, seed=1))}


def two_heads(p, x):
    hidden = jnp.tanh(dense(p["trunk"], x))
    return {name: dense(p[name], hidden) for name in ("label", "box")}, {"mean": hidden.mean(0)}


def slope(p, x):
    """A derivative in the inputs, as in a physics loss. It reads the last weight, but not its bias."""
    return jax.jvp(lambda x: two_heads(p, x)[0]["box"], (x,), (jnp.ones_like(x),))[1]


LIKELIHOODS = {"label": lik.Categorical(smoothing=0.1), "box": lik.Weighted(lik.Gaussian(), 0.3)}
HEADS = Model(two_heads, LIKELIHOODS, has_aux=True)
BATCH = Batch(X, TARGETS, {"label": None, "box": np.array([2.0, 0, 1, 0, 0.5])})
MODEL = Composite({"data": HEADS, "physics": Model(slope, lik.Gaussian(0.5))})
DATA = {"data": BATCH, "physics": Batch(X[:3] + 1, np.zeros((3, 2)))}


@pytest.mark.free_promotion  # the test calls the model itself
def test_the_loss_and_the_kl_are_sums_of_means_and_aux_comes_through():
    outputs, aux = two_heads(PARAMS, X)
    soft = 0.9 * np.eye(3)[TARGETS["label"]] + 0.1 / 3
    label = -(soft * special.log_softmax(outputs["label"], 1)).sum(1).mean()
    box = -0.3 * np.average(
        stats.norm.logpdf(TARGETS["box"] - outputs["box"]).sum(1), weights=BATCH.weights["box"]
    )
    physics = -stats.norm.logpdf(slope(PARAMS, X[:3] + 1), scale=0.5).sum() / 3
    loss, got = jax.jit(MODEL.loss_and_aux)(PARAMS, DATA)
    assert loss == pytest.approx(label + box + physics)
    np.testing.assert_allclose(got["data"]["mean"], aux["mean"])
    step = jax.tree.map(lambda x: 1e-4 * np.sin(x), PARAMS)
    kl = jax.jit(natgrad.kl)(MODEL, PARAMS, jax.tree.map(np.add, PARAMS, step), DATA)
    v = oracle.flatten(step)
    assert kl == pytest.approx(v @ oracle.fisher(MODEL, PARAMS, DATA) @ v / 2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["dense", "implicit", "diagonal", "ekfac"])
def test_each_structure_keeps_what_it_promises_of_the_oracle(structure):
    fisher, exact = (
        natgrad.fisher(MODEL, PARAMS, DATA, structure=structure),
        oracle.fisher(MODEL, PARAMS, DATA),
    )
    kept = {"diagonal": np.diag, "ekfac": np.trace}.get(structure, np.asarray)
    oracle.assert_close(kept(fisher.to_dense()), kept(exact))
    assert fisher.count == 5


@pytest.mark.slow
def test_kfac_is_one_operator_that_ewc_can_consolidate_and_save(tmp_path):
    fisher = natgrad.fisher(MODEL, PARAMS, DATA, structure="kfac")
    zero = EWC.zero(MODEL, PARAMS, DATA, structure="kfac")
    natgrad.save(tmp_path / "f", zero.consolidate(fisher, PARAMS))
    loaded = natgrad.load(tmp_path / "f", like=PARAMS)
    assert jax.tree.structure(loaded) == jax.tree.structure(zero)
    oracle.assert_close(loaded.fisher.to_dense(), fisher.to_dense())
    plan = natgrad.explain(MODEL, PARAMS, DATA, strict=True)
    assert [path for path, entry in plan.items() if entry.block == "diagonal"] == [
        "['box']['b']",
        "['trunk']['b']",
    ]


@pytest.mark.slow
def test_kfac_of_heads_on_one_example_is_the_fisher_within_each_layer():
    batch = Batch(X[:1])
    names = oracle.per_entry(PARAMS, [path[0].key for path, _ in jax.tree.leaves_with_path(PARAMS)])
    expected = (names[:, None] == names) * oracle.fisher(HEADS, PARAMS, batch)
    oracle.assert_close(natgrad.fisher(HEADS, PARAMS, batch, structure="kfac").to_dense(), expected)


LINES = Model(lambda w, x: [x @ w, 2 * x @ w], [lik.Gaussian(), lik.Weighted(lik.Gaussian(), 0.25)])


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["kfac", "implicit"])
def test_each_part_is_a_mean_over_the_whole_stream(structure):
    lines = Model(lambda w, x: LINES.apply(w, x[0]), LINES.likelihood)
    model = Composite({"a": lines, "b": Model(lambda w, x: x @ w, lik.Gaussian())})
    large = with_ballast(X[:4], rows_in_a_slice=2)
    stream = [
        {"a": Batch(large, None, [None, np.full(4, w)]), "b": Batch(X[3:] * (1 + w))} for w in (0.0, 1.0)
    ]
    expected = 2 * X[:4].T @ X[:4] / 4 + 2.5 * X[3:].T @ X[3:] / 2
    np.testing.assert_allclose(
        natgrad.fisher(model, np.ones(2), stream, structure=structure).to_dense(), expected
    )


@pytest.mark.slow
def test_a_part_with_no_weight_adds_nothing_and_the_empirical_fisher_is_weighted_once():
    w, y = np.ones(2), X[:, 0]
    batch = Batch(X, [np.full(5, np.nan), y], [np.zeros(5), None])
    assert LINES.loss(w, batch) == pytest.approx(-0.25 * stats.norm.logpdf(y - 2 * X @ w).mean())
    expected = 0.25 * (((y - 2 * X @ w)[:, None] * 2 * X) ** 2).mean(0)
    np.testing.assert_allclose(natgrad.fisher(LINES, w, batch, estimator="empirical").diagonal(), expected)


class Counts(lik.Likelihood):
    def log_prob(self, outputs, targets):
        return targets.astype(outputs.dtype) * outputs - jnp.exp(outputs)

    def sample(self, key, outputs):
        return jax.random.poisson(key, jnp.exp(outputs))


@pytest.mark.slow
def test_sampling_is_unbiased_under_smoothing_and_weights_and_with_no_root():
    def model(counts):
        likelihoods = {
            "a": lik.Categorical(smoothing=0.5),
            "b": lik.Weighted(counts, 0.3),
            "c": lik.SoftCategorical(),
        }
        return Model(lambda w, x: {name: w[name] * x for name in w}, likelihoods)

    params, x = dict.fromkeys("abc", np.array([0.5, -1.0])), np.ones((20_000, 2))
    fisher = natgrad.fisher(
        model(Counts()), params, Batch(x), structure="dense", estimator="sampled", key=KEY
    )
    expected = oracle.fisher(model(lik.Poisson()), params, Batch(x[:1]))
    np.testing.assert_allclose(fisher.to_dense(), expected, rtol=0.05, atol=0.005)
    for structure in ("diagonal", "implicit"):
        with pytest.raises(NotImplementedError, match='estimator="sampled"'):
            natgrad.fisher(model(Counts()), params, Batch(x), structure=structure)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (Model(two_heads, lik.Categorical()), (X, TARGETS["label"]), "has_aux=True"),
        (Model(two_heads, LIKELIHOODS), BATCH, "structure of the likelihoods.*has_aux=True"),
        (Model(slope, lik.Gaussian(), has_aux=True), (X, X), r"must return \(outputs, aux\)"),
        (HEADS, (X, TARGETS["label"]), "targets must have the structure"),
        (HEADS, (X, TARGETS | {"label": np.full(5, 3)}), r"targets\['label'\] lie outside"),
        (MODEL, BATCH, r"a batch for each of \['data', 'physics'\]"),
        (MODEL, DATA | {"physics": (X, X[:, 0])}, r"targets\['physics'\] have shape"),
    ],
)
def test_what_does_not_fit_the_objective_is_named(model, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.loss(PARAMS, data)
