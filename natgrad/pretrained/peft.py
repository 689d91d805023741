"""A language model's LoRA adapter in the files of Hugging Face's peft."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from natgrad.files import write_atomically
from natgrad.pretrained.decoder import Decoder
from natgrad.pretrained.gpt2 import GPT2
from natgrad.pretrained.hub import Config, ModelFiles

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others rewrite the base model's weights

# By a kernel's path, as in `natgrad.LoRA`: "a" [blocks, inputs, rank] and "b" [blocks, rank, outputs].
BlockAdapter = Mapping[str, Mapping[str, Any]]


def kernel_paths(params: Any) -> dict[str, str]:
    """The path of each dense layer of the blocks, by its name in a checkpoint."""
    layers = [
        name for name, layer in params["blocks"].items() if isinstance(layer, dict) and "kernel" in layer
    ]
    return {name: f"['blocks'][{name!r}]['kernel']" for name in layers}


def adapter_settings(files: ModelFiles) -> Config:
    """The settings of a plain LoRA adapter. Any other is refused by name."""
    config = files.settings(CONFIG)
    variants = (
        "use_dora",
        "use_qalora",
        "use_bdlora",
        "lora_bias",
        "alora_invocation_tokens",
        "arrow_config",
    )
    layouts = ("rank_pattern", "alpha_pattern", "layer_replication", "modules_to_save", "revision")
    config.require(peft_type="LORA", bias="none", **dict.fromkeys(variants + layouts))
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        config.require(init_lora_weights=True)
    if not config.get("base_model_name_or_path"):
        raise ValueError(f"{CONFIG} names no base model. Fill in its base_model_name_or_path")
    return config


def read_adapter(files: ModelFiles, decoder: Decoder, params: Any) -> BlockAdapter:
    """The adapter in `files`, with its scale in b, and zeros for the blocks that it leaves out."""
    config, tensors, paths = adapter_settings(files), files.weights(_PREFIX, WEIGHTS), kernel_paths(params)
    rank, adapter = config["r"], {}  # type: ignore[var-annotated]
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    for key in tensors:
        found = re.fullmatch(rf"{re.escape(decoder.stack)}\.(\d+)\.(.+)\.lora_([AB])\.weight", key)
        if not found or found[2] not in paths:
            raise ValueError(
                f"{WEIGHTS} has {key}, which is no dense layer of a block. Merge it in with peft"
            )
        depth, inputs, outputs = params["blocks"][found[2]]["kernel"].shape
        shapes = {"a": (depth, inputs, rank), "b": (depth, rank, outputs)}
        factors = adapter.setdefault(paths[found[2]], {k: np.zeros(x, np.float32) for k, x in shapes.items()})
        side, block, values = found[3].lower(), int(found[1]), tensors[key].T
        if block >= depth or values.shape != shapes[side][1:]:
            raise ValueError(f"{key} does not fit the base model that {CONFIG} names. Name the right one")
        factors[side][block] = scale * values if side == "b" else values
    return adapter


def merged(params: Any, adapter: BlockAdapter) -> Any:
    """`params` with each product a·b added."""

    def plus_product(path: tuple, weight: Any) -> Any:
        factors = adapter.get(jax.tree_util.keystr(path))
        return weight + factors["a"] @ factors["b"] if factors else weight

    return jax.tree.map_with_path(plus_product, params)


def write_adapter(folder: Path, base: str, decoder: Decoder, params: Any, *adapters: BlockAdapter) -> None:
    """Write the sum of `adapters` as one, whose rank is the sum of theirs, for the model `base`."""
    joined = {}
    for name, path in kernel_paths(params).items():
        if own := [adapter[path] for adapter in adapters if path in adapter]:
            a, b = (np.concatenate([x[side] for x in own], axis) for side, axis in (("a", 2), ("b", 1)))
            joined[name] = {"A": a.mT, "B": b}  # each [blocks, rank, ·]
    rank, tensors = max(factors["A"].shape[1] for factors in joined.values()), {}
    for name, factors in joined.items():
        for side, stack in factors.items():
            for block, x in enumerate(np.pad(stack, ((0, 0), (0, rank - stack.shape[1]), (0, 0)))):
                key = f"{_PREFIX}{decoder.stack}.{block}.{name}.lora_{side}.weight"
                tensors[key] = np.ascontiguousarray(x if side == "A" else x.T, np.float32)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,  # so the product is added as it is
        "lora_dropout": 0.0,
        "target_modules": list(joined),
        "fan_in_fan_out": isinstance(decoder, GPT2),
        "bias": "none",
        "inference_mode": True,
    }
    write_atomically(folder / WEIGHTS, safetensors.numpy.save(tensors, {"format": "pt"}))
    write_atomically(folder / CONFIG, json.dumps(config, indent=2).encode() + b"\n")
