"""What a function's matrix products tell, and changes to them, whichever library wrote the function."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import partial_eval

from natgrad.checks import PyTree
from natgrad.tracing.interpreter import Interpreter, equations
from natgrad.tracing.uses import Trace


class WeightAxes(NamedTuple):
    """The axes of a weight that a layer's inputs and outputs run along. Any other axis stacks layers."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def weight_axes(function: Callable[..., Array], params: PyTree, *args: PyTree) -> list[WeightAxes | None]:
    """For each leaf of `params`, its axes in the first product, convolution or lookup that it enters.

    It is None for a leaf that is no matrix in `function(params, *args)`, such as a bias of any shape.
    Only the shapes of `params` and `args` are read.
    """
    leaves, structure = jax.tree.flatten(params)
    trace = Trace(lambda leaves, _, *args: function(structure.unflatten(leaves), *args), leaves, None, *args)

    def axes(leaf: int) -> WeightAxes | None:
        for site in trace.sites[leaf]:
            groups, rows, columns = ({atom.axis for atom in role} for role in site.roles)
            if site.kind == "convolution":  # its groups divide the output channels
                columns |= groups
            if columns and rows - columns:
                return WeightAxes(tuple(sorted(rows - columns)), tuple(sorted(columns)))
        return None

    return [axes(leaf) for leaf in range(len(leaves))]


def convolves(function: Callable[..., Any], *args: Any) -> bool:
    """Whether `function(*args)` holds a convolution."""
    jaxpr = jax.make_jaxpr(function)(*args)
    return any(eqn.primitive.name == "conv_general_dilated" for eqn in equations(jaxpr))


def depends_on(function: Callable[[PyTree], Any], argument: PyTree) -> bool:
    """Whether any leaf of `argument` reaches the result of `function(argument)`."""
    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    return any(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])


def _under(rules: Mapping[str, Callable[..., Array]], function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with `rules` in the place of the primitives that they name."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), Interpreter(rules=rules)(jaxpr, jax.tree.leaves(args))
    )


def _product_operands(function: Callable[..., Any], *args: Any) -> list[Array | None]:
    """The operands of each product in turn, with the contracted axis last. None unless they are matrices."""
    found: list[Array | None] = []

    def product(left: Array, right: Array, params: dict[str, Any]) -> Array:
        contracted, batched = params["dimension_numbers"]
        for operand, axes in zip((left, right), contracted, strict=True):
            plain = left.ndim == right.ndim == 2 and len(axes) == 1 and not batched[0]
            found.append(jnp.moveaxis(operand, axes[0], -1) if plain else None)
        return lax.dot_general_p.bind(left, right, **params)

    def convolution(left: Array, right: Array, params: dict[str, Any]) -> Array:
        found.extend([None, None])
        return lax.conv_general_dilated_p.bind(left, right, **params)

    _under({"dot_general": product, "conv_general_dilated": convolution}, function, *args)
    return found


def last_layer_inputs(function: Callable[[PyTree, Array], Any], weights: PyTree, x: Array) -> Array | None:
    """The inputs [B, d] of the last product in `function(weights, x)`, or None if that is no dense layer.

    Of its two operands, the inputs are the one that grows with the batch.
    """

    def last(weights: PyTree, x: Array) -> list[Array | None]:
        return _product_operands(function, weights, x)[-2:]

    operands = last(weights, x)
    longer = jax.eval_shape(last, weights, jax.ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype))
    grown = [a for a, b in zip(operands, longer, strict=True) if a is not None and len(a) + 1 == len(b)]
    return grown[0] if len(grown) == 1 and len(grown[0]) == len(x) else None


def first_operands(
    function: Callable[[PyTree, Array], Any], weights: PyTree, inputs: Sequence[Any], products: int = 8
) -> list[list[Any]]:
    """For each x of `inputs`, the operands of the first products or convolutions of `function`."""
    traced, found = itertools.count(), []  # type: ignore[var-annotated]

    def noting(primitive: Any) -> Callable[..., Array]:
        def rule(left: Array, right: Array, params: dict[str, Any]) -> Array:
            if next(traced) < products:  # only a callback reaches into a loop
                jax.debug.callback(lambda *operands: found[-1].extend(operands), left, right, ordered=True)
            return primitive.bind(left, right, **params)

        return rule

    @jax.jit
    def run(weights: PyTree, x: Array) -> None:
        rules = {p.name: noting(p) for p in (lax.dot_general_p, lax.conv_general_dilated_p)}
        _under(rules, function, weights, x)

    for x in inputs:
        found.append([])
        run(weights, x)
        jax.effects_barrier()
    return found


def _watching(
    function: Callable[..., Any],
    weights: Sequence[Array],
    args: Sequence[Any],
    change: Callable[[int, Array, tuple[int, ...], bool], Array | None],
) -> Any:
    """`function(weights, *args)`, with `change(index, x, axes, backward)` added to each product of a weight.

    The product contracts `axes` of x with the leading axes of the weight, or, if `backward`, with the
    columns of a matrix. Casts and transposes of a matrix are seen through.
    """
    known = {id(weight): (weight, index, False) for index, weight in enumerate(weights)}

    def view(primitive: Any, transposes: bool) -> Callable[..., Array]:
        def rule(operand: Array, params: dict[str, Any]) -> Array:
            result = primitive.bind(operand, **params)
            if id(operand) in known and (operand.ndim == 2 or not transposes):
                _, index, transposed = known[id(operand)]
                known[id(result)] = (result, index, transposed != transposes)
            return result

        return rule

    def product(left: Array, right: Array, params: dict[str, Any]) -> Array:
        result = lax.dot_general_p.bind(left, right, **params)
        contracted, batched = params["dimension_numbers"]
        if batched[0] or (id(left) in known) == (id(right) in known):
            return result
        side = int(id(right) in known)
        (weight, index, transposed), axes = known[id((left, right)[side])], tuple(contracted[side])
        if weight.ndim == 2 and len(axes) == 1:
            backward = transposed != (axes == (1,))
        elif side == 1 and 0 < len(axes) < weight.ndim and axes == tuple(range(len(axes))):
            backward = False
        else:
            return result
        more = change(index, (right, left)[side], tuple(contracted[1 - side]), backward)
        if more is None:
            return result
        return result + (more if side == 1 else jnp.moveaxis(more, -1, 0)).astype(result.dtype)

    rules = {
        "dot_general": product,
        "transpose": view(lax.transpose_p, True),
        "convert_element_type": view(lax.convert_element_type_p, False),
    }
    return _under(rules, function, list(weights), *args)


def dense_weights(function: Callable[..., Any], weights: Sequence[Any], *args: Any) -> dict[int, int]:
    """For each of `weights` that `function(weights, *args)` multiplies by: how many axes make its rows."""
    rows: dict[int, int] = {}

    def note(index: int, x: Array, axes: tuple[int, ...], backward: bool) -> None:
        rows[index] = len(axes)

    jax.eval_shape(lambda weights, *args: _watching(function, weights, args, note), list(weights), *args)
    return rows


def with_low_rank(
    function: Callable[..., Any], weights: Sequence[Array], factors: Mapping[int, Sequence[Array]], *args: Any
) -> Any:
    """`function(weights, *args)`, with x·W + (x·A)·B in the place of x·W for `factors[i]` = (A, B).

    W + A·B is never formed, so A and B are two thin dense layers, with a Kronecker block each.
    """

    def low_rank(index: int, x: Array, axes: tuple[int, ...], backward: bool) -> Array | None:
        if index not in factors:
            return None
        a, b = factors[index]
        if backward:
            return jnp.tensordot(jnp.tensordot(x, b, (axes, (1,))), a, (-1, 1))
        return jnp.tensordot(jnp.tensordot(x, a, (axes, tuple(range(len(axes))))), b, 1)

    return _watching(function, weights, args, low_rank)
