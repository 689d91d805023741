"""The paths of an accelerator and of several devices, which a CPU can take too."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from natgrad.continual import Method, Settings, Strategy, Task, read_record, run
from tests.runs import SMALL, TASKS, go

pytestmark = pytest.mark.float32


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*edge of its grid")
def test_runs_side_by_side_equal_runs_one_by_one():
    method = Method("sgd", "l2", rate=0.3, strength=(0.1, 0.5, 1e12))
    alone, together = (go([method], seeds=3, side_by_side=width) for width in (1, 2))
    assert [each.status for each in together.runs].count("diverged") == 1
    for one, other in zip(alone.runs, together.runs, strict=True):
        assert (one.key, one.accuracy) == (other.key, other.accuracy)
        np.testing.assert_allclose(one.loss, other.loss, rtol=1e-4)


@pytest.mark.slow
def test_four_devices_share_the_runs_and_give_the_result_of_one(tmp_path):
    script = f"""
import threading, jax
jax.config.update("jax_num_cpu_devices", 4)
from natgrad.continual import Method, Settings, Strategy, run
used, barrier = set(), threading.Barrier(4, timeout=300)
class Watched(Strategy):
    def end_task(self, state, task):
        barrier.wait()
        used.update(*(leaf.devices() for leaf in jax.tree.leaves(state)))
        return super().end_task(state, task)
method = Method("sgd", "l2", strategy=Watched)
run(Settings(hidden=(), steps=6, tasks=2), [method], seeds=4, out={str(tmp_path)!r})
assert len(used) == 4, used
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "4 × cpu" in done.stderr, done.stderr
    alone = run(Settings(hidden=(), steps=6, tasks=2), ["sgd+l2"], seeds=4, progress=False)
    shared = read_record(tmp_path)
    np.testing.assert_allclose(
        [each.loss for each in shared.runs], [each.loss for each in alone.runs], rtol=1e-3
    )


class Uneven(Strategy):
    """Its memory takes another shape under each seed."""

    def start(self, state, task):
        return super().start(state, task).remember(kept=np.zeros(0, np.float32))

    def end_task(self, state, task):
        return super().end_task(state, task).remember(kept=np.zeros(task.seed, np.float32))


@pytest.mark.parametrize(
    "method",
    [Method("ng", "kfac-ewc", steps=4), Method("sgd", "si", replay=8, head="ridge", strategy=Uneven)],
    ids=lambda method: method.name,
)
@pytest.mark.slow
def test_an_accelerator_takes_its_seeds_side_by_side_and_gives_the_results_of_a_cpu(method, monkeypatch):
    results = []
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    for backend, first_seeds in (("cpu", [0, 0]), ("gpu", [0, 1])):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        events = []
        with jax.default_matmul_precision("highest"):  # a GPU trains in TF32
            runs = go([method], tasks=TASKS[:2], seeds=2, callback=events.append).runs
        results.append([each.loss for each in runs])
        assert [event.run.seed for event in events[:2]] == first_seeds
    np.testing.assert_allclose(*results, rtol=1e-3)


@pytest.mark.slow
def test_convolutions_are_stepped_from_python_on_a_cpu_alone_to_the_same_result(monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(20, 4, 4), dtype=np.uint8)
    tasks = [Task(*[(images, np.arange(20) % 2)] * 2)]
    settings = dataclasses.replace(SMALL, network="cnn", channels=2, augment=("crop", "flip"))
    losses, loop, loops = [], jax.lax.fori_loop, []
    monkeypatch.setattr(jax.lax, "fori_loop", lambda *args: loops.append(1) or loop(*args))
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        losses.append(go(["sgd"], settings, tasks=tasks, network=None).runs[0].loss)
        assert bool(loops) == (backend == "gpu")
    np.testing.assert_allclose(*losses, rtol=1e-3)
