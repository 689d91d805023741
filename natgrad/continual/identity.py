"""How a record knows a user's code: by its source and the values that it holds, never by an address."""

import contextlib
import dis
import functools
import hashlib
import inspect
import re
import tokenize
import types
from typing import Any

import jax
import numpy as np

_PLAIN = (bool, int, float, complex, str, bytes)
_MAX_DEPTH = 12  # objects may hold each other in a ring
_CAPTURED = re.compile(r"\+[0-9a-f]{8}")


def name_of(part: Any) -> str:
    if isinstance(part, functools.partial):
        return name_of(part.func)
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def identify(part: Any) -> Any:
    """Anything callable as "python:NAME:DIGEST", with "+DIGEST" of any constants that it has captured.

    A name stays as it is.
    """
    if not callable(part):
        return part
    captured = _captured(part, 0)
    return _by_source(part, 0) + (f"+{_short(_content(captured, 0))}" if captured else "")


def same(stored: Any, given: Any) -> bool:
    """Whether two options agree. An identity of version 1 says nothing of captured constants."""
    of_code = isinstance(given, str) and given.startswith("python:")
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.keys() == given.keys() and all(same(stored[k], given[k]) for k in stored)
    return stored == given or (of_code and stored == _CAPTURED.sub("", given))


def _by_source(part: Any, depth: int) -> str:
    return f"python:{name_of(part)}:{_short(_source(part, depth))}"


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _captured(part: Any, depth: int) -> list[Any]:
    """The constants among a function's defaults and in its closure, and those of the functions among them.

    Lists, dictionaries and `nonlocal` variables are left out, since they may change in the course of a run.
    """
    if depth > _MAX_DEPTH:
        return []
    if isinstance(part, functools.partial):
        inner = (part.func, *part.args, *part.keywords.values())
        return [value for function in inner for value in _captured(function, depth + 1)]
    if not inspect.isfunction(part):
        return []
    values, rebound = [], _rebound(part.__code__)
    for name, cell in zip(part.__code__.co_freevars, part.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values += [] if name in rebound else [cell.cell_contents]
    values += [*(part.__defaults__ or ()), *(part.__kwdefaults__ or {}).values()]
    constants = [value for value in values if _is_constant(value)]
    return constants + [value for function in constants for value in _captured(function, depth + 1)]


def _rebound(code: types.CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    return own.union(*(_rebound(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(
        value, (*_PLAIN, np.generic, np.ndarray, jax.Array, types.FunctionType, functools.partial)
    )


def digest(tree: Any) -> str:
    """A digest of the arrays in `tree`."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = to_numpy(leaf)
        total.update(f"{array.dtype} {array.shape}".encode())
        total.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return total.hexdigest()[:16]


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_numpy(leaf: Any) -> np.ndarray:
    """An array on the host. A random key becomes its integers."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")


def _source(part: Any, depth: int) -> str:
    if isinstance(part, functools.partial):
        return _content((part.func, part.args, part.keywords), depth)
    if inspect.ismethod(part):
        return _content((part.__func__, part.__self__), depth)
    if inspect.isclass(part):
        own = [base for base in part.__mro__ if base.__module__ == part.__module__]
        return "".join(_text(base) or _content(_members(base), depth) for base in own)
    function = inspect.unwrap(part)
    if inspect.isfunction(function):
        return _text(function) or _content((function.__code__, function.__defaults__), depth)
    return _content((type(part), _attributes(part)), depth)


def _text(part: Any) -> str | None:
    try:
        return inspect.getsource(part)
    except (OSError, TypeError, SyntaxError, tokenize.TokenError):  # built in, or not from a file of Python
        return None


def _members(cls: type) -> dict[str, Any]:
    kinds = (types.FunctionType, dict, tuple, *_PLAIN)
    return {k: v for k, v in vars(cls).items() if isinstance(v, kinds) and (k[:2] != "__" or callable(v))}


def _attributes(value: Any) -> Any:
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    held = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return (held | getattr(value, "__dict__", {})) or repr(value).partition(" at 0x")[0]


def _content(tree: Any, depth: int) -> str:
    def described(value: Any) -> Any:
        if isinstance(value, (*_PLAIN, np.generic)):
            return value
        if isinstance(value, np.ndarray | jax.Array):
            return digest(value)
        if depth > _MAX_DEPTH or inspect.ismodule(value):
            return name_of(value)
        if isinstance(value, types.CodeType):
            return _content((value.co_code, value.co_consts, value.co_names), depth + 1)
        if isinstance(value, set | frozenset):
            return sorted(_content(item, depth + 1) for item in value)
        if callable(value):
            return _by_source(value, depth + 1)
        return _content((type(value).__qualname__, _attributes(value)), depth + 1)

    def whole(value: Any) -> bool:  # a registered class keeps some of what it holds out of its leaves
        return not isinstance(value, tuple | list | dict | None)

    return repr(jax.tree.map(described, tree, is_leaf=whole))
