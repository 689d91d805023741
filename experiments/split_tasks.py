"""Split MNIST and Fashion-MNIST, in the task, domain and class scenarios, under van de Ven's protocol.

python -m experiments.split_tasks split_mnist_task split_mnist_domain split_mnist_class
"""

from typing import Any

from experiments.continual import Experiment, main, powers
from natgrad.continual import Method, Settings

PUBLISHED_STRENGTH = {"task": 1e5, "domain": 1e10, "class": 1e9}
# Under a squared loss the last layer's penalty is exact at λ = 1. The hidden layers need far more.
LAYERED: dict[str, Any] = {"loss": "squared", "emphasis": {"Dense_0": 1e4, "Dense_1": 1e4}, "steps": 160}
# The grids of the strength: the first and last exponent of ten, and the step.
GRIDS: dict[tuple[str, str], dict[str, tuple[float, ...]]] = {
    ("mnist", "task"): {"ewc": (4, 8), "kfac": (1, 5), "ng": (1, 5), "logits": (-1, 3)},
    ("mnist", "domain"): {"ewc": (7, 11), "kfac": (3, 7), "ng": (3, 7), "logits": (0, 4)},
    ("mnist", "class"): {"ewc": (7, 11), "kfac": (4, 8), "ng": (4.5, 9, 0.5), "logits": (0, 4.5, 0.5)},
    ("fashion-mnist", "domain"): {"ewc": (4, 8), "kfac": (2, 6), "ng": (2, 6), "logits": (0, 4)},
    ("fashion-mnist", "class"): {"ewc": (5, 9), "kfac": (3, 7), "ng": (4, 8), "logits": (0, 4)},
}


def split(dataset: str, scenario: str) -> Experiment:
    settings = Settings(
        dataset=dataset,
        stream="split",
        scenario=scenario,
        hidden=(400, 400),
        steps=2000,
        refit=True,
        curve_points=4,
    )
    grids = {name: powers(*ends) for name, ends in GRIDS[dataset, scenario].items()}
    methods = [
        Method("adam", rate=powers(-7, -3)),
        Method("adam", "ewc", strength=grids["ewc"]),
        Method("adam", "kfac-ewc", strength=grids["kfac"]),
        Method("ng", "kfac-ewc", strength=grids["ng"], steps=250),
        Method("ng", "kfac-ewc", name="ng+layered", strength=(0.3, 1, 3), **LAYERED),
    ]
    if dataset == "mnist":
        published = PUBLISHED_STRENGTH[scenario]
        methods = [
            Method("sgd", rate=powers(-5, -1)),
            methods[0],
            Method("ng", steps=250),
            Method("adam", "l2", strength=powers(-2, 2)),
            Method("adam", "ewc", name="published-ewc", strength=published, online=False),
            *methods[1:],
            Method("adam", joint=True),
        ]
    return Experiment(settings, methods)


EXPERIMENTS = {f"split_{data.split('-')[0]}_{scenario}": split(data, scenario) for data, scenario in GRIDS}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
