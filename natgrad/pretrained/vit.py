"""The ViT family of image encoders: ViT and DINOv2."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.pretrained.hub import Checkpoint, Config, ModelFiles
from natgrad.pretrained.images import Preprocessor, read_preprocessor, sides_of
from natgrad.pretrained.transformer import Layers, dense


@dataclasses.dataclass(frozen=True)
class ImageEncoder:
    """(params, images [B, H, W] or [B, H, W, C] in [0, 1]) -> the class token [B, width]."""

    layers: Layers
    preprocessor: Preprocessor
    patch: int

    def __call__(self, params: Any, images: jax.Array) -> jax.Array:
        x = dense(params["patches"], _patches(self.preprocessor(images), self.patch))
        token = jnp.broadcast_to(params["class_token"], (len(x), 1, x.shape[2]))
        x = jnp.concatenate([token, x], axis=1) + params["positions"][None]
        for block in params["blocks"]:
            x = self.layers.block(block, x, pre_norm=True)
        return self.layers.norm(params["norm"], x[:, 0])


def _patches(x: jax.Array, side: int) -> jax.Array:
    """[B, H, W, C] -> [B, patches, C·side·side], in the order of a PyTorch convolution's weights."""
    rows, columns = x.shape[1] // side, x.shape[2] // side
    x = x[:, : rows * side, : columns * side].reshape(len(x), rows, side, columns, side, -1)
    return x.transpose(0, 1, 3, 5, 2, 4).reshape(len(x), rows * columns, -1)


def read_vit(files: ModelFiles) -> tuple[ImageEncoder, Any]:
    """The encoder and its parameters."""
    config = files.config
    encoder, weights = _encoder(files, processor="ViT", epsilon=1e-12), files.weights("vit.")
    blocks = [
        {
            "attention_norm": weights.norm(f"{block}.layernorm_before"),
            **_attention(weights, f"{block}.attention", config),
            "mlp_norm": weights.norm(f"{block}.layernorm_after"),
            "up": weights.dense(f"{block}.intermediate.dense"),
            "down": weights.dense(f"{block}.output.dense"),
        }
        for block in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"]))
    ]
    return encoder, _params(weights, blocks, encoder, config)


def read_dinov2(files: ModelFiles) -> tuple[ImageEncoder, Any]:
    """ViT with a learnt scale on each residual branch."""
    config = files.config
    config.require(use_swiglu_ffn=False)
    encoder, weights = _encoder(files, processor="Bit", epsilon=1e-6), files.weights("dinov2.")
    blocks = [
        {
            "attention_norm": weights.norm(f"{block}.norm1"),
            **_attention(weights, f"{block}.attention", config),
            "attention_scale": weights[f"{block}.layer_scale1.lambda1"],
            "mlp_norm": weights.norm(f"{block}.norm2"),
            "up": weights.dense(f"{block}.mlp.fc1"),
            "down": weights.dense(f"{block}.mlp.fc2"),
            "mlp_scale": weights[f"{block}.layer_scale2.lambda1"],
        }
        for block in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"]))
    ]
    return encoder, _params(weights, blocks, encoder, config)


def _encoder(files: ModelFiles, *, processor: str, epsilon: float) -> ImageEncoder:
    """The encoder that the files describe. `processor` and `epsilon` are the defaults of its type."""
    config = files.config
    config.require(is_causal=False, pruned_heads=None)
    patch, width = sides_of(config["patch_size"])
    if patch != width:
        raise ValueError(
            f"its patch_size is {config['patch_size']}, and only squares are supported. Choose another model"
        )
    activation, epsilon = config.get("hidden_act", "gelu"), config.get("layer_norm_eps", epsilon)
    layers = Layers(config["num_attention_heads"], activation, epsilon)
    return ImageEncoder(layers, read_preprocessor(files, processor), patch)


def _attention(weights: Checkpoint, module: str, config: Config) -> dict[str, Any]:
    bias = config.get("qkv_bias", True)
    return {
        "query": weights.dense(f"{module}.attention.query", bias=bias),
        "key": weights.dense(f"{module}.attention.key", bias=bias),
        "value": weights.dense(f"{module}.attention.value", bias=bias),
        "out": weights.dense(f"{module}.output.dense"),
    }


def _params(weights: Checkpoint, blocks: list[Any], encoder: ImageEncoder, config: Config) -> dict[str, Any]:
    filters = weights["embeddings.patch_embeddings.projection.weight"]
    positions = weights["embeddings.position_embeddings"][0]
    trained_on = config.get("image_size") or encoder.patch * math.isqrt(len(positions) - 1)
    old, new = (
        np.array(sides) // encoder.patch for sides in (sides_of(trained_on), encoder.preprocessor.crop)
    )
    return {
        "patches": {
            "kernel": filters.reshape(len(filters), -1).T.copy(),
            "bias": weights["embeddings.patch_embeddings.projection.bias"],
        },
        "class_token": weights["embeddings.cls_token"].ravel(),
        "positions": _regridded(positions, old, new),
        "blocks": blocks,
        "norm": weights.norm("layernorm"),
    }


def _regridded(positions: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The class token's embedding, then the patches' grid of them resized from `old` to `new` sides."""
    if len(positions) != 1 + old.prod():
        raise ValueError(
            f"its image_size does not fit its {len(positions)} position embeddings. Get the model again"
        )
    grid = np.einsum(
        "ri,cj,ijd->rcd", *map(_bicubic, old, new), positions[1:].reshape(*old, -1), optimize=True
    )
    return np.concatenate([positions[:1], grid.reshape(new.prod(), -1)], dtype=np.float32)


def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix [new, old] of PyTorch's bicubic resizing: Keys's kernel with a = −¾, where JAX has −½."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = abs(taps - centres), -0.75
    kernel = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("nk,nko->no", kernel, np.eye(old)[taps.clip(0, old - 1)])
