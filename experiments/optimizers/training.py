"""An optimizer on a problem: compiled once, then run at any budget, seed and rate."""

import importlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import natgrad
from experiments.common import peak_memory
from experiments.optimizers.kfac_peer import compile_kfac
from experiments.optimizers.problems import PROBLEMS, Data, Plan, Problem
from experiments.turns import turn

EXACT = ("poisson", "logistic")  # in float64, on the whole data, with natgrad's exact structure
CURVE_POINTS = 20
CURVE_BATCHES = 4


class Trainer:
    """`options` go to `natgrad.natural_gradient` and replace the benchmark's."""

    def __init__(
        self, problem: str, optimizer: str, size: str = "cpu", data: Data | None = None, **options: Any
    ) -> None:
        if options and optimizer != "natgrad":
            raise ValueError("Only natgrad takes options.")
        self.problem, self.optimizer, self.options, self.failure = problem, optimizer, options, None
        # Compiling leaves most cores of a GPU's host idle, so there the processes do it together.
        with turn(alone=jax.default_backend() == "cpu"), jax.enable_x64(problem in EXACT):
            self.task = task = PROBLEMS[problem](size == "gpu", data or Data())
            self.train, self.splits = jax.device_put((task.data, task.splits))
            self.init, self.measure = jax.jit(task.init), _measurer(task)
            params = self.init(jax.random.key(0))
            self._evaluate(params, final=True)
            _reset_peak()
            if optimizer != "kfac-jax":
                start = time.perf_counter()
                self.begin, self.advance = self._compile(params)
                self.compile_seconds = time.perf_counter() - start
                return
            importlib.import_module("kfac_jax")  # a broken install is a crash, and no result
            try:
                self.begin, self.advance, self.compile_seconds = compile_kfac(task, self.train, params)
            except Exception as error:  # That it cannot run a model is a result.
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                self.failure = re.sub(r"(/[\w.-]+){2,}", "…", reason)[:200]

    def run(self, steps: int, seed: int = 0, rate: float | None = None, points: int = CURVE_POINTS) -> dict:
        """The losses, times and memory of one run. Evaluation, at `points` steps, is not timed.

        `rate` is the peak of the schedule. SGD, Adam and Muon need it, and natgrad's is 1.
        """
        if steps < 1:
            raise ValueError(f"A run takes at least one step, not {steps}.")
        if rate is None and self.optimizer not in ("natgrad", "kfac-jax"):
            raise ValueError(f"{self.optimizer} needs a rate: give one, or let `run` tune it first.")
        if self.failure:
            return {"status": "failed", "reason": self.failure}
        with jax.enable_x64(self.problem in EXACT):
            with turn():
                init_key, key = jax.random.split(jax.random.key(seed))
                plan = Plan(key, np.int32(steps), np.float32(rate or 1))
                carry = jax.block_until_ready(self.begin(self.init(init_key), plan))
                curve = [{"step": 0, "seconds": 0.0, **self._evaluate(carry[0], final=False)}]
            for stop in np.unique(np.linspace(0, steps, points + 1).round().astype(int))[1:].tolist():
                with turn():
                    start = time.perf_counter()
                    carry = jax.block_until_ready(
                        self.advance(carry, self.train, plan, curve[-1]["step"], stop)
                    )
                    seconds = curve[-1]["seconds"] + time.perf_counter() - start
                    curve.append({"step": stop, "seconds": seconds, **self._evaluate(carry[0], final=False)})
                if self.optimizer == "natgrad":
                    numbers = natgrad.diagnostics(carry[1])._asdict()
                    curve[-1] |= {name: _rounded(value) for name, value in numbers.items()}
                if curve[-1]["train_loss"] is None:
                    break
            with turn():
                final = self._evaluate(carry[0], final=True)
        return {
            "status": "diverged" if None in final.values() else "ok",
            **final,
            "seconds": curve[-1]["seconds"],
            "ms_per_step": 1e3 * curve[-1]["seconds"] / curve[-1]["step"],
            "compile_seconds": self.compile_seconds,
            "peak_megabytes": peak_memory() / 1e6,
            "curve": {name: [point.get(name) for point in curve] for name in curve[-1]},
        }

    def _transformation(self, plan: Plan) -> optax.GradientTransformationExtraArgs:
        if self.optimizer != "natgrad":
            return optax.with_extra_args_support(first_order(self.optimizer, plan.rate, plan.steps))
        settings: dict[str, Any] = {"learning_rate": lambda step: plan.rate * (1 - step / plan.steps)}
        if self.problem in EXACT:  # The whole data at every step leaves no noise for a decay to average.
            settings = {"learning_rate": plan.rate, "structure": "dense"}
        batch = jax.eval_shape(self.task.draw, self.task.data, plan.key)
        return natgrad.natural_gradient(self.task.model, batch, **settings | self.options)

    def _compile(self, params: Any) -> tuple[Callable, Callable]:
        """The functions that begin a run, and that advance it from one step to another."""

        def step(carry: Any, train: Any, plan: Plan, index: Any) -> Any:
            (params, state), batch = carry, self.task.draw(train, jax.random.fold_in(plan.key, index))
            grads = jax.grad(self.task.objective)(params, batch)
            updates, state = self._transformation(plan).update(grads, state, params, batch=batch)
            return optax.apply_updates(params, updates), state

        def steps(carry: Any, train: Any, plan: Plan, first: int, stop: int) -> Any:
            return jax.lax.fori_loop(first, stop, lambda index, carry: step(carry, train, plan, index), carry)

        plan = Plan(jax.random.key(0), np.int32(1), np.float32(1))
        begin = jax.jit(lambda params, plan: (params, self._transformation(plan).init(params)))
        arguments = (begin(params, plan), self.train, plan)
        # On a CPU, XLA runs a convolution's gradient ten times slower inside a compiled loop.
        if self.problem != "cnn" or jax.default_backend() != "cpu":
            loop = jax.jit(steps, donate_argnums=0).lower(*arguments, 0, 0).compile()
            jax.block_until_ready(loop(*arguments, 0, 1))  # a GPU loads its libraries at their first use
            return begin, loop
        compiled = jax.jit(step, donate_argnums=0).lower(*arguments, 0).compile()

        def advance(carry: Any, train: Any, plan: Plan, first: int, stop: int) -> Any:
            for index in range(first, stop):
                carry = compiled(carry, train, plan, index)
            return carry

        return begin, advance

    def _evaluate(self, params: Any, *, final: bool) -> dict[str, Any]:
        """Final figures use all of every split; curves use the first few training and test batches."""
        figures = {}
        for split in self.splits if final else ("train", "test"):
            count = len(self.splits[split][0])
            count = count if final else min(count, CURVE_BATCHES)
            values = jax.device_get([self.measure(params, self.splits[split], i) for i in range(count)])
            figures |= {f"{split}_{name}": _rounded(np.mean([v[name] for v in values])) for name in values[0]}
        return figures


def first_order(name: str, rate: Any, steps: Any) -> optax.GradientTransformation:
    """A peer, whose rate rises for 5% of the steps and then falls linearly to zero."""

    def schedule(step: Any) -> Array:
        warm = jnp.maximum(1, steps // 20)
        return rate * jnp.minimum((step + 1) / warm, (steps - step) / jnp.maximum(steps - warm, 1))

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


def _measurer(task: Problem) -> Callable:
    return jax.jit(lambda params, split, i: task.measure(params, tuple(x[i] for x in split)))


def _rounded(value: Any) -> float | None:
    """Six digits keep the record small, and JSON has no NaN."""
    return float(f"{float(value):.6g}") if np.isfinite(value) else None


def _reset_peak() -> None:
    """On Linux, forget the peak of reading the data, which would hide the optimizers' differences."""
    if (control := Path("/proc/self/clear_refs")).exists():
        control.write_text("5")
