"""The parameters as `kfac` works on them: layers of one shape are stacked, and take their step together.

A stack is one array `[groups, inputs, outputs]` that holds the groups of all its members. So the
arithmetic of a step is compiled once for each shape, however deep the network is.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.estimation.layers import Layer
from natgrad.operators.blocks import Atom, Block
from natgrad.operators.space import Leaves, ravel
from natgrad.optimizer.preconditioner import Blocks, Preconditioner

# A stack's working copies live at once, so its entries are limited. Stored states depend on this number.
_MAX_ENTRIES = 2**24

Matrices = list[Array]  # one for each stack
Sides = tuple[tuple[Any, Array], ...]  # for each stack (A, G), or outside the layers (None, the diagonal)


class Stack(NamedTuple):
    """Layers of one form, or leaves of one shape outside the layers. Such a leaf is a matrix of one row.

    Attributes:
        kind: "table" if every use is a lookup, "product" for any other layer, or "outside".
        outputs: How many a member has. In a table each entry is one, since its inputs are one-hot, unless it
            also serves as the last layer. For a leaf outside the layers it is the length of its longest axis.
        blocks: Those of the members.
    """

    kind: str
    outputs: int
    blocks: tuple[Block, ...] = ()

    @property
    def block(self) -> Block:
        """Of the members' weights, as leaf 0, and their biases, as leaf 1, each along a new first axis."""
        first, count = self.blocks[0], len(self.blocks)
        groups, rows, cols = (tuple(a._replace(axis=a.axis + 1) for a in role) for role in first.roles)
        block = Block(0, (count, *first.shape), ((Atom(0, count, 1), *groups), rows, cols))
        return block if first.bias is None else block._replace(bias=1, bias_shape=(count, *first.bias_shape))

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.block.sizes

    @property
    def owners(self) -> np.ndarray:
        """The leaf that each row of each group belongs to."""
        owners = np.empty((len(self.blocks), *self.blocks[0].sizes[:2]), np.int32)
        for own, block in zip(owners, self.blocks, strict=True):
            own[:, :-1], own[:, -1] = block.weight, block.leaves[-1]
        return owners.reshape(self.sizes[:2])

    def gather(self, leaves: Leaves) -> Array:
        alike = zip(*(block.leaves for block in self.blocks), strict=True)
        return self.block.gather([jnp.stack([leaves[i] for i in same]) for same in alike])

    def scatter(self, matrix: Array, places: Sequence[Array]) -> dict[int, Array]:
        """The inverse of `gather`: the members' leaves, by index."""
        stacked = self.block.scatter(matrix)
        return {
            leaf: jax.lax.dynamic_index_in_dim(
                stacked[i], place, keepdims=False, allow_negative_indices=False
            )
            for block, place in zip(self.blocks, places, strict=False)
            for i, leaf in enumerate(block.leaves)
        }


class Stacks:
    """Every leaf's place in a stack. The stacks of layers come first.

    Attributes:
        members: For each stack, the index of each member's weight, or of the leaf that it is.
    """

    def __init__(self, preconditioner: Preconditioner) -> None:
        self.preconditioner = preconditioner
        alike = defaultdict(list)
        for layer in preconditioner.layers:
            block = layer.block
            form = block.shape, block.key[1], len(block.leaves), block.bias_shape, *layer.factor_shapes
            alike[_described(layer), form].append(block)
        for i in preconditioner.outside:
            shape = preconditioner.shapes[i]
            row = Block(i, shape, ((), (), tuple(Atom(axis, size, 1) for axis, size in enumerate(shape))))
            alike[Stack("outside", max((1, *shape))), shape].append(row)
        self.all: list[Stack] = []
        for (stack, _), blocks in alike.items():
            count = max(_MAX_ENTRIES // max(math.prod(blocks[0].sizes), 1), 1)
            self.all += [
                stack._replace(blocks=tuple(blocks[i : i + count])) for i in range(0, len(blocks), count)
            ]
        self.members = [[block.weight for block in stack.blocks] for stack in self.all]
        self._owners = np.concatenate([stack.owners.ravel() for stack in self.all])

    def matrices(self, leaves: Leaves) -> Matrices:
        return [stack.gather(leaves) for stack in self.all]

    @property
    def places(self) -> list[Array]:
        """0, 1, 2 and so on, for the members of the longest stack."""
        return list(map(jnp.int32, range(max(len(stack.blocks) for stack in self.all))))

    def leaves(self, matrices: Matrices, places: Sequence[Array]) -> Leaves:
        """The inverse of `matrices`. If the `places` are not constants, XLA compiles one slice for all."""
        found: dict[int, Array] = {}
        for stack, matrix in zip(self.all, matrices, strict=True):
            found |= stack.scatter(matrix, places)
        return [found[i] for i in range(len(found))]

    def sides(self, blocks: Blocks) -> Sides:
        """The factors of the members, stacked."""
        return joined(self.members, by_leaf(blocks, [block.weight for block in self.preconditioner.blocks]))

    def magnitudes(self, matrices: Matrices) -> Array:
        """Σ|x| for each leaf, which is not finite if any entry is not."""
        rows = ravel([jnp.abs(x).sum(2) for x in matrices])
        return jax.ops.segment_sum(rows, self._owners, len(self.preconditioner.shapes))

    def by_row(self, values: Array) -> list[Array]:
        """A value of each leaf, as `[groups, inputs]` for each stack."""
        shapes = [stack.sizes[:2] for stack in self.all]
        parts = jnp.split(values[self._owners], np.cumsum(list(map(math.prod, shapes)))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def by_leaf(blocks: Blocks, weights: Sequence[int]) -> dict[int, Any]:
    """Each member's two sides, by its index. The layers have these `weights`."""
    outside = {i: (None, x.reshape(1, -1)) for i, x in enumerate(blocks.diagonal) if x is not None}
    return outside | dict(zip(weights, blocks.factors, strict=True))


def joined(members: Sequence[Sequence[int]], parts: Mapping[int, Any]) -> tuple[Any, ...]:
    """For each stack, the trees of arrays that its members have in `parts`, joined along their groups."""
    return tuple(jax.tree.map(lambda *x: jnp.concatenate(x), *(parts[i] for i in own)) for own in members)


def _described(layer: Layer) -> Stack:
    _, rows, cols = layer.block.sizes
    products = [term for term in layer.terms if term.sites[0].kind != "lookup"]
    kind = "table" if all(site.kind == "lookup" for site in layer.sites) else "product"
    return Stack(kind, (rows if products[0].swapped else cols) if products else rows * cols)
