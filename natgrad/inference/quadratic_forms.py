"""Each example's (Jᵀc)ᵀ·Σ·(Jᵀc′) for output cotangents c and c′: a self-influence, or outputs' covariance.

A layer that is used once has the gradient a·gᵀ, and its share follows from a and g alone. Only layers that
are shared over positions, and leaves outside any layer, have their gradients built.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.estimation.chunks import default_chunk_size
from natgrad.estimation.examples import PerExample
from natgrad.estimation.layers import Cotangents, Layer, LayerValues, rotated
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.inference.inverse import Inverse, InverseRoot, SolvedInverse, SpectralInverse
from natgrad.model import Batch, map_rows, row_count
from natgrad.operators.space import working_dtype

COUPLED_ROWS = (
    "The model couples its examples, as BatchNorm does in training mode, so one example has no gradient of "
    "its own. Use evaluation mode, and pass any per-row array in `inputs`."
)
Share = Callable[[Cotangents], Array]  # from the sites' cotangents [K, examples, …] to [examples, K, K]


class Forms:
    """The forms of a model under one Σ."""

    def __init__(self, examples: PerExample, inverse: Inverse) -> None:
        self.examples, self.inverse, self.dtype = examples, inverse, working_dtype(examples.leaves)
        self.layers: list[Layer] = []
        self.parts: list[InverseRoot | None] = []
        if isinstance(inverse, SpectralInverse):
            for layer in find_layers([examples], MAX_FACTOR_SIZE).by_part[0]:
                self._take(layer, inverse)

    def _take(self, layer: Layer, inverse: SpectralInverse) -> None:
        """Work from the layer's sites, unless Σ reads its leaves as some other block."""
        block = layer.block
        matches = [part for b, part in zip(inverse.blocks, inverse.parts, strict=True) if b.key == block.key]
        if not matches and any(leaf in block.leaves for b in inverse.blocks for leaf in b.leaves):
            return
        if not matches and any(inverse.rest[leaf] is not None for leaf in block.leaves):
            pairs = zip(inverse.rest, inverse.space.shapes, strict=True)
            scales = [jnp.zeros(shape, self.dtype) if s is None else s for s, shape in pairs]
            matches = [InverseRoot(None, None, block.gather(scales))]
        self.layers.append(layer)
        self.parts.append(matches[0] if matches else None)  # None: the layer is held fixed

    def chunk_size(self, width: int) -> int:
        """The rows to take at once, with `width` cotangents for each."""
        numbers = self.examples.space.size + width
        for layer, part in zip(self.layers, self.parts, strict=True):
            (groups, rows, cols), positions = layer.block.sizes, _positions(layer)
            kind = "held" if part is None else _kind(layer, part)
            numbers += groups * positions * (cols + (positions if kind == "lookup" else rows))
            numbers -= groups * rows * cols * (kind != "shared")
        return default_chunk_size(self.examples, width * numbers)

    def of(self, chunk: Batch, rows: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The chunk's outputs, and the map from K cotangents `[K, examples, …]` to `[examples, K, K]`."""
        outputs, pull, seen = self.examples.backward(self.layers, chunk, rows)
        pairs = zip(self.layers, self.parts, strict=True)
        shares = [
            _share(LayerValues(x, seen, len(rows), self.dtype), part) for x, part in pairs if part is not None
        ]

        def forms(cotangents: Array) -> Array:
            at_sites, gradients = jax.vmap(pull)(cotangents)
            total = jnp.zeros((len(rows), len(cotangents), len(cotangents)), self.dtype)
            return sum([share(at_sites) for share in shares] + self._outside_layers(gradients), total)

        return outputs, forms

    def _outside_layers(self, gradients: dict[int, Array]) -> list[Array]:
        """The shares of the leaves outside the layers, from their gradients `[K, examples, …]`."""
        if not gradients:
            return []
        inverse, lead = self.inverse, next(iter(gradients.values())).shape[:2]
        leaves = [
            gradients[i].astype(self.dtype) if i in gradients else jnp.zeros(lead + shape, self.dtype)
            for i, shape in enumerate(inverse.space.shapes)
        ]
        if isinstance(inverse, SolvedInverse):
            return list(map(_gram, leaves, _each(inverse.times)(leaves)))
        white = [
            _each(lambda leaves, block=block, part=part: part.whitened(block.gather(leaves)))(leaves)
            for block, part in zip(inverse.blocks, inverse.parts, strict=True)
            if any(leaf in gradients for leaf in block.leaves)
        ]
        white += [
            s[None, None] * leaves[i] for i, s in enumerate(inverse.rest) if s is not None and i in gradients
        ]
        return [_gram(x, x) for x in white]


def _each(function: Callable) -> Callable:
    return jax.vmap(jax.vmap(function))


def _gram(x: Array, y: Array) -> Array:
    x, y = (v.reshape(*v.shape[:2], math.prod(v.shape[2:])) for v in (x, y))
    return (x * y).sum(-1).T[..., None] if len(x) == 1 else jnp.einsum("kni,lni->nkl", x, y)


def _positions(layer: Layer) -> int:
    return sum(sum(term.positions) for term in layer.terms)


def _kind(layer: Layer, part: InverseRoot) -> str:
    if layer.masked or len(layer.terms) != 1 or layer.terms[0].swapped:
        return "shared"
    if layer.sites[0].kind == "lookup":
        return "lookup" if part.left is None and part.z is None else "shared"
    return "unshared" if _positions(layer) == 1 else "shared"


def _share(values: LayerValues, part: InverseRoot) -> Share:
    kind, term = _kind(values.layer, part), values.layer.terms[0]

    def shared(at_sites: Cotangents) -> Array:
        white = _each(part.scaled)(jax.vmap(lambda c: values.gradients(c, (part.left, part.right)))(at_sites))
        return _gram(white, white)

    if kind == "shared":
        return shared
    a = values.inputs(term)
    cotangents = jax.vmap(lambda at_sites: rotated(values.cotangents(term, at_sites), part.right))

    def lookup(at_sites: Cotangents) -> Array:
        """The gradient is zero but for the rows that were read. Positions that read the same one interact."""
        groups = jnp.arange(a.shape[1])[None, :, None]
        g = cotangents(at_sites) * part.scales.at[groups, a].get(mode="fill", fill_value=0)[None]
        same = (a[..., None] == a[..., None, :]).astype(g.dtype)
        return _gram(g, jnp.einsum("ngpq,kngqo->kngpo", same, g))

    if kind == "lookup":
        return lookup
    variances = _column_variances(rotated(a, part.left), part)[None]
    return lambda at_sites: _gram(g := cotangents(at_sites), variances * g)


def _column_variances(a: Array, part: InverseRoot) -> Array:
    """sⱼ = ‖Wⱼ·a‖² for each column j, so that the gradient a·gᵀ has the form Σⱼ sⱼ·gⱼ²."""
    variances = jnp.einsum("ngpi,gio->ngpo", a**2, part.scales**2)
    if part.z is None or part.beta is None:
        return variances
    along = jnp.einsum("ngpi,gio->ngpo", a, part.scales * part.z)
    shrinkage = part.beta * (2 - part.beta * (part.z**2).sum(1, keepdims=True))
    return jnp.maximum(variances - shrinkage[None] * along**2, 0)


def map_chunks(
    function: Callable[[Batch, Array], Any], batch: Batch, first_row: Array | int, size: int
) -> Any:
    """`function(chunk, rows)` on at most `size` rows at a time. Its results have an entry a row, in order."""
    n = row_count(batch)
    count = -(-n // size)
    index = jnp.minimum(jnp.arange(count * -(-n // count), dtype=jnp.int32), n - 1).reshape(count, -1)
    batch = map_rows(jnp.asarray, batch)
    results = jax.lax.map(
        lambda i: function(map_rows(lambda x: x[i], batch), jnp.int32(first_row) + i), index
    )
    return jax.tree.map(lambda x: x.reshape(index.size, *x.shape[2:])[:n], results)
