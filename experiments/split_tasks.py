"""Split MNIST and Fashion-MNIST, in the task, domain and class scenarios, under van de Ven's protocol.

python -m experiments.split_tasks split_mnist_task split_mnist_domain split_mnist_class
"""

from experiments.continual import Experiment, main, powers
from natgrad.continual import Method, Settings

PUBLISHED_STRENGTH = {"task": 1e5, "domain": 1e10, "class": 1e9}
STRENGTHS = {
    "task": {"l2": powers(-2, 2), "ewc": powers(3, 7), "kfac": powers(1, 5), "ng": powers(1, 5)},
    "domain": {"l2": powers(-2, 2), "ewc": powers(3, 11, 2), "kfac": powers(2, 7), "ng": powers(2, 6)},
    "class": {"l2": powers(-2, 2), "ewc": powers(3, 11, 2), "kfac": powers(3, 8), "ng": powers(5, 9)},
}


def split(dataset: str, scenario: str) -> Experiment:
    settings = Settings(
        dataset=dataset,
        stream="split",
        scenario=scenario,
        hidden=(400, 400),
        steps=2000,
        refit=True,
        sweep_fraction=0.25,
        curve_points=4,
    )
    strengths = STRENGTHS[scenario]
    methods = [
        Method("adam", rate=(1e-4, 1e-3, 1e-2)),
        Method("adam", "ewc", strength=strengths["ewc"]),
        Method("adam", "kfac-ewc", strength=strengths["kfac"]),
        Method("ng", "kfac-ewc", strength=strengths["ng"]),
    ]
    if dataset == "mnist":
        published = PUBLISHED_STRENGTH[scenario]
        methods = [
            Method("sgd", rate=(0.003, 0.03, 0.3)),
            methods[0],
            Method("ng"),
            Method("adam", "l2", strength=strengths["l2"]),
            Method("adam", "ewc", name="published-ewc", strength=published, online=False),
            *methods[1:],
            Method("adam", joint=True),
        ]
    return Experiment(settings, methods)


EXPERIMENTS = {f"split_mnist_{scenario}": split("mnist", scenario) for scenario in STRENGTHS}
EXPERIMENTS |= {
    f"split_fashion_{scenario}": split("fashion-mnist", scenario) for scenario in ("domain", "class")
}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
