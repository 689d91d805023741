"""The rate and momentum of `natural_gradient`, for any direction (Martens and Grosse, 2015, section 7).

A step is δ = c₀·direction + c₁·previous. On that plane the objective is modelled as

    m(δ) = gᵀδ + ½·δᵀ(κ·(F + damping·I) + P)δ,

where F is the batch's exact Fisher, and P the curvature of the penalty and the weight decay. `propose`
minimises m, raises the momentum, and shortens the step to its limits.

The user's gradient need not be the gradient h of `model.loss`. If it is a multiple of h, as when it is summed
or clipped, κ is that multiple. Otherwise κ is 1, and it holds another term. That term's curvature shows only
in hindsight, in how far the previous step went past the minimum, and the next step is shortened to suit.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.branching import when
from natgrad.checks import PyTree
from natgrad.estimation.jacobian import Jacobian, outputs_after
from natgrad.model import weighted_mean
from natgrad.operators.space import Leaves, Space, working_dtype
from natgrad.optimizer.problem import Problem, Solve, summed
from natgrad.sharding import placed_like

_OUTPUT_CAP = 0.5  # the largest root-mean-square change of unitless outputs in one step
_SPREAD_CAP = 0.1  # the same as a share of their spread, where that allows more
_MOMENTUM_COST = 1 / 3  # the share of m's reduction that a raised momentum may give up
_MOMENTUM_RAMP = (30, 90)  # the steps over which that share rises from 0: the first directions change fast
_FITTED = 0.03  # nats: where a step on unitless outputs gains only this much, that share is halved
_MAX_MOMENTUM = 0.9  # that it is raised to
_ALIGNED = 0.9  # the squared cosine from which the user's gradient counts as a multiple of h
_GROWTH = 2.0  # the most by which a shortened step is longer than the last. A rejection undoes it twice
_FIRST_LENGTH = 0.01  # of a step with neither a Fisher nor a previous step to go by, as a share of |θ|


class StepSizeState(NamedTuple):
    previous: tuple[Array, ...]  # the last step, before `learning_rate`
    scale: Array  # the share of m's minimiser that it was allowed, over its κ
    penalty_curvature: Array  # previousᵀ·P·previous without the weight decay, which saves a product with P


class Proposal(NamedTuple):
    """The numbers of a step δ."""

    c: Array  # the rate and the momentum
    norm: Array
    kl: Array  # ½·δᵀFδ
    penalty_curvature: Array
    predicted: Array  # m(δ)
    known: Array  # the objective's change, but for the loss's departure from its tangent
    aligned: Array  # whether the user's gradient is close to a multiple of h
    multiple: Array  # κ
    scale: Array  # the next state's, unless the step is rejected
    shortened_scale: Array  # the next state's, after a rejection that more damping cannot mend


def init(params: PyTree) -> StepSizeState:
    dtype = working_dtype(params)
    previous = placed_like([jnp.zeros(shape, dtype) for shape in Space.of(params).shapes], params)
    return StepSizeState(previous, jnp.ones((), dtype), jnp.zeros((), dtype))


def propose(
    problem: Problem,
    inverse: Solve,
    state: StepSizeState,
    damping: Array,
    *,
    step: Array,
    new_penalty: Array,
    exact: bool,
) -> tuple[Leaves, list[Array], Proposal]:
    """The next step δ, from the direction −inverse(g); J·δ for each part of the loss; and δ's numbers."""
    given, previous = problem.given, problem.restricted(list(state.previous))
    direction = [-x for x in inverse(problem.gradient)]
    plane = _plane(problem, direction, previous, _previous_curvature(problem, state, previous, new_penalty))
    aligned, multiple = _alignment_with_loss(problem)
    hessian = multiple * (plane.fisher + damping * plane.lengths)
    hessian += plane.penalty + problem.weight_decay * plane.lengths

    cost = (
        0.0 if exact else _momentum_cost(problem, step, plane.slope[0] ** 2 / (2 * hessian[0, 0] * multiple))
    )
    best, c = (_minimiser(hessian, plane.slope, given.rate, given.momentum, x) for x in (0.0, cost))

    allowed = limit = jnp.ones((), problem.dtype)
    if given.max_kl is not None:
        limit = jnp.sqrt(2 * given.max_kl / jnp.maximum(_form(plane.fisher, c), jnp.finfo(c.dtype).tiny))
    if given.rate is None:
        limit = jnp.minimum(limit, _output_limit(problem, plane, c, best))
        overshoot = jnp.where(hessian[1, 1] > 0, plane.slope[1] / hessian[1, 1], 0)
        growth = _secant_growth(overshoot * jnp.minimum(state.scale, limit), given.learning_rate)
        allowed = jnp.minimum(1, jnp.where(aligned, _GROWTH, growth) * state.scale * multiple)
    share = jnp.minimum(allowed, limit)
    c *= share
    if any(part.batch.weights is not None for part in problem.fisher.parts):
        c = jnp.where(problem.fisher.has_weight, c, _without_fisher(problem, plane, hessian))
    predicted = (c * plane.slope).sum() + _form(hessian, c) / 2

    point = c
    if exact and given.is_automatic:
        plane, point = _plane(problem, _accelerated(problem, plane, c, inverse)), jnp.ones(1, c.dtype)
    squared, curvature = jnp.maximum(_form(plane.lengths, point), 0), _form(plane.penalty, point)
    proposal = Proposal(
        c=c,
        norm=jnp.sqrt(squared),
        kl=_form(plane.fisher, point) / 2,
        penalty_curvature=curvature,
        predicted=predicted,
        known=(point * plane.slope).sum() + (curvature + problem.weight_decay * squared) / 2,
        aligned=aligned,
        multiple=multiple,
        scale=jnp.where(problem.fisher.has_weight, allowed / multiple, state.scale),
        shortened_scale=share / _GROWTH**2 / multiple,
    )
    return plane.step(point), plane.output_changes(point), proposal


def state_after(step: Leaves, proposal: Proposal, rejected: Array, damping_is_fixed: bool) -> StepSizeState:
    """More damping mends a rejection, unless it is fixed or another term is at fault. Then steps shorten."""
    shorten = rejected & (~proposal.aligned | damping_is_fixed)
    return StepSizeState(
        tuple(jnp.where(rejected, 0, x) for x in step),
        jnp.where(shorten, proposal.shortened_scale, proposal.scale),
        jnp.where(rejected, 0, proposal.penalty_curvature),
    )


def _minimiser(hessian: Array, slope: Array, rate: Array | None, momentum: Array | None, cost: Any) -> Array:
    """The c that minimises slopeᵀc + ½·cᵀ·hessian·c, with each entry that is given held fixed.

    One batch cannot see what momentum gains on the others, so the minimiser has next to none. Where both
    entries are free, momentum therefore rises until the share `cost` of the reduction is lost.
    """
    diagonal = jnp.stack([hessian[0, 0], hessian[1, 1]])
    unit = jnp.where(diagonal > 0, diagonal, jnp.inf) ** -0.5  # 0 for a vector of zeros
    if rate is None and momentum is None:
        cosine, b = hessian[0, 1] * unit[0] * unit[1], slope * unit
        sine2 = 1 - cosine**2
        best = unit[1] * (cosine * b[0] - b[1]) / sine2
        reduction = b[0] ** 2 + (cosine * b[0] - b[1]) ** 2 / sine2  # twice over
        raised = jnp.minimum(best + unit[1] * jnp.sqrt(cost * reduction / sine2), _MAX_MOMENTUM)
        parallel = sine2 <= jnp.finfo(hessian.dtype).eps ** 0.5  # then half of the digits of `best` are lost
        momentum = jnp.where(parallel, 0, jnp.maximum(best, raised))
    if momentum is None:
        assert rate is not None
        momentum = -(slope[1] + hessian[0, 1] * rate) * unit[1] ** 2
    if rate is None:
        rate = -(slope[0] + hessian[0, 1] * momentum) * unit[0] * unit[0]
    return jnp.array([rate, momentum], hessian.dtype)


def _momentum_cost(problem: Problem, step: Array, reduction: Array) -> Array:
    """The share of m's reduction that a raised momentum may give up, given the direction's own `reduction`.

    A classifier that already fits its batches has no noise left to average. Momentum would only drive its
    logits apart, until the Fisher that protects this task from the next one vanished.
    """
    start, end = _MOMENTUM_RAMP
    cost = _MOMENTUM_COST * jnp.clip((step.astype(problem.dtype) - start) / (end - start), 0, 1)
    return cost * jnp.where(reduction > 0, 1 / (1 + _FITTED / reduction), 0) if problem.unitless else cost


def _alignment_with_loss(problem: Problem) -> tuple[Array, Array]:
    # Compiled together with the user's gradient of the same loss, this one costs nothing.
    own = jax.grad(problem.model.loss, allow_int=True)(problem.params, problem.data)
    pair = [problem.grads, problem.restricted(problem.flatten(own))]
    (gg, gh), (_, hh) = problem.products(pair, pair)
    return alignment(gg, gh, hh)


def alignment(gg: Array, gh: Array, hh: Array) -> tuple[Array, Array]:
    """Whether g is close to a positive multiple of h, and κ, from their inner products."""
    aligned = (gh > 0) & (gh / gg * (gh / hh) >= _ALIGNED)
    return aligned | (gg + hh == 0), jnp.where(aligned, gh / hh, 1)


def _secant_growth(overshoot: Array, learning_rate: Array) -> Array:
    """How much longer than the last this step may be, where m lacks the curvature of another term.

    `overshoot` is how much of the previous step this one would take back: 0 if that ended at the minimum, 1
    if it went twice as far. On noisy batches a step of the right length overshoots by learning_rate/2.
    """
    return jnp.minimum((1 + learning_rate / 2) / jnp.maximum(1 + overshoot, 0), _GROWTH)


def _output_limit(problem: Problem, plane: "_Plane", c: Array, best: Array) -> Array:
    """The multiple of the step `c` at which it moves some part's outputs by the cap, in root mean square.

    A confidently wrong example has a large gradient and no curvature, so m would trust any step. Saturated
    outputs would take hundreds of steps to change, so the cap grows with their spread, but only as far as m's
    own minimiser `best` goes. A raised momentum would fill any room, and so spread the outputs further still.
    """
    limit = jnp.array(jnp.inf, c.dtype)
    for i, jacobian in enumerate(problem.jacobians):
        if jacobian.likelihood.output_units == "targets":
            continue
        cap = jnp.array(_OUTPUT_CAP, c.dtype)
        if jacobian.likelihood.output_units != "mixed":
            cap = jnp.maximum(
                cap, jnp.minimum(_SPREAD_CAP * problem.spreads[i], _output_change(jacobian, plane, i, best))
            )
        limit = jnp.minimum(limit, cap / _output_change(jacobian, plane, i, c))
    return limit


def _output_change(jacobian: Jacobian, plane: "_Plane", part: int, c: Array) -> Array:
    """The root mean square of a part's J·δ. A mean with a predicted scale is measured in that scale."""
    change, weights = plane.output_changes(c)[part], jacobian.batch.weights
    if jacobian.likelihood.output_units == "mixed":
        total = jnp.maximum(_form(plane.fishers[part], c), 0)
    else:
        total = weighted_mean(change**2, weights).astype(c.dtype)
    return jnp.sqrt(total / math.prod(change.shape[1 if weights is None else weights.ndim :]))


def _without_fisher(problem: Problem, plane: "_Plane", hessian: Array) -> Array:
    """c where the batch is padding, as the last micro-batch of an accumulated gradient may be."""
    given = problem.given
    if given.rate is not None:
        return jnp.array([given.rate, 0 if given.momentum is None else given.momentum], problem.dtype)
    gradient, params = map(
        problem.norm, (problem.gradient, problem.restricted(problem.flatten(problem.params)))
    )
    direction, previous = jnp.sqrt(jnp.diag(plane.lengths))
    length = length_without_fisher(gradient, previous, plane.slope[1], params)
    rate = jnp.minimum(length / direction, -plane.slope[0] / hessian[0, 0])
    return jnp.array([jnp.where(direction > 0, rate, 0), 0], problem.dtype)


def length_without_fisher(gradient: Array, previous: Array, slope: Array, params: Array) -> Array:
    """That of a step on padding, from the lengths of g, the previous step and θ, and from gᵀ·previous.

    The loss's curvature is then unknown. So the step has the previous one's length, times 2 to the power of
    the cosine between that step and −g: it grows while the objective still falls along it, and then shrinks.
    """
    first = _FIRST_LENGTH * jnp.where(params > 0, params, 1)
    return jnp.where(previous > 0, previous * _GROWTH ** (-slope / gradient / previous), first)


def _accelerated(problem: Problem, plane: "_Plane", c: Array, inverse: Solve) -> Leaves:
    """The step, bent so that the outputs move as m assumed: geodesic acceleration (Transtrum and Sethna).

    The outputs miss their tangent by e, and the correction −F⁻¹·JᵀH·e takes that back. One that is longer
    than the step itself is no correction, and is dropped.
    """
    step, parts = (
        plane.step(c),
        zip(problem.fisher.parts, problem.jacobians, plane.output_changes(c), strict=True),
    )
    bend = inverse(
        summed([j.pull(outputs_after(part, step) - j.outputs - change) for part, j, change in parts])
    )
    lengths = problem.products([bend, step], [bend, step])
    return [x - jnp.where(lengths[0, 0] < lengths[1, 1], y, 0) for x, y in zip(step, bend, strict=True)]


class _Plane(NamedTuple):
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


def _plane(
    problem: Problem, direction: Leaves, previous: Leaves | None = None, curvature: Array | None = None
) -> _Plane:
    """The plane of two vectors, or the line of one. `curvature` is previousᵀ·P·previous."""
    basis = (direction,) if previous is None else (direction, previous)
    changes = [jnp.stack([j.push(v) for v in basis]) for j in problem.jacobians]
    roots = [
        jax.vmap(j.whitened)(x).reshape(len(x), -1) for j, x in zip(problem.jacobians, changes, strict=True)
    ]
    pulled = [] if problem.hessian is None else [problem.penalty_product(direction)]
    products, n = problem.products([*basis, problem.gradient, *pulled], basis), len(basis)
    penalty = jnp.zeros((n, n), problem.dtype)
    if pulled:
        penalty = products[-1:] if n == 1 else jnp.array([products[-1], [products[-1, 1], curvature]])
    fishers = [jnp.matmul(x, x.T, precision="highest") for x in roots]
    return _Plane(basis, changes, fishers, products[:n], penalty, products[n])


def _previous_curvature(
    problem: Problem, state: StepSizeState, previous: Leaves, anew: Array
) -> Array | None:
    """previousᵀ·P·previous, which the last step left unless the penalty has changed since."""
    if problem.hessian is None:
        return None
    return when(
        anew,
        lambda _: problem.products([previous], [problem.penalty_product(previous)])[0, 0],
        state.penalty_curvature,
    )


def _form(matrix: Array, c: Array) -> Array:
    """cᵀ·matrix·c, written out so that it compiles into its neighbours."""
    return jnp.asarray(sum(c[i] * matrix[i, j] * c[j] for i in range(len(c)) for j in range(len(c))))
