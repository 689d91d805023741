"""The exact Fisher as a product, F·v = Σ Jᵀ·H·J·v / Σ w, computed from the data each time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree
from natgrad.estimation.chunks import default_chunk_size, over_chunks
from natgrad.estimation.estimators import cotangents, output_product
from natgrad.estimation.examples import PerExample
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.estimation.reading import Item
from natgrad.estimation.sums import batch_sums
from natgrad.model import Batch, Model, expand, information_weights, zero_masked
from natgrad.operators import Operator
from natgrad.operators.blocks import assemble
from natgrad.operators.pytrees import pytree, static
from natgrad.operators.space import Leaves
from natgrad.tracing.derivatives import linearize


class Run(NamedTuple):
    """Equal batches of one part of the objective, stacked, so that a long stream compiles as a loop."""

    model: Model
    batches: Batch
    first_rows: Array
    shares: Array  # what each batch's sum is multiplied by: 1/Σ w of the part
    key: Array | None


@pytree
class Implicit(Operator):
    """It keeps the parameters and the data."""

    estimator: str = static()
    chunk_size: int | None = static()
    params: PyTree
    runs: tuple[Run, ...]
    scale: Array

    def _total(self, function: Callable[[PerExample, Batch, Array, Any], Leaves]) -> Leaves:
        """The sum of `function(examples, batch, first_row, key)`, each batch with its share."""
        result = [jnp.zeros(shape, self.count.dtype) for shape in self.space.shapes]
        for run in self.runs:

            def add(sums: Leaves, item: tuple, run: Run = run) -> tuple:
                fields, first_row, share = item
                batch = Batch(*fields)._replace(context=run.batches.context)
                terms = function(PerExample(run.model, self.params, batch), batch, first_row, run.key)
                return [x + (share * term).astype(x.dtype) for x, term in zip(sums, terms, strict=True)], None

            result, _ = jax.lax.scan(add, result, (run.batches[:3], run.first_rows, run.shares))
        return [self.scale * x for x in result]

    def _matvec(self, v: Leaves) -> Leaves:
        def batch_product(examples: PerExample, batch: Batch, first_row: Array, key: Any) -> Leaves:
            size = self.chunk_size or default_chunk_size(examples, 0)
            return over_chunks(
                lambda chunk, rows: self._product(examples, chunk, rows, key, v), batch, first_row, size
            )

        return self._total(batch_product)

    def _product(self, examples: PerExample, chunk: Batch, rows: Array, key: Any, v: Leaves) -> Leaves:
        likelihood = examples.model.likelihood
        function, floats = examples.of_floats(lambda leaves: examples.each(leaves, chunk.inputs, rows))
        outputs, push = linearize(function, floats)
        change = zero_masked(push({i: v[i].astype(leaf.dtype) for i, leaf in floats.items()}), chunk.weights)
        if self.estimator == "exact":
            cotangent = output_product(
                likelihood, outputs, information_weights(likelihood, outputs, chunk), change
            )
        else:
            score = cotangents(self.estimator, likelihood, outputs, chunk, rows, key)[0](jnp.int32(0))
            cotangent = expand((score * change).reshape(len(rows), -1).sum(1), score) * score
        (product,) = examples.in_range(jax.vjp(function, floats)[1], cotangent, by_row=False)
        return [
            product[i].astype(self.count.dtype) if i in floats else jnp.zeros_like(x) for i, x in enumerate(v)
        ]

    def _diagonal(self) -> Leaves:
        def squares(examples: PerExample, batch: Batch, first_row: Array, key: Any) -> Leaves:
            sums = batch_sums(
                examples,
                find_layers([examples], MAX_FACTOR_SIZE).by_part[0],
                batch,
                structure="diagonal",
                estimator=self.estimator,
                key=key,
                first_row=first_row,
                chunk_size=self.chunk_size,
            )
            return assemble(sums.blocks, sums.layers, sums.rest)

        return self._total(squares)

    def _scaled(self, factor: Array) -> Operator:
        return dataclasses.replace(self, scale=factor * self.scale)


def stacked_runs(items: Sequence[Item], key: Array | None, share: Array) -> Iterator[Run]:
    """Stack the batches that have one model, the same shapes, and the very same context."""
    runs: dict[tuple, list[Item]] = {}
    for item in items:
        shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves(item.batch[:3]))
        contexts = tuple(map(id, jax.tree.leaves(item.batch.context)))
        runs.setdefault((item.model, jax.tree.structure(item.batch), shapes, contexts), []).append(item)
    for run in runs.values():
        models, batches, rows, validities = zip(*run, strict=True)
        stacked = Batch(*jax.tree.map(lambda *x: jnp.stack(x), *(batch[:3] for batch in batches)))
        stacked = stacked._replace(context=batches[0].context)
        shares = share * jnp.stack(validities, dtype=share.dtype)
        yield Run(models[0], stacked, jnp.array(rows, jnp.int32), shares, key)
