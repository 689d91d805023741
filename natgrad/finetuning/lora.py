"""Low-rank adapters on any model, and EWC's penalty on their product."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, is_float, known, promoted, require_count
from natgrad.estimation.in_step import BatchFisher
from natgrad.estimation.plan import MAX_FACTOR_SIZE, find_layers
from natgrad.ewc import EWC, Penalty, offset, require_penalty
from natgrad.model import Composite, Data, Model, Objective, as_data, shapes_of
from natgrad.operators import Kronecker
from natgrad.operators.blocks import Block, sandwich
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, as_float
from natgrad.tracing.low_rank import LowRank, with_low_rank

Adapter = dict[str, dict[str, Array]]  # by a matrix's path, the "a" and "b" of its change a·b
Where = str | Sequence[str] | Callable[[str], bool] | None


class Matrix(NamedTuple):
    """A weight as `[groups, inputs, outputs]`, whether it is looked up, and how often one row uses it."""

    block: Block
    is_table: bool
    positions: int


@jax.tree_util.register_pytree_node_class
class LoRA:
    """Adds a low-rank product a·b to matrices of a model, and leaves the model's code as it is.

    An adapter maps each matrix's path to `{"a": [inputs, rank], "b": [rank, outputs]}`. Both have a first
    axis more for a stack of layers. A `LoRA` is a pytree: pass it to a compiled step as an argument, so that
    the frozen weights are not compiled in.

    Args:
        model: A `Model` or a `Composite`.
        params: Its parameters, which stay frozen.
        batch: Only its shapes are read.
        rank: The rank of each product.
        where: Picks matrices by their path, as `jax.tree_util.keystr` writes it: a part of the path, a list
            of such parts, or a function of the path. Default: each dense layer and convolution, unless its
            weight is also an embedding.

    Attributes:
        model: The model that takes an adapter as its parameters.
        params: The frozen parameters.
        matrices: How each adapted weight is read as a stack of matrices, by its path.
    """

    def __init__(
        self, model: Objective, params: PyTree, batch: Data, *, rank: int = 16, where: Where = None
    ) -> None:
        require_count("rank", rank)
        self._base, self.rank, self.params = model, int(rank), params
        if not (found := matrices_of(model, params, batch)):
            raise ValueError(
                "The model has no matrix to adapt: see natgrad.explain. Tune all its parameters."
            )
        layers = [path for path, matrix in found.items() if not matrix.is_table]
        self.matrices = {path: found[path].block for path in picked(list(found), where, layers)}

    def tree_flatten(self) -> tuple[tuple[PyTree], tuple]:
        return (self.params,), (self._base, self.rank, tuple(self.matrices.items()))

    @classmethod
    def tree_unflatten(cls, fixed: tuple, children: tuple[PyTree]) -> "LoRA":
        lora = object.__new__(cls)
        lora._base, lora.rank, lora.matrices, lora.params = *fixed[:2], dict(fixed[2]), children[0]
        return lora

    @functools.cached_property
    def model(self) -> Any:
        return _taking_adapters(self._base, self)

    def init(self, key: Array) -> Adapter:
        """An adapter that changes nothing: each a is normal with variance 1/inputs, and each b is 0."""
        leaves, adapter = jax.tree.leaves(self.params), {}
        for path, matrix in self.matrices.items():
            (groups, inputs, outputs), dtype = matrix.sizes, promoted(jnp.result_type(leaves[matrix.weight]))
            stack = (groups,) if matrix.roles[0] else ()
            a = jax.random.normal(jax.random.fold_in(key, matrix.weight), (*stack, inputs, self.rank), dtype)
            adapter[path] = {"a": a / math.sqrt(inputs), "b": jnp.zeros((*stack, self.rank, outputs), dtype)}
        return adapter

    @precise
    def merge(self, adapter: Adapter) -> PyTree:
        """The parameters with each product added, for the original model."""
        return self._changed(adapter, _with_product)

    def penalty(self, penalty: Penalty) -> Callable[[Adapter], Array]:
        """`penalty(merge(adapter))` as a function of the adapter, for a penalty on the original parameters.

        For a Kronecker Fisher A ⊗ G it is λ/2 · tr[(aᵀ·A·a)(b·G·bᵀ)], and the product a·b is never formed.
        The result is a pytree, so a compiled step can take it as an argument.
        """
        terms = [self._term(term) for term in require_penalty(penalty).terms]
        return jax.tree_util.Partial(_sum_of_terms, terms)

    def _term(self, term: EWC) -> Callable[[Adapter], Array]:
        fisher = term.fisher
        fisher.space.require(
            Space.of(self.params), "Take the Fisher of the model itself, not of `lora.model`."
        )
        blocks = {block.without_bias().key: i for i, block in enumerate(getattr(fisher, "blocks", ()))}
        if not isinstance(fisher, Kronecker) or any(m.key not in blocks for m in self.matrices.values()):
            return jax.tree_util.Partial(_of_merged, self, term)
        factors = {}
        for path, matrix in self.matrices.items():
            (inputs, outputs), n = fisher.parts[blocks[matrix.key]], matrix.sizes[1]
            factors[path] = inputs[:, :n, :n] if inputs.ndim == 3 else inputs[:, :n], outputs  # no bias moves
        # An anchor other than the frozen parameters adds a constant and a slope.
        start, slopes = term(self.params), {}
        if known(start == 0) is not True:
            pull = jax.tree.leaves(fisher.matvec(offset(term, self.params)))
            slopes = {path: matrix.gather(pull) for path, matrix in self.matrices.items()}
        return jax.tree_util.Partial(_of_factors, term.strength, factors, start, slopes)

    def _changed(self, adapter: Adapter, change: Callable[[Block, Array, Array, Array], Any]) -> PyTree:
        """The parameters with `change(matrix, weight, a, b)` in the place of each adapted weight."""
        if not isinstance(adapter, Mapping) or set(adapter) != set(self.matrices):
            raise ValueError(
                f"Expected an adapter from this LoRA's init: a dict with the keys {list(self.matrices)}."
            )
        leaves, structure = jax.tree.flatten(self.params)
        for path, matrix in self.matrices.items():
            leaves[matrix.weight] = change(matrix, jnp.asarray(leaves[matrix.weight]), *stacks(adapter[path]))
        return jax.tree.unflatten(structure, leaves)


def stacks(factors: Mapping[str, Array]) -> tuple[Array, Array]:
    """One matrix's a and b, each with an axis of groups."""
    a, b = (factors[name].reshape(-1, *factors[name].shape[-2:]) for name in "ab")
    return a, b


def matrices_of(model: Objective, params: PyTree, batch: Data) -> dict[str, Matrix]:
    """How the model uses each matrix among `params`, by path. Only shapes are read."""
    paths, matrices = Space.of(params).paths, {}

    def look(params: PyTree, data: Any) -> None:
        parts = [part.examples for part in BatchFisher(model, params, data).parts]
        for layers in zip(*find_layers(parts, MAX_FACTOR_SIZE).by_part, strict=True):
            block, sites = layers[0].matrix, [site for layer in layers for site in layer.sites]
            is_table, positions = any(x.kind == "lookup" for x in sites), max(x.positions for x in sites)
            if len(block.shape) > 1:
                matrices[paths[block.weight]] = Matrix(block.without_bias(), is_table, positions)

    jax.eval_shape(look, params, shapes_of(as_data(model, batch)))
    return matrices


def picked(paths: Sequence[str], where: Where, default: Sequence[str]) -> Sequence[str]:
    """The `paths` that `where` picks, which must be some."""
    listed = f"The choice is among {', '.join(f'params{path}' for path in paths)}."
    if where is None:
        chosen = default
    elif callable(where):
        chosen = list(filter(where, paths))
    else:
        parts = [where] if isinstance(where, str) else where
        if missing := [part for part in parts if not any(part in path for path in paths)]:
            raise ValueError(f"where= names {missing[0]!r}, which is in no path. {listed}")
        chosen = [path for path in paths if any(part in path for part in parts)]
    if not chosen:
        raise ValueError(f"Nothing was picked to change. Pick something with where=. {listed}")
    return chosen


def _with_product(matrix: Block, weight: Array, a: Array, b: Array) -> Array:
    return (weight.astype(a.dtype) + matrix.scatter(a @ b)[matrix.weight]).astype(weight.dtype)


def _kept_apart(matrix: Block, weight: Array, a: Array, b: Array) -> LowRank | Array:
    """weight + a·b with its terms apart, unless the model splits or reverses an axis of the weight."""
    axes = [[atom.axis - weight.ndim for atom in role] for role in matrix.roles]
    whole = [(atom.axis, atom.size, atom.step) for role in matrix.roles for atom in role]
    if sorted(whole) != [(i, n, 1) for i, n in enumerate(weight.shape)] or axes[0] != sorted(axes[0]):
        return _with_product(matrix, weight, a, b)
    stack, rows, columns = ([weight.shape[axis] for axis in role] for role in axes)
    a, b = a.reshape(*stack, *rows, -1), b.reshape(*stack, -1, *columns)
    return LowRank(weight, a, b, tuple(axes[1]), tuple(axes[2]))


def _taking_adapters(model: Objective, lora: LoRA) -> Objective:
    if isinstance(model, Composite):
        return Composite({name: _taking_adapters(term, lora) for name, term in model.terms.items()})
    return replace(model, apply=_AdaptedApply(model, lora))


@dataclass(frozen=True)
class _AdaptedApply:
    """A model's `apply`, as a function of the adapter."""

    model: Model
    lora: LoRA

    def __call__(self, adapter: Adapter, *args: Any) -> Any:
        params = self.lora._changed(adapter, _kept_apart)
        return with_low_rank(lambda params: self.model.apply(params, *args), params)


def _sum_of_terms(terms: list[Callable[[Adapter], Array]], adapter: Adapter) -> Array:
    return functools.reduce(jnp.add, (term(adapter) for term in terms))


def _of_merged(lora: LoRA, term: EWC, adapter: Adapter) -> Array:
    """In float32 at least, since a weight in half precision would round a small change away."""
    wide = jax.tree.map(lambda x: as_float(x) if is_float(x) else x, lora)
    return term(wide.merge(adapter))


@precise
def _of_factors(strength: Array, factors: dict, start: Array, slopes: dict, adapter: Adapter) -> Array:
    total = start
    for path, (inputs, outputs) in factors.items():
        a, b = stacks(adapter[path])
        total += (
            strength / 2 * jnp.sum((a.mT @ sandwich(inputs, a, None)) * (sandwich(None, b, outputs) @ b.mT))
        )
        if path in slopes:
            total += strength * jnp.sum((a.mT @ slopes[path]) * b)
    return total
