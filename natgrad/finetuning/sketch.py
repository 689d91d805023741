"""K-FAC with factors of low rank, which fits in memory for a model of any width.

A matrix with inputs a and output cotangents g has the Fisher block F ≈ (Σ a·aᵀ / positions) ⊗ (Σ g·gᵀ / Σ w).
It is kept as its partial traces A and G, so that F ≈ A ⊗ G / tr A, because those add up over batches.
Neither is ever formed. Of each M, the sums give M·Ω for a few directions Ω, and Nyström's approximation

    M ≈ R·Rᵀ + a diagonal,  where R = M·Ω·(Ωᵀ·M·Ω)^(−½)

is exact within them. A first pass over some of the rows turns Ω towards the largest eigenvalues.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, all_finite, guard
from natgrad.estimation.estimators import cotangents, weighted_root
from natgrad.estimation.examples import PerExample
from natgrad.estimation.layers import Cotangents, LayerValues, contract, rotated, scatter
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.estimation.reading import NOT_FINITE
from natgrad.files import Format, to_numpy
from natgrad.finetuning.devices import placed
from natgrad.finetuning.measuring import inverse_weights
from natgrad.likelihoods import Likelihood
from natgrad.model import Batch, Model, information_weights, masked, parts_of, row_count
from natgrad.operators.blocks import Block, each_matrix, eigen, sandwich, times
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, working_dtype
from natgrad.tracing.noise import key_for_row

RANK = 256
_FIRST_PASS = 4  # it reads one chunk in so many
_FORMAT = Format("natgrad fisher sketch", 1, "natgrad.finetune", "Delete it, and it is estimated again.")


class SketchedFactor(NamedTuple):
    """Matrices M, as a `root` [groups, n, k] with root·rootᵀ ≈ M, and M's exact `diagonal` [groups, n]."""

    root: Array
    diagonal: Array


@dataclass(frozen=True, eq=False)
class FisherSketch:
    """The Fisher that fine-tuning takes its directions from. `a + b` is that of both sets of rows.

    Attributes:
        factors: By the path of each matrix, its A and G.
    """

    factors: Mapping[str, Sequence[SketchedFactor]]

    def __add__(self, other: "FisherSketch") -> "FisherSketch":
        def added(x: SketchedFactor, y: SketchedFactor) -> SketchedFactor:
            return SketchedFactor(jnp.concatenate([x.root, y.root], -1), x.diagonal + y.diagonal)

        shared = [path for path in self.factors if path in other.factors]
        return FisherSketch({k: list(map(added, self.factors[k], other.factors[k])) for k in shared})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file, atomically."""
        leaves = jax.tree.leaves(dict(self.factors))
        _FORMAT.write(path, sorted(self.factors), {str(i): to_numpy(leaf) for i, leaf in enumerate(leaves)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "FisherSketch":
        """What `save` wrote."""
        _, paths, arrays = _FORMAT.read(path)
        leaves = (jnp.asarray(arrays.pop(str(i))) for i in range(len(arrays)))
        return cls({name: [SketchedFactor(next(leaves), next(leaves)) for _ in "AG"] for name in paths})


def sketch_fisher(
    model: Model, params: PyTree, matrices: Mapping[str, Block], chunks: Sequence[Batch]
) -> FisherSketch:
    """The factors of `matrices` on the rows of `chunks`."""
    dtype, rng = working_dtype(params), np.random.default_rng(0)

    def sums_over(some: Sequence[Batch], directions: Any) -> Any:
        total = jax.tree.map(
            lambda x: SketchedFactor(jnp.zeros_like(x), jnp.zeros_like(x[..., 0])), directions
        )
        shares = inverse_weights(model, some).astype(dtype)
        for i, chunk in enumerate(some):
            total = jax.block_until_ready(_added(total, model, params, directions, placed(chunk), shares, i))
        return total

    def random(groups: int, n: int) -> Array:
        return jnp.asarray(rng.standard_normal((1, n, min(n, RANK))).astype(dtype).repeat(groups, 0))

    directions = {path: [random(x.sizes[0], n) for n in x.sizes[1:]] for path, x in matrices.items()}
    sums = sums_over(chunks[::_FIRST_PASS], directions)
    directions = {path: [_orthonormal(x.root) for x in sums.pop(path)] for path in matrices}
    sums = sums_over(chunks, directions)
    factors = {path: list(map(_nystrom, sums.pop(path), directions.pop(path))) for path in matrices}
    return FisherSketch(guard(factors, {NOT_FINITE: ~all_finite(factors)}))


def sampled_cotangent(likelihood: Likelihood, outputs: Array, batch: Batch, key: Array) -> Array:
    """A random c whose gradient d = Jᵀc has Σ w·F as the mean of d·dᵀ.

    A stopped run makes these draws again to find its coordinates, so they must not change between releases.
    """
    rows = jnp.arange(len(outputs), dtype=jnp.int32)
    if not likelihood.has_root:
        return cotangents("sampled", likelihood, outputs, batch, rows, key)[0](jnp.int32(0))
    keys = jax.vmap(key_for_row, (None, 0))(key, rows)
    signs = jax.vmap(lambda own: jax.random.rademacher(own, outputs.shape[1:], outputs.dtype))(keys)
    return weighted_root(likelihood, outputs, information_weights(likelihood, outputs, batch), signs)


@jax.jit
def _orthonormal(x: Array) -> Array:
    return each_matrix(lambda matrix: jnp.linalg.qr(matrix)[0], x)


@jax.jit
@precise
def _nystrom(sums: SketchedFactor, directions: Array) -> SketchedFactor:
    """From M·Ω, which `sums` has in the place of its root."""
    values, vectors = eigen(directions.mT @ sums.root)
    inverse_roots = jnp.where(values > 0, jax.lax.rsqrt(values), 0)
    return sums._replace(root=sandwich(None, sums.root, vectors) * inverse_roots[:, None])


@functools.partial(jax.jit, donate_argnums=0)
def _added(
    total: Any, model: Model, params: PyTree, directions: Any, chunk: Batch, shares: Array, number: int
) -> Any:
    """`total` and one chunk's sums. `shares` is 1 / Σ w for each likelihood."""
    space, names = Space.of(params), sorted(directions)
    frozen = dict(zip(space.paths, jax.tree.leaves(params), strict=True))
    own = {path: frozen.pop(path) for path in names}

    def apply(own: dict, inputs: PyTree, context: tuple) -> Any:
        whole = space.unflatten([(own | context[0])[path] for path in space.paths])
        return model.outputs(whole, Batch(inputs, context=context[1]))

    parts = parts_of(Model(apply, model.likelihood), chunk._replace(context=(frozen, chunk.context)))
    traced = [PerExample(part.model, own, part.batch) for part in parts]
    keys = jax.random.split(jax.random.fold_in(jax.random.key(0), number), len(parts))
    rows = jnp.arange(row_count(chunk), dtype=jnp.int32)
    for i, found in enumerate(find_layers(traced, MAX_FACTOR_SIZE).by_part):
        layers = [layer._replace(matrix=layer.matrix.without_bias()) for layer in found]
        batch = masked(parts[i].batch, separate=True)
        outputs, pull, seen = traced[i].backward(layers, batch, rows)
        cotangent = sampled_cotangent(parts[i].model.likelihood, outputs, batch, keys[i])
        at_sites = pull(cotangent * jnp.sqrt(shares[i]).astype(outputs.dtype)).at_sites
        for layer in layers:
            path, values = names[layer.matrix.weight], LayerValues(layer, seen, len(rows), shares.dtype)
            total[path] = _with_partial_traces(total[path], values, at_sites, directions[path])
    return total


def _with_partial_traces(
    total: Any, values: LayerValues, at_sites: Cotangents, directions: list[Array]
) -> Any:
    """Add A·Ω, G·Ω and the diagonals. A position that no gradient reaches, as in padding, is left out."""
    for term in values.layer.terms:
        a, g = values.inputs(term), values.cotangents(term, at_sites)
        counts = (g != 0).any(-1)
        for_a, for_g = reversed(directions) if term.swapped else directions
        if a.ndim == 3:  # a lookup, whose inputs are one-hot
            inputs = SketchedFactor(jnp.zeros_like(for_a), scatter(a, counts.astype(g.dtype), for_a.shape[1]))
        else:
            inputs = _second_moment(jnp.where(counts[..., None], a, 0), for_a)
        outputs, positions = _second_moment(g, for_g), jnp.maximum(counts.sum((0, 2)), 1).astype(g.dtype)
        traces = [
            jax.tree.map(functools.partial(times, other.diagonal.sum(1) / positions), own)
            for own, other in ((inputs, outputs), (outputs, inputs))
        ]
        total = jax.tree.map(jnp.add, total, traces[::-1] if term.swapped else traces)
    return total


def _second_moment(x: Array, directions: Array) -> SketchedFactor:
    return SketchedFactor(contract(x, rotated(x, directions)), (x**2).sum((0, 2)))
