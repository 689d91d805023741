"""The direction of `kfac`: running Kronecker factors, inverted under a damping relative to their size.

Only the shapes of the factors matter, so the direction has no meaningful length. `sizing` gives it one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import Scalar
from natgrad.operators import Operator
from natgrad.operators.base import precise
from natgrad.operators.blocks import (
    assemble,
    diagonal_of,
    from_partial_traces,
    in_form,
    partial_traces_of,
    sandwich,
)
from natgrad.operators.space import Leaves
from natgrad.optimizer.blocks import BlockDirection, Blocks, running_mean
from natgrad.optimizer.inverses import mean_eigenvalues, shifted_inverses

# Rounding moves the eigenvalues of a factor of size n and mean eigenvalue 1 by about n·ε at most.
_ROUNDING_MARGIN = 4


class WhiteningState(NamedTuple):
    fisher: Blocks  # the running mean of the estimates
    inverse: Blocks


class Whitening(BlockDirection):
    """M becomes (A/ā + d·I)⁻¹·M·(G/ḡ + d·I)⁻¹, for the mean eigenvalues ā and ḡ and the damping d."""

    def init(self) -> WhiteningState:
        return WhiteningState(self.zeros(), self.zeros())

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
        fisher = running_mean(state.fisher, estimate, weight)
        rows = fisher._replace(diagonal=jax.tree.map(lambda d: d.reshape(1, -1), fisher.diagonal))
        if hessian is not None:
            rows, damping = self._with_penalty(jax.tree.map(lambda x: _damped(x, damping), rows), hessian), 0
        inverses = jax.tree.unflatten(
            jax.tree.structure(rows), self._inverses(jax.tree.leaves(rows), damping)
        )
        return WhiteningState(fisher, jax.tree.map(lambda x, like: x.reshape(like.shape), inverses, fisher))

    def apply(self, state: WhiteningState, gradient: Leaves) -> Leaves:
        pairs = zip(self.blocks, state.inverse.factors, strict=True)
        matrices = [sandwich(a, block.gather(gradient), g) for block, (a, g) in pairs]
        rest = [None if d is None else d * x for d, x in zip(state.inverse.diagonal, gradient, strict=True)]
        return assemble(self.blocks, matrices, rest)

    def _with_penalty(self, fisher: Blocks, hessian: Operator) -> Blocks:
        """For each layer, the Kronecker product with the partial traces of the sum."""

        def cast(arrays: Any) -> Any:
            return jax.tree.map(lambda x: x.astype(self.dtype), arrays)

        factors = [
            from_partial_traces([partial_traces_of(*pair), cast(hessian.partial_traces(block))])
            for pair, block in zip(fisher.factors, self.blocks, strict=True)
        ]
        pairs = zip(fisher.diagonal, cast(jax.tree.leaves(hessian.diagonal())), strict=True)
        diagonal = [None if d is None else d + extra.reshape(d.shape) for d, extra in pairs]
        return Blocks(tuple((a, g) for a, g in factors), tuple(diagonal))

    def _inverses(self, factors: list[Array], damping: Scalar) -> list[Array]:
        """(X/x̄ + damping·I)⁻¹ for each factor X. One that is zero gives the identity."""
        info, means = jnp.finfo(self.dtype), mean_eigenvalues(factors)
        sizes = np.concatenate([[x.shape[1] if x.ndim == 3 else 1] * len(x) for x in factors])
        shifts = jnp.maximum(damping, _ROUNDING_MARGIN * info.eps * sizes.astype(self.dtype))
        known = means > info.tiny
        return shifted_inverses(
            factors, jnp.where(known, 1 / means, 0), jnp.where(known, shifts, 1), self.mesh
        )


def _damped(factor: Array, damping: Scalar) -> Array:
    """X + damping·x̄·I, for each group."""
    shift = damping * diagonal_of(factor).mean(1, keepdims=True)
    return factor + in_form(jnp.broadcast_to(shift, factor.shape[:2]), factor.ndim)
