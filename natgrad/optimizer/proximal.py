"""The implicit step on a penalty. An explicit one diverges once rate·λ·F exceeds 2."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from natgrad import ewc
from natgrad.branching import when
from natgrad.checks import PyTree, all_finite, is_float, known, require_scalar
from natgrad.operators import Diagonal, Operator
from natgrad.operators.iterative import conjugate_gradients
from natgrad.operators.kronecker import BlockDiagonal
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Leaves, Space, inner
from natgrad.optimizer.arguments import frozen_leaves, largest_entry, zero_frozen

_MAX_CG_STEPS = 1000  # each of which lowers the objective, so stopping early is safe
_UNSOLVED = (
    "The proximal step did not converge: the penalty is not finite, or too ill-conditioned. "
    "Consolidate its terms into one, lower its strength, or work in float64."
)


def proximal(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Move from θ + update to argmin |x − θ − update|² / (2·learning_rate) + penalty(x).

    It is stable at any strength. Chain it after the optimizer, with the same rate, and pass `penalty=` to
    `update`. Leave the penalty out of the loss. A leaf whose update is zero throughout while others move
    counts as frozen, and stays where it is.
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
        pull = _pull(ewc.require_penalty(penalty), moved, rate, space.flatten(updates))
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
def _pull(penalty: ewc.Penalty, params: PyTree, rate: Any, updates: Leaves) -> Leaves:
    """(I + rate·H)⁻¹·rate·∇penalty on the leaves that are not frozen, for the penalty's Hessian H."""
    zero = jnp.stack(frozen_leaves(updates))
    frozen = list(zero & ~zero.all())
    hessian, force = rate * ewc.curvature(penalty), [rate * x for x in ewc.gradient(penalty, params)]
    tree, (term, *more) = hessian.space.unflatten, penalty.terms
    if isinstance(hessian, Diagonal):
        return zero_frozen(jax.tree.leaves(hessian.solve(tree(force), 1.0)), frozen)
    if not more and isinstance(term.fisher, BlockDiagonal):
        # In the eigenbasis, where the rounding of a huge gradient cannot leak into the free directions.
        stiffness = rate * term.strength
        pull = term.fisher.apply_function(lambda x: 1 / (1 + 1 / (stiffness * x)), ewc.offset(term, params))
    else:
        pull = hessian.solve(tree(force), _damping(hessian, force))

    def restricted(_: Leaves) -> Leaves:
        """The other leaves must not count on a move of the frozen ones, so solve again without those."""
        target = zero_frozen(force, frozen)
        damping = _damping(hessian, target)

        def product(x: Leaves) -> Leaves:
            image = zero_frozen(jax.tree.leaves(hessian.matvec(tree(x))), frozen)
            return optax.tree.add_scale(image, damping, x)

        tolerance = float(jnp.finfo(damping.dtype).eps) ** 0.75
        return conjugate_gradients(product, target, tolerance=tolerance, max_iterations=_MAX_CG_STEPS)

    pull = jax.tree.leaves(pull)
    moves_frozen = jnp.stack([flag & x.any() for flag, x in zip(frozen, pull, strict=True)]).any()
    return when(moves_frozen, restricted, pull)


def _damping(hessian: Operator, force: Leaves) -> Array:
    """1, or the rounding error of H if that is more. It bounds what leaks into the free directions."""
    largest = jnp.array([largest_entry(x) for x in force]).max()
    unit = [x / jnp.where(largest == 0, 1, largest) for x in force]
    norm = hessian.quadratic(hessian.space.unflatten(unit)) / jnp.maximum(inner(unit, unit), 1)
    return jnp.maximum(1, 100 * jnp.finfo(norm.dtype).eps * norm).astype(hessian.count.dtype)
