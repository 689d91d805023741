"""CIFAR-100 in ten tasks, on a ResNet that starts from random weights: a small one, and one for a GPU.

python -m experiments.continual.from_scratch cifar100_resnet
"""

import dataclasses
from pathlib import Path
from typing import Any

from experiments.continual.publishing import Experiment, main, powers
from experiments.continual.rows import baselines, heads
from experiments.continual.shrinking import smaller_cifar100
from natgrad.continual import Settings

SMALL = Settings(
    stream="split",
    scenario="class",
    tasks=10,
    network="resnet",
    channels=(16, 32, 128),
    blocks=1,
    augment=("crop", "flip"),
    steps=300,
    batch_size=64,
    fisher_rows=1024,
    refit=True,
    curve_points=1,
    sweep_fraction=0.25,
)
FULL = dataclasses.replace(
    SMALL, channels=(32, 64, 128, 256), blocks=2, steps=1000, batch_size=128, sweep_fraction=1.0
)
GRIDS = {"sgd": powers(-2, 0), "ewc": (powers(-4, -2), powers(2, 6, 2))}
GRIDS |= dict.fromkeys(("replay, 1,000", "replay, equal bytes", "joint"), powers(-2.5, -1.5, 0.5))
# The head's random features of the inputs hide much of the difference between two networks' features.
FEATURES_ALONE = [
    dataclasses.replace(method, name=f"{method.name}, skip 0", skip=0)
    for method in heads()
    if method.name in ("frozen after task 1", "fisher-ridge")
]


def experiment(settings: Settings, pool: int, equal_bytes: int, seeds: int) -> Experiment:
    def files(data_dir: Path | None, folder: Path) -> dict[str, Any]:
        return {"data": smaller_cifar100(data_dir, folder, pool=pool)}

    methods = [*baselines(GRIDS, equal_bytes, "sampled"), *heads(), *FEATURES_ALONE]
    return Experiment(settings, methods, seeds, files=files)


EXPERIMENTS = {
    "cifar100_resnet": experiment(SMALL, pool=2, equal_bytes=34_000, seeds=1),
    "cifar100_resnet_gpu": experiment(FULL, pool=1, equal_bytes=45_000, seeds=5),
}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
