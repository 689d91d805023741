import itertools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad import Batch, Model
from natgrad.finetuning import FisherSketch
from natgrad.likelihoods import Categorical, Gaussian
from tests.builders import draw

RNG = np.random.default_rng(0)
# A linear model whose kept inputs hardly use three directions. Its best change has a closed form.
SPREAD, TURN = np.array([3, 3, 1, 0.1, 0.1, 0.1]), np.linalg.qr(RNG.normal(size=(6, 6)))[0]
OLD, NEW = RNG.normal(size=(4000, 6)) * SPREAD @ TURN, RNG.normal(size=(600, 6))
WEIGHT, SHIFT = RNG.normal(size=(6, 2)), RNG.normal(size=(6, 2)) / 2
LINEAR, TRAIN = Model(lambda w, x: x @ w, Gaussian()), Batch(NEW, NEW @ (WEIGHT + SHIFT))
COVARIANCE = TURN.T * SPREAD**2 @ TURN


def true_kl(weight):
    return np.trace((weight - WEIGHT).T @ COVARIANCE @ (weight - WEIGHT)) / 2


def gain(weight):
    return (np.sum(SHIFT**2) - np.sum((weight - WEIGHT - SHIFT) ** 2)) / 2


def best_gain(budget):
    ridge = (
        WEIGHT + np.linalg.solve(np.eye(6) + x * COVARIANCE, SHIFT) for x in np.geomspace(0.01, 1e4, 500)
    )
    return next(gain(weight) for weight in ridge if true_kl(weight) <= budget)


@pytest.fixture(scope="module")
def tuned():
    return natgrad.finetune(LINEAR, WEIGHT, TRAIN, keep=Batch(OLD), max_kl=0.02, rank=2)


def test_the_result_is_measured_and_its_adapter_gives_its_weights(tuned):
    assert tuned.kl == pytest.approx(float(true_kl(tuned.params)), abs=3 * tuned.kl_error)
    assert 0 < tuned.kl_error < tuned.kl / 10
    assert tuned.loss_before - tuned.loss == pytest.approx(float(gain(tuned.params)), rel=0.3)
    np.testing.assert_allclose(WEIGHT + tuned.adapter[""]["a"] @ tuned.adapter[""]["b"], tuned.params)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [2, None])
@pytest.mark.parametrize("budget", [0.005, 0.02, 0.2])
def test_the_gain_is_near_the_best_that_the_budget_allows(budget, rank):
    weight = natgrad.finetune(LINEAR, WEIGHT, TRAIN, keep=Batch(OLD), max_kl=budget, rank=rank).params
    assert true_kl(weight) < 1.2 * budget
    assert gain(weight) > 0.85 * best_gain(budget)


def test_the_fisher_is_the_layers_and_serves_again_from_a_file(tuned, tmp_path):
    inputs, outputs = tuned.fisher.factors[""]
    np.testing.assert_allclose(inputs.root[0] @ inputs.root[0].T / 2, COVARIANCE, atol=0.5)
    np.testing.assert_allclose(outputs.diagonal[0], np.trace(COVARIANCE), rtol=0.1)
    tuned.fisher.save(tmp_path / "fisher")
    fisher = FisherSketch.load(tmp_path / "fisher")
    again = natgrad.finetune(LINEAR, WEIGHT, TRAIN, keep=Batch(OLD), rank=2, fisher=fisher)
    np.testing.assert_array_equal(again.params, tuned.params)
    with pytest.raises(ValueError, match="fisher= has no factors"):
        natgrad.finetune(
            Model(lambda p, x: x @ p["w"], Gaussian()), {"w": WEIGHT}, TRAIN, keep=Batch(OLD), fisher=fisher
        )


@pytest.mark.slow
def test_streams_may_be_endless_and_ragged_and_padding_counts_for_nothing():
    def stream(inputs, targets):
        for start, size in zip(itertools.cycle(range(0, 500, 50)), itertools.cycle([50, 37]), strict=False):
            rows, weights = slice(start, start + size), np.arange(size) > 0
            yield Batch(
                np.where(weights[:, None], inputs[rows], np.nan), targets and targets[0][rows], weights
            )

    with pytest.warns(UserWarning, match="first .* rows of keep"):
        result = natgrad.finetune(
            LINEAR, WEIGHT, stream(NEW, [TRAIN.targets]), keep=stream(OLD, None), rank=2
        )
    assert true_kl(result.params) < 1.2 * 0.02 and gain(result.params) > 0.85 * best_gain(0.02)


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.free_promotion
@pytest.mark.parametrize("rank", [3, None])
def test_a_network_with_tied_words_two_heads_and_half_precision(rank):
    def apply(p, ids, scale):
        h = jnp.tanh(p["words"][ids] @ p["w"] + p["b"]) * scale
        return {"next": h @ p["words"].T, "size": h.mean(1) @ p["head"]}

    model = Model(apply, {"next": Categorical(), "size": Gaussian()})
    params = draw({"words": (12, 8), "w": (8, 8), "b": (8,), "head": (8,)}, jnp.bfloat16) | {
        "count": jnp.arange(2)
    }
    old, unseen, new = (
        np.random.default_rng(i).integers(*span, (400, 5)) for i, span in enumerate([(0, 9), (0, 9), (9, 12)])
    )
    weights = {"next": np.ones(new.shape), "size": None}
    train = Batch(new, {"next": new * 0, "size": np.ones(400)}, weights, 1.5)
    result = natgrad.finetune(
        model, params, train, keep=Batch(old, None, weights, 1.5), max_kl=0.05, steps=60, rank=rank
    )
    assert jax.tree.map(jnp.dtype, result.params) == jax.tree.map(jnp.dtype, params)
    kl = natgrad.kl(model, params, result.params, Batch(unseen, None, weights, 1.5))
    assert kl < 1.2 * 0.05 and result.kl == pytest.approx(float(kl), abs=4 * result.kl_error)
    assert model.loss(result.params, train) < model.loss(params, train) - 0.5
    assert (result.params["words"] != params["words"]).any() == (rank is None)


@pytest.mark.slow
def test_the_end_of_a_stream_and_each_named_set_are_protected():
    other = RNG.normal(size=(4000, 6)) * SPREAD[::-1] @ TURN
    stream = itertools.chain(*(map(Batch, np.split(x, 40)) for x in (OLD, OLD, other)))
    pooled = natgrad.finetune(LINEAR, WEIGHT, TRAIN, keep=stream, rank=2)
    assert natgrad.kl(LINEAR, WEIGHT, pooled.params, Batch(np.vstack([OLD, OLD, other]))) < 1.2 * 0.02
    apart = natgrad.finetune(LINEAR, WEIGHT, TRAIN, keep={"old": Batch(OLD), "other": Batch(other)}, rank=2)
    largest = max(float(natgrad.kl(LINEAR, WEIGHT, apart.params, Batch(x))) for x in (OLD, other))
    assert largest < 1.2 * 0.02 and apart.kl == pytest.approx(largest, rel=0.15)


@pytest.mark.slow
def test_rare_rows_that_only_the_last_measurement_meets_still_count():
    for row in range(0, 400, 25):
        keep = OLD[:400] * 0.01
        keep[row] = 3
        assert natgrad.finetune(LINEAR, WEIGHT, TRAIN, keep=Batch(keep), rank=2, steps=10).kl <= 1.2 * 0.02


@pytest.mark.slow
@pytest.mark.free_promotion
def test_running_statistics_are_not_tuned():
    model = Model(lambda p, x: (x - p["batch_stats"]["mean"]) @ p["w"] + p["b"], Gaussian())
    params = {"batch_stats": {"mean": np.full(6, 0.1)}, "w": WEIGHT, "b": np.ones(2)}
    for where, expected in ((None, [True, False, True]), ("'w'", [False, False, True])):
        tuned = natgrad.finetune(
            model, params, TRAIN, keep=Batch(OLD), rank=None, where=where, steps=5
        ).params
        assert jax.tree.leaves(jax.tree.map(lambda x, y: bool((x != y).any()), params, tuned)) == expected


@pytest.mark.slow
def test_a_closed_over_value_is_read_afresh():
    sign = [1.0]
    model = Model(lambda w, x: sign[0] * x @ w, Gaussian())
    for sign[0] in (1.0, -1.0):
        result = natgrad.finetune(model, sign[0] * WEIGHT, TRAIN, keep=Batch(OLD), rank=None)
        assert gain(sign[0] * result.params) > 0.8 * best_gain(0.02)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_kl": 0}, "max_kl must be"),
        ({"steps": 0}, "steps must be"),
        ({"rank": 0}, "rank must be"),
        ({"rank": None, "where": "w"}, "where= names 'w'"),
        ({"train": iter([])}, "train is empty"),
        ({"train": Batch(NEW)}, "train needs targets"),
        ({"train": Batch(NEW, np.full((600, 2), np.nan))}, "targets of train lie outside"),
        ({"train": Batch(NEW * np.nan, TRAIN.targets)}, "not finite.*inputs"),
        ({"keep": Batch(OLD[:3])}, "keep has 3 row"),
        ({"keep": Batch(OLD, None, np.zeros(4000))}, "keep has no row with weight"),
        ({"keep": Batch(OLD, None, -np.ones(4000))}, "weights of keep hold a negative"),
        ({"model": Model(lambda w, x: (x - x.mean(0)) @ w, Gaussian())}, "depend on the other rows"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, cause):
    arguments = {"model": LINEAR, "params": WEIGHT, "train": TRAIN, "keep": Batch(OLD), "rank": 2}
    with pytest.raises(ValueError, match=cause):
        natgrad.finetune(**arguments | change)


@pytest.mark.slow
def test_four_devices_give_the_result_of_one(tuned, tmp_path):
    script = [sys.executable, "-m", "tests.finetuning.sharded", str(tmp_path / "weights.npy")]
    subprocess.run(script, cwd=Path(__file__).parents[2], check=True, timeout=400)
    for weight in np.load(tmp_path / "weights.npy"):
        np.testing.assert_allclose(weight, tuned.params, atol=0.02)
        assert np.abs(weight - WEIGHT).max() > 0.2
