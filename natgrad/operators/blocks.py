"""How a parameter is read as a stack of matrices, and the algebra of the factors that act on one.

A block is an array `[groups, rows, cols]`. A factor is `[groups, n, n]`, or `[groups, n]` when diagonal.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Pair = tuple[Array, Array]


class Factors(NamedTuple):
    """A block A ⊗ G. For a layer, A comes from its inputs and G from its outputs' cotangents."""

    rows: Array
    cols: Array


class Spectrum(NamedTuple):
    """A block's eigenvalues `[groups, rows, cols]` in the basis left ⊗ right. None is the identity."""

    left: Array | None
    right: Array | None
    values: Array


class Atom(NamedTuple):
    """A run of `size` entries, `step` apart along one `axis` of a leaf. Reshapes split axes into atoms.

    A negative step runs backwards. A step of 0 repeats one entry, as broadcasting does.
    """

    axis: int
    size: int
    step: int


Atoms = tuple[Atom, ...]


def extent(atoms: Sequence[Atom]) -> int:
    return math.prod(atom.size for atom in atoms)


class Block(NamedTuple):
    """The leaf with index `weight` as `[groups, rows, cols]`. A joined `bias` is one more row."""

    weight: int
    shape: tuple[int, ...]
    roles: tuple[Atoms, Atoms, Atoms]
    bias: int | None = None
    bias_shape: tuple[int, ...] = ()

    @property
    def sizes(self) -> tuple[int, int, int]:
        groups, rows, cols = map(extent, self.roles)
        return groups, rows + (self.bias is not None), cols

    @property
    def leaves(self) -> tuple[int, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    @property
    def key(self) -> tuple:
        """Equal for blocks that put every entry in the same place."""
        return self.leaves, tuple(tuple(a for a in role if a.size != 1) for role in self.roles)

    def without_bias(self) -> "Block":
        return self._replace(bias=None, bias_shape=())

    def _orders(self) -> tuple[list[Atom], list[Atom]]:
        """The atoms in the order of the leaf's memory, and in the order of the block's."""
        atoms = [atom for role in self.key[1] for atom in role]
        return sorted(atoms, key=lambda atom: (atom.axis, -abs(atom.step))), atoms

    def gather(self, leaves: Sequence[Array]) -> Array:
        groups, _, cols = self.sizes
        matrix = _rearrange(leaves[self.weight], *self._orders()).reshape(groups, extent(self.roles[1]), cols)
        if self.bias is None:
            return matrix
        return jnp.concatenate([matrix, leaves[self.bias].reshape(groups, 1, cols)], 1)

    def scatter(self, matrix: Array) -> dict[int, Array]:
        """The inverse of `gather`: the block's leaves, by index."""
        weight = _rearrange(matrix[:, : extent(self.roles[1])], *reversed(self._orders()))
        bias = {} if self.bias is None else {self.bias: matrix[:, -1].reshape(self.bias_shape)}
        return {self.weight: weight.reshape(self.shape), **bias}


def _rearrange(x: Array, source: list[Atom], target: list[Atom]) -> Array:
    x = x.reshape([atom.size for atom in source])
    x = jnp.flip(x, [i for i, atom in enumerate(source) if atom.step < 0])
    return x.transpose([source.index(atom) for atom in target])


def assemble(blocks: Sequence[Block], matrices: Sequence[Array], rest: Sequence[Array | None]) -> list[Array]:
    """All leaves: those of each block from its matrix, and the others from `rest`."""
    leaves = dict(enumerate(rest))
    for block, matrix in zip(blocks, matrices, strict=True):
        leaves.update(block.scatter(matrix))
    return list(leaves.values())  # type: ignore[arg-type]


def sandwich(left: Array | None, matrix: Array, right: Array | None) -> Array:
    """left · matrix · right, for each group. None is the identity."""
    if left is not None:
        matrix = left @ matrix if left.ndim == 3 else left[:, :, None] * matrix
    if right is not None:
        matrix = matrix @ right if right.ndim == 3 else matrix * right[:, None, :]
    return matrix


def transposed(basis: Array | None) -> Array | None:
    return None if basis is None else basis.mT


def diagonal_of(factor: Array) -> Array:
    return factor if factor.ndim == 2 else jnp.diagonal(factor, axis1=1, axis2=2)


def trace_of(factor: Array) -> Array:
    return diagonal_of(factor).sum(1)


def times(scale: Array, factor: Array) -> Array:
    """Scale each group's factor by its own number."""
    return scale.reshape((-1,) + (1,) * (factor.ndim - 1)) * factor


def in_form(factor: Array, ndim: int) -> Array:
    """A factor as a diagonal (`ndim` 2) or in full (3)."""
    if factor.ndim == ndim:
        return factor
    return (
        diagonal_of(factor)
        if ndim == 2
        else factor[:, :, None] * jnp.eye(factor.shape[1], dtype=factor.dtype)[None]
    )


def partial_traces_of(a: Array, g: Array) -> Factors:
    """The partial traces of A ⊗ G."""
    return Factors(times(trace_of(g), a), times(trace_of(a), g))


def from_partial_traces(terms: Sequence[Pair]) -> Factors:
    """The Kronecker product with the same two partial traces as a sum, in the form of its first term.

    For terms Aᵢ ⊗ Gᵢ: A = Σ tr Gᵢ·Aᵢ / s and G = Σ tr Aᵢ·Gᵢ, where s = Σ tr Aᵢ·tr Gᵢ.
    """
    a, g = (jnp.asarray(sum(in_form(x, side[0].ndim) for x in side)) for side in zip(*terms, strict=True))
    total = trace_of(a)
    return Factors(times(1 / jnp.where(total == 0, 1, total), a), g)


def each_matrix(function: Callable[..., Any], *stacks: Array) -> Any:
    """Map a factorisation over the groups.

    On a CPU it goes one by one: two batched LAPACK calls at once can deadlock jaxlib's thread pool.
    """
    if jax.default_backend() == "cpu" and len(stacks[0]) > 1:
        return jax.lax.map(lambda args: function(*args), stacks)
    return jax.vmap(function)(*stacks)


def eigen(factor: Array) -> tuple[Array, Array | None]:
    """Eigenvalues and eigenvectors (None for a diagonal factor). What is only rounding becomes 0."""
    if factor.ndim == 2:
        return factor, None
    values, vectors = each_matrix(jnp.linalg.eigh, factor)
    noise = jnp.maximum(-values[:, :1], 4 * jnp.finfo(values.dtype).eps * values[:, -1:])
    return jnp.where(values <= noise, 0, values), vectors


def grow_block(
    block: Block, path: str, leaves: tuple[int, ...], shapes: Sequence[tuple[int, ...]]
) -> tuple[Block, list[np.ndarray]]:
    """The block of the widened `leaves`, and where the old groups, rows and columns lie in it."""
    shape = shapes[leaves[0]]
    roles = tuple(
        tuple(
            a._replace(size=shape[a.axis]) if (a.size, a.step) == (block.shape[a.axis], 1) else a
            for a in role
        )
        for role in block.roles
    )
    new = Block(leaves[0], shape, roles)  # type: ignore[arg-type]
    if block.bias is not None:
        new = new._replace(bias=leaves[1], bias_shape=shapes[leaves[1]])
    groups, _, cols = new.sizes
    if extent(sum(roles, ())) != math.prod(shape) or (
        block.bias is not None and math.prod(new.bias_shape) != groups * cols
    ):
        raise ValueError(
            f"params{path} cannot grow from {block.shape} to {shape} as a Kronecker block: a reshape splits "
            'the widened axis, or the bias did not grow with it. A structure="diagonal" penalty can.'
        )
    places = [
        np.arange(extent(after))
        .reshape([a.size for a in after])[tuple(slice(a.size) for a in before)]
        .ravel()
        for before, after in zip(block.roles, roles, strict=True)
    ]
    if block.bias is not None:
        places[1] = np.append(places[1], extent(roles[1]))
    return new, places
