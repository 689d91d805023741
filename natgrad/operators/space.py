"""The shape of a parameter pytree, and vectors in it as flat lists of leaves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, is_float, is_key, promoted
from natgrad.sharding import mesh_of

Leaves = list[Array]


@dataclass(frozen=True)
class Space:
    """The paths and shapes of the leaves of `params`."""

    treedef: Any
    paths: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Space":
        pairs, treedef = jax.tree.flatten_with_path(tree)
        # Flax NNX hands the same parameters over now bare, now in a wrapper that adds ".value" to the path.
        paths = tuple(jax.tree_util.keystr(path).removesuffix(".value") for path, _ in pairs)
        for path, (_, leaf) in zip(paths, pairs, strict=True):
            is_array = hasattr(leaf, "dtype") or isinstance(leaf, int | float)
            if not is_array or jnp.issubdtype(getattr(leaf, "dtype", float), jnp.complexfloating):
                raise TypeError(
                    f"params{path} is {getattr(leaf, 'dtype', type(leaf).__name__)}, not a real array. Keep "
                    "only arrays in params; in Equinox: params, static = eqx.partition(net, eqx.is_array)."
                )
        return cls(treedef, paths, tuple(np.shape(leaf) for _, leaf in pairs))

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(math.prod(shape) for shape in self.shapes)

    def require(self, other: "Space", remedy: str = "") -> None:
        """Raise unless `other` has the same paths and shapes."""
        if (self.paths, self.shapes) == (other.paths, other.shapes):
            return
        ours, theirs = (dict(zip(s.paths, s.shapes, strict=True)) for s in (self, other))
        differences = [
            f"params{path}: expected {ours.get(path, 'no such leaf')}, got {theirs.get(path, 'no such leaf')}"
            for path in ours | theirs
            if ours.get(path) != theirs.get(path)
        ] or ["the leaves come in another order"]
        raise ValueError(f"The parameters have another shape. {'; '.join(differences[:4])}. {remedy}".strip())

    def require_within(self, larger: "Space") -> None:
        """Raise unless `larger` has every leaf under its path, with no axis shorter."""
        shapes = dict(zip(larger.paths, larger.shapes, strict=True))
        for path, before in zip(self.paths, self.shapes, strict=True):
            after = shapes.get(path)
            if after is None or len(after) != len(before) or any(map(int.__lt__, after, before)):
                raise ValueError(
                    f"params{path} had shape {before}, and now has {'gone' if after is None else after}. "
                    "grow only adds leaves and widens axes: keep every old leaf under its old path."
                )

    def flatten(self, tree: PyTree, remedy: str = "") -> Leaves:
        """The leaves of a vector in this space, in float32 at least."""
        self.require(Space.of(tree), remedy)
        return [as_float(leaf) for leaf in jax.tree.leaves(tree)]

    def unflatten(self, leaves: Sequence[Any]) -> PyTree:
        return jax.tree.unflatten(self.treedef, leaves)

    def unravel(self, vector: Array) -> Leaves:
        parts = jnp.split(vector, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]


def as_float(leaf: Any) -> Array:
    """A leaf in float32 at least. Keys, and the gradients of integers, hold no numbers and become zeros."""
    if getattr(leaf, "dtype", float) == jax.dtypes.float0 or is_key(leaf):
        return jnp.zeros(leaf.shape, jnp.float32)
    return jnp.asarray(leaf, working_dtype(leaf))


def in_float64(tree: PyTree) -> PyTree:
    """`tree` with each floating-point leaf in float64, which must be enabled."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float64) if is_float(x) else x, tree)


def working_dtype(tree: PyTree) -> Any:
    """float64 if any leaf is, and float32 otherwise."""
    return promoted(*(jnp.result_type(x) for x in jax.tree.leaves(tree) if is_float(x)))


def ravel(leaves: Sequence[Array]) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


def inner(first: Sequence[Array], second: Sequence[Array]) -> Array:
    # A product is one kernel where a sum is several, but explicit sharding refuses it.
    pairs = zip(first, second, strict=True)
    return jnp.asarray(sum(x @ y if x.ndim == 1 and not mesh_of((x, y)) else (x * y).sum() for x, y in pairs))


def sum_of_squares(x: Array) -> Array:
    """Along the first axis. As a product, it is several times faster on a CPU than `sum`."""
    return (jnp.ones(len(x), x.dtype) @ x.reshape(len(x), math.prod(x.shape[1:])) ** 2).reshape(x.shape[1:])


def pad(leaf: Array, shape: Sequence[int]) -> Array:
    """`leaf`, with zeros at the end of each axis up to `shape`."""
    return jnp.zeros(shape, leaf.dtype).at[tuple(slice(n) for n in leaf.shape)].set(leaf)


def grown(leaves: Sequence[Any], old: Space, new: Space, dtype: Any) -> list[Any]:
    """Leaves of `old` padded into `new`, matched by path. New leaves are zero, and None stays None."""
    known = dict(zip(old.paths, leaves, strict=True))
    leaves = [
        known.get(path, jnp.zeros((0,) * len(shape), dtype))
        for path, shape in zip(new.paths, new.shapes, strict=True)
    ]
    return [None if x is None else pad(x, shape) for x, shape in zip(leaves, new.shapes, strict=True)]
