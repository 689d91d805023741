"""Tiny random language models, written as transformers writes them, and their definitions in NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from scipy import special

from tests.tiny_backbones import write_json

WIDTH, HEADS, GROUPS, DEPTH, CONTEXT = 16, 4, 2, 2, 16
WORDS = ["<end>", "<user>", "<bot>", "?", *"abcdefghijklmnop"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}{{ raise_exception('no such role') }}"
    "{% endif %}{{ '<user>' if m.role == 'user' else '<bot>' }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<bot> {% endif %}"
)
_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
TOKENIZER = dict.fromkeys(["truncation", "padding", "normalizer", "decoder", "post_processor"]) | {
    "version": "1.0",
    "added_tokens": [{"id": i, "content": word, **_FLAGS} for i, word in enumerate(WORDS[:3])],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "?"},
}


def write_model(folder, family="llama", *, template=None, shards=False, dtype=np.float32, **settings):
    """Write the model, and return its settings and its weights in float64."""
    config = {"model_type": family, "vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        config |= {"n_embd": WIDTH, "n_head": HEADS, "n_layer": DEPTH, "n_positions": CONTEXT}
    else:
        config |= {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": GROUPS}
        config |= {"num_hidden_layers": DEPTH, "max_position_embeddings": CONTEXT, "intermediate_size": 24}
        config |= {"head_dim": 8} if family == "qwen3" else {}
    config |= settings
    rng, shapes = np.random.default_rng(0), (_gpt2_shapes if family == "gpt2" else _llama_shapes)(config)
    weights = {
        name: rng.normal(len(shape) == 1 and "weight" in name, 0.25, shape).astype(dtype)
        for name, shape in shapes.items()
    }
    write_json(folder, "config.json", config)
    write_json(folder, "tokenizer.json", TOKENIZER)
    write_json(folder, "tokenizer_config.json", {"eos_token": "<end>", "chat_template": template})
    files = {
        name: f"model-{i % 2}.safetensors" if shards else "model.safetensors"
        for i, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({k: x for k, x in weights.items() if files[k] == file}, folder / file, {"format": "pt"})
    if shards:
        write_json(folder, "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return config, {name: x.astype(float) for name, x in weights.items()}


BFLOAT16 = ml_dtypes.bfloat16


def _gpt2_shapes(config):
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {name: tuple(WIDTH * n for n in size) for name, size in sizes.items()} | {
        "ln_1": (WIDTH,),
        "ln_2": (WIDTH,),
    }
    for name, shape in (
        {f"h.{i}.{k}": x for i in range(DEPTH) for k, x in layers.items()} | {"ln_f": (WIDTH,)}
    ).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    head = {} if config.get("tie_word_embeddings", True) else {"lm_head.weight": (len(WORDS), WIDTH)}
    return {f"transformer.{name}": shape for name, shape in shapes.items()} | head


def _llama_shapes(config):
    size, family = config.get("head_dim", WIDTH // HEADS), config["model_type"]
    heads = {"q": HEADS, "k": GROUPS, "v": GROUPS}
    layer = {f"self_attn.{x}_proj.weight": (n * size, WIDTH) for x, n in heads.items()}
    layer |= {"self_attn.o_proj.weight": (WIDTH, HEADS * size), "mlp.down_proj.weight": (WIDTH, 24)}
    layer |= {f"mlp.{x}_proj.weight": (24, WIDTH) for x in ("gate", "up")}
    layer |= {f"{x}_layernorm.weight": (WIDTH,) for x in ("input", "post_attention")}
    layer |= {f"self_attn.{x}_proj.bias": (n * size,) for x, n in heads.items() if family == "qwen2"}
    layer |= {f"self_attn.{x}_norm.weight": (size,) for x in "qk" if family == "qwen3"}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(DEPTH) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (len(WORDS), WIDTH), "model.norm.weight": (WIDTH,)}
    return shapes | ({} if config.get("tie_word_embeddings") else {"lm_head.weight": (len(WORDS), WIDTH)})


def with_adapter(weights, folder):
    """`weights` with the adapter in `folder` merged in, by peft's definition."""
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors, merged = load_file(folder / "adapter_model.safetensors"), dict(weights)
    for key, a in tensors.items():
        if key.endswith(".lora_A.weight"):
            name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            assert name.endswith(tuple(config["target_modules"])) and len(a) == config["r"]
            change = config["lora_alpha"] / config["r"] * tensors[key.replace("lora_A", "lora_B")] @ a
            merged[f"{name}.weight"] = weights[f"{name}.weight"] + (
                change.T if config["fan_in_fan_out"] else change
            )
    return merged


def logits(config, weights, ids):
    """Of one row of ids, a head and a position at a time."""
    return (_gpt2 if config["model_type"] == "gpt2" else _llama)(config, weights, np.asarray(ids))


def _attend(q, k, v):
    heads = []
    for head in range(HEADS):
        own = head * k.shape[1] // HEADS
        scores = q[:, head] @ k[:, own].T / np.sqrt(q.shape[2])
        heads.append([special.softmax(scores[t, : t + 1]) @ v[: t + 1, own] for t in range(len(q))])
    return np.hstack(heads)


def _gpt2(config, weights, ids):
    w = {name.removeprefix("transformer."): x for name, x in weights.items()}

    def layer(name, x):
        if "ln_" not in name:
            return x @ w[f"{name}.weight"] + w[f"{name}.bias"]
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for h in (f"h.{i}" for i in range(DEPTH)):
        qkv = layer(f"{h}.attn.c_attn", layer(f"{h}.ln_1", x)).reshape(len(ids), 3, HEADS, -1)
        x = x + layer(f"{h}.attn.c_proj", _attend(*qkv.swapaxes(0, 1)))
        u = layer(f"{h}.mlp.c_fc", layer(f"{h}.ln_2", x))
        x = x + layer(f"{h}.mlp.c_proj", u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))))
    return layer("ln_f", x) @ w.get("lm_head.weight", w["wte.weight"]).T


def _frequencies(config, size):
    """Each pair's frequency, and the factor on the turned heads, as the papers define them."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 1e4))
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor", 1)
    context, result = rope.get("original_max_position_embeddings"), []
    for i in range(size // 2):
        frequency, kept = base ** (-2 * i / size), float(kind != "linear")
        if kind == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((context * frequency / (2 * np.pi) - low) / (high - low), 0, 1)
        if kind == "yarn":
            low, high = (size * np.log(context / (2 * np.pi * n)) / (2 * np.log(base)) for n in (32, 1))
            low, high = max(np.floor(low), 0), min(np.ceil(high), size - 1)
            kept = 1 - np.clip((i - low) / (high - low), 0, 1)
        result.append(frequency * (kept + (1 - kept) / factor))
    return np.array(result), 1 + 0.1 * np.log(factor) * (kind == "yarn")


def _llama(config, weights, ids):
    w, size = (
        {k.removeprefix("model."): x for k, x in weights.items()},
        config.get("head_dim", WIDTH // HEADS),
    )
    frequencies, factor = _frequencies(config, size)

    def layer(name, x):
        if name.endswith("norm"):
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def turned(x):
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(
            1j * np.outer(range(len(x)), frequencies)
        )[:, None]
        return factor * np.concatenate([z.real, z.imag], -1)

    x = w["embed_tokens.weight"][ids]
    for h in (f"layers.{i}" for i in range(DEPTH)):
        u = layer(f"{h}.input_layernorm", x)
        q, k, v = (layer(f"{h}.self_attn.{name}_proj", u).reshape(len(ids), -1, size) for name in "qkv")
        if config["model_type"] == "qwen3":
            q, k = layer(f"{h}.self_attn.q_norm", q), layer(f"{h}.self_attn.k_norm", k)
        x = x + layer(f"{h}.self_attn.o_proj", _attend(turned(q), turned(k), v))
        u = layer(f"{h}.post_attention_layernorm", x)
        gate = layer(f"{h}.mlp.gate_proj", u)
        x = x + layer(f"{h}.mlp.down_proj", gate * special.expit(gate) * layer(f"{h}.mlp.up_proj", u))
    return layer("norm", x) @ w.get("lm_head.weight", w["embed_tokens.weight"]).T


_LONGER = {"factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "gpt2": {"family": "gpt2"},
    "gpt2 with its own head": {"family": "gpt2", "tie_word_embeddings": False},
    "llama in bfloat16 shards": {
        "tie_word_embeddings": True,
        "shards": True,
        "dtype": BFLOAT16,
        "rope_theta": 50,
    },
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {
        "head_dim": 8,
        "rope_theta": 100,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_LONGER},
    },
    "qwen2": {"family": "qwen2", "sliding_window": 4, "use_sliding_window": False},
    "qwen3 with yarn": {
        "family": "qwen3",
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100, **_LONGER},
    },
}
