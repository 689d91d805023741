"""The Fisher of one batch inside a compiled step, where nothing can be measured or raised.

Rows count as separate only if the jaxpr proves it. Otherwise the batch is one example, which is right for any
model.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree
from natgrad.estimation.estimators import part_key
from natgrad.estimation.examples import PerExample, as_one_example, separately
from natgrad.estimation.layers import Bases, Layer
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.estimation.structures import batch_sums, operator_of
from natgrad.model import (
    Batch,
    Model,
    Objective,
    Part,
    counted_rows,
    data_faults,
    map_rows,
    masked,
    parts_of,
    row_count,
)
from natgrad.operators import Operator

# What a factor's estimate needs: positions for each of its rows, positions in all, and examples.
_POSITIONS_A_ROW, _FEWEST_POSITIONS, _FEWEST_EXAMPLES = 16, 2048, 64


class TracedPart(NamedTuple):
    """One part of the objective, ready for work on its examples.

    Attributes:
        batch: Its batch, masked, as `model` takes it.
        outputs: The shape and dtype of its outputs on that.
        rows: The batch as `examples` takes it: the same if the rows are `separate`, or else one example.
    """

    model: Model
    batch: Batch
    outputs: jax.ShapeDtypeStruct
    separate: bool
    examples: PerExample
    rows: Batch


class BatchFisher:
    """Any objective at `params`, on a batch from `as_data`.

    Attributes:
        parts: The objective's parts.
        has_weight: Whether any row counts. In a batch of padding none does.
        valid: Whether the batch's targets and weights are.
    """

    def __init__(
        self, model: Objective, params: PyTree, data: Any, max_factor_size: int = MAX_FACTOR_SIZE
    ) -> None:
        given = parts_of(model, data)
        self.parts = [_traced(part, params) for part in given]
        faults: dict[str, Any] = {}
        for (name, own, batch), part in zip(given, self.parts, strict=True):
            faults |= data_faults(own.likelihood, jnp.zeros_like(part.outputs), batch, name)
        self.has_weight = jnp.array([counted_rows(part.batch).any() for part in given]).any()
        self.valid = ~jnp.array(list(faults.values()), bool).any()
        self._layers = find_layers([part.examples for part in self.parts], max_factor_size)

    @property
    def layers(self) -> list[Layer]:
        """The Kronecker layers, each with its uses in all parts."""
        return [
            alike[0]._replace(terms=tuple(term for layer in alike for term in layer.terms))
            for alike in zip(*self._layers.by_part, strict=True)
        ]

    def thinned(self, turn: Array) -> "BatchFisher":
        """The same on every k-th row of a batch with far more than the factors need. Rows come by `turn`."""
        other = copy.copy(self)
        other.parts = [_thinned(*pair, turn) for pair in zip(self.parts, self._layers.by_part, strict=True)]
        return other

    def operator(
        self, structure: str, estimator: str, key: Array | None, bases: Sequence[Bases] = ()
    ) -> Operator:
        """F in an explicit structure. A likelihood with no `root` is sampled, whatever the estimator."""
        sums = [
            batch_sums(
                part.examples,
                [] if structure == "dense" else layers,
                part.rows,
                structure=structure,
                estimator=estimator if part.model.likelihood.has_root else "sampled",
                key=part_key(key, i),
                bases=bases,
            )
            for i, (part, layers) in enumerate(zip(self.parts, self._layers.by_part, strict=True))
        ]
        return operator_of(sums, bases)


def _thinned(part: TracedPart, layers: Sequence[Layer], turn: Array) -> TracedPart:
    needed = [
        max(_POSITIONS_A_ROW * max(layer.block.sizes[1:]), _FEWEST_POSITIONS) // sum(term.positions)
        for layer in layers
        for term in layer.terms
    ]
    count = row_count(part.rows)
    stride = count // max(_FEWEST_EXAMPLES, *needed or [_FEWEST_POSITIONS])
    if stride < 2:
        return part

    def taken(x: Array) -> Array:
        runs = x[: count - count % stride].reshape(-1, stride, *x.shape[1:])
        return jax.lax.dynamic_index_in_dim(runs, turn % stride, 1, keepdims=False)

    return part._replace(rows=map_rows(taken, part.rows))


def _traced(part: Part, params: PyTree) -> TracedPart:
    model, examples = part.model, separately(part.model, params, part.batch)
    outputs = jax.eval_shape(model.outputs, params, part.batch)
    if examples is not None and examples.proven:
        batch = masked(part.batch, separate=True)
        return TracedPart(model, batch, outputs, True, examples, batch)
    batch = masked(part.batch)
    whole, rows = as_one_example(model, batch)
    return TracedPart(model, batch, outputs, False, PerExample(whole, params, rows), rows)
