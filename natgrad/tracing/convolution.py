"""Convolutions in the one layout that XLA's CPU backend runs fast inside a loop or a branch.

At the top of a program XLA converts other layouts itself. Elsewhere it falls back to a naive loop that is ten
times slower, and the gradient of every convolution comes in another layout.
"""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from natgrad.tracing.interpreter import Interpreter


def convolve(x: Array, kernel: Array, params: dict[str, Any]) -> Array:
    """The equation `conv_general_dilated[params]`, and its reverse rule, with the channels last."""

    @jax.custom_vjp
    def function(x: Array, kernel: Array) -> Array:
        return _channels_last(x, kernel, params)

    def backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, ...]:
        def pull(x: Array, kernel: Array, cotangent: Array) -> Any:
            return jax.vjp(lambda x, kernel: _channels_last(x, kernel, params), x, kernel)[1](cotangent)

        args = [*operands, cotangent]
        return tuple(
            Interpreter(rules={"conv_general_dilated": _channels_last})(jax.make_jaxpr(pull)(*args), args)
        )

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
