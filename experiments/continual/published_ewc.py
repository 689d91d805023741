"""Diagonal EWC on split MNIST as van de Ven et al. (2022) ran it: one term a task, at their strengths.

python -m experiments.continual.published_ewc published_ewc_task published_ewc_domain published_ewc_class
"""

from typing import Any

from experiments.continual.publishing import Experiment, main
from natgrad.continual import Method, Settings

PROTOCOL: dict[str, Any] = {"dataset": "mnist", "stream": "split", "hidden": (400, 400), "steps": 2000}
STRENGTHS: dict[Any, float] = {"task": 1e5, "domain": 1e10, "class": 1e9}

EXPERIMENTS = {
    f"published_ewc_{scenario}": Experiment(
        Settings(scenario=scenario, refit=True, curve_points=4, sweep_fraction=0.25, **PROTOCOL),
        [Method("adam", "ewc", name="published-ewc", strength=strength, online=False)],
    )
    for scenario, strength in STRENGTHS.items()
}

if __name__ == "__main__":
    main(EXPERIMENTS, __doc__)
