"""The exact Fisher as a product, F·v = Σ Jᵀ·H·J·v / Σ w, computed from the data each time."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree
from natgrad.estimation.chunks import default_chunk_size, over_chunks
from natgrad.estimation.estimators import cotangents, output_product
from natgrad.estimation.examples import Examples
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.estimation.sums import batch_sums
from natgrad.model import Batch, Model, expand, keep
from natgrad.operators.base import Operator, pytree, static
from natgrad.operators.blocks import assemble
from natgrad.operators.space import Leaves
from natgrad.tracing.derivatives import linearize


@pytree
class Implicit(Operator):
    """It keeps the data as runs of equal batches, each stacked, so that a long stream compiles as a loop."""

    estimator: str = static()
    chunk_size: int | None = static()
    params: PyTree
    runs: tuple[tuple[Model, Batch, Array], ...]  # the model, its batches, and the first row of each
    key: Array | None
    scale: Array

    def _total(self, function: Callable[[Examples, Batch, Array], Leaves]) -> Leaves:
        result = [jnp.zeros(shape, self.count.dtype) for shape in self.space.shapes]
        for model, batches, first_rows in self.runs:

            def add(
                sums: Leaves, item: tuple, model: Model = model, context: PyTree = batches.context
            ) -> tuple:
                batch = Batch(*item[0])._replace(context=context)
                terms = function(Examples(model, self.params, batch), batch, item[1])
                return [x + term.astype(x.dtype) for x, term in zip(sums, terms, strict=True)], None

            result, _ = jax.lax.scan(add, result, (batches[:3], first_rows))
        return [self.scale * x for x in result]

    def _matvec(self, v: Leaves) -> Leaves:
        def batch_product(examples: Examples, batch: Batch, first_row: Array) -> Leaves:
            size = self.chunk_size or default_chunk_size(examples, 0)
            return over_chunks(
                lambda chunk, rows: self._product(examples, chunk, rows, v), batch, first_row, size
            )

        return self._total(batch_product)

    def _product(self, examples: Examples, chunk: Batch, rows: Array, v: Leaves) -> Leaves:
        likelihood = examples.model.likelihood
        function, floats = examples.of_floats(lambda leaves: examples.each(leaves, chunk.inputs, rows))
        outputs, push = linearize(function, floats)
        change = keep(push({i: v[i].astype(leaf.dtype) for i, leaf in floats.items()}), chunk.weights)
        if self.estimator == "exact":
            cotangent = output_product(likelihood, outputs, chunk.weights, change)
        else:
            score = cotangents(self.estimator, likelihood, outputs, chunk, rows, self.key)[0](jnp.int32(0))
            cotangent = expand((score * change).reshape(len(rows), -1).sum(1), score) * score
        (product,) = jax.vjp(function, floats)[1](cotangent)
        return [
            product[i].astype(self.count.dtype) if i in floats else jnp.zeros_like(x) for i, x in enumerate(v)
        ]

    def _diagonal(self) -> Leaves:
        def squares(examples: Examples, batch: Batch, first_row: Array) -> Leaves:
            sums = batch_sums(
                examples,
                find_layers(examples, MAX_FACTOR_SIZE)[0],
                batch,
                structure="diagonal",
                estimator=self.estimator,
                key=self.key,
                first_row=first_row,
                chunk_size=self.chunk_size,
            )
            return assemble(sums.blocks, sums.parts, sums.rest)

        return self._total(squares)

    def _scaled(self, factor: Array) -> Operator:
        return dataclasses.replace(self, scale=factor * self.scale)


def stacked_runs(items: list[tuple[Model, Batch, int]]) -> Iterator[tuple[Model, Batch, Array]]:
    """Stack the batches that have one model, the same shapes, and the very same context."""
    runs: dict[tuple, list[tuple[Model, Batch, int]]] = {}
    for model, batch, row in items:
        shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves(batch[:3]))
        contexts = tuple(map(id, jax.tree.leaves(batch.context)))
        runs.setdefault((model, jax.tree.structure(batch), shapes, contexts), []).append((model, batch, row))
    for run in runs.values():
        models, batches, rows = zip(*run, strict=True)
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *(batch[:3] for batch in batches))
        yield models[0], Batch(*stacked)._replace(context=batches[0].context), jnp.array(rows, jnp.int32)
