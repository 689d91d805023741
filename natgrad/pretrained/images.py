"""Images -> a model's pixels, as its preprocessor_config.json says."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.pretrained.hub import Config, ModelFiles

_FILTERS = {2: "linear", 3: "cubic"}  # by Pillow's numbers
# What Transformers' processors do where their file is silent. A `size` of one number is the side of a square,
# or without `default_to_square` the shorter side.
_VIT = {"size": 224, "default_to_square": True, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "size": 224,
    "default_to_square": False,
    "resample": 3,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEIT = _VIT | {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224}
_DEFAULTS: dict[str, dict[str, Any]] = {"ViT": _VIT, "DeiT": _DEIT, "Bit": _CLIP, "CLIP": _CLIP}


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Images in [0, 1] as the model saw them in training: resized, cropped and normalised.

    Attributes:
        size: The shorter side after resizing, or the height and width. None if images are not resized.
        crop: The height and width that the model reads.
        method: The filter of `jax.image.resize`.
        mean, deviation: Of each channel.
        may_crop: False if a resized image must have the size of `crop` already.
    """

    size: int | tuple[int, int] | None
    crop: tuple[int, int]
    method: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    may_crop: bool = True

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jnp.reshape(images, (*images.shape[:3], -1))
        height, width = self._resized(x.shape[1], x.shape[2])
        # As in Pillow: across, then down, with 8 bits after each. Features can move by a tenth without that.
        for shape in ((len(x), x.shape[1], width, x.shape[3]), (len(x), height, width, x.shape[3])):
            if shape != x.shape:
                x = jnp.clip(jnp.floor(255 * jax.image.resize(x, shape, self.method) + 0.5), 0, 255) / 255
        top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
        x = x[:, top : top + self.crop[0], left : left + self.crop[1]]
        mean, deviation = (np.array(part, np.float32, ndmin=4) for part in (self.mean, self.deviation))
        return (x - mean) / deviation  # a grey image's one channel becomes all of the model's

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, int):
            sides = self.size * height // min(height, width), self.size * width // min(height, width)
        else:
            sides = self.size or (height, width)
        if np.less(sides, self.crop).any() or (sides != self.crop and not self.may_crop):
            raise ValueError(
                f"The model reads images of {self.crop} pixels, but its processor's do_resize and "
                f"do_center_crop leave these at {sides}. Resize them first."
            )
        return sides


def read_preprocessor(files: ModelFiles, usual: str) -> Preprocessor:
    """The model's processor. Its kind is `usual` if its file names none."""
    options = _options(files, usual)
    options.require(do_pad=False, use_square_size=False)
    if options["resample"] not in _FILTERS:
        raise ValueError(
            f"{options.file} sets resample to {options['resample']}; only 2 and 3 are supported. "
            "Choose another model"
        )

    size = _size(options) if options.get("do_resize", True) else None
    if crops := bool(options.get("do_center_crop")):
        crop = sides_of(options["crop_size"])
    else:
        crop = sides_of(size or files.config.get("image_size", 224))
    if size and np.greater(crop, size).any():
        raise ValueError(
            f"{options.file} has a crop_size of {crop}, beyond its size of {size}. Choose another model"
        )

    # The model's pixels are ours times 255, and then times its own factor.
    unit = 255 * (options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1)
    moments = (options["image_mean"], options["image_std"]) if options.get("do_normalize", True) else (0, 1)
    channels = np.ones(files.config.get("num_channels", 3))
    mean, deviation = (tuple((channels * moment / unit).tolist()) for moment in moments)
    return Preprocessor(size, crop, _FILTERS[options["resample"]], mean, deviation, crops or size == crop)


def sides_of(size: Any) -> tuple[int, int]:
    """The height and width of a size in a model's files: one number, two, or two by name."""
    if isinstance(size, dict):
        size = size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _options(files: ModelFiles, usual: str) -> Config:
    """The settings in the processor's file, over the defaults of its kind."""
    nested = files.settings("processor_config.json", optional=True).get("image_processor")
    own = Config("processor_config.json", nested) if nested else files.settings("preprocessor_config.json")
    name = own.get("image_processor_type") or own.get("feature_extractor_type")
    kind = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0] if name else usual
    if kind not in _DEFAULTS:
        raise ValueError(
            f"{own.file} names a {name}, and only {', '.join(_DEFAULTS)} processors are supported. "
            "Choose another model"
        )
    options = Config(own.file, _DEFAULTS[kind] | {k: value for k, value in own.items() if value is not None})
    if not name and "crop_size" in options and "crop_size" not in own:  # it implies no crop beyond the image
        options["crop_size"] = np.minimum(options["crop_size"], _size(options)).tolist()
    return options


def _size(options: Config) -> int | tuple[int, int]:
    size = options["size"]
    if isinstance(size, dict):
        given = {name for name, value in size.items() if value}
        if given == {"shortest_edge"}:
            return size["shortest_edge"]
        if given != {"height", "width"}:
            raise ValueError(
                f"{options.file} sets size to {size}, not to a shortest_edge or a height and width. "
                "Choose another model"
            )
    return size if isinstance(size, int) and not options["default_to_square"] else sides_of(size)
