"""GPT-2 from a Hugging Face checkpoint, cut into a frozen bottom and a top that is trained."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax.traverse_util import unflatten_dict
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

Weights = dict[str, Any]  # by layer: wte, wpe, h_0, h_1, ..., ln_f

_MLP = ("ln_2", "mlp_c_fc", "mlp_c_proj")
_ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


class Block(nn.Module):
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rows, length, width = x.shape
        qkv = nn.Dense(3 * width, name="attn_c_attn")(nn.LayerNorm(self.epsilon, name="ln_1")(x))
        query, key, value = jnp.unstack(qkv.reshape(rows, length, 3, self.heads, -1), axis=2)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(width, name="attn_c_proj")(mixed.reshape(x.shape))
        hidden = nn.Dense(4 * width, name="mlp_c_fc")(nn.LayerNorm(self.epsilon, name="ln_2")(x))
        return x + nn.Dense(width, name="mlp_c_proj")(nn.gelu(hidden))


@dataclass(frozen=True)
class GPT2:
    """The logits of token ids [B, T] are `top(params, bottom(frozen, ids), frozen)`.

    `params` and `frozen` share out the layers. The output layer is tied to the embedding.
    """

    depth: int
    heads: int
    epsilon: float

    def split(self, weights: Weights, blocks: int | None, mlps: bool) -> tuple[Weights, Weights]:
        """`params`, the top `blocks` blocks and the last norm, and `frozen`. None freezes nothing.

        Without `mlps`, only the attention half of those blocks is in `params`.
        """
        if blocks is None:
            return weights, {}
        if not 1 <= blocks <= self.depth:
            raise ValueError(f"--blocks must be from 1 to {self.depth}, or None for the whole model.")
        frozen, fixed = dict(weights), {}
        params = {"ln_f": frozen.pop("ln_f")}
        for name in (f"h_{i}" for i in range(self.depth - blocks, self.depth)):
            params[name] = dict(frozen.pop(name))
            fixed[name] = {} if mlps else {layer: params[name].pop(layer) for layer in _MLP}
        return params, frozen | {"mlps": fixed}

    @partial(jax.jit, static_argnums=0)
    def bottom(self, layers: Weights, x: jax.Array) -> jax.Array:
        """Apply whichever of the embeddings and the blocks `layers` holds."""
        if "wte" in layers:
            x = jnp.take(layers["wte"], x, axis=0) + layers["wpe"][None, : x.shape[1]]
        for name in (f"h_{i}" for i in range(self.depth)):
            if name in layers:
                x = Block(self.heads, self.epsilon).apply({"params": layers[name]}, x)
        return x

    def top(self, params: Weights, x: jax.Array, frozen: Weights) -> jax.Array:
        blocks = {name: params[name] | mlp for name, mlp in frozen.get("mlps", {}).items()}
        x = nn.LayerNorm(self.epsilon).apply({"params": params["ln_f"]}, self.bottom(params | blocks, x))
        if "rounded" in frozen:
            return _rounded_logits(x, *frozen["rounded"])
        return x @ (frozen | params)["wte"].T


def with_rounded_output(frozen: Weights) -> Weights:
    """`frozen` with its output layer in bfloat16, whose products take half the time on a recent CPU.

    The softmax ignores the mean embedding. It is large, so it is taken out before rounding.
    """
    if "wte" not in frozen:
        return frozen
    words = (frozen["wte"] - frozen["wte"].mean(0, keepdims=True)).astype(jnp.bfloat16)
    return frozen | {"rounded": (words, words.T)}


def _inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """a·bᵀ from bfloat16 operands, summed in float32."""
    a, b, last_axes = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), ((a.ndim - 1,), (b.ndim - 1,))
    return jax.lax.dot_general(a, b, (last_axes, ((), ())), preferred_element_type=jnp.float32)


@jax.custom_vjp
def _rounded_logits(x: jax.Array, words: jax.Array, transposed: jax.Array) -> jax.Array:
    """x·wordsᵀ. Each pass has the matrix in its own layout, or XLA would transpose it at every step."""
    return _inner(x, words)


def _rounded_backward(transposed: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None, None]:
    """The barrier keeps the large matrix on the left, where a CPU takes half the time."""
    columns = _inner(transposed, cotangent.reshape(-1, cotangent.shape[-1]))
    return jax.lax.optimization_barrier(columns).T.reshape(*cotangent.shape[:-1], -1), None, None


_rounded_logits.defvjp(lambda x, words, transposed: (_inner(x, words), transposed), _rounded_backward)


def find(name: str) -> Path:
    """The folder `name`, or else that of the hub's model `name`, which is downloaded on first use."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def tokenize(folder: Path, text: str) -> np.ndarray:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return np.array(tokenizer.compile().encode(text).ids, np.int32)


def load(folder: Path) -> tuple[GPT2, Weights]:
    config = json.loads((folder / "config.json").read_bytes())
    for option, value in _ARCHITECTURE.items():
        if config.get(option, value) != value:
            raise ValueError(f"--model must have {option} = {value!r}, and it has {config[option]!r}.")
    leaves = {}
    for name, value in load_file(folder / "model.safetensors").items():
        *path, leaf = name.removeprefix("transformer.").split(".")
        if path[2:] == ["attn"] or path == ["lm_head"]:  # the causal mask; a copy of the embedding
            continue
        if path[0] == "h":
            path = [f"h_{path[1]}", "_".join(path[2:])]
        if path[0] not in ("wte", "wpe"):
            path.append("bias" if leaf == "bias" else "kernel" if value.ndim == 2 else "scale")
        leaves[tuple(path)] = jnp.asarray(value, jnp.float32)
    return GPT2(config["n_layer"], config["n_head"], config["layer_norm_epsilon"]), unflatten_dict(leaves)
