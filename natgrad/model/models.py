"""A model with its likelihoods, a sum of models, and their loss and KL divergence."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.checks import PyTree, all_finite, guard, is_float, known, promoted
from natgrad.likelihoods import Likelihood
from natgrad.model.batches import (
    Batch,
    Data,
    as_batch,
    context_of,
    counted_rows,
    masked,
    row_count,
    weighted_mean,
    zero_masked,
)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Model:
    """A function and the distribution that its outputs describe.

    Attributes:
        apply: `apply(params, inputs) -> outputs`, batch axis first. For a batch with a context it is
            called as `apply(params, inputs, context)`.
        likelihood: An instance from `natgrad.likelihoods`, or a pytree of them with the structure of the
            outputs. The loss and the Fisher are then sums over the likelihoods.
        has_aux: `apply` returns `(outputs, aux)`, and `loss_and_aux` hands `aux` on.

    `apply` may close over values that change. Each call of natgrad reads them afresh, and compiles again if
    they differ. Arrays in the batch's `context` change with no new compilation.
    """

    apply: Callable[..., Any]
    likelihood: Any
    has_aux: bool = False

    def __post_init__(self) -> None:
        likelihoods = [likelihood for _, likelihood in heads_of(self)[0]]
        if not likelihoods or not all(isinstance(x, Likelihood) for x in likelihoods):
            raise TypeError(
                "Expected a likelihood such as Categorical(), called, or a pytree of them; got "
                f"{self.likelihood!r}."
            )

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._identity() == other._identity()

    def _identity(self) -> tuple:
        """What JAX tells models apart by. A module or a likelihood that holds arrays equals only itself."""
        heads, structure = heads_of(self)
        likelihoods = (x if _is_hashable(x) else id(x) for _, x in heads)
        return self.apply if _is_hashable(self.apply) else id(self), *likelihoods, structure, self.has_aux

    def outputs(self, params: PyTree, batch: Batch | tuple) -> Any:
        """The model's outputs on a batch, in float32 at least, and without any `aux`."""
        return heads_of(self)[1].unflatten(_applied(self, params, as_data(self, batch))[0])

    def loss(self, params: PyTree, batch: Batch | tuple) -> Array:
        """The mean negative log-likelihood, −Σ w·log p(y | outputs) / Σ w. It is 0 if no row has weight."""
        return self.loss_and_aux(params, batch)[0]

    def loss_and_aux(self, params: PyTree, batch: Batch | tuple) -> tuple[Array, Any]:
        """The loss and `apply`'s `aux` (None without `has_aux`), for `jax.grad(..., has_aux=True)`."""
        return _loss_and_aux(self, params, batch)

    def rms_residual(self, params: PyTree, batch: Batch | tuple) -> Any:
        """The root mean square of outputs − targets, under the weights; one for each likelihood.

        It shows the progress of a close fit, which the constant in `loss` hides.
        """
        heads, _ = _evaluated(self, params, as_data(self, batch))
        return heads_of(self)[1].unflatten(guard(list(map(_rms_residual, heads)), _faults(heads)))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Composite:
    """A sum of models that share their parameters, each with rows of its own.

    A batch is a dict with a `Batch` for each term. The loss and the Fisher are the sums of the terms'.

    Attributes:
        terms: The models, by name.
    """

    terms: Mapping[str, "Model | Composite"]

    def __post_init__(self) -> None:
        given = list(self.terms.values()) if isinstance(self.terms, Mapping) else []
        if not given or not all(isinstance(term, Model | Composite) for term in given):
            raise TypeError(f"Composite takes a dict of one or more natgrad.Model; got {self.terms!r}.")
        vars(self)["terms"] = dict(sorted(self.terms.items()))

    def __hash__(self) -> int:
        return hash(tuple(self.terms.items()))

    def outputs(self, params: PyTree, batch: Data) -> dict[str, Any]:
        """Each term's outputs on its batch."""
        batches = as_data(self, batch)
        return {name: term.outputs(params, batches[name]) for name, term in self.terms.items()}

    def loss(self, params: PyTree, batch: Data) -> Array:
        """The sum of the terms' losses."""
        return self.loss_and_aux(params, batch)[0]

    def loss_and_aux(self, params: PyTree, batch: Data) -> tuple[Array, dict[str, Any]]:
        """The loss, and each term's `aux`."""
        return _loss_and_aux(self, params, batch)

    def rms_residual(self, params: PyTree, batch: Data) -> dict[str, Any]:
        """Each term's root mean square of outputs − targets."""
        batches = as_data(self, batch)
        return {name: term.rms_residual(params, batches[name]) for name, term in self.terms.items()}


Objective = Model | Composite


def kl(model: Objective, params: PyTree, other: PyTree, batch: Data) -> Array:
    """The mean KL divergence Σ w·KL(p(· | x, params) ‖ p(· | x, other)) / Σ w. It needs no targets."""
    data = as_data(model, batch)
    first, second = (_evaluated(model, p, data)[0] for p in (params, other))
    faults, total = _faults([head._replace(batch=head.batch._replace(targets=None)) for head in first]), 0
    for (_, likelihood, outputs, own), changed in zip(first, second, strict=True):
        terms = likelihood.kl(zero_masked(outputs, own.weights), zero_masked(changed.outputs, own.weights))
        trials = likelihood.multiplicity(own.targets)
        total += weighted_mean(terms if trials is None else trials.astype(terms.dtype) * terms, own.weights)  # type: ignore[assignment]
    return guard(total, faults)


def output_loss(likelihood: Likelihood, outputs: Array, batch: Batch) -> Array:
    """The loss as a function of the outputs, with no checks."""
    terms = likelihood.log_prob(zero_masked(outputs, batch.weights), jnp.asarray(batch.targets))
    return -weighted_mean(terms, batch.weights)


def as_data(model: Objective, data: Any) -> Any:
    """`data` in the form that `model` takes, checked: a Batch, or a dict of them."""
    if isinstance(model, Model):
        return as_batch(data, None if isinstance(model.likelihood, Likelihood) else heads_of(model)[1])
    if not isinstance(model, Composite):
        raise TypeError(
            f"Expected natgrad.Model(apply, likelihood) or a Composite; got {type(model).__name__}."
        )
    if not isinstance(data, Mapping) or set(data) != set(model.terms):
        got = f"one for {list(data)}" if isinstance(data, Mapping) else type(data).__name__
        raise TypeError(
            f"This Composite takes a dict with a batch for each of {list(model.terms)}; got {got}."
        )
    return {name: as_data(term, data[name]) for name, term in model.terms.items()}


def heads_of(model: Model) -> tuple[list[tuple[str, Likelihood]], Any]:
    """Each likelihood with its path, and their tree structure."""
    pairs, structure = jax.tree.flatten_with_path(
        model.likelihood, is_leaf=lambda x: isinstance(x, Likelihood)
    )
    return [(jax.tree_util.keystr(path), likelihood) for path, likelihood in pairs], structure


def head_batches(model: Model, batch: Batch) -> Iterator[Batch]:
    """The batch with each likelihood's own targets and weights."""
    structure = heads_of(model)[1]
    fields = ([None] * structure.num_leaves if x is None else structure.flatten_up_to(x) for x in batch[1:3])
    return (batch._replace(targets=y, weights=w) for y, w in zip(*fields, strict=True))


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


class _Evaluated(NamedTuple):
    name: str
    likelihood: Likelihood
    outputs: Array
    batch: Batch


def _loss_and_aux(model: Objective, params: PyTree, batch: Data) -> tuple[Array, Any]:
    heads, aux = _evaluated(model, params, as_data(model, batch))
    for head in heads:
        if head.batch.targets is None:
            raise ValueError(f"The loss needs targets{head.name}: pass Batch(inputs, targets).")
    faults = _faults(heads)
    # Guarding the outputs as well reaches a gradient that the weights would mask.
    losses = (output_loss(head.likelihood, guard(head.outputs, faults), head.batch) for head in heads)
    loss = guard(functools.reduce(jnp.add, losses), faults)
    if known(jnp.isnan(loss)) and known(~all_finite([head.batch.inputs for head in heads])):
        raise ValueError("The inputs hold NaN or infinity. Mend those rows, or give them weight 0.")
    return loss, aux


def _rms_residual(head: _Evaluated) -> Array:
    name, likelihood, outputs, batch = head
    if batch.targets is None or likelihood.output_units != "targets":
        raise ValueError(
            f"A residual needs targets{name}, and outputs in their units, as Gaussian's are. For any other "
            "likelihood, read `loss`."
        )
    data_faults(likelihood, outputs, batch, name)  # raises before a wrong shape can broadcast
    squares = (outputs - jnp.asarray(batch.targets, outputs.dtype)) ** 2
    return jnp.sqrt(
        weighted_mean(squares, batch.weights) / weighted_mean(jnp.ones_like(squares), batch.weights)
    )


def data_faults(likelihood: Likelihood, outputs: Array, batch: Batch, part: str = "") -> dict[str, Any]:
    """Raise for wrong shapes, and return the faults of value for `guard`. `part` names the likelihood."""
    name, faults = type(likelihood).__name__, {}
    terms = outputs.shape[: outputs.ndim - likelihood.event_ndim]
    if batch.weights is not None:
        if batch.weights.shape != terms[: batch.weights.ndim]:
            raise ValueError(
                f"weights{part} have shape {batch.weights.shape}, but must have the leading axes of {terms}: "
                "one weight a row, or one a token."
            )
        weights = jnp.asarray(batch.weights, promoted(batch.weights.dtype))
        bad = ~(jnp.isfinite(weights) & (weights >= 0)).all()
        faults[f"The weights{part} hold a negative or non-finite value; each must be at least 0."] = bad
    if batch.targets is not None:
        shape, needed = batch.targets.shape, likelihood.target_shape(outputs)
        if len(shape) != len(needed) or any(
            n not in (None, size) for size, n in zip(shape, needed, strict=True)
        ):
            raise ValueError(
                f"targets{part} have shape {shape}, but {name} with outputs of shape {outputs.shape} needs "
                f"{needed}. Nothing is broadcast: reshape the targets."
                + " One-hot rows take SoftCategorical()."
                * (likelihood.has_logits and shape == outputs.shape)
            )
        outside = zero_masked(~likelihood.in_support(outputs, jnp.asarray(batch.targets)), batch.weights)
        faults[
            f"Some targets{part} lie outside the support: {name} with outputs of shape {outputs.shape} takes "
            f"{likelihood.support}. Mend those targets, or give them weight 0."
        ] = outside.any()
    return faults


def _faults(heads: list[_Evaluated]) -> dict[str, Any]:
    each = [data_faults(head.likelihood, head.outputs, head.batch, head.name) for head in heads]
    return functools.reduce(dict.__or__, each)


def _evaluated(model: Objective, params: PyTree, data: Any, name: str = "") -> tuple[list[_Evaluated], Any]:
    """Every likelihood's outputs, from one call of each `apply`, and the `aux`."""
    if isinstance(model, Composite):
        each = {k: _evaluated(term, params, data[k], f"{name}[{k!r}]") for k, term in model.terms.items()}
        return [head for heads, _ in each.values() for head in heads], {
            k: aux for k, (_, aux) in each.items()
        }
    batches = list(head_batches(model, data))
    weights = _any_weight(batches)
    inputs = masked(data._replace(weights=weights)).inputs
    if weights is not None:
        params = _constant_unless(weights.any(), params)
    outputs, aux = _applied(model, params, data._replace(inputs=inputs))
    heads = zip(heads_of(model)[0], outputs, batches, strict=True)
    return [
        _Evaluated(name + path, lik, x, own._replace(inputs=inputs)) for (path, lik), x, own in heads
    ], aux


def _any_weight(batches: list[Batch]) -> Array | None:
    """Where some likelihood has weight."""
    weights = [batch.weights for batch in batches]
    if any(w is None for w in weights):
        return None
    alike = len({w.shape for w in weights}) == 1
    return functools.reduce(jnp.logical_or, weights if alike else map(counted_rows, batches))


def _constant_unless(counts: Array, params: PyTree) -> PyTree:
    """`params`, with a gradient of exactly 0 unless the batch `counts`.

    A batch of padding has no row that the model is known to accept, and 0·NaN would reach the gradient.
    """

    def gated(x: Any) -> Any:
        traced = isinstance(x, jax.core.Tracer) and isinstance(x, jax.Array) and is_float(x)
        return jnp.where(counts, x, jax.lax.stop_gradient(x)) if traced else x

    return params if known(counts) else jax.tree.map(gated, params)


def call_apply(model: Model, params: PyTree, batch: Batch) -> Any:
    """The one place where the user's function runs."""
    context = context_of(batch)
    return model.apply(params, batch.inputs, *(() if context is None else (context,)))


def _applied(model: Model, params: PyTree, batch: Batch) -> tuple[list[Array], Any]:
    """The outputs for each likelihood, checked, and the `aux`."""
    result, aux = call_apply(model, params, batch), None
    if model.has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"With has_aux=True, apply must return (outputs, aux); got {type(result).__name__}."
            )
        result, aux = result
    heads, structure = heads_of(model)
    try:
        outputs = structure.flatten_up_to(result)
    except ValueError:
        raise TypeError(
            f"apply must return outputs with the structure of the likelihoods, {structure}; got "
            f"{jax.tree.structure(result)}. If it returns (outputs, aux), pass has_aux=True."
        ) from None
    return [_checked(x, *head, row_count(batch)) for x, head in zip(outputs, heads, strict=True)], aux


def _checked(outputs: Any, path: str, likelihood: Likelihood, rows: int) -> Array:
    if not isinstance(outputs, jax.Array | np.ndarray):
        raise TypeError(
            f"apply must return one array of outputs{path} for one likelihood; got {type(outputs).__name__}. "
            "If it returns (outputs, aux), pass has_aux=True. For several outputs, give a likelihood for "
            "each, in the same structure."
        )
    if rows == 1 and (outputs.ndim == likelihood.event_ndim or outputs.shape[:1] != (1,)):
        outputs = outputs[None]  # the model squeezed the batch axis away
    if outputs.shape[:1] != (rows,) or outputs.ndim <= likelihood.event_ndim:
        raise ValueError(
            f"apply returned outputs{path} of shape {outputs.shape} for {rows} rows, but "
            f"{type(likelihood).__name__} needs the batch axis first and at least "
            f"{1 + likelihood.event_ndim} axes in all."
        )
    outputs = jnp.asarray(outputs)
    return outputs.astype(promoted(outputs.dtype))
