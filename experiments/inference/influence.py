"""Find flipped MNIST labels by self-influence, and time that against per-example gradients."""

import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
import tyro

import natgrad
from experiments.common import RESULTS, write_record
from experiments.inference.networks import MODEL, Data, images, initial, logits, rows, trained
from natgrad.continual.reports.style import figure, save_figure

RATE, FLIPPED, INSPECTED = 1e-3, 0.1, 0.2
DAMPINGS = (1e-14, 1e-10, 1e-6, 1e-2, 1.0)
STRUCTURES = {"EKFAC": "ekfac", "Diagonal": "diagonal"}
SHARES = np.linspace(0, 1, 101)


def flipped(data: Data, seed: int) -> tuple[Data, np.ndarray]:
    """The data with a share of the labels changed to another class at random, and which those are."""
    rng, n = np.random.default_rng(seed), len(data[1])
    wrong = rng.permutation(n) < FLIPPED * n
    return (data[0], np.int32((data[1] + wrong * rng.integers(1, 10, n)) % 10)), wrong


def found(scores: np.ndarray, wrong: np.ndarray, shares: np.ndarray | float) -> np.ndarray:
    """The share of the wrong labels among each share of the highest scores."""
    hits = np.append(0, np.cumsum(wrong[np.argsort(-np.asarray(scores))])) / wrong.sum()
    return hits[np.round(shares * np.array(len(wrong))).astype(int)]


def rankings(data: Data, seed: int, hidden: tuple, steps: int, dampings: dict) -> tuple[dict, np.ndarray]:
    """Scores by method and damping, for a network trained on flipped labels."""
    data, wrong = flipped(data, seed)
    params = trained(initial(seed, data, hidden), data, seed, steps=steps, rate=RATE)
    scores = {
        "Loss": {None: optax.softmax_cross_entropy_with_integer_labels(logits(params, data[0]), data[1])}
    }
    for name, structure in STRUCTURES.items():
        fisher = natgrad.fisher(MODEL, params, data, structure=structure)
        scores[name] = {
            d: natgrad.self_influence(MODEL, params, fisher, data, damping=d) for d in dampings[name]
        }
    return scores, wrong


def compare(parts: list[Data], hidden: tuple, steps: int, dampings: tuple) -> tuple[dict, dict]:
    """A record and the mean curves. The last part chooses the dampings, and each other one is a run."""
    scores, wrong = rankings(parts[-1], len(parts) - 1, hidden, steps, dict.fromkeys(STRUCTURES, dampings))
    sweeps = {name: {d: found(s, wrong, INSPECTED) for d, s in scores[name].items()} for name in STRUCTURES}
    chosen = {name: [max(sweep, key=sweep.get)] for name, sweep in sweeps.items()}
    shares, curves = defaultdict(list), defaultdict(list)
    for seed, part in enumerate(parts[:-1]):
        scores, wrong = rankings(part, seed, hidden, steps, chosen)
        for name, by_damping in scores.items():
            (values,) = by_damping.values()
            shares[name].append(found(values, wrong, INSPECTED))
            curves[name].append(found(values, wrong, SHARES))
    record = {"validation": sweeps, "dampings": chosen, "found": dict(shares)}
    print(steps, record, flush=True)
    return record, {name: np.mean(runs, 0) for name, runs in curves.items()}


def study(
    data: Data,
    out: Path,
    *,
    hidden: tuple[int, ...] = (400, 400),
    size: int = 10_000,
    lengths: tuple[int, ...] = (200, 1500),
    seeds: int = 2,
    dampings: tuple[float, ...] = DAMPINGS,
) -> dict:
    """Each run has `size` images of its own. `lengths` are steps: before and after the network memorises."""
    parts, records = [rows(data, slice(i * size, (i + 1) * size)) for i in range(seeds + 1)], {}
    with figure(1, len(lengths), size=(6.8, 2.7), sharey=True, squeeze=False) as (fig, (axes,)):
        for ax, steps in zip(axes, lengths, strict=True):
            records[steps], curves = compare(parts, hidden, steps, dampings)
            for name in (*STRUCTURES, "Loss"):
                ax.plot(100 * SHARES, 100 * curves[name], label=name)
            ax.axvline(100 * INSPECTED, linestyle=":", color="grey")
            ax.set(
                xlabel="Examples inspected, %", title=f"After {steps:,} steps", xlim=(0, 50), ylim=(0, 101)
            )
        axes[0].set(ylabel="Flipped labels found, %")
        axes[0].legend(loc="lower right")
        settings = {"hidden": hidden, "size": size, "rate": RATE}
        write_record("influence", {"settings": settings, "steps": records}, directory=out)
        save_figure(fig, out / "influence.png")
    return records


def speed(
    data: Data, out: Path, *, hidden: tuple[int, ...] = (400, 400), size: int = 10_000, chunk: int = 50
) -> dict:
    """The plain way is timed on two chunks of rows. All their gradients would not fit in memory."""
    data, damping = rows(data, slice(size)), 1e-4
    params = jax.device_put(initial(0, data, hidden))
    fisher = natgrad.fisher(
        MODEL, params, data, structure="ekfac", estimator="sampled", key=jax.random.key(0)
    )
    starts = 0, chunk

    @jax.jit
    @jax.vmap
    def plain(x: jax.Array, y: jax.Array) -> jax.Array:
        gradient = jax.grad(MODEL.loss)(params, (x[None], y[None]))
        return optax.tree.vdot(gradient, fisher.solve(gradient, damping))

    def timed(run: Callable[[], np.ndarray]) -> tuple[list[float], np.ndarray]:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            scores = np.asarray(run())
            seconds.append(time.perf_counter() - start)
        return seconds, scores

    ours, scores = timed(lambda: natgrad.self_influence(MODEL, params, fisher, data, damping=damping))
    theirs, check = timed(lambda: np.concatenate([plain(*rows(data, slice(i, i + chunk))) for i in starts]))
    record = {
        "self_influence": {"rows": size, "seconds": ours},
        "vmap_grad_solve": {"rows": len(check), "chunk": chunk, "seconds": theirs},
        "ratio_per_row": min(theirs[1:]) / len(check) / (min(ours[1:]) / size),  # the first run compiles
        "largest_relative_difference": np.abs(scores[: len(check)] / check - 1).max(),
    }
    print(record)
    write_record("influence_speed", record, directory=out)
    return record


def main(*, mnist: Path | None = None, timing: bool = False, out: Path = RESULTS / "inference") -> None:
    """Write influence.json and its figure.

    Args:
        mnist: A folder with MNIST's files, in place of a download.
        timing: Write influence_speed.json instead.
        out: The folder of the record.
    """
    (speed if timing else study)(images("mnist", mnist)[0], out)


if __name__ == "__main__":
    tyro.cli(main)
