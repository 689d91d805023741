"""All work on single examples: their outputs, and their gradients.

The model is traced on one example and mapped over the rows, so no code has to find the batch axis among the
activations. Whether that is still the user's model is for `audit` to measure, or for `PerExample.proven`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, is_float, is_key
from natgrad.estimation.layers import Cotangents, Layer
from natgrad.model import Batch, Model, map_rows, row_count
from natgrad.operators.space import Space, working_dtype
from natgrad.tracing import noise
from natgrad.tracing.interpreter import Seen
from natgrad.tracing.precision import in_float32, is_half, widened
from natgrad.tracing.rows import on_prime_rows, rows_are_separate, sources_of_row_noise
from natgrad.tracing.uses import Trace

_THREEFRY_WORDS, _RBG_WORDS = 2, 4  # the lengths of raw keys


class Pulled(NamedTuple):
    """Each example's cotangent at every site, and its gradient for each leaf outside the layers."""

    at_sites: Cotangents
    gradients: dict[int, Array]


class PerExample:
    """A model with one likelihood, traced on one example.

    Attributes:
        leaves: The parameters, in float32 at least. A model in half precision runs in float32 too.
        keys: The leaves of the context, by index, that are keys to the noise of each row.
        trace: The jaxpr of `one`, and where it uses each leaf.
        eps: The rounding error of the coarsest type that is left in it.
    """

    def __init__(self, model: Model, params: PyTree, batch: Batch) -> None:
        self.model, self.space, self.context = model, Space.of(params), batch.context
        given = [jnp.asarray(leaf) for leaf in jax.tree.leaves(params)]
        if not any(map(is_float, given)):
            raise TypeError(
                "params holds no floating-point leaf. Write 0.0 for 0, and pass params before data."
            )
        self.leaves, self.dtypes = list(map(widened, given)), [leaf.dtype for leaf in given]
        self._on_rows = (
            lambda shared, inputs: self._as_written(model, shared[0], Batch(inputs, context=shared[1])),
            (self.leaves, self.context),
            batch.inputs,
        )
        self.keys = [] if isinstance(model.apply, WholeBatch) else self._noise_keys()
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch.inputs)
        self._half = False
        self.trace = self._traced(example)
        if any(map(is_half, self.trace.values())):
            self._half = True
            self.trace = self._traced(example)
        self.eps = max(
            float(jnp.finfo(x.dtype).eps) for x in self.trace.values() + self.leaves if is_float(x)
        )

    @functools.cached_property
    def proven(self) -> bool:
        """Whether the jaxpr proves that the rows are separate."""
        return rows_are_separate(*self._on_rows)

    def outputs_of(self, model: Model, leaves: list[Array], batch: Batch) -> Array:
        """The outputs of this model, or of the one that it wraps, as a function of `leaves`."""
        function = functools.partial(self._as_written, model)
        return in_float32(function, leaves, batch) if self._half else function(leaves, batch)

    def together(self, leaves: list[Array], inputs: PyTree, context: PyTree) -> Array:
        """The outputs of the user's own function on a batch."""
        return self.outputs_of(self.model, leaves, Batch(inputs, context=context))

    def one(self, leaves: list[Array], context: PyTree, inputs: PyTree, row: Array) -> Array:
        """One example's outputs. Each `row` has dropout masks of its own, however the data is batched."""
        values, structure = jax.tree.flatten(context)
        context = jax.tree.unflatten(
            structure, [noise.folded(x, row) if i in self.keys else x for i, x in enumerate(values)]
        )
        return self.together(leaves, jax.tree.map(lambda x: x[None], inputs), context)[0]

    def each(self, leaves: list[Array], inputs: PyTree, rows: Array) -> Array:
        """The outputs of every row, taken alone."""
        return self.mapped(functools.partial(self.one, leaves, self.context), inputs, rows)

    def mapped(self, function: Callable[..., Any], *args: PyTree) -> Any:
        """`jax.vmap(function)(*args)` for a function that runs the model, or a loop where that cannot be.

        Some primitives have no batching rule, and the draws from a raw "rbg" key change under `vmap`.
        """
        keys = [jax.tree.leaves(self.context)[i] for i in self.keys]
        if all(is_key(key) or key.shape[-1] == _THREEFRY_WORDS for key in keys):
            try:
                return jax.vmap(function)(*args)
            except Exception:  # if `vmap` was not the cause, the loop raises it again
                pass
        return jax.lax.map(lambda row: function(*row), args)

    def of_floats(
        self, function: Callable[[list[Array]], Any]
    ) -> tuple[Callable[[dict], Any], dict[int, Array]]:
        """`function` of the floating-point leaves alone, and those leaves by index."""
        floats = {i: leaf for i, leaf in enumerate(self.leaves) if is_float(leaf)}
        return lambda given: function([given.get(i, leaf) for i, leaf in enumerate(self.leaves)]), floats

    def outside(self, layers: Sequence[Layer]) -> list[int]:
        """The leaves that are used, but not in a layer."""
        trace, taken = self.trace, {leaf for layer in layers for leaf in layer.block.leaves}
        return [i for i in range(len(self.leaves)) if i not in taken and (trace.sites[i] or trace.others[i])]

    def backward(
        self, layers: Sequence[Layer], chunk: Batch, rows: Array
    ) -> tuple[Array, Callable[[Array], Pulled], Seen]:
        """The chunk's outputs, their pullback, and the operands of the layers' sites.

        What is `Pulled` comes from adding zeros, one for each example, at the sites and to the other leaves.
        """
        sites = [site for layer in layers for site in layer.sites]

        def run(probes: dict, shifts: dict[int, Array], inputs: Any, row: Array) -> Any:
            leaves = [leaf + shifts[i] if i in shifts else leaf for i, leaf in enumerate(self.leaves)]
            return self.trace.run(sites, probes, leaves, self.context, inputs, row)

        shapes = {site.path: site.probe for site in sites}, {i: self.leaves[i] for i in self.outside(layers)}
        zeros = jax.tree.map(lambda x: jnp.zeros((len(rows), *x.shape), x.dtype), shapes)
        outputs, pull, seen = jax.vjp(
            lambda *z: self.mapped(run, *z, chunk.inputs, rows), *zeros, has_aux=True
        )
        return outputs, lambda cotangent: Pulled(*pull(cotangent)), seen

    def gradient_rows(self, gradients: dict[int, Array], size: int) -> Array:
        """Each example's gradient as a row, `[size, parameters]`, from a pullback with no layers."""
        dtype = working_dtype(self.leaves)
        parts = [
            gradients[i].reshape(size, leaf.size).astype(dtype)
            if i in gradients
            else jnp.zeros((size, leaf.size), dtype)
            for i, leaf in enumerate(self.leaves)
        ]
        return jnp.concatenate(parts, 1)

    def _as_written(self, model: Model, leaves: list[Array], batch: Batch) -> Array:
        typed = [
            x if x.dtype == dtype else x.astype(dtype) for x, dtype in zip(leaves, self.dtypes, strict=True)
        ]
        return model.outputs(self.space.unflatten(typed), batch)

    def _traced(self, example: PyTree) -> Trace:
        return Trace(functools.partial(self.one), self.leaves, self.context, example, jnp.int32(0))

    def _noise_keys(self) -> list[int]:
        def is_raw(x: Any) -> bool:
            return getattr(x, "dtype", None) == jnp.uint32 and x.shape[-1:] in [
                (_THREEFRY_WORDS,),
                (_RBG_WORDS,),
            ]

        found = {i: x for i, x in enumerate(jax.tree.leaves(self.context)) if is_key(x) or is_raw(x)}
        if not found:
            return []
        jaxpr, prime = on_prime_rows(*self._on_rows)
        shapes = noise.raw_key_shapes(jaxpr) | {(_THREEFRY_WORDS,)}
        keys = [i for i, x in found.items() if is_key(x) or {x.shape, x.shape[-1:]} & shapes]
        sources = sources_of_row_noise(jaxpr, prime)
        return [i for i in keys if len(self.leaves) + i in sources]


@dataclass(frozen=True)
class WholeBatch:
    """The `apply` of a model that takes all rows of a batch as one example."""

    model: Model

    def __call__(self, params: PyTree, inputs: PyTree, context: PyTree = None) -> Array:
        return self.model.outputs(params, Batch(jax.tree.map(lambda x: x[0], inputs), context=context))[None]


def as_one_example(model: Model, batch: Batch) -> tuple[Model, Batch]:
    """A coupled batch as a single example whose tokens are its rows."""
    if batch.weights is None:
        batch = batch._replace(weights=jnp.ones(row_count(batch), jnp.float32))
    return Model(WholeBatch(model), model.likelihood), map_rows(lambda x: jnp.asarray(x)[None], batch)


def separately(model: Model, params: PyTree, batch: Batch) -> PerExample | None:
    """The model on one example, or None if it needs the whole batch, as when it hard-codes its size."""
    try:
        examples = PerExample(model, params, batch)
    except Exception:
        whole, example = as_one_example(model, batch)
        PerExample(whole, params, example)  # raises if the batch size was not the cause
        return None
    alike = examples.trace.output.shape == jax.eval_shape(model.outputs, params, batch).shape[1:]
    return examples if alike else None
