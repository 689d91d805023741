"""What a function computes at this moment, with the values that it closes over: a digest, or a recording."""

import hashlib
import re
import uuid
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from natgrad.checks import PyTree
from natgrad.tracing.derivatives import pullback
from natgrad.tracing.interpreter import CUSTOM_RULES, Interpreter, opened
from natgrad.tracing.noise import is_typed_key

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_JAX_VALUES = (jax.Array, jax.core.Tracer, jax.Ref)
_immutable: dict[int, str] = {}  # the digests of live JAX arrays, by id


def digest(function: Callable[..., Any], *args: PyTree) -> str:
    """The SHA-256 of `function`, traced afresh on the shapes of `args`.

    It covers every operation, constant and custom derivative rule, and is the same in every process with one
    version of JAX. A callback to the host counts by its name alone.
    """
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*args)  # JAX keeps the traces of a known function
    return hashlib.sha256("\n".join(_lines(jaxpr, rules=True)).encode()).hexdigest()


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
    """The jaxpr as text. JAX's own text leaves out the constants' values and the rules."""
    jaxpr, numbers = opened(closed), {}  # type: ignore[var-annotated]

    def names(variables: Any) -> str:
        return " ".join(
            f"{_contents(v.val) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers))}:{v.aval}"
            for v in variables
        )

    yield from map(_contents, getattr(closed, "consts", ()))
    yield names([*jaxpr.constvars, *jaxpr.invars])
    for eqn in jaxpr.eqns:
        yield f"{names(eqn.outvars)} = {eqn.primitive.name} {names(eqn.invars)}"
        for name, value in sorted(eqn.params.items()):
            yield name
            yield from _parameter(value, rules)
        if rules and eqn.primitive.name in CUSTOM_RULES:
            yield from _rule(eqn)
    yield names(jaxpr.outvars)


def _parameter(value: Any, rules: bool) -> Iterator[str]:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield from _lines(value, rules)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _parameter(item, rules)
    else:
        yield _ADDRESS.sub("", repr(value))


def _rule(eqn: Any) -> Iterator[str]:
    try:
        jaxpr = jax.make_jaxpr(pullback(eqn))(*([v.aval for v in side] for side in (eqn.invars, eqn.outvars)))
    except Exception:  # a rule may refuse, which matters only to whoever takes that derivative
        return
    yield from _lines(jaxpr, rules=False)


def _contents(value: Any) -> str:
    """A JAX array cannot change, so it is read once. A tracer or a reference is known by its identity."""
    if not isinstance(value, _JAX_VALUES):
        return _hashed(value)
    if id(value) not in _immutable:
        unreadable = isinstance(value, jax.core.Tracer | jax.Ref)
        _immutable[id(value)] = uuid.uuid4().hex if unreadable else _hashed(value)
        weakref.finalize(value, _immutable.pop, id(value))
    return _immutable[id(value)]


def _hashed(array: Any) -> str:
    if is_typed_key(array):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()
