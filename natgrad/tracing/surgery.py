"""What a function's matrix products tell, and LoRA on them, whichever library wrote the function.

LoRA takes two calls. `init_low_rank` finds the dense layers and draws their factors, and `with_low_rank` runs
the function with them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import partial_eval

from natgrad.checks import PyTree
from natgrad.tracing.interpreter import Interpreter, equations
from natgrad.tracing.uses import Trace

LowRank = dict[str, dict[str, Array]]  # by a weight's name, the "a" and "b" of its change A·B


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
    trace = Trace(
        lambda leaves, _, *args: function(jax.tree.unflatten(structure, leaves), *args), leaves, None, *args
    )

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

    Interpreter(rules={"dot_general": product, "conv_general_dilated": convolution}).call(function, *args)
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


def init_low_rank(
    key: Array, function: Callable[..., Any], weights: Mapping[str, Any], *args: Any, rank: int
) -> LowRank:
    """The factors of each of `weights` that is a dense layer in `function(weights, *args)`.

    A·B has the weight's shape. The factor that meets the layer's input is normal with variance 1/fan_in, and
    the other is 0. The normal one is A for x·W, and B for x·Wᵀ. Of `weights` and `args`, only shapes count.
    """
    layers: dict[str, tuple[int, bool]] = {}

    def note(name: str, x: Array, axes: tuple[int, ...], backward: bool) -> None:
        layers.setdefault(name, (len(axes), backward))

    jax.eval_shape(
        lambda weights, *args: _with_products_changed(function, weights, args, note), weights, *args
    )

    def factors(key: Array, shape: tuple[int, ...], row_axes: int, backward: bool) -> dict[str, Array]:
        rows, columns = shape[:row_axes], shape[row_axes:]
        inputs = columns if backward else rows
        drawn = jax.random.normal(key, (*inputs, rank), jnp.float32) / math.sqrt(math.prod(inputs))
        if backward:
            return {"a": jnp.zeros((*rows, rank), jnp.float32), "b": drawn.T}
        return {"a": drawn, "b": jnp.zeros((rank, *columns), jnp.float32)}

    return {
        name: factors(jax.random.fold_in(key, index), weight.shape, *layers[name])
        for index, (name, weight) in enumerate(weights.items())
        if name in layers
    }


def with_low_rank(
    function: Callable[..., Any], weights: Mapping[str, Array], factors: LowRank, *args: Any
) -> Any:
    """`function(weights, *args)`, with x·W + (x·A)·B in the place of x·W for each weight that has `factors`.

    W + A·B is never formed, so A and B are two thin dense layers, with a Kronecker block each.
    """

    def low_rank(name: str, x: Array, axes: tuple[int, ...], backward: bool) -> Array | None:
        if name not in factors:
            return None
        a, b = factors[name]["a"], factors[name]["b"]
        if backward:
            return jnp.tensordot(jnp.tensordot(x, b, (axes, (1,))), a, (-1, 1))
        return jnp.tensordot(jnp.tensordot(x, a, (axes, tuple(range(len(axes))))), b, 1)

    return _with_products_changed(function, weights, args, low_rank)


def _with_products_changed(
    function: Callable[..., Any],
    weights: Mapping[str, Array],
    args: tuple[Any, ...],
    change: Callable[[str, Array, tuple[int, ...], bool], Array | None],
) -> Any:
    """`function(weights, *args)`, with `change(name, x, axes, backward)` added to each product of a weight.

    The product contracts `axes` of x with the leading axes of the weight, or, if `backward`, with the
    columns of a matrix. Casts and transposes of a matrix are seen through.
    """
    known = {id(weight): (weight, name, False) for name, weight in weights.items()}

    def view(primitive: Any, transposes: bool) -> Callable[..., Array]:
        def rule(operand: Array, params: dict[str, Any]) -> Array:
            result = primitive.bind(operand, **params)
            if id(operand) in known and (operand.ndim == 2 or not transposes):
                _, name, transposed = known[id(operand)]
                known[id(result)] = (result, name, transposed != transposes)
            return result

        return rule

    def product(left: Array, right: Array, params: dict[str, Any]) -> Array:
        result = lax.dot_general_p.bind(left, right, **params)
        contracted, batched = params["dimension_numbers"]
        if batched[0] or (id(left) in known) == (id(right) in known):
            return result
        side = int(id(right) in known)
        (weight, name, transposed), axes = known[id((left, right)[side])], tuple(contracted[side])
        if weight.ndim == 2 and len(axes) == 1:
            backward = transposed != (axes == (1,))
        elif side == 1 and 0 < len(axes) < weight.ndim and axes == tuple(range(len(axes))):
            backward = False
        else:
            return result
        more = change(name, (right, left)[side], tuple(contracted[1 - side]), backward)
        if more is None:
            return result
        return result + (more if side == 1 else jnp.moveaxis(more, -1, 0)).astype(result.dtype)

    rules = {
        "dot_general": product,
        "transpose": view(lax.transpose_p, True),
        "convert_element_type": view(lax.convert_element_type_p, False),
    }
    return Interpreter(rules=rules).call(function, dict(weights), *args)
