"""Each method against a few lines of NumPy. A batch is a whole epoch, so its order cannot matter."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special, stats

from natgrad.continual import Method, Network, Settings, Strategy, Task, load_model, read_record, summarize
from natgrad.continual.methods import as_method
from natgrad.continual.strategies import Option
from natgrad.continual.strategies.ewc import whitening
from natgrad.continual.strategies.head import random_projection
from natgrad.continual.strategies.replay import reservoir_slots
from natgrad.continual.strategies.ridge import drift_map
from tests.runs import SMALL, TASKS, go, interrupt_in, linear, models, numbers, training_rows

pytestmark = pytest.mark.float32

POINTS = np.random.default_rng(1).normal(size=(30, 4))


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):  # a GPU trains in TF32
        yield


def gradient(w, x, y):
    return x.T @ (special.softmax(x @ w, axis=1) - np.eye(3)[y]) / len(x)


def final_weights(method, **options):
    return models([method], **options)[1][method.name][-1].params


def split_tasks():
    """Three tasks of two classes each, with labels that run on."""
    rng = np.random.default_rng(0)
    centres, scales, tasks = rng.normal(size=(6, 4)), rng.uniform(0.5, 2, (6, 4)), []
    for task in range(3):
        y = 2 * task + np.arange(60) % 2
        x = centres[y] + scales[y] * rng.normal(size=(60, 4))
        tasks.append(Task((x[:20], y[:20]), (x[20:], y[20:])))
    return tasks


SPLIT, CLASS = split_tasks(), dataclasses.replace(SMALL, scenario="class")


@pytest.mark.slow
def test_masked_classes_take_no_part_in_the_loss_the_fisher_or_the_predictions(tmp_path):
    method = Method("sgd", "ewc", rate=0.3, strength=2, mask_unseen=True)
    found = models([method], CLASS, tasks=SPLIT, out=tmp_path)[1][method.name]
    w, anchor, importance = np.zeros((3, 4, 6))
    for seen, (x, y), model in zip((2, 4, 6), training_rows(CLASS, SPLIT), found, strict=True):

        def probabilities(w, x=x, seen=seen):
            return np.pad(special.softmax(x @ w[:, :seen], axis=1), ((0, 0), (0, 6 - seen)))

        for _ in range(6):
            w = w - 0.3 * (x.T @ (probabilities(w) - np.eye(6)[y]) / len(x) + 2 * importance * (w - anchor))
        p = probabilities(w)
        importance, anchor = importance + (x**2).T @ (p * (1 - p)) / len(x), w
        np.testing.assert_allclose(model.params, w, atol=1e-5)
        found_p = special.softmax(model.outputs(POINTS), axis=1)
        np.testing.assert_allclose(found_p, probabilities(w, POINTS), atol=1e-5)
    np.testing.assert_allclose(
        load_model(tmp_path, method.name, network=linear).outputs(POINTS), POINTS @ w, atol=1e-4
    )


@pytest.mark.slow
def test_only_replay_masks_by_default():
    methods = [Method("sgd"), dataclasses.replace(Method("sgd", name="replay"), replay=5)]
    found = models(methods, CLASS, tasks=SPLIT)[1]
    assert found["sgd"][0].params[:, 2:].all()
    assert not found["replay"][0].params[:, 2:].any()
    with pytest.raises(ValueError, match="none to mask"):
        Method("adam", joint=True, mask_unseen=True)


@pytest.mark.slow
def test_a_users_strategy_can_make_masking_its_default():
    class Masking(Strategy):
        masks_unseen = True

    methods = [Method("sgd", strategy=Masking, name=str(mask), mask_unseen=mask) for mask in (None, False)]
    found = models(methods, CLASS, tasks=SPLIT)[1]
    assert not found["None"][0].params[:, 2:].any()
    assert found["False"][0].params[:, 2:].all()


def test_synaptic_intelligence():
    w, anchor, importance = np.zeros((3, 4, 3))
    for x, y in training_rows():
        omega = 0
        for _ in range(6):
            g = gradient(w, x, y)
            step = -0.3 * (g + 2 * importance * (w - anchor))
            w, omega = w + step, omega - g * step
        importance, anchor = importance + np.maximum(omega, 0) / ((w - anchor) ** 2 + 0.2), w
    method = Method("sgd", "si", rate=0.3, strength=2, hyperparameters={"xi": 0.2})
    np.testing.assert_allclose(final_weights(method), w, atol=1e-5)


def test_memory_aware_synapses():
    w, anchor, importance = np.zeros((3, 4, 3))
    for x, y in training_rows():
        for _ in range(6):
            w = w - 0.3 * (gradient(w, x, y) + 2 * importance * (w - anchor))
        importance, anchor = importance + abs(2 * x[:, :, None] * (x @ w)[:, None]).mean(0), w
    np.testing.assert_allclose(final_weights(Method("sgd", "mas", rate=0.3, strength=2)), w, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["class", "task"])
def test_learning_without_forgetting(scenario):
    settings, w = dataclasses.replace(SMALL, scenario=scenario), np.full((4, 6), 0.1)
    for task, (x, y) in enumerate(training_rows(settings, SPLIT)):
        heads = [slice(2 * t, 2 * t + 2) for t in range(task + 1)]
        own, old = (
            (heads[-1], heads[:-1]) if scenario == "task" else (slice(6), [slice(2 * task)] * (task > 0))
        )
        teacher = x @ w
        for _ in range(6):
            z, slope = x @ w, np.zeros((16, 6))
            slope[:, own] = special.softmax(z[:, own], axis=1) - np.eye(6)[y][:, own]
            for head in old:  # λ·T² times the slope of the KL, at T = 2
                slope[:, head] += (
                    3 * 2 * (special.softmax(z[:, head] / 2, 1) - special.softmax(teacher[:, head] / 2, 1))
                )
            w = w - 0.3 * (x.T @ slope / 16 + 0.2 * w)

    class Decayed(Strategy):  # or nothing would move the earlier heads
        def loss(self, state, batch, outputs, step):
            return super().loss(state, batch, outputs, step) + 0.1 * jnp.sum(state.params**2)

    network = Network(lambda *_: jnp.full((4, 6), 0.1), lambda w, x: x @ w)
    method = Method("sgd", "lwf", rate=0.3, strength=3, strategy=Decayed)
    found = final_weights(method, settings=settings, tasks=SPLIT, network=lambda _: network)
    np.testing.assert_allclose(found, w, atol=1e-5)


def test_replay_of_one_example_weighs_it_as_much_as_the_new_task_under_its_own_head():
    settings = dataclasses.replace(SMALL, scenario="task")
    first, second = training_rows(settings, TASKS[:2])
    record, found = models([Method("sgd", rate=0.3, replay=1)], settings, tasks=TASKS[:2])

    def trained(w, x, y, share):
        for _ in range(6):
            w = w - 0.3 * share * gradient(w, x, y)
        return w

    old, new = np.split(np.asarray(found["sgd+replay"][-1].params), 2, axis=1)
    np.testing.assert_allclose(new, trained(np.zeros((4, 3)), *second, 0.5), atol=1e-5)
    learnt = trained(np.zeros((4, 3)), *first, 1)
    candidates = [trained(learnt, x[None], y[None], 0.5) for x, y in zip(*first, strict=True)]
    assert sum(np.allclose(old, candidate, atol=1e-5) for candidate in candidates) == 1
    assert record.runs[0].stored_bytes == 4 * (4 + 1 + 1) + 4  # inputs, label, task; and a count


def test_a_reservoir_keeps_every_example_equally_often():
    rng, kept = np.random.default_rng(0), np.zeros(20)
    for _ in range(2000):
        slots = np.concatenate(
            [reservoir_slots(rng, seen, count, 5) for seen, count in ((0, 3), (3, 9), (12, 8))]
        )
        kept[[np.flatnonzero(slots == slot)[-1] for slot in range(5)]] += 1
    np.testing.assert_allclose(kept / 2000, 5 / 20, atol=0.03)


def ridge(x, y, points, shrinkage):
    """The joint fit, with a free intercept."""
    damping = np.sqrt(shrinkage * x.var(0).sum()) * np.eye(x.shape[1], x.shape[1] + 1)
    design = np.vstack([np.c_[x, np.ones(len(x))], damping])
    solution = np.linalg.lstsq(design, np.vstack([y, np.zeros((x.shape[1], y.shape[1]))]))[0]
    return np.c_[points, np.ones(len(points))] @ solution


def test_the_exact_heads_equal_their_joint_fits_and_are_saved(tmp_path):
    frozen = {"optimizer": "adam", "frozen": True, "hyperparameters": {"shrinkage": 0.3}}
    methods = [
        as_method("frozen+mean"),
        Method(**frozen, head="ridge", expand=20),
        Method(**frozen, head="gaussian"),
        Method(**frozen, head="gaussian", covariance="per-class", name="own"),
    ]
    record = go(methods, CLASS, tasks=SPLIT, out=tmp_path)
    x, y = map(np.concatenate, zip(*training_rows(CLASS, SPLIT), strict=True))
    means = np.array([x[y == c].mean(0) for c in range(6)])
    pooled = np.cov(x - means[y], rowvar=False, bias=True)
    floor = 0.3 * np.trace(pooled) / 4 * np.eye(4)

    def density(covariance):
        return np.transpose(
            [stats.multivariate_normal(means[c], covariance(c) + floor).logpdf(POINTS) for c in range(6)]
        )

    def expanded(x):
        return np.maximum(x @ random_projection(0, 4, 20), 0)

    expected = {
        "frozen+mean": -np.sum((POINTS[:, None] - means) ** 2, 2) / 2,
        "frozen+ridge": ridge(expanded(x), np.eye(6)[y], expanded(POINTS), 0.3),
        "frozen+gaussian": density(lambda c: pooled),
        "own": density(lambda c: np.cov(x[y == c], rowvar=False, bias=True)),
    }
    for name, scores in expected.items():
        model = load_model(tmp_path, name, network=linear)
        np.testing.assert_allclose(
            *(special.log_softmax(z, 1) for z in (model.outputs(POINTS), scores)), atol=1e-3
        )
        np.testing.assert_array_equal(model.predict(POINTS), scores.argmax(1))
    assert all(
        each.accuracy[0][1:] == [0, 0] for each in record.runs
    )  # no class is predicted before it is seen
    assert {tuple(each.initial) for each in record.runs} == {(0.166667,) * 3}
    assert summarize(record)[2]["stored bytes"] == 4 * (6 + 6 * 4 + 10 + 1 + 2)


def test_each_task_has_its_own_ridge_fit_in_a_regression_that_is_scored_by_r_squared():
    def targets(x, y):
        return x @ np.arange(4) / 7 + y

    tasks = [Task(*((x, targets(x, y)) for x, y in task[:2])) for task in TASKS]
    settings = dataclasses.replace(SMALL, scenario="task")
    record, found = models([Method("sgd", head="ridge", frozen=True)], settings, tasks=tasks)
    (result,) = record.runs
    for task, (x, y) in enumerate(training_rows(settings, tasks)):
        points, truth = tasks[task].test
        fit = ridge(x, y, points, result.values["shrinkage"])[:, 0]
        np.testing.assert_allclose(found["frozen+ridge"][-1].predict(points, task), fit, atol=1e-4)
        assert result.accuracy[-1][task] == pytest.approx(
            1 - np.mean((fit - truth) ** 2) / truth.var(), abs=1e-4
        )
        assert result.metrics["rmse"][-1][task] == pytest.approx(np.mean((fit - truth) ** 2) ** 0.5, rel=1e-4)


@pytest.mark.slow
def test_classes_that_share_an_output_keep_their_own_means():
    settings = dataclasses.replace(SMALL, stream="split")
    means = {}
    for scenario in ("class", "domain"):
        own = dataclasses.replace(settings, scenario=scenario)
        means[scenario] = models(["frozen+mean"], own, tasks=None, network=None)[1]["frozen+mean"][-1]
    images = np.random.default_rng(0).uniform(size=(20, 8, 8))
    for digit, group in zip(means["class"].predict(images), means["domain"].predict(images), strict=True):
        assert str(digit) in group.split(" / ")


@pytest.mark.slow
def test_features_learn_through_their_tasks_classes_under_their_own_fisher():
    start = {"u": np.eye(4, dtype="f") / 2, "v": np.random.default_rng(0).normal(size=(4, 6)).astype("f")}
    network = Network(lambda *_: start, lambda p, x: x @ p["u"] @ p["v"])
    penalties = []

    class Watched(Strategy):
        def end_task(self, state, task):
            state = super().end_task(state, task)
            penalties.append(jax.tree.map(np.array, state.memory["penalty"][0].fisher.diagonal()))
            return state

    methods = [
        Method("sgd", "ewc", head="mean", strength=2, strategy=Watched, name="held"),
        "sgd+frozen+mean",
    ]
    _, found = models(methods, CLASS, tasks=SPLIT, network=lambda _: network)
    u, v, rows = start["u"], start["v"], training_rows(CLASS, SPLIT)
    for task, (x, y) in enumerate(rows):
        anchor, pull = u, 2 * penalties[task - 1]["u"] * (task > 0)
        for _ in range(6):
            own = np.where(np.arange(6) // 2 == task, x @ u @ v, -np.inf)
            slope = (special.softmax(own, axis=1) - np.eye(6)[y]) / 16
            u, v = u - 0.1 * (x.T @ slope @ v.T + pull * (u - anchor)), v - 0.1 * (x @ u).T @ slope
        np.testing.assert_allclose(found["held"][task].params["u"], u, atol=1e-4)
    assert not penalties[0]["v"].any()
    np.testing.assert_allclose(
        found["sgd+frozen+mean"][-1].params["u"], found["held"][0].params["u"], atol=1e-6
    )


@pytest.mark.slow
def test_under_an_exact_head_the_penalty_is_the_fisher_of_the_whitened_features():
    rng, found = np.random.default_rng(0), []
    x = rng.normal(size=(25_000, 4)) * [1, 2, 0.5, 0.2]
    start = {"u": rng.normal(size=(4, 4)).astype("f"), "v": np.zeros((4, 2), "f")}
    tasks = [Task((x, np.int32(x[:, 0] > 0)), (x[:10], np.arange(10) % 2))] * 2

    class Watched(Strategy):
        def end_task(self, state, task):
            state = super().end_task(state, task)
            found.append(
                jax.device_get((state.params["u"], state.memory["penalty"][0].fisher.diagonal()["u"]))
            )
            return state

    network = Network(lambda *_: start, lambda p, x: x @ p["u"] @ p["v"])
    go([Method("sgd", "ewc", head="mean", strategy=Watched)], tasks=tasks, network=lambda _: network)
    (u, fisher), (x, _) = found[0], training_rows(tasks=tasks)[0]
    covariance = np.cov(x @ u, rowvar=False, bias=True)
    metric = np.linalg.inv(covariance + 0.1 * np.trace(covariance) / 4 * np.eye(4))
    expected = np.outer(np.mean(x**2, 0), np.diag(metric)) / np.vdot(metric, covariance)
    np.testing.assert_allclose(fisher, expected, rtol=0.07)  # four standard errors of 20,000 draws


def test_whitening_gives_drift_the_same_size_whatever_the_features_scale_and_axes():
    rng = np.random.default_rng(0)
    x, drift = rng.normal(size=(2, 50, 4)) * [1, 10, 0.1, 0]
    turn = 1000 * stats.ortho_group.rvs(4, random_state=0)
    np.testing.assert_allclose((x @ whitening(x)).var(0).sum(), 1, rtol=1e-5)
    np.testing.assert_allclose(
        *(np.sum((drift @ m @ whitening(x @ m + 5)) ** 2, 1) for m in (np.eye(4), turn)), rtol=1e-4
    )


def test_the_drift_map_finds_an_affine_map_and_its_noise_and_leaves_unseen_directions_alone():
    rng = np.random.default_rng(0)
    before, truth = rng.normal(size=(20_000, 3)) * [1, 1, 0] + [1, 2, 0], rng.normal(size=(3, 3))
    matrix, offset, noise = drift_map(before, before @ truth + 4 + rng.normal(size=(20_000, 3)) * [0, 0.5, 0])
    np.testing.assert_allclose(matrix, [*truth[:2], [0, 0, 1]], atol=0.02)
    np.testing.assert_allclose(offset, 4, atol=0.03)
    np.testing.assert_allclose(noise, np.diag([0, 0.25, 0]), atol=0.01)


@pytest.mark.slow
def test_transported_sums_are_those_of_all_the_data_under_the_last_features_if_these_drift_linearly(tmp_path):
    start = {"u": np.eye(4, dtype="f"), "v": np.random.default_rng(0).normal(size=(4, 6)).astype("f")}
    options = {"network": lambda _: Network(lambda *_: start, lambda p, x: x @ p["u"] @ p["v"])}
    methods = [
        Method("sgd", head="ridge", skip=7, transport=transport, name=str(transport), rate=0.05)
        for transport in (True, False)
    ]
    go(methods, CLASS, tasks=SPLIT, out=tmp_path, **options)
    x, y = map(np.concatenate, zip(*training_rows(CLASS, SPLIT), strict=True))
    centre, projection = training_rows(CLASS, SPLIT)[0][0].mean(0), random_projection(0, 4, 7)

    def error(name):
        model = load_model(tmp_path, name, **options)
        blocks = [lambda x: x @ model.params["u"], lambda x: np.maximum((x - centre) @ projection, 0)]

        def columns(points):  # each block at a total variance of 1, so that one λ serves both
            return np.hstack([block(points) / np.sqrt(block(x).var(0).sum()) for block in blocks])

        return abs(model.outputs(POINTS) - ridge(columns(x), np.eye(6)[y], columns(POINTS), 0.1)).mean()

    assert error("True") < 0.1 * error("False")


@pytest.mark.slow
def test_fisher_ridge_learns_the_digits_class_by_class():
    method = dataclasses.replace(as_method("fisher-ridge"), skip=300)
    settings = Settings(stream="split", scenario="class", hidden=(20,), steps=20, curve_points=1)
    assert summarize(go([method], settings, tasks=None, network=None))[0]["average"] > 0.96


def test_whole_numbers_have_no_random_features():
    tasks = [Task(*((x.astype(int), y) for x, y in task[:2])) for task in SPLIT]
    network = Network(lambda *_: jnp.zeros((4, 6)), lambda w, x: x.astype(w.dtype) @ w)
    with pytest.raises(ValueError, match="--skip 0"):
        go(["fisher-ridge"], CLASS, tasks=tasks, network=lambda _: network)


class Rehearsal(Strategy):
    """Keeps two examples of each task, in a memory that grows, and predicts with a bonus from it."""

    hyperparameters: ClassVar = {"weight": 1.0}

    def start(self, state, task):
        return super().start(state, task).remember(kept=(np.zeros((0, 4), "f"), np.zeros(0, "i")))

    def loss(self, state, batch, outputs, step):
        x, y = state.memory["kept"]
        old = -jnp.sum(jax.nn.log_softmax(x @ state.params) * jax.nn.one_hot(y, 3))
        return super().loss(state, batch, outputs, step) + step.values["weight"] * old

    def end_task(self, state, task):
        kept = tuple(map(np.concatenate, zip(state.memory["kept"], task.examples(2), strict=False)))
        return super().end_task(state, task).remember(kept=kept)

    def predict(self, predictor, batch):
        return super().predict(predictor, batch) + len(predictor.memory["kept"][1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*edge of its grid")
def test_a_users_strategy_joins_a_penalty_sweeps_resumes_and_is_saved(tmp_path):
    method = Method("sgd", "l2", strategy=Rehearsal, hyperparameters={"weight": (0.01, 0.1)})
    expected, found = models([method])
    assert [each.values["weight"] for each in expected.runs if each.split == "validation"] == [0.01, 0.1]
    with pytest.raises(KeyboardInterrupt):
        go([method], out=tmp_path, callback=interrupt_in(2))
    assert numbers(go([method], out=tmp_path)) == numbers(expected)
    options = {"network": linear}
    scores = load_model(tmp_path, method, **options).outputs(POINTS)
    np.testing.assert_allclose(scores, POINTS @ found[method.name][-1].params + 6, atol=1e-5)
    with pytest.raises(ValueError, match="pass the Method itself"):
        load_model(tmp_path, **options)
    with pytest.raises(ValueError, match=r"declares \['wieght'\]"):
        Method("sgd", strategy=Rehearsal, hyperparameters={"wieght": 1})


def test_a_memory_that_no_checkpoint_could_restore_is_refused():
    class Late(Strategy):
        def end_task(self, state, task):
            return state.remember(late=np.zeros(1))

    with pytest.raises(ValueError, match="Create every array in `start`"):
        go([Method("sgd", strategy=Late)])


@pytest.mark.parametrize(
    "name",
    ["muon", "kfac+kfac-ewc", "adam+si+replay", "ng+kfac-ewc+gaussian", "frozen+ridge", "adam+frozen+mean"],
)
def test_a_name_stands_for_the_method_that_has_it(name):
    assert as_method(name).name == name


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "kfac"])
def test_a_matrix_optimizer_learns_a_task(optimizer):
    (result,) = go([Method(optimizer, steps=60)], tasks=TASKS[:1]).runs
    assert result.loss[-1] < 0.75 * np.log(3) and result.accuracy[0][0] > 0.55


@pytest.mark.slow
@pytest.mark.free_promotion
@pytest.mark.parametrize("library", ["equinox", "nnx", "functions"])
def test_muon_takes_the_same_steps_however_a_library_lays_out_the_weights(library):
    rng = np.random.default_rng(0)
    kernel, dense = (rng.normal(size=shape).astype("f") / 3 for shape in ((2, 2, 3, 5), (20, 2)))
    images = rng.normal(size=(30, 3, 3, 3))
    tasks = [Task(*[(images, np.arange(30) % 2)] * 2)]

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(5, (2, 2), padding="VALID", kernel_init=lambda *_: kernel)(x)
            return nn.Dense(2, kernel_init=lambda *_: dense)(jnp.tanh(x).reshape(len(x), -1))

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(3, 5, (2, 2), padding="VALID", kernel_init=lambda *_: kernel, rngs=rngs)
            self.last = nnx.Linear(20, 2, kernel_init=lambda *_: dense, rngs=rngs)

        def __call__(self, x):
            return self.last(jnp.tanh(self.conv(x)).reshape(len(x), -1))

    outputs_first = kernel.transpose(3, 2, 0, 1), np.zeros((5, 1, 1), "f"), dense.T, np.zeros(2, "f")

    def one_image(weights, x):
        kernel, bias, dense, last_bias = weights
        hidden = jax.lax.conv(x.transpose(2, 0, 1)[None], kernel, (1, 1), "VALID")[0] + bias
        return dense @ jnp.tanh(hidden).transpose(1, 2, 0).ravel() + last_bias

    class Equinox(eqx.Module):
        conv: eqx.nn.Conv2d
        last: eqx.nn.Linear

        def __call__(self, x):
            return self.last(jnp.tanh(self.conv(x.transpose(2, 0, 1))).transpose(1, 2, 0).ravel())

    def equinox(outputs, key):
        module = Equinox(eqx.nn.Conv2d(3, 5, 2, key=key), eqx.nn.Linear(20, 2, key=key))
        return jax.tree.unflatten(jax.tree.structure(module), list(map(jnp.asarray, outputs_first)))

    networks = {
        "equinox": equinox,
        "nnx": lambda outputs, rngs: Nnx(rngs),
        "functions": lambda _: Network(lambda *_: outputs_first, jax.vmap(one_image, (None, 0))),
    }
    expected, found = (
        models(["muon"], tasks=tasks, network=network)[1]["muon"][0].outputs(images)
        for network in (lambda _: Linen(), networks[library])
    )
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["kfac", "ng"])
def test_a_damping_is_passed_on_to_the_optimizer_as_a_keyword_or_among_its_options(optimizer):
    methods = [
        Method(optimizer, name="keyword", damping=30),
        Method(optimizer, name="options", options={"damping": 30.0}),
        Method(optimizer, name="plain"),
    ]
    found = models(methods, dataclasses.replace(SMALL, steps=12), tasks=TASKS[:1])[1]
    keyword, options, plain = (found[method.name][0].params for method in methods)
    np.testing.assert_allclose(keyword, options, rtol=1e-3, atol=1e-6)
    assert np.linalg.norm(keyword - plain) > 0.02 * np.linalg.norm(plain)


def test_each_keyword_goes_to_the_part_that_names_it():
    def damped(rate, damping=0.0):
        return optax.sgd(rate / (1 + damping))

    own, halved = go([Method(damped, rate=0.2, damping=1), Method("sgd", rate=0.1)]).runs
    assert own.loss == halved.loss
    assert Method("sgd", momentum=0.9) == Method("sgd", options={"momentum": 0.9})
    assert Method("sgd", "si", xi=[1, 2]) == Method("sgd", "si", hyperparameters={"xi": [1, 2]})
    for keywords, message in (
        ({"damping": 1}, "has no damping"),
        ({"momentun": 0.9}, "momentun: no such option"),
        ({"replay": -1}, "replay: Input should be greater"),
        ({"expand": 5}, "expand needs an exact head"),
        ({"head": "mean", "skip": 5}, "skip needs the ridge head"),
        ({"penalty": "lwf", "unit_trace": True}, "needs a quadratic penalty"),
        ({"penalty": "si", "online": False}, "always online"),
    ):
        with pytest.raises(ValueError, match=message):
            Method("sgd", **keywords)


def test_a_users_strategy_declares_an_option_which_the_record_keeps(tmp_path):
    class Resting(Strategy):
        method_options: ClassVar = {"rest": Option(int, -1, "The task that takes no steps.")}

        def steps(self, task):
            return 0 if task.number == self.method.rest else super().steps(task)

    method = Method("sgd", strategy=Resting, rest=1)
    (result,) = go([method], out=tmp_path).runs
    assert [loss is None for loss in result.loss[::2]] == [False, True, False]
    assert read_record(tmp_path).methods[0].rest == 1
    assert load_model(tmp_path, method, network=linear).params.any()
    with pytest.raises(FileExistsError, match="rest was 1, not 2"):
        go([dataclasses.replace(method, rest=2)], out=tmp_path)
