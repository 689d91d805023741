"""One run: a problem, an optimizer, a budget of steps and a seed."""

import math
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import natgrad
from experiments.optimizers.kfac_peer import compile_kfac
from experiments.optimizers.problems import PROBLEMS, Data, Problem

EXACT = ("poisson", "logistic")  # in float64, on the whole data, with natgrad's exact structure
CURVE_POINTS = 20
CURVE_BATCHES = 8

# (params, state), data, first step, one past the last -> (params, state)
Advance = Callable[[Any, Any, int, int], Any]


def run(
    problem: str,
    optimizer: str,
    steps: int,
    seed: int = 0,
    *,
    size: str = "cpu",
    data: Data | None = None,
    rate: float | None = None,
    options: dict[str, Any] | None = None,
    points: int = CURVE_POINTS,
    verbose: bool = False,
) -> dict[str, Any]:
    """Train in this process, and return the losses, times and memory.

    `rate` is the peak of the schedule: SGD, Adam and Muon need it, and natgrad's is 1. `options` go to
    `natgrad.natural_gradient` and replace the benchmark's. Evaluation, at `points` steps, is not timed.
    """
    if steps < 1:
        raise ValueError(f"A run takes at least one step, not {steps}.")
    if (options and optimizer != "natgrad") or (rate is not None and optimizer == "kfac-jax"):
        raise ValueError("Only natgrad takes options, and kfac-jax takes no rate.")
    with jax.enable_x64(problem in EXACT):
        init_key, key = jax.random.split(jax.random.key(seed))
        task = PROBLEMS[problem](init_key, size == "gpu", data or Data())
        train = jax.device_put(task.data)
        batch = jax.block_until_ready(jax.jit(task.draw)(train, key))
        evaluate = _evaluator(task)
        curve = [{"step": 0, "seconds": 0.0, **evaluate(task.params, final=False)}]

        _reset_peak()
        start = time.perf_counter()
        if optimizer == "kfac-jax":
            try:
                advance, carry, compile_seconds = compile_kfac(task, train, key)
            except Exception as error:  # That it cannot run a model is a result.
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                return {"status": "failed", "reason": re.sub(r"(/[\w.-]+){2,}", "…", reason)[:200]}
        else:
            if optimizer == "natgrad":
                schedule = optax.linear_schedule(1.0 if rate is None else rate, 0.0, steps)
                structure = {"structure": "dense"} if problem in EXACT else {}
                settings = {"learning_rate": schedule, **structure, **(options or {})}
                tx = natgrad.natural_gradient(task.model, batch, **settings)
            else:
                tx = first_order(optimizer, rate, steps)
            # On a CPU, XLA runs a convolution's gradient ten times slower inside a compiled loop.
            loop = problem != "cnn" or jax.default_backend() != "cpu"
            advance, carry = _compile(task, tx, train, key, loop=loop)
            compile_seconds = time.perf_counter() - start

        for stop in np.unique(np.linspace(0, steps, points + 1).round().astype(int))[1:].tolist():
            start = time.perf_counter()
            carry = jax.block_until_ready(advance(carry, train, curve[-1]["step"], stop))
            seconds = curve[-1]["seconds"] + time.perf_counter() - start
            curve.append({"step": stop, "seconds": seconds, **evaluate(carry[0], final=False)})
            if optimizer == "natgrad":
                numbers = natgrad.diagnostics(carry[1])._asdict()
                curve[-1] |= {name: _finite(value) for name, value in numbers.items()}
            if verbose:
                print(*(f"{k}={v:.5g}" for k, v in curve[-1].items() if v is not None), flush=True)
            if curve[-1]["train_loss"] is None:
                break

        final = evaluate(carry[0], final=True)
    return {
        "status": "diverged" if None in final.values() else "ok",
        **final,
        "seconds": curve[-1]["seconds"],
        "ms_per_step": 1e3 * curve[-1]["seconds"] / curve[-1]["step"],
        "compile_seconds": compile_seconds,
        "peak_megabytes": _peak_bytes() / 1e6,
        "device": jax.devices()[0].device_kind,
        "curve": {name: [point.get(name) for point in curve] for name in curve[-1]},
    }


def first_order(name: str, rate: float | None, steps: int) -> optax.GradientTransformation:
    """A peer, whose rate rises for 5% of the steps and then falls linearly to zero."""
    if rate is None:
        raise ValueError(f"{name} needs a rate: give one, or run the tuning stage.")
    warm = max(1, steps // 20)
    schedule = optax.join_schedules(
        [optax.linear_schedule(rate / warm, rate, warm), optax.linear_schedule(rate, 0.0, steps - warm)],
        [warm],
    )
    return {
        "sgd": lambda: optax.sgd(schedule, momentum=0.9),
        "adam": lambda: optax.adam(schedule),
        "muon": lambda: optax.contrib.muon(schedule, muon_weight_dimension_numbers=_muon_axes),
    }[name]()


def _muon_axes(params: Any) -> Any:
    """Muon takes every weight, a convolution's as a matrix; its Adam takes the biases and embeddings."""

    def axes(path: Any, leaf: Array) -> Any:
        if path[-1].key != "w":
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(axes, params)


def _compile(
    task: Problem, tx: optax.GradientTransformation, train: Any, key: Array, *, loop: bool
) -> tuple[Advance, Any]:
    """Compile the loop over steps or, without `loop`, one step for Python to repeat."""
    tx = optax.with_extra_args_support(tx)

    def step(carry: Any, train: Any, index: Any) -> Any:
        params, state = carry
        batch = task.draw(train, jax.random.fold_in(key, index))
        updates, state = tx.update(jax.grad(task.objective)(params, batch), state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    def steps(carry: Any, train: Any, first: int, stop: int) -> Any:
        return jax.lax.fori_loop(first, stop, lambda index, carry: step(carry, train, index), carry)

    carry = jax.block_until_ready((task.params, jax.jit(tx.init)(task.params)))
    if loop:
        return jax.jit(steps).lower(carry, train, 0, 0).compile(), carry
    compiled = jax.jit(step).lower(carry, train, 0).compile()

    def advance(carry: Any, train: Any, first: int, stop: int) -> Any:
        for index in range(first, stop):
            carry = compiled(carry, train, index)
        return carry

    return advance, carry


def _evaluator(task: Problem) -> Callable[..., dict[str, Any]]:
    """Final figures use all of every split; curves use the first few training and test batches."""
    measure = jax.jit(task.measure)

    def evaluate(params: Any, *, final: bool) -> dict[str, Any]:
        figures = {}
        for split in task.splits if final else ("train", "test"):
            batches = list(zip(*task.splits[split], strict=True))[: None if final else CURVE_BATCHES]
            values = jax.device_get([measure(params, batch) for batch in batches])
            figures |= {f"{split}_{name}": _finite(np.mean([v[name] for v in values])) for name in values[0]}
        return figures

    return evaluate


def _finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def _reset_peak() -> None:
    """On Linux, forget the peak of reading the data, which would hide the optimizers' differences."""
    if (control := Path("/proc/self/clear_refs")).exists():
        control.write_text("5")


def _peak_bytes() -> int:
    """An accelerator's peak allocation or, on a CPU, the whole process's peak resident memory."""
    if statistics := jax.devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
