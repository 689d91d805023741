"""The summed loss L = −Σ w·log p of a flat θ [p], and its derivatives, a chunk of rows at a time.

All of it runs under `jax.enable_x64`. R stands for the rows √w·SᵀJ, whose product RᵀR is the information nF.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import is_float
from natgrad.estimation.estimators import output_product, weighted_root
from natgrad.estimation.examples import PerExample
from natgrad.inference.scoring.tables import listed
from natgrad.model import Batch, Model, information_weights, map_rows, masked, row_count, zero_masked
from natgrad.tracing.derivatives import linearize

CHUNK_ENTRIES = 2**18  # of a chunk's Jacobian, which then stays in the processor's cache
# Forming RᵀR squares the condition. Past this one, fewer than ten digits are left, so R itself is factored.
MAX_CONDITION = 1e6
# A singular value this far below the largest is rounding: some 1e5 times float64's, to allow for long sums.
RANK_TOLERANCE = 1e-11
# A parameter is undetermined if its part in a null vector exceeds this over the least singular value.
NULL_TOLERANCE = 1e-12

_kernel = partial(jax.jit, static_argnums=0)
_masked = jax.jit(partial(masked, separate=True))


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


class Arguments(NamedTuple):
    """A kernel's arguments: θ, the params that give it a shape, and the likelihood's fitted fields."""

    theta: Any
    like: Any
    fields: dict[str, Any]


def in_chunks(batch: Batch, shape: tuple[int, ...], size: int) -> list[Batch]:
    """The batch in pieces on the device, for outputs of `shape` and `size` parameters."""
    width = int(np.prod(shape[1:]))
    rows = max(CHUNK_ENTRIES, size**2) // (width * max(size, width)) + 1
    batch = map_rows(lambda x: np.asarray(x) if is_float(x) else x, batch)
    return jax.device_put([map_rows(itemgetter(slice(i, i + rows)), batch) for i in range(0, shape[0], rows)])


class FitProblem:
    """A model and its checked data.

    Attributes:
        weights: One for each term of L.
        fields: Values that replace those of the likelihood, such as a fitted `size`. They are arguments of
            the kernels, so a new value compiles nothing.
    """

    def __init__(self, model: Model, like: Any, batch: Batch) -> None:
        self.model, self.like = model, like
        self.fields: dict[str, float] = {}
        self.is_absolute = model.likelihood.residual_loss == "absolute"
        batch = batch if batch.weights is None else _masked(batch)
        shape = jax.eval_shape(model.outputs, like, batch).shape
        terms = shape[: len(shape) - model.likelihood.event_ndim]
        weights = np.asarray(1.0 if batch.weights is None else batch.weights, float)
        self.weights, self.targets = np.broadcast_to(weights.T, terms[::-1]).T, np.asarray(batch.targets)
        if (trials := model.likelihood.multiplicity(batch.targets)) is not None:
            self.weights = self.weights * np.asarray(trials > 0)  # a row with no trials is no observation
        self.chunks = in_chunks(batch._replace(weights=self.weights), shape, flatten(like).size)
        self._terms, self._total_weight = np.count_nonzero(self.weights), self.weights.sum()

    def each(self, kernel: Callable, theta: np.ndarray, *rest: Any) -> Iterator[Any]:
        fixed = jax.device_put((Arguments(theta, self.like, self.fields), *rest))
        return (jax.device_get(kernel(self.model, chunk, *fixed)) for chunk in self.chunks)

    def total(self, kernel: Callable, theta: np.ndarray, *rest: Any) -> Any:
        return reduce(partial(jax.tree.map, np.add), self.each(kernel, theta, *rest))

    def stacked(self, kernel: Callable, theta: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.each(kernel, theta)))

    def unit(self, loss: float) -> float:
        """δᵀ·nF·δ for a step δ of one standard error, whatever the units of the weights and the targets."""
        return (2 * loss if is_location(self.model.likelihood) else self._total_weight) / self._terms

    def require_derivatives(self, theta: np.ndarray) -> None:
        finite = np.isfinite(self.stacked(root_rows, theta).reshape(len(self.weights), -1)).all(1)
        if not finite.all():
            raise ValueError(
                f"The model's derivatives are not finite in rows {listed(np.flatnonzero(~finite))} (counted "
                "from 0), as those of x**b, √x and log x are not at x = 0. Keep such inputs out of the "
                "operation, as in jnp.where(x > 0, jnp.where(x > 0, x, 1) ** b, 0), or give them weight 0."
            )


def is_location(likelihood: Any) -> bool:
    """Whether the outputs have the targets' unit, and L can be measured from a perfect fit."""
    return likelihood.output_units == "targets" and likelihood.provides("unit_deviance")


def with_fields(likelihood: Any, fields: dict[str, Any]) -> Any:
    return replace(likelihood, **fields) if fields else likelihood


@_kernel
def outputs(model: Model, chunk: Batch, at: Arguments) -> jax.Array:
    return model.outputs(unflatten(at.theta, at.like), chunk)


def _losses(model: Model, chunk: Any, f: Any, fields: dict, *, from_perfect: bool = False) -> jax.Array:
    """Each row's share of L. Measured `from_perfect`, it has no constant to round it away."""
    f, likelihood = zero_masked(f, chunk.weights), with_fields(model.likelihood, fields)
    targets = zero_masked(chunk.targets, chunk.weights)
    terms = likelihood.unit_deviance(f, targets) / 2 if from_perfect else -likelihood.log_prob(f, targets)
    return (chunk.weights * zero_masked(terms, chunk.weights)).reshape(len(f), -1).sum(1)


@_kernel
def loss_and_gradient(model: Model, chunk: Batch, at: Arguments) -> tuple[jax.Array, jax.Array]:
    def loss(theta: jax.Array) -> jax.Array:
        f = outputs(model, chunk, at._replace(theta=theta))
        return _losses(model, chunk, f, at.fields, from_perfect=is_location(model.likelihood)).sum()

    return jax.value_and_grad(loss)(at.theta)


@_kernel
def jacobian(model: Model, chunk: Batch, at: Arguments) -> jax.Array:
    """J [rows, …, p]."""
    f, pull = _per_example(model, chunk, at)
    return jnp.moveaxis(jax.vmap(pull)(_units(f)), 0, 1).reshape(*f.shape, -1)


def _per_example(
    model: Model, chunk: Batch, at: Arguments
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """The outputs, and the map from their cotangent to each row's gradient [rows, p]."""
    examples, n = PerExample(model, unflatten(at.theta, at.like), chunk), row_count(chunk)
    f, pull, _ = examples.backward([], chunk, jnp.arange(n, dtype=jnp.int32))
    floats = [(i, leaf.size) for i, leaf in enumerate(examples.leaves) if is_float(leaf)]

    def gradients(cotangent: jax.Array) -> jax.Array:
        used = pull(cotangent).gradients
        return jnp.hstack(
            [used[i].reshape(n, size) if i in used else jnp.zeros((n, size)) for i, size in floats]
        )

    return f, gradients


def _units(f: jax.Array) -> jax.Array:
    """For each output of a row, the cotangent that picks it in every row."""
    width = f.size // len(f)
    return jnp.broadcast_to(jnp.eye(width).reshape(width, 1, *f.shape[1:]), (width, *f.shape))


@_kernel
def root_rows(model: Model, chunk: Batch, at: Arguments) -> jax.Array:
    """R [outputs of the chunk, p]."""
    likelihood, (f, pull) = with_fields(model.likelihood, at.fields), _per_example(model, chunk, at)
    weights = information_weights(likelihood, f, chunk)
    r = jax.vmap(lambda unit: pull(weighted_root(likelihood, f, weights, unit)), out_axes=1)(_units(f))
    return r.reshape(-1, at.theta.size)


@_kernel
def information_matrix(model: Model, chunk: Batch, at: Arguments) -> jax.Array:
    """RᵀR [p, p]."""
    r = root_rows(model, chunk, at)
    return r.T @ r


@_kernel
def output_curvature(model: Model, chunk: Batch, at: Arguments, step: Any) -> jax.Array:
    """Σ w·Jᵀ·S·Sᵀ·f″, where f″ is the second derivative of the outputs along `step`."""
    likelihood = with_fields(model.likelihood, at.fields)

    def f(theta: jax.Array) -> jax.Array:
        return zero_masked(outputs(model, chunk, at._replace(theta=theta)), chunk.weights)

    value, pull = jax.vjp(f, at.theta)
    second = linearize(lambda theta: linearize(f, theta)[1](step), at.theta)[1](step)
    return pull(output_product(likelihood, value, information_weights(likelihood, value, chunk), second))[0]


@_kernel
def hessian_and_scores(model: Model, chunk: Any, at: Arguments, basis: Any) -> tuple[jax.Array, jax.Array]:
    """∇²L and each row's share of ∇L, along `basis` [p, k] and then the logarithm of each fitted field."""
    k = basis.shape[1]

    def fields(u: jax.Array) -> dict[str, Any]:
        return {name: value * jnp.exp(u[i]) for i, (name, value) in enumerate(at.fields.items(), k)}

    def along(u: jax.Array) -> jax.Array:
        return _losses(
            model, chunk, outputs(model, chunk, at._replace(theta=at.theta + basis @ u[:k])), fields(u)
        ).sum()

    origin, (f, pull) = jnp.zeros(k + len(at.fields)), _per_example(model, chunk, at)
    scores = pull(jax.grad(lambda f: _losses(model, chunk, f, at.fields).sum())(f)) @ basis
    if at.fields:
        by_fields = jax.jacfwd(lambda u: _losses(model, chunk, f, fields(jnp.pad(u, (k, 0)))))(origin[k:])
        scores = jnp.hstack([scores, by_fields])
    return jax.hessian(along)(origin), scores


class Information(NamedTuple):
    """nF = rootᵀ·root, whose inverse is basis·basisᵀ but for the `undetermined` parameters."""

    root: np.ndarray  # [p, p]
    basis: np.ndarray  # [p, rank]
    undetermined: np.ndarray  # [p]

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def scales(self) -> np.ndarray:
        """√diag(nF)."""
        return np.linalg.norm(self.root, axis=0)


def information_at(problem: FitProblem, theta: np.ndarray) -> Information | None:
    """nF, factored so that units affect neither its rank nor its accuracy. None if it is not finite."""
    matrix = problem.total(information_matrix, theta)
    if not np.isfinite(matrix).all():
        return None
    scale = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1))
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    singular = np.sqrt(np.abs(values))
    if MAX_CONDITION * values[0] <= values[-1]:
        triangle = np.zeros_like(matrix)
        for rows in problem.each(root_rows, theta):
            triangle = np.linalg.qr(np.vstack([triangle, rows / scale]), mode="r")
        vectors, singular, _ = np.linalg.svd(triangle.T)
    kept = singular > RANK_TOLERANCE * singular.max()
    null_part = np.linalg.norm(vectors[:, ~kept], axis=1)
    return Information(
        root=(vectors * singular).T * scale,
        basis=vectors[:, kept] / singular[kept] / scale[:, None],
        undetermined=null_part > NULL_TOLERANCE / singular[kept].min(initial=1),
    )
