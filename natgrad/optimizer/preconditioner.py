"""The Kronecker preconditioner of both optimizers: a layer's gradient M becomes A⁻¹·M·G⁻¹.

A and G are running means of the factors of the layer's Fisher, F ≈ A ⊗ G. A leaf outside the layers is
divided by its diagonal Fisher. The optimizers differ in when they estimate and invert, and in how they damp:

    kfac               (A + d·ā·I)⁻¹·M·(G + d·ḡ·I)⁻¹, up to its scale   `whitening.py`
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
from natgrad.optimizer.inverses import diagonals, mean_eigenvalues, shifted_inverses


class Blocks(NamedTuple):
    """A block-diagonal matrix, in plain tuples that any checkpoint library takes."""

    factors: tuple[Pair, ...]  # each layer's (A, G)
    diagonal: tuple[Array | None, ...]  # of each leaf outside the layers


class PreconditionerState(NamedTuple):
    fisher: Blocks  # the running mean of the estimates
    inverse: Blocks  # of that, with the damping and a penalty's curvature


def estimate(fisher: BatchFisher, structure: str, step: Array, bases: Sequence[Bases] = ()) -> Any:
    """F of the batch, from one backward pass of random signs that are fresh at each step."""
    return fisher.operator(structure, "signs", jax.random.key(step), bases)


def running_mean(old: Any, new: Any, weight: Scalar) -> Any:
    return jax.tree.map(lambda x, y: x + weight * (y - x), old, new)


def averaged(mean: Any, new: Any, factors: Sequence[Array], weight: Scalar) -> tuple[Any, Array]:
    """`mean` moved by `weight` towards `new` if its `factors` are finite, and whether they are.

    Any entry of a factor that is not finite shows on its diagonal, which is far quicker to check.
    """
    finite = jnp.isfinite(diagonals(factors)).all()
    return optax.tree.where(finite, running_mean(mean, new, weight), mean), finite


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

    def estimated(self, fisher: BatchFisher, step: Array) -> Blocks:
        """The batch's Fisher."""
        if not self.layers:
            return Blocks((), tuple(estimate(fisher, "diagonal", step).values))
        operator = estimate(fisher, "kfac", step)
        return Blocks(tuple((a, g) for a, g in operator.parts), tuple(operator.rest))

    def apply(self, inverse: Blocks, gradient: Leaves) -> Leaves:
        pairs = zip(inverse.factors, self.blocks, strict=True)
        matrices = [sandwich(a, block.gather(gradient), g) for (a, g), block in pairs]
        rest = [None if d is None else d * x for d, x in zip(inverse.diagonal, gradient, strict=True)]
        return assemble(self.blocks, matrices, rest)

    @precise
    def partial_traces(self, hessian: Operator) -> Blocks:
        """A penalty's partial traces on each layer, in the forms of its factors, and its diagonal outside."""
        factors = [
            tuple(map(in_form, hessian.partial_traces(layer.block), map(len, layer.factor_shapes)))
            for layer in self.layers
        ]
        outside = set(self.outside)
        diagonal = [x if i in outside else None for i, x in enumerate(jax.tree.leaves(hessian.diagonal()))]
        return jax.tree.map(lambda x: x.astype(self.dtype), Blocks(tuple(factors), tuple(diagonal)))  # type: ignore[arg-type]

    def with_penalty(self, curvature: Blocks, hessian: Operator | None) -> Blocks:
        """The sum with a penalty's Hessian."""
        if hessian is None:
            return curvature
        added = self.partial_traces(hessian)
        factors = tuple(map(plus_traces, curvature.factors, added.factors))
        return Blocks(factors, jax.tree.map(jnp.add, curvature.diagonal, added.diagonal))

    def without_frozen(self, curvature: Blocks, frozen: Sequence[Array]) -> Blocks:
        """The curvature of the leaves that train, where a layer's weight or its bias is frozen.

        Otherwise the step of the one would count on a move of the other. An idle layer keeps its factors for
        its next use.
        """

        def restricted(a: Array, block: Block) -> Array:
            if block.bias is None:
                return a
            weight, bias, size = frozen[block.weight], frozen[block.bias], block.sizes[1]
            return without_rows(
                a, jnp.where(np.arange(size) < size - 1, weight & ~bias, bias & ~weight)[None]
            )

        pairs = zip(curvature.factors, self.blocks, strict=True)
        return curvature._replace(factors=tuple((restricted(a, block), g) for (a, g), block in pairs))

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


@precise
def plus_traces(own: Pair, added: Pair) -> Pair:
    """The Kronecker product with the partial traces of A ⊗ G plus those that are `added`."""
    total = from_partial_traces([partial_traces_of(*own), added])
    held = trace_of(added[0]) > 0  # elsewhere the factors stay exactly as they are
    a, g = (jnp.where(held.reshape(-1, *[1] * (x.ndim - 1)), x, y) for x, y in zip(total, own, strict=True))
    return a, g


def without_rows(a: Array, rows: Array) -> Array:
    """A factor whose `rows` are those of a multiple of I, which leaves ā as the other rows have it."""
    filler = jnp.where(rows, diagonal_of(a).mean(1, keepdims=True, where=~rows), 0)
    return jnp.where(rows if a.ndim == 2 else rows[:, None] | rows[..., None], in_form(filler, a.ndim), a)
