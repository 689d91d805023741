"""What a function computes at this moment, with the values that it closes over: a digest, or a recording."""

import hashlib
import os
import re
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from natgrad.checks import PyTree, is_key
from natgrad.tracing.derivatives import pullback
from natgrad.tracing.interpreter import CUSTOM_RULES, Interpreter, equations, opened

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_JAX_VALUES = (jax.Array, jax.core.Tracer, jax.Ref)
_SCALAR_BYTES = 16
_remembered: dict[int, str] = {}  # the text of live objects that cannot change, by id


def digest(function: Callable[..., Any], *args: PyTree) -> str:
    """The SHA-256 of `function`, traced afresh on the shapes of `args`.

    It covers every operation, constant and custom derivative rule, and is the same in every process with one
    version of JAX. A callback to the host counts by its name alone.
    """
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*args)  # JAX keeps the traces of a known function
    return _joined(_lines(jaxpr, rules=True))


def recorded(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`function`, traced at the first call on each shape, and replayed from then on.

    `jax.jit` would trace again under another transformation or setting, and so read the closure again.
    """
    jaxprs: dict[tuple, Any] = {}

    def replay(*args: PyTree) -> jax.Array:
        leaves, structure = jax.tree.flatten(args)
        types = (structure, *((x.shape, x.dtype, x.sharding.mesh) for x in map(jax.typeof, leaves)))
        if types not in jaxprs:
            closed = jax.make_jaxpr(lambda *args: function(*args))(*args)
            copies = [x if isinstance(x, _JAX_VALUES) else np.array(x) for x in closed.consts]
            jaxprs[types] = SimpleNamespace(jaxpr=opened(closed), consts=copies)
        return Interpreter()(jaxprs[types], leaves)[0]

    return replay


def _lines(closed: Any, rules: bool) -> Iterator[str]:
    """The jaxpr as text. JAX's own text is slow, and leaves out the constants' values and the rules."""
    jaxpr, numbers = opened(closed), {}  # type: ignore[var-annotated]

    def names(variables: Any) -> list[Any]:
        return [
            (_contents(v.val), v.aval) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers))
            for v in variables
        ]

    given = [*jaxpr.constvars, *jaxpr.invars]
    yield from map(_contents, getattr(closed, "consts", ()))
    yield f"{names(given)}: {[v.aval for v in given]}"
    for eqn in jaxpr.eqns:
        yield f"{names(eqn.outvars)} = {eqn.primitive.name} {names(eqn.invars)}"
        if eqn.primitive.name == "jit":  # JAX itself takes a compiled function to be unchanging
            yield _once(eqn.params["jaxpr"], lambda inner: _joined(_lines(inner, rules=True)))
            continue
        for name, value in sorted(eqn.params.items()):
            yield name
            yield from _parameter(value, rules)
        if rules and eqn.primitive.name in CUSTOM_RULES and not _is_relu(eqn):
            yield from _rule(eqn)
    yield str(names(jaxpr.outvars))


def _joined(lines: Iterator[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _parameter(value: Any, rules: bool) -> Iterator[str]:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield from _lines(value, rules)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _parameter(item, rules)
    else:
        yield _ADDRESS.sub("", repr(value))


def _is_relu(eqn: JaxprEqn) -> bool:
    """Whether this is JAX's own ReLU, whose rule is common, slow to trace, and reads nothing."""
    body = opened(eqn.params["call_jaxpr"])
    source = body.debug_info.func_src_info or ""
    wrapped = any(
        inner.primitive.name in CUSTOM_RULES for inner in equations(body)
    )  # to give it another rule
    return source.startswith(f"relu at {os.path.dirname(jax.__file__)}{os.sep}") and not wrapped


def _rule(eqn: JaxprEqn) -> Iterator[str]:
    try:
        jaxpr = jax.make_jaxpr(pullback(eqn))(*([v.aval for v in side] for side in (eqn.invars, eqn.outvars)))
    except Exception:  # a rule may refuse, which matters only to whoever takes that derivative
        return
    yield from _lines(jaxpr, rules=False)


def _once(value: Any, text: Callable[[Any], str]) -> str:
    """`text(value)`, remembered for as long as `value` lives."""
    if id(value) not in _remembered:
        _remembered[id(value)] = text(value)
        weakref.finalize(value, _remembered.pop, id(value), None)
    return _remembered[id(value)]


def _contents(value: Any) -> str:
    """A JAX array cannot change, so it is read once. A tracer or a reference is known by its identity."""
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return _once(value, lambda _: uuid.uuid4().hex)
    return _once(value, _checksum) if isinstance(value, jax.Array) else _checksum(value)


def _checksum(array: Any) -> str:
    """A NumPy array is read at each call, so this makes no copy, and uses a CRC for its speed."""
    if is_key(array):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    array = np.asarray(array)
    if array.nbytes <= _SCALAR_BYTES:
        return array.tobytes().hex()
    order: Any = "F" if array.flags.fnc else "C"
    return f"{order}{zlib.crc32(array.ravel(order).view(np.uint8).data)}"
