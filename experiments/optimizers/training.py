"""An optimizer on a problem: compiled once, then run at any budget, seed and rate."""

import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import optax

from experiments.optimizers.kfac_peer import compile_kfac
from experiments.optimizers.optimizers import Setting, build
from experiments.optimizers.problems import PROBLEMS, Data, Plan, Problem

EXACT = ("poisson", "logistic")  # in float64, on the whole data, with natural_gradient's exact structure
CURVE_POINTS = 10
CURVE_SHARE = 8  # a curve is measured on this fraction of a split


class Trainer:
    """`problem` is a name from `PROBLEMS`, or a problem. `options` go to natgrad's optimizer."""

    def __init__(
        self,
        problem: str | Problem,
        optimizer: str,
        size: str = "cpu",
        data: Data | None = None,
        *,
        clock: Callable[[], float] = time.perf_counter,
        **options: Any,
    ) -> None:
        if options and optimizer not in ("kfac", "natural_gradient"):
            raise ValueError("Only kfac and natural_gradient take options.")
        self.problem, self.optimizer, self.clock, self.exact = problem, optimizer, clock, problem in EXACT
        self.options = (
            {"structure": "dense"} | options if self.exact and optimizer == "natural_gradient" else options
        )
        self._compiled: dict[bool, tuple[Callable, Callable]] = {}
        with jax.enable_x64(self.exact):
            task = PROBLEMS[problem](size == "gpu", data or Data()) if isinstance(problem, str) else problem
            self.task = task
            self.train, self.splits = jax.device_put((task.data, task.splits))
            self.init = jax.jit(task.init)
            self.measure = jax.jit(lambda params, split, i: task.measure(params, tuple(x[i] for x in split)))
            self._example = jax.block_until_ready(self.init(jax.random.key(0)))

    def run(self, steps: int, seed: int, setting: Setting) -> dict[str, Any]:
        """The loss and error on each split after the last step, the curve on the way, and the steps' seconds.

        A run that diverges has NaN for its figures.
        """
        if steps < 1:
            raise ValueError(f"A run takes at least one step, not {steps}.")
        split, figure = ("train", "error") if "train" in self.splits else ("test", "loss")
        stops = np.linspace(0, steps, CURVE_POINTS + 1).round().astype(int).tolist()
        curve, seconds = [], 0.0
        for params, elapsed in self.stretches(steps, seed, setting, stops):
            seconds += elapsed
            curve.append(self._evaluate(params, split, CURVE_SHARE)[figure])
            if not np.isfinite(curve[-1]):
                break
        figures = {f"{s}_{name}": x for s in self.splits for name, x in self._evaluate(params, s).items()}
        return figures | {"curve": curve, "seconds": seconds}

    def stretches(
        self, steps: int, seed: int, setting: Setting, stops: list[int]
    ) -> Iterator[tuple[Any, float]]:
        """Train from each of `stops` to the next, and yield the parameters and the seconds that it took."""
        begin, advance = self.compiled(setting.adam_head)
        with jax.enable_x64(self.exact):
            init_key, key = jax.random.split(jax.random.key(seed))
            plan = _plan(key, steps, setting)
            carry = jax.block_until_ready(begin(self.init(init_key), plan))
        for first, stop in pairwise(stops):
            with jax.enable_x64(self.exact):
                start = self.clock()
                carry = jax.block_until_ready(advance(carry, self.train, plan, first, stop))
            yield carry[0], self.clock() - start

    def compiled(self, adam_head: bool) -> tuple[Callable, Callable]:
        """The functions that begin a run and that advance it. Their first use sets `compile_seconds`."""
        if adam_head not in self._compiled:
            with jax.enable_x64(self.exact):
                if self.optimizer == "kfac-jax":
                    begin, advance, self.compile_seconds = compile_kfac(self.task, self.train, self._example)
                else:
                    start = self.clock()
                    begin, advance = self._compile(adam_head)
                    self.compile_seconds = self.clock() - start
            self._compiled[adam_head] = begin, advance
        return self._compiled[adam_head]

    def _compile(self, adam_head: bool) -> tuple[Callable, Callable]:
        def optimizer(plan: Plan) -> optax.GradientTransformationExtraArgs:
            return optax.with_extra_args_support(
                build(self.optimizer, self.task, plan, adam_head, **self.options)
            )

        def step(carry: Any, train: Any, plan: Plan, index: Any) -> Any:
            (params, state), batch = carry, self.task.draw(train, jax.random.fold_in(plan.key, index))
            grads = jax.grad(self.task.objective)(params, batch)
            updates, state = optimizer(plan).update(grads, state, params, batch=batch)
            return optax.apply_updates(params, updates), state

        def steps(carry: Any, train: Any, plan: Plan, first: int, stop: int) -> Any:
            return jax.lax.fori_loop(first, stop, lambda index, carry: step(carry, train, plan, index), carry)

        plan = _plan(jax.random.key(0), 1, Setting())
        begin = jax.jit(lambda params, plan: (params, optimizer(plan).init(params)))
        arguments = (begin(self._example, plan), self.train, plan)
        # On a CPU, XLA runs a convolution's gradient ten times slower inside a compiled loop.
        if self.problem not in ("cnn", "resnet") or jax.default_backend() != "cpu":
            return begin, jax.jit(steps, donate_argnums=0).lower(*arguments, 0, 0).compile()
        compiled = jax.jit(step, donate_argnums=0).lower(*arguments, 0).compile()

        def advance(carry: Any, train: Any, plan: Plan, first: int, stop: int) -> Any:
            for index in range(first, stop):
                carry = compiled(carry, train, plan, index)
            return carry

        return begin, advance

    def _evaluate(self, params: Any, split: str, share: int = 1) -> dict[str, float]:
        batches = self.splits[split]
        with jax.enable_x64(self.exact):
            values = jax.device_get(
                [self.measure(params, batches, i) for i in range(0, len(batches[0]), share)]
            )
        return {name: float(np.mean([value[name] for value in values])) for name in values[0]}


def _plan(key: jax.Array, steps: int, setting: Setting) -> Plan:
    return Plan(key, np.int32(steps), *map(np.float32, setting[:3]))
