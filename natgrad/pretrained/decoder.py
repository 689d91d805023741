"""What all language models share: a stack of causal blocks, run on whole rows or one token at a time.

The blocks' parameters are stacked along a first axis, so a deep model compiles as fast as a shallow one.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Attend = Callable[
    [Array, Array, Array], Array
]  # queries, keys and values [B, T, heads, d] -> [B, T, heads·d]
FREE = -1  # in the tokens that `generate` is given: one that it is to choose


class Decoder(ABC):
    """`decoder(params, ids [B, T]) -> logits [B, T, words]`. A family of models gives the abstract methods.

    In place of the ids it takes a pair (ids, positions), for rows that hold several texts. Each text counts
    its positions from 0, and attends to itself alone.

    Attributes:
        stack: What the names of the blocks start with in a checkpoint.
    """

    stack: ClassVar[str]

    @abstractmethod
    def embed(self, params: Any, ids: Array, positions: Array) -> Array:
        """The input of the first block, [B, T, width]."""

    @abstractmethod
    def block(self, block: Any, x: Array, positions: Array, attend: Attend) -> Array:
        """One block, which calls `attend` once."""

    @abstractmethod
    def head(self, params: Any, x: Array) -> Array:
        """The logits, from the output of the last block."""

    @property
    @abstractmethod
    def context(self) -> int:
        """The most tokens that a text may have."""

    @abstractmethod
    def key_shape(self, params: Any) -> tuple[int, int]:
        """The number of heads that keys and values have, and the size of each."""

    def __call__(self, params: Any, inputs: Array | tuple[Array, Array]) -> Array:
        ids, positions = inputs if isinstance(inputs, tuple) else (inputs, None)
        self.require_fit(ids.shape[1])
        places = jnp.arange(ids.shape[1], dtype=jnp.int32)
        back = (places[:, None] - places[None])[None]  # from each query to each key
        if positions is None:
            positions, visible = places[None], back >= 0
        else:
            visible = (back >= 0) & (back <= positions[:, :, None])

        def attend(q: Array, k: Array, v: Array) -> Array:
            return _attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible)

        def one_block(x: Array, block: Any) -> tuple[Array, None]:
            return self.block(block, x, positions, attend), None

        return self.head(
            params, jax.lax.scan(one_block, self.embed(params, ids, positions), params["blocks"])[0]
        )

    def require_fit(self, length: int) -> None:
        if length > self.context:
            raise ValueError(
                f"A row has {length:,} tokens, but the model reads at most {self.context:,}. Split it."
            )


def _attention(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """softmax(QKᵀ/√d)·V for q [B, T, heads, d]. Heads share k and v [B, groups, S, d] in groups."""
    rows, length, heads, size = q.shape
    groups, keys = k.shape[1:3]
    q = (q / math.sqrt(size)).swapaxes(1, 2).reshape(rows, groups, -1, size)
    scores = jnp.einsum("bgqd,bgkd->bgqk", q, k).reshape(rows, heads, length, keys)
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)).reshape(rows, groups, -1, keys)
    mixed = jnp.einsum("bgqk,bgkd->bgqd", weights, v).reshape(rows, heads, length, size)
    return mixed.swapaxes(1, 2).reshape(rows, length, heads * size)


@functools.partial(jax.jit, static_argnames=("decoder", "greedy"))
def generate(decoder: Decoder, params: Any, given: Array, key: Array, *, greedy: bool = False) -> Array:
    """The tokens `given` [B, T], with each that is `FREE` drawn from the model, or its likeliest if `greedy`.

    The keys and values of earlier tokens are cached, so each token passes through the model once.
    """
    rows, length = given.shape
    depth = len(jax.tree.leaves(params["blocks"])[0])
    groups, size = decoder.key_shape(params)
    dtype = jax.tree.leaves(params)[0].dtype

    def one_token(t: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        ids, caches = state
        position, visible = t[None, None], (jnp.arange(length, dtype=jnp.int32) <= t)[None, None]

        def one_block(carry: tuple[Array, list[Array]], layer: tuple[Array, Any]) -> tuple[Any, None]:
            (x, caches), (i, block) = carry, layer
            caches = list(caches)

            def attend(q: Array, *keys_and_values: Array) -> Array:
                for side, new in enumerate(keys_and_values):
                    caches[side] = caches[side].at[i, :, :, t].set(new[:, 0])
                return _attention(q, caches[0][i], caches[1][i], visible)

            x = decoder.block(block, x, position, attend)
            return (x, caches), None

        x = decoder.embed(params, ids[:, t, None], position)
        (x, caches), _ = jax.lax.scan(one_block, (x, caches), (jnp.arange(depth), params["blocks"]))
        logits = decoder.head(params, x)[:, 0]
        chosen = logits.argmax(-1) if greedy else _draw(jax.random.fold_in(key, t), logits)
        return ids.at[:, t + 1].set(
            jnp.where(ids[:, t + 1] == FREE, chosen.astype(ids.dtype), ids[:, t + 1])
        ), caches

    caches = [jnp.zeros((depth, rows, groups, length, size), dtype)] * 2
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(length - 1), one_token, (given, caches))[0]


def _draw(key: Array, logits: Array) -> Array:
    """One word a row. Drawing a group of words and then a word of it takes 2√n random numbers, and not n."""
    rows, words = logits.shape
    side = math.isqrt(words - 1) + 1
    square = jnp.pad(logits, ((0, 0), (0, -words % side)), constant_values=-jnp.inf).reshape(rows, -1, side)
    first, second = jax.random.split(key)
    group = jax.random.categorical(first, jax.nn.logsumexp(square, -1))
    return group * side + jax.random.categorical(second, square[jnp.arange(rows), group])


def stacked(depth: int, read: Callable[[int], Mapping[str, Any]]) -> Any:
    """The blocks `read(i)` as one, whose arrays have a first axis of length `depth`."""
    return jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays)), *map(read, range(depth)))


def logits_of(params: Any, x: Array) -> Array:
    """The output layer, which is the embedding itself in a model that ties the two."""
    flat = x.reshape(-1, x.shape[-1])  # or XLA's CPU compiler takes the product again for the softmax
    logits = flat @ (params["lm_head"]["kernel"] if "lm_head" in params else params["words"].T)
    return logits.reshape(*x.shape[:-1], -1)
