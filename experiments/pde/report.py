"""The tables and the figure of a race."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.common import read_record
from experiments.pde.benchmark import FOLDER, runs_of
from experiments.pde.methods import METHODS
from experiments.pde.problems import PROBLEMS

Run = dict[str, Any]
LABELS = {
    "natgrad": "natgrad",
    "loop": "the loop",
    "optimistix": "optimistix",
    "soap": "SOAP",
    "lbfgs": "Adam, L-BFGS",
    "adam": "Adam",
}


def error_at(run: Run, seconds: float) -> float:
    """The error when it was last measured before that time. The last step may end a little after it."""
    errors = [error for time, error in run["curve"] if time <= seconds]
    return np.nan_to_num(np.float64(run["error"] if seconds >= run["budget"] else errors[-1]), nan=np.inf)


def seconds_to(run: Run, error: float) -> float:
    return next((time for time, own in run["curve"] if own is not None and own <= error), np.inf)


def tables(runs: list[Run]) -> str:
    """Medians over the seeds: the errors at the shortest budget, and the times to the loop's best error."""
    seconds = min(run["budget"] for run in runs)
    methods = [method for method in METHODS if any(run["method"] == method for run in runs)]
    errors = [
        f"| error after {seconds:g} s | {' | '.join(map(LABELS.get, methods))} |",
        "|---|" + "--:|" * len(methods),
    ]
    times = [
        "| | the loop's best error | its seconds to that | natgrad's | their ratio |",
        "|---|--:|--:|--:|--:|",
    ]
    for problem in dict.fromkeys(run["problem"] for run in runs):
        own = {method: runs_of(runs, problem, method) for method in methods}
        cells = [
            f"{np.median([error_at(run, seconds) for run in own[m]]):.1e}" if own[m] else "" for m in methods
        ]
        errors.append(f"| {problem} | {' | '.join(cells)} |")
        if own.get("loop") and own.get("natgrad"):
            best = np.median([min(error for _, error in run["curve"]) for run in own["loop"]])
            loop, ours = (np.median([seconds_to(run, best) for run in own[m]]) for m in ("loop", "natgrad"))
            times.append(f"| {problem} | {best:.1e} | {loop:.0f} | {ours:.0f} | {ours / loop:.2f} |")
    return "\n".join([*errors, "", *times])


def figure(runs: list[Run]) -> Figure:
    """Error against time, with a line for each seed."""
    problems = [name for name in PROBLEMS if any(run["problem"] == name for run in runs)]
    result = Figure(figsize=(3 * len(problems), 3.6), layout="constrained")
    axes = result.subplots(1, len(problems), sharey=True, squeeze=False)[0]
    lines = {}
    for axis, problem in zip(axes, problems, strict=True):
        for i, method in enumerate(METHODS):
            for run in runs_of(runs, problem, method):
                curve = np.array(run["curve"], float).T
                (lines[LABELS[method]],) = axis.semilogy(*curve, color=f"C{i}", linewidth=1.2)
        axis.set(title=problem, xlabel="seconds, with compiling", xlim=0)
        axis.grid(alpha=0.3)
    axes[0].set(ylabel="relative L2 error", ylim=(None, 10))
    result.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    return result


def report(out: Path = FOLDER) -> None:
    """Print the tables of `out`/race.json, and draw race.png beside it."""
    if (record := read_record("race", directory=out)) is None:
        raise FileNotFoundError(f"{out} holds no race.json. Run the command `race` first.")
    print(tables(record["runs"]))
    figure(record["runs"]).savefig(out / "race.png", dpi=110)
