"""Split MNIST and Fashion-MNIST, in the task, domain and class scenarios, under van de Ven's protocol.

python -m experiments.split_tasks split_mnist_task split_mnist_domain split_mnist_class
"""

from experiments.continual import Experiment, logits, main, powers
from natgrad.continual import Method, Settings

PUBLISHED_STRENGTH = {"task": 1e5, "domain": 1e10, "class": 1e9}
# The exponent of ten at which each grid of eight strengths starts. Natural gradient's are twice as fine.
LOWEST = {
    ("mnist", "task"): {"ewc": 2, "kfac": 0, "ng": 1, "logits": -1},
    ("mnist", "domain"): {"ewc": 4, "kfac": 1, "ng": 2.5, "logits": 0.5},
    ("mnist", "class"): {"ewc": 5, "kfac": 2, "ng": 5, "logits": 0.5},
    ("fashion-mnist", "domain"): {"ewc": 3, "kfac": 0, "ng": 2, "logits": 0.5},
    ("fashion-mnist", "class"): {"ewc": 4, "kfac": 2, "ng": 4.5, "logits": 0.5},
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
    steps = {"ewc": 1, "kfac": 1, "ng": 0.5, "logits": 0.5}
    grids = {k: powers(low, low + 7 * steps[k], steps[k]) for k, low in LOWEST[dataset, scenario].items()}
    methods = [
        Method("adam", rate=powers(-5.5, -2, 0.5)),
        Method("adam", "ewc", strength=grids["ewc"]),
        Method("adam", "kfac-ewc", strength=grids["kfac"]),
        Method("ng", "kfac-ewc", strength=grids["ng"]),
        Method("ng", logits, strength=grids["logits"]),
    ]
    if dataset == "mnist":
        published = PUBLISHED_STRENGTH[scenario]
        methods = [
            Method("sgd", rate=powers(-3.5, 0, 0.5)),
            methods[0],
            Method("ng"),
            Method("adam", "l2", strength=powers(-5, 2)),
            Method("adam", "ewc", name="published-ewc", strength=published, online=False),
            *methods[1:],
            Method("adam", joint=True),
        ]
    return Experiment(settings, methods)


EXPERIMENTS = {f"split_{data.split('-')[0]}_{scenario}": split(data, scenario) for data, scenario in LOWEST}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
