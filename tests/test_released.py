"""Programs written against commit fd3a575 keep working, and the files that it wrote open and carry on."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

import natgrad
from natgrad import continual
from natgrad.ewc import zero_of_version_1
from tests.released import problem

FOLDER = Path(__file__).parent / "released" / "fd3a575"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("structure", ["dense", "diagonal", "kfac", "ekfac"])
def test_a_penalty_opens_and_takes_another_task(structure):
    params, batch = problem.start()
    penalty = natgrad.load(FOLDER / f"penalty-{structure}.safetensors", like=params)
    moved = jax.tree.map(lambda x: x + 0.1 * x**2, params)
    assert penalty(moved) == pytest.approx(EXPECTED[f"penalty-{structure}"])
    if "kfac" in structure:
        zero = zero_of_version_1(problem.MODEL, params, batch, structure)
        assert jax.tree.structure(zero) == jax.tree.structure(penalty)
    fisher = natgrad.fisher(problem.MODEL, moved, batch, structure=structure)
    both = penalty.consolidate(fisher, moved).fisher
    assert both.trace() == pytest.approx(penalty.fisher.trace() + fisher.trace())


@pytest.mark.slow
@pytest.mark.parametrize("name", problem.OPTIMIZERS[:-1])
def test_an_optimizers_state_restores_and_carries_on(name):
    params, batch = problem.start()
    tx, data = problem.optimizer(name, batch), (FOLDER / f"optimizer-{name}.msgpack").read_bytes()
    fresh = (params, tx.init(params))
    stored = serialization.from_bytes(fresh, data)
    assert jax.tree.map(np.shape, stored) == jax.tree.map(np.shape, fresh)
    assert len(jax.tree.leaves(stored)) == len(jax.tree.leaves(serialization.msgpack_restore(data)))
    params, state = problem.train(tx, *stored, batch, 10)
    before, released = EXPECTED[f"optimizer-{name}"]
    assert before - problem.MODEL.loss(params, batch) > 0.7 * (before - released) > 0
    assert natgrad.diagnostics(state).skipped == 0


@pytest.mark.slow
@pytest.mark.float32
def test_an_interrupted_run_opens_and_finishes(tmp_path):
    out = shutil.copytree(FOLDER / "run", tmp_path / "run")
    (finished,) = [run for run in continual.read_record(out).runs if run.status == "finished"]
    stored = serialization.msgpack_restore(next(out.glob("*.checkpoint")).read_bytes()[53:])["run"]
    runs = continual.run(problem.SETTINGS, problem.METHODS, out=out, progress=False).runs
    first, second = sorted(runs, key=lambda run: run.method != finished.method)
    assert first.accuracy == finished.accuracy
    assert (second.status, second.accuracy[:-1]) == ("finished", stored["accuracy"])
