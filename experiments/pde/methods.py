"""The methods. Each gives a first state, and a step `(params, state, points, progress) -> (params, state)`.

`progress` is the share of the time that has been spent. Every method minimises the sum of the terms' mean
squared residuals, and the peers multiply that of each term but "inside" by `Setting.edge_weight`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_factor, cho_solve

import natgrad
from experiments.pde.problems import Points, Problem
from experiments.pde.soap import soap

FIRST_ORDER_STEPS = 50  # in one call
ADAM_SHARE = 0.2  # of the time, before L-BFGS takes over
WARM_UP = 0.02


class Setting(NamedTuple):
    """What is tuned. The numbers are traced, so one compiled step serves them all."""

    rate: float = 1.0
    edge_weight: float = 1.0


class Method(NamedTuple):
    init: Callable[[Any, Points], Any]
    step: Callable[[Any, Any, Points, Array, Setting], tuple[Any, Any]]
    steps: int  # of the optimizer, in one call of `step`
    period: int  # calls of `step` between new points


def residual_vector(problem: Problem, params: Any, points: Points, setting: Setting) -> Array:
    return jnp.concatenate(
        [_weight(name, x, setting) * problem.residuals(name, params, x).ravel() for name, x in points.items()]
    )


def _weight(name: str, points: Array, setting: Setting) -> Any:
    return ((1.0 if name == "inside" else setting.edge_weight) / len(points)) ** 0.5


def _loss(problem: Problem, points: Points, setting: Setting) -> Callable[[Any], Array]:
    return lambda params: jnp.sum(residual_vector(problem, params, points, setting) ** 2) / 2


def natural_gradient(problem: Problem, *, balance: bool = True) -> Method:
    def optimizer(batch: Any) -> optax.GradientTransformationExtraArgs:
        return natgrad.natural_gradient(problem.model, batch, structure="dense", balance=balance)

    def step(params: Any, state: Any, points: Points, progress: Array, setting: Setting) -> tuple[Any, Any]:
        batch = problem.batch(params, points)
        grads = jax.grad(problem.model.loss)(params, batch)
        updates, state = optimizer(batch).update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return Method(lambda params, points: optimizer(problem.batch(params, points)).init(params), step, 1, 5)


def loop(problem: Problem) -> Method:
    """Levenberg–Marquardt as one would write it by hand, with Cholesky and geodesic acceleration."""

    def step(
        params: Any, damping: Array, points: Points, progress: Array, setting: Setting
    ) -> tuple[Any, Any]:
        theta, unravel = ravel_pytree(params)

        def residuals(theta: Array) -> Array:
            return residual_vector(problem, unravel(theta), points, setting)

        def rows(name: str, x: Array) -> Array:
            one = jax.jacrev(lambda params, point: problem.residuals(name, params, point[None]).ravel())
            leaves = jax.tree.leaves(jax.vmap(one, (None, 0))(params, x))
            return _weight(name, x, setting) * jnp.hstack(
                [g.reshape(len(x) * g.shape[1], -1) for g in leaves]
            )

        r, jacobian = residuals(theta), jnp.vstack([rows(name, x) for name, x in points.items()])
        wide = len(r) < len(theta)
        short = jacobian if wide else jax.lax.optimization_barrier(jacobian.T)  # the faster layout
        gram = short @ short.T

        def attempt(carry: tuple) -> tuple:
            tries, damping, _, _ = carry
            factor = cho_factor(gram + damping * jnp.eye(len(gram), dtype=gram.dtype))

            def solve(r: Array) -> Array:
                return cho_solve(factor, r) @ short if wide else cho_solve(factor, short @ r)

            velocity = -solve(r)
            linear = r + (short @ velocity if wide else velocity @ short)
            bend = -solve(residuals(theta + velocity) - linear)
            moved = theta + velocity + jnp.where(bend @ bend < velocity @ velocity, bend, 0)
            after = residuals(moved)
            ratio = jnp.nan_to_num((r @ r - after @ after) / jnp.abs(r @ r - linear @ linear), nan=-1.0)
            change = jnp.select([ratio > 0.75, ratio > 0.25, ratio > 0], [1 / 3, 1.0, 2.0], 4.0)
            return tries + 1, (damping * change).clip(1e-18, 1e10), moved, ratio > 0

        start = 0, damping, theta, False
        _, damping, moved, good = jax.lax.while_loop(lambda c: ~c[3] & (c[0] < 10), attempt, start)
        return unravel(jnp.where(good, moved, theta)), damping

    return Method(lambda params, points: jnp.ones((), points["inside"].dtype), step, 1, 5)


def optimistix(problem: Problem) -> Method:
    """Its `LevenbergMarquardt`, with Cholesky as in the loop. It does not know that the rows are separate."""
    import equinox  # these three are needed for no other method
    import lineax
    import optimistix as optx

    solver = optx.LevenbergMarquardt(rtol=0.0, atol=0.0, linear_solver=lineax.Normal(lineax.Cholesky()))

    def step(params: Any, size: Array, points: Points, progress: Array, setting: Setting) -> tuple[Any, Any]:
        """New points need a new state, which takes over the size of the trust region."""
        theta, unravel = ravel_pytree(params)

        def residuals(theta: Array, _: None) -> tuple[Array, None]:
            return residual_vector(problem, unravel(theta), points, setting), None

        shapes, rest = jax.eval_shape(residuals, theta, None), (None, {"jac": "fwd"})
        state = solver.init(residuals, theta, *rest, *shapes, frozenset())
        state = equinox.tree_at(lambda state: state.search_state.step_size, state, size)
        arrays, static = equinox.partition(state, equinox.is_array)

        def once(_: Array, carry: Any) -> Any:
            theta, state, _ = solver.step(
                residuals, carry[0], *rest, equinox.combine(carry[1], static), frozenset()
            )
            return theta, equinox.filter(state, equinox.is_array)

        theta, state = jax.lax.fori_loop(0, 5, once, (theta, arrays))
        return unravel(theta), state.search_state.step_size

    return Method(lambda params, points: jnp.ones((), points["inside"].dtype), step, 5, 1)


def _first_order(problem: Problem, scaler: optax.GradientTransformation) -> Method:
    """The rate warms up, and then falls linearly to zero at the end of the time."""

    def step(params: Any, state: Any, points: Points, progress: Array, setting: Setting) -> tuple[Any, Any]:
        rate = setting.rate * jnp.minimum(0.1 + progress / WARM_UP, (1 - progress).clip(0, 1))

        def once(_: Array, carry: Any) -> Any:
            direction, state = scaler.update(jax.grad(_loss(problem, points, setting))(carry[0]), carry[1])
            return optax.tree.add_scale(carry[0], -rate, direction), state

        return jax.lax.fori_loop(0, FIRST_ORDER_STEPS, once, (params, state))

    return Method(lambda params, points: scaler.init(params), step, FIRST_ORDER_STEPS, 1)


def adam(problem: Problem) -> Method:
    return _first_order(problem, optax.scale_by_adam())


def soap_method(problem: Problem) -> Method:
    return _first_order(problem, soap())


def adam_then_lbfgs(problem: Problem) -> Method:
    """L-BFGS keeps its memory across new points, but takes no difference of gradients across them."""
    first, second = adam(problem), optax.lbfgs(memory_size=50)

    def quasi_newton(params: Any, states: Any, points: Points, progress: Array, setting: Setting) -> Any:
        theta, unravel = ravel_pytree(params)

        def loss(theta: Array) -> Array:
            return _loss(problem, points, setting)(unravel(theta))

        def once(_: Array, carry: Any) -> Any:
            theta, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(theta, state=state)
            update, state = second.update(grad, state, theta, value=value, grad=grad, value_fn=loss)
            return theta + update, state

        memory, scale, search = states[1]
        state = (
            memory._replace(params=theta),
            scale,
            search._replace(value=jnp.full_like(search.value, jnp.inf)),
        )
        theta, state = jax.lax.fori_loop(0, FIRST_ORDER_STEPS, once, (theta, state))
        return unravel(theta), (states[0], state)

    def warm_start(params: Any, states: Any, points: Points, progress: Array, setting: Setting) -> Any:
        params, state = first.step(params, states[0], points, progress / ADAM_SHARE, setting)
        return params, (state, states[1])

    def step(params: Any, states: Any, points: Points, progress: Array, setting: Setting) -> tuple[Any, Any]:
        return jax.lax.cond(
            progress < ADAM_SHARE, warm_start, quasi_newton, params, states, points, progress, setting
        )

    def init(params: Any, points: Points) -> Any:
        return first.init(params, points), second.init(ravel_pytree(params)[0])

    return Method(init, step, FIRST_ORDER_STEPS, 4)


METHODS: dict[str, Callable[[Problem], Method]] = {
    "natgrad": natural_gradient,
    "loop": loop,
    "optimistix": optimistix,
    "soap": soap_method,
    "lbfgs": adam_then_lbfgs,
    "adam": adam,
}
