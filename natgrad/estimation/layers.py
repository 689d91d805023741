"""A layer is a Kronecker block with the sites that use it. This reads their a and g in the block's terms."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.operators.blocks import Block, extent
from natgrad.tracing.derived_views import Scale
from natgrad.tracing.interpreter import Path, Seen
from natgrad.tracing.sites import Site
from natgrad.tracing.views import View

Cotangents = Mapping[Path, Array]
Bases = tuple[Array | None, Array | None]


class Use(NamedTuple):
    """A site, and where its groups, inputs and outputs lie among the block's. A slice has only some."""

    site: Site
    groups: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray


class Term(NamedTuple):
    """Uses that read a block the same way round. In a `swapped` term, the inputs run along the columns.

    The positions come in segments. The uses of one segment share theirs: they lie in different groups, or
    make different outputs from the same inputs, as the three parts of a fused attention weight do.
    """

    segments: tuple[tuple[Use, ...], ...]
    swapped: bool

    @property
    def sites(self) -> list[Site]:
        return [use.site for segment in self.segments for use in segment]

    @property
    def positions(self) -> list[int]:
        return [segment[0].site.positions for segment in self.segments]

    def presence(self, groups: int) -> np.ndarray:
        """Whether each group has a use at each position."""
        segments = [
            np.isin(np.arange(groups), np.concatenate([use.groups for use in x])) for x in self.segments
        ]
        return np.stack(segments, 1).repeat(self.positions, 1)


class Layer(NamedTuple):
    """A weight that is read as the `matrix` `[groups, rows, cols]`.

    Attributes:
        terms: Its uses. There are none in a part of the objective that the weight does not reach.
        full: Whether the factors of its rows and of its columns are full, or diagonal.
        masked: Whether a constant multiplies it entry by entry. Each column then meets inputs of its own.
    """

    matrix: Block
    terms: tuple[Term, ...]
    full: tuple[bool, bool]
    masked: bool = False

    @property
    def block(self) -> Block:
        """The Kronecker block: the matrix or, if that is masked, a group for each of its columns."""
        groups, rows, cols = self.matrix.roles
        return self.matrix._replace(roles=(groups + cols, rows, ())) if self.masked else self.matrix

    @property
    def sites(self) -> list[Site]:
        return [site for term in self.terms for site in term.sites]

    @property
    def factor_shapes(self) -> list[tuple[int, ...]]:
        groups, *sizes = self.block.sizes
        return [(groups, n, n) if full else (groups, n) for n, full in zip(sizes, self.full, strict=True)]


def masks_of(site: Site) -> list[Scale]:
    """The site's scales that neither its inputs nor its cotangents can take. A lookup's inputs take none."""
    _, inputs, outputs = site.roles
    changing = [scale for scale in site.view.scales if scale.changes_along(inputs)]
    return [scale for scale in changing if site.kind == "lookup" or scale.changes_along(outputs)]


def output_scales_of(site: Site) -> list[Scale]:
    """The site's scales that multiply its cotangents. The others, unless they are masks, take its inputs."""
    _, inputs, outputs = site.roles
    steady = [scale for scale in site.view.scales if not scale.changes_along(inputs)]
    return [scale for scale in steady if site.kind == "lookup" or scale.changes_along(outputs)]


class LayerValues:
    """A layer on a chunk of `size` examples, given the operands that the forward pass has `seen`.

    Arrays are `[examples, groups, positions, n]`. A lookup's inputs are row numbers, with no last axis.
    """

    def __init__(self, layer: Layer, seen: Seen, size: int, dtype: Any) -> None:
        self.layer, self.seen, self.size, self.dtype = layer, seen, size, dtype
        self._groups, *self._sides = map(extent, layer.matrix.roles)

    def inputs(self, term: Term) -> Array:
        """a. A joined bias is one more input, which is 1."""
        segments = []
        for segment in term.segments:
            distinct = {use.groups.tobytes(): use for use in segment}.values()
            segments.append(functools.reduce(jnp.add, (self._inputs(use, term.swapped) for use in distinct)))
        a = jnp.concatenate(segments, 2)
        return a if self.layer.matrix.bias is None else jnp.concatenate([a, jnp.ones_like(a[..., :1])], -1)

    def cotangents(self, term: Term, at_sites: Cotangents) -> Array:
        """g."""
        segments = (
            [self._cotangents(use, at_sites, term.swapped) for use in segment] for segment in term.segments
        )
        return jnp.concatenate([functools.reduce(jnp.add, segment) for segment in segments], 2)

    def gradients(self, at_sites: Cotangents, bases: Bases = (None, None)) -> Array:
        """Each example's Σₚ aₚ·gₚᵀ as the block, `[examples, groups, rows, cols]`, in the given bases."""
        if self.layer.masked:
            columns = self.by_column(self._outer_products(at_sites, (None, None)))[..., 0] * self.mask()[None]
            return (columns if bases[0] is None else jnp.einsum("bgi,gij->bgj", columns, bases[0]))[..., None]
        return self._outer_products(at_sites, bases)

    def total_gradient(self, at_sites: Cotangents) -> Array:
        """The sum of `gradients`, with none of them built."""
        total = jnp.zeros(self.layer.matrix.sizes, self.dtype)
        for term in self.layer.terms:
            a, g = self.inputs(term), self.cotangents(term, at_sites)
            product = scatter(a, g, total.shape[1]) if a.ndim == 3 else contract(a, g)
            total += product.mT if term.swapped else product
        return self.by_column(total) * self.mask()[..., None] if self.layer.masked else total

    def mask(self) -> Array:
        """What multiplies each input of each column of a masked layer, `[groups · cols, rows]`."""
        block, whole = self.layer.block, View.whole(0, self.layer.matrix.shape)
        scales = [
            self._scale(s, whole.axes, whole.start) for site in self.layer.sites[:1] for s in masks_of(site)
        ]
        leaves: Any = {block.weight: jnp.broadcast_to(math.prod(scales), block.shape).astype(self.dtype)}
        return block.gather(leaves | {block.bias: jnp.ones(block.bias_shape, self.dtype)})[..., 0]

    @staticmethod
    def by_column(x: Array) -> Array:
        """`[..., groups, rows, cols]` as `[..., groups · cols, rows, 1]`."""
        return x.mT.reshape(*x.shape[:-3], -1, x.shape[-2], 1)

    def _outer_products(self, at_sites: Cotangents, bases: Bases) -> Array:
        total, height = [], self.layer.matrix.sizes[1]
        for term in self.layer.terms:
            a = rotated(self.inputs(term), bases[term.swapped])
            g = rotated(self.cotangents(term, at_sites), bases[not term.swapped])
            if a.ndim == 3:
                total.append(jax.vmap(lambda rows, values: scatter(rows[None], values[None], height))(a, g))
            else:
                total.append(jnp.einsum("bgpi,bgpo->bgoi" if term.swapped else "bgpi,bgpo->bgio", a, g))
        return functools.reduce(
            jnp.add, total or [jnp.zeros((self.size, *self.layer.matrix.sizes), self.dtype)]
        )

    def _scale(self, scale: Scale, axes: Sequence[Any], start: Sequence[int]) -> Array:
        return scale.at(self.seen[scale.path][0][0], axes, start, self.layer.matrix.shape).astype(self.dtype)

    def _inputs(self, use: Use, swapped: bool) -> Array:
        site, size = use.site, self._sides[swapped]
        a = jax.vmap(site.inputs, axis_size=self.size)(*self.seen[site.path])
        if site.kind == "lookup":
            if not np.array_equal(use.inputs, np.arange(size)):
                a = jnp.asarray(np.append(use.inputs, size), a.dtype)[a]  # out of range stays so
            return _spread(a, use.groups, self._groups, 1)
        a, elsewhere = a.astype(self.dtype), masks_of(site) + output_scales_of(site)
        for scale in (scale for scale in site.view.scales if scale not in elsewhere):
            a *= self._scale(scale, site.roles, site.view.start).mT[None]
        return _spread(_spread(a, use.inputs, size, 3), use.groups, self._groups, 1)

    def _cotangents(self, use: Use, at_sites: Cotangents, swapped: bool) -> Array:
        site = use.site
        g = jax.vmap(site.cotangents)(at_sites[site.path]).astype(self.dtype)
        for scale in output_scales_of(site):
            g *= self._scale(scale, site.roles, site.view.start)[None]
        return _spread(_spread(g, use.outputs, self._sides[not swapped], 3), use.groups, self._groups, 1)


def _spread(x: Array, places: np.ndarray, size: int, axis: int) -> Array:
    """`x`, put at `places` along an axis of zeros of length `size`."""
    if (np.diff(places) == 1).all():
        edges = (int(places[0]), size - 1 - int(places[-1]))
        return jnp.pad(x, [edges if i == axis else (0, 0) for i in range(x.ndim)]) if any(edges) else x
    sources = np.full(size, len(places))
    sources[places] = np.arange(len(places))
    return jnp.take(x, sources, axis, fill_value=0)


def rotated(x: Array, basis: Array | None) -> Array:
    return x if basis is None else jnp.einsum("bgpi,gij->bgpj", x, basis)


def contract(x: Array, y: Array) -> Array:
    """Σ x·yᵀ over examples and positions."""
    if x.shape[1] == 1:  # a plain matrix product is faster than a batch of one
        return (x.reshape(-1, x.shape[-1]).T @ y.reshape(-1, y.shape[-1]))[None]
    return jnp.einsum("bgpi,bgpo->gio", x, y)


def scatter(rows: Array, values: Array, size: int) -> Array:
    """Sum `values[b, g, p]` into row `rows[b, g, p]` of group g."""
    groups = jnp.arange(rows.shape[1])[None, :, None]
    zeros = jnp.zeros((rows.shape[1], size, *values.shape[3:]), values.dtype)
    return zeros.at[groups, rows].add(values, mode="drop")
