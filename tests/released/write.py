"""Write the files of a release: `python -m tests.released.write FOLDER`, with that release installed."""

import contextlib
import json
import sys
from pathlib import Path

import jax
from flax import serialization

import natgrad
from natgrad import continual
from natgrad.data import load_dataset
from tests.released import problem


def write_library_files(folder):
    params, batch = problem.start()
    moved, expected = jax.tree.map(lambda x: x + 0.1 * x**2, params), {}
    for structure in set(problem.STRUCTURES) - {"implicit"}:
        penalty = natgrad.EWC(natgrad.fisher(problem.MODEL, params, batch, structure=structure), params, 3.0)
        natgrad.save(folder / f"penalty-{structure}.safetensors", penalty)
        expected[f"penalty-{structure}"] = float(penalty(moved))
    for name in problem.OPTIMIZERS:
        tx = problem.optimizer(name, batch)
        stored = problem.train(tx, params, tx.init(params), batch, 6)
        (folder / f"optimizer-{name}.msgpack").write_bytes(serialization.to_bytes(stored))
        later, _ = problem.train(tx, *stored, batch, 10)
        expected[f"optimizer-{name}"] = [float(problem.MODEL.loss(p, batch)) for p in (stored[0], later)]
    return expected


def write_finished_runs(out):
    continual.run(problem.SETTINGS, problem.finished_methods(), out=out, progress=False)
    digits = load_dataset("digits").test_x[:2]
    return {
        f"outputs-{method.name}": continual.load_model(out, method.name).outputs(digits).tolist()
        for method in problem.finished_methods()
    }


def write_interrupted_runs(out):
    """Each method stops after the checkpoint of its first task."""

    def stop(event):
        if event.task == 1:
            raise KeyboardInterrupt

    for method in problem.interrupted_methods():
        with contextlib.suppress(KeyboardInterrupt):
            continual.run(problem.SETTINGS, [method], out=out, progress=False, callback=stop)
    unbroken = continual.run(problem.SETTINGS, problem.interrupted_methods(), progress=False).runs
    return {f"loss-{run.method}": run.loss for run in unbroken}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    expected = write_finished_runs(folder / "finished") | write_interrupted_runs(folder / "interrupted")
    jax.config.update("jax_enable_x64", True)
    expected |= write_library_files(folder)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()
