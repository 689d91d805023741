"""Natural gradient with Kronecker EWC on split MNIST, with λ chosen in runs of full length.

python -m experiments.continual.full_sweeps full_sweep_task full_sweep_class
"""

from experiments.continual.publishing import Experiment, main, powers
from experiments.continual.split_tasks import UNIT_TRACE, protocol
from natgrad.continual import Method

METHODS = {
    "task": [Method("ng", "kfac-ewc", strength=powers(0, 3), steps=250)],
    "class": [
        Method("ng", "kfac-ewc", strength=powers(5, 7), steps=UNIT_TRACE["steps"]),
        Method("ng", "kfac-ewc", name="ng+unit-trace", strength=powers(5, 8), **UNIT_TRACE),
    ],
}
EXPERIMENTS = {
    f"full_sweep_{scenario}": Experiment(protocol("mnist", scenario), methods)
    for scenario, methods in METHODS.items()
}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
