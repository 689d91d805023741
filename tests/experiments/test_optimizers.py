import math

import jax
import numpy as np
import pytest

from experiments import turns
from experiments.optimizers import networks, plots, stages, tables, training, tuning


@pytest.fixture(autouse=True)
def own_turns(tmp_path, monkeypatch):
    """So that the tests neither wait for a benchmark on this machine nor hold it up."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(turns, "LOCKS", tmp_path)


@pytest.mark.parametrize("guess", [0.01, 0.16, 5.12])
def test_the_search_ends_with_the_best_rate_inside_the_grid(guess):
    trials = []
    while (rate := tuning.next_rate(trials, guess)) is not None:
        trials.append({"rate": rate, "score": None if rate > 0.5 else math.log(rate / 0.15) ** 2})
    assert tuning.best_rate(trials) == 0.16
    assert {0.08, 0.32} <= {trial["rate"] for trial in trials}


def test_the_residual_holds_the_trace_of_the_hessian():
    layers = networks.init_mlp(jax.random.key(0), (2, 3, 1))
    point = np.array([0.3, 0.8])
    hessian = jax.jit(jax.hessian(lambda p: networks.solution(layers, p[None])[0]))(point)
    expected = np.trace(hessian) + 2 * np.pi**2 * np.sin(np.pi * point).prod()
    np.testing.assert_allclose(jax.jit(networks.residual)(layers, point[None]), [expected])


def test_the_transformer_does_not_see_later_characters():
    params = networks.init_transformer(jax.random.key(0), vocabulary=5, length=4, width=32)
    first, second = jax.jit(networks.transformer)(params, np.array([[0, 1, 2, 3], [0, 1, 4, 3]]))
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-12)
    assert np.abs(first[3] - second[3]).max() > 1e-3


def test_natgrad_reaches_the_optimum_that_newton_gives():
    assert abs(training.Trainer("logistic", "natgrad").run(50, points=1)["train_error"]) < 1e-4


def group(optimizer, steps, *runs):
    return tables.Group("cnn", optimizer, steps, [{"status": "ok"} | run for run in runs])


def test_time_to_an_error_is_exact_for_a_power_law_and_bounded_outside_the_budgets():
    ladder = [group("adam", s, {"seconds": s, "train_error": 8 / s**0.5}) for s in (1, 4, 64)]
    assert tables.time_to_error(ladder, 2.0) == pytest.approx((16, 16))
    assert tables.time_to_error(ladder, 9.0) == (0, 1)
    assert tables.time_to_error(ladder, 0.5) == (64, math.inf)


@pytest.mark.parametrize(
    ("change", "met"),
    [({}, "yes"), ({"test_loss": 0.4}, "no"), ({"seconds": 20}, "no"), ({"status": "diverged"}, "no")],
)
def test_a_target_needs_the_loss_and_the_time_of_every_seed(change, met):
    adam = {"test_loss": 0.3, "seconds": 10, "ms_per_step": 1}
    ours = {"test_loss": 0.29, "seconds": 9, "ms_per_step": 2}
    table = tables.targets([group("adam", 100, adam), group("natgrad", 50, ours, ours | change)], "cpu")
    [row] = [line for line in table.splitlines() if line.startswith("| cnn | Adam's")]
    assert row.endswith(f"| {met} |")


def test_the_benchmark_resumes_and_redoes(tmp_path):
    setup = stages.Setup(out=tmp_path)

    def runs(redo):
        assert stages.benchmark(setup, ["logistic"], ["natgrad"], 1, 1, redo) == []
        return setup.read("runs")

    [first] = runs(redo=False)
    stages.complete(setup, "logistic", "natgrad", 1)
    assert setup.read("runs") == [first]
    [again] = runs(redo=True)
    assert again != first
    assert again["curve"]["train_loss"] == pytest.approx(first["curve"]["train_loss"])
    plots.plot(tables.grouped([again]), tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_tuning_goes_on_from_the_trial_at_which_it_stopped(tmp_path):
    setup, rates = stages.Setup(out=tmp_path), []

    class Trainer:
        def run(self, steps, seed, rate, points):
            rates.append(rate)
            if len(rates) == 3:
                raise KeyboardInterrupt
            return {"validation_loss": math.log(rate / 0.04) ** 2}

    with pytest.raises(KeyboardInterrupt):
        stages.tuned_rate(setup, "cnn", "sgd", Trainer())
    assert stages.tuned_rate(setup, "cnn", "sgd") is None
    assert stages.tuned_rate(setup, "cnn", "sgd", Trainer()) == 0.05
    assert len(rates) == len(set(rates)) + 1
