"""The step's length and momentum, from a quadratic model of the objective with the batch's exact Fisher."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation.in_step import TracedPart
from natgrad.model import Batch, map_rows, row_count, weighted_mean
from natgrad.operators.space import Leaves, inner
from natgrad.optimizer.problem import LARGE_BATCH, Problem
from natgrad.optimizer.tangent import Tangent, summed

_OUTPUT_CAP = 0.5  # on the root-mean-square change of the outputs
_MAX_MOMENTUM = 0.9
# The products take a quarter of the batch, where that is worth it and leaves enough terms.
_THINNING, _MIN_ROWS = 4, 16


class Step(NamedTuple):
    """δ = rate·direction + momentum·previous, with what the quadratic model knows about it."""

    delta: Leaves
    rate: Array
    momentum: Array
    changes: list[Array]  # J·δ, for each part
    kl: Array  # ½·δᵀFδ
    norm: Array
    stiffness: Array  # δᵀPδ, for the penalty's curvature P
    known: Array  # the part of the objective's change that is not the loss's curvature
    predicted: Array


class QuadraticModel:
    """m(δ) = gᵀδ + ½·δᵀ(F + P + (weight decay + damping)·I)δ, on the plane of two directions."""

    def __init__(self, problem: Problem, step: Array, exact: bool) -> None:
        self.problem = problem
        self.tangents = [
            Tangent(part, _thinned(problem, part, step) if problem.capped and not exact else part.batch)
            for part in problem.parts
        ]
        ramp = jnp.clip((step - 30) / 60, 0, 1).astype(problem.dtype)
        self.sacrifice = 0.0 if exact else jnp.where(problem.bold, ramp / 2, 0)

    def step(
        self,
        gradient: Leaves,
        direction: Leaves,
        previous: Leaves,
        previous_stiffness: Array,
        damping: Array,
        *,
        rate: Array | None,
        momentum: Array | None,
        max_kl: Array | None,
        reach: Array,
    ) -> Step:
        """Minimise m over whichever of rate and momentum is None, then shorten the step to its limits."""
        problem, dtype = self.problem, self.problem.dtype
        basis = (direction, previous)
        changes = [[t.push(v) for v in basis] for t in self.tangents]
        fishers = [_gram([[t.whitened(x)] for x in xs]) for t, xs in zip(self.tangents, changes, strict=True)]
        fisher = sum(fishers[1:], fishers[0])
        pulled = [] if problem.hessian is None else [problem.penalty_product(direction)]
        products = _gram([problem.packed(v) for v in (*basis, gradient, *pulled)])
        lengths, slope = products[:2, :2], products[2, :2]
        penalty = (
            jnp.array([products[3, :2], [products[3, 1], previous_stiffness]])
            if pulled
            else jnp.zeros_like(lengths)
        )
        hessian = fisher + penalty + (problem.weight_decay + damping) * lengths
        c = _coefficients(hessian, slope, rate, momentum, self.sacrifice)

        limits = [jnp.ones((), dtype)]
        for tangent, (first, second), own in zip(self.tangents, changes, fishers, strict=True):
            units, weights = tangent.likelihood.output_units, tangent.batch.weights
            if rate is not None or units == "targets":
                continue
            # A confidently wrong example has a large gradient and no curvature, so m would trust any step.
            squares = (c[0] * first + c[1] * second) ** 2
            total = weighted_mean(squares, weights).astype(dtype)
            if units == "mixed":
                total = jnp.maximum(c @ own @ c, 0)  # the mean in units of its predicted scale
            entries = math.prod(squares.shape[1 if weights is None else weights.ndim :])
            limits.append(_OUTPUT_CAP * (total / entries) ** -0.5)
        if max_kl is not None:
            limits.append(jnp.sqrt(2 * max_kl / jnp.maximum(c @ fisher @ c, jnp.finfo(dtype).tiny)))
        c *= reach * jnp.array(limits).min()
        return Step(
            delta=[c[0] * x + c[1] * y for x, y in zip(*basis, strict=True)],
            rate=c[0],
            momentum=c[1],
            changes=[(c[0] * x + c[1] * y).astype(x.dtype) for x, y in changes],
            kl=c @ fisher @ c / 2,
            norm=jnp.sqrt(jnp.maximum(c @ lengths @ c, 0)),
            stiffness=c @ penalty @ c,
            known=c @ slope + c @ (penalty + problem.weight_decay * lengths) @ c / 2,
            predicted=c @ slope + c @ hessian @ c / 2,
        )

    def straightened(self, step: Step, gradient: Leaves, inverse: Callable[[Leaves], Leaves]) -> Step:
        """`step`, bent so that the outputs move as m assumed: geodesic acceleration (Transtrum and Sethna).

        The outputs miss their tangent by e, and the correction −F⁻¹·JᵀH·e takes that back. One that is
        longer than the step itself is no correction, and is dropped.
        """
        problem, pairs = self.problem, zip(self.tangents, step.changes, strict=True)
        bend = inverse(summed([t.pull(t.after(step.delta) - t.outputs - change) for t, change in pairs]))
        small = inner(problem.packed(bend), problem.packed(bend)) < step.norm**2
        delta = [x - jnp.where(small, y, 0) for x, y in zip(step.delta, bend, strict=True)]
        zero, one = jnp.zeros_like(step.rate), jnp.ones_like(step.rate)
        bent = self.step(gradient, delta, delta, zero, zero, rate=one, momentum=zero, max_kl=None, reach=one)
        return bent._replace(rate=step.rate, momentum=step.momentum, predicted=step.predicted)

    def reduction_ratio(self, step: Step) -> tuple[Array, Array]:
        """The objective's actual change over the predicted one, and whether a fall was predicted.

        Only the loss's departure from its tangent is measured. So whatever else the user's gradient holds
        (weight decay, other micro-batches) counts as a linear term. A step too small for rounding to show
        counts as a success, or a high damping would keep every later step as small.
        """
        actual, rounding = step.known, jnp.zeros_like(step.known)
        for part, tangent, change in zip(self.problem.parts, self.tangents, step.changes, strict=True):
            before, slope = jax.value_and_grad(tangent.loss)(tangent.outputs)
            after = tangent.loss(tangent.after(step.delta))
            actual += (after - before - (slope * change).sum()).astype(actual.dtype)
            rounding += max(16 * float(jnp.finfo(before.dtype).eps), part.examples.eps / 16) * jnp.abs(before)
        hidden = jnp.maximum(jnp.abs(actual), -step.predicted) <= rounding
        ratio = jnp.nan_to_num(actual / step.predicted, nan=-1.0).clip(-1e3, 1e3)
        return jnp.where(hidden & jnp.isfinite(rounding), 1, ratio), step.predicted < 0


def _gram(vectors: list[Leaves]) -> Array:
    """The inner products of each vector with the first two."""
    firsts, seconds = ([inner(v, other) for v in vectors[i:]] for i, other in enumerate(vectors[:2]))
    return jnp.array([firsts, [firsts[1], *seconds]]).T


def _coefficients(hessian: Array, slope: Array, rate: Any, momentum: Any, sacrifice: Array | float) -> Array:
    """The c that minimises slopeᵀc + ½·cᵀ·hessian·c, with each entry that is given held fixed.

    One batch cannot see what momentum gains on the others, so the minimiser has next to none. Where both
    entries are free, momentum therefore rises until the share `sacrifice` of the reduction is lost.
    """
    scale = jnp.where(jnp.diag(hessian) > 0, jnp.diag(hessian), jnp.inf) ** -0.5
    if rate is None and momentum is None:
        cosine, b = hessian[0, 1] * scale[0] * scale[1], slope * scale
        sine2 = 1 - cosine**2
        best = scale[1] * (cosine * b[0] - b[1]) / sine2
        reduction = b[0] ** 2 + (cosine * b[0] - b[1]) ** 2 / sine2  # twice over
        raised = jnp.minimum(best + scale[1] * jnp.sqrt(sacrifice * reduction / sine2), _MAX_MOMENTUM)
        momentum = jnp.where(sine2 > jnp.finfo(hessian.dtype).eps ** 0.5, jnp.maximum(best, raised), 0)
    if momentum is None:
        momentum = -(slope[1] + hessian[0, 1] * rate) * scale[1] ** 2
    if rate is None:
        rate = -(slope[0] + hessian[0, 1] * momentum) * scale[0] * scale[0]
    return jnp.array([rate, momentum], hessian.dtype)


def _thinned(problem: Problem, part: TracedPart, step: Array) -> Batch:
    """Every k-th row of the batch, from an offset that moves with the step."""
    batch, n, k = part.batch, row_count(part.batch), _THINNING
    large = max(n, math.prod(part.outputs.shape[:-1])) >= LARGE_BATCH and n >= _MIN_ROWS and problem.large
    if not (large and part.separate and n % k == 0):
        return batch
    offset = step % k
    if batch.weights is not None:  # pass over any part that holds only padding
        totals = jnp.moveaxis(batch.weights.reshape(n // k, k, -1), 1, 0).reshape(k, -1).sum(1)
        offset = jnp.where(2 * k * totals[offset] >= totals.sum(), offset, totals.argmax())
    return map_rows(lambda x: x.reshape(n // k, k, *x.shape[1:])[:, offset], batch)
