"""The GPT-2 family of language models."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from natgrad.pretrained.decoder import Attend, Decoder, logits_of, stacked
from natgrad.pretrained.hub import Config, ModelFiles
from natgrad.pretrained.transformer import ACTIVATIONS, Layers, dense

_NORMS = ("ln_1", "ln_2")
_DENSE = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


@dataclasses.dataclass(frozen=True)
class GPT2(Decoder):
    """Learned positions, layer norms, and one matrix for the queries, keys and values."""

    layers: Layers
    positions: int
    stack = "transformer.h"

    @property
    def context(self) -> int:
        return self.positions

    def key_shape(self, params: Any) -> tuple[int, int]:
        return self.layers.heads, params["words"].shape[1] // self.layers.heads

    def embed(self, params: Any, ids: Array, positions: Array) -> Array:
        return jnp.take(params["words"], ids, axis=0) + jnp.take(params["positions"], positions, axis=0)

    def block(self, block: Any, x: Array, positions: Array, attend: Attend) -> Array:
        norm, activation = self.layers.norm, ACTIVATIONS[self.layers.activation]
        fused = dense(block["attn.c_attn"], norm(block["ln_1"], x))
        q, k, v = (part.reshape(*x.shape[:2], self.layers.heads, -1) for part in jnp.split(fused, 3, -1))
        x = x + dense(block["attn.c_proj"], attend(q, k, v))
        return x + dense(block["mlp.c_proj"], activation(dense(block["mlp.c_fc"], norm(block["ln_2"], x))))

    def head(self, params: Any, x: Array) -> Array:
        return logits_of(params, self.layers.norm(params["norm"], x))


def gpt2_size(config: Config) -> int:
    """About how many parameters the model has."""
    width = config["n_embd"]
    block = 4 * width**2 + 2 * width * (config.get("n_inner") or 4 * width)
    return config["n_layer"] * block + width * config["vocab_size"] * (
        2 - config.get("tie_word_embeddings", True)
    )


def read_gpt2(files: ModelFiles) -> tuple[Decoder, Any]:
    """The model and its parameters."""
    config = files.config
    config.require(
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
        pruned_heads=None,
    )
    activation, epsilon = (
        config.get("activation_function", "gelu_new"),
        config.get("layer_norm_epsilon", 1e-5),
    )
    layers, weights = Layers(config["n_head"], activation, epsilon), files.weights("transformer.")

    def block(i: int) -> dict[str, Any]:
        norms = {name: weights.norm(f"h.{i}.{name}") for name in _NORMS}
        return norms | {  # GPT-2 stores its kernels as [in, out] already
            name: {"kernel": weights[f"h.{i}.{name}.weight"], "bias": weights[f"h.{i}.{name}.bias"]}
            for name in _DENSE
        }

    params = {
        "words": weights["wte.weight"],
        "positions": weights["wpe.weight"],
        "blocks": stacked(config["n_layer"], block),
        "norm": weights.norm("ln_f"),
    }
    if not config.get("tie_word_embeddings", True):
        params["lm_head"] = weights.dense("lm_head")
    return GPT2(layers, len(params["positions"])), params
