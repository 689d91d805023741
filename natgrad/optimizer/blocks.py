"""What `directions` has yet to take from `preconditioner`."""

from jax import Array

from natgrad.estimation.in_step import BatchFisher
from natgrad.optimizer.preconditioner import Blocks, estimate, running_mean
from natgrad.optimizer.preconditioner import Preconditioner as BlockDirection

__all__ = ["BlockDirection", "Blocks", "estimate", "kronecker_estimate", "running_mean"]


def kronecker_estimate(fisher: BatchFisher, step: Array) -> Blocks:
    operator = estimate(fisher, "kfac", step)
    return Blocks(tuple((a, g) for a, g in operator.parts), tuple(operator.rest))
