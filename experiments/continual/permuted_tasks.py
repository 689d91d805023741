"""Ten permuted MNIST tasks: on a small network, and at van de Ven's size, which wants a GPU.

python -m experiments.continual.permuted_tasks permuted_mnist
"""

import dataclasses

from experiments.continual.publishing import Experiment, main, powers
from experiments.continual.rows import DECAY
from natgrad.continual import Method, Settings

SMALL = Settings(
    dataset="mnist", stream="permuted", tasks=10, steps=1000, fisher_rows=4096, refit=True, curve_points=1
)
PUBLISHED = dataclasses.replace(
    SMALL, pad=2, hidden=(1000, 1000), steps=5000, fisher_rows=None, sweep_fraction=0.25
)
RATES = powers(-3, -2, 0.5)

EXPERIMENTS = {
    "permuted_mnist": Experiment(
        SMALL,
        [
            Method("sgd", rate=powers(-2, -1, 0.5), **DECAY),
            Method("adam", "ewc", rate=RATES, strength=powers(0.5, 1.5, 0.5), **DECAY),
            Method("adam", "kfac-ewc", rate=RATES, strength=powers(0, 1, 0.5), **DECAY),
            Method("kfac", "kfac-ewc", rate=powers(-1, 0, 0.5), strength=powers(0, 1, 0.5), steps=500),
            Method("ng", "kfac-ewc", strength=powers(0.5, 1.5, 0.5), steps=500),
            Method("adam", joint=True, rate=RATES, schedule="linear"),
        ],
        seeds=3,
        figure="average",
    ),
    "permuted_mnist_gpu": Experiment(
        PUBLISHED,
        [
            Method("sgd", rate=powers(-3, -1, 0.5)),
            Method("adam", "ewc", name="published-ewc", rate=1e-4, strength=100, online=False),
            Method("adam", "ewc", rate=powers(-4.5, -3.5, 0.5), strength=powers(1, 3)),
            Method("adam", "kfac-ewc", rate=powers(-4.5, -3.5, 0.5), strength=powers(0.5, 2.5)),
            Method("kfac", "kfac-ewc", rate=powers(-1, 0, 0.5), strength=powers(0, 2), steps=1000),
            Method("ng", "kfac-ewc", strength=powers(0.5, 2.5, 0.5), steps=1000),
            Method("adam", joint=True, rate=1e-4),
        ],
        figure="average",
    ),
}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
