"""Resuming, adding to a folder, and what tells one run from another."""

import dataclasses
import errno
import functools
import os
import types

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from natgrad.continual import Method, read_record, sequence
from natgrad.continual.identity import identify
from natgrad.continual.records import write_record
from natgrad.continual.strategies import catalogue
from tests.runs import SMALL, TASKS, go, interrupt_in, numbers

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
    expected, sync, finish = go([method], **options | {"out": None}), os.fsync, sequence.Member.finish_task

    def failing(descriptor):
        writes.append(1)
        if len(writes) == allowed:
            raise fault
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    monkeypatch.setattr(sequence.Member, "finish_task", lambda *a: trained.append(1) or finish(*a))
    for allowed in failures:  # noqa: B007
        writes.clear()
        with pytest.raises(type(fault)):
            go([method], **options)
        assert read_record(tmp_path).methods == [method]
    allowed = 0
    assert numbers(go([method], **options)) == numbers(expected) == numbers(read_record(tmp_path))
    assert len(trained) == 2 * 3 + lost
    assert {path.name for path in tmp_path.iterdir()} <= {"record.json", ".lock", "weights"}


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


def test_a_partial_function_is_known_by_its_source_and_arguments(tmp_path):
    def method(momentum):
        def heavy(rate, momentum):  # a new object each time, as in a new process
            return optax.sgd(rate, momentum)

        return Method(functools.partial(heavy, momentum=momentum))

    first, second = method(0.5), method(0.5)
    assert first.name == "heavy"
    assert go([first], out=tmp_path).runs == go([second], out=tmp_path).runs  # times too, so it ran once
    with pytest.raises(FileExistsError, match="optimizer was"):
        go([method(0.9)], out=tmp_path)


def test_a_function_is_told_from_another_by_all_that_it_holds():
    class Scaled:
        def __init__(self, factors):
            self.factors = factors

        def __call__(self, rate):
            return optax.sgd(rate * self.factors[0])

    def scaled(rate, factors):
        return optax.sgd(rate * factors[0])

    def typed(text):
        return eval(f"lambda rate: {text}")  # as at a prompt, where Python keeps no source

    large = np.ones(5000)
    other = np.where(np.arange(5000) == 2500, 2.0, large)  # its repr is the same
    makers = [
        Scaled,
        lambda x: Scaled(x).__call__,
        lambda x: functools.partial(scaled, factors=jnp.asarray(x)),
        lambda x: functools.partial(scaled, factors=types.SimpleNamespace(x=x)),
        lambda x: typed(x.sum()),
        lambda x: lambda rate: scaled(rate, x),
        lambda x: lambda rate, factors=x: scaled(rate, factors),
        lambda x: functools.partial(lambda rate: scaled(rate, x)),
    ]
    for make in makers:
        assert identify(make(large)) == identify(make(large.copy())) != identify(make(other))

    calls, log = 0, []

    def counting():
        nonlocal calls
        calls += 1
        log.append(calls)

    before = identify(counting)
    counting()
    assert identify(counting) == before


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


def test_no_run_joins_those_of_a_method_that_has_changed(tmp_path, monkeypatch):
    first = go(["sgd"], out=tmp_path)
    monkeypatch.setitem(catalogue.REVISIONS, "sgd", 2)
    assert go(["sgd"], out=tmp_path).runs == first.runs
    with pytest.raises(FileExistsError, match="'sgd' has changed since another version"):
        go(["sgd"], seeds=2, out=tmp_path)
    assert go(["sgd"], out=tmp_path, overwrite=True).revisions == {"sgd": 2}
    record = read_record(tmp_path)
    record.runs[0].environment["natgrad"] = "99.0"
    write_record(record, tmp_path / "record.json")
    with pytest.raises(FileExistsError, match=r"from natgrad version 99\.0"):
        go(["sgd"], seeds=2, out=tmp_path)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gives_a_warning_and_runs(tmp_path, monkeypatch, number):
    def refusing(lock, **_):
        assert not lock.fallback_to_soft  # or a killed run would leave its lock behind
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(filelock.FileLock, "acquire", refusing)
    with pytest.warns(UserWarning, match="has no locks"):
        assert go(["sgd"], out=tmp_path).runs[0].status == "finished"
