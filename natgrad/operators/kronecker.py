"""Block-diagonal operators: a Kronecker-structured block for each layer, and a diagonal for the rest."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import Scalar, guard
from natgrad.operators import blocks as algebra
from natgrad.operators.base import Faults, Operator
from natgrad.operators.blocks import Block, Factors, Spectrum, assemble, sandwich, transposed
from natgrad.operators.pytrees import precise, pytree, static
from natgrad.operators.space import Leaves, Space, grown, ravel
from natgrad.sharding import auto_sharded


@pytree
class BlockDiagonal(Operator):
    """`parts` holds each block's arrays, and `rest` the diagonal of each leaf outside the blocks."""

    blocks: tuple[Block, ...] = static()
    parts: tuple[Any, ...]
    rest: tuple[Array | None, ...]

    @jax.jit
    @precise
    def diagonalized(self) -> "EigenKronecker":
        """The same matrix with each block in its eigenbasis, where nothing is left to decompose."""
        spectra = auto_sharded(lambda operator: tuple(operator._spectra()), self)
        return EigenKronecker(self.space, self.count, self.blocks, spectra, self.rest, is_sum=self.is_sum)

    @precise
    def partial_traces(self, block: Block) -> Factors:
        part = self._part(block)
        return super().partial_traces(block) if part is None else self._part_traces(part)

    @abstractmethod
    def _spectra(self) -> Sequence[Spectrum]: ...

    @abstractmethod
    def _part_traces(self, part: Any) -> Factors: ...

    @abstractmethod
    def _scaled_part(self, part: Any, factor: Array) -> Any: ...

    @abstractmethod
    def _merged_part(self, other: Any, block: Block) -> Any: ...

    @abstractmethod
    def _grown_part(self, part: Any, sizes: tuple[int, ...], places: list[np.ndarray]) -> Any: ...

    def _function(self, f: Callable[[Array], Array], v: Leaves) -> Leaves:
        matrices = [
            apply_spectrum(s, f, block.gather(v))
            for block, s in zip(self.blocks, self._spectra(), strict=True)
        ]
        return assemble(self.blocks, matrices, self._on_rest(f, v))

    def _on_rest(self, f: Callable[[Array], Array], v: Leaves) -> list[Array | None]:
        return [None if d is None else f(d) * x for d, x in zip(self.rest, v, strict=True)]

    def _scaled(self, factor: Array) -> Operator:
        return self._rescaled([factor] * len(self.rest))

    def _weighted(self, weights: Leaves) -> Operator:
        paths = self.space.paths
        faults = {
            f"params{paths[b.weight]} and params{paths[b.bias]} share a Kronecker block, so give them one "
            "weight.": weights[b.weight] != weights[b.bias]
            for b in self.blocks
            if b.bias is not None
        }
        return self._rescaled(guard(weights, faults))

    def _rescaled(self, weights: Leaves) -> Operator:
        pairs = zip(self.blocks, self.parts, strict=True)
        return replace(
            self,
            parts=tuple(self._scaled_part(part, weights[block.weight]) for block, part in pairs),
            rest=tuple(None if d is None else w * d for w, d in zip(weights, self.rest, strict=True)),
        )

    def _solve(self, v: Leaves, damping: Scalar) -> tuple[Leaves, Faults]:
        return self._function(lambda x: 1 / (x + damping), v), {}

    def _inverse_root(self, noise: Leaves, damping: Scalar) -> Leaves:
        return self._function(lambda x: (x + damping) ** -0.5, noise)

    def _logdet(self, damping: Scalar) -> Array:
        return jnp.asarray(sum(jnp.log(x + damping).sum() for x in self._all_eigenvalues()))

    def _largest(self, k: int) -> tuple[Array, Faults]:
        return jax.lax.top_k(ravel(self._all_eigenvalues()), k)[0], {}

    def _all_eigenvalues(self) -> Leaves:
        return [spectrum.values for spectrum in self._spectra()] + [d for d in self.rest if d is not None]

    def _factorized(self, damping: Scalar) -> Operator:
        return self.diagonalized()

    def _part(self, block: Block) -> Any:
        return next((p for b, p in zip(self.blocks, self.parts, strict=True) if b.key == block.key), None)

    def _merged(self, other: "BlockDiagonal") -> Operator:
        """A layer may be a block in only one of the two, as the head of one task is."""
        blocks = self.blocks + tuple(block for block in other.blocks if self._part(block) is None)
        taken = [leaf for block in blocks for leaf in block.leaves]
        for leaf in taken:
            if taken.count(leaf) > 1:
                raise ValueError(
                    f"The two Fishers read params{self.space.paths[leaf]} as different Kronecker blocks, so "
                    "they cannot be merged. Keep one term a task with penalty_a + penalty_b."
                )
        rest = tuple(
            None if i in taken or x is None or y is None else x + y
            for i, (x, y) in enumerate(zip(self.rest, other.rest, strict=True))
        )
        parts = tuple(
            other._merged_part(self, b) if self._part(b) is None else self._merged_part(other, b)
            for b in blocks
        )
        return replace(self, count=self.count + other.count, blocks=blocks, parts=parts, rest=rest)

    def _grown(self, space: Space) -> Operator:
        blocks, parts = [], []
        for block, part in zip(self.blocks, self.parts, strict=True):
            paths = [self.space.paths[leaf] for leaf in block.leaves]
            new, places = algebra.grow_block(
                block, paths[0], tuple(map(space.paths.index, paths)), space.shapes
            )
            blocks.append(new)
            parts.append(self._grown_part(part, new.sizes, places))
        rest = grown(self.rest, self.space, space, self.count.dtype)
        return replace(self, space=space, blocks=tuple(blocks), parts=tuple(parts), rest=tuple(rest))


@pytree
class Kronecker(BlockDiagonal):
    """K-FAC. Each block is A ⊗ G, and acts on its layer's matrix V as A·V·G."""

    def _matvec(self, v: Leaves) -> Leaves:
        matrices = [
            sandwich(a, block.gather(v), g) for block, (a, g) in zip(self.blocks, self.parts, strict=True)
        ]
        return assemble(self.blocks, matrices, self._on_rest(lambda d: d, v))

    def _diagonal(self) -> Leaves:
        return assemble(
            self.blocks, [_outer(*map(algebra.diagonal_of, part)) for part in self.parts], self.rest
        )

    def _spectra(self) -> Sequence[Spectrum]:
        pairs = [(algebra.eigen(a), algebra.eigen(g)) for a, g in self.parts]
        return [Spectrum(left, right, _outer(a, g)) for (a, left), (g, right) in pairs]

    def _part_traces(self, part: Factors) -> Factors:
        return algebra.partial_traces_of(*part)

    def _scaled_part(self, part: Factors, factor: Array) -> Factors:
        a, g = part
        return Factors(a, factor * g)

    def _merged_part(self, other: "Kronecker", block: Block) -> Factors:
        return algebra.from_partial_traces([self.partial_traces(block), other.partial_traces(block)])

    def _grown_part(self, part: Factors, sizes: tuple[int, ...], places: list[np.ndarray]) -> Factors:
        a, g = (
            _place(part[side - 1], sizes, places, (0, side, side)[: part[side - 1].ndim]) for side in (1, 2)
        )
        return Factors(a, g)


@pytree
class EigenKronecker(BlockDiagonal):
    """EKFAC. Each block has the eigenvectors of a Kronecker product, and its own eigenvalue for each."""

    def _spectra(self) -> Sequence[Spectrum]:
        return [Spectrum(*part) for part in self.parts]

    def _matvec(self, v: Leaves) -> Leaves:
        return self._function(lambda x: x, v)

    def _diagonal(self) -> Leaves:
        return assemble(self.blocks, [diagonal_in(part, None, None) for part in self.parts], self.rest)

    def _part_traces(self, part: Spectrum) -> Factors:
        left, right, values = part
        a, g = (
            x if q is None else (q * x[:, None]) @ q.mT
            for q, x in ((left, values.sum(2)), (right, values.sum(1)))
        )
        return Factors(a, g)

    def _scaled_part(self, part: Spectrum, factor: Array) -> Spectrum:
        left, right, values = part
        return Spectrum(left, right, factor * values)

    def _merged_part(self, other: "EigenKronecker", block: Block) -> Spectrum:
        """The eigenvectors of the merged partial traces, and the exact diagonal of the sum in them."""
        factors = algebra.from_partial_traces([self.partial_traces(block), other.partial_traces(block)])
        left, right = (algebra.eigen(factor)[1] for factor in factors)
        theirs = other._part(block) or Spectrum(None, None, block.gather(other._diagonal()))
        values = diagonal_in(self._part(block), left, right) + diagonal_in(theirs, left, right)
        return Spectrum(left, right, values)

    def _grown_part(self, part: Spectrum, sizes: tuple[int, ...], places: list[np.ndarray]) -> Spectrum:
        def widened(basis: Array | None, side: int) -> Array | None:
            if basis is None:
                return None
            fresh = 1 - _place(jnp.ones(basis.shape[:2], basis.dtype), sizes, places, (0, side))
            return _place(basis, sizes, places, (0, side, side)) + algebra.in_form(fresh, 3)

        left, right, values = part
        return Spectrum(widened(left, 1), widened(right, 2), _place(values, sizes, places, (0, 1, 2)))


def apply_spectrum(spectrum: Spectrum, f: Callable[[Array], Array], matrix: Array) -> Array:
    left, right, values = spectrum
    return sandwich(left, f(values) * sandwich(transposed(left), matrix, right), transposed(right))


def diagonal_in(spectrum: Spectrum, left: Array | None, right: Array | None) -> Array:
    """The diagonal of a block in the basis left ⊗ right."""

    def overlap(new: Array | None, old: Array | None) -> Array | None:
        rotation = transposed(new) if old is None else sandwich(transposed(new), old, None)
        return None if rotation is None else rotation**2

    old_left, old_right, values = spectrum
    return sandwich(overlap(left, old_left), values, transposed(overlap(right, old_right)))


def _outer(rows: Array, cols: Array) -> Array:
    return rows[:, :, None] * cols[:, None, :]


def _place(x: Array, sizes: tuple[int, ...], places: list[np.ndarray], roles: tuple[int, ...]) -> Array:
    """`x`, whose axes have the given roles, scattered into the zeros of a grown block."""
    return jnp.zeros([sizes[r] for r in roles], x.dtype).at[np.ix_(*(places[r] for r in roles))].set(x)
