"""A model, a batch of data, and the weighted mean that the loss, the KL and the Fisher share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, all_finite, guard, is_float, known
from natgrad.likelihoods import Likelihood

NO_WEIGHT = "All weights are zero, so there is nothing to average. Give some row a positive weight."


class Batch(NamedTuple):
    """Examples along the first axis.

    Attributes:
        inputs: An array `[B, ...]`, or a pytree of them.
        targets: One for each term of the likelihood. The exact and sampled Fisher need none.
        weights: `[B]` averages over examples and sums within each; `[B, T]` averages over tokens.
            Whatever has weight zero contributes nothing, even if it holds NaN or a bad label.
        context: Whatever has no batch axis: BatchNorm statistics, a dropout key, frozen weights.
    """

    inputs: PyTree
    targets: Any = None
    weights: Any = None
    context: PyTree = None


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Model:
    """A function and the distribution that its outputs describe.

    Attributes:
        apply: `apply(params, inputs) -> outputs`, batch axis first. For a batch with a context it is
            called as `apply(params, inputs, context)`.
        likelihood: An instance from `natgrad.likelihoods`.

    natgrad compiles `apply`, so whatever that closes over is read once, as under `jax.jit`. Pass values that
    change as the batch's `context`.
    """

    apply: Callable[..., Array]
    likelihood: Likelihood

    def __post_init__(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise TypeError(f"Expected a likelihood such as Categorical(), called; got {self.likelihood!r}.")

    def __hash__(self) -> int:
        try:
            return hash((self.apply, self.likelihood))
        except TypeError:  # a module that holds arrays
            return id(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model) or hash(self) != hash(other):
            return False
        return (self.apply, self.likelihood) == (other.apply, other.likelihood)

    def outputs(self, params: PyTree, batch: Batch | tuple) -> Array:
        """The model's outputs on a batch, in float32 at least."""
        batch = as_batch(batch)
        context = jax.tree.map(
            lambda x: x.value if isinstance(x, _Flag) else x,
            batch.context,
            is_leaf=lambda x: isinstance(x, _Flag),
        )
        outputs = self.apply(params, batch.inputs, *(() if context is None else (context,)))
        if not isinstance(outputs, jax.Array | np.ndarray):
            raise TypeError(
                f"apply must return one array of outputs; got {type(outputs).__name__}. "
                "Wrap it in a function that returns only those."
            )
        rows = row_count(batch)
        if rows == 1 and (outputs.ndim == self.likelihood.event_ndim or outputs.shape[:1] != (1,)):
            outputs = outputs[None]  # the model squeezed the batch axis away
        if outputs.shape[:1] != (rows,) or outputs.ndim <= self.likelihood.event_ndim:
            raise ValueError(
                f"apply returned shape {outputs.shape} for {rows} rows, but {type(self.likelihood).__name__} "
                f"needs the batch axis first and at least {1 + self.likelihood.event_ndim} axes in all."
            )
        outputs = jnp.asarray(outputs)
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))

    def loss(self, params: PyTree, batch: Batch | tuple) -> Array:
        """The mean negative log-likelihood, −Σ w·log p(y | outputs) / Σ w."""
        batch = masked(as_batch(batch))
        if batch.targets is None:
            raise ValueError("The loss needs targets: pass Batch(inputs, targets).")
        outputs = self.outputs(params, batch)
        faults = data_faults(self.likelihood, outputs, batch) | weight_fault(batch)
        # Guarding the outputs as well reaches a gradient that the weights would mask.
        loss = guard(output_loss(self.likelihood, guard(outputs, faults), batch), faults)
        if known(jnp.isnan(loss)) and known(~all_finite(batch.inputs)):
            raise ValueError("The inputs hold NaN or infinity. Mend those rows, or give them weight 0.")
        return loss


def kl(model: Model, params: PyTree, other: PyTree, batch: Batch | tuple) -> Array:
    """The mean KL divergence Σ w·KL(p(· | x, params) ‖ p(· | x, other)) / Σ w. It needs no targets."""
    batch = masked(as_batch(batch))._replace(targets=None)
    first, second = (model.outputs(p, batch) for p in (params, other))
    faults = data_faults(model.likelihood, first, batch) | weight_fault(batch)
    terms = model.likelihood.kl(keep(first, batch.weights), keep(second, batch.weights))
    return guard(weighted_mean(terms, batch.weights), faults)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Flag:
    """A leaf of the context that is no array, and so is compiled in."""

    value: Any


def as_batch(data: Any) -> Batch:
    """A Batch whose fields are arrays with one number of rows, from a Batch or a sequence of its fields."""
    if not isinstance(data, tuple | list) or not 1 <= len(data) <= 4:
        raise TypeError(
            f"Expected a Batch or an (inputs, targets) pair; got {type(data).__name__}. "
            "Wrap one batch as natgrad.Batch(inputs, targets)."
        )
    if any(isinstance(field, Batch) for field in data):
        raise TypeError("A tuple is one batch's fields, but this one holds Batches. Put a stream in a list.")
    inputs, targets, weights, context = Batch(*data)
    if any(
        isinstance(x, dict | tuple) and np.ndim(jax.tree.leaves(x)[0])
        for x in (targets, weights)
        if x is not None
    ):
        raise TypeError(
            "targets and weights must each be one array. To give several batches, put them in a list."
        )
    targets, weights = (None if x is None else _as_array(x) for x in (targets, weights))
    context = jax.tree.map(lambda x: _Flag(x) if isinstance(x, bool | str) or callable(x) else x, context)
    batch = Batch(jax.tree.map(_as_array, inputs), targets, weights, context)
    shapes = [x.shape for x in jax.tree.leaves(batch[:3])]
    if not jax.tree.leaves(inputs) or () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"inputs, targets and weights must be arrays with the same number of rows; got shapes {shapes}. "
            "Whatever has no batch axis belongs in `context`."
        )
    if shapes[0][0] == 0:
        raise ValueError("The batch is empty: it has no rows.")
    return batch


def _as_array(x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return x
    return jnp.asarray(x) if isinstance(x, list) else np.asarray(x)


def row_count(batch: Batch) -> int:
    return jax.tree.leaves(batch.inputs)[0].shape[0]


def map_rows(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Apply `function` to each array that has a batch axis."""
    return Batch(*jax.tree.map(function, batch[:3]))._replace(context=batch.context)


def shapes_of(batch: Batch) -> Batch:
    """The batch with only the shape and dtype of each array that has a batch axis."""
    return map_rows(lambda x: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype), batch)


def expand(leading: Array, like: Array) -> Array:
    """`leading`, with axes of length 1 appended until it has the rank of `like`."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def keep(x: Array, weights: Array | None) -> Array:
    """`x`, zeroed wherever the weight is zero."""
    return x if weights is None else jnp.where(expand(weights != 0, x), x, 0)


def counted_rows(batch: Batch) -> Array:
    """Whether each row has any weight."""
    n = row_count(batch)
    return (
        jnp.ones(n, bool)
        if batch.weights is None
        else (jnp.asarray(batch.weights) != 0).reshape(n, -1).any(1)
    )


def total_weight(batch: Batch, dtype: Any) -> Array:
    """Σ w."""
    return (
        jnp.asarray(row_count(batch), dtype) if batch.weights is None else jnp.sum(batch.weights, dtype=dtype)
    )


def masked(batch: Batch, *, separate: bool = False) -> Batch:
    """The batch with harmless inputs where the weight is zero, since 0·NaN would reach the gradient.

    A masked token loses its NaNs. A masked row that is not finite becomes a copy of a row that counts. A
    finite one may be an input to the other rows, as in a graph network, so it is replaced only where the
    examples are known to be `separate`.
    """
    if batch.weights is None:
        return batch
    counts, rows = jnp.asarray(batch.weights) != 0, counted_rows(batch)
    donor = jnp.arange(len(rows)) == jnp.argmax(rows)

    def mend(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        x = jnp.asarray(x)
        intact = rows if separate else rows | jnp.isfinite(x).reshape(len(x), -1).all(1)
        if is_float(x) and x.shape[: counts.ndim] == counts.shape:  # −inf stays: it may be an attention mask
            x = jnp.where(expand(counts, x) | (x < jnp.inf), x, 0)
        copy = keep(x, donor).sum(0, keepdims=True).astype(x.dtype)  # indexing would gather a sharded batch
        return jnp.where(expand(intact, x), x, copy)

    return batch._replace(inputs=jax.tree.map(mend, batch.inputs))


def weighted_mean(terms: Array, weights: Array | None) -> Array:
    if weights is None:
        return terms.sum() / len(terms)
    weights = jnp.asarray(weights, terms.dtype)
    return (expand(weights, terms) * keep(terms, weights)).sum() / weights.sum()


def output_loss(likelihood: Likelihood, outputs: Array, batch: Batch) -> Array:
    """The loss as a function of the outputs, with no checks."""
    terms = likelihood.log_prob(keep(outputs, batch.weights), jnp.asarray(batch.targets))
    return -weighted_mean(terms, batch.weights)


def weight_fault(batch: Batch) -> dict[str, Any]:
    return {} if batch.weights is None else {NO_WEIGHT: (batch.weights == 0).all()}


def data_faults(likelihood: Likelihood, outputs: Array, batch: Batch) -> dict[str, Any]:
    """Raise for wrong shapes, and return the faults of value for `guard`."""
    name, faults = type(likelihood).__name__, {}
    terms = outputs.shape[: outputs.ndim - likelihood.event_ndim]
    if batch.weights is not None:
        if batch.weights.shape != terms[: batch.weights.ndim]:
            raise ValueError(
                f"weights have shape {batch.weights.shape}, but must have the leading axes of {terms}: "
                "one weight a row, or one a token."
            )
        faults["The weights hold a negative or non-finite value; each must be finite and at least 0."] = ~(
            jnp.isfinite(batch.weights) & (batch.weights >= 0)
        ).all()
    if batch.targets is not None:
        shape, needed = batch.targets.shape, likelihood.target_shape(outputs)
        if len(shape) != len(needed) or any(
            n not in (None, size) for size, n in zip(shape, needed, strict=True)
        ):
            raise ValueError(
                f"targets have shape {batch.targets.shape}, but {name} with outputs of shape {outputs.shape} "
                f"needs {needed}. Nothing is broadcast: reshape the targets. One-hot rows take "
                "SoftCategorical()."
            )
        outside = keep(~likelihood.in_support(outputs, jnp.asarray(batch.targets)), batch.weights)
        faults[
            f"Some targets lie outside the support: {name} with outputs of shape {outputs.shape} takes "
            f"{likelihood.support}. Mend those targets, or give them weight 0."
        ] = outside.any()
    return faults
