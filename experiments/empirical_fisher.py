"""Online EWC with the exact and the empirical Fisher, over strength: split MNIST, task scenario.

The figure is the sweep, on validation data. The table has test accuracy at λ = 1e4 and at each one's best λ.

python -m experiments.empirical_fisher empirical_fisher
"""

import dataclasses

from experiments.continual import Experiment, main, powers
from experiments.split_tasks import split
from natgrad.continual import Method

SETTINGS = dataclasses.replace(split("mnist", "task").settings, sweep_seeds=5)
METHODS = [
    Method("adam", "ewc", name=estimator + suffix, estimator=estimator, strength=strength)
    for suffix, strength in (("", powers(0, 14, 2)), ("-1e4", 1e4))
    for estimator in ("exact", "empirical")
]
EXPERIMENTS = {"empirical_fisher": Experiment(SETTINGS, METHODS, figure="sweeps")}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
