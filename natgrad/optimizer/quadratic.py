"""The quadratic model m of `length`, with the batch's exact Fisher: what it takes from the model and data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.model import weighted_mean
from natgrad.operators.space import Leaves
from natgrad.optimizer.damping import Departure, rounding_of
from natgrad.optimizer.policy import POLICY
from natgrad.optimizer.problem import Problem
from natgrad.optimizer.tangent import Tangent, summed


class Plane(NamedTuple):
    """The steps δ = Σ cᵢ·basisᵢ, and each term of m as a form in c."""

    basis: tuple[Leaves, ...]
    changes: list[Array]  # for each part, J times each basis vector
    fishers: list[Array]  # for each part, δᵀFδ
    lengths: Array  # δᵀδ
    penalty: Array  # δᵀPδ, without the weight decay
    slope: Array  # gᵀδ

    @property
    def fisher(self) -> Array:
        return sum(self.fishers[1:], self.fishers[0])

    def step(self, c: Array) -> Leaves:
        return summed([[c[i] * x for x in vector] for i, vector in enumerate(self.basis)])

    def output_changes(self, c: Array) -> list[Array]:
        """J·δ for each part."""
        return summed([[c[i].astype(x.dtype) * x[i] for x in self.changes] for i in range(len(c))])


def form(matrix: Array, c: Array) -> Array:
    """cᵀ·matrix·c, written out so that it compiles into its neighbours."""
    return jnp.asarray(sum(c[i] * matrix[i, j] * c[j] for i in range(len(c)) for j in range(len(c))))


class QuadraticModel:
    """m for `gradient`, which is that of the whole objective."""

    def __init__(self, problem: Problem, gradient: Leaves) -> None:
        self.problem, self.gradient = problem, gradient
        self.tangents = [Tangent(part, part.batch) for part in problem.parts]

    def plane(
        self, direction: Leaves, previous: Leaves | None = None, curvature: Array | None = None
    ) -> Plane:
        """The plane of two vectors, or the line of one. `curvature` is previousᵀ·P·previous."""
        problem, basis = self.problem, (direction,) if previous is None else (direction, previous)
        changes = [jnp.stack([t.push(v) for v in basis]) for t in self.tangents]
        roots = [
            jax.vmap(t.whitened)(x).reshape(len(x), -1) for t, x in zip(self.tangents, changes, strict=True)
        ]
        pulled = [] if problem.hessian is None else [problem.penalty_product(direction)]
        products, n = problem.products([*basis, self.gradient, *pulled], basis), len(basis)
        penalty = jnp.zeros((n, n), problem.dtype)
        if pulled:
            penalty = products[-1:] if n == 1 else jnp.array([products[-1], [products[-1, 1], curvature]])
        fishers = [jnp.matmul(x, x.T, precision="highest") for x in roots]
        return Plane(basis, changes, fishers, products[:n], penalty, products[n])

    def output_limit(self, plane: Plane, c: Array) -> Array:
        """The multiple of a step at which it moves some part's outputs by the cap, in root mean square.

        A confidently wrong example has a large gradient and no curvature, so m would trust any step. The cap
        grows with outputs that are large already, or they would take hundreds of steps to change.
        """
        limit = jnp.array(jnp.inf, c.dtype)
        for tangent, change, fisher in zip(
            self.tangents, plane.output_changes(c), plane.fishers, strict=True
        ):
            units, weights = tangent.likelihood.output_units, tangent.batch.weights
            if units == "targets":
                continue
            entries = math.prod(change.shape[1 if weights is None else weights.ndim :])
            if units == "mixed":  # the mean in units of its predicted scale
                total, cap = jnp.maximum(form(fisher, c), 0), jnp.array(POLICY.output_cap, c.dtype)
            else:
                total = weighted_mean(change**2, weights).astype(c.dtype)
                cap = jnp.maximum(POLICY.output_cap, POLICY.spread_cap * tangent.spread)
            limit = jnp.minimum(limit, cap * (total / entries) ** -0.5)
        return limit

    def straightened(self, step: Leaves, changes: list[Array], inverse: Callable[[Leaves], Leaves]) -> Leaves:
        """`step`, bent so that the outputs move as m assumed: geodesic acceleration (Transtrum and Sethna).

        The outputs miss their tangent by e, and the correction −F⁻¹·JᵀH·e takes that back. One that is
        longer than the step itself is no correction, and is dropped.
        """
        pairs = zip(self.tangents, changes, strict=True)
        bend = inverse(summed([t.pull(t.after(step) - t.outputs - change) for t, change in pairs]))
        lengths = self.problem.products([bend, step], [bend, step])
        return [x - jnp.where(lengths[0, 0] < lengths[1, 1], y, 0) for x, y in zip(step, bend, strict=True)]

    def departure(self, step: Leaves, changes: list[Array]) -> Departure:
        """How far the loss after `step` lies above its tangent. It costs a forward pass."""
        total = rounding = jnp.zeros((), self.problem.dtype)
        for part, tangent, change in zip(self.problem.parts, self.tangents, changes, strict=True):
            before, slope = jax.value_and_grad(tangent.loss)(tangent.outputs)
            after = tangent.loss(tangent.after(step))
            total += (after - before - (slope * change).sum()).astype(total.dtype)
            rounding += rounding_of(before, part.examples.eps).astype(total.dtype)
        return Departure(total, rounding)
