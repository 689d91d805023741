"""The implicit step on a penalty. An explicit one diverges once rate·λ·F exceeds 2."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad import ewc
from natgrad.checks import PyTree, guard, is_float, require_scalar
from natgrad.operators import Diagonal
from natgrad.operators.base import precise
from natgrad.operators.kronecker import BlockDiagonal
from natgrad.operators.space import Leaves, Space, inner


def proximal(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Move from θ + update to argmin |x − θ − update|² / (2·learning_rate) + penalty(x).

    It is stable at any strength. Chain it after the optimizer, with the same rate, and pass `penalty=` to
    `update`. Leave the penalty out of the loss.
    """
    if not callable(learning_rate):
        require_scalar("learning_rate", learning_rate)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, penalty: Any = None, **others: Any
    ) -> Any:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        state = optax.ScaleByScheduleState(optax.safe_increment(state.count))
        if penalty is None:
            return updates, state
        if params is None:
            raise ValueError(
                "proximal needs the parameters: tx.update(grads, state, params, penalty=penalty)."
            )
        space = Space.of(params)
        moved = space.unflatten(list(map(jnp.add, space.flatten(params), space.flatten(updates))))
        pull = guard(*_pull(ewc.require_penalty(penalty), moved, rate))
        leaves, treedef = jax.tree.flatten(updates)
        leaves = [
            (u - x).astype(jnp.result_type(u)) if is_float(u) else u
            for u, x in zip(leaves, pull, strict=True)
        ]
        return jax.tree.unflatten(treedef, leaves), state

    return optax.GradientTransformationExtraArgs(
        lambda _: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), update
    )


@jax.jit
@precise
def _pull(penalty: ewc.Penalty, params: PyTree, rate: Any) -> tuple[Leaves, dict[str, Array]]:
    """(I + rate·H)⁻¹·rate·∇penalty, for the penalty's Hessian H."""
    term, *more = penalty.terms
    if not more and isinstance(term.fisher, BlockDiagonal):
        # In the eigenbasis, where the rounding of a huge gradient cannot leak into the free directions.
        stiffness, offset = rate * term.strength, jax.tree.leaves(term._offset(params))
        return term.fisher._function(lambda x: 1 / (1 + 1 / (stiffness * x)), offset), {}
    hessian, force = rate * ewc.curvature(penalty), [rate * x for x in ewc.gradient(penalty, params)]
    if isinstance(hessian, Diagonal):
        return hessian._solve(force, 1.0)
    # Elsewhere that leak is bounded by damping no less than the rounding error of H.
    largest = jnp.array([jnp.abs(x).max(initial=0) for x in force]).max()
    unit = [x / jnp.where(largest == 0, 1, largest) for x in force]
    norm = inner(unit, hessian._matvec(unit)) / jnp.maximum(inner(unit, unit), 1)
    return hessian._solve(force, jnp.maximum(1, 100 * jnp.finfo(norm.dtype).eps * norm))
