"""The exact Fisher as a product, F·v = Σ Jᵀ·H·J·v / Σ w, computed from the data each time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, guard, is_float
from natgrad.estimation.chunks import default_chunk_size, over_chunks
from natgrad.estimation.estimators import cotangents, output_product, part_key
from natgrad.estimation.examples import PerExample, WholeBatch
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.estimation.reading import NO_WEIGHT, NOT_FINITE, CheckedRows
from natgrad.estimation.structures import batch_sums
from natgrad.model import (
    Batch,
    Model,
    as_batch,
    expand,
    information_weights,
    map_rows,
    masked,
    total_weight,
    zero_masked,
)
from natgrad.operators import Operator
from natgrad.operators.blocks import assemble
from natgrad.operators.pytrees import precise, pytree, static
from natgrad.operators.space import Leaves, Space, working_dtype
from natgrad.sharding import auto_sharded
from natgrad.tracing.derivatives import linearize
from natgrad.tracing.digest import recorded


class BatchStack(NamedTuple):
    """Equal batches of one part of the objective, stacked, so that a long stream compiles as a loop."""

    model: Model
    batches: Batch
    first_rows: Array
    shares: Array  # what each batch's sum is multiplied by: 1/Σ w of the part
    key: Array | None


@pytree
class Implicit(Operator):
    """scale·D·F·D, from the parameters and the data. The diagonal D has one of `roots` for each leaf."""

    estimator: str = static()
    chunk_size: int | None = static()
    params: PyTree
    stacks: tuple[BatchStack, ...]
    scale: Array
    roots: Array

    def _total(self, function: Callable[[PerExample, Batch, Array, Any], Leaves]) -> Leaves:
        """The sum of `function(examples, batch, first_row, key)`, each batch with its share."""
        result = [jnp.zeros(shape, self.count.dtype) for shape in self.space.shapes]
        for stack in self.stacks:

            def add(sums: Leaves, item: tuple, stack: BatchStack = stack) -> tuple:
                fields, first_row, share = item
                batch = Batch(*fields)._replace(context=stack.batches.context)
                terms = function(PerExample(stack.model, self.params, batch), batch, first_row, stack.key)
                return [x + (share * term).astype(x.dtype) for x, term in zip(sums, terms, strict=True)], None

            result, _ = jax.lax.scan(add, result, (stack.batches[:3], stack.first_rows, stack.shares))
        return [self.scale * x for x in result]

    def _matvec(self, v: Leaves) -> Leaves:
        v = self._times_roots(v)

        def batch_product(examples: PerExample, batch: Batch, first_row: Array, key: Any) -> Leaves:
            size = self.chunk_size or default_chunk_size(examples, 0)
            return over_chunks(
                lambda chunk, rows: self._product(examples, chunk, rows, key, v), batch, first_row, size
            )

        return self._times_roots(self._total(batch_product))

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
        (product,) = jax.vjp(function, floats)[1](cotangent)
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

        return self._times_roots(self._times_roots(self._total(squares)))

    def _scaled(self, factor: Array) -> Operator:
        return dataclasses.replace(self, scale=factor * self.scale)

    def _weighted(self, weights: Leaves) -> Operator:
        return dataclasses.replace(self, roots=self.roots * jnp.sqrt(jnp.stack(weights)))

    def _times_roots(self, v: Leaves) -> Leaves:
        return [self.roots[i].astype(x.dtype) * x for i, x in enumerate(v)]


def implicit(
    params: PyTree,
    stream: Iterator[tuple[CheckedRows, ...]],
    estimator: str,
    chunk_size: int | None,
    key: Array | None,
) -> Implicit:
    """The operator for the data that `read` gives."""
    dtype, counts = working_dtype(params), []
    stacks: list[BatchStack] = []
    # Copies, which outlive a loader that refills its buffers and a step that donates the parameters.
    pieces = [[_copied(item, params) for item in items] for items in stream]
    params, space = jax.tree.map(jnp.array, params), Space.of(params)
    for part, items in enumerate(zip(*pieces, strict=True)):
        count = jnp.asarray(sum(total_weight(x.batch, dtype) * x.validity.astype(dtype) for x in items))
        counts.append(count)
        stacks += _stacked(items, part_key(key, part), jnp.where(count == 0, 0, 1 / count))
    count = functools.reduce(jnp.maximum, counts)
    values = jax.tree.leaves((params, [stack.batches.inputs for stack in stacks]))
    finite = jnp.array([(x < jnp.inf).all() for x in values if is_float(x)]).all()  # −inf may be a mask
    scale = guard(jnp.ones((), dtype), {NO_WEIGHT: count == 0, NOT_FINITE: ~finite})
    roots = jnp.ones(len(space.paths), dtype)
    return Implicit(space, count, estimator, chunk_size, params, tuple(stacks), scale, roots)


def _copied(item: CheckedRows, params: PyTree) -> CheckedRows:
    batch = map_rows(jnp.array, masked(item.batch, separate=True))
    return item._replace(model=_recorded.eval_shape(item.model, params, batch), batch=batch)


@jax.jit
@precise
def _recorded(model: Model, params: PyTree, batch: Batch) -> Model:
    """The model as it computes now. A product is traced later, when what `apply` reads may have changed."""
    whole = isinstance(model.apply, WholeBatch)
    outputs = recorded((model.apply.model if whole else model).outputs)  # type: ignore[attr-defined]

    def apply(params: PyTree, inputs: PyTree, context: PyTree = None) -> Array:
        return outputs(params, as_batch(Batch(inputs, context=context)))

    def record(params: PyTree, batch: Batch) -> None:
        PerExample(result, params, batch)

    result = Model(WholeBatch(Model(apply, model.likelihood)) if whole else apply, model.likelihood)
    auto_sharded(record, params, batch)
    return result


def _stacked(items: Sequence[CheckedRows], key: Array | None, share: Array) -> Iterator[BatchStack]:
    """Stack the batches that have one model, the same shapes, and the very same context."""
    stacks: dict[tuple, list[CheckedRows]] = {}
    for item in items:
        shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves(item.batch[:3]))
        contexts = tuple(map(id, jax.tree.leaves(item.batch.context)))
        stacks.setdefault((item.model, jax.tree.structure(item.batch), shapes, contexts), []).append(item)
    for stack in stacks.values():
        models, batches, rows, validities = zip(*stack, strict=True)
        stacked = Batch(*jax.tree.map(lambda *x: jnp.stack(x), *(batch[:3] for batch in batches)))
        stacked = stacked._replace(context=batches[0].context)
        shares = share * jnp.stack(validities, dtype=share.dtype)
        yield BatchStack(models[0], stacked, jnp.array(rows, jnp.int32), shares, key)
