"""Merge networks that were fine-tuned from one start on three tasks, with joint training as the ceiling."""

from pathlib import Path

import jax
import numpy as np
import tyro

import natgrad
from experiments.common import RESULTS, write_record
from experiments.inference.networks import MODEL, Data, Params, accuracy, images, initial, rows, trained
from natgrad.continual.reports.style import COLORS, figure, save_figure

RATE = 2e-3
DAMPINGS = (1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 1e-2, 1e-1)
STRUCTURES = {"Diagonal": "diagonal", "Kronecker": "kfac"}


def pooled(data: Data) -> Data:
    n, height, width = data[0].shape
    return data[0].reshape(n, height // 2, 2, width // 2, 2).mean((2, 4)), data[1]


def tasks_of(digits: Data, clothes: Data) -> dict[str, Data]:
    """All three use the same ten outputs."""
    turned, mirrored = np.rot90(digits[0], axes=(1, 2)), digits[0][:, :, ::-1]
    return {
        "turned digits": (turned, digits[1]),
        "mirrored digits": (mirrored, digits[1]),
        "clothes": clothes,
    }


def one_seed(
    start: Params,
    tasks: list[Data],
    held_out: list[Data],
    tests: list[Data],
    seed: int,
    steps: int,
    grid: tuple,
) -> dict:
    """Each structure's damping is chosen on `held_out`."""

    def scores(params: Params, sets: list[Data]) -> list[float]:
        return [accuracy(params, data) for data in sets]

    tuned = [trained(start, task, seed, steps=steps, rate=RATE) for task in tasks]
    networks = {"The start": start, "Average": jax.tree.map(lambda *x: sum(x) / len(x), *tuned)}
    sweeps = {}
    for name, structure in STRUCTURES.items():
        fishers = [
            natgrad.fisher(MODEL, p, task, structure=structure) for p, task in zip(tuned, tasks, strict=True)
        ]
        merged = {damping: natgrad.merge(tuned, fishers, damping=damping) for damping in grid}
        sweeps[name] = {damping: np.mean(scores(params, held_out)) for damping, params in merged.items()}
        networks[name] = merged[max(grid, key=sweeps[name].get)]
    everything = tuple(map(np.concatenate, zip(*tasks, strict=True)))
    networks["Joint training"] = trained(start, everything, seed, steps=len(tasks) * steps, rate=RATE)
    results = {name: scores(params, tests) for name, params in networks.items()}
    results["One network a task"] = list(map(accuracy, tuned, tests))
    return {"accuracy": results, "validation": sweeps}


def draw(runs: list[dict], path: Path) -> None:
    names = list(runs[0]["accuracy"])
    with figure(1, 2, size=(7.2, 2.5)) as (fig, (left, right)):
        means = 100 * np.array([[np.mean(run["accuracy"][name]) for run in runs] for name in names])
        colors = {name: COLORS[i] for i, name in enumerate(STRUCTURES)}
        left.barh(names, means.mean(1), color=[colors.get(name, COLORS[-1]) for name in names])
        left.plot(means, range(len(names)), "k.", markersize=3)
        left.set(xlabel="Test accuracy over the tasks, %", xlim=(0, 100))
        left.invert_yaxis()
        for name, color in colors.items():
            sweeps = [run["validation"][name] for run in runs]
            accuracies = 100 * np.mean([list(sweep.values()) for sweep in sweeps], 0)
            right.semilogx(list(sweeps[0]), accuracies, "o-", color=color, label=name, markersize=3)
        right.set(xlabel="Damping", ylabel="Validation accuracy, %")
        right.legend()
        save_figure(fig, path)


def study(
    digits: tuple[Data, Data],
    clothes: tuple[Data, Data],
    out: Path,
    *,
    hidden: tuple[int, ...] = (128, 128),
    size: int = 10_000,
    steps: int = 1000,
    seeds: int = 3,
    dampings: tuple[float, ...] = DAMPINGS,
) -> list[dict]:
    """The start, the tasks and the validation each take `size` training images of their own."""
    first, second, third = (
        [pooled(rows(data[0], slice(i * size, (i + 1) * size))) for data in (digits, clothes)]
        for i in range(3)
    )
    tests = tasks_of(pooled(digits[1]), pooled(clothes[1]))
    sets = [list(tasks.values()) for tasks in (tasks_of(*second), tasks_of(*third), tests)]
    runs = []
    for seed in range(seeds):
        start = trained(initial(seed, first[0], hidden), first[0], seed, steps=steps, rate=RATE)
        runs.append(one_seed(start, *sets, seed, steps, dampings))
        print(runs[-1], flush=True)
    settings = {"tasks": list(tests), "hidden": hidden, "size": size, "steps": steps, "rate": RATE}
    write_record("merging", {"settings": settings, "runs": runs}, directory=out)
    draw(runs, out / "merging.png")
    return runs


def main(
    *, fashion: Path | None = None, mnist: Path | None = None, out: Path = RESULTS / "inference"
) -> None:
    """Write merging.json and its figure.

    Args:
        fashion: A folder with Fashion-MNIST's files, in place of a download.
        mnist: The same for MNIST.
        out: The folder of the record.
    """
    study(images("mnist", mnist), images("fashion-mnist", fashion), out)


if __name__ == "__main__":
    tyro.cli(main)
