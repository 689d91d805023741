"""Markdown tables of the final runs: the measurements, and each target beside what was measured."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from experiments.optimizers.problems import PROBLEMS

NAMES = {"sgd": "SGD", "adam": "Adam", "muon": "Muon", "kfac-jax": "kfac-jax", "natgrad": "natgrad"}
TARGET_ERROR = 1.8  # of the full autoencoder, on its training data

Verdict = tuple[str, bool] | None  # what was measured and whether it meets the target, if it was measured


@dataclass(frozen=True)
class Group:
    """The seeds of one problem, optimizer and budget."""

    problem: str
    optimizer: str
    steps: int
    runs: list[dict[str, Any]]

    def values(self, name: str) -> np.ndarray:
        """One for each seed: NaN where it diverged or failed, so that no mean hides a bad seed."""
        return np.array([run[name] if run["status"] == "ok" else None for run in self.runs], float)

    def mean(self, name: str) -> float:
        return float(self.values(name).mean())


def grouped(runs: list[dict[str, Any]]) -> list[Group]:
    def order(run: dict[str, Any]) -> tuple:
        return list(PROBLEMS).index(run["problem"]), list(NAMES).index(run["optimizer"]), run["steps"]

    seeds = defaultdict(list)
    for run in sorted(runs, key=order):
        seeds[run["problem"], run["optimizer"], run["steps"]].append(run)
    return [Group(*key, members) for key, members in seeds.items()]


def measurements(groups: list[Group]) -> str:
    """Means over seeds; losses and errors with their standard error."""
    losses = {"train_loss": "training loss", "test_loss": "held-out loss"}
    losses |= {"train_error": "training error", "test_error": "held-out error"}
    costs = {"seconds": "seconds", "ms_per_step": "ms a step"}
    costs |= {"compile_seconds": "compiling, s", "peak_megabytes": "peak MB"}
    rows, notes = [], []
    for group in groups:
        rate, name = group.runs[0]["rate"], NAMES[group.optimizer]
        row = [group.problem, name, f"{rate:g}" if rate else "", str(group.steps), str(len(group.runs))]
        if bad := [run for run in group.runs if run["status"] != "ok"]:
            row += [f"{len(bad)} {bad[0]['status']}"] + [""] * 7
            if "reason" in bad[0]:
                notes.append(f"\n\n{name} on {group.problem}: `{bad[0]['reason']}`")
        else:
            row += [_with_error(group.values(figure)) for figure in losses]
            row += [f"{group.mean(cost):.{0 if cost == 'peak_megabytes' else 2}f}" for cost in costs]
        rows.append(row)
    header = ["problem", "optimizer", "rate", "steps", "seeds", *losses.values(), *costs.values()]
    return _markdown(header, rows) + "".join(notes)


def targets(groups: list[Group], size: str) -> str:
    rows = [
        [problem, target, *((verdict[0], "yes" if verdict[1] else "no") if verdict else ("not measured", ""))]
        for problem, target, verdict in _targets(groups, size)
    ]
    return _markdown(["problem", "target", "measured", "met"], rows)


def _targets(groups: list[Group], size: str) -> Iterator[tuple[str, str, Verdict]]:
    def select(problem: str, optimizer: str) -> list[Group]:
        chosen = [group for group in groups if (group.problem, group.optimizer) == (problem, optimizer)]
        return sorted(chosen, key=lambda group: group.steps)

    def both(problem: str, peer: str = "adam") -> tuple[list[Group], list[Group]]:
        return select(problem, "natgrad"), select(problem, peer)

    if size == "cpu":
        target = "Adam's training loss in a quarter of the steps and half the time"
        yield "autoencoder", target, _catches_up(*both("autoencoder"), "train_loss", steps=0.25, time=0.5)
    else:
        for peer, factor in {"adam": 3, "muon": 1.5, "kfac-jax": 5}.items():
            target = f"training error {TARGET_ERROR} at least {factor}× sooner than {NAMES[peer]}"
            yield "autoencoder", target, _sooner(*both("autoencoder", peer), factor)
    for problem in ("cnn", "transformer"):
        target = "Adam's held-out loss in half the steps, and in no more time"
        yield problem, target, _catches_up(*both(problem), "test_loss", steps=0.5, time=1.0)
    yield "poisson", "100× lower error than Adam in the same time", _lower_error(*both("poisson"))
    for problem in ("autoencoder", "cnn", "transformer"):
        cost = _means(*both(problem), "ms_per_step")
        verdict = cost and (f"{cost[0] / cost[1]:.2f} Adam steps", cost[0] <= 3 * cost[1])
        yield problem, "a step costs at most 3 Adam steps", verdict
        cost = _means(*both(problem, "kfac-jax"), "compile_seconds")
        verdict = cost and (f"{cost[0]:.1f} s against {cost[1]:.1f} s", cost[0] < cost[1])
        yield problem, "compiling takes less than kfac-jax's", verdict


def _catches_up(ours: list[Group], adam: list[Group], loss: str, *, steps: float, time: float) -> Verdict:
    """Judge the shortest allowed budget that reaches Adam's loss or, if none does, the longest."""
    allowed = [group for group in ours if adam and group.steps <= math.ceil(steps * adam[0].steps)]
    if not allowed:
        return None
    goal = adam[0].mean(loss)
    group = next((group for group in allowed if group.mean(loss) <= goal), allowed[-1])
    ratio = group.mean("seconds") / adam[0].mean("seconds")
    spent = f"{group.steps / adam[0].steps:.2f} of the steps and {ratio:.2f} of the time"
    met = group.mean(loss) <= goal and ratio <= time
    return f"{group.mean(loss):.4f} against {goal:.4f}, in {spent}", met


def time_to_error(ladder: list[Group], error: float) -> tuple[float, float]:
    """Bounds on the seconds to a training error. Between two budgets both are the log-log interpolation."""
    points = [(group.mean("train_error"), group.mean("seconds")) for group in ladder]
    if points[0][0] <= error:
        return 0.0, points[0][1]
    for (above, early), (below, late) in pairwise(points):
        if below <= error < above:
            seconds = early * (late / early) ** (math.log(above / error) / math.log(above / below))
            return seconds, seconds
    return points[-1][1], math.inf


def _sooner(ours: list[Group], theirs: list[Group], factor: float) -> Verdict:
    if not ours or not theirs:
        return None
    mine, peer = time_to_error(ours, TARGET_ERROR), time_to_error(theirs, TARGET_ERROR)
    texts = [
        f"{low:.2f} s" if low == high else f"over {low:.2f} s" if low else f"under {high:.2f} s"
        for low, high in (mine, peer)
    ]
    return " against ".join(texts), peer[0] >= factor * mine[1]


def _lower_error(ours: list[Group], adam: list[Group]) -> Verdict:
    """Take natgrad's longest run, each seed at its last evaluation within Adam's time."""
    if not ours or not adam:
        return None
    limit, theirs = adam[0].mean("seconds"), adam[0].mean("test_error")
    curves = [run["curve"] for run in ours[-1].runs]
    errors = [curve["test_error"][np.searchsorted(curve["seconds"], limit, "right") - 1] for curve in curves]
    error = float(np.array(errors, float).mean())
    return (
        f"{error:.1e} against {theirs:.1e} within {limit:.1f} s: {theirs / error:.3g}×",
        theirs >= 100 * error,
    )


def _means(ours: list[Group], theirs: list[Group], name: str) -> tuple[float, float] | None:
    """Each side's mean over its budgets and seeds."""
    if not ours or not theirs:
        return None
    mine, peer = (float(np.mean([group.mean(name) for group in side])) for side in (ours, theirs))
    return None if math.isnan(peer) else (mine, peer)


def _with_error(values: np.ndarray) -> str:
    spread = f" ± {values.std(ddof=1) / len(values) ** 0.5:.2g}" if len(values) > 1 else ""
    return f"{values.mean():.4g}{spread}"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])
