"""What a function's matrix products tell, whichever library wrote the function."""

from collections.abc import Callable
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


def _traced(function: Callable[..., Any], params: PyTree, *args: PyTree) -> tuple[list[Any], Trace]:
    """The leaves of `params`, and what `function(params, *args)` does to each."""
    leaves, structure = jax.tree.flatten(params)
    trace = Trace(
        lambda leaves, _, *args: function(jax.tree.unflatten(structure, leaves), *args), leaves, None, *args
    )
    return leaves, trace


def weight_axes(function: Callable[..., Array], params: PyTree, *args: PyTree) -> list[WeightAxes | None]:
    """For each leaf of `params`, its axes in the first product, convolution or lookup that it enters.

    It is None for a leaf that is no matrix in `function(params, *args)`, such as a bias of any shape.
    Only the shapes of `params` and `args` are read.
    """
    leaves, trace = _traced(function, params, *args)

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


def dense_layers(function: Callable[..., Any], weights: PyTree, *args: PyTree) -> list[WeightAxes | None]:
    """For each leaf of `weights`, its axes if `function(weights, *args)` multiplies by it as it stands.

    The inputs run along its leading axes, or along the columns of a matrix. Only shapes are read.
    """
    leaves, trace = _traced(function, weights, *args)

    def axes(leaf: int) -> WeightAxes | None:
        shape = leaves[leaf].shape
        for site in trace.sites[leaf]:
            groups, inputs, outputs = (tuple(atom.axis for atom in role) for role in site.roles)
            plain = not (groups or site.view.derived) and sorted(site.view.shape) == sorted(shape)
            in_order = inputs + outputs in (tuple(range(len(shape))), (1, 0))
            if site.kind == "dense" and plain and in_order and inputs and outputs:
                return WeightAxes(inputs, outputs)
        return None

    return [axes(leaf) for leaf in range(len(leaves))]
