"""One rule for bad values: raise where they are concrete, and give NaN where a trace hides them."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
Scalar = float | jax.Array


class NotFiniteError(ValueError):
    """A value overflowed or is NaN, as when training has diverged."""


class NotFinite(str):
    """The message of a fault that `guard` raises as a `NotFiniteError`."""


def known(flag: Any) -> bool | None:
    """The truth of a scalar, or None while it is traced."""
    return None if isinstance(flag, jax.core.Tracer) else bool(flag)


def guard(value: PyTree, faults: Mapping[str, Any]) -> PyTree:
    """`value`, unless a fault holds. `faults` maps each error message to a boolean scalar."""
    for message, flag in faults.items():
        if known(flag):
            raise (NotFiniteError if isinstance(message, NotFinite) else ValueError)(message)
    hidden = [flag for flag in faults.values() if known(flag) is None]
    if not hidden:
        return value
    poison = jnp.where(jnp.stack(hidden).any(), jnp.nan, 1.0)  # a factor, so that it reaches gradients too
    return jax.tree.map(lambda x: x * poison.astype(x.dtype), value)


@jax.jit
def all_finite(tree: PyTree) -> jax.Array:
    leaves = [x for x in jax.tree.leaves(tree) if is_float(x)]
    return jnp.array([jnp.isfinite(x).all() for x in leaves], bool).all()


def is_float(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.floating)


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed random key, or an array of them."""
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def promoted(*dtypes: Any) -> Any:
    """The narrowest type that holds float32 and all of `dtypes`."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *dtypes)


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_scalar(name: str, value: Any, *, positive: bool = False) -> None:
    """Refuse anything but a finite number that is at least zero. A traced scalar passes."""
    if np.ndim(value) == 0 and (
        isinstance(value, jax.core.Tracer)
        or (0 <= float(value) < np.inf and not (positive and float(value) == 0))
    ):
        return
    error = NotFiniteError if np.ndim(value) == 0 and not np.isfinite(float(value)) else ValueError
    raise error(f"{name} must be a finite number {'above' if positive else 'of at least'} 0; got {value}.")


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")
