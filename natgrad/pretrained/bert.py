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
    blocks = [
        {
            "query": weights.dense(f"{block}.attention.self.query"),
            "key": weights.dense(f"{block}.attention.self.key"),
            "value": weights.dense(f"{block}.attention.self.value"),
            "out": weights.dense(f"{block}.attention.output.dense"),
            "attention_norm": weights.norm(f"{block}.attention.output.LayerNorm"),
            **_mlp(weights, block),
        }
        for block in (f"encoder.layer.{i}" for i in range(files.config["num_hidden_layers"]))
    ]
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
    blocks = [
        {
            "query": weights.dense(f"{block}.attention.q_lin"),
            "key": weights.dense(f"{block}.attention.k_lin"),
            "value": weights.dense(f"{block}.attention.v_lin"),
            "out": weights.dense(f"{block}.attention.out_lin"),
            "attention_norm": weights.norm(f"{block}.sa_layer_norm"),
            "up": weights.dense(f"{block}.ffn.lin1"),
            "down": weights.dense(f"{block}.ffn.lin2"),
            "mlp_norm": weights.norm(f"{block}.output_layer_norm"),
        }
        for block in (f"transformer.layer.{i}" for i in range(config["n_layers"]))
    ]
    return layers, _embeddings(weights, first_position=0) | {"blocks": blocks}


def read_mpnet(files: ModelFiles) -> tuple[Layers, Any]:
    """Its positions are numbered from 2, and its attention has a bias for each distance."""
    files.config.require(relative_attention_num_buckets=32)
    layers, weights = _layers(files.config), files.weights("mpnet.")
    blocks = [
        {
            "query": weights.dense(f"{block}.attention.attn.q"),
            "key": weights.dense(f"{block}.attention.attn.k"),
            "value": weights.dense(f"{block}.attention.attn.v"),
            "out": weights.dense(f"{block}.attention.attn.o"),
            "attention_norm": weights.norm(f"{block}.attention.LayerNorm"),
            **_mlp(weights, block),
        }
        for block in (f"encoder.layer.{i}" for i in range(files.config["num_hidden_layers"]))
    ]
    distances = weights["encoder.relative_attention_bias.weight"]
    return layers, _embeddings(weights, first_position=2) | {"distances": distances, "blocks": blocks}


def _layers(config: Config) -> Layers:
    _require_plain_attention(config)
    activation, epsilon = config.get("hidden_act", "gelu"), config.get("layer_norm_eps", _EPSILON)
    return Layers(config["num_attention_heads"], activation, epsilon)


def _require_plain_attention(config: Config) -> None:
    config.require(position_embedding_type="absolute", is_decoder=False, is_causal=False, pruned_heads=None)


def _mlp(weights: Checkpoint, block: str) -> dict[str, Any]:
    return {
        "up": weights.dense(f"{block}.intermediate.dense"),
        "down": weights.dense(f"{block}.output.dense"),
        "mlp_norm": weights.norm(f"{block}.output.LayerNorm"),
    }


def _embeddings(weights: Checkpoint, first_position: int) -> dict[str, Any]:
    return {
        "words": weights["embeddings.word_embeddings.weight"],
        "positions": weights["embeddings.position_embeddings.weight"][first_position:],
        "norm": weights.norm("embeddings.LayerNorm"),
    }
