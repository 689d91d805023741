"""The Llama family of language models: Llama, SmolLM2, Qwen2 and Qwen3."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from natgrad.pretrained.decoder import Attend, Decoder, logits_of, stacked
from natgrad.pretrained.hub import Config, ModelFiles
from natgrad.pretrained.rotary import Rotary, read_rotary
from natgrad.pretrained.transformer import ACTIVATIONS, dense

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


@dataclasses.dataclass(frozen=True)
class Llama(Decoder):
    """Rotary positions, RMS norms, a gated MLP, and heads of queries that share keys and values in groups."""

    head_size: int
    epsilon: float
    rotary: Rotary
    stack = "model.layers"

    @property
    def context(self) -> int:
        return self.rotary.context

    def key_shape(self, params: Any) -> tuple[int, int]:
        return params["blocks"]["self_attn.k_proj"]["kernel"].shape[-1] // self.head_size, self.head_size

    def embed(self, params: Any, ids: Array, positions: Array) -> Array:
        return jnp.take(params["words"], ids, axis=0)

    def block(self, block: Any, x: Array, positions: Array, attend: Attend) -> Array:
        h = self._norm(block["input_layernorm"], x)
        q, k, v = (dense(block[name], h).reshape(*x.shape[:2], -1, self.head_size) for name in _QKV)
        if "self_attn.q_norm" in block:
            q, k = self._norm(block["self_attn.q_norm"], q), self._norm(block["self_attn.k_norm"], k)
        x = x + dense(
            block["self_attn.o_proj"], attend(self.rotary(q, positions), self.rotary(k, positions), v)
        )
        h = self._norm(block["post_attention_layernorm"], x)
        gate, up, down = (block[name] for name in _MLP)
        return x + dense(down, ACTIVATIONS["silu"](dense(gate, h)) * dense(up, h))

    def head(self, params: Any, x: Array) -> Array:
        return logits_of(params, self._norm(params["norm"], x))

    def _norm(self, scale: Array, x: Array) -> Array:
        """x / √(mean x² + ε) · scale, over the last axis."""
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * jnp.broadcast_to(scale, x.shape)


def llama_size(config: Config) -> int:
    """About how many parameters the model has."""
    width, (queries, keys) = config["hidden_size"], _attention_widths(config)
    block = width * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    tables = 2 - bool(config.get("tie_word_embeddings"))
    return config["num_hidden_layers"] * block + tables * width * config["vocab_size"]


def _head_size(config: Config) -> int:
    shared = config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim") or (128 if config["model_type"] == "qwen3" else shared)


def _attention_widths(config: Config) -> tuple[int, int]:
    """Those of the queries, and of the keys."""
    heads = config["num_attention_heads"]
    return heads * _head_size(config), (config.get("num_key_value_heads") or heads) * _head_size(config)


def read_llama(files: ModelFiles) -> tuple[Decoder, Any]:
    """The model and its parameters. Qwen2 adds biases to queries, keys and values, and Qwen3 norms two."""
    config, family = files.config, files.config["model_type"]
    depth = config["num_hidden_layers"]
    config.require(
        hidden_act="silu",
        use_sliding_window=False,
        layer_types=["full_attention"] * depth,
        rope_interleaved=False,
        is_causal=True,
    )
    size = _head_size(config)
    model = Llama(size, config.get("rms_norm_eps", 1e-6), read_rotary(config, size))

    attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
    biases = dict.fromkeys(_QKV, attention_bias or family == "qwen2") | {"self_attn.o_proj": attention_bias}
    biases |= dict.fromkeys(_MLP, family == "llama" and bool(config.get("mlp_bias")))
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["self_attn.q_norm", "self_attn.k_norm"] * (family == "qwen3")
    weights = files.weights("model.")

    def block(i: int) -> dict[str, Any]:
        layers = {name: weights.dense(f"layers.{i}.{name}", bias=bias) for name, bias in biases.items()}
        return layers | {name: weights[f"layers.{i}.{name}.weight"] for name in norms}

    params = {
        "words": weights["embed_tokens.weight"],
        "blocks": stacked(depth, block),
        "norm": weights["norm.weight"],
    }
    if not config.get("tie_word_embeddings", False):
        params["lm_head"] = weights.dense("lm_head")
    if tuple(params["blocks"][name]["kernel"].shape[-1] for name in _QKV[:2]) != _attention_widths(config):
        raise ValueError("its weights do not have the heads that config.json gives. Get the model again")
    return model, params
