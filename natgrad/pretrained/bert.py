"""The BERT family of text encoders: BERT, RoBERTa, XLM-RoBERTa, DistilBERT and MPNet."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.pretrained.hub import Checkpoint, Config, ModelFiles
from natgrad.pretrained.tokenizer import PADDING
from natgrad.pretrained.transformer import Layers

_MASKED = -1e9  # an attention score whose exponential is exactly 0
_MIN_NORM = 1e-12  # as in sentence-transformers: a zero vector stays zero
_EPSILON = 1e-12  # of the layer norms, where config.json gives none

# The layers of a block, and their names in each family's checkpoint.
_BERT_LAYERS = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_MPNET_LAYERS = _BERT_LAYERS | {
    "query": "attention.attn.q",
    "key": "attention.attn.k",
    "value": "attention.attn.v",
    "out": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}
_DISTILBERT_LAYERS = {
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "out": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    """(params, token ids [B, T] padded with −1) -> features [B, width]. `SentenceSettings` has the fields."""

    layers: Layers
    pooling: str
    unit_length: bool
    truncate_dim: int | None = None

    def __call__(self, params: Any, ids: jax.Array) -> jax.Array:
        length, present = ids.shape[1], ids != PADDING
        x = jnp.take(params["words"], jnp.maximum(ids, 0), axis=0) + params["positions"][None, :length]
        if "types" in params:
            x = x + jnp.broadcast_to(params["types"][0], x.shape)
        x = self.layers.norm(params["norm"], x)
        bias = jnp.where(present, 0, _MASKED).astype(x.dtype)[:, None, None, :]
        if "distances" in params:
            bias = bias + params["distances"][_distance_buckets(length)].transpose(2, 0, 1)[None]
        for block in params["blocks"]:
            x = self.layers.block(block, x, bias, pre_norm=False)
        return self._pooled(x, present)

    def _pooled(self, tokens: jax.Array, present: jax.Array) -> jax.Array:
        if self.pooling == "cls":
            x = tokens[:, 0]
        else:
            counted = present.astype(tokens.dtype)[..., None]
            x = (tokens * counted).sum(1) / jnp.maximum(counted.sum(1), 1)
        if self.unit_length:
            x = x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(1, keepdims=True), _MIN_NORM**2))
        return x[:, : self.truncate_dim]


def _distance_buckets(length: int) -> np.ndarray:
    """MPNet's bucket of each (query, key): 16 each way, exact below 8 tokens and then two an octave."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    far = 8 + np.floor(2 * np.log2(np.maximum(abs(ahead), 8) / 8)).astype(int)
    return 16 * (ahead > 0) + np.where(abs(ahead) < 8, abs(ahead), np.minimum(far, 15))


def read_bert(files: ModelFiles, prefix: str = "bert.", first_position: int = 0) -> tuple[Layers, Any]:
    """The layers' settings and the parameters, as each reader of this family gives them."""
    layers, weights = _layers(files.config), files.weights(prefix)
    blocks = _blocks(weights, _BERT_LAYERS, "encoder.layer", files.config["num_hidden_layers"])
    types = weights["embeddings.token_type_embeddings.weight"]
    return layers, _embeddings(weights, first_position) | {"types": types, "blocks": blocks}


def read_roberta(files: ModelFiles) -> tuple[Layers, Any]:
    """BERT, with positions that are numbered from one past the padding token's id."""
    return read_bert(files, "roberta.", files.config.get("pad_token_id", 1) + 1)


def read_distilbert(files: ModelFiles) -> tuple[Layers, Any]:
    """BERT without token types, under other names."""
    config = files.config
    _require_plain_attention(config)
    layers = Layers(config["n_heads"], config.get("activation", "gelu"), _EPSILON)
    weights = files.weights("distilbert.")
    blocks = _blocks(weights, _DISTILBERT_LAYERS, "transformer.layer", config["n_layers"])
    return layers, _embeddings(weights, first_position=0) | {"blocks": blocks}


def read_mpnet(files: ModelFiles) -> tuple[Layers, Any]:
    """Its positions are numbered from 2, and its attention has a bias for each distance."""
    files.config.require(relative_attention_num_buckets=32)
    layers, weights = _layers(files.config), files.weights("mpnet.")
    blocks = _blocks(weights, _MPNET_LAYERS, "encoder.layer", files.config["num_hidden_layers"])
    distances = weights["encoder.relative_attention_bias.weight"]
    return layers, _embeddings(weights, first_position=2) | {"distances": distances, "blocks": blocks}


def _layers(config: Config) -> Layers:
    _require_plain_attention(config)
    activation, epsilon = config.get("hidden_act", "gelu"), config.get("layer_norm_eps", _EPSILON)
    return Layers(config["num_attention_heads"], activation, epsilon)


def _require_plain_attention(config: Config) -> None:
    config.require(position_embedding_type="absolute", is_decoder=False, is_causal=False, pruned_heads=None)


def _blocks(weights: Checkpoint, layers: dict[str, str], stack: str, count: int) -> list[dict[str, Any]]:
    def read(role: str, name: str) -> dict[str, np.ndarray]:
        return weights.norm(name) if role.endswith("_norm") else weights.dense(name)

    return [{role: read(role, f"{stack}.{i}.{name}") for role, name in layers.items()} for i in range(count)]


def _embeddings(weights: Checkpoint, first_position: int) -> dict[str, Any]:
    return {
        "words": weights["embeddings.word_embeddings.weight"],
        "positions": weights["embeddings.position_embeddings.weight"][first_position:],
        "norm": weights.norm("embeddings.LayerNorm"),
    }
