"""The Fisher's own coordinates z, in which the adapter is trained.

With a matrix's Fisher F ≈ A ⊗ G, its change is

    scale · (A + α·I)^(−½) · Z · (G + γ·I)^(−½),  where Z = z_a·z_b for an adapter of low rank.

A step of Adam in z thus goes furthest in the directions that the kept predictions depend on least. K-FAC
gives only those directions. Each matrix's scale is measured, from the true Fisher of its coordinates.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.finetuning.devices import placed
from natgrad.finetuning.full import FullChange
from natgrad.finetuning.lora import LoRA, stacks
from natgrad.finetuning.measuring import inverse_weights
from natgrad.finetuning.sketch import FisherSketch, SketchedFactor, sampled_cotangent
from natgrad.model import Batch, masked, parts_of
from natgrad.operators.blocks import Block, eigen, sandwich
from natgrad.operators.pytrees import precise, pytree, static
from natgrad.operators.space import Space

Change = LoRA | FullChange
Point = dict[str, Any]  # z, which has the form of an adapter

# α and γ, in mean eigenvalues, as a least value and a multiple of the share of the trace that the sketch
# leaves out. A spectrum with a long tail, as in a language model, has no flat directions but only rare ones.
# An adapter that favours those learns its rows by heart. G is the noisier estimate.
_DAMPING = ((0.02, 1.0), (0.2, 3.0))
_RANDOM_SHARE = 0.15  # of the KL that is allowed, which a random z with entries of size 1 uses


@pytree
class FactorRoot:
    """S = diag(scale)·(I − basis·basisᵀ), for which S·Sᵀ = (M + damping·I)⁻¹."""

    scale: Array
    basis: Array

    def __matmul__(self, x: Array) -> Array:
        return self.scale[..., None] * (x - self.basis @ (self.basis.mT @ x))


@jax.jit
@precise
def _inverse_root(factor: SketchedFactor, damping: tuple[float, float]) -> FactorRoot:
    """For M = R·Rᵀ + D, scaled to a mean eigenvalue of 1. With C = D^(−½)·R, S = D^(−½)·(I + C·Cᵀ)^(−½)."""
    mean = factor.diagonal.mean(1, keepdims=True)
    mean = jnp.where(mean > 0, mean, 1)
    rest = jnp.maximum(factor.diagonal - (factor.root**2).sum(2), 0) / mean
    scale = jax.lax.rsqrt(rest + damping[0] + damping[1] * rest.mean(1, keepdims=True))
    c = (scale * jax.lax.rsqrt(mean))[..., None] * factor.root
    values, vectors = eigen(c.mT @ c)
    roots = jnp.sqrt(1 + values)
    return FactorRoot(scale, sandwich(None, c, vectors) * jax.lax.rsqrt(roots * (1 + roots))[:, None])


@pytree
class Coordinates:
    """`coordinates(z)` is an adapter.

    Attributes:
        roots: For each matrix, the inverse roots of its A and G.
        scales: For each parameter that changes, one scale for each of its groups.
    """

    roots: Mapping[str, Sequence[FactorRoot]]
    scales: Mapping[str, Array]
    blocks: tuple[tuple[str, Block], ...] = static()

    @classmethod
    def of(cls, change: Change, fisher: FisherSketch) -> "Coordinates":
        """With every scale at 1."""
        roots = {}
        for path, matrix in change.matrices.items():
            groups, *sides = matrix.sizes
            if [x.diagonal.shape for x in fisher.factors.get(path, ())] != [(groups, n) for n in sides]:
                raise ValueError(f"fisher= has no factors of the shape of params{path}. Leave it out.")
            roots[path] = list(map(_inverse_root, fisher.factors[path], _DAMPING))
        shapes = jax.eval_shape(change.init, jax.random.key(0))
        scales = {
            path: jnp.ones(
                change.matrices[path].sizes[0] if path in roots else 1, jax.tree.leaves(x)[0].dtype
            )
            for path, x in shapes.items()
        }
        return cls(roots, scales, tuple(change.matrices.items()))

    @jax.jit
    def __call__(self, z: Point) -> Any:
        return {path: self._adapter(path, x) for path, x in z.items()}

    def _adapter(self, path: str, z: Any) -> Any:
        if path not in self.roots:
            return self.scales[path][0] * z
        (inputs, outputs), scale, matrix = (
            self.roots[path],
            self.scales[path][:, None, None],
            dict(self.blocks)[path],
        )
        if not isinstance(z, dict):
            whole = inputs @ (outputs @ matrix.gather({matrix.weight: z}).mT).mT  # type: ignore[arg-type]
            return matrix.scatter(scale * whole)[matrix.weight]
        a, b = stacks(z)
        a, b = (inputs @ a) / math.sqrt(matrix.sizes[1]), scale * (outputs @ b.mT).mT
        return {"a": a.reshape(z["a"].shape), "b": b.reshape(z["b"].shape)}

    def scaled(self, factor: Any) -> "Coordinates":
        """The coordinates in which every z is a change `factor` times as large."""
        return replace(self, scales={path: factor * scale for path, scale in self.scales.items()})

    def sized(
        self, change: Change, start: Point, limits: Sequence[tuple[Sequence[Batch], float]]
    ) -> "Coordinates":
        """With the scales at which a random z uses `_RANDOM_SHARE` of the KL that each of `limits` allows.

        Such a z has the KL ½·scale²·tr F for each group, whose share grows with the root of its size. A
        parameter that the rows hardly depend on moves by no more than its own size.
        """
        traces = jax.tree.map(jnp.zeros_like, self.scales)
        for number, (chunks, limit) in enumerate(limits):
            shares = inverse_weights(change.model, chunks) / limit
            for i, chunk in enumerate(chunks):
                key = jax.random.fold_in(jax.random.key(number), i)
                traces = _plus_traces(traces, self, change, start, placed(chunk), shares, key)
        return _with_scales(self, change, traces)


def origin(change: Change, key: Array) -> Point:
    """The z of no change. Each z_a is standard normal."""
    return {
        path: x | {"a": x["a"] * math.sqrt(x["a"].shape[-2])} if isinstance(x, dict) else x
        for path, x in change.init(key).items()
    }


def _squares(coordinates: Coordinates, path: str, x: Any) -> Array:
    """The sum of the squares in each group."""
    if isinstance(x, dict):
        return sum((part**2).sum((1, 2)) for part in stacks(x))  # type: ignore[return-value]
    matrix = dict(coordinates.blocks).get(path)
    return (x**2).sum()[None] if matrix is None else (matrix.gather({matrix.weight: x}) ** 2).sum((1, 2))  # type: ignore[arg-type]


@functools.partial(jax.jit, donate_argnums=0)
def _plus_traces(
    traces: Any, coordinates: Coordinates, change: Change, z: Point, chunk: Batch, shares: Array, key: Array
) -> Any:
    """The squared gradient for a sampled cotangent is an unbiased estimate of tr F."""
    for i, (_, part, batch) in enumerate(parts_of(change.model, chunk)):
        outputs, pull = jax.vjp(
            lambda z, part=part, batch=batch: part.outputs(coordinates(z), masked(batch)), z
        )
        (d,) = pull(sampled_cotangent(part.likelihood, outputs, batch, jax.random.fold_in(key, i)))
        traces = {
            k: x + shares[i].astype(x.dtype) * _squares(coordinates, k, d[k]) for k, x in traces.items()
        }
    return traces


@jax.jit
def _with_scales(coordinates: Coordinates, change: Change, traces: Any) -> Coordinates:
    weights = dict(zip(Space.of(change.params).paths, jax.tree.leaves(change.params), strict=True))
    shares = {path: math.sqrt(weights[path].size / len(trace)) for path, trace in traces.items()}
    total, scales = sum(shares[path] * len(trace) for path, trace in traces.items()), {}
    for path, trace in traces.items():
        size = jnp.sqrt(jnp.square(weights[path].astype(trace.dtype)).mean())
        if isinstance(change, LoRA):  # whose a·b has entries of size scale·√(rank / inputs)
            size *= math.sqrt(change.matrices[path].sizes[1] / change.rank)
        scale = jnp.sqrt(2 * _RANDOM_SHARE * shares[path] / total / trace)
        scales[path] = jnp.where((size > 0) | (trace == 0), jnp.minimum(scale, size), scale)
    return replace(coordinates, scales=scales)
