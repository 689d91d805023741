"""Operators are pytrees, and their products are taken in full precision."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static() -> Any:
    return field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, field))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False, repr=False)(cls))


def precise(function: Callable[..., T]) -> Callable[..., T]:
    """Trace `function` with full-precision matrix products, where a GPU would round them to TF32."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped
