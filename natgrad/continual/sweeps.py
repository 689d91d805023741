"""Which runs a method needs: those of its sweep, and the final ones at the best point."""

import numpy as np

from natgrad.continual.methods import Method, axes, grid
from natgrad.continual.records import Record, Run


def trials(method: Method, record: Record) -> list[Run]:
    """The runs of the method's sweep, or none if its grid is one point."""
    points, seeds = grid(method), range(record.settings.sweep_seeds)
    runs = [
        Run(method=method.name, values=v, seed=seed, split="validation") for v in points for seed in seeds
    ]
    return runs if len(points) > 1 else []


def choose(method: Method, record: Record) -> tuple[dict[str, float], list[str]]:
    """The point of the grid with the best final validation accuracy, and any warnings about it."""

    def edges(values: dict[str, float]) -> list[str]:
        return [k for k, axis in axes(method).items() if len(axis) > 1 and values[k] in (axis[0], axis[-1])]

    def score(values: dict[str, float]) -> float:
        runs = record.trials(method, values)
        return float(np.mean([run.accuracy for run in runs])) if runs else -np.inf

    best = max(grid(method), key=lambda values: (score(values), -len(edges(values))))
    if len(grid(method)) > 1 and score(best) == -np.inf:
        return best, [f"{method.name}: every point of the sweep diverged. Try lower rates or strengths."]
    advice = "lies at the edge of its grid. Add values beyond it."
    return best, [f"{method.name}: the best {name}, {best[name]:g}, {advice}" for name in edges(best)]


def finals(method: Method, values: dict[str, float], seeds: int) -> list[Run]:
    return [Run(method=method.name, values=values, seed=seed, split="test") for seed in range(seeds)]
