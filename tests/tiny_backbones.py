"""Tiny random models, written as Hugging Face's libraries write them, and their definitions in NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file
from scipy import special

WIDTH, HEADS = 8, 2
WORDS = ["[UNK]", "[CLS]", "[SEP]", "a", "cat", "dog", "sat", "ran"]
TEXTS = ["a cat", "a dog sat " * 5, "", "ran zebra", "cat " * 8]
# A block's query, key, value, output, first norm, two dense layers and second norm.
_BERT = "attention.self.query attention.self.key attention.self.value attention.output.dense"
_VIT = _BERT.replace("self", "attention")
_BERT_REST = "intermediate.dense output.dense output.LayerNorm"
BLOCKS = {
    "bert": f"{_BERT} attention.output.LayerNorm {_BERT_REST}",
    "roberta": f"{_BERT} attention.output.LayerNorm {_BERT_REST}",
    "mpnet": f"{' '.join(f'attention.attn.{x}' for x in 'qkvo')} attention.LayerNorm {_BERT_REST}",
    "distilbert": "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm",
    "vit": f"{_VIT} layernorm_before intermediate.dense output.dense layernorm_after",
    "dinov2": f"{_VIT} norm1 mlp.fc1 mlp.fc2 norm2",
}


def block_names(family):
    stack = "transformer" if family == "distilbert" else "encoder"
    return [f"{stack}.layer.0.{name}" for name in BLOCKS[family].split()]


def write_json(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def write_backbone(folder, family="bert", *, seed=0, prefix="", positions=22, words=8, **config):
    """Write a model of one block, and return its weights. Text models know `WORDS`; images become 8 × 8."""
    image, shapes = family in ("vit", "dinov2"), {}
    for name in [*block_names(family), "layernorm" if image else "embeddings.LayerNorm"]:
        shapes[f"{name}.weight"] = (WIDTH,) if "norm" in name.lower() else (WIDTH, WIDTH)
        shapes[f"{name}.bias"] = (WIDTH,)
    if image:
        shapes |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 5, WIDTH)}
        shapes["embeddings.patch_embeddings.projection.weight"] = (WIDTH, 3, 4, 4)
        shapes["embeddings.patch_embeddings.projection.bias"] = (WIDTH,)
        shapes |= {f"encoder.layer.0.layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2) if family == "dinov2"}
        moments = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
        processor = {"image_processor_type": "ViTImageProcessor", "size": 8}
        write_json(folder, "preprocessor_config.json", processor | moments)
    else:
        for name, rows in {"word": words, "position": positions, "token_type": 2}.items():
            shapes[f"embeddings.{name}_embeddings.weight"] = (rows, WIDTH)
        shapes["encoder.relative_attention_bias.weight"] = (32, HEADS)
        write_json(folder, "tokenizer.json", TOKENIZER)
    sizes = {"num_attention_heads": HEADS, "num_hidden_layers": 1, "patch_size": 4}
    sizes = {"n_heads": HEADS, "n_layers": 1} if family == "distilbert" else sizes
    write_json(folder, "config.json", {"model_type": family, **sizes, **config})
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file({prefix + name: value for name, value in weights.items()}, folder / "model.safetensors")
    return weights


TOKENIZER = dict.fromkeys(["truncation", "padding", "normalizer", "decoder"]) | {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
}


def as_sentence_transformer(folder, pooling, *later):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in later}
    write_json(folder, "modules.json", [{"type": f"models.{k}", "path": path} for k, path in kinds.items()])
    write_json(folder, "1_Pooling/config.json", pooling)


def layer(w, name, x):
    if "norm" not in name.lower():
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def attention(w, names, x, bias=0):
    q, k, v = (np.array(np.split(layer(w, name, x), HEADS, axis=1)) for name in names[:3])
    p = special.softmax(q @ k.mT / np.sqrt(WIDTH / HEADS) + bias, axis=2)
    return layer(w, names[3], np.hstack(p @ v))


def mlp(w, names, x):
    h = layer(w, names[5], x)
    return layer(w, names[6], h * special.ndtr(h))


def bucket(query, key):
    starts = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]
    return 16 * (key > query) + np.searchsorted(starts, abs(key - query), "right") - 1


def tokens_of(w, family, sentence):
    """The last layer's tokens [T, width] of one text, with no padding."""
    ids = [1, *(WORDS.index(word) if word in WORDS else 0 for word in sentence.split()), 2]
    at, names, bias = np.arange(len(ids)), block_names(family), 0
    x = w["embeddings.word_embeddings.weight"][ids].astype(float)
    x += w["embeddings.position_embeddings.weight"][at + 2 * (family in ("roberta", "mpnet"))]
    x += w["embeddings.token_type_embeddings.weight"][0] * (family in ("bert", "roberta"))
    if family == "mpnet":
        bias = w["encoder.relative_attention_bias.weight"].T[:, bucket(at[:, None], at)]
    x = layer(w, "embeddings.LayerNorm", x)
    x = layer(w, names[4], x + attention(w, names, x, bias))
    return layer(w, names[7], x + mlp(w, names, x))
