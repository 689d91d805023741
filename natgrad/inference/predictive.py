"""The Gaussian N(f(θ*), J·Σ·Jᵀ) of a linearised model's outputs, and the class probabilities under it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import scipy
from jax import Array

from natgrad.checks import NotFinite, PyTree, all_finite, guard, known
from natgrad.estimation.audit import Audit
from natgrad.estimation.chunks import slices_for_device
from natgrad.estimation.closures import retraced
from natgrad.estimation.examples import PerExample
from natgrad.inference.inverse import Inverse
from natgrad.inference.quadratic_forms import COUPLED_ROWS, Forms, map_chunks
from natgrad.likelihoods import Likelihood
from natgrad.memory import require_room
from natgrad.model import Batch, Model, row_count
from natgrad.operators.pytrees import precise
from natgrad.sharding import auto_sharded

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
    model = retraced(model, params, batch)
    shape = jax.eval_shape(model.outputs, params, batch)
    if query.kind == "covariance":
        size = shape.size**2 // len(shape) * shape.dtype.itemsize
        require_room("The outputs' covariance", size, "Pass fewer rows at a time, or ask for the variance.")
    elif query.kind != "variance" and model.likelihood.event_ndim:
        size = shape.size // len(shape) * shape.shape[-1] * shape.dtype.itemsize
        require_room("The covariance of a row's logits", size, "Use `predict` for their variances.")
    if any(map(known, (coupling := Audit(model, params).faults(batch)).values())):
        raise ValueError(COUPLED_ROWS)
    results, first_row = [], 0
    for piece in slices_for_device(batch):
        results.append(_on_piece(query, model, params, covariance, piece, first_row, key))
        first_row += row_count(piece)
    outputs, answer = jax.tree.map(lambda *x: jnp.concatenate(x), *results)
    return guard((outputs, answer), coupling | {_NOT_FINITE: ~all_finite(answer)})


@functools.partial(jax.jit, static_argnums=0)
@precise
def _on_piece(query: Query, model: Model, *args: Any) -> tuple[Array, Array]:
    def run(params: PyTree, covariance: Inverse, batch: Batch, first_row: Array, key: Any) -> Any:
        forms = Forms(PerExample(model, params, batch), covariance)
        shape = forms.examples.trace.output.shape
        classes = shape[-1] if model.likelihood.event_ndim else 1
        width = {"variance": 1, "covariance": math.prod(shape)}.get(query.kind, classes)

        def of(chunk: Batch, rows: Array) -> tuple[Array, Array]:
            f, form = forms.of(chunk, rows)
            if query.kind in ("variance", "covariance"):
                blocks = _diagonal_blocks(form, f, width)
                return f, blocks.reshape(f.shape + shape * (query.kind == "covariance"))
            if model.likelihood.event_ndim:
                logits, covariances = _class_logits(form, f)
            else:
                logits, covariances = _binary_logits(form, f)
            average: Callable[[Array, Array], Array] = _probit
            if query.kind == "sampled":
                noise = _normal_points(key, logits.shape[1], query.samples, f.dtype)
                average = functools.partial(_sampled, noise)
            probabilities = jax.lax.map(lambda term: average(*term), (logits, covariances))
            return f, probabilities[:, -classes:].reshape(f.shape)

        return map_chunks(of, batch, first_row, forms.chunk_size(width))

    return auto_sharded(run, *args)


def _diagonal_blocks(form: Callable[[Array], Array], f: Array, width: int) -> Array:
    """The covariance within each run of `width` outputs of a row, `[rows, runs, width, width]`."""
    size = f.size // len(f)

    def block(places: Array) -> Array:
        units = jax.nn.one_hot(places, size, dtype=f.dtype).reshape(width, 1, *f.shape[1:])
        return form(jnp.broadcast_to(units, (width, *f.shape)))

    return jax.lax.map(block, jnp.arange(size).reshape(-1, width)).swapaxes(0, 1).astype(f.dtype)


def _class_logits(form: Callable[[Array], Array], f: Array) -> tuple[Array, Array]:
    """Each term's logits `[terms, k]`, and the covariance of their differences from the largest.

    A shift that all logits share changes no probability. It is taken out of the cotangents, since its
    variance could round that of the differences away.
    """
    k = f.shape[-1]
    largest = jax.nn.one_hot(f.argmax(-1), k, dtype=f.dtype)[None]
    blocks = _diagonal_blocks(lambda units: form(units - units.sum(-1, keepdims=True) * largest), f, k)
    return f.reshape(-1, k), blocks.reshape(-1, k, k)


def _binary_logits(form: Callable[[Array], Array], f: Array) -> tuple[Array, Array]:
    """The same for logits of a success, each as the second of two classes whose first has the logit 0."""
    variances = _diagonal_blocks(form, f, 1).reshape(-1, 1, 1)
    return jnp.pad(f.reshape(-1, 1), ((0, 0), (1, 0))), jnp.pad(variances, ((0, 0), (1, 0), (1, 0)))


def _probit(logits: Array, covariance: Array) -> Array:
    """pₖ ∝ 1 / Σⱼ exp((fⱼ − fₖ) / √(1 + π/8·Var(zⱼ − zₖ))), which is MacKay's formula for two classes."""
    variances = jnp.diag(covariance)
    scales = jnp.sqrt(1 + jnp.pi / 8 * (variances[None] + variances[:, None] - 2 * covariance))
    logits = jnp.maximum(logits, jnp.finfo(logits.dtype).min / 4)  # or two masked classes differ by NaN
    return jax.nn.softmax(-jax.nn.logsumexp((logits[None] - logits[:, None]) / scales, 1))


def _sampled(noise: Array, logits: Array, covariance: Array) -> Array:
    """The mean of softmax(f + √C·ε) over the columns ε of `noise`.

    All terms share their noise, so none depends on its place in the batch.
    """
    return jax.nn.softmax(logits[:, None] + _square_root(covariance) @ noise, 0).mean(1)


def _normal_points(key: Array, size: int, count: int, dtype: Any) -> Array:
    """Standard normal draws `[size, count]`, from Sobol points that are shifted at random.

    They cover the space more evenly than independent draws, so a mean needs fewer of them.
    """
    points = scipy.stats.qmc.Sobol(size, seed=0).random_base2(math.ceil(math.log2(count)))[:count]
    shifted = (jnp.asarray(points.T, dtype) + jax.random.uniform(key, (size, 1), dtype)) % 1
    return jax.scipy.special.ndtri(jnp.maximum(shifted, jnp.finfo(dtype).eps))


@jax.custom_jvp
def _square_root(covariance: Array) -> Array:
    values, vectors = jnp.linalg.eigh(covariance)
    return vectors * jnp.sqrt(jnp.maximum(values, 0))[None] @ vectors.T


@_square_root.defjvp
def _square_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """R·dR + dR·R = dC, solved in the eigenbasis. That of `eigh` is NaN where eigenvalues repeat."""
    root = _square_root(*primals)
    values, vectors = jnp.linalg.eigh(root)
    sums = values[None] + values[:, None]
    sums = jnp.where(sums > jnp.finfo(root.dtype).eps ** 0.5 * values[-1], sums, jnp.inf)
    return root, vectors @ (vectors.T @ tangents[0] @ vectors / sums) @ vectors.T
