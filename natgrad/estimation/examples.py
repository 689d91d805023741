"""The model as a function of one example, and the check that this loses nothing.

Estimates `vmap` that function, so no code has to find the batch axis among the activations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, is_float
from natgrad.model import Batch, Model, counted_rows, map_rows, row_count
from natgrad.operators.space import Space, as_float, ravel
from natgrad.tracing.survey import survey
from natgrad.tracing.uses import Trace

COUPLED = (
    "The examples are coupled: a row's output depends on the rest of its batch, as under BatchNorm in "
    "training mode, and this estimate needs separate examples. Evaluate with running statistics, passed as "
    '`context`, or use structure="dense" or "implicit" with the exact estimator. If the cause is dropout, '
    "pass its key in `context`; if it is a per-row array that `apply` closes over, pass that in `inputs`; "
    "and `apply` must accept any number of rows."
)
_PROBE_ROWS = 4


class Examples:
    """A model traced on one example.

    Attributes:
        reduces: Whether its jaxpr combines rows. That suggests coupling, but only `coupled` measures it.
        eps: The rounding error of the coarsest type that it computes in.
    """

    def __init__(self, model: Model, params: PyTree, batch: Batch) -> None:
        self.model, self.space, self.context = model, Space.of(params), batch.context
        self.leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(params)]
        if not any(map(is_float, self.leaves)):
            raise TypeError(
                "params holds no floating-point leaf. Write 0.0 for 0, and pass params before data."
            )
        self._noisy = self.reduces = False
        if not isinstance(model.apply, _WholeBatch):
            self.reduces, self._noisy = survey(
                lambda s, x: self._outputs(s[0], x, s[1]), (self.leaves, self.context), batch.inputs
            )
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch.inputs)
        self.trace = Trace(self.one, self.leaves, example, self.context, jnp.int32(0))
        self.eps = max(
            float(jnp.finfo(x.dtype).eps) for x in self.trace.values() + self.leaves if is_float(x)
        )

    def _outputs(self, leaves: list[Array], inputs: PyTree, context: PyTree) -> Array:
        return self.model.outputs(self.space.unflatten(leaves), Batch(inputs, context=context))

    def one(self, leaves: list[Array], inputs: PyTree, context: PyTree, row: Array) -> Array:
        """One example's outputs. Each `row` has dropout masks of its own, however the data is batched."""
        if self._noisy:
            context = jax.tree.map(lambda x: _fold_in(x, row) if _is_key(x) else x, context)
        return self._outputs(leaves, jax.tree.map(lambda x: x[None], inputs), context)[0]

    def each(self, leaves: list[Array], inputs: PyTree, rows: Array) -> Array:
        return jax.vmap(self.one, (None, 0, None, 0))(leaves, inputs, self.context, rows)

    def of_floats(
        self, function: Callable[[list[Array]], Any]
    ) -> tuple[Callable[[dict], Any], dict[int, Array]]:
        """`function` of the floating-point leaves alone, and those leaves by index."""
        floats = {i: leaf for i, leaf in enumerate(self.leaves) if is_float(leaf)}
        return lambda given: function([given.get(i, leaf) for i, leaf in enumerate(self.leaves)]), floats

    def coupled(self, batch: Batch) -> tuple[Array, Array]:
        """Whether a few rows' outputs or gradients differ together and apart, and whether they could tell.

        Gradients count because a layer that starts at zero hides the coupling from the outputs.
        """
        n = row_count(batch)
        if n == 1:
            return jnp.array(False), jnp.array(False)
        counted = counted_rows(batch)
        ranks = jnp.linspace(1, counted.sum(), min(n, _PROBE_ROWS)).round().astype(int)
        inputs = jax.tree.map(
            lambda x: x[jnp.searchsorted(counted.cumsum(), ranks).clip(max=n - 1)], batch.inputs
        )
        rows = jnp.arange(len(ranks), dtype=jnp.int32)

        def among_copies(leaves: list[Array], row: Array) -> Array:
            """Keeps the row's place in the batch, and so its dropout mask."""
            copies = jax.tree.map(lambda x: x[jnp.full_like(rows, row)], inputs)
            return self._outputs(leaves, copies, self.context)[row]

        def apart(leaves: list[Array]) -> Array:
            if self._noisy and any(map(_is_key, jax.tree.leaves(self.context))):
                return jax.vmap(among_copies, (None, 0))(leaves, rows)
            return self.each(leaves, inputs, rows)

        def response(function: Callable[[list[Array]], Array]) -> tuple[list[Array], list[Array]]:
            outputs, pull = jax.vjp(*self.of_floats(function))
            (gradient,) = pull(jnp.cos(jnp.arange(outputs.size, dtype=outputs.dtype)).reshape(outputs.shape))
            return [jnp.where(jnp.isinf(outputs), 0, outputs)], [as_float(x) for x in gradient.values()]

        def differ(first: list[Array], second: list[Array], tolerance: float) -> Array:
            gap = sum(((x - y) ** 2).sum() for x, y in zip(first, second, strict=True))
            return jnp.asarray(gap > tolerance**2 * sum((x**2).sum() for x in first + second))

        together = response(lambda leaves: self._outputs(leaves, inputs, self.context))
        alone = response(apart)
        # Rounding can tip a ReLU, which moves the gradient far more than the output.
        coupled = differ(together[0], alone[0], 3 * self.eps**0.5)
        coupled |= differ(together[1], alone[1], self.eps**0.25)
        if self.reduces and self.eps > 1e-4:
            # Those tolerances are loose in half precision. But batches of one shape round alike.
            alike = jnp.stack([among_copies(self.leaves, row) for row in rows])
            coupled |= differ(together[0], [jnp.where(jnp.isinf(alike), 0, alike)], self.eps / 2)
        flat = ravel([(x != x[:1]).any() for x in jax.tree.leaves(inputs)])
        return coupled, coupled | flat.any()


def _is_key(x: Any) -> bool:
    dtype = getattr(x, "dtype", float)
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == jnp.uint32 and x.shape == (2,))


def _fold_in(key: Array, row: Array) -> Array:
    if key.dtype == jnp.uint32:
        return jax.random.fold_in(key, row)
    return jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), row).reshape(key.shape)


@dataclass(frozen=True)
class _WholeBatch:
    model: Model

    def __call__(self, params: PyTree, inputs: PyTree, context: PyTree = None) -> Array:
        return self.model.outputs(params, Batch(jax.tree.map(lambda x: x[0], inputs), context=context))[None]


def as_one_example(model: Model, params: PyTree, batch: Batch) -> tuple[Model, PyTree, Batch]:
    """A coupled batch as a single example whose tokens are its rows."""
    if batch.weights is None:
        batch = batch._replace(weights=jnp.ones(row_count(batch), jnp.float32))
    return (
        Model(_WholeBatch(model), model.likelihood),
        params,
        map_rows(lambda x: jnp.asarray(x)[None], batch),
    )


def separately(model: Model, params: PyTree, batch: Batch) -> Examples | None:
    """The model on one example, or None if it needs the whole batch, as when it hard-codes its size."""
    try:
        return Examples(model, params, batch)
    except (TypeError, ValueError):
        Examples(*as_one_example(model, params, batch))  # raises if the batch size was not the cause
        return None
