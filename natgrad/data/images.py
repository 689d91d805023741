"""One image file as a viewer shows it: upright, white where it is transparent, and with all its levels."""

import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

_WHITE = 2**16 - 1
_LEVEL = _WHITE // 255  # one level of 8 bits, in levels of 16
# For each EXIF orientation: whether to mirror the pixels, and then how many quarter turns anticlockwise.
_UPRIGHT = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}
_OPPOSITE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}  # big, little, native endian
_LOWER_BYTES = {  # for each of Pillow's layouts of 16-bit colour, the one that unpacks its lower bytes
    f"{channels};16{order}": f"{channels};16{opposite}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, opposite in _OPPOSITE.items()
} | {"LA;16B": "RGBA"}


def read_image(path: Path, size: int | None) -> np.ndarray:
    """[H, W] or [H, W, 3], as uint8, or as uint16 if 8 bits would lose a level.

    With a `size`, the shorter side is scaled to it, and a square is cropped about the centre.
    """
    try:
        with Image.open(path) as image:
            pixels = _deep_pixels(image, path)
            if pixels is None:
                pixels = _plain_pixels(image)
            elif not (pixels % _LEVEL).any():
                pixels = (pixels // _LEVEL).astype(np.uint8)
            pixels = _upright(pixels, image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "damaged, or another kind of file" if unknown else error
        raise ValueError(f"{path} cannot be read as an image: {cause}. Replace or delete it.") from None
    return _square(pixels, size) if size else pixels


def to_16_bits(pixels: np.ndarray) -> np.ndarray:
    """uint8 `pixels` as uint16 of the same brightness."""
    return np.multiply(pixels, _LEVEL, dtype=np.uint16)


def _plain_pixels(image: Image.Image) -> np.ndarray:
    if image.mode in ("I", "F"):
        raise ValueError(
            "signed and 32-bit values have no fixed white, so save it with 8 or 16 unsigned bits"
        )
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert(mode))


def _deep_pixels(image: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """The uint16 pixels of an image that is stored with over 8 bits a value, and None for any other."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        pixels = np.asarray(image).astype(np.uint16)
    elif (colours := _deep_colours(image, path)) is not None:
        pixels = colours
    else:
        return None
    if image.mode == "RGBA":
        opacity = pixels[..., 3:] / _WHITE
        return np.rint(pixels[..., :3] * opacity + _WHITE * (1 - opacity)).astype(np.uint16)
    if "transparency" in image.info:  # a PNG may name one colour as transparent
        pixels[(np.atleast_3d(pixels) == image.info["transparency"]).all(axis=2)] = _WHITE
    return pixels


def _deep_colours(image: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """uint16 [H, W, 3 or 4], or None unless the image has several channels of 16 bits.

    Pillow keeps only the upper byte of each such value. Told the opposite byte order, it gives the lower.
    """
    if not getattr(image, "tile", None):
        return None
    decoder, _, offset, arguments = image.tile[0]
    layout, *options = arguments if isinstance(arguments, tuple) else (arguments,)
    if decoder == "ppm" and options[-1] > 255:  # plain big-endian values, up to the header's maximum
        shape = (image.height, image.width, 3)
        values = np.fromfile(path, ">u2", np.prod(shape), offset=offset).reshape(shape)
        return np.rint(np.minimum(values / options[-1], 1) * _WHITE).astype(np.uint16)
    if layout not in _LOWER_BYTES:
        return None
    with Image.open(path) as again:
        swapped = _LOWER_BYTES[layout]
        again.tile = [
            _with_arguments(tile, (swapped, *options) if options else swapped) for tile in again.tile
        ]
        lower = np.asarray(again)
    if layout == "LA;16B":
        lower = lower[..., [1, 1, 1, 3]]
    return np.asarray(image).astype(np.uint16) << 8 | lower


def _with_arguments(tile: Any, arguments: Any) -> Any:
    """Pillow's tiles are plain tuples before version 11, and named ones since."""
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def _upright(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on any of the wrong type."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore tags that they cannot read
        return pixels
    mirrored, turns = _UPRIGHT.get(orientation, (False, 0))
    return np.rot90(pixels[:, ::-1] if mirrored else pixels, turns)


def _square(pixels: np.ndarray, size: int) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.asarray(ImageOps.fit(Image.fromarray(pixels), (size, size)))
    planes = np.moveaxis(np.atleast_3d(pixels), 2, 0).astype(np.float32)
    scaled = np.dstack([np.asarray(ImageOps.fit(Image.fromarray(plane), (size, size))) for plane in planes])
    # Cubic interpolation overshoots at edges, and a brighter value could pass for one more bit of depth.
    return np.rint(scaled.clip(0, pixels.max())).astype(np.uint16).reshape(size, size, *pixels.shape[2:])
