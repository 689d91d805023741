"""Random crops and flips of a batch of images, on the device."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

_MARGIN = 8  # a crop moves by up to this part of the side: 4 pixels of CIFAR's 32, as is the custom


def augment(key: jax.Array, images: jax.Array, kinds: Collection[str]) -> jax.Array:
    """`images` [B, H, W(, C)], each changed in its own way by those of "crop" and "flip" that are in `kinds`.

    A crop shifts the image along both axes and fills the gap with zeros. A flip mirrors half the images.
    """
    if not kinds:
        return images
    crop_key, flip_key = jax.random.split(key)
    if "crop" in kinds:
        shape = images.shape[1:]
        margins = [max(1, side // _MARGIN) for side in shape[:2]] + [0] * len(shape[2:])
        framed = jnp.pad(images, [(margin, margin) for margin in (0, *margins)])
        corners = jax.random.randint(crop_key, (len(images), len(shape)), 0, 2 * jnp.array([margins]) + 1)
        images = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, shape))(framed, corners)
    if "flip" in kinds:
        mirrored = jax.random.bernoulli(flip_key, shape=(len(images), *[1] * (images.ndim - 1)))
        images = jnp.where(mirrored, images[:, :, ::-1], images)
    return images
