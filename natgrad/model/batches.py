"""A batch of data, and the weighted mean over it, in which weight zero means absent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, is_float, is_key
from natgrad.likelihoods import Likelihood


class Batch(NamedTuple):
    """Examples along the first axis.

    Attributes:
        inputs: An array `[B, ...]`, or a pytree of them.
        targets: One for each term of the likelihood. The exact and sampled Fisher need none.
        weights: `[B]` averages over examples and sums within each; `[B, T]` averages over tokens.
            Whatever has weight zero contributes nothing, even if it holds NaN or a bad label.
        context: Whatever has no batch axis: BatchNorm statistics, a dropout key, frozen weights.

    For a model with several likelihoods, `targets` has their structure, and `weights` may have it too.
    """

    inputs: PyTree
    targets: Any = None
    weights: Any = None
    context: PyTree = None


Data = Batch | tuple | Mapping[str, Any]  # a batch; for a `Composite`, one for each term


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Flag:
    """A leaf of the context that is no array, and so is compiled in."""

    value: Any
    kind: type  # so that 1, 1.0 and True differ


def _flagged(path: tuple, leaf: Any) -> Any:
    """A module's own numbers, such as a dropout rate, steer its Python code, so they are flags too."""
    in_module = any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
    is_flag = isinstance(leaf, bool | str) or callable(leaf) or (in_module and type(leaf) in (int, float))
    return _Flag(leaf, type(leaf)) if is_flag else leaf


def context_of(batch: Batch) -> PyTree:
    """The context as the user gave it."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Flag) else x,
        batch.context,
        is_leaf=lambda x: isinstance(x, _Flag),
    )


def as_batch(data: Any, heads: Any = None) -> Batch:
    """A Batch whose fields are arrays with one number of rows, from a Batch or a sequence of its fields.

    `heads` is the tree structure of a model's likelihoods, where it has several. The targets and the weights
    then come back in that structure, with None where a likelihood has none.
    """
    if not isinstance(data, tuple | list) or not 1 <= len(data) <= 4:
        raise TypeError(
            f"Expected a Batch or an (inputs, targets) pair; got {type(data).__name__}. "
            "Wrap one batch as natgrad.Batch(inputs, targets), or Batch(inputs) if no targets are needed."
        )
    if any(isinstance(field, Batch) for field in data):
        raise TypeError("A tuple is one batch's fields, but this one holds Batches. Put a stream in a list.")
    inputs, targets, weights, context = Batch(*data)
    if heads is None:
        targets, weights = map(_one_array, (targets, weights))
    else:
        shared = weights is None or not _is_nested(weights)
        targets = _by_head("targets", targets, heads, shared=targets is None)
        weights = _by_head("weights", weights, heads, shared=shared)
    context = jax.tree.map_with_path(_flagged, context)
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


def _is_nested(x: Any) -> bool:
    """Whether `x` is a container of arrays, and not itself an array or the entries of one."""
    return isinstance(x, Mapping) or (isinstance(x, tuple | list) and any(map(np.ndim, jax.tree.leaves(x))))


def _one_array(x: Any) -> Any:
    if not isinstance(x, list) and _is_nested(x):
        raise TypeError(
            "With one likelihood, targets and weights must each be one array. To give several batches, put "
            "them in a list. For several targets, give the model a likelihood for each."
        )
    return None if x is None else _as_array(x)


def _by_head(name: str, x: Any, heads: Any, *, shared: bool) -> Any:
    try:
        each = [x] * heads.num_leaves if shared else heads.flatten_up_to(x)
    except ValueError:
        raise TypeError(
            f"{name} must have the structure of the likelihoods, {heads}; got {jax.tree.structure(x)}."
        ) from None
    return None if x is None else heads.unflatten(map(_one_array, each))


def _as_array(x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return x
    return jnp.asarray(x) if isinstance(x, list) else np.asarray(x)


def row_count(batch: Batch) -> int:
    return jax.tree.leaves(batch.inputs)[0].shape[0]


def map_rows(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Apply `function` to each array that has a batch axis."""
    return Batch(*jax.tree.map(function, batch[:3]))._replace(context=batch.context)


def shapes_of(data: Any) -> Any:
    """The data with only the shape and dtype of each array that has a batch axis."""

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype)

    return jax.tree.map(lambda batch: map_rows(shape, batch), data, is_leaf=lambda x: isinstance(x, Batch))


def expand(leading: Array, like: Array) -> Array:
    """`leading`, with axes of length 1 appended until it has the rank of `like`."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def zero_masked(x: Array, weights: Array | None) -> Array:
    """`x`, zeroed wherever the weight is zero."""
    return x if weights is None else jnp.where(expand(weights.astype(bool), x), x, jnp.zeros_like(x))


def counted_rows(batch: Batch) -> Array:
    """Whether each row has any weight."""
    n = row_count(batch)
    return (
        jnp.ones(n, bool) if batch.weights is None else jnp.asarray(batch.weights, bool).reshape(n, -1).any(1)
    )


def total_weight(batch: Batch, dtype: Any) -> Array:
    """Σ w."""
    return (
        jnp.asarray(row_count(batch), dtype) if batch.weights is None else jnp.sum(batch.weights, dtype=dtype)
    )


def information_weights(likelihood: Likelihood, outputs: Array, batch: Batch) -> Array | None:
    """What weighs each term's Fisher and KL: its weight, times its trials where the targets tell them."""
    trials = likelihood.multiplicity(batch.targets)
    if trials is None:
        return batch.weights
    trials = zero_masked(jnp.asarray(trials, outputs.dtype), batch.weights)
    return (
        trials if batch.weights is None else expand(jnp.asarray(batch.weights, trials.dtype), trials) * trials
    )


def masked(batch: Batch, *, separate: bool = False) -> Batch:
    """The batch with harmless inputs where the weight is zero, since 0·NaN would reach the gradient.

    A masked token loses its NaNs. A masked row that is not finite becomes a copy of a row that counts. A
    finite one may be an input to the other rows, as in a graph network, so it is replaced only where the
    examples are known to be `separate`.
    """
    if batch.weights is None:
        return batch
    counts, rows = jnp.asarray(batch.weights, bool), counted_rows(batch)
    first_counted = jnp.arange(len(rows)) == jnp.argmax(rows)

    def harmless(x: Array) -> Array:
        if is_key(x):
            return x
        x = jnp.asarray(x)
        intact = rows if separate else rows | jnp.isfinite(x).reshape(len(x), -1).all(1)
        if is_float(x) and x.shape[: counts.ndim] == counts.shape:  # −inf stays: it may be an attention mask
            x = jnp.where(expand(counts, x) | (x < jnp.inf), x, 0)
        # A sum, because indexing would gather a sharded batch.
        copy = zero_masked(x, first_counted).sum(0, keepdims=True).astype(x.dtype)
        return jnp.where(expand(intact, x), x, copy)

    return batch._replace(inputs=jax.tree.map(harmless, batch.inputs))


def weighted_mean(terms: Array, weights: Array | None) -> Array:
    """Σ w·term / Σ w, or 0 where nothing has weight."""
    if weights is None:
        return terms.sum() / len(terms)
    weights = jnp.asarray(weights, terms.dtype)
    total = weights.sum()
    return (expand(weights, terms) * zero_masked(terms, weights)).sum() / jnp.where(total == 0, 1, total)
