"""`natgrad.fisher`: check the request, read the data, and turn its sums into an operator.

The formulas are in `structures`, and the implicit one in `implicit`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import (
    PyTree,
    all_finite,
    guard,
    known,
    require_choice,
    require_count,
)
from natgrad.estimation.estimators import ESTIMATORS, part_key
from natgrad.estimation.examples import PerExample
from natgrad.estimation.implicit import implicit
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.estimation.reading import NO_WEIGHT, NOT_FINITE, CheckedRows, Request, read
from natgrad.estimation.structures import Sums, batch_sums, operator_of
from natgrad.model import Data, Objective, masked
from natgrad.operators import Operator
from natgrad.operators.base import require_dense_room
from natgrad.operators.blocks import eigen
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, working_dtype
from natgrad.sharding import auto_sharded, placed_like

STRUCTURES = ("dense", "implicit", "diagonal", "kfac", "ekfac")
_COUNT_TOLERANCE = 1e-4  # of Σ w between two readings, which may add in another order


def fisher(
    model: Objective,
    params: PyTree,
    data: Data | Iterable,
    *,
    structure: str = "diagonal",
    estimator: str = "exact",
    key: Array | None = None,
    chunk_size: int | None = None,
    max_factor_size: int = MAX_FACTOR_SIZE,
    strict: bool = False,
) -> Operator:
    """The Fisher information F = Σ w·E[∇log p · ∇log pᵀ] / Σ w of `model` at `params`.

    Args:
        model: A `Model` or a `Composite`. With several likelihoods or terms, F is the sum of theirs.
        params: A pytree of arrays. For the Fisher of only some, pass the others as the batches' `context`.
        data: One batch, or an iterable of batches. It is read once, in bounded memory, except that "ekfac"
            reads it twice and "implicit" keeps it.
        structure: "dense" or "implicit" for the whole matrix, "diagonal" for its diagonal, or the
            approximations "kfac" and "ekfac".
        estimator: "exact" takes the expectation under the model, with one backward pass for each output of
            an example. "sampled" draws one target from the model, and "empirical" uses the data's.
        key: The random key of the sampled estimator.
        chunk_size: The most rows to work on at once. It changes time and memory, never F.
        max_factor_size: A Kronecker factor with a longer side keeps only its diagonal.
        strict: Raise if any matrix of parameters gets no Kronecker block; see `natgrad.explain`.
    """
    require_choice("structure", structure, STRUCTURES)
    require_choice("estimator", estimator, ESTIMATORS)
    require_count("max_factor_size", max_factor_size)
    require_count("chunk_size", 1 if chunk_size is None else chunk_size)
    if estimator == "sampled" and key is None:
        raise ValueError('estimator="sampled" draws random targets: pass key=jax.random.key(0).')
    space, dtype = Space.of(params), working_dtype(params)
    request = Request(structure, estimator, chunk_size, max_factor_size, strict)
    reading = functools.partial(read, request, model, params, data, models={})
    if structure == "implicit":
        return implicit(params, reading(), estimator, chunk_size, key)
    if structure == "dense":
        require_dense_room(
            space.size, dtype, 'Use structure="implicit" for exact products, or "kfac" or "diagonal".'
        )
    if structure != "ekfac":
        return _explicit(request, params, reading(), key)
    if isinstance(data, Iterator):
        raise ValueError(
            'structure="ekfac" reads the data twice, which an iterator cannot be. Pass a list of batches.'
        )
    kfac = _explicit(request._replace(structure="kfac"), params, reading(), key)
    ekfac = _explicit(request, params, reading(), key, _eigenvectors(kfac))
    changed = ~jnp.isclose(kfac.count, ekfac.count, rtol=_COUNT_TOLERANCE)
    return guard(ekfac, {'structure="ekfac" reads the data twice, but got other data. Pass a list.': changed})


def _explicit(
    request: Request,
    params: PyTree,
    pieces: Iterator[tuple[CheckedRows, ...]],
    key: Array | None,
    bases: Any = (),
) -> Operator:
    """Read the data once, add up its sums, and divide them by Σ w."""
    sums = None
    for items in pieces:
        more = _sums(request, params, items, key, bases)
        sums = jax.block_until_ready(more if sums is None else _add(sums, more))  # so that no queue builds up
    operator, empty, finite = _finish(sums, bases)
    if request.structure != "dense":
        name = "values" if request.structure == "diagonal" else "rest"
        operator = dataclasses.replace(operator, **{name: placed_like(getattr(operator, name), params)})
    if known(empty) is None:
        return operator  # already NaN, where it is bad
    return guard(operator, {NO_WEIGHT: empty, NOT_FINITE: ~finite})


@functools.partial(jax.jit, static_argnums=0)
@precise
def _sums(
    request: Request, params: PyTree, items: tuple[CheckedRows, ...], key: Any, bases: Any
) -> list[Sums]:
    """The sums over some rows, for each part of the objective."""

    def compute(params: PyTree, items: tuple[CheckedRows, ...], key: Any, bases: Any) -> list[Sums]:
        parts, result = [PerExample(item.model, params, item.batch) for item in items], []
        dense, limit = request.structure == "dense", request.max_factor_size
        layers = [[]] * len(parts) if dense else find_layers(parts, limit, strict=request.strict).by_part
        for i, item in enumerate(items):
            sums = batch_sums(
                parts[i],
                layers[i],
                masked(item.batch, separate=True),
                structure=request.structure,
                estimator=request.estimator,
                key=part_key(key, i),
                first_row=item.first_row,
                chunk_size=request.chunk_size,
                bases=bases,
            )
            result.append(_counted(sums, item.validity))
        return result

    return auto_sharded(compute, params, items, key, bases)


def _counted(sums: Sums, validity: Array) -> Sums:
    """Zeros for a batch of padding, whatever it holds, and NaN for one with a fault."""
    return jax.tree.map(lambda x: validity.astype(x.dtype) * jnp.where(sums.count == 0, 0, x), sums)


@functools.partial(jax.jit, donate_argnums=0)
def _add(sums: list[Sums], more: list[Sums]) -> list[Sums]:
    if [(x.blocks, x.swaps) for x in sums] != [(x.blocks, x.swaps) for x in more]:
        raise ValueError(
            "The model uses its parameters differently from batch to batch. Add up one Fisher for each kind."
        )
    return jax.tree.map(jnp.add, sums, more)


@jax.jit
def _finish(sums: list[Sums], bases: Any) -> tuple[Operator, Array, Array]:
    """The operator, whether it has no weight, and whether it is finite. A bad one is all NaN."""
    operator = operator_of(sums, bases)
    empty, finite = operator.count == 0, all_finite(operator)
    return jax.tree.map(lambda x: jnp.where(finite & ~empty, x, jnp.nan), operator), empty, finite


@jax.jit
@precise
def _eigenvectors(kfac: Any) -> Any:
    """The eigenvectors of each block's A and G."""
    return tuple((eigen(a)[1], eigen(g)[1]) for a, g in kfac.parts)
