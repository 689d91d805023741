"""The step of `natural_gradient` on a least-squares loss ½·|r|², under an exact structure.

With A the Jacobian of r at θ, the step δ solves

    Aᵀ·r(θ + δ) + damping·δ = 0.

Were r linear, that would be the Levenberg–Marquardt step. It is found in rounds of

    δ ← δ − (AᵀA + damping·I)⁻¹·(Aᵀ·r(θ + δ) + damping·δ),

from δ = 0. The first round gives that step, the second its geodesic acceleration, and the later ones follow
the bend of r further still. A round costs a forward pass and a solve, which is little beside forming AᵀA, and
lets the damping fall much lower. A step that fails is tried again with more damping, and the same A.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve

from natgrad.operators.pytrees import precise
from natgrad.operators.space import ravel
from natgrad.optimizer import gram, step_size
from natgrad.optimizer.damping import MAX_RATIO
from natgrad.optimizer.problem import Problem
from natgrad.optimizer.residuals import Residuals, in_float64

_FIRST_DAMPING = 0.01  # as a share of F's trace
_MAX_TRIES = 8  # dampings in one update
_MAX_ROUNDS = 12  # at one damping
_SETTLED = 0.02  # the rounds stop when they gain, or could gain, less than this share of the reduction
_DIVERGED = 10.0  # or when |r|² has grown this many times
_MIXING_RIDGE = 1e-10  # keeps the mixing of rounds defined when their corrections are parallel
_ROUNDING_MARGIN = 4  # in rounding errors
_MAX_JACOBIAN = 2**33  # entries that are computed. Past this, conjugate gradients take a step sooner


def is_affordable(rows: int, parameters: int) -> bool:
    return rows * parameters <= _MAX_JACOBIAN and gram.has_room(rows, parameters)


class LeastSquaresState(NamedTuple):
    previous: Array  # the last step, flat
    other_slope: Array  # of another term in the user's gradient, along that step and before it
    other_curvature: Array  # the estimate of that term's curvature


def init(problem: Problem) -> LeastSquaresState:
    return LeastSquaresState(*(jnp.zeros(shape, problem.dtype) for shape in (problem.space.size, (), ())))


class Outcome(NamedTuple):
    """An update. Its step is the state's `previous`, which holds `learning_rate`, and is 0 if it failed."""

    state: LeastSquaresState
    damping: Array  # for the next step
    ratio: Array  # the objective's actual reduction over the predicted one. At 0 or below the step failed
    kl: Array
    finite: Array


class _OtherTerm(NamedTuple):
    """slopeᵀx + curvature/2·|x|², a term of the objective beside ½·|r|²."""

    slope: Array
    curvature: Array


class _Attempt(NamedTuple):
    damping: Array
    x: Array  # the step is Ω·x
    ratio: Array
    rounds: Array


@precise
def step(
    problem: Problem, state: LeastSquaresState, damping: Array, batches: Array, *, balance: bool
) -> Outcome:
    """The next step, at `damping` or as much more as it needs. So many `batches` came before."""
    residuals = Residuals(problem, batches, balance=balance)
    with in_float64() as dtype:
        trace, equations = residuals.trace, residuals.equations
        unknown, other = _other_terms(problem, residuals, state)
        rate = problem.given.learning_rate.astype(dtype)
        least = equations.least_damping(trace).clip(float(jnp.finfo(problem.dtype).tiny))
        first = jnp.maximum(jnp.where(batches == 0, _FIRST_DAMPING * trace, damping.astype(dtype)), least)

        def again(carry: tuple[Array, _Attempt]) -> tuple[Array, _Attempt]:
            tries, last = carry
            # A damping below the Gram matrix's rounding has had no effect.
            felt = jnp.maximum(last.damping, jnp.finfo(dtype).eps * trace / len(equations.gram))
            return tries + 1, _attempt(residuals, other, jnp.where(tries > 0, 4 * felt, first), rate)

        none = _Attempt(first, jnp.zeros_like(other.slope), jnp.zeros_like(first), jnp.int32(0))
        finite = jnp.isfinite(residuals.rounding + other.slope @ other.slope)
        _, last = jax.lax.while_loop(
            lambda carry: finite & (carry[1].ratio <= 0) & (carry[0] < _MAX_TRIES),
            again,
            (jnp.int32(0), none),
        )
        x = jnp.where(last.ratio > 0, last.x, 0)
        change = equations.push(x)
        following = jnp.minimum(_next_damping(last), trace / float(jnp.finfo(problem.dtype).eps))

        def narrow(*values: Array) -> list[Array]:
            return [value.astype(problem.dtype) for value in values]

        state = LeastSquaresState(residuals.sketch.expand(x), *narrow(unknown.slope @ x, unknown.curvature))
        damping, ratio, kl = narrow(jnp.where(trace > 0, following, first), last.ratio, change @ change / 2)
    return Outcome(state, damping, ratio, kl, finite)


def _next_damping(last: _Attempt) -> Array:
    """Levenberg and Marquardt's rule, which hurries while r is as good as linear."""
    good, poor = last.ratio > 0.75, last.ratio < 0.25
    divisor = jnp.where(good, jnp.where(last.rounds == 1, 10, 3), jnp.where(poor, 0.5, 1))
    return last.damping / divisor.astype(last.damping.dtype)


class _Rounds(NamedTuple):
    done: Array
    going: Array
    z: Array  # the unknown of the normal equations
    r: Array  # the residuals there, less the share that is to stay
    history: Array  # for each round: the defect, the correction, and z after that correction
    predicted: Array  # the objective's change, were r linear
    best: Array  # the x that has lowered the objective most
    change: Array  # by how much


def _attempt(residuals: Residuals, other: _OtherTerm, damping: Array, rate: Array) -> _Attempt:
    """The best step that the rounds find at one damping.

    It aims to remove only the share `rate` of r. To shorten δ afterwards would spoil its bend.
    """
    equations, start, slope = residuals.equations, rate * residuals.start, rate * other.slope
    shift, squares = damping + other.curvature, start @ start
    solve = equations.factorised(shift)
    noise = _ROUNDING_MARGIN * residuals.rounding * jnp.sqrt(squares / len(start))  # in ½·|r|²

    def another(old: _Rounds) -> _Rounds:
        defect = equations.defect(old.z, old.r, slope, shift)
        correction = solve(defect)
        entry = jnp.stack([defect, correction, old.z - correction])
        history = jax.lax.dynamic_update_index_in_dim(old.history, entry, old.done, 0)
        z = _mixed(history, old.done)
        x = equations.point(z, slope, shift)
        r = residuals(x) - (1 - rate) * residuals.start

        change = (r - start) @ (r + start) / 2 + slope @ x + other.curvature * (x @ x) / 2
        linear = ((rate * residuals.gradient + slope) @ x - damping * (x @ x)) / 2
        predicted = jnp.where(old.done == 0, linear, old.predicted)
        better = change < old.change
        settled = jnp.minimum(old.change - change, change - predicted) < -_SETTLED * change
        diverged = ~(2 * (change - jnp.maximum(old.change, 0)) < _DIVERGED * squares)
        going = jnp.where(better, ~(settled & (change < 0)), ~diverged) & (-predicted > noise)
        best, change = jnp.where(better, x, old.best), jnp.where(better, change, old.change)
        return _Rounds(old.done + 1, going, z, r, history, predicted, best, change)

    z, never = jnp.zeros(len(equations.gram), start.dtype), jnp.full_like(damping, jnp.inf)
    r, history = equations.linear_at_zero(start, slope, shift), jnp.zeros((_MAX_ROUNDS, 3, len(z)), z.dtype)
    first = _Rounds(jnp.int32(0), jnp.array(True), z, r, history, never, jnp.zeros_like(slope), never)
    last = jax.lax.while_loop(lambda rounds: rounds.going & (rounds.done < _MAX_ROUNDS), another, first)

    # A step too small to show above rounding counts as a success, or the damping could only rise.
    hidden = jnp.maximum(jnp.abs(last.change), jnp.abs(last.predicted)) <= noise
    ratio = jnp.where((last.predicted < 0) & (last.change < never), last.change / last.predicted, -1)
    return _Attempt(damping, last.best, jnp.where(hidden, 1, ratio.clip(-MAX_RATIO, MAX_RATIO)), last.done)


def _mixed(history: Array, latest: Array) -> Array:
    """Anderson's acceleration: the rounds' results, mixed so that their corrections cancel best.

    The first round is left out, as its correction is the whole step.
    """
    defects, corrections, results = history.swapaxes(0, 1)
    rounds, products = jnp.arange(len(history), dtype=latest.dtype), corrections @ defects.T
    used = (rounds > 0) & (products.diagonal() > 0)
    scale = jnp.where(used, products.diagonal() ** -0.5, 0)
    cosines = scale[:, None] * products * scale[None]
    ridge = _MIXING_RIDGE * jnp.eye(len(rounds), dtype=scale.dtype)
    weights = scale * cho_solve(cho_factor(cosines + ridge), scale)
    mixed = weights @ results / weights.sum()
    return jnp.where(jnp.isfinite(mixed), mixed, results[latest])


def _other_terms(problem: Problem, residuals: Residuals, state: LeastSquaresState) -> tuple[_OtherTerm, ...]:
    """What the user's gradient holds beside a multiple of the loss's; and that with the weight decay.

    Such a term's curvature shows in how its slope has changed along the last step. Under `balance` it keeps
    its weight beside the loss's largest part.
    """
    own, dtype = residuals.loss_gradient, residuals.dtype
    given, last = residuals.unit * residuals.reduced(ravel(problem.grads)), residuals.reduced(state.previous)
    _, multiple = step_size.alignment(given @ given, given @ own, own @ own)
    slope = given / multiple - own
    margins = residuals.equations.column_squares() * (_ROUNDING_MARGIN * residuals.rounding) ** 2
    slope = jnp.where(slope**2 <= margins, 0, slope)  # what differs by rounding is no term
    last /= residuals.sketch.folds  # the coordinates of the last step's projection
    secant = (slope @ last - state.other_slope.astype(dtype)) / (last @ last)
    curvature = jnp.maximum(jnp.nan_to_num(secant, posinf=0), state.other_curvature.astype(dtype) / 2)
    if any(part.batch.weights is not None for part in problem.fisher.parts):
        steep, moved, size = (jnp.sqrt(v @ v).astype(dtype) for v in (slope, last, residuals.params))
        length = step_size.length_without_fisher(steep, moved, slope @ last, size)
        curvature = jnp.where(problem.fisher.has_weight, curvature, steep / length)
    curvature = jnp.where(slope @ slope > 0, curvature, 0)
    unknown = _OtherTerm(slope, curvature)
    if problem.given.weight_decay is None:
        return unknown, unknown
    decay = residuals.unit * problem.weight_decay.astype(dtype) / multiple
    slope += decay * residuals.reduced(residuals.params)
    return unknown, _OtherTerm(slope, curvature + decay * residuals.sketch.folds)
