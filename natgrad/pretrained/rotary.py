"""Rotary positions, with the ways in which a model's settings stretch them over a longer context."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from natgrad.pretrained.hub import Config


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns entries i and i + d/2 of each head through the angle position · frequencies[i].

    Attributes:
        scale: What the result is multiplied by.
        context: The most positions.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    scale: float
    context: int

    def __call__(self, x: Array, positions: Array) -> Array:
        """`x` [B, T, heads, d], turned."""
        frequencies = np.array(self.frequencies, np.float32)[None, None, None]
        angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies
        cos, sin = ((self.scale * f(angles)).astype(x.dtype) for f in (jnp.cos, jnp.sin))
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def read_rotary(config: Config, size: int) -> Rotary:
    """The rotary positions for heads of this `size`."""
    context = config["max_position_embeddings"]
    outer = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    inner = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = Config(config.file, {"original_max_position_embeddings": context} | outer | inner)
    settings.require(partial_rotary_factor=1.0, mscale=None, mscale_all_dim=None)
    base, kind = (
        settings.get("rope_theta", 10_000),
        settings.get("rope_type", settings.get("type", "default")),
    )
    frequencies, scale = float(base) ** -(np.arange(0, size, 2) / size), 1.0
    turns = frequencies * settings["original_max_position_embeddings"] / (2 * math.pi)  # in pretraining

    # Each kind slows a share of each frequency by the factor: none of a fast one, and all of a slow one.
    if kind in ("default", "dynamic"):  # "dynamic" differs only beyond the context
        return Rotary(tuple(frequencies.tolist()), scale, context)
    if kind == "linear":
        slowed = np.ones_like(frequencies)
    elif kind == "llama3":
        slowed = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [1, 0])
    elif kind == "yarn":
        limits = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
        first, last = size / 2 * np.log(turns[0] / limits) / math.log(base)  # the pairs that turn so often
        if settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        slowed = np.interp(np.arange(size // 2), [max(first, 0), min(last, size - 1) + 1e-9], [0, 1])
        scale = settings.get("attention_factor") or 1 + 0.1 * math.log(max(settings["factor"], 1))
    else:
        raise ValueError(
            f"{config.file} sets rope_type to {kind!r}, not one of default, dynamic, linear, llama3 and "
            "yarn. Choose another model"
        )
    return Rotary(tuple((frequencies * (1 - slowed + slowed / settings["factor"])).tolist()), scale, context)
