"""The step's length and momentum, from a quadratic model of the objective with the batch's exact Fisher."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation.estimators import transposed_root
from natgrad.likelihoods import Gaussian, Laplace
from natgrad.model import Batch, keep, map_rows, output_loss, row_count, weighted_mean
from natgrad.operators.space import Leaves, inner
from natgrad.optimizer.problem import Problem
from natgrad.optimizer.tune import T
from natgrad.tracing.survey import linearize


class Step(NamedTuple):
    """δ = rate·direction + momentum·previous, with what the quadratic model knows about it."""

    delta: Leaves
    rate: Array
    momentum: Array
    change: Array  # J·δ
    kl: Array  # ½·δᵀFδ
    stiffness: Array  # δᵀPδ, for the penalty's curvature P
    known: Array  # the part of the objective's change that is not the loss's curvature
    predicted: Array


class QuadraticModel:
    """m(δ) = gᵀδ + ½·δᵀ(F + P + (weight decay + damping)·I)δ, on the plane of two directions."""

    def __init__(self, problem: Problem, step: Array, thin: bool) -> None:
        self.problem, self.batch = problem, _thinned(problem, step) if thin else problem.batch
        self.function, self.floats = problem.examples.of_floats(
            lambda leaves: problem.model.outputs(problem.space.unflatten(leaves), self.batch)
        )
        self.outputs, self.push = linearize(self.function, self.floats)
        # The outputs of a location family have units, so no change of them is large in itself.
        self.capped = not isinstance(problem.model.likelihood, Gaussian | Laplace)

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
    ) -> Step:
        """Minimise m over whichever of rate and momentum is None, then shorten the step to its limits."""
        problem, weights, dtype = self.problem, self.batch.weights, self.problem.dtype
        basis = (direction, previous)
        changes = [
            keep(self.push({i: v[i].astype(x.dtype) for i, x in self.floats.items()}), weights) for v in basis
        ]
        roots = [[transposed_root(problem.model.likelihood, self.outputs, weights, x)] for x in changes]
        count = len(self.outputs) if weights is None else weights.sum()
        fisher, lengths = (_gram(roots) / count).astype(dtype), _gram(basis)
        cross = [inner(problem.penalty_product(direction), v) for v in basis]
        penalty = jnp.array([cross, [cross[1], previous_stiffness]])
        hessian = fisher + penalty + (problem.weight_decay + damping) * lengths
        slope = jnp.array([inner(gradient, v) for v in basis])
        c = _minimiser(hessian, slope, rate, momentum)

        limits = [jnp.ones((), dtype)]
        if rate is None and self.capped:
            # A confidently wrong example has a large gradient and no curvature, so m would trust any step.
            squares = (c[0] * changes[0] + c[1] * changes[1]) ** 2
            mean = weighted_mean(squares, weights) / math.prod(
                squares.shape[1 if weights is None else weights.ndim :]
            )
            limits.append(T.cap * mean.astype(dtype) ** -0.5)
        if max_kl is not None:
            limits.append(jnp.sqrt(2 * max_kl / jnp.maximum(c @ fisher @ c, jnp.finfo(dtype).tiny)))
        c *= jnp.array(limits).min()
        return Step(
            delta=[c[0] * x + c[1] * y for x, y in zip(*basis, strict=True)],
            rate=c[0],
            momentum=c[1],
            change=(c[0] * changes[0] + c[1] * changes[1]).astype(self.outputs.dtype),
            kl=c @ fisher @ c / 2,
            stiffness=c @ penalty @ c,
            known=c @ slope + c @ (penalty + problem.weight_decay * lengths) @ c / 2,
            predicted=c @ slope + c @ hessian @ c / 2,
        )

    def reduction_ratio(self, step: Step) -> tuple[Array, Array]:
        """The objective's actual change over the predicted one, and whether rounding lets it mean anything.

        Only the loss's departure from its tangent is measured. So whatever else the user's gradient holds
        (weight decay, other micro-batches) counts as a linear term.
        """

        def loss(outputs: Array) -> Array:
            return output_loss(self.problem.model.likelihood, outputs, self.batch)

        before, slope = jax.value_and_grad(loss)(self.outputs)
        after = loss(self.function({i: (x + step.delta[i]).astype(x.dtype) for i, x in self.floats.items()}))
        actual = (after - before - (slope * step.change).sum()).astype(self.problem.dtype) + step.known
        rounding = max(16 * float(jnp.finfo(before.dtype).eps), self.problem.examples.eps / 16) * jnp.abs(
            before
        )
        measurable = (step.predicted < 0) & ~((jnp.abs(actual) <= rounding) & (-step.predicted <= rounding))
        return jnp.nan_to_num(actual / step.predicted, nan=-1.0).clip(-1e3, 1e3), measurable


def _gram(vectors: tuple[Leaves, Leaves] | list[Leaves]) -> Array:
    x, y = vectors
    cross = inner(x, y)
    return jnp.array([[inner(x, x), cross], [cross, inner(y, y)]])


def _minimiser(hessian: Array, slope: Array, rate: Array | None, momentum: Array | None) -> Array:
    """The c that minimises slopeᵀc + ½·cᵀ·hessian·c, with each entry that is given held fixed."""
    scale = jnp.where(jnp.diag(hessian) > 0, jnp.diag(hessian), jnp.inf) ** -0.5
    if rate is None and momentum is None:
        cosine, b = hessian[0, 1] * scale[0] * scale[1], slope * scale
        independent = 1 - cosine**2 > jnp.finfo(hessian.dtype).eps ** 0.5
        momentum = T.mom * jnp.where(independent, scale[1] * (cosine * b[0] - b[1]) / (1 - cosine**2), 0)
    if momentum is None:
        momentum = -(slope[1] + hessian[0, 1] * rate) * scale[1] ** 2
    if rate is None:
        rate = -(slope[0] + hessian[0, 1] * momentum) * scale[0] * scale[0]
    return jnp.array([rate, momentum], hessian.dtype)


def _thinned(problem: Problem, step: Array) -> Batch:
    """Every k-th row of the batch, from an offset that moves with the step."""
    batch, n = problem.batch, row_count(problem.batch)
    k = T.part
    if k == 1 or n % k or batch.weights is not None or not problem.separate:
        return batch
    return map_rows(lambda x: x.reshape(n // k, k, *x.shape[1:])[:, step % k], batch)
