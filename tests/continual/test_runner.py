import dataclasses
import itertools
import tracemalloc
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special, stats

import natgrad
from natgrad.continual import Method, Network, Strategy, Task, summarize
from natgrad.continual.streams import Stream
from natgrad.data import load_dataset
from natgrad.operators import Diagonal
from tests.runs import SMALL, TASKS, go, interrupt_in, models, training_rows

pytestmark = pytest.mark.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("online", "fresh", "schedule"), [(False, False, "constant"), (True, True, "linear")]
)
def test_ewc_with_momentum_equals_a_numpy_implementation(online, fresh, schedule):
    # A batch is a whole epoch, so the order of the rows cannot matter.
    options = {"online": online, "fresh": fresh, "schedule": schedule, "options": {"momentum": 0.5}}
    with jax.default_matmul_precision("highest"):  # a GPU trains in TF32
        (result,) = go([Method("sgd", "ewc", rate=0.3, strength=4, **options)]).runs
    stream = Stream(SMALL, TASKS, None)
    rows, w, velocity, terms = stream.draw(0), np.zeros((4, 3)), 0, []
    for task in range(3):
        x, y, losses = stream.x[rows.train[task]], stream.y[rows.train[task]], []
        velocity = 0 if fresh else velocity
        for step in range(6):
            p = special.softmax(x @ w, axis=1)
            losses.append(-np.log(p[np.arange(16), y]).mean())
            velocity = 0.5 * velocity + x.T @ (p - np.eye(3)[y]) / 16 + 4 * sum(f * (w - a) for f, a in terms)
            w = w - 0.3 * (1 - step / 6 if schedule == "linear" else 1) * velocity
        p = special.softmax(x @ w, axis=1)
        terms.append(((x**2).T @ (p * (1 - p)) / 16, w))
        terms = [(sum(f for f, _ in terms), w)] if online else terms
        np.testing.assert_allclose(result.loss[2 * task :][:2], np.reshape(losses, (2, 3)).mean(1), rtol=1e-4)
        accuracy = [np.mean((stream.x[test] @ w).argmax(1) == stream.y[test]) for test in rows.test]
        np.testing.assert_allclose(result.accuracy[task], accuracy)
    assert result.curve[-1] == result.accuracy[-1]
    assert result.stored_bytes == pytest.approx(2 * 12 * 4 * (1 if online else 2), abs=16)

    held = np.concatenate(rows.validation)
    z, y = stream.x[held] @ w, stream.y[held]
    fit = optimize.minimize_scalar(lambda a: -special.log_softmax(a * z, 1)[np.arange(len(y)), y].sum())
    assert result.temperature[-1] == pytest.approx(1 / fit.x, rel=1e-3)
    for errors, t in ((result.ece, 1), (result.scaled_ece, result.temperature[-1])):
        tests = [(special.softmax(stream.x[test] @ w / t, axis=1), stream.y[test]) for test in rows.test]
        expected = np.mean([natgrad.inference.expected_calibration_error(*test) for test in tests])
        assert (len(errors), errors[-1]) == (3, pytest.approx(expected, abs=1e-4))


@pytest.mark.slow
def test_a_linear_model_under_the_squared_loss_ends_at_the_least_squares_fit_of_all_tasks():
    record = go([Method("ng", "kfac-ewc", loss="squared", strength=1, steps=60)])
    (result,), (row,) = record.runs, summarize(record)
    assert (row["loss"], row["ece"]) == ("squared", None)
    stream = Stream(SMALL, TASKS, None)
    rows, targets = stream.draw(0), np.eye(3)[stream.y]
    train = np.concatenate(rows.train)
    outputs = stream.x @ np.linalg.lstsq(stream.x[train], targets[train])[0]
    accuracy = [np.mean(outputs[test].argmax(1) == stream.y[test]) for test in rows.test]
    np.testing.assert_allclose(result.accuracy[-1], accuracy)
    loss = -stats.norm.logpdf(targets, outputs)[rows.train[-1]].sum(1).mean()
    assert result.loss[-1] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
def test_an_emphasis_multiplies_the_strength_of_the_layers_that_it_names(tmp_path):
    options = {"settings": dataclasses.replace(SMALL, hidden=(5,)), "network": None}
    methods = [
        Method("sgd", "l2", name="plain", strength=4),
        Method("sgd", "l2", name="all", strength=1, emphasis={"Dense_0": 4, "Dense_1": 4}),
        Method("sgd", "l2", name="first", strength=1, emphasis={"Dense_0": 4}),
    ]
    losses = {each.method: each.loss for each in go(methods, **options).runs}
    assert losses["all"] == losses["plain"] != losses["first"]
    with pytest.raises(ValueError, match=r"names \['Dense'\], but the paths are Dense_0/bias"):
        go(["sgd", Method("sgd", "l2", emphasis={"Dense": 2})], out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_unit_trace_makes_a_penalty_blind_to_the_scale_of_each_fisher():
    def constant(values):
        values = itertools.cycle(values)

        def penalty(model, params, batches):
            value = next(values)
            return Diagonal.of(jax.tree.map(lambda leaf: jnp.full_like(leaf, value), params))

        return penalty

    methods = [
        Method("sgd", "l2", name="l2", strength=2),
        Method("sgd", constant([1e-20, 7, 1e9]), name="unit", strength=2 * 12, unit_trace=True),
        Method("sgd", constant([0]), name="zero", unit_trace=True),
        "sgd",
    ]
    losses = {each.method: each.loss for each in go(methods).runs}
    assert losses["unit"] == pytest.approx(losses["l2"], rel=1e-4)
    assert losses["zero"] == losses["sgd"] != pytest.approx(losses["l2"], rel=1e-2)


def test_an_emphasis_names_one_path_from_the_root():
    one, found = np.ones((), np.float32), []
    params = {"params": {"a": {"a": one, "b": one}, "ab": one, "b": [{"a": one}, one]}}

    class Watched(Strategy):
        def end_task(self, state, task):
            state = super().end_task(state, task)
            found.append(jax.tree.map(float, state.memory["penalty"][0].fisher.diagonal()))
            return state

    method = Method("sgd", "l2", emphasis={"a": 2, "a/b": 3, "b/1": 5}, strategy=Watched)
    go([method], network=lambda _: Network(lambda *_: params, lambda p, x: p["params"]["ab"] * x[:, :3]))
    assert found[0] == {"params": {"a": {"a": 2, "b": 3}, "ab": 1, "b": [{"a": 1}, 5]}}


def large_tasks():
    x = np.random.default_rng(0).normal(size=(2, 30_011, 4))
    return [Task((own, np.arange(len(own)) % 3), TASKS[0].test) for own in x]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sgd", "joint"])
def test_the_memory_of_a_run_does_not_grow_with_its_steps(name):
    settings = dataclasses.replace(SMALL, steps=100_000, batch_size=128, curve_points=1000)
    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            go([name], settings, tasks=large_tasks(), callback=interrupt_in(0))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * settings.steps * settings.batch_size  # the rows of all steps, as int32


@pytest.mark.slow
@pytest.mark.parametrize(("joint", "side_by_side"), [(False, 2), (True, 1)])
def test_a_long_run_trains_on_one_sequence_of_shuffled_epochs(joint, side_by_side):
    class AllAtOnce(Strategy):
        def draw(self, task, rng, shape):
            def epochs(rows, count):
                return np.concatenate([rng.permutation(rows) for _ in range(count // len(rows) + 1)])[:count]

            if not joint:
                rows = epochs(task.rows[task.number], shape[0] * shape[1]).reshape(shape)
                return rows, np.full(shape[0], task.number, np.int32)
            tasks, rows = rng.integers(2, size=shape, dtype=np.int32), np.empty(shape, np.int32)
            for number, own in enumerate(task.rows):
                rows[tasks == number] = epochs(own, np.sum(tasks == number))
            return rows, tasks

    class FirstAndLast(Strategy):
        """It trains on two rows of each batch, so that large batches cost next to nothing."""

        def batch(self, state, examples, step):
            ends = jax.tree.map(lambda x: x[np.array([0, -1])] if x.ndim else x, examples)
            return super().batch(state, ends, step)

    settings = dataclasses.replace(SMALL, steps=7, batch_size=400_001)
    methods = [
        Method("sgd", joint=joint, strategy=strategy, name=str(number))
        for number, strategy in enumerate([FirstAndLast, type("Both", (AllAtOnce, FirstAndLast), {})])
    ]
    blocks, whole = go(methods, settings, tasks=large_tasks(), side_by_side=side_by_side).runs
    assert blocks.loss == whole.loss


@pytest.mark.parametrize("size", [{"hidden": (600_000, 600_000)}, {"batch_size": 2**31 - 1, "pad": 64}])
def test_a_run_that_cannot_fit_is_refused_from_its_shapes(size, tmp_path):
    with pytest.raises(ValueError, match="Take a smaller network, or lower --batch-size"):
        go(["adam"], dataclasses.replace(SMALL, **size), tasks=None, network=None, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_zero_strength_is_plain_training_and_a_diverged_run_stops_no_other():
    wild = Method("sgd", "l2", strength=1e12)
    record = go([wild, Method("sgd", "ewc", strength=0), "sgd"])
    runs = {each.method: each for each in record.runs}
    assert runs["sgd+ewc"].loss == runs["sgd"].loss
    assert (runs["sgd+l2"].status, len(runs["sgd+l2"].accuracy)) == ("diverged", 1)
    assert [(row["seeds"], row["diverged"]) for row in summarize(record)] == [(0, 1), (1, 0), (1, 0)]


@pytest.mark.slow
def test_seeds_tasks_and_sweep_values_share_one_trace_of_the_step():
    traces = []

    class Counted(Strategy):
        def update(self, state, grads, batch, step):
            traces.append(self.method.optimizer)
            return super().update(state, grads, batch, step)

    sweeps = [
        Method("adam", "ewc", rate=(0.1, 0.2), strategy=Counted),
        Method("ng", "kfac-ewc", strength=(1, 2), damping=(1, 2), strategy=Counted),
    ]
    with pytest.warns(UserWarning, match="edge"):
        go(sweeps, dataclasses.replace(SMALL, sweep_fraction=0.5), seeds=2)
    assert sorted(traces) == ["adam", "ng"]


def test_a_sweep_is_chosen_on_validation_data_alone():
    x = np.random.default_rng(0).normal(size=(200, 4))
    y = np.int32(x[:, 0] > 0)
    # Weights start wrong, so only a large rate fits. The test labels are flipped, and favour a small one.
    options = {
        "tasks": [Task((x, y), (x, 1 - y))],
        "network": lambda _: Network(lambda *_: jnp.zeros((4, 2)).at[0, 0].set(1), lambda w, x: x @ w),
    }
    with pytest.warns(UserWarning, match="the best rate, 1, lies at the edge"):
        record = go([Method("sgd", rate=(1e-4, 1))], **options)
    assert record.chosen == {"sgd": {"rate": 1}}
    assert summarize(record)[0]["average"] < 0.2


def test_a_new_method_needs_no_change_to_the_runner():
    def flat(model, params, batches):
        return natgrad.operators.Diagonal.of(jax.tree.map(jnp.ones_like, params))

    own = Method(lambda rate: optax.scale(-rate), flat, name="own", rate=0.1, strength=2)
    mine, builtin = go([own, Method("sgd", "l2", strength=2)]).runs
    assert mine.loss == builtin.loss


def test_joint_training_learns_conflicting_tasks_through_their_own_heads():
    x = np.random.default_rng(0).normal(size=(200, 4))
    tasks = [Task((x, y), (x, y)) for y in (np.int32(x[:, 0] > 0), np.int32(x[:, 0] < 0))]
    settings = dataclasses.replace(SMALL, scenario="task", steps=40, refit=True)
    (joint,) = go([Method("sgd", joint=True, rate=1)], settings, tasks=tasks).runs
    assert min(joint.accuracy[0]) > 0.9
    assert (joint.stored_bytes, joint.temperature) == (400 * 4 * 4, [])


def test_a_fisher_that_overflows_is_a_divergence():
    huge = [TASKS[0], TASKS[1]._replace(train=(1e25 * TASKS[1].train[0], TASKS[1].train[1])), TASKS[2]]
    (result,) = go([Method("sgd", "ewc", rate=1e-60)], tasks=huge).runs
    assert (result.status, len(result.accuracy)) == ("diverged", 2)


@pytest.mark.slow
def test_an_optimizer_that_applies_the_penalty_gets_it_and_the_batch_and_no_gradient_of_it():
    def proximal(rate):
        return optax.chain(optax.sgd(rate), natgrad.proximal(rate))

    def natural(rate, model, batch):
        return natgrad.scale_by_fisher(model, batch, structure="dense")

    _, found = models([Method(proximal, "l2", rate=0.5, strength=100, steps=1), Method(natural, steps=1)])
    before, after, _ = (np.asarray(model.params) for model in found["proximal+l2"])
    x, y = training_rows()[1]
    gradient = x.T @ (special.softmax(x @ before, axis=1) - np.eye(3)[y]) / 16
    np.testing.assert_allclose(after, before - 0.5 * gradient / (1 + 0.5 * 100), atol=1e-4)
    assert np.any(found["natural"][0].params)


@pytest.mark.parametrize("finite_calls", [0, 1])
def test_a_penalty_that_is_not_finite_ends_its_run_alone(finite_calls):
    values = iter([1.0] * finite_calls + [np.inf])

    def overflowing(model, params, batches):
        return Diagonal.of(jnp.full_like(params, next(values)))

    assert [each.status for each in go([Method("sgd", overflowing), "sgd"]).runs] == ["finished", "diverged"]


@pytest.mark.slow
def test_skipped_steps_are_reported_and_too_many_are_a_divergence():
    class Spoilt(Strategy):
        hyperparameters: ClassVar = {"bad": 1}

        def update(self, state, grads, batch, step):
            return super().update(
                state, jnp.where(jnp.float32(step.number) < step.values["bad"], jnp.nan, grads), batch, step
            )

    def guarded(rate):
        return optax.apply_if_finite(optax.sgd(rate), 100)

    few = Method(guarded, strategy=Spoilt, name="few")
    most = Method(
        "ng",
        strategy=Spoilt,
        name="most",
        steps=6,
        hyperparameters={"bad": 5},
        options={"structure": "dense"},
    )
    with pytest.warns(UserWarning, match="steps were skipped"):
        record = go([few, most])
    assert [(each.status, each.skipped) for each in record.runs] == [("finished", 3), ("diverged", 5)]


@pytest.mark.slow
def test_metrics_transfer_and_a_callback_follow_their_definitions(tmp_path):
    def margin(outputs, targets):
        return outputs[np.arange(len(targets)), targets].mean()

    events, sizes = [], (20, 50, 100)
    tasks = [Task(t.train, (t.test[0][:n], t.test[1][:n])) for t, n in zip(TASKS, sizes, strict=True)]
    record = go(["sgd"], tasks=tasks, metrics={"margin": margin}, callback=events.append, out=tmp_path)
    (result,), (row,) = record.runs, summarize(record)
    weights = [np.zeros((4, 3)), *(event.model.params for event in events[1::2])]
    right = [[(x @ w).argmax(1) == y for x, y in (task.test for task in tasks)] for w in weights]
    a = np.array([[hits.mean() for hits in after] for after in right])
    assert row["forward transfer"] == pytest.approx((a[1, 1] - a[0, 1] + a[2, 2] - a[0, 2]) / 2)
    assert row["average incremental"] == pytest.approx(np.mean([a[i, :i].mean() for i in (1, 2, 3)]))
    assert row["pooled incremental"] == pytest.approx(
        np.mean([np.hstack(right[i][:i]).mean() for i in (1, 2, 3)])
    )
    assert row["margin"] == pytest.approx(
        np.mean([margin(t.test[0] @ weights[3], t.test[1]) for t in tasks]), 1e-3
    )
    assert [(event.task, event.step) for event in events] == [(n // 2, 3 * n + 3) for n in range(6)]
    assert [event.scalars["accuracy/2"] for event in events] == [point[1] for point in result.curve]
    assert [event.scalars["loss"] for event in events] == pytest.approx(result.loss, rel=1e-4)
    with pytest.raises(FileExistsError, match="metrics was"):
        go(["sgd"], tasks=tasks, out=tmp_path)
    with pytest.raises(ValueError, match="no column"):
        go(["sgd"], metrics={"seconds": margin})


@pytest.mark.slow
def test_a_regression_under_kfac_ewc_ends_at_the_least_squares_fit_of_all_tasks():
    tasks = [Task(*((x, np.c_[x[:, 0] + y, y / 2]) for x, y in task[:2])) for task in TASKS]
    record, found = models([Method("ng", "kfac-ewc", strength=1, steps=60)], tasks=tasks)
    x, y = map(np.concatenate, zip(*training_rows(tasks=tasks), strict=True))
    points, truth = tasks[0].test
    fit = points @ np.linalg.lstsq(x, y)[0]
    np.testing.assert_allclose(found["ng+kfac-ewc"][-1].predict(points), fit, atol=0.01)
    assert record.runs[0].metrics["rmse"][-1][0] == pytest.approx(
        np.mean((fit - truth) ** 2) ** 0.5, rel=1e-2
    )


def test_an_uneven_split_is_scored_on_each_tasks_own_classes_and_pooled_by_examples():
    settings = dataclasses.replace(SMALL, scenario="task", classes_per_task=(6, 2), class_order=range(10))
    record, found = models(["frozen+mean"], settings, tasks=None, network=None)
    data, hits = load_dataset("digits"), []
    for task, group in enumerate(np.split(np.arange(10), [6, 8])):
        own = np.isin(data.test_y, group)
        hits.append(found["frozen+mean"][-1].predict(data.test_x[own], task) == data.test_y[own])
    assert record.runs[0].accuracy[-1] == pytest.approx([each.mean() for each in hits], abs=1e-6)
    assert summarize(record)[0]["pooled"] == pytest.approx(np.hstack(hits).mean(), abs=1e-6)
    assert min(record.runs[0].accuracy[-1]) > 0.85


def test_a_fisher_of_few_rows_is_not_padded_beyond_them():
    rows = []

    def flat(model, params, batches):
        rows.append([(len(batch.inputs), batch.weights.sum()) for batch in batches])
        return Diagonal.of(jnp.ones_like(params))

    go([Method("sgd", flat)], dataclasses.replace(SMALL, fisher_rows=5))
    assert rows == [[(5, 1)], [(5, 5)], [(5, 5)]]


def test_a_small_task_is_padded_to_the_next_power_of_two():
    sizes = set()

    class Watching(Strategy):
        def end_task(self, state, task):
            sizes.update(("train", len(batch.inputs)) for batch in self.batches(state, task))
            return state

        def predict(self, predictor, batch):
            sizes.add(("test", len(batch.inputs)))
            return super().predict(predictor, batch)

    go([Method("sgd", strategy=Watching)])
    assert sizes == {("train", 16), ("test", 128)}  # for 16 and 100 rows
