"""The Gaussian N(f(θ*), J·Σ·Jᵀ) of a linearised model's outputs, and the class probabilities under it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import NotFinite, PyTree, all_finite, guard, known
from natgrad.estimation.audit import Audit
from natgrad.estimation.chunks import slabs
from natgrad.estimation.examples import Examples
from natgrad.estimation.forms import COUPLED_ROWS, Forms, map_chunks
from natgrad.estimation.inverse import Inverse
from natgrad.likelihoods import Likelihood
from natgrad.memory import require_room
from natgrad.model import Batch, Model, row_count
from natgrad.operators.blocks import each_matrix
from natgrad.operators.pytrees import precise
from natgrad.sharding import automatically

_NOT_FINITE = NotFinite(
    "The outputs' variance is not finite. Either nF + τI is singular, and needs a positive prior_precision, "
    "or the inputs or the parameters hold NaN or infinity."
)


class Query(NamedTuple):
    """What to give for each row: "variance", "covariance", or probabilities by "probit" or "sampled"."""

    kind: str
    samples: int = 0


def predictive(query: Query, model: Any, params: PyTree, covariance: Inverse, batch: Batch, key: Any) -> Any:
    """The outputs, and what `query` asks for."""
    if not isinstance(getattr(model, "likelihood", None), Likelihood):
        raise TypeError(
            "Predictions take a Model with one likelihood. For one of several outputs, or a Composite's "
            "term, pass a Model of that alone: the posterior stays the same."
        )
    if query.kind in ("probit", "sampled") and not model.likelihood.has_logits:
        raise ValueError(
            f"The outputs of {model.likelihood} are not logits. Use `predict` for their variance."
        )
    if query.kind == "covariance":
        shape = jax.eval_shape(model.outputs, params, batch)
        size = shape.size**2 // len(shape) * shape.dtype.itemsize
        require_room("The outputs' covariance", size, "Pass fewer rows at a time, or ask for the variance.")
    if any(map(known, (coupling := Audit(model, params).faults(batch)).values())):
        raise ValueError(COUPLED_ROWS)
    pieces, first_row = [], 0
    for slab in slabs(batch):
        pieces.append(_on_slab(query, model, params, covariance, slab, first_row, key))
        first_row += row_count(slab)
    outputs, answer = jax.tree.map(lambda *x: jnp.concatenate(x), *pieces)
    return guard((outputs, answer), coupling | {_NOT_FINITE: ~all_finite(answer)})


@functools.partial(jax.jit, static_argnums=0)
@precise
def _on_slab(query: Query, model: Model, *args: Any) -> tuple[Array, Array]:
    def run(params: PyTree, covariance: Inverse, batch: Batch, first_row: Array, key: Any) -> Any:
        forms, likelihood = Forms(Examples(model, params, batch), covariance), model.likelihood
        shape = forms.examples.trace.output.shape
        classes = shape[-1] if likelihood.event_ndim else 1
        width = {"covariance": math.prod(shape), "sampled": classes}.get(query.kind, 1)

        def of(chunk: Batch, rows: Array) -> tuple[Array, Array]:
            f, form = forms.of(chunk, rows)
            blocks = _diagonal_blocks(form, f, width).astype(f.dtype)
            if query.kind == "sampled":
                draw = functools.partial(_sampled, likelihood, query.samples, key)
                return f, jax.lax.map(lambda row: draw(*row), (f, blocks))
            if query.kind == "probit":
                return f, _probabilities(likelihood, f / jnp.sqrt(1 + jnp.pi / 8 * blocks.reshape(f.shape)))
            return f, blocks.reshape(f.shape + shape * (query.kind == "covariance"))

        return map_chunks(of, batch, first_row, forms.chunk_size(width))

    return automatically(run, *args)


def _diagonal_blocks(form: Callable[[Array], Array], f: Array, width: int) -> Array:
    """The covariance within each run of `width` outputs of a row, `[rows, runs, width, width]`."""
    size = f.size // len(f)

    def block(places: Array) -> Array:
        units = jax.nn.one_hot(places, size, dtype=f.dtype).reshape(width, 1, *f.shape[1:])
        return form(jnp.broadcast_to(units, (width, *f.shape)))

    return jax.lax.map(block, jnp.arange(size).reshape(-1, width)).swapaxes(0, 1)


def _probabilities(likelihood: Likelihood, logits: Array) -> Array:
    return jax.nn.softmax(logits) if likelihood.event_ndim else jax.nn.sigmoid(logits)


def _sampled(likelihood: Likelihood, samples: int, key: Array, f: Array, blocks: Array) -> Array:
    """One row's mean probabilities. All rows share their noise, so none depends on its place in the batch."""
    values, vectors = each_matrix(jnp.linalg.eigh, blocks)
    roots = (vectors * jnp.sqrt(jnp.maximum(values, 0))[:, None]) @ vectors.mT
    noise = jax.random.normal(key, (samples, blocks.shape[-1]), f.dtype)
    logits = f[None] + jnp.einsum("tkl,sl->stk", roots, noise).reshape(samples, *f.shape)
    return _probabilities(likelihood, logits).mean(0)
