"""Forward-mode products for functions that have only a reverse rule."""

from collections.abc import Callable
from typing import Any

import jax

from natgrad.checks import PyTree
from natgrad.tracing.interpreter import equations


def linearize(function: Callable[[PyTree], Any], point: PyTree) -> tuple[Any, Callable[[PyTree], Any]]:
    """`jax.linearize`, also through a `custom_vjp`, where it transposes the reverse rule instead."""
    value, push = jax.linearize(function, point)
    if not any(eqn.primitive.name == "custom_lin" for eqn in equations(jax.make_jaxpr(push)(point))):
        return value, push
    value, pull = jax.vjp(function, point)
    _, transposed = jax.vjp(lambda cotangent: pull(cotangent)[0], value)
    return value, lambda tangent: transposed(tangent)[0]
