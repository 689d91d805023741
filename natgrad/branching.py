"""A branch that still saves its work under `vmap`, where `lax.cond` would run both sides."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def when(due: Array, change: Callable[[Any], Any], value: Any) -> Any:
    """`change(value)` if `due`, else `value`. Under `vmap` it runs only if some lane is due."""

    def changed(old: Any) -> Any:
        return jax.tree.map(lambda x, y: jnp.where(due, x, y), change(old), old)

    return jax.lax.cond(_in_any_lane(due), changed, lambda same: same, value)


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: Array) -> Array:
    return flag


@_in_any_lane.def_vmap
def _over_lanes(size: int, batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_lane(flags.any()), False
