"""The transformer block that all encoders share, and the layers that language models share with them.

A block's parameters are the dense layers `query`, `key`, `value`, `out`, `up` and `down`, the layer norms
`attention_norm` and `mlp_norm`, and in some families the vectors `attention_scale` and `mlp_scale`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def dense(layer: Any, x: jax.Array) -> jax.Array:
    """x·kernel + bias."""
    y = x @ layer["kernel"]
    return y + jnp.broadcast_to(layer["bias"], y.shape) if "bias" in layer else y


@dataclasses.dataclass(frozen=True)
class Layers:
    """A model's layers, as functions of their parameters and of tokens [B, T, width]."""

    heads: int
    activation: str
    epsilon: float

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(
                f"its activation is {self.activation!r}, not one of {', '.join(ACTIVATIONS)}. "
                "Choose another model"
            )

    def block(self, block: Any, x: jax.Array, bias: jax.Array | float = 0.0, *, pre_norm: bool) -> jax.Array:
        """Attention and then the MLP, each as x + scale·f(norm(x)) if `pre_norm`, or else norm(x + f(x))."""
        for name, f in (("attention", functools.partial(self.attention, bias=bias)), ("mlp", self.mlp)):
            norm = functools.partial(self.norm, block[f"{name}_norm"])
            if pre_norm:
                x = x + jnp.broadcast_to(block.get(f"{name}_scale", 1), x.shape) * f(block, norm(x))
            else:
                x = norm(x + f(block, x))
        return x

    def norm(self, layer: Any, x: jax.Array) -> jax.Array:
        """(x − mean) / √(variance + ε) · scale + bias, over the last axis."""
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * jnp.broadcast_to(layer["scale"], x.shape) + jnp.broadcast_to(layer["bias"], x.shape)

    def attention(self, block: Any, x: jax.Array, bias: jax.Array | float) -> jax.Array:
        """softmax(QKᵀ/√d + bias)·V in each head, then the output layer. `bias` is [B, heads, T, T]."""
        q, k, v = (
            dense(block[name], x).reshape(*x.shape[:2], self.heads, -1) for name in ("query", "key", "value")
        )
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias)
        return dense(block["out"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*x.shape[:2], -1))

    def mlp(self, block: Any, x: jax.Array) -> jax.Array:
        """Two dense layers with the activation between them."""
        return dense(block["down"], ACTIVATIONS[self.activation](dense(block["up"], x)))
