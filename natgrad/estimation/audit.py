"""The one audit: is the model, run on one example at a time, the user's model?

For a random output cotangent c, the per-example gradients that the sites give must add up to `jax.vjp` of the
user's own `apply`, leaf by leaf, and the outputs must agree. That tests the claim itself, so it needs no list
of bad primitives, and it sees through a layer that starts at zero.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, is_float, is_key, known
from natgrad.estimation.chunks import default_chunk_size, over_chunks, slices_for_device
from natgrad.estimation.examples import PerExample, separately
from natgrad.estimation.layers import LayerValues
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.memory import capacity
from natgrad.model import (
    Batch,
    Model,
    counted_rows,
    expand,
    map_rows,
    masked,
    row_count,
    shapes_of,
    zero_masked,
)
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, as_float, working_dtype
from natgrad.sharding import auto_sharded
from natgrad.tracing.noise import without_noise

COUPLED = (
    "The examples are coupled: {evidence}. That happens under BatchNorm in training mode and in graph "
    "networks, and this estimate needs separate examples. Evaluate with running statistics, passed as "
    '`context`, or use structure="dense" or "implicit" with the exact estimator, which take each batch '
    "whole. If the cause is dropout, pass its key in `context`; if it is a per-row array that `apply` closes "
    "over, pass that in `inputs`."
)
_PROVEN_ROWS = 4  # where the jaxpr proves that rows are separate, a few show whether the sites are right
_FLOAT32 = 2.0**-23  # its rounding error


def _output_tolerance(eps: float) -> float:
    return 3 * eps**0.5


def _gradient_tolerance(eps: float) -> float:
    return eps**0.25  # rounding can switch a ReLU, which moves the gradient far more than the output


def _neighbour_tolerance(eps: float) -> float:
    return max(eps / 2, _FLOAT32 ** (2 / 3))  # a row rounds otherwise only if it moves, as in a sort


def _cancellation(eps: float) -> float:
    return eps**0.75  # what rounding leaves of a leaf's gradient that is zero, beside the whole gradient


@jax.tree_util.register_static
@dataclass(frozen=True)
class Survey:
    """What shapes show: whether the model runs on one row, and whether its jaxpr proves the rows separate."""

    runs_alone: bool
    proven: bool
    bytes_per_row: int = 0


class _Finding(NamedTuple):
    outputs: Array  # whether they differ
    leaves: Array  # whether each one's gradient does


class Audit:
    """Audits the batches of one stream, for a model with one likelihood.

    The first batch whose rows differ takes the whole audit, at about two gradient passes. Unless the jaxpr
    proves the rows separate, the outputs of later ones are compared too: a cap on an expert's load couples
    only the batches that reach it.
    """

    def __init__(self, model: Model, params: PyTree, max_factor_size: int = MAX_FACTOR_SIZE) -> None:
        self.model, self.params, self._limit = model, params, max_factor_size
        self._audited, self._found = False, {}  # type: ignore[var-annotated]

    def survey(self, batch: Batch) -> Survey:
        return _survey.eval_shape(self.model, self.params, shapes_of(batch))

    def faults(self, batch: Batch) -> dict[str, Any]:
        """Faults for `checks.guard`, which hold if the batch's examples are not separate."""
        survey, n = self.survey(batch), row_count(batch)
        if not survey.runs_alone:
            return {COUPLED.format(evidence="`apply` does not work alike on any number of rows"): True}
        if self._found or (self._audited and (survey.proven or n == 1)):
            return self._found
        if survey.proven:
            self._audited = True
            return self._as_faults(self._compare(next(slices_for_device(batch)), proven=True, gradients=True))
        if self._audited:
            return self._as_faults(self._compare(batch, proven=False, gradients=False))
        if n == 1:
            if not _takes_two_rows.eval_shape(self.model, self.params, shapes_of(batch)):
                return {}
            batch = _with_second_row(batch)
        self._audited = known(_rows_differ(batch.inputs)) is not False
        fitting = max(2, capacity() // (2 * survey.bytes_per_row))
        if n <= fitting:
            return self._as_faults(self._compare(batch, proven=False, gradients=True))
        first = self._compare(map_rows(lambda x: x[:fitting], batch), proven=False, gradients=True)
        return self._as_faults(_either(first, self._compare(batch, proven=False, gradients=False)))

    def _compare(self, batch: Batch, *, proven: bool, gradients: bool) -> _Finding:
        batch = batch._replace(targets=None)
        try:
            return _compare(self.model, self.params, batch, self._limit, proven, gradients)
        except NotImplementedError as error:
            raise ValueError(
                f"JAX cannot take the gradient of `apply`, so it has no Fisher: {error}"
            ) from error

    def _as_faults(self, finding: _Finding) -> dict[str, Any]:
        if known(finding.outputs) is None:
            flag = finding.outputs | finding.leaves.any()
            return {COUPLED.format(evidence="rows depend on each other"): flag}
        outputs, leaves = jax.device_get(finding)
        paths = [
            f"params{path}" for path, bad in zip(Space.of(self.params).paths, leaves, strict=True) if bad
        ]
        if paths or outputs:
            listed = ", ".join(paths[:3]) + f" and {len(paths) - 3} more" * (len(paths) > 3)
            what = f"the gradient of {listed} changes" if paths else "the outputs change"
            self._found = {COUPLED.format(evidence=f"{what} when the rows are taken one at a time"): True}
        return self._found


@jax.jit
def _survey(model: Model, params: PyTree, batch: Batch) -> Survey:
    def look(params: PyTree, batch: Batch) -> Survey:
        examples = separately(model, params, batch)
        if examples is None:
            return Survey(runs_alone=False, proven=False)
        numbers = sum(math.prod(value.shape) for value in examples.trace.values())
        return Survey(True, examples.proven, max(1, numbers) * working_dtype(params).itemsize)

    return auto_sharded(look, params, batch)


@jax.jit
def _takes_two_rows(model: Model, params: PyTree, batch: Batch) -> tuple:
    """Empty for a model that is written for one row, whose examples cannot meet."""
    try:
        model.outputs(params, _with_second_row(batch))
    except Exception:
        return ()
    return (True,)


@jax.jit
def _with_second_row(batch: Batch) -> Batch:
    """A batch of one row, with a second that differs. Each entry shrinks, and so stays in its domain."""

    def shrunk(x: Array) -> Array:
        if is_float(x):
            return x * jnp.linspace(0.25, 0.75, x.size, dtype=x.dtype).reshape(x.shape)
        return x // 2 if jnp.issubdtype(x.dtype, jnp.integer) else x

    inputs = jax.tree.map(lambda x: jnp.concatenate([x, shrunk(x)]), batch.inputs)
    weights = None if batch.weights is None else jnp.concatenate([batch.weights] * 2)
    return Batch(inputs, None, weights, batch.context)


@jax.jit
def _rows_differ(inputs: PyTree) -> Array:
    return jnp.array([(x != x[:1]).any() for x in jax.tree.leaves(inputs)]).any()


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
@precise
def _compare(
    model: Model, params: PyTree, batch: Batch, limit: int, proven: bool, gradients: bool
) -> _Finding:
    def measure(params: PyTree, batch: Batch) -> _Finding:
        batch = _few_rows(batch) if proven else masked(batch)
        examples = PerExample(model, params, batch)
        finding = _against_sites(examples, batch, limit, gradients)
        noisy = bool(examples.keys) or examples.eps > _FLOAT32
        if not proven and (gradients or noisy):
            finding = _either(finding, _with_other_neighbours(examples, batch, gradients and noisy))
        if not proven and examples.keys:
            finding = finding._replace(outputs=finding.outputs | _differs_without_noise(examples, batch))
        return finding

    return auto_sharded(measure, params, batch)


def _few_rows(batch: Batch) -> Batch:
    n, counted = row_count(batch), counted_rows(batch)
    ranks = jnp.linspace(1, counted.sum(), min(n, _PROVEN_ROWS)).round().astype(int)
    return masked(map_rows(lambda x: x[jnp.searchsorted(counted.cumsum(), ranks).clip(max=n - 1)], batch))


def _against_sites(examples: PerExample, batch: Batch, limit: int, gradients: bool) -> _Finding:
    """The audit itself. With dropout, each row draws masks of its own on both sides."""
    rows, dtype = jnp.arange(row_count(batch), dtype=jnp.int32), working_dtype(examples.leaves)
    (layers,), _ = find_layers([examples], limit)

    def reference(leaves: list[Array]) -> Array:
        if examples.keys:
            return examples.each(leaves, batch.inputs, rows)
        return examples.together(leaves, batch.inputs, examples.context)

    outputs, cotangent, expected = _response(examples, reference, batch.weights, gradients)
    typical = _mean_square(outputs, batch)

    def chunk_sums(chunk: Batch, rows: Array) -> tuple[Array, dict[int, Array]]:
        alone, pull, seen = examples.backward(layers, chunk, rows)
        differs = _outputs_disagree(alone, chunk.targets[0], chunk.weights, typical, examples.eps)
        sums = {i: jnp.zeros_like(x) for i, x in expected.items()}
        if gradients:
            at_sites, outside = pull(zero_masked(chunk.targets[1], chunk.weights))
            sums |= {i: x.astype(dtype).sum(0) for i, x in outside.items()}
            for layer in layers:
                sums |= layer.block.scatter(
                    LayerValues(layer, seen, len(rows), dtype).total_gradient(at_sites)
                )
        return differs.astype(jnp.int32), sums

    size = default_chunk_size(examples, sum(examples.leaves[i].size for i in examples.outside(layers)))
    differs, sums = over_chunks(chunk_sums, batch._replace(targets=(outputs, cotangent)), 0, size)
    return _Finding(
        differs > 0, _gradients_disagree(examples, sums, expected, _gradient_tolerance(examples.eps))
    )


def _with_other_neighbours(examples: PerExample, batch: Batch, gradients: bool) -> _Finding:
    """Replace half of the rows, and see whether the others notice.

    Both batches have the same masks and round alike, so this sees what dropout or rounding would hide.
    """
    n = row_count(batch)
    stays = np.random.default_rng(0).permutation(n) % 2 == 0
    weights = stays if batch.weights is None else zero_masked(batch.weights, jnp.asarray(stays))
    others = jax.tree.map(
        lambda x: x if is_key(x) else jnp.where(expand(stays, x), x, jnp.roll(x, 1, 0)), batch.inputs
    )
    (first, _, before), (second, _, after) = (
        _response(
            examples,
            functools.partial(examples.together, inputs=x, context=examples.context),
            weights,
            gradients,
        )
        for x in (batch.inputs, others)
    )
    gap, size = (_squares(x, weights).sum() for x in (first - second, first))
    on_leaves = _gradients_disagree(
        examples, after, before, 4 * _output_tolerance(_FLOAT32) + 2 * examples.eps
    )
    return _Finding(gap > _neighbour_tolerance(examples.eps) ** 2 * size, on_leaves)


def _differs_without_noise(examples: PerExample, batch: Batch) -> Array:
    rows = jnp.arange(row_count(batch), dtype=jnp.int32)
    together = without_noise(lambda x: examples.together(examples.leaves, x, examples.context), batch.inputs)
    alone = without_noise(lambda x: examples.each(examples.leaves, x, rows), batch.inputs)
    if together is None or alone is None:
        return jnp.array(False)
    typical = _mean_square(together, batch)
    return _outputs_disagree(alone, together, batch.weights, typical, examples.eps)


def _response(
    examples: PerExample, function: Callable[[list[Array]], Array], weights: Any, gradients: bool
) -> tuple[Array, Array, dict[int, Array]]:
    """The outputs, a random cotangent that is 0 where the weight is, and the gradient that it gives."""
    outputs, pull = jax.vjp(*examples.of_floats(function))
    cotangent = zero_masked(
        jax.random.uniform(jax.random.key(0), outputs.shape, outputs.dtype, -1, 1), weights
    )
    dtype = working_dtype(examples.leaves)
    return (
        outputs,
        cotangent,
        jax.tree.map(lambda x: as_float(x).astype(dtype), pull(cotangent)[0]) if gradients else {},
    )


def _squares(x: Array, weights: Any) -> Array:
    """The squared length of each row, over its finite entries that have weight."""
    return (zero_masked(jnp.where(jnp.isfinite(x), x, 0), weights) ** 2).reshape(len(x), -1).sum(1)


def _mean_square(x: Array, batch: Batch) -> Array:
    return _squares(x, batch.weights).sum() / counted_rows(batch).sum(dtype=x.dtype)


def _outputs_disagree(alone: Array, together: Array, weights: Any, typical: Array, eps: float) -> Array:
    """Whether any row's outputs differ, beside their own squared length and a `typical` one."""
    gap, size = _squares(alone - together, weights), _squares(together, weights) + typical
    lost = zero_masked(jnp.isfinite(together) & ~jnp.isfinite(alone), weights)
    return (gap > _output_tolerance(eps) ** 2 * size).any() | lost.any()


def _gradients_disagree(
    examples: PerExample, actual: dict[int, Array], expected: dict[int, Array], tolerance: float
) -> Array:
    def squares(tree: dict[int, Array]) -> Array:
        return jnp.array([(tree[i] ** 2).sum() if i in tree else 0.0 for i in range(len(examples.leaves))])

    gap, size = squares(jax.tree.map(jnp.subtract, actual, expected)), squares(expected)
    whole = jnp.where(jnp.isfinite(size), size, 0).sum()
    return gap > tolerance**2 * size + _cancellation(examples.eps) ** 2 * whole


def _either(first: _Finding, second: _Finding) -> _Finding:
    return jax.tree.map(jnp.logical_or, first, second)
