"""Influence functions, ∇ℓ_qᵀ(F + damping·I)⁻¹∇ℓ_t.

An example's ℓ is its share of the summed loss, −Σ w·log p over its terms and its likelihoods.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import NotFinite, PyTree, Scalar, all_finite, guard, known, require_scalar
from natgrad.estimation.audit import Audit
from natgrad.estimation.chunks import default_chunk_size, slices_for_device
from natgrad.estimation.examples import PerExample
from natgrad.estimation.reading import retraced_batches
from natgrad.inference.inverse import Inverse, inverse
from natgrad.inference.quadratic_forms import COUPLED_ROWS, Forms, map_chunks
from natgrad.likelihoods import Gaussian
from natgrad.memory import require_room
from natgrad.model import (
    Batch,
    Model,
    Objective,
    counted_rows,
    data_faults,
    expand,
    masked,
    parts_of,
    row_count,
    zero_masked,
)
from natgrad.operators import Operator, Solver
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Leaves, working_dtype
from natgrad.sharding import auto_sharded
from natgrad.tracing.derivatives import linearize

_NOT_FINITE = NotFinite(
    "The influence is not finite. Look for NaN or infinity in the inputs or the parameters, or raise the "
    "damping: F + damping·I may be singular, or too ill-conditioned for an iterative solve."
)
_Path = tuple[str, ...]  # of a Composite's term


def influence(
    model: Objective, params: PyTree, fisher: Operator, train: Any, queries: Any, *, damping: Scalar
) -> Any:
    """∇ℓ_qᵀ(F + damping·I)⁻¹∇ℓ_t for each query q and training example t, `[queries, train]`.

    A positive score means that more weight on t would lower the loss of q. For a `Composite`, the result is
    indexed by the queries' term and then by the training data's.

    Args:
        model: The model.
        params: The trained parameters.
        fisher: F at `params`, of any structure.
        train: A batch or an iterable of batches, with targets. It is read once, in bounded memory.
        queries: The same. One vector of the parameters' size is kept for each.
        damping: For an L2 penalty τ/2·‖θ‖² on the mean loss, τ. A network needs some in any case.
    """
    _require_fisher(fisher, params, damping)
    solver, kept, solved = fisher.factorize(damping), 0, defaultdict(list)
    for path, piece in _read(model, params, queries):
        kept += row_count(piece.batch)
        size = kept * fisher.space.size * working_dtype(params).itemsize
        require_room(f"Keeping the gradients of {kept:,} queries", size, "Pass fewer queries at a time.")
        solved[path].append(_on_piece(_solved_gradients, params, piece, solver))
    directions = {path: _joined(solved.pop(path)) for path in list(solved)}
    scores = _scores(_slopes, model, params, train, directions)
    return _nested({q + t: by_query[q].T for t, by_query in scores.items() for q in by_query})


def self_influence(model: Objective, params: PyTree, fisher: Operator, train: Any, *, damping: Scalar) -> Any:
    """∇ℓ_tᵀ(F + damping·I)⁻¹∇ℓ_t for each example, `[train]`. It is high for those that the model memorised.

    The arguments are those of `influence`. For a `Composite`, the result has an entry for each term.
    """
    _require_fisher(fisher, params, damping)
    return _nested(_scores(_squared_lengths, model, params, train, _damped_inverse(fisher, damping)))


def _require_fisher(fisher: Any, params: PyTree, damping: Scalar) -> None:
    if not isinstance(fisher, Operator):
        raise TypeError(
            f"Expected an operator from natgrad.fisher after params; got {type(fisher).__name__}."
        )
    fisher.space.flatten(params)
    require_scalar("damping", damping)


@jax.jit
@precise
def _damped_inverse(fisher: Operator, damping: Scalar) -> Inverse:
    return inverse(fisher, [damping] * len(fisher.space.paths))


def _squared_lengths(examples: PerExample, batch: Batch, first_row: Array, damped: Inverse) -> Array:
    forms = Forms(examples, damped)

    def of(chunk: Batch, rows: Array) -> Array:
        losses, form = forms.of(chunk, rows)
        return form(jnp.ones_like(losses)[None])[:, 0, 0]

    return map_chunks(of, batch, first_row, forms.chunk_size(1))


def _solved_gradients(examples: PerExample, batch: Batch, first_row: Array, solver: Solver) -> Leaves:
    """(F + damping·I)⁻¹∇ℓ for each row."""
    space = examples.space

    def solved(gradient: Array) -> Leaves:
        return jax.tree.leaves(solver.solve(space.unflatten(space.unravel(gradient))))

    def of(chunk: Batch, rows: Array) -> Leaves:
        losses, pull, _ = examples.backward([], chunk, rows)
        return jax.vmap(solved)(examples.gradient_rows(pull(jnp.ones_like(losses)).gradients, len(rows)))

    return map_chunks(of, batch, first_row, default_chunk_size(examples, space.size))


def _slopes(examples: PerExample, batch: Batch, first_row: Array, directions: dict[_Path, Leaves]) -> Any:
    """∇ℓ_tᵀv for each row t and direction v, by forward products, which build no gradient."""

    def of(chunk: Batch, rows: Array) -> dict[_Path, Array]:
        losses, floats = examples.of_floats(lambda leaves: examples.each(leaves, chunk.inputs, rows))
        _, push = linearize(losses, floats)

        def along(v: Leaves) -> Array:
            return push({i: v[i].astype(leaf.dtype) for i, leaf in floats.items()})

        return {path: jax.lax.map(along, stack).T for path, stack in directions.items()}

    return map_chunks(of, batch, first_row, default_chunk_size(examples, 0))


@dataclass(frozen=True)
class _Losses:
    """Each example's ℓ, as the output of a model whose inputs are a batch's inputs, targets and weights."""

    model: Model

    def __call__(self, params: PyTree, fields: tuple, context: PyTree = None) -> Array:
        batch, shares = Batch(*fields)._replace(context=context), []
        outputs = jax.tree.leaves(self.model.outputs(params, batch))
        for (_, part, own), f in zip(parts_of(self.model, batch), outputs, strict=True):
            terms = -part.likelihood.log_prob(
                zero_masked(f, own.weights), zero_masked(own.targets, own.weights)
            )
            if own.weights is not None:
                terms = expand(own.weights, terms).astype(terms.dtype) * zero_masked(terms, own.weights)
            shares.append(terms.reshape(len(terms), -1).sum(1))
        return jnp.asarray(sum(shares))


class _Piece(NamedTuple):
    model: Model
    batch: Batch
    first_row: int
    validity: Array  # 1, or NaN for a fault that a trace kept from raising


def _read(model: Objective, params: PyTree, data: Any) -> Iterator[tuple[_Path, _Piece]]:
    """The rows of each term, checked and audited, in pieces that fit the device."""
    audits: dict[str, Audit] = {}
    seen: Counter[_Path] = Counter()
    for current, batch in retraced_batches(model, params, data):
        validity = jnp.float32(1)
        for name, part, own in parts_of(current, batch):
            if own.targets is None:
                raise ValueError(f"Influence needs targets{name}: pass Batch(inputs, targets).")
            audit = audits.setdefault(name, Audit(part, params))
            validity = guard(validity, _data_faults(name, part, params, own))
            if any(map(known, (coupling := audit.faults(own)).values())):
                raise ValueError(COUPLED_ROWS)
            validity = guard(validity, coupling)
        for path, term, own in _terms(current, batch):
            for piece in slices_for_device(own):
                yield path, _Piece(term, piece, seen[path], validity)
                seen[path] += row_count(piece)


@functools.partial(jax.jit, static_argnums=0)
def _data_faults(name: str, model: Model, params: PyTree, batch: Batch) -> dict[str, Array]:
    return auto_sharded(
        lambda p, b: data_faults(model.likelihood, model.outputs(p, b), b, name), params, batch
    )


def _terms(model: Objective, batch: Any, path: _Path = ()) -> list[tuple[_Path, Model, Batch]]:
    if isinstance(model, Model):
        return [(path, model, batch)]
    return [x for name, term in model.terms.items() for x in _terms(term, batch[name], (*path, name))]


@functools.partial(jax.jit, static_argnums=0)
@precise
def _on_piece(work: Callable, params: PyTree, piece: _Piece, operand: Any) -> Any:
    def run(params: PyTree, piece: _Piece, operand: Any) -> Any:
        inputs, targets, weights, context = piece.batch
        counted = _any_weight(piece.model, piece.batch)
        inputs = masked(Batch(inputs, weights=counted), separate=True).inputs
        batch = Batch((inputs, targets, weights), context=context)
        examples = PerExample(Model(_Losses(piece.model), Gaussian()), params, batch)
        rows = counted_rows(Batch(inputs, weights=counted))
        return jax.tree.map(
            lambda x: piece.validity.astype(x.dtype) * zero_masked(x, rows),
            work(examples, batch, piece.first_row, operand),
        )

    return auto_sharded(run, params, piece, operand)


def _any_weight(model: Model, batch: Batch) -> Array | None:
    """The weights or, for several likelihoods, whether a row counts in any."""
    own = [part.batch for part in parts_of(model, batch)]
    return own[0].weights if len(own) == 1 else jnp.stack(list(map(counted_rows, own))).any(0)


def _scores(work: Callable, model: Objective, params: PyTree, data: Any, operand: Any) -> dict[_Path, Any]:
    results = defaultdict(list)
    for path, piece in _read(model, params, data):
        result = _on_piece(work, params, piece, operand)
        results[path].append(jax.block_until_ready(result))  # or pieces would queue up in memory
    scores = {path: _joined(own) for path, own in results.items()}
    return guard(scores, {_NOT_FINITE: ~all_finite(scores)})


def _joined(results: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *x: jnp.concatenate(x), *results)


def _nested(by_path: dict[_Path, Array]) -> Any:
    if () in by_path:
        return by_path[()]
    heads = dict.fromkeys(path[0] for path in by_path)
    return {head: _nested({path[1:]: x for path, x in by_path.items() if path[0] == head}) for head in heads}
