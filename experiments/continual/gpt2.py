"""GPT-2 as an ordinary Flax model, with the weights of a Hugging Face checkpoint."""

import json
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer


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


class GPT2(nn.Module):
    """Token ids [B, T] to logits [B, T, words]. The output layer is tied to the embedding."""

    words: int
    positions: int
    width: int
    depth: int
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        words = nn.Embed(self.words, self.width, name="wte")
        x = words(ids) + nn.Embed(self.positions, self.width, name="wpe")(jnp.arange(ids.shape[1]))
        for i in range(self.depth):
            x = Block(self.heads, self.epsilon, name=f"h_{i}")(x)
        return words.attend(nn.LayerNorm(self.epsilon, name="ln_f")(x))


def load(repository: str) -> tuple[GPT2, Any, Tokenizer]:
    """The model, its variables and its tokenizer, downloaded on first use."""
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    fields = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "layer_norm_epsilon")
    leaves = {}
    for name, value in load_file(hf_hub_download(repository, "model.safetensors")).items():
        *path, leaf = name.removeprefix("transformer.").split(".")
        if path[2:] == ["attn"] or path == ["lm_head"]:  # the causal mask; a copy of the embedding
            continue
        if path[0] == "h":
            path = [f"h_{path[1]}", "_".join(path[2:])]
        if leaf == "weight":
            leaf = "embedding" if path[0] in ("wte", "wpe") else "kernel" if value.ndim == 2 else "scale"
        leaves["params", *path, leaf] = jnp.asarray(value)
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    return GPT2(*(config[field] for field in fields)), unflatten_dict(leaves), tokenizer
