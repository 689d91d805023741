"""Classes in turn on a frozen pretrained backbone: Banking77, and CIFAR-100 with its linear probe.

python -m experiments.continual.pretrained banking77 --data-dir FOLDER    # holds train.csv and test.csv
python -m experiments.continual.pretrained cifar100_pretrained cifar100_probe
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import optax

from experiments.continual.publishing import Experiment, main, powers
from experiments.continual.rows import baselines, heads
from experiments.continual.shrinking import smaller_cifar100, write_backbone
from natgrad.continual import Method, Settings, Strategy
from natgrad.continual.methods import as_method
from natgrad.continual.strategies import RunState, Step
from natgrad.model import Batch

IMAGE_MODEL, SIDE, PER_CLASS = "facebook/dinov2-small", 112, (100, 30)
EQUAL_BYTES = 13_000  # features of width 384 that take as much room as fisher-ridge's memory
CLASSES = Settings(stream="split", scenario="class", hidden=(256,), steps=200, refit=True, curve_points=1)
RATES = powers(-3, -2, 0.5)
GRIDS = {"sgd": powers(-1, 1), "ewc": (powers(-4, -2), powers(1, 5, 2))}
GRIDS |= dict.fromkeys(("replay, 1,000", "replay, equal bytes", "joint"), RATES)


class WeightDecay(Strategy):
    """Adds λ/2·‖θ‖² to the loss, as a linear probe has it."""

    strength = 1e-3

    def loss(self, state: RunState, batch: Batch, outputs: jax.Array, step: Step) -> jax.Array:
        decay = step.values["strength"] / 2 * optax.tree.norm(state.params, squared=True)
        return super().loss(state, batch, outputs, step) + decay


def banking77_files(data_dir: Path | None, folder: Path) -> dict[str, Any]:
    if data_dir is None:
        raise SystemExit("Give --data-dir the folder of Banking77's train.csv and test.csv.")
    return {"data": data_dir / "train.csv", "test_data": data_dir / "test.csv"}


def cifar100_files(data_dir: Path | None, folder: Path) -> dict[str, Any]:
    backbone = folder / f"{Path(IMAGE_MODEL).name}-{SIDE}"
    write_backbone(IMAGE_MODEL, backbone, SIDE)
    return {"data": smaller_cifar100(data_dir, folder, per_class=PER_CLASS), "backbone": backbone}


METHODS = [*baselines(GRIDS, EQUAL_BYTES, "sampled"), as_method("frozen+ridge"), *heads()]
TEXT = {"text_column": "text", "label": "category", "backbone": "sentence-transformers/all-MiniLM-L6-v2"}
PROBE = Method(
    "adam",
    name="linear probe",
    joint=True,
    strategy=WeightDecay,
    rate=RATES,
    strength=powers(-3, -1),
    schedule="linear",
)
EXPERIMENTS = {
    "banking77": Experiment(dataclasses.replace(CLASSES, tasks=7, **TEXT), METHODS, 3, files=banking77_files),
    "cifar100_pretrained": Experiment(
        dataclasses.replace(CLASSES, tasks=10), METHODS, 3, files=cifar100_files
    ),
    "cifar100_probe": Experiment(
        dataclasses.replace(CLASSES, tasks=10, hidden=()), [PROBE], 3, files=cifar100_files
    ),
}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
