"""Digests of what decides a method's results. They are the same in every process."""

import functools
import hashlib
import inspect
import io
import os
import pickle
import re
import sys
import tokenize
import types
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "optax", "flax", "numpy", "scipy")  # that compute for natgrad


def name_of(part: Any) -> str:
    if isinstance(part, functools.partial):
        return name_of(part.func)
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def identify(part: Any) -> Any:
    """A record's label for a user's code: "python:NAME", with ":DIGEST" of a function's or a class's source.

    A name stays as it is.
    """
    if not callable(part):
        return part
    if inspect.isclass(part):
        source = "".join(_source(base) for base in part.__mro__ if base.__module__ == part.__module__)
    else:
        source = _source(part) if inspect.isfunction(part) else ""
    return f"python:{name_of(part)}:{source and hashlib.sha256(source.encode()).hexdigest()[:8]}"


@functools.cache
def software_digest() -> str:
    """A digest of natgrad's source, and of the versions of the libraries that compute for it."""
    versions = [metadata.version(name) for name in _LIBRARIES]
    return digest([*versions, *(path.read_text("utf-8") for path in sorted(_PACKAGE.rglob("*.py")))])


def code_digest(code: Any) -> str:
    """A digest of a user's functions and classes: their source, and every value that they refer to.

    This is for code that cannot be traced, as hooks that use NumPy. Where some of it has no source, imports
    as it runs, or refers to an object that cannot be read, the digest is empty.
    """
    try:
        _CodePickler(content := io.BytesIO()).dump(code)
    except Exception:  # an object may refuse to be pickled with any error
        return ""
    return hashlib.sha256(content.getbuffer()).hexdigest()[:16]


class _CodePickler(pickle.Pickler):
    """Writes code by its content, where pickle would write its name. What it writes is never loaded."""

    def reducer_override(self, value: Any) -> Any:
        # Code may refer to itself, which pickle allows in the third item, an object's state.
        if inspect.isfunction(value):
            return str, (value.__qualname__,), _function_content(value)
        if inspect.isclass(value) and _is_users(value):
            members = {
                k: v for k, v in vars(value).items() if not k.startswith("__") or inspect.isfunction(v)
            }
            return str, (value.__qualname__,), (value.__bases__, members)
        if isinstance(value, staticmethod | classmethod):
            return str, ("method",), value.__func__
        if isinstance(value, property | functools.cached_property):
            return str, ("property",), value.fget if isinstance(value, property) else value.func
        if inspect.ismethod(value):
            return str, ("method",), (value.__func__, value.__self__)
        if inspect.ismodule(value):
            if _is_users(value):  # held by an object, so no source says which of its attributes count
                raise pickle.PicklingError(f"Any part of {value} may be read.")
            return str, (value.__name__,)
        if not inspect.isclass(value) and inspect.isfunction(getattr(value, "__wrapped__", None)):
            return str, ("wrapper",), value.__wrapped__  # as jax.jit and functools.cache make
        return NotImplemented


def _function_content(function: types.FunctionType) -> Any:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    if not _is_users(function):
        return function.__module__, closure
    source = _source(function)
    words, visited = dict.fromkeys(re.findall(r"\w+", source)), set()
    if not source or "import" in words:
        raise pickle.PicklingError(f"What {function} reads cannot be told before it runs.")

    def mentioned(namespace: Any) -> dict[str, Any]:
        return {word: opened(namespace[word]) for word in words if word in namespace}

    def opened(value: Any) -> Any:
        """A user's module as those of its attributes that the source mentions."""
        if not (inspect.ismodule(value) and _is_users(value)):
            return value
        if value in visited:
            return value.__name__
        visited.add(value)
        return mentioned(vars(value))

    values = [*map(opened, closure), mentioned(function.__globals__), mentioned(os.environ)]
    return source, function.__defaults__, function.__kwdefaults__, values


def _is_users(code: Any) -> bool:
    """Whether a function, a class or a module lies outside Python and all that `software_digest` covers."""
    module = code.__name__ if inspect.ismodule(code) else code.__module__
    return str(module).partition(".")[0] not in {"natgrad", *_LIBRARIES, *sys.stdlib_module_names}


def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError, SyntaxError, tokenize.TokenError):  # built in, or not from a file of Python
        return ""


def digest(texts: list[str]) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
