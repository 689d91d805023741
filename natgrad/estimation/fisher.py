"""`natgrad.fisher`: check the request, read the data, and turn its sums into an operator."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import (
    NotFinite,
    PyTree,
    all_finite,
    guard,
    is_float,
    known,
    require_choice,
    require_count,
)
from natgrad.estimation.estimators import ESTIMATORS
from natgrad.estimation.examples import COUPLED, separately
from natgrad.estimation.implicit import Implicit, stacked_runs
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.estimation.reading import Item, Request, read
from natgrad.estimation.sums import Sums, batch_sums
from natgrad.model import NO_WEIGHT, Batch, Model, map_rows, masked, total_weight
from natgrad.operators import Operator
from natgrad.operators.base import precise, require_dense_room
from natgrad.operators.blocks import eigen
from natgrad.operators.space import Space, working_dtype
from natgrad.sharding import automatically, placed_like

STRUCTURES = ("dense", "implicit", "diagonal", "kfac", "ekfac")
_NOT_FINITE = NotFinite(
    "The Fisher is not finite. Look for NaN or infinity in the inputs or the parameters, or for outputs that "
    "overflow. A row of weight 0 is ignored, whatever it holds."
)


def fisher(
    model: Model,
    params: PyTree,
    data: Batch | tuple | Iterable,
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
        model: The model.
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
    if structure == "implicit":
        return _implicit(request, params, read(request, model, params, data), key)
    if structure == "dense":
        require_dense_room(
            space.size, dtype, 'Use structure="implicit" for exact products, or "kfac" or "diagonal".'
        )
    if structure != "ekfac":
        return _explicit(request, model, params, data, key)
    if isinstance(data, Iterator):
        raise ValueError(
            'structure="ekfac" reads the data twice, which an iterator cannot be. Pass a list of batches.'
        )
    kfac = _explicit(request._replace(structure="kfac"), model, params, data, key)
    ekfac = _explicit(request, model, params, data, key, _bases(kfac))
    changed = ~jnp.isclose(kfac.count, ekfac.count, rtol=1e-4)
    return guard(ekfac, {'structure="ekfac" reads the data twice, but got other data. Pass a list.': changed})


def _explicit(
    request: Request, model: Model, params: PyTree, data: Any, key: Array | None, bases: Any = ()
) -> Operator:
    sums = None
    for item in read(request, model, params, data):
        more = _sums(request, params, item, key, bases)
        sums = jax.block_until_ready(more if sums is None else _add(sums, more))  # so that no queue builds up
    operator, empty, finite = _finish(sums, bases)
    if request.structure != "dense":
        name = "values" if request.structure == "diagonal" else "rest"
        operator = dataclasses.replace(operator, **{name: placed_like(getattr(operator, name), params)})
    if known(empty) is None:
        return operator  # already NaN, where it is bad
    return guard(operator, {NO_WEIGHT: empty, _NOT_FINITE: ~finite})


def _implicit(request: Request, params: PyTree, stream: Iterator[Item], key: Array | None) -> Operator:
    dtype = working_dtype(params)
    # Copies, which outlive a loader that refills its buffers and a step that donates the parameters.
    items = [item._replace(batch=map_rows(jnp.array, masked(item.batch, separate=True))) for item in stream]
    params = jax.tree.map(jnp.array, params)
    count = jnp.asarray(sum(total_weight(item.batch, dtype) * item.validity for item in items))
    runs = tuple(stacked_runs([item[:3] for item in items]))
    values = jax.tree.leaves((params, [batches.inputs for _, batches, _ in runs]))
    finite = jnp.array([(x < jnp.inf).all() for x in values if is_float(x)]).all()  # −inf may be a mask
    scale = guard(1 / count, {NO_WEIGHT: count == 0, _NOT_FINITE: ~finite})
    return Implicit(Space.of(params), count, request.estimator, request.chunk_size, params, runs, key, scale)


@functools.partial(jax.jit, static_argnums=0)
@precise
def _sums(request: Request, params: PyTree, item: Item, key: Array | None, bases: Any) -> Sums:
    def compute(params: PyTree, item: Item, key: Array | None, bases: Any) -> Sums:
        examples = separately(item.model, params, item.batch)
        if examples is None:
            raise ValueError(COUPLED)
        dense = request.structure == "dense"
        sums = batch_sums(
            examples,
            [] if dense else find_layers(examples, request.max_factor_size, request.strict)[0],
            masked(item.batch, separate=True),
            structure=request.structure,
            estimator=request.estimator,
            key=key,
            first_row=item.first_row,
            chunk_size=request.chunk_size,
            bases=bases,
        )
        return jax.tree.map(lambda x: item.validity * jnp.where(sums.count == 0, 0, x), sums)

    return automatically(compute, params, item, key, bases)


@functools.partial(jax.jit, donate_argnums=0)
def _add(sums: Sums, more: Sums) -> Sums:
    if (sums.blocks, sums.swaps) != (more.blocks, more.swaps):
        raise ValueError(
            "The model uses its parameters differently from batch to batch. Add up one Fisher for each kind."
        )
    return jax.tree.map(jnp.add, sums, more)


@jax.jit
def _finish(sums: Sums, bases: Any) -> tuple[Operator, Array, Array]:
    operator = sums.operator(bases)
    finite = all_finite(operator)
    return jax.tree.map(lambda x: jnp.where(finite, x, jnp.nan), operator), sums.count == 0, finite


@jax.jit
@precise
def _bases(kfac: Any) -> Any:
    return tuple((eigen(a)[1], eigen(g)[1]) for a, g in kfac.parts)
