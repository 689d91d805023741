"""Derivatives that JAX does not give as natgrad needs them: of custom rules, and of convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from natgrad.checks import PyTree, is_float
from natgrad.tracing.interpreter import Interpreter, bind, equations


def linearize(function: Callable[[PyTree], Any], point: PyTree) -> tuple[Any, Callable[[PyTree], Any]]:
    """`jax.linearize`, also through a `custom_vjp`, where it transposes the reverse rule instead."""
    value, push = jax.linearize(function, point)
    if not any(eqn.primitive.name == "custom_lin" for eqn in equations(jax.make_jaxpr(push)(point))):
        return value, push
    value, pull = jax.vjp(function, point)
    _, transposed = jax.vjp(lambda cotangent: pull(cotangent)[0], value)
    return value, lambda tangent: transposed(tangent)[0]


def pullback(eqn: JaxprEqn) -> Callable[[Sequence[Any], Sequence[Any]], dict[int, Array]]:
    """The map from a custom rule's operands and its results' cotangents to its operands' own, by index."""

    def pull(operands: Sequence[Any], cotangents: Sequence[Any]) -> dict[int, Array]:
        def function(moving: dict[int, Array]) -> list[Array]:
            return list(filter(is_float, bind(eqn, [moving.get(i, x) for i, x in enumerate(operands)])))

        floats = {i: x for i, x in enumerate(operands) if i >= eqn.params["num_consts"] and is_float(x)}
        return jax.vjp(function, floats)[1](list(filter(is_float, cotangents)))[0]

    return pull


def convolve(x: Array, kernel: Array, params: dict[str, Any]) -> Array:
    """The equation `conv_general_dilated[params]`, and its reverse rule, with the channels last.

    That is the one layout that XLA's CPU backend runs fast inside a loop or a branch. There it converts no
    other, but falls back to code that is ten times slower, and every gradient comes in another layout.
    """

    @jax.custom_vjp
    def function(x: Array, kernel: Array) -> Array:
        return _channels_last(x, kernel, params)

    def backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, ...]:
        def pull(x: Array, kernel: Array, cotangent: Array) -> Any:
            return jax.vjp(lambda x, kernel: _channels_last(x, kernel, params), x, kernel)[1](cotangent)

        return Interpreter(rules={"conv_general_dilated": _channels_last}).call(pull, *operands, cotangent)

    function.defvjp(lambda *operands: (function(*operands), operands), backward)
    return function(x, kernel)


def _channels_last(x: Array, kernel: Array, params: dict[str, Any]) -> Array:
    (n, c, *space), (o, i, *window), (y_n, y_c, *y_space) = params["dimension_numbers"]
    rank = len(space)
    last = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(last, (rank + 1, rank, *range(rank)), last)
    y = lax.conv_general_dilated_p.bind(
        x.transpose(n, *space, c), kernel.transpose(*window, i, o), **params | {"dimension_numbers": numbers}
    )
    return y.transpose(*np.argsort([y_n, *y_space, y_c]))
