"""Permuted MNIST: 10 and 50 tasks on a small network, and 10 at van de Ven's size, which wants a GPU.

python -m experiments.continual.permuted_tasks permuted_mnist_10 permuted_mnist_50
"""

from experiments.continual.publishing import Experiment, main
from natgrad.continual import Method, Settings

PERMUTED = {"dataset": "mnist", "stream": "permuted", "scenario": "domain", "sweep_fraction": 0.25}
SMALL = {"hidden": (100, 100), "steps": 2000, "fisher_rows": 10_000, **PERMUTED}
DECAY = {"rate": 2e-3, "schedule": "linear", "fresh": True}  # for every Adam run on the small network

EXPERIMENTS = {
    "permuted_mnist_10": Experiment(
        Settings(tasks=10, **SMALL),
        [
            Method("sgd", rate=(0.01, 0.03, 0.1, 0.3)),
            Method("adam", **DECAY | {"rate": (2e-5, 6e-5, 2e-4, 6e-4, 2e-3, 6e-3)}),
            Method("ng", steps=1000),
            Method("adam", "l2", strength=(1e-4, 1e-3, 1e-2, 1e-1), **DECAY),
            Method("adam", "ewc", strength=(1, 3, 10, 30, 100), **DECAY),
            Method("adam", "kfac-ewc", strength=(0.3, 1, 3, 10, 30), **DECAY),
            Method("ng", "kfac-ewc", strength=(3, 10, 30), steps=1000),
            Method("adam", joint=True, rate=2e-3, schedule="linear"),
        ],
    ),
    "permuted_mnist_50": Experiment(
        Settings(tasks=50, curve_points=1, refit=True, **SMALL),
        [
            Method("adam", **DECAY | {"rate": (2e-6, 6e-6, 2e-5, 7e-5)}),
            Method("adam", "ewc", strength=(1, 3, 10), **DECAY),
            Method("adam", "kfac-ewc", strength=(1.5, 3, 6), **DECAY),
            Method("ng", "kfac-ewc", name="ng+layered", strength=3, emphasis={"Dense_1": 3, "Dense_2": 3}),
        ],
        seeds=3,
    ),
    "permuted_mnist_published": Experiment(
        Settings(tasks=10, pad=2, hidden=(1000, 1000), steps=5000, refit=True, curve_points=2, **PERMUTED),
        [
            Method("sgd", rate=(0.001, 0.003, 0.01, 0.03, 0.1)),
            Method("adam", rate=(1e-6, 3e-6, 1e-5, 3e-5, 1e-4)),
            Method("ng", steps=1000),
            Method("adam", "l2", rate=1e-4, strength=(1e-5, 1e-4, 1e-3, 1e-2, 1e-1)),
            Method("adam", "ewc", name="published-ewc", rate=1e-4, strength=100, online=False),
            Method("adam", "ewc", rate=1e-4, strength=(10, 30, 100, 300, 1000)),
            Method("adam", "kfac-ewc", rate=1e-4, strength=(3, 10, 30, 100, 300)),
            Method("ng", "kfac-ewc", strength=(3, 10, 30, 100, 300), steps=1000),
            Method("adam", joint=True, rate=1e-4),
        ],
    ),
}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
