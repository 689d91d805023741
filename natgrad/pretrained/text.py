"""BERT and its kin: text -> token ids -> one vector."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.pretrained.model_files import ModelFiles
from natgrad.pretrained.transformer import Layers

PADDING = -1  # no token's id, so the ids alone say where a text ends
_MASKED = -1e9  # an attention score whose exponential is exactly 0
_MIN_NORM = 1e-12  # as in sentence-transformers: a zero vector stays zero

_BERT = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_ATTENTION = {"query": "q", "key": "k", "value": "v"}
_MPNET = _BERT | {ours: f"attention.attn.{letter}" for ours, letter in _ATTENTION.items()}
_MPNET |= {"out": "attention.attn.o", "attention_norm": "attention.LayerNorm"}
_DISTILBERT = {ours: f"attention.{letter}_lin" for ours, letter in _ATTENTION.items()}
_DISTILBERT |= {"out": "attention.out_lin", "attention_norm": "sa_layer_norm"}
_DISTILBERT |= {"up": "ffn.lin1", "down": "ffn.lin2", "mlp_norm": "output_layer_norm"}
_DISTILBERT_OPTIONS = {"n_heads": "num_attention_heads", "n_layers": "num_hidden_layers"}
_DISTILBERT_OPTIONS |= {"activation": "hidden_act"}
FAMILIES = {"bert": _BERT, "distilbert": _DISTILBERT, "roberta": _BERT, "xlm-roberta": _BERT, "mpnet": _MPNET}
_POOLING = {"mean_tokens": "mean", "cls_token": "cls"}


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    """(params, token ids [B, T] padded with −1) -> features [B, width]."""

    layers: Layers
    pooling: str
    unit_length: bool

    def __call__(self, params: Any, ids: jax.Array) -> jax.Array:
        layers, length, present = self.layers, ids.shape[1], ids != PADDING
        x = jnp.take(params["words"], jnp.maximum(ids, 0), axis=0) + params["positions"][None, :length]
        if "types" in params:
            x = x + jnp.broadcast_to(params["types"][0], x.shape)
        x = layers.norm(params["norm"], x)
        bias = jnp.where(present, 0, _MASKED).astype(x.dtype)[:, None, None, :]
        if "distances" in params:
            bias = bias + params["distances"][_distance_buckets(length)].transpose(2, 0, 1)[None]
        for block in params["blocks"]:
            x = layers.norm(block["attention_norm"], x + layers.attention(block, x, bias))
            x = layers.norm(block["mlp_norm"], x + layers.mlp(block, x))
        if self.pooling == "cls":
            x = x[:, 0]
        else:
            counted = present.astype(x.dtype)[..., None]
            x = (x * counted).sum(1) / jnp.maximum(counted.sum(1), 1)
        if self.unit_length:
            x = x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(1, keepdims=True), _MIN_NORM**2))
        return x


def _distance_buckets(length: int) -> np.ndarray:
    """MPNet's bucket of each (query, key): 16 each way, exact below 8 tokens and then two an octave."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    far = 8 + np.floor(2 * np.log2(np.maximum(abs(ahead), 8) / 8)).astype(int)
    return 16 * (ahead > 0) + np.where(abs(ahead) < 8, abs(ahead), np.minimum(far, 15))


class Tokenizer:
    """Texts [n] -> token ids int32 [n, longest], padded with −1."""

    def __init__(self, files: ModelFiles, params: Any, max_tokens: int | None) -> None:
        import tokenizers

        options, positions = files.json("sentence_bert_config.json", {}), len(params["positions"])
        self.limit = max_tokens or min(options.get("max_seq_length") or positions, positions)
        self.asked, self.lower = max_tokens is not None, options.get("do_lower_case", False)
        path = files.path("tokenizer.json")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
            tokenizer.padding = tokenizer.truncation = None
            whole = tokenizer.compile()
        except ValueError as error:
            raise ValueError(f"tokenizer.json cannot be read ({error}). Get it again") from None
        if not (markers := len(whole.encode("").ids)) < self.limit <= positions:
            raise ValueError(f"--max-tokens must be from {markers + 1} to {positions}, not {self.limit}")
        if (tokens := whole.get_vocab_size()) > len(params["words"]):
            raise ValueError(f"its tokenizer has {tokens} tokens, and its weights {len(params['words'])}")
        tokenizer.truncation = tokenizers.Truncation(self.limit)
        self.tokenizer, self.description = tokenizer.compile(), tokenizer.to_str()

    def __call__(self, texts: np.ndarray) -> np.ndarray:
        encoded = self.tokenizer.encode_batch(
            [str(text).lower() if self.lower else str(text) for text in texts]
        )
        lengths = np.array([len(text) for text in encoded])
        if not self.asked and (cut := np.sum(lengths == self.limit)):
            warnings.warn(
                f"{cut} text(s) reach the limit of {self.limit} tokens, and end there.", stacklevel=3
            )
        ids = np.full((len(texts), lengths.max(initial=1)), PADDING, np.int32)
        for row, text in zip(ids, encoded, strict=True):
            row[: len(text)] = text.ids
        return ids


def load_text(files: ModelFiles) -> tuple[TextEncoder, Any]:
    """The encoder and its parameters."""
    files.require("position_embedding_type", "absolute")
    files.require("is_decoder", False)
    config = {_DISTILBERT_OPTIONS.get(name, name): value for name, value in files.config.items()}
    family = config["model_type"]
    layers = Layers(
        config["num_attention_heads"], config.get("hidden_act", "gelu"), config.get("layer_norm_eps", 1e-12)
    )
    encoder = TextEncoder(layers, *_pooling(files))

    weights, stack = files.weights(), "transformer" if family == "distilbert" else "encoder"
    # RoBERTa and MPNet number the positions from one past the padding token's id.
    first = 0 if family in ("bert", "distilbert") else config.get("pad_token_id", 1) + 1
    params = {
        "words": weights["embeddings.word_embeddings.weight"],
        "positions": weights["embeddings.position_embeddings.weight"][first:],
        "norm": weights.norm("embeddings.LayerNorm"),
        "blocks": [
            weights.block(f"{stack}.layer.{i}.", FAMILIES[family]) for i in range(config["num_hidden_layers"])
        ],
    }
    if family == "mpnet":
        params["distances"] = weights["encoder.relative_attention_bias.weight"]
    elif family != "distilbert":
        params["types"] = weights["embeddings.token_type_embeddings.weight"]
    return encoder, params


def _pooling(files: ModelFiles) -> tuple[str, bool]:
    """How tokens become one vector, and whether it has unit length: as sentence-transformers saved it."""
    modules = {entry["type"].rpartition(".")[2]: entry["path"] for entry in files.json("modules.json", [])}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"modules.json asks for a module {min(others)}, which is not supported")
    modes = ["mean"]
    if "Pooling" in modules:
        options = files.json(f"{modules['Pooling']}/config.json")
        flags = [name for name, on in options.items() if name.startswith("pooling_mode_") and on]
        names = np.atleast_1d(options.get("pooling_mode", flags)).tolist()
        modes = [_POOLING.get(mode, mode) for mode in (name.removeprefix("pooling_mode_") for name in names)]
    if modes not in (["mean"], ["cls"]):
        raise ValueError(f"it pools tokens by {modes}, and only mean and cls are supported")
    return modes[0], "Normalize" in modules
