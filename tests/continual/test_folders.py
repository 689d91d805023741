"""Resuming, adding to a folder, and what tells one run from another."""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from natgrad.continual import Method, Network, Strategy, load_model, plot, read_record, summarize
from natgrad.operators import Diagonal
from tests.released import problem
from tests.runs import SMALL, TASKS, go, interrupt_in, linear, numbers

pytestmark = pytest.mark.float32


@pytest.mark.slow
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(
    ("width", "failures", "lost"),
    [
        (1, (4, 4, 4, 6), 4),  # a checkpoint, the weights, the record, a checkpoint of the next seed
        (2, (4, 6, 5), 1 + 1 + 2),  # as on an accelerator: the record follows the last task of both runs
    ],
)
def test_a_fault_in_any_write_leaves_a_folder_that_resumes_to_the_same_result(
    tmp_path, monkeypatch, fault, width, failures, lost
):
    method, writes, trained = Method("adam", "l2", rate=0.1, online=False), [], []
    options, devices = {"seeds": 2, "side_by_side": width, "out": tmp_path}, jax.local_devices()
    monkeypatch.setattr(jax, "local_devices", lambda: devices[:1])  # several would write in any order
    expected, sync = go([method], **options | {"out": None}), os.fsync
    options["callback"] = lambda event: event.model and trained.append(1)

    def failing(descriptor):
        writes.append(1)
        if len(writes) == allowed:
            raise fault
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    for allowed in failures:  # noqa: B007
        writes.clear()
        with pytest.raises(type(fault)):
            go([method], **options)
        assert read_record(tmp_path).methods == [method]
    allowed = 0
    assert numbers(go([method], **options)) == numbers(expected) == numbers(read_record(tmp_path))
    assert len(trained) == 2 * 3 + lost
    assert {path.name for path in tmp_path.iterdir()} <= {"record.json", ".lock", "weights"}


@pytest.mark.slow
def test_a_folder_takes_more_seeds_methods_and_values_but_no_other_change(tmp_path):
    with pytest.raises(ValueError, match="refuses its options"):  # and leaves nothing in the way
        go([Method("sgd", options={"momentun": 0.9})], out=tmp_path)
    (first,) = go(["sgd"], out=tmp_path).runs
    more = go(["adam", "sgd"], seeds=2, out=tmp_path)
    assert len(more.runs) == 4 and first in more.runs  # with its time, so it did not run again
    with pytest.warns(UserWarning, match="edge"):
        assert first in go([Method("sgd", rate=(0.1, 0.2))], out=tmp_path).runs
    before = (tmp_path / "record.json").read_bytes()
    for change in (
        {"methods": [Method("adam", rate=0.5)]},
        {"methods": ["adam"], "settings": dataclasses.replace(SMALL, steps=7)},
        {"methods": ["adam"], "tasks": TASKS[::-1]},
        {"methods": ["adam"], "network": None},
    ):
        with pytest.raises(FileExistsError, match="--overwrite"):
            go(**change, out=tmp_path)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(OSError, match="Another run"):
        go(["sgd"], out=tmp_path)
    assert (tmp_path / "record.json").read_bytes() == before
    again = go([Method("sgd", rate=0.5)], out=tmp_path, overwrite=True)
    assert [(each.method, each.values["rate"]) for each in again.runs] == [("adam", 1e-3)] * 2 + [
        ("sgd", 0.5)
    ]


def test_a_partial_function_is_known_by_what_it_computes(tmp_path):
    def method(momentum):
        def heavy(rate, momentum):  # a new object each time, as in a new process
            return optax.sgd(rate, momentum)

        return Method(functools.partial(heavy, momentum=momentum))

    first, second = method(0.5), method(0.5)
    assert first.name == "heavy"
    assert go([first], out=tmp_path).runs == go([second], out=tmp_path).runs  # times too, so it ran once
    with pytest.raises(FileExistsError, match="another 'heavy'"):
        go([method(0.9)], out=tmp_path)


CONFIG = {"scale": 1.0}


def made(clip):
    def optimizer(rate):
        return optax.chain(optax.clip(clip) if clip else optax.identity(), optax.sgd(rate))

    return Method(optimizer, name="mine", rate=0.1)


def scaled_sgd(rate):
    return optax.sgd(rate * CONFIG["scale"])


def scaled_identity(model, params, batches):
    return Diagonal.of(np.full(params.shape, CONFIG["scale"], np.float32))


def scale():
    return CONFIG["scale"]


class Shrunk(Strategy):
    def end_task(self, state, task):
        return super().end_task(state, task)._replace(params=np.asarray(state.params) * scale())


def scaled_network(outputs):
    return Network(linear(outputs).init, lambda w, x: CONFIG["scale"] * x @ w)


def test_a_method_never_gets_the_results_of_another_with_its_name(tmp_path):
    first = go([made(None)], out=tmp_path)
    with pytest.raises(FileExistsError, match="another 'mine'"):
        go([made(1e-9)], out=tmp_path)
    assert go([made(None)], out=tmp_path).runs == first.runs


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"methods": [Method(scaled_sgd, rate=0.1)]},
        {"methods": [Method("sgd", scaled_identity, strength=1)]},
        {"methods": [Method("sgd", strategy=Shrunk)]},
        {"methods": ["sgd"], "network": scaled_network},
        {"methods": ["sgd"], "metrics": {"top": lambda outputs, _: scale() * outputs.max()}},
    ],
    ids=["optimizer", "penalty", "hook", "network", "metric"],
)
@pytest.mark.parametrize("finished", [True, False])
def test_a_run_stops_if_a_global_that_its_code_reads_has_changed(tmp_path, monkeypatch, options, finished):
    if finished:
        go(**options, out=tmp_path)
    else:
        with pytest.raises(KeyboardInterrupt):
            go(**options, out=tmp_path, callback=interrupt_in(1))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    monkeypatch.setitem(CONFIG, "scale", 0.5)
    with pytest.raises(FileExistsError, match="has changed"):
        go(**options, out=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


@pytest.mark.slow
def test_no_other_method_joins_a_folder_under_a_network_or_a_metric_that_has_changed(tmp_path, monkeypatch):
    own = {"network": scaled_network, "metrics": {"top": lambda outputs, _: scale() * outputs.max()}}
    for name, value in own.items():
        monkeypatch.setitem(CONFIG, "scale", 1.0)
        go(["sgd"], out=tmp_path / name, **{name: value})
        monkeypatch.setitem(CONFIG, "scale", 0.5)
        with pytest.raises(FileExistsError, match=f"{name.removesuffix('s')} has changed"):
            go(["adam"], out=tmp_path / name, **{name: value})


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, model, params, batches):
        return Diagonal.of(jnp.full_like(params, self.factor))


def package_with(factor):
    package = types.ModuleType("project")
    package.config = module_with(factor)
    return package


def module_with(factor):
    module = types.ModuleType("config")
    module.factor = factor
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        lambda x: Scaled(x).__call__,
        lambda x: functools.partial(lambda f, *args: Scaled(f)(*args), np.float32(x)),
        lambda x: (lambda config: lambda *args: Scaled(config.factor)(*args))(module_with(x)),
        lambda x: (lambda project: lambda *args: Scaled(project.config.factor)(*args))(package_with(x)),
        lambda x: functools.partial(lambda config, *args: Scaled(config.factor)(*args), module_with(x)),
        lambda x: eval(f"lambda *args: Scaled({x})(*args)"),  # as at a prompt, where Python keeps no source
    ],
    ids=["object", "bound method", "partial", "module", "submodule", "module as an argument", "no source"],
)
def test_a_function_that_runs_between_tasks_is_told_from_another_by_all_that_it_holds(tmp_path, make):
    first, same, other = (Method("sgd", make(factor), name="mine", strength=1) for factor in (1, 1, 2))
    assert go([first], out=tmp_path).runs == go([same], out=tmp_path).runs
    with pytest.raises(FileExistsError, match="another 'mine'"):
        go([other], out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("second", ["sgd", "adam"])
def test_a_value_that_a_metric_imports_as_it_runs_is_noticed(tmp_path, monkeypatch, second):
    def top(outputs, targets):
        from config import factor

        return factor * outputs.max()

    monkeypatch.setitem(sys.modules, "config", module_with(1))
    for method in ("sgd", "sgd+l2"):
        go([method], metrics={"top": top}, out=tmp_path)
    monkeypatch.setitem(sys.modules, "config", module_with(2))
    with pytest.raises(FileExistsError, match="a metric has changed"):
        go([second], metrics={"top": top}, out=tmp_path)


def test_a_users_own_table_is_not_deleted(tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(FileExistsError, match=r"table\.csv exists"):
        go(["sgd"], out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_code_that_is_rewritten_or_keeps_a_log_is_the_same_method_while_it_computes_the_same(tmp_path):
    log = []

    class Logging(Strategy):
        def end_task(self, state, task):
            log.append(task.number)
            return super().end_task(state, task)

    first = Method(lambda rate: optax.sgd(rate), name="mine", strategy=Logging)
    with pytest.raises(KeyboardInterrupt):
        go([first], out=tmp_path, callback=interrupt_in(2))
    rewritten = dataclasses.replace(first, optimizer=optax.sgd)
    assert numbers(go([rewritten], out=tmp_path, seeds=2)) == numbers(go([first], seeds=2))


@pytest.mark.slow
def test_a_killed_run_of_own_code_resumes_in_another_process_and_repeats_nothing(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, sys
import flax.linen as nn, jax, numpy as np, natgrad, optax
from natgrad.continual import Method, Settings, Strategy, run

shrink = jax.jit(lambda x: 0.9 * x)

class Net(nn.Module):
    outputs: int
    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(nn.relu(nn.Dense(3)(x.reshape(len(x), -1))))

class Shrunk(Strategy):
    hyperparameters = {"unused": 1.0}
    def end_task(self, state, task):
        return super().end_task(state, task)._replace(params=jax.tree.map(shrink, state.params))

def diagonal(model, params, batches):
    return natgrad.fisher(model, params, batches, structure="diagonal")

def watch(event):
    if event.task == int(sys.argv[1]):
        os._exit(9)
    print(event.task, flush=True)

methods = [Method(lambda rate, model, batch: natgrad.kfac(model, batch, rate), diagonal, strategy=Shrunk)]
metrics = {"top": lambda outputs, targets: np.max(outputs)}
settings = Settings(tasks=2, steps=2, curve_points=1)
run(settings, methods, network=Net, metrics=metrics, callback=watch, out="out")
""")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    killed, resumed = (
        subprocess.run(
            [sys.executable, "script.py", task], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        for task in "12"
    )
    assert (killed.returncode, killed.stdout) == (9, "0\n"), killed.stderr
    assert (resumed.returncode, resumed.stdout) == (0, "1\n"), resumed.stderr
    assert "Repeating" not in resumed.stderr


@pytest.mark.slow
def test_overwrite_with_other_settings_names_the_runs_that_it_would_lose_and_stops(tmp_path):
    first, other = go(["sgd", "adam", "sgd+l2"], out=tmp_path), dataclasses.replace(SMALL, batch_size=8)
    with pytest.raises(FileExistsError, match=r"runs of adam, sgd\+l2.*batch_size was 16"):
        go(["sgd"], other, out=tmp_path, overwrite=True)
    assert read_record(tmp_path).runs == first.runs
    assert load_model(tmp_path, "adam", network=linear).params.any()
    assert go(["sgd", "adam", "sgd+l2"], other, out=tmp_path, overwrite=True).settings.batch_size == 8


def test_overwrite_loses_no_record_that_it_cannot_read(tmp_path):
    (tmp_path / "record.json").write_text('{"version": 99}')
    with pytest.raises(ValueError, match="delete that file"):
        go(["sgd"], out=tmp_path, overwrite=True)
    assert (tmp_path / "record.json").read_text() == '{"version": 99}'


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"overwrite": True, "callback": interrupt_in(0)}, {"seeds": 2}])
def test_tables_never_outlive_their_record(tmp_path, options):
    plot(go(["sgd"], out=tmp_path), tmp_path, formats=[])
    for name in ("average.png", "notes.md"):
        (tmp_path / name).write_text("")
    go(["sgd"], out=tmp_path)
    assert (tmp_path / "table.md").exists()
    with contextlib.suppress(KeyboardInterrupt):
        go(["sgd"], out=tmp_path, **options)
    assert {path.name for path in tmp_path.iterdir()} <= {"record.json", ".lock", "weights", "notes.md"}
    assert (tmp_path / "notes.md").exists()


@pytest.mark.slow
@pytest.mark.free_promotion  # in optax.noisy_sgd
def test_an_object_that_changes_as_it_runs_and_an_optimizer_with_a_key_both_resume(tmp_path):
    class Noisy:
        calls = 0

        def __call__(self, rate):
            self.calls += 1
            return optax.noisy_sgd(rate, key=jax.random.key(0))

    expected = go([Method(Noisy(), rate=0.1)])
    with pytest.raises(KeyboardInterrupt):
        go([Method(Noisy(), rate=0.1)], out=tmp_path, callback=interrupt_in(1))
    assert numbers(go([Method(Noisy(), rate=0.1)], out=tmp_path)) == numbers(expected)


def as_from_other_software(folder, *, loss_factor):
    path = folder / "record.json"
    content = json.loads(path.read_text())
    content["identities"]["sgd"] |= {"software": "other", "step": "other", "network": "other"}
    content["runs"][0]["loss"][-1] *= loss_factor
    path.write_text(json.dumps(content))


@pytest.mark.slow
def test_after_an_upgrade_runs_join_those_that_can_be_repeated(tmp_path):
    (first,) = go(["sgd"], out=tmp_path).runs
    as_from_other_software(tmp_path, loss_factor=1)
    record = go(["sgd"], seeds=2, out=tmp_path)
    assert first in record.runs and len(record.runs) == 2 and not summarize(record)[0]["outdated"]


@pytest.mark.slow
@pytest.mark.parametrize("second", ["sgd", "adam"])
@pytest.mark.parametrize(
    "own",
    [{"network": scaled_network}, {"metrics": {"top": lambda outputs, _: scale() * outputs.max()}}],
    ids=["network", "metric"],
)
def test_an_upgrade_hides_no_change_of_the_network_or_a_metric(tmp_path, monkeypatch, own, second):
    go(["sgd"], out=tmp_path, **own)
    as_from_other_software(tmp_path, loss_factor=1)
    monkeypatch.setitem(CONFIG, "scale", 0.5)
    with pytest.raises(FileExistsError, match="has changed"):
        go([second], out=tmp_path, **own)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*edge of its grid")
def test_the_call_that_began_outdated_runs_finishes_its_sweep_and_its_seeds(tmp_path):
    def interrupt(event):
        if (event.run.values["rate"], event.task) == (0.2, 1):
            raise KeyboardInterrupt

    method = Method("sgd", rate=(0.1, 0.2, 0.3))
    with pytest.raises(KeyboardInterrupt):
        go([method], seeds=2, out=tmp_path, callback=interrupt)
    content = json.loads((tmp_path / "record.json").read_text())
    (tmp_path / "record.json").write_text(json.dumps(content | {"identities": {}, "outdated": ["sgd"]}))
    with pytest.raises(FileExistsError, match="new runs cannot join them"):
        go([dataclasses.replace(method, rate=(*method.rate, 1))], seeds=2, out=tmp_path)
    with pytest.warns(UserWarning, match="marked as outdated"):
        record = go([method], seeds=2, out=tmp_path)
    assert numbers(record) == numbers(go([method], seeds=2)) and record.outdated == ["sgd"]


@pytest.mark.slow
def test_runs_that_cannot_be_repeated_are_marked_and_none_joins_them(tmp_path):
    go(["sgd"], out=tmp_path)
    as_from_other_software(tmp_path, loss_factor=1.01)
    with pytest.warns(UserWarning, match="marked as outdated"):
        go(["sgd"], out=tmp_path)
    with pytest.raises(FileExistsError, match="new runs cannot join them"):
        go(["sgd"], seeds=2, out=tmp_path)
    assert [row["outdated"] for row in summarize(go(["adam"], out=tmp_path))] == [True, False]
    assert not any(row["outdated"] for row in summarize(go(["sgd"], out=tmp_path, overwrite=True)))


@pytest.mark.slow
def test_an_earlier_releases_folder_takes_more_methods_and_more_seeds_of_those_that_are_unchanged(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "released/81aea7a/finished", tmp_path / "out")
    (unchanged, changed), before = problem.finished_methods(), read_record(out).runs
    options = {"settings": problem.SETTINGS, "tasks": None, "network": None, "out": out}
    record = go([unchanged, "adam"], seeds=2, **options)
    assert all(run in record.runs for run in before)
    rows = [(row["method"], row["seeds"], row["outdated"]) for row in summarize(record)]
    assert rows == [("sgd", 2, False), ("ridge", 1, True), ("adam", 2, False)]
    with pytest.raises(FileExistsError, match="new runs cannot join them"):
        go([changed], seeds=3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gives_a_warning_and_runs(tmp_path, monkeypatch, number):
    def refusing(lock, **_):
        assert not lock.fallback_to_soft  # or a killed run would leave its lock behind
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(filelock.FileLock, "acquire", refusing)
    with pytest.warns(UserWarning, match="has no locks"):
        assert go(["sgd"], out=tmp_path).runs[0].status == "finished"
