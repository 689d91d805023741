"""The direction of `kfac`: running Kronecker factors, inverted under a damping relative to their size.

Only the shapes of the factors matter, so the direction has no meaningful length. `sizing` gives it one.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad import sharding
from natgrad.checks import Scalar
from natgrad.estimation.layers import Layer
from natgrad.operators import Operator
from natgrad.operators.base import precise
from natgrad.operators.blocks import (
    Block,
    Pair,
    assemble,
    diagonal_of,
    each_matrix,
    from_partial_traces,
    in_form,
    partial_traces_of,
    sandwich,
    times,
)
from natgrad.operators.space import Leaves

# Rounding moves the eigenvalues of a factor of size n and mean eigenvalue 1 by about n·ε at most.
_ROUNDING_MARGIN = 4


class Blocks(NamedTuple):
    """A block-diagonal matrix, in plain tuples that any checkpoint library takes."""

    factors: tuple[Pair, ...]  # each layer's (A, G)
    diagonal: tuple[Array | None, ...]  # of each leaf outside the layers


class WhiteningState(NamedTuple):
    fisher: Blocks  # the running mean of the estimates
    inverse: Blocks


@dataclass(frozen=True)
class Whitening:
    """M becomes (A + d·ā·I)⁻¹·M·(G + d·ḡ·I)⁻¹, up to a number, for the mean eigenvalues ā and ḡ."""

    layers: Sequence[Layer]
    shapes: Sequence[tuple[int, ...]]  # of all leaves
    dtype: Any
    mesh: Any = None

    @property
    def blocks(self) -> list[Block]:
        return [layer.block for layer in self.layers]

    def init(self) -> WhiteningState:
        taken = {leaf for block in self.blocks for leaf in block.leaves}

        def zeros() -> Blocks:
            factors = [[jnp.zeros(s, self.dtype) for s in layer.factor_shapes] for layer in self.layers]
            diagonal = [None if i in taken else jnp.zeros(s, self.dtype) for i, s in enumerate(self.shapes)]
            return Blocks(tuple((a, g) for a, g in factors), tuple(diagonal))

        return WhiteningState(zeros(), zeros())

    @precise
    def refresh(
        self,
        state: WhiteningState,
        estimate: Blocks,
        weight: Scalar,
        damping: Scalar,
        hessian: Operator | None,
    ) -> WhiteningState:
        """Move the running mean towards `estimate` by `weight`, and invert it.

        A penalty's `hessian` is added after the damping, which so stays relative to the data's Fisher. The
        directions that a stiff penalty leaves free are then not drowned by it.
        """
        fisher = jax.tree.map(lambda old, new: old + weight * (new - old), state.fisher, estimate)
        factors = [(_damped(a, damping), _damped(g, damping)) for a, g in fisher.factors]
        diagonal = [None if d is None else _damped(d.reshape(1, -1), damping) for d in fisher.diagonal]
        if hessian is not None:
            factors = [
                from_partial_traces([partial_traces_of(*pair), self._cast(hessian.partial_traces(block))])
                for pair, block in zip(factors, self.blocks, strict=True)
            ]
            pairs = zip(diagonal, self._cast(jax.tree.leaves(hessian.diagonal())), strict=True)
            diagonal = [None if d is None else d + extra.reshape(d.shape) for d, extra in pairs]
        inverses = _by_shape(self._inverses, jax.tree.leaves((factors, diagonal)))
        leaves, treedef = jax.tree.flatten(fisher)
        inverses = [inverse.reshape(leaf.shape) for inverse, leaf in zip(inverses, leaves, strict=True)]
        return WhiteningState(fisher, jax.tree.unflatten(treedef, inverses))

    def apply(self, state: WhiteningState, gradient: Leaves) -> Leaves:
        pairs = zip(self.blocks, state.inverse.factors, strict=True)
        matrices = [sandwich(a, block.gather(gradient), g) for block, (a, g) in pairs]
        rest = [None if d is None else d * x for d, x in zip(state.inverse.diagonal, gradient, strict=True)]
        return assemble(self.blocks, matrices, rest)

    def _cast(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(self.dtype), arrays)

    def _inverses(self, factors: Array) -> Array:
        """The inverse of each factor, scaled to a mean eigenvalue of 1. One that is zero gives the identity."""
        info, mean = jnp.finfo(self.dtype), diagonal_of(factors).mean(1)
        known = mean > info.tiny
        floor = _ROUNDING_MARGIN * info.eps * (factors.shape[1] if factors.ndim == 3 else 1)
        factors = _shifted(times(jnp.where(known, 1 / mean, 0), factors), jnp.where(known, floor, 1))
        if factors.ndim == 2:
            return 1 / factors
        return sharding.divided(lambda stack: each_matrix(_inverse, stack), self.mesh, factors)


def _damped(factor: Array, damping: Scalar) -> Array:
    return _shifted(factor, damping * diagonal_of(factor).mean(1))


def _shifted(factor: Array, shift: Array) -> Array:
    """factor + shift·I, with a shift for each group."""
    return factor + in_form(
        jnp.broadcast_to(shift[:, None], factor.shape[:2]).astype(factor.dtype), factor.ndim
    )


def _inverse(matrix: Array) -> Array:
    """L⁻ᵀ·L⁻¹, for the Cholesky factor L."""
    lower = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    half = jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)
    return half.T @ half


def _by_shape(function: Callable[[Array], Array], factors: Sequence[Array]) -> list[Array]:
    """`function` of each factor. Those of one shape go through it as one stack, which compiles once."""
    members = defaultdict(list)
    for i, factor in enumerate(factors):
        members[factor.shape[1:]].append(i)
    results: dict[int, Array] = {}
    for indices in members.values():
        stack = function(jnp.concatenate([factors[i] for i in indices]))
        ends = np.cumsum([len(factors[i]) for i in indices])
        results.update(zip(indices, jnp.split(stack, ends[:-1]), strict=True))
    return [results[i] for i in range(len(factors))]
