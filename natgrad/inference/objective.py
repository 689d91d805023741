"""The summed loss L = −Σ w·log p of a flat θ [p], and its derivatives, a chunk of rows at a time.

All of it runs under `jax.enable_x64`. R stands for the rows √w·SᵀJ, whose product RᵀR is the information nF.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import is_float
from natgrad.likelihoods import Gaussian
from natgrad.model import Batch, Model, as_batch, expand, keep, map_rows, masked

MAX_PARAMETERS = 10_000
CHUNK_ENTRIES = 2**18  # of a chunk's Jacobian, which then stays in the processor's cache
COUPLED = (
    "The model couples its examples, as BatchNorm and dropout do in training mode. Use evaluation mode, and "
    "centre the inputs beforehand."
)
_kernel = partial(jax.jit, static_argnums=0)


def coupled(alone: Any, together: Any, tolerance: float) -> jax.Array:
    """Whether the outputs of rows taken one at a time differ from those of their batch."""
    alone, together = (jnp.where(jnp.isfinite(together), x, 0) for x in (alone, together))
    return jnp.abs(alone - together).max() > tolerance * (jnp.abs(together).max() + 1e-6)


def to_float64(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64) if is_float(leaf) else leaf, tree)


def flatten(tree: Any) -> np.ndarray:
    return np.concatenate([[], *(np.ravel(leaf) for leaf in jax.tree.leaves(tree) if is_float(leaf))])


def unflatten(theta: Any, like: Any) -> Any:
    """`like` with its floating-point leaves taken from `theta`."""
    leaves, tree = jax.tree.flatten(like)
    start = 0
    for i, leaf in enumerate(leaves):
        if is_float(leaf):
            leaves[i] = theta[start : (start := start + leaf.size)].reshape(leaf.shape)
    return jax.tree.unflatten(tree, leaves)


class Objective:
    """A model and its checked data: `targets`, and `weights` with one entry for each term of L."""

    def __init__(self, model: Model, params: Any, batch: Any) -> None:
        self.model, self.like = model, to_float64(params)
        if not 0 < (size := flatten(self.like).size) <= MAX_PARAMETERS:
            raise ValueError(
                f"params holds {size:,} floats; Fisher scoring takes 1 to {MAX_PARAMETERS:,}. Integers are "
                "held fixed: start from 0.0, not 0. Train larger models with natural_gradient."
            )
        batch = jax.device_put(to_float64(as_batch(batch)))
        if not np.isfinite(_kernel(Model.loss)(model, self.like, batch)):
            model.loss(self.like, batch)  # outside jit it names bad weights, targets and inputs
            raise ValueError(
                "The loss is not finite at the start. Start from other params, or rescale the inputs."
            )
        batch = batch if batch.weights is None else jax.jit(masked)(batch)
        outputs = jax.eval_shape(model.outputs, self.like, batch)
        if outputs.dtype != np.float64:
            raise ValueError(
                "The model rounds its outputs below float64. Let it follow its parameters' dtype."
            )
        terms = outputs.shape[: outputs.ndim - model.likelihood.event_ndim]
        weights = np.asarray(1.0 if batch.weights is None else batch.weights, float)
        self.weights, self.targets = np.broadcast_to(weights.T, terms[::-1]).T, np.asarray(batch.targets)
        batch = map_rows(lambda x: np.asarray(x) if is_float(x) else x, batch._replace(weights=self.weights))
        width = outputs.size // len(outputs)
        rows = max(CHUNK_ENTRIES, size**2) // (width * max(size, width)) + 1
        starts = range(0, len(outputs), rows)
        self.chunks = jax.device_put([map_rows(itemgetter(slice(i, i + rows)), batch) for i in starts])

    def each(self, kernel: Callable, theta: np.ndarray, *rest: Any) -> Any:
        fixed = jax.device_put((theta, self.like, *rest))
        return (jax.device_get(kernel(self.model, chunk, *fixed)) for chunk in self.chunks)

    def total(self, kernel: Callable, theta: np.ndarray, *rest: Any) -> Any:
        return reduce(partial(jax.tree.map, np.add), self.each(kernel, theta, *rest))

    def stacked(self, kernel: Callable, theta: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.each(kernel, theta)))


@_kernel
def outputs(model: Model, chunk: Batch, theta: Any, like: Any) -> jax.Array:
    return model.outputs(unflatten(theta, like), chunk)


def _loss(model: Model, chunk: Any, theta: Any, like: Any) -> jax.Array:
    """L. A Gaussian's has no constant, which would drown it when the targets' unit is small."""
    f, likelihood = keep(outputs(model, chunk, theta, like), chunk.weights), model.likelihood
    if type(likelihood) is Gaussian:
        terms = ((chunk.targets - f) / likelihood.scale) ** 2 / 2
    else:
        terms = -likelihood.log_prob(f, chunk.targets)
    return (chunk.weights * keep(terms, chunk.weights)).sum()


loss_and_gradient = _kernel(jax.value_and_grad(_loss, argnums=2))


def _by_row(function: Callable, chunk: Batch) -> Any:
    """`function` of each row, as a batch of one."""
    return jax.vmap(function, (Batch(0, 0, 0),))(map_rows(lambda x: x[:, None], chunk))


@_kernel
def couples(model: Model, chunk: Batch, theta: Any, like: Any) -> jax.Array:
    """Looks a little beside θ, since parameters that are exactly 0 can hide it."""
    f = partial(outputs, model, theta=theta * 1.001 + 1e-6 * (theta == 0), like=like)
    return coupled(_by_row(f, chunk)[:, 0], f(chunk), 1e-6)


@_kernel
def rows(model: Model, chunk: Batch, theta: Any, like: Any) -> jax.Array:
    """R [outputs of the chunk, p]."""

    def of(row: Any) -> jax.Array:
        f, pull = jax.vjp(lambda theta: keep(outputs(model, row, theta, like), row.weights), theta)
        root_weights = expand(jnp.sqrt(row.weights), f)
        units = jnp.eye(f.size).reshape(-1, *f.shape)
        return jax.vmap(lambda unit: pull(root_weights * model.likelihood.root(f, unit))[0])(units)

    return _by_row(of, chunk).reshape(-1, theta.size)


@_kernel
def information(model: Model, chunk: Batch, theta: Any, like: Any) -> jax.Array:
    r = rows(model, chunk, theta, like)
    return r.T @ r


@_kernel
def bread_and_meat(
    model: Model, chunk: Any, theta: Any, like: Any, basis: Any
) -> tuple[jax.Array, jax.Array]:
    """∇²L and Σ w·ggᵀ over the rows' scores g, along `basis` [p, k]. A row's w is its largest weight."""

    def along(data: Batch, u: jax.Array) -> jax.Array:
        return _loss(model, data, theta + basis @ u, like)

    origin = jnp.zeros(basis.shape[1])
    weights = chunk.weights.reshape(len(chunk.weights), -1).max(1, keepdims=True)
    scores = _by_row(lambda row: jax.grad(along, 1)(row, origin), chunk)
    scores = jnp.where(weights > 0, scores / jnp.sqrt(weights), 0)
    return jax.hessian(along, 1)(chunk, origin), scores.T @ scores
