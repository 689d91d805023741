"""The implicit step on a penalty. An explicit one diverges once rate·λ·F exceeds 2."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from natgrad import ewc
from natgrad.checks import PyTree, all_finite, is_float, known, require_scalar
from natgrad.operators import Diagonal
from natgrad.operators.base import precise
from natgrad.operators.kronecker import BlockDiagonal
from natgrad.operators.space import Leaves, Space, inner

_UNSOLVED = (
    "The proximal step did not converge: the penalty is not finite, or too ill-conditioned. "
    "Consolidate its terms into one, lower its strength, or work in float64."
)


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
        pull = _pull(ewc.require_penalty(penalty), moved, rate)
        if known(~all_finite(pull) & all_finite(moved)):
            raise ValueError(_UNSOLVED)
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
def _pull(penalty: ewc.Penalty, params: PyTree, rate: Any) -> Leaves:
    """(I + rate·H)⁻¹·rate·∇penalty, for the penalty's Hessian H."""
    term, *more = penalty.terms
    if not more and isinstance(term.fisher, BlockDiagonal):
        # In the eigenbasis, where the rounding of a huge gradient cannot leak into the free directions.
        stiffness = rate * term.strength
        pull = term.fisher.apply_function(lambda x: 1 / (1 + 1 / (stiffness * x)), ewc.offset(term, params))
        return jax.tree.leaves(pull)
    hessian, force = rate * ewc.curvature(penalty), [rate * x for x in ewc.gradient(penalty, params)]
    damping, tree = jnp.ones(()), hessian.space.unflatten
    if not isinstance(hessian, Diagonal):
        # Elsewhere that leak is bounded by damping no less than the rounding error of H.
        largest = jnp.array([jnp.abs(x).max(initial=0) for x in force]).max()
        unit = [x / jnp.where(largest == 0, 1, largest) for x in force]
        norm = hessian.quadratic(tree(unit)) / jnp.maximum(inner(unit, unit), 1)
        damping = jnp.maximum(1, 100 * jnp.finfo(norm.dtype).eps * norm)
    return jax.tree.leaves(hessian.solve(tree(force), damping.astype(hessian.count.dtype)))
