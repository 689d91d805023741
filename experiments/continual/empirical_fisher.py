"""Online EWC with the exact and the empirical Fisher, over strength: split MNIST, task scenario.

The figure is the sweep, on validation data. The table has test accuracy at each one's best λ, and at 1e4.

python -m experiments.continual.empirical_fisher empirical_fisher
"""

from experiments.continual.publishing import Experiment, main, powers
from experiments.continual.split_tasks import protocol
from natgrad.continual import Method

METHODS = [
    Method("adam", "ewc", name="exact", strength=powers(2, 10, 2)),
    Method("adam", "ewc", name="empirical", estimator="empirical", strength=powers(2, 10, 2)),
    Method("adam", "ewc", name="empirical-1e4", estimator="empirical", strength=1e4),
]
EXPERIMENTS = {"empirical_fisher": Experiment(protocol("mnist", "task"), METHODS, figure="sweeps")}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
