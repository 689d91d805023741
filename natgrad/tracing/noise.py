"""Random keys that can be split by row, and functions with their randomness taken out."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.checks import PyTree, is_key
from natgrad.tracing.interpreter import Interpreter, equations, shape_of

_QUIET = 0.4  # what every uniform draw becomes: dropout at a rate of up to 0.6 then keeps every unit


def raw_key_shapes(jaxpr: Any) -> set[tuple[int, ...]]:
    """The shapes of the uint32 arrays that a jaxpr reads as keys."""
    return {shape_of(eqn.invars[0]) for eqn in equations(jaxpr) if eqn.primitive.name == "random_wrap"}


def key_for_row(key: Array, row: Array) -> Array:
    """One key, typed or raw and of any generator, with `row` folded in.

    The result is of Threefry, the only generator whose draws are the same with and without `vmap`.
    """
    words = jax.random.key_data(key) if is_key(key) else key
    folded = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    for word in (*words[2:], row):
        folded = jax.random.fold_in(folded, word)
    return folded


def signs_for_rows(key: Array, rows: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Random signs `[rows, *shape]`, each a hash of the key, its row's number and its place in the row.

    Threefry would take about a second to compile on a CPU, and signs need only be uncorrelated.
    """

    def mixed(x: Array) -> Array:
        """The last step of MurmurHash3, in which every bit of x changes every bit of the result."""
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> shift)) * jnp.uint32(factor)
        return x ^ (x >> 16)

    seed = jnp.uint32(0)
    for word in jax.random.key_data(key):
        seed = mixed(seed + word + jnp.uint32(1))
    seeds = mixed(seed ^ mixed(rows.astype(jnp.uint32)))
    places = mixed(jnp.arange(math.prod(shape), dtype=jnp.uint32))
    bits = mixed(seeds[:, None] + places[None]).reshape(len(rows), *shape)
    return jnp.where(bits >> 31 == 1, 1, -1).astype(dtype)


def folded(keys: Array, row: Array) -> Array:
    """An array of keys with `row` folded into each. Raw keys stay raw, at their length."""
    if is_key(keys):
        return jax.vmap(key_for_row, (0, None))(keys.ravel(), row).reshape(keys.shape)
    each = jax.vmap(key_for_row, (0, None))(keys.reshape(-1, keys.shape[-1]), row)
    return jnp.tile(jax.random.key_data(each), (1, keys.shape[-1] // 2)).reshape(keys.shape)


def without_noise(function: Callable[..., Array], *args: PyTree) -> Array | None:
    """`function(*args)` with every random draw a constant, or None if some draw cannot be replaced."""

    def constant(key: Array, params: dict[str, Any]) -> Array:
        width = params["bit_width"]
        return jnp.full(key.shape + params["shape"], int(_QUIET * 2**width), f"uint{width}")

    quiet = jax.make_jaxpr(lambda *x: Interpreter(rules={"random_bits": constant}).call(function, *x))(*args)
    if any(eqn.primitive.name == "random_bits" for eqn in equations(quiet)):
        return None
    return Interpreter()(quiet, jax.tree.leaves(args))[0]
