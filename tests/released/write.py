"""Write the files of a release: `python -m tests.released.write FOLDER`, with that release installed."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax
from flax import serialization

import natgrad
from natgrad import continual
from tests.released import problem, signatures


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
    (folder / "expected.json").write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")


def write_interrupted_run(folder):
    """The first method finishes, and the second stops after the checkpoint of its first task."""
    replace, checkpoints = os.replace, set()

    def stopping(source, target):
        replace(source, target)
        checkpoints.update([target] if str(target).endswith(".checkpoint") else [])
        if len(checkpoints) == 2:
            raise KeyboardInterrupt

    with mock.patch("os.replace", stopping):
        try:
            continual.run(problem.SETTINGS, problem.METHODS, out=folder, progress=False)
        except KeyboardInterrupt:
            (folder / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(exist_ok=True)
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in signatures.surface().items()]
    (out / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_interrupted_run(out / "run")
    jax.config.update("jax_enable_x64", True)
    write_library_files(out)
