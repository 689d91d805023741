"""The optimizer's state: tuples of plain arrays, which Flax's serialization and orbax both accept."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

VERSION = 1


class Diagnostics(NamedTuple):
    """Scalars about the last update, for a logger.

    Attributes:
        damping: The damping, as the last update left it.
        rate: The multiple of the natural gradient in the step, before `learning_rate`.
        momentum: The multiple of the previous step in it.
        step_norm: The Euclidean length of the update.
        kl: ½·δᵀFδ of the update on its batch.
        reduction_ratio: The actual over the predicted reduction of the objective, when last measured.
        skipped: How many steps were skipped because something was not finite.
        rejected: How many steps were rejected because they raised the objective.
    """

    damping: Array
    rate: Array
    momentum: Array
    step_norm: Array
    kl: Array
    reduction_ratio: Array
    skipped: Array
    rejected: Array


class State(NamedTuple):
    """Users store this in checkpoints. A change of its layout takes a new `version` and a migration."""

    version: Array
    step: Array
    curvature: Any
    previous: Any  # the last step, before `learning_rate`
    reach: Array  # shortens the step after a rejection, where the damping is fixed
    stiffness: Array  # previousᵀ·P·previous, for the penalty's curvature P
    fingerprint: Array  # of the penalty that the inverses hold
    diagnostics: Diagnostics


def initial_state(curvature: Any, previous: Any, damping: Any, dtype: Any) -> State:
    def zeros(count: int, dtype: Any) -> list[Array]:
        return [jnp.zeros((), dtype) for _ in range(count)]  # separate buffers, so that they can be donated

    report = Diagnostics(jnp.array(damping, dtype), *zeros(5, dtype), *zeros(2, jnp.int32))
    reach, (stiffness, fingerprint) = jnp.ones((), dtype), zeros(2, dtype)
    return State(jnp.int32(VERSION), jnp.int32(0), curvature, previous, reach, stiffness, fingerprint, report)


def diagnostics(state: Any) -> Diagnostics:
    """The `Diagnostics` in an optimizer's state, wherever in a chain or a wrapper natgrad's state lies."""
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, Diagnostics))
    found = [node for node in nodes if isinstance(node, Diagnostics)]
    if len(found) != 1:
        raise ValueError(
            f"Expected one state of an optimizer of natgrad's, but found {len(found)}. "
            "Pass the optimizer's state or, if it holds several, the part with the one that you want."
        )
    return Diagnostics(*jax.tree.leaves(found[0]))
