"""Vision transformers (ViT and DINOv2): an image -> its class token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.pretrained.model_files import ModelFiles
from natgrad.pretrained.transformer import Layers, dense

_ATTENTION = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
_ATTENTION |= {"out": "attention.output.dense"}
FAMILIES = {
    "vit": _ATTENTION
    | {"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"}
    | {"up": "intermediate.dense", "down": "output.dense"},
    "dinov2": _ATTENTION
    | {"attention_norm": "norm1", "mlp_norm": "norm2", "up": "mlp.fc1", "down": "mlp.fc2"},
}
_FILTERS = {2: "linear", 3: "cubic"}  # by Pillow's numbers


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Images in [0, 1], of any size, as the model saw them in training: resized, cropped and normalised."""

    size: int | tuple[int, int]  # the shorter side, or the height and width
    crop: tuple[int, int]
    method: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jnp.reshape(images, (*images.shape[:3], -1))
        size, sides = self.size, x.shape[1:3]
        height, width = (size * side // min(sides) for side in sides) if isinstance(size, int) else size
        # As in Pillow: across, then down, with 8 bits after each. Features can move by a tenth without that.
        for shape in ((len(x), sides[0], width, x.shape[3]), (len(x), height, width, x.shape[3])):
            if shape != x.shape:
                x = jnp.clip(jnp.floor(255 * jax.image.resize(x, shape, self.method) + 0.5), 0, 255) / 255
        top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
        x = x[:, top : top + self.crop[0], left : left + self.crop[1]]
        mean, deviation = (np.array(part, np.float32, ndmin=4) for part in (self.mean, self.deviation))
        return (x - mean) / deviation  # a grey image's one channel becomes all of the model's


@dataclasses.dataclass(frozen=True)
class ImageEncoder:
    """(params, images [B, H, W] or [B, H, W, C] in [0, 1]) -> features [B, width]."""

    layers: Layers
    preprocessor: Preprocessor
    patch: int

    def __call__(self, params: Any, images: jax.Array) -> jax.Array:
        layers = self.layers
        x = dense(params["patches"], _patches(self.preprocessor(images), self.patch))
        token = jnp.broadcast_to(params["class_token"], (len(x), 1, x.shape[2]))
        x = jnp.concatenate([token, x], axis=1) + params["positions"][None]
        for block in params["blocks"]:
            change = layers.attention(block, layers.norm(block["attention_norm"], x))
            x = x + change * jnp.broadcast_to(block.get("attention_scale", 1), x.shape)
            change = layers.mlp(block, layers.norm(block["mlp_norm"], x))
            x = x + change * jnp.broadcast_to(block.get("mlp_scale", 1), x.shape)
        return layers.norm(params["norm"], x[:, 0])


def _patches(x: jax.Array, side: int) -> jax.Array:
    """[B, H, W, C] -> [B, patches, C·side·side], in the order of a PyTorch convolution's weights."""
    rows, columns = x.shape[1] // side, x.shape[2] // side
    x = x[:, : rows * side, : columns * side].reshape(len(x), rows, side, columns, side, -1)
    return x.transpose(0, 1, 3, 5, 2, 4).reshape(len(x), rows * columns, -1)


def load_vision(files: ModelFiles) -> tuple[ImageEncoder, Any]:
    """The encoder and its parameters."""
    files.require("use_swiglu_ffn", False)
    config, family = files.config, files.config["model_type"]
    epsilon = config.get("layer_norm_eps", 1e-12 if family == "vit" else 1e-6)
    layers = Layers(config["num_attention_heads"], config.get("hidden_act", "gelu"), epsilon)
    encoder = ImageEncoder(layers, _preprocessor(files), config["patch_size"])

    weights, blocks = files.weights(), []
    for prefix in (f"encoder.layer.{i}." for i in range(config["num_hidden_layers"])):
        blocks.append(weights.block(prefix, FAMILIES[family]))
        if family == "dinov2":
            blocks[-1]["attention_scale"] = weights[f"{prefix}layer_scale1.lambda1"]
            blocks[-1]["mlp_scale"] = weights[f"{prefix}layer_scale2.lambda1"]
    filters, bias = (weights[f"embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias"))
    grid = [side // encoder.patch for side in encoder.preprocessor.crop]
    return encoder, {
        "patches": {"kernel": filters.reshape(len(filters), -1).T.copy(), "bias": bias},
        "class_token": weights["embeddings.cls_token"].ravel(),
        "positions": _regridded(weights["embeddings.position_embeddings"][0], *grid),
        "blocks": blocks,
        "norm": weights.norm("layernorm"),
    }


def _preprocessor(files: ModelFiles) -> Preprocessor:
    options = files.json("preprocessor_config.json")

    def sides(size: Any) -> tuple[int, int]:
        return (size, size) if isinstance(size, int) else (size["height"], size["width"])

    size = options["size"]
    shorter = size.get("shortest_edge") if isinstance(size, dict) else None
    resized = sides(shorter or size)
    crop = sides(options["crop_size"]) if options.get("do_center_crop") else resized
    if (resample := options.get("resample", 2)) not in _FILTERS or np.greater(crop, resized).any():
        raise ValueError("preprocessor_config.json must resize by filter 2 or 3, and crop within the image")
    # The model's pixels are ours times 255, and then times its own factor.
    unit = 255 * (options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1)
    moments = (options["image_mean"], options["image_std"]) if options.get("do_normalize", True) else (0, 1)
    channels = np.ones(files.config.get("num_channels", 3))
    mean, deviation = (tuple((channels * moment / unit).tolist()) for moment in moments)
    return Preprocessor(shorter or resized, crop, _FILTERS[resample], mean, deviation)


def _regridded(positions: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The class token's embedding, then the patches' square grid of them resized to `rows` × `columns`."""
    side = round((len(positions) - 1) ** 0.5)
    grid = positions[1:].reshape(side, side, -1)
    grid = np.einsum("ri,cj,ijd->rcd", _bicubic(side, rows), _bicubic(side, columns), grid, optimize=True)
    return np.concatenate([positions[:1], grid.reshape(rows * columns, -1)], dtype=np.float32)


def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix [new, old] of PyTorch's bicubic resizing: Keys's kernel with a = −¾, where JAX has −½."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = abs(taps - centres), -0.75
    kernel = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("nk,nko->no", kernel, np.eye(old)[taps.clip(0, old - 1)])
