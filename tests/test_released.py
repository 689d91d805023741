"""What each release stored opens and carries on. tests/released/write.py wrote the files."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import natgrad
from natgrad import continual
from natgrad.data import load_dataset
from tests import training
from tests.released import problem

TESTS = Path(__file__).parent
RELEASED = TESTS / "released"
OPTIMIZERS = {"kfac": natgrad.kfac, "optimizer": natgrad.natural_gradient}


def expected(path):
    return json.loads((path.parent / "expected.json").read_text())[path.stem]


def files(pattern):
    return [pytest.param(p, id=f"{p.parent.name}-{p.stem}") for p in sorted(RELEASED.glob(f"*/{pattern}"))]


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


def as_dict(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


# Penalties


@pytest.mark.parametrize("path", files("penalty-*"))
def test_a_penalty_opens_and_takes_another_task(path):
    params, batch = problem.start()
    penalty = natgrad.load(path, like=params)
    moved = jax.tree.map(lambda x: x + 0.1 * x**2, params)
    assert penalty(moved) == pytest.approx(expected(path))
    fisher = natgrad.fisher(problem.MODEL, moved, batch, structure=path.stem.removeprefix("penalty-"))
    both = penalty.consolidate(fisher, moved).fisher
    assert both.trace() == pytest.approx(penalty.fisher.trace() + fisher.trace())


# The optimizers' states


@pytest.mark.slow
@pytest.mark.parametrize("path", files("optimizer-*"))
def test_an_optimizers_state_is_upgraded_and_carries_on(path):
    params, batch = problem.start()
    tx = problem.optimizer(path.stem.removeprefix("optimizer-"), batch)
    stored = serialization.msgpack_restore(path.read_bytes())
    params, state = natgrad.upgrade_state(stored, like=(params, tx.init(params)))
    before, released = expected(path)
    assert problem.MODEL.loss(params, batch) == pytest.approx(before)
    params, state = problem.train(tx, params, state, batch, 10)
    assert before - problem.MODEL.loss(params, batch) > 0.7 * (before - released) > 0
    assert natgrad.diagnostics(state).skipped == 0


def stored_state(name, version):
    params, batch = training.problem(np.float32)
    stored = serialization.msgpack_restore((TESTS / "formats" / f"{name}-v{version}.msgpack").read_bytes())
    return stored.get("1", stored), OPTIMIZERS[name](training.MODEL, batch).init(params)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_array_of_a_stored_state_is_carried_over(name, version):
    stored, like = stored_state(name, version)
    state = natgrad.upgrade_state(stored, like=like)
    assert (stored["version"], state.version, state.step) == (version, like.version, stored["step"])
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, like)
    joined = []
    if name == "kfac":  # version 1 kept the peaks in one vector, and a diagonal in the shape of its leaf
        sides = state.whitening.fisher + state.whitening.inverse
        joined = [np.concatenate(state.peaks), *(diagonal[0] for a, diagonal in sides if a is None)]
    for path, array in jax.tree.leaves_with_path(stored):
        derived = path[-1].key in ("version", "step_norm") or "penalty_diagonal" in str(path)
        assert derived or any(np.array_equal(array, x) for x in jax.tree.leaves(state) + joined), path


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_orbax_gives_the_same_upgrade_as_flax(name, tmp_path):
    stored, like = stored_state(name, 1)

    def with_tuples(node):  # orbax keeps a tuple a sequence, where flax numbers its items
        if not isinstance(node, dict):
            return node
        items = {key: with_tuples(item) for key, item in node.items()}
        return tuple(items[key] for key in sorted(items, key=int)) if "0" in items else items or ()

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", with_tuples(stored))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state")
    assert_same(natgrad.upgrade_state(restored, like=like), natgrad.upgrade_state(stored, like=like))


def test_the_rest_of_a_partition_is_taken_as_it_was_stored():
    params, batch = training.problem()
    groups = {"kfac": natgrad.kfac(training.MODEL, batch, like=params), "adam": optax.adam(1.0)}
    like = optax.partition(groups, jax.tree.map(lambda _: "adam", params)).init(params)
    state = jax.tree.map(lambda x: x + 1 if x.ndim else x, like)
    assert_same(natgrad.upgrade_state(as_dict(state), like=like), state)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_of_another_model_optimizer_or_release_is_refused(name):
    (stored, like), (params, batch) = stored_state(name, 1), problem.start()
    for other in (OPTIMIZERS[name](problem.MODEL, batch).init(params), optax.adam(1.0).init(params), ()):
        with pytest.raises(ValueError, match="another optimizer or model"):
            natgrad.upgrade_state(stored, like=other)
    with pytest.raises(ValueError, match="later natgrad"):
        natgrad.upgrade_state(stored | {"version": np.int32(99)}, like=like)


# The runner's folders


@pytest.mark.float32
@pytest.mark.parametrize("name", ["sgd", "ridge"])
def test_a_runs_weights_predict_as_they_did(name):
    model = continual.load_model(RELEASED / "81aea7a" / "finished", name)
    wanted = expected(RELEASED / "81aea7a" / f"outputs-{name}")
    np.testing.assert_allclose(model.outputs(load_dataset("digits").test_x[:2]), wanted, atol=1e-5)


@pytest.mark.float32
@pytest.mark.parametrize("version", [1, 2])
def test_weights_of_each_version_open_and_damaged_ones_are_refused(version, tmp_path):
    path = TESTS / "continual" / "formats" / f"weights-{version}.safetensors"
    assert continual.load_model(path).predict([[-3.0], [3.0]]).tolist() == [0, 1]
    data = path.read_bytes()
    later = data.replace(f'"version":"{version}"'.encode(), b'"version":"9"')
    for content in (b"", data[:-1], data[:-1] + b"x", later):
        (tmp_path / "w").write_bytes(content)
        with pytest.raises(ValueError, match="Upgrade natgrad" if content is later else "damaged"):
            continual.load_model(tmp_path / "w")


def resumed(folder, methods):
    """Each method's run, after the steps that its checkpoint saves from being taken again."""
    events = []
    record = continual.run(problem.SETTINGS, methods, out=folder, progress=False, callback=events.append)
    assert {event.task for event in events} == {1}
    assert {run.status for run in record.runs} == {"finished"}
    return record


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.filterwarnings("ignore:.*marked as outdated")
def test_a_run_that_fd3a575_left_finishes(tmp_path):
    out = shutil.copytree(RELEASED / "fd3a575" / "run", tmp_path / "run")
    (finished,) = continual.read_record(out).runs
    stored = serialization.msgpack_restore(next(out.glob("*.checkpoint")).read_bytes()[53:])["run"]
    runs = {run.method: run for run in resumed(out, problem.METHODS).runs}
    assert runs["sgd"].accuracy == finished.accuracy
    assert runs["ng+kfac-ewc"].accuracy[:-1] == stored["accuracy"]


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.filterwarnings("ignore:.*marked as outdated")
def test_runs_that_81aea7a_left_finish_with_their_optimizers_states(tmp_path):
    out = shutil.copytree(RELEASED / "81aea7a" / "interrupted", tmp_path / "run")
    record = resumed(out, problem.interrupted_methods())
    assert record.outdated == ["kfac+kfac-ewc", "ng+kfac-ewc"]
    for run in record.runs:
        first, second = expected(RELEASED / "81aea7a" / f"loss-{run.method}")
        assert run.loss == [first, pytest.approx(second, rel=0.1 if run.method in record.outdated else 1e-4)]


@pytest.mark.slow
@pytest.mark.float32
def test_a_checkpoint_of_version_3_resumes(tmp_path):
    out = shutil.copytree(TESTS / "continual" / "formats" / "interrupted-3", tmp_path / "run")
    (run,) = resumed(out, problem.interrupted_methods()[-1:]).runs
    assert run.loss == pytest.approx(expected(RELEASED / "81aea7a" / f"loss-{run.method}"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize("folder", ["released/81aea7a/interrupted", "continual/formats/interrupted-3"])
def test_a_damaged_checkpoint_is_refused(folder, tmp_path):
    out = shutil.copytree(TESTS / folder, tmp_path / "run")
    for path in out.glob("*.checkpoint"):
        path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(ValueError, match=r"damaged.*Delete it"):
        continual.run(problem.SETTINGS, problem.interrupted_methods()[-1:], out=out, progress=False)
