"""Split MNIST and Fashion-MNIST on the runner's default network: fisher-ridge and its baselines.

python -m experiments.continual.split_tasks split_mnist_class split_mnist_domain split_fashion_class
"""

from experiments.continual.publishing import Experiment, main, powers
from experiments.continual.rows import Grids, baselines, heads
from natgrad.continual import Settings

EQUAL_BYTES = 24_400  # images that take as much room as fisher-ridge's memory
REPLAY = {"replay, 1,000": powers(-3, -2, 0.5), "replay, equal bytes": powers(-2.5, -1.5, 0.5)}
REPLAY |= {"joint": powers(-2.5, -1.5, 0.5)}

GRIDS: dict[str, Grids] = {
    "split_mnist_class": {
        "sgd": powers(-2, 0),
        "ewc": (powers(-4, -2), powers(4, 8, 2)),
        "si": (powers(-4, -2), powers(1, 5, 2)),
        "mas": (powers(-4, -2), powers(-2, 2, 2)),
        "lwf": (powers(-5, -3), powers(0, 2)),
        **REPLAY,
    },
    "split_mnist_domain": {
        "sgd": powers(-3, -1),
        "ewc": (powers(-5, -3), powers(2, 6, 2)),
        "si": (powers(-5, -3), powers(0, 4, 2)),
        "mas": (powers(-5, -3), powers(-1, 3, 2)),
        "lwf": (powers(-5, -3), powers(-0.5, 0.5, 0.5)),
        **REPLAY,
    },
    "split_fashion_class": {"sgd": powers(-2, 0), "ewc": (powers(-4, -2), powers(3, 7, 2)), **REPLAY},
}


def split(name: str) -> Experiment:
    _, data, scenario = name.split("_")
    settings = Settings(
        dataset="mnist" if data == "mnist" else "fashion-mnist",
        stream="split",
        scenario=scenario,  # type: ignore[arg-type]
        steps=250,
        fisher_rows=2048,
        refit=True,
        curve_points=1,
    )
    return Experiment(settings, [*baselines(GRIDS[name], EQUAL_BYTES), *heads()])


EXPERIMENTS = {name: split(name) for name in GRIDS}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
