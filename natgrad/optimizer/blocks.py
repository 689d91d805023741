"""What the approximate directions of both optimizers share: the running estimate of a block-diagonal F."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import Scalar
from natgrad.estimation.in_step import BatchFisher
from natgrad.estimation.layers import Bases, Layer
from natgrad.operators.blocks import Block, Pair
from natgrad.optimizer.inverses import diagonals


class Blocks(NamedTuple):
    """A block-diagonal matrix, in plain tuples that any checkpoint library takes."""

    factors: tuple[Pair, ...]  # each layer's (A, G)
    diagonal: tuple[Array | None, ...]  # of each leaf outside the layers

    def is_finite(self) -> Array:
        """Any entry of a factor that is not finite shows on its diagonal, which is far quicker to check."""
        rest = [x.reshape(1, -1) for x in self.diagonal if x is not None]
        return jnp.isfinite(diagonals([*jax.tree.leaves(self.factors), *rest])).all()


@dataclass(frozen=True)
class BlockDirection:
    """The base of a direction with Kronecker factors for `layers`, and a diagonal for every other leaf.

    A direction has a typed state from `init`. `refresh` brings that up to date, and `apply` preconditions a
    gradient with it.
    """

    layers: Sequence[Layer]
    shapes: Sequence[tuple[int, ...]]  # of all leaves
    dtype: Any
    mesh: Any

    @property
    def blocks(self) -> list[Block]:
        return [layer.block for layer in self.layers]

    def zeros(self) -> Blocks:
        taken = {leaf for block in self.blocks for leaf in block.leaves}
        factors = [[jnp.zeros(shape, self.dtype) for shape in layer.factor_shapes] for layer in self.layers]
        diagonal = [None if i in taken else jnp.zeros(s, self.dtype) for i, s in enumerate(self.shapes)]
        return Blocks(tuple((a, g) for a, g in factors), tuple(diagonal))


def estimate(fisher: BatchFisher, structure: str, step: Array, bases: Sequence[Bases] = ()) -> Any:
    """F of the batch, from one backward pass of random signs that are fresh at each step."""
    return fisher.operator(structure, "signs", jax.random.fold_in(jax.random.key(0), step), bases)


def kronecker_estimate(fisher: BatchFisher, step: Array) -> Blocks:
    operator = estimate(fisher, "kfac", step)
    return Blocks(tuple((a, g) for a, g in operator.parts), tuple(operator.rest))


def running_mean(old: Any, new: Any, weight: Scalar) -> Any:
    return jax.tree.map(lambda x, y: x + weight * (y - x), old, new)
