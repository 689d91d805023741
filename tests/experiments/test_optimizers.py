import math

import jax
import numpy as np
import pytest

from experiments.optimizers import __main__ as commands
from experiments.optimizers import networks, optimizers, problems, records, stages, tables, timing, tuning
from experiments.optimizers.optimizers import Setting


@pytest.mark.parametrize("guess", [0.01, 0.16, 5.12])
def test_the_search_ends_with_every_best_value_inside_the_grid(guess):
    best, tried = Setting(0.16, 0.8, 0.04, adam_head=True), []

    def score(s):
        tried.append(s)
        distance = np.log([s.rate / 0.15, (1 - s.momentum) / 0.21, s.adam_rate / 0.045])
        return math.nan if s.rate > 0.5 else distance @ distance - s.adam_head

    assert tuning.search(score, Setting(guess, 0.95, 0.01), has_head=True) == best
    assert len(set(tuning.neighbours(best, has_head=True).values()) & set(tried)) == 7
    assert len(tried) == len(set(tried))


def test_muon_takes_the_weights_and_leaves_tables_and_biases_to_adam():
    params = jax.eval_shape(lambda key: networks.init_transformer(key, 5, 32, 1, 4), jax.random.key(0))
    for adam_head, count in ((False, 5), (True, 4)):
        axes = optimizers._muon_axes(adam_head, params)
        assert len(jax.tree.leaves(axes, is_leaf=lambda x: isinstance(x, tuple))) == count
        assert axes["tokens"] is None and axes["head"]["b"] is None


@pytest.mark.free_promotion
def test_the_residual_holds_the_trace_of_the_hessian():
    layers = networks.init_mlp(jax.random.key(0), (2, 3, 1))
    point = np.array([0.3, 0.8])
    hessian = jax.jit(jax.hessian(lambda p: networks.solution(layers, p[None])[0]))(point)
    expected = np.trace(hessian) + 2 * np.pi**2 * np.sin(np.pi * point).prod()
    np.testing.assert_allclose(jax.jit(networks.residual)(layers, point[None]), [expected])


def random_like(init):
    normal = np.random.default_rng(0).normal
    return jax.tree.map(lambda x: normal(size=x.shape) / 8, jax.eval_shape(init, jax.random.key(0)))


@pytest.mark.free_promotion
@pytest.mark.parametrize("apply", [networks.transformer, networks.rotary_transformer])
def test_a_transformer_does_not_see_later_characters(apply):
    params = random_like(lambda key: networks.init_transformer(key, 5, 64, 1, 4))
    first, second = jax.jit(apply)(params, np.array([[0, 1, 2, 3], [0, 1, 4, 3]]))
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-12)
    assert np.abs(first[3] - second[3]).max() > 1e-3


@pytest.mark.free_promotion
@pytest.mark.parametrize(
    ("init", "apply"),
    [
        (lambda key: networks.init_cnn(key, (4, 4), 8), networks.cnn),
        (networks.init_resnet, networks.resnet),
        (networks.init_vision_transformer, networks.vision_transformer),
    ],
)
def test_an_image_network_gives_ten_logits(init, apply):
    assert jax.eval_shape(apply, random_like(init), np.zeros((2, 28, 28, 1))).shape == (2, 10)


def test_the_time_to_a_loss_is_exact_for_a_power_law_and_bounded_outside_the_budgets():
    ladder = [tables.Group(s, s, np.array([8 / s**0.5]), []) for s in (1, 4, 64)]
    assert tables.time_to(ladder, 2.0) == pytest.approx((16, 16))
    assert tables.time_to(ladder, 9.0) == (0, 1)
    assert tables.time_to(ladder, 0.5) == (64, math.inf)


def test_a_run_pays_for_its_steps_and_for_each_refresh():
    assert timing.run_seconds({"step": 1.0, "refresh": 100.0}, 17) == 17 + 600  # at 0, 1, 2, 4, 8 and 16


def test_a_budget_with_a_diverged_seed_reaches_no_loss():
    assert tables.time_to([tables.Group(1, 1, np.array([0.1, np.nan]), [])], 1.0) == (1, math.inf)


@pytest.mark.slow
@pytest.mark.free_promotion
def test_natural_gradient_reaches_the_optimum_that_newton_gives(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stages, "OTHERS", [("logistic", "natural_gradient", 50, Setting())])
    setup = stages.Setup(out=tmp_path)
    commands.others(setup, seeds=1)
    (figures,) = records.read_runs(setup.others).values()
    assert abs(figures["train_error"]) < 1e-10 and figures["seconds"] > 0
    assert "| logistic" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.free_promotion
def test_the_benchmark_resumes_and_reports(tmp_path, capsys):
    (tmp_path / "text").write_text("a rose is a rose; " * 400)
    setup = stages.Setup("tiny", problems.Data(text=tmp_path / "text"), tmp_path)
    commands.run(setup, ("bigrams",), seeds=2)
    assert "| Bigrams" in capsys.readouterr().out
    assert (tmp_path / "tiny.png").read_bytes().startswith(b"\x89PNG")
    (result,) = tables.comparisons(setup)
    assert all((ladder[-1].values < math.log(8) / 2).all() for ladder in result.ladders.values())

    whole = records.read_runs(setup.runs)
    setup.runs.write_text("".join(setup.runs.read_text().splitlines(keepends=True)[:-1]))
    commands.losses(setup, ("bigrams",), seeds=2)
    assert len(capsys.readouterr().out.splitlines()) == 1
    assert records.read_runs(setup.runs) == whole
