"""The Kronecker preconditioner of both optimizers: a layer's gradient M becomes A⁻¹·M·G⁻¹.

A and G are running means of the factors of the layer's Fisher, F ≈ A ⊗ G. A leaf outside the layers is
divided by its diagonal Fisher. The optimizers differ in when they estimate and invert, and in how they damp:

    kfac               (A + d·ā·I)⁻¹·M·(G + d·ḡ·I)⁻¹, up to its scale   `Preconditioner.relative_inverse`
    natural_gradient   (A + π·ā·I)⁻¹·M·(G + π·ḡ·I)⁻¹, π = √(d/(ā·ḡ))    `Preconditioner.damped_inverse`

Here d is the damping, and ā and ḡ are the factors' mean eigenvalues.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from natgrad.checks import Scalar
from natgrad.estimation.in_step import BatchFisher
from natgrad.estimation.layers import Bases, Layer
from natgrad.operators import Operator
from natgrad.operators.blocks import (
    Block,
    Pair,
    assemble,
    diagonal_of,
    from_partial_traces,
    in_form,
    partial_traces_of,
    sandwich,
    trace_of,
)
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Leaves
from natgrad.optimizer.inverses import diagonals, mean_eigenvalues, relative_inverses, shifted_inverses

Matrices = list[Array]  # each is [groups, inputs, outputs]


class Blocks(NamedTuple):
    """A block-diagonal matrix, in plain tuples that any checkpoint library takes."""

    factors: tuple[Pair, ...]  # each layer's (A, G)
    diagonal: tuple[Array | None, ...]  # of each leaf outside the layers

    def is_finite(self) -> Array:
        """Any entry of a factor that is not finite shows on its diagonal, which is far quicker to check."""
        rest = [x.reshape(1, -1) for x in self.diagonal if x is not None]
        return jnp.isfinite(diagonals([*jax.tree.leaves(self.factors), *rest])).all()


class PreconditionerState(NamedTuple):
    fisher: Blocks  # the running mean of the estimates
    inverse: Blocks  # of that, with the damping and a penalty's curvature


def estimate(fisher: BatchFisher, structure: str, step: Array, bases: Sequence[Bases] = ()) -> Any:
    """F of the batch, from one backward pass of random signs that are fresh at each step."""
    return fisher.operator(structure, "signs", jax.random.fold_in(jax.random.key(0), step), bases)


def running_mean(old: Any, new: Any, weight: Scalar) -> Any:
    return jax.tree.map(lambda x, y: x + weight * (y - x), old, new)


@dataclass(frozen=True)
class Preconditioner:
    """Kronecker factors for `layers`, and a diagonal for every other leaf. With no layers it is diagonal."""

    layers: Sequence[Layer]
    shapes: Sequence[tuple[int, ...]]  # of all leaves
    dtype: Any
    mesh: Any

    @property
    def blocks(self) -> list[Block]:
        return [layer.block for layer in self.layers]

    @property
    def outside(self) -> list[int]:
        """The leaves that are in no layer."""
        taken = {leaf for block in self.blocks for leaf in block.leaves}
        return [i for i in range(len(self.shapes)) if i not in taken]

    def zeros(self) -> Blocks:
        factors = [[jnp.zeros(shape, self.dtype) for shape in layer.factor_shapes] for layer in self.layers]
        diagonal = {i: jnp.zeros(self.shapes[i], self.dtype) for i in self.outside}
        return Blocks(tuple((a, g) for a, g in factors), tuple(map(diagonal.get, range(len(self.shapes)))))

    def init(self) -> PreconditionerState:
        return PreconditionerState(self.zeros(), self.zeros())

    def averaged(
        self, mean: Blocks, fisher: BatchFisher, step: Array, weight: Scalar
    ) -> tuple[Blocks, Array]:
        """`mean` moved by `weight` towards the batch's Fisher if that is finite, and whether it is."""
        if self.layers:
            operator = estimate(fisher, "kfac", step)
            new = Blocks(tuple((a, g) for a, g in operator.parts), tuple(operator.rest))
        else:
            new = Blocks((), tuple(estimate(fisher, "diagonal", step).values))
        finite = new.is_finite()
        return optax.tree.where(finite, running_mean(mean, new, weight), mean), finite

    def apply(self, inverse: Blocks, gradient: Leaves) -> Leaves:
        return self.leaves(whitened(inverse, self.matrices(gradient)))

    def matrices(self, leaves: Leaves) -> Matrices:
        """One for each layer, and then a single column for each leaf outside the layers."""
        columns = [leaves[i].reshape(1, -1, 1) for i in self.outside]
        return [block.gather(leaves) for block in self.blocks] + columns

    def leaves(self, matrices: Matrices) -> Leaves:
        """The inverse of `matrices`."""
        count = len(self.layers)
        rest = {i: x.reshape(self.shapes[i]) for i, x in zip(self.outside, matrices[count:], strict=True)}
        return assemble(self.blocks, matrices[:count], list(map(rest.get, range(len(self.shapes)))))

    @precise
    def with_penalty(self, curvature: Blocks, hessian: Operator | None) -> Blocks:
        """The sum with a penalty's Hessian. A layer gets the Kronecker product with its partial traces."""
        if hessian is None:
            return curvature

        def cast(arrays: Any) -> Any:
            return jax.tree.map(lambda x: x.astype(self.dtype), arrays)

        def summed(own: Pair, block: Block) -> Pair:
            added = cast(hessian.partial_traces(block))
            total = from_partial_traces([partial_traces_of(*own), added])
            held = trace_of(added[0]) > 0  # elsewhere the factors stay exactly as they are
            a, g = (
                jnp.where(held.reshape(-1, *[1] * (x.ndim - 1)), x, y)
                for x, y in zip(total, own, strict=True)
            )
            return a, g

        factors = [summed(own, block) for own, block in zip(curvature.factors, self.blocks, strict=True)]
        pairs = zip(curvature.diagonal, cast(jax.tree.leaves(hessian.diagonal())), strict=True)
        diagonal = [None if own is None else own + added for own, added in pairs]
        return Blocks(tuple(factors), tuple(diagonal))

    def without_frozen(self, curvature: Blocks, frozen: Sequence[Array]) -> Blocks:
        """The curvature of the leaves that train, where a layer's weight or its bias is frozen.

        Otherwise the step of the one would count on a move of the other. The frozen rows of A become those of
        a multiple of I that leaves ā as the other rows have it.
        """

        def restricted(a: Array, block: Block) -> Array:
            if block.bias is None:
                return a
            rows = _frozen_rows(block, frozen)
            filler = jnp.where(rows, diagonal_of(a).mean(1, keepdims=True, where=~rows), 0)
            return jnp.where(
                rows if a.ndim == 2 else rows[:, None] | rows[..., None], in_form(filler, a.ndim), a
            )

        pairs = zip(curvature.factors, self.blocks, strict=True)
        return curvature._replace(factors=tuple((restricted(a, block), g) for (a, g), block in pairs))

    @precise
    def relative_inverse(
        self, curvature: Blocks, damping: Array, frozen: Sequence[Array]
    ) -> tuple[Blocks, Array]:
        """(X/x̄ + damping·I)⁻¹ for each factor or diagonal X, and whether all are finite.

        The rows of A that belong to a frozen weight or bias are left out, as in `without_frozen`.
        """
        factors = jax.tree.leaves(_as_factors(curvature))
        used = [jnp.ones(x.shape[:2], bool) for x in factors]
        for i, block in enumerate(self.blocks):
            if block.bias is not None:
                used[2 * i] &= ~_frozen_rows(block, frozen)
        inverses, finite = relative_inverses(factors, used, damping, self.mesh)
        return _shaped_like(inverses, curvature), finite

    @precise
    def damped_inverse(
        self, curvature: Blocks, damping: Array, least: float, layer_damping: Array | None = None
    ) -> Blocks:
        """About (F + damping·I)⁻¹, by the factored Tikhonov damping of Martens and Grosse (2015).

        Args:
            least: The least damping of a factor, as a share of its mean eigenvalue.
            layer_damping: Replaces `damping` in the layers. It broadcasts to [2, the groups of all layers],
                with a row for A and a row for G.
        """
        info = jnp.finfo(self.dtype)
        floor = info.tiny**0.25  # keeps a block of zeros in range
        diagonal = jax.tree.map(
            lambda d: 1 / (d + jnp.where(damping > 0, damping, least * d.mean() + floor)), curvature.diagonal
        )
        if not self.layers:
            return Blocks((), diagonal)
        factors = [a for a, _ in curvature.factors] + [g for _, g in curvature.factors]
        means = mean_eigenvalues(factors).reshape(2, -1)  # ā and ḡ
        size = jnp.maximum(means.prod(0, keepdims=True), jnp.maximum(info.eps**2 * damping, floor))
        dampings = jnp.broadcast_to(damping if layer_damping is None else layer_damping, means.shape)
        shifts = jnp.maximum(jnp.sqrt(dampings / size), least)
        scales = 1 / jnp.where(means > info.tiny, means, jnp.inf)
        root = jnp.sqrt(size)  # each factor takes half of the division by ā·ḡ
        inverses = shifted_inverses(factors, (root * scales).ravel(), (root * shifts).ravel(), self.mesh)
        count = len(self.layers)
        return Blocks(tuple(zip(inverses[:count], inverses[count:], strict=True)), diagonal)


def whitened(inverse: Blocks, matrices: Matrices) -> Matrices:
    """A⁻¹·M·G⁻¹ for each layer, and the quotient by the diagonal for each other leaf."""
    sides = [*inverse.factors, *((d.reshape(1, -1), None) for d in inverse.diagonal if d is not None)]
    return [sandwich(a, m, g) for (a, g), m in zip(sides, matrices, strict=True)]


def relatively_damped(curvature: Blocks, damping: Scalar) -> Blocks:
    """X + damping·x̄·I for each factor or diagonal X."""

    def damped(factor: Array) -> Array:
        shift = damping * diagonal_of(factor).mean(1, keepdims=True)
        return factor + in_form(jnp.broadcast_to(shift, factor.shape[:2]), factor.ndim)

    return _shaped_like([damped(x) for x in jax.tree.leaves(_as_factors(curvature))], curvature)


def _frozen_rows(block: Block, frozen: Any) -> Array:
    """`[1, rows]`, for a block with a bias. An idle layer has none: it keeps its factors for its next use."""
    weight, bias, size = frozen[block.weight], frozen[block.bias], block.sizes[1]
    return jnp.where(np.arange(size) < size - 1, weight & ~bias, bias & ~weight)[None]


def _as_factors(blocks: Blocks) -> Blocks:
    """Each diagonal as a diagonal factor of one group."""
    return blocks._replace(diagonal=jax.tree.map(lambda d: d.reshape(1, -1), blocks.diagonal))


def _shaped_like(factors: list[Array], like: Blocks) -> Blocks:
    blocks = jax.tree.unflatten(jax.tree.structure(like), factors)
    return jax.tree.map(lambda x, old: x.reshape(old.shape), blocks, like)
