"""Find flipped MNIST labels by self-influence, and time that against per-example gradients."""

import time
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
DAMPINGS = (1e-10, 1e-8, 1e-6, 1e-4, 1e-2)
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


def study(
    data: Data,
    out: Path,
    *,
    hidden: tuple[int, ...] = (400, 400),
    size: int = 10_000,
    steps: int = 1500,
    seeds: int = 2,
    dampings: tuple[float, ...] = DAMPINGS,
) -> list[dict]:
    """Each run has `size` images of its own. One more run, which is not reported, chooses the dampings."""
    parts = [rows(data, slice(i * size, (i + 1) * size)) for i in range(seeds + 1)]
    scores, wrong = rankings(parts[-1], seeds, hidden, steps, dict.fromkeys(STRUCTURES, dampings))
    sweeps = {name: {d: found(s, wrong, INSPECTED) for d, s in scores[name].items()} for name in STRUCTURES}
    chosen = {name: [max(sweep, key=sweep.get)] for name, sweep in sweeps.items()}
    print(sweeps, flush=True)
    runs, curves = [], []
    for seed in range(seeds):
        scores, wrong = rankings(parts[seed], seed, hidden, steps, chosen)
        best = {name: next(iter(by_damping.values())) for name, by_damping in scores.items()}
        runs.append({name: found(values, wrong, INSPECTED) for name, values in best.items()})
        curves.append({name: found(values, wrong, SHARES) for name, values in best.items()})
        print(runs[-1], flush=True)
    settings = {"hidden": hidden, "size": size, "steps": steps, "rate": RATE, "dampings": chosen}
    write_record("influence", {"settings": settings, "validation": sweeps, "runs": runs}, directory=out)
    with figure(size=(4.2, 2.8)) as (fig, ax):
        for name in (*STRUCTURES, "Loss"):
            ax.plot(100 * SHARES, 100 * np.mean([curve[name] for curve in curves], 0), label=name)
        ax.plot((0, 100), (0, 100), ":", color="grey", label="At random")
        ax.set(xlabel="Examples inspected, %", ylabel="Flipped labels found, %", xlim=(0, 50), ylim=(0, 101))
        ax.legend(loc="center right")
        save_figure(fig, out / "influence.png")
    return runs


def speed(
    data: Data, out: Path, *, hidden: tuple[int, ...] = (400, 400), size: int = 10_000, chunk: int = 50
) -> dict:
    """The plain way is timed on a twentieth of the rows, in chunks since its gradients fill the memory."""
    data, damping = rows(data, slice(size)), 1e-4
    params = jax.device_put(initial(0, data, hidden))
    fisher = natgrad.fisher(
        MODEL, params, data, structure="ekfac", estimator="sampled", key=jax.random.key(0)
    )
    starts = range(0, size // 20, chunk)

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
