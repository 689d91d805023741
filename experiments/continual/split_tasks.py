"""Split MNIST and Fashion-MNIST, in the task, domain and class scenarios, under van de Ven's protocol.

python -m experiments.continual.split_tasks split_mnist_task split_mnist_domain split_mnist_class
"""

from typing import Any

from experiments.continual.publishing import Experiment, main, powers
from natgrad.continual import Method, Settings

PROTOCOL: dict[str, Any] = {"stream": "split", "hidden": (400, 400), "steps": 2000, "refit": True}
PROTOCOL |= {"curve_points": 4}
PUBLISHED_STRENGTH = {"task": 1e5, "domain": 1e10, "class": 1e9}
# Under a squared loss the last layer's penalty is exact at λ = 1. The hidden layers need far more.
LAYERED: dict[str, Any] = {"loss": "squared", "emphasis": {"Dense_0": 1e4, "Dense_1": 1e4}, "steps": 160}
UNIT_TRACE: dict[str, Any] = {"unit_trace": True, "steps": 60}
# Of the strength, or of the rate where there is no penalty.
GRIDS: dict[tuple[str, str], dict[str, tuple[float, ...]]] = {
    ("mnist", "task"): {
        "sgd": (1e-3, 0.01, 0.1),
        "adam": (1e-5, 1e-4, 1e-3),
        "l2": (1e-3, 0.01, 0.1, 1),
        "ewc": (100, 1e3, 1e4, 1e5, 1e6, 1e8),
        "kfac": (10, 100, 1e3, 1e4),
        "ng": (0.1, 1, 10, 100),
    },
    ("mnist", "domain"): {
        "sgd": (1e-4, 1e-3, 0.01, 0.1),
        "adam": (1e-7, 1e-6, 1e-5, 1e-4, 1e-3),
        "l2": (1e-3, 0.01, 0.1, 1),
        "ewc": (1e8, 1e9, 1e10),
        "kfac": (1e3, 1e4, 1e5, 1e6),
        "ng": (3e3, 1e4, 3e4),
        "layered": (0.3, 1, 3, 9, 30),
    },
    ("mnist", "class"): {
        "sgd": (1e-3, 0.01, 0.1, 1),
        "adam": (1e-5, 1e-4, 1e-3, 0.01),
        "l2": (0.1, 1, 10, 100),
        "ewc": (1e5, 1e6, 1e7, 1e8, 1e9),
        "kfac": (1e4, 1e5, 1e6, 1e7),
        "ng": (3e5, 1e6, 3e6, 9e6),
        "layered": (0.3, 1, 3, 9),
    },
    ("fashion-mnist", "domain"): {
        "adam": powers(-8, -5),
        "ewc": powers(5, 9, 2),
        "kfac": powers(1, 7, 2),
        "ng": powers(2, 6),
        "unit-trace": powers(3, 7),
    },
    ("fashion-mnist", "class"): {
        "adam": powers(-5, -3),
        "ewc": powers(5, 9, 2),
        "kfac": powers(3, 7, 2),
        "ng": powers(4, 8),
        "unit-trace": powers(5, 9),
        "layered": (1, 3, 9),
    },
}


def protocol(dataset: str, scenario: str, sweep_fraction: float = 1.0) -> Settings:
    return Settings(dataset=dataset, scenario=scenario, sweep_fraction=sweep_fraction, **PROTOCOL)


def split(dataset: str, scenario: str) -> Experiment:
    grids = GRIDS[dataset, scenario]
    methods = [
        Method("adam", rate=grids["adam"]),
        Method("adam", "ewc", strength=grids["ewc"]),
        Method("adam", "kfac-ewc", strength=grids["kfac"]),
        Method("ng", "kfac-ewc", strength=grids["ng"], steps=250),
    ]
    for name, variant in (("unit-trace", UNIT_TRACE), ("layered", LAYERED)):
        if name in grids:
            methods.append(Method("ng", "kfac-ewc", name=f"ng+{name}", strength=grids[name], **variant))
    if dataset == "mnist":
        published = PUBLISHED_STRENGTH[scenario]
        methods = [
            Method("sgd", rate=grids["sgd"]),
            methods[0],
            Method("ng", steps=125),
            Method("adam", "l2", strength=grids["l2"]),
            Method("adam", "ewc", name="published-ewc", strength=published, online=False),
            *methods[1:],
            Method("adam", joint=True),
        ]
    return Experiment(protocol(dataset, scenario, 0.25 if dataset == "mnist" else 1.0), methods)


EXPERIMENTS = {f"split_{data.split('-')[0]}_{scenario}": split(data, scenario) for data, scenario in GRIDS}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
