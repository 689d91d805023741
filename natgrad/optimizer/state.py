"""What both optimizers report about their last update."""

from typing import Any, NamedTuple

import jax
from jax import Array


class Diagnostics(NamedTuple):
    """Scalars about the last update, for a logger.

    Attributes:
        damping: The damping, as the last update left it.
        rate: The multiple of the natural gradient in the step, before `learning_rate`.
        momentum: The multiple of the previous step in it.
        step_norm: The Euclidean length of the update.
        kl: ½·δᵀFδ of the update on its batch.
        reduction_ratio: The actual over the predicted reduction of the objective, when last measured.
        skipped: How many steps were skipped, as not finite or as nothing but padding.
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
