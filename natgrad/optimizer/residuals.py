"""A sum of Gaussian losses as ½·|r|², with the residuals r as a function of the step, and their Jacobian."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.estimation.in_step import TracedPart
from natgrad.estimation.jacobian import Jacobian, outputs_after
from natgrad.estimation.root import residuals_of, root_of
from natgrad.operators.space import Leaves, ravel
from natgrad.optimizer import gram
from natgrad.optimizer.problem import Problem
from natgrad.tracing.precision import with_rounding_gain

# As a share of the largest. Such a part holds whatever the parameters, but for float64's rounding.
_NEGLIGIBLE_TRACE = 1e-27
_ROUNDINGS = 32  # a part whose Jacobian is no larger than so many of its rounding errors holds too


@contextlib.contextmanager
def in_float64() -> Iterator[Any]:
    """Gives the type in which to solve, whatever the model's. A TPU has no float64.

    A Gram matrix squares the condition number, so in float32 it would keep half of the Jacobian's digits.
    """
    wide = jax.default_backend() != "tpu"
    with jax.enable_x64(wide or jax.enable_x64.value):
        yield jnp.float64 if wide else jnp.float32


class Residuals:
    """The residuals r(x) at θ + Ω·x. The Jacobian is formed once, at x = 0. Call the methods `in_float64`.

    With `balance`, each part is divided by the root of its Fisher's trace. Its own scale then cancels, and a
    random step changes every part alike. A part that holds but for rounding is left out.

    Attributes:
        params: θ, flat, with zeros where it is frozen.
        sketch: Ω, which is I unless the problem is too large.
        start: r(0).
        equations: The normal equations of A, the Jacobian of r.
        gradient: Aᵀr(0).
        unit: What `balance` multiplies the largest part's loss by, or 1.
        loss_gradient: That of the loss as it is given, times `unit`.
        trace: That of AᵀA.
        rounding: The length of the rounding error in r.
    """

    def __init__(self, problem: Problem, step: Array, *, balance: bool) -> None:
        self._problem, self._x64, parts = problem, jax.enable_x64.value, problem.fisher.parts
        sizes = [math.prod(part.outputs.shape) for part in parts]
        self.sketch = gram.affordable_sketch(problem.free, sum(sizes), step)
        root = root_of(parts, self.sketch)
        start = list(map(residuals_of, parts, root.outputs))
        targets = [residuals_of(part, jnp.zeros_like(part.outputs)) for part in parts]
        self.params = problem.free * ravel(problem.flatten(problem.params))
        signs = np.random.default_rng(0).choice([-1, 1], len(self.params)).astype(problem.dtype)
        normal = problem.free * np.random.default_rng(0).normal(size=len(signs)).astype(problem.dtype)
        real = [balance and _exceeds_rounding(part, problem.space.unravel(normal)) for part in parts]

        with in_float64() as self.dtype:
            traces = root.traces.astype(self.dtype)
            scales = jnp.ones_like(traces)
            if balance:
                counts = jnp.array(real) & (traces > _NEGLIGIBLE_TRACE * traces.max())
                scales = jnp.where(counts, traces, jnp.inf) ** -0.5
            self.unit = jnp.where(scales.any(), jnp.where(scales > 0, scales, jnp.inf).min(), 1) ** 2
            self._scales = scales[np.repeat(np.arange(len(parts), dtype=np.int32), sizes)]
            self.equations = gram.NormalEquations(root.matrix.astype(self.dtype), self._scales)
            self.start, self.trace = self._joined(start), traces @ scales**2
            self.gradient = self.loss_gradient = self.equations.pull(self.start)
            if balance:
                given = jnp.concatenate([x.astype(self.dtype) for x in start])
                self.loss_gradient = self.unit * (given @ root.matrix.astype(self.dtype))
            # Residuals often cancel inside the model. Their error is then like that of rounding θ.
            inside, outside = self.equations.push(self.reduced(self.params * signs)), self._joined(targets)
            squares = inside @ inside + outside @ outside + self.start @ self.start
            self.rounding = max(part.examples.eps for part in parts) * jnp.sqrt(squares)

    def __call__(self, x: Array) -> Array:
        step = self.sketch.expand(x)
        with jax.enable_x64(self._x64):  # the user's function runs under the user's setting
            leaves = self._problem.space.unravel(step)
            each = [residuals_of(part, outputs_after(part, leaves)) for part in self._problem.fisher.parts]
        return self._joined(each)

    def reduced(self, v: Array) -> Array:
        """Ωᵀv."""
        return self.sketch.reduce(v[None])[0].astype(self.dtype)

    def _joined(self, parts: list[Array]) -> Array:
        return self._scales * jnp.concatenate([x.astype(self.dtype) for x in parts])


def _exceeds_rounding(part: TracedPart, direction: Leaves) -> Array | bool:
    """Whether J·direction exceeds its own rounding error. In float64 a part's size alone tells that."""
    if (eps := part.examples.eps) <= np.finfo(float).eps:
        return True
    change, gain = with_rounding_gain(lambda v: Jacobian(part, part.batch).push(v), direction)
    return jnp.abs(change).sum() >= _ROUNDINGS * eps * jnp.abs(jnp.nan_to_num(gain, posinf=0, neginf=0)).sum()
