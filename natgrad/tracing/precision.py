"""Run in float32 what a function computes in half precision, and find how far rounding moves its result.

A derivative sums over rows and positions in the type of the value. In bfloat16 such a sum stops growing at
256 equal terms, and in float16 it overflows at 65,504, so a model's own types would spoil its Fisher.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from natgrad.checks import PyTree, is_float
from natgrad.tracing.derivatives import linearize, pullback
from natgrad.tracing.interpreter import CUSTOM_RULES, Interpreter, Path, Probes, Seen, bind, equations, opened

_HALF = (np.dtype(jnp.float16), np.dtype(jnp.bfloat16))
# The primitives that mean the same in any floating-point type. Others, such as a kernel, keep their types.
_ANY_FLOAT = {x.name for x in vars(jax.lax).values() if isinstance(x, Primitive)} | {"add_any"}
_ANY_FLOAT -= {"bitcast_convert_type", "nextafter", "custom_linear_solve"}
_CANCELLING = {"add", "add_any", "sub", "sin", "cos"}  # these can turn operands of any size into next to 0


def is_half(x: Any) -> bool:
    """Whether `x` is an array, or the type of one, in float16 or bfloat16."""
    return getattr(x, "dtype", np.float32) in _HALF and not isinstance(x, jax.Ref | jax.ref.AbstractRef)


def widened(x: Any) -> Any:
    return x.astype(np.float32) if is_half(x) else x


def in_float32(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, with each value of half precision held in float32, and its derivatives too."""
    return _InFloat32().call(function, *args)


def with_rounding_gain(function: Callable[..., Array], *args: PyTree) -> tuple[Array, Array]:
    """`function(*args)`, and its error for each unit of relative error in its sums' and sines' operands."""
    zero = jnp.zeros((), jnp.float32)
    value, push = linearize(lambda error: _WithError(error=error).call(function, *args), zero)
    return value, push(zero + 1)


@dataclass(frozen=True)
class _WithError(Interpreter):
    error: Any = 0.0

    def evaluate(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        kind: Any = eqn.invars[0].aval if eqn.primitive.name in _CANCELLING else None
        if kind is None or not is_float(kind):
            return bind(eqn, operands)
        return bind(eqn, [operands[0] * (1 + self.error.astype(kind.dtype)), *operands[1:]])


class _InFloat32(Interpreter):
    def probed(self, closed: Any, args: Sequence[Any], probes: Probes, scans: Path) -> tuple[list[Any], Seen]:
        results, seen = super().probed(closed, args, probes, scans)
        return list(map(widened, results)), seen

    def _scan(self, eqn: JaxprEqn, operands: list[Any], probes: Probes, path: Path) -> tuple[list[Any], Seen]:
        return super()._scan(eqn, list(map(widened, operands)), probes, path)

    def evaluate(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        inner = [x for jaxpr in jaxprs_in_params(eqn.params) for x in equations(jaxpr)]
        if not any(is_half(v.aval) for x in (eqn, *inner) for v in (*x.invars, *x.outvars)):
            return bind(eqn, operands)
        wide = [
            jnp.asarray(x, np.float32) if is_half(v.aval) else x
            for x, v in zip(operands, eqn.invars, strict=True)
        ]
        if eqn.primitive.name in CUSTOM_RULES:
            return self._with_rule(eqn, wide)
        if eqn.primitive.name in _ANY_FLOAT:
            return bind(eqn, wide, **{name: self._parameter(value) for name, value in eqn.params.items()})
        types: list[Any] = [v.aval for v in eqn.invars]
        return bind(eqn, [x.astype(t.dtype) if is_half(t) else x for x, t in zip(wide, types, strict=True)])

    def _parameter(self, value: Any) -> Any:
        """An equation's parameter with float32 for any type that it names, also inside a branch or a body."""
        if type(value) is tuple:
            return tuple(map(self._parameter, value))
        if isinstance(value, Jaxpr | ClosedJaxpr):
            types = [
                v.aval.update(dtype=np.dtype("float32")) if is_half(v.aval) else v.aval
                for v in opened(value).invars
            ]
            closed = jax.make_jaxpr(lambda *args: self(value, args))(*types)
            return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr
        return np.dtype("float32") if isinstance(value, np.dtype) and value in _HALF else value

    def _with_rule(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """A call with a custom derivative, whose rule is traced in its own types and then widened too."""

        @jax.custom_vjp
        def function(*operands: Any) -> list[Any]:
            return self(eqn.params["call_jaxpr"], operands)

        def backward(operands: tuple, cotangents: list[Any]) -> tuple[Array | None, ...]:
            types = ([v.aval for v in side] for side in (eqn.invars, eqn.outvars))
            rule, shapes = jax.make_jaxpr(pullback(eqn), return_shape=True)(*types)
            pulled = dict(zip(sorted(shapes), self(rule, [*operands, *cotangents]), strict=True))
            return tuple(map(pulled.get, range(len(operands))))

        function.defvjp(lambda *operands: (function(*operands), operands), backward)
        return function(*operands)
