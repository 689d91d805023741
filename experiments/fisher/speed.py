"""Time the exact diagonal and K-FAC Fisher beside `vmap(grad)`, BackPACK and curvlinops.

natgrad runs at its defaults. Every other method gets the best of several chunk sizes, and its result is
compared with natgrad's. The methods then take turns, and the median of each is reported, without compiling.
PyTorch and the two peers are optional.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import natgrad
from experiments.common import RESULTS, peak_memory, write_record
from experiments.fisher.networks import CLASSES, NETWORKS, Params, draw
from natgrad.continual.reports.style import COLORS, figure, save_figure
from natgrad.likelihoods import Categorical

STRUCTURES = {"diagonal": "exact diagonal", "kfac": "exact K-FAC"}
METHODS = ("natgrad", "BackPACK", "curvlinops", "vmap(grad)")
ROUNDS = 5
PARTS = (1, 4, 16)  # the peers try the data in so many chunks
AGREEMENT = 1e-3  # the relative difference in float32 below which two results are the same quantity


def timed(run: Callable[[], Any], budget: float = 0.7) -> tuple[float, Any]:
    """The median seconds of the calls that fit in `budget` (one at least) after a warm-up, and the result."""
    result = jax.block_until_ready(run())
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def tuned(run: Callable[[int], Any], chunks: list[int]) -> tuple[dict[str, Any], Any]:
    """The time of `run(chunk)` at each of `chunks`, the call at the best, and its result."""
    times = {}
    for chunk in chunks:
        times[chunk], result = timed(partial(run, chunk), budget=0.3)
    return {"seconds_by_chunk": times, "run": partial(run, min(times, key=times.__getitem__))}, result


def time_in_turns(rows: list[dict[str, Any]]) -> None:
    """Replace each row's "run" by its median "seconds". Taking turns spreads the machine's drift over all."""
    runs, times = [row.pop("run") for row in rows], []
    for run in runs * ROUNDS:
        time.sleep(0.05)  # the threads of the last library spin for a moment
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    for i, row in enumerate(rows):
        row["seconds"] = statistics.median(times[i :: len(rows)])


def mean_over_chunks(function: Callable[..., Params]) -> Callable[..., Params]:
    """Compile the mean of `function(params, x, y)` over equal chunks of the data."""

    @partial(jax.jit, static_argnums=3)
    def run(params: Params, x: jax.Array, y: jax.Array, chunk: int) -> Params:
        def add(total: Params, rows: tuple[jax.Array, jax.Array]) -> tuple[Params, None]:
            return jax.tree.map(lambda t, v: t + v * (chunk / len(x)), total, function(params, *rows)), None

        if chunk == len(x):
            return function(params, x, y)
        chunks = x.reshape(-1, chunk, *x.shape[1:]), y.reshape(-1, chunk)
        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), chunks)[0]

    return run


def diagonal_by_vmap(apply: Callable[..., jax.Array], params: Params, x: jax.Array, _: jax.Array) -> Params:
    """The mean over examples of Σ_c p_c·(∇ log p_c)², from one gradient for each example and class."""

    def gradient(row: jax.Array, c: jax.Array) -> Params:
        log_p, pull = jax.vjp(lambda p: jax.nn.log_softmax(apply(p, row[None])[0])[c], params)
        return pull(jnp.exp(log_p / 2))[0]

    def add(total: Params, c: jax.Array) -> tuple[Params, None]:
        mean = jnp.full(len(x), 1 / len(x))  # on a CPU, a product with this is much faster than `.mean(0)`
        gradients = jax.vmap(gradient, (0, None))(x, c)
        return jax.tree.map(lambda t, g: t + jnp.tensordot(mean, g**2, 1), total, gradients), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), jnp.arange(CLASSES))[0]


def weights_of(tree: Params) -> dict[str, np.ndarray]:
    return {layer: np.asarray(p["w"]) for layer, p in tree.items() if "w" in p}


def difference(theirs: Any, ours: Any) -> float:
    """The largest relative difference of any leaf, in the Frobenius norm."""
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), theirs, ours)
    return float(np.max(jax.tree.leaves(errors)))


def compare(name: str, examples: int) -> dict[str, Any]:
    """Every method's time on one network, and how far its result is from natgrad's."""
    host = draw(name, examples)
    params, x, y = jax.device_put(host)
    model, on_cpu = natgrad.Model(NETWORKS[name].apply, Categorical()), jax.default_backend() == "cpu"
    chunks = [examples // parts for parts in PARTS]
    small_chunks = [chunk for chunk in ((1, 4, 16) if on_cpu else (16, 128, 1024)) if chunk <= examples]

    gradient = mean_over_chunks(lambda p, x, y: jax.grad(model.loss)(p, (x, y)))
    record = {"examples": examples, "parameters": sum(leaf.size for leaf in jax.tree.leaves(params))}
    record["gradient"] = tuned(partial(gradient, params, x, y), chunks)[0]
    for structure in STRUCTURES:
        estimate = partial(natgrad.fisher, model, params, (x, y), structure=structure)
        rows: dict[str, Any] = {"natgrad": {"run": estimate}}
        record[structure], F = rows, estimate()
        if structure == "diagonal":
            ours = F.diagonal()
            by_vmap = mean_over_chunks(partial(diagonal_by_vmap, model.apply))
            row, theirs = tuned(partial(by_vmap, params, x, y), small_chunks)
            rows["vmap(grad)"] = row | {"difference": difference(theirs, ours)}
        else:
            ours = F.matvec(
                {k: {part: v * (part == "w") for part, v in p.items()} for k, p in params.items()}
            )
        for peer, method in peers(name, structure, *host, "cpu" if on_cpu else "cuda").items():
            if isinstance(method, str):
                rows[peer] = {"not_run": method}
                continue
            row, result = tuned(method[0], chunks)
            rows[peer] = row | {"difference": difference(method[1](result), weights_of(ours))}
    time_in_turns(
        [record["gradient"], *(row for s in STRUCTURES for row in record[s].values() if "run" in row)]
    )
    for structure in STRUCTURES:
        for method, row in record[structure].items():
            if "seconds" in row:
                row["gradient_passes"] = row["seconds"] / record["gradient"]["seconds"]
                row["times_natgrad"] = row["seconds"] / record[structure]["natgrad"]["seconds"]
            print(
                name, structure, method, {k: v for k, v in row.items() if k != "seconds_by_chunk"}, flush=True
            )
    return record


def peers(*arguments: Any) -> dict[str, Any]:
    if find_spec("torch") is None:
        return dict.fromkeys(("BackPACK", "curvlinops"), "not installed")
    from experiments.fisher.peers import methods

    return methods(*arguments)


def scaling(name: str, structure: str, examples: int) -> dict[str, Any]:
    """Seconds and peak memory on a stream of 2 batches and then of 20. It needs a process of its own."""
    params, x, y = draw(name, examples // 2)
    model, params = natgrad.Model(NETWORKS[name].apply, Categorical()), jax.device_put(params)

    def run(batches: int) -> Any:
        return natgrad.fisher(
            model, params, ((x.copy(), y.copy()) for _ in range(batches)), structure=structure
        )

    short, short_peak = timed(partial(run, 2))[0], peak_memory()
    start = time.perf_counter()
    jax.block_until_ready(run(20))
    long, long_peak = time.perf_counter() - start, peak_memory()
    return {
        "examples": [examples, 10 * examples],
        "seconds": [short, long],
        "peak_bytes": [short_peak, long_peak],
    }


def plot(networks: dict[str, Any], path: Path) -> None:
    with figure(2, len(networks), size=(3.3 * len(networks), 3.6), squeeze=False, sharex=True) as (fig, axes):
        for column, (name, record) in enumerate(networks.items()):
            for ax, (structure, title) in zip(axes[:, column], STRUCTURES.items(), strict=True):
                rows = {m: record[structure][m] for m in METHODS if "seconds" in record[structure].get(m, ())}
                labels = [m + "*" * (row.get("difference", 0) > AGREEMENT) for m, row in rows.items()]
                colors = [COLORS[METHODS.index(method)] for method in rows]
                bars = ax.barh(
                    labels, [row["gradient_passes"] for row in rows.values()], color=colors, log=True
                )
                texts = [
                    f"{row['gradient_passes']:.1f} ({row['seconds'] * 1e3:,.0f} ms)" for row in rows.values()
                ]
                ax.bar_label(bars, texts, padding=3, fontsize=7)
                ax.set(title=f"{NETWORKS[name].title}: {title}", ylim=(2.6, -0.6))
                ax.grid(axis="y", visible=False)
        widths = [bar.get_width() for ax in axes.flat for bar in ax.patches]
        axes[0, 0].set_xlim(min(1, min(widths) / 2), 30 * max(widths))
        fig.supxlabel(
            "Time, in gradient passes over the same data (* gives another result than natgrad)", fontsize=9
        )
        save_figure(fig, path)


def main(
    networks: tuple[str, ...] = tuple(NETWORKS), scale: float = 1.0, out: Path = RESULTS / "fisher"
) -> None:
    """Run the benchmark, and write speed.json and speed.png.

    Args:
        networks: Any of mlp, cnn and transformer. The first is also run on ten times the data.
        scale: A power of two that multiplies the number of examples; 32 suits a GPU.
        out: The folder for the record and the figure.
    """
    if not networks or not set(networks) <= set(NETWORKS) or scale <= 0 or np.log2(scale) % 1:
        raise SystemExit(f"--networks takes {', '.join(NETWORKS)}, and --scale a power of two.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave room for PyTorch
    examples = {name: max(int(NETWORKS[name].examples * scale), max(PARTS)) for name in networks}
    # The children go first: each inherits this process's peak memory, which is still small.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        first = networks[0]
        growth = {first: {s: pool.submit(scaling, first, s, examples[first]).result() for s in STRUCTURES}}
    print("ten times the data:", growth, flush=True)
    with jax.default_matmul_precision("highest"):
        results = {name: compare(name, examples[name]) for name in networks}
    packages = ("torch", "backpack-for-pytorch", "curvlinops-for-pytorch")
    write_record(
        "speed", {"networks": results, "ten_times_the_data": growth}, directory=out, packages=packages
    )
    plot(results, out / "speed.png")


if __name__ == "__main__":
    tyro.cli(main)
