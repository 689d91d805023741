"""Which network each method of a run learns with, and whether a backbone runs inside it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from natgrad.continual.learner import Learner
from natgrad.continual.methods import Method
from natgrad.continual.networks import make_network
from natgrad.continual.networks.pixels import takes_bytes
from natgrad.continual.settings import Settings
from natgrad.continual.streams import Stream


def backbone_of(settings: Settings) -> Any:
    """The pretrained model that `settings` names, or None."""
    if settings.backbone is None:
        return None
    from natgrad.pretrained import load_backbone  # its libraries are slow to import

    return load_backbone(settings.backbone, max_tokens=settings.max_tokens)


def features_stand_still(settings: Settings) -> bool:
    """Whether a backbone gives an example the same features throughout, so that one pass finds them all."""
    moved = settings.stream in ("permuted", "rotated") or settings.augment
    return not (settings.fine_tune or settings.lora or moved)


def scales_pixels(stream: Stream, own: Callable[..., Any] | None) -> bool:
    """Whether a user's network would be shown uint8 images in [0, 1], though it was written for 0 to 255."""
    if own is None or stream.x.dtype != np.uint8 or stream.settings.backbone:
        return False
    make = functools.partial(make_network, stream.settings, stream.heads * stream.width, own)
    return takes_bytes(make, stream.example.shape)


def through_backbone(stream: Stream, backbone: Any) -> Stream:
    """`stream` with the inputs that the network takes: the backbone's features, or else its tokens."""
    if backbone is None:
        return stream
    from natgrad.pretrained import features

    if features_stand_still(stream.settings):
        return stream.with_inputs(features(backbone, stream.x, show=stream.show))
    return stream.with_inputs(backbone.prepare(stream.x))


def learner_maker(
    settings: Settings, width: int, example: Any, own: Callable[..., Any] | None, backbone: Any
) -> Callable[[Method], Learner]:
    """A function from a method to its learner. Methods share one where they can, and so its compiled code."""
    inside = None if features_stand_still(settings) else backbone
    outputs = width * ((settings.tasks or 1) if settings.scenario == "task" else 1)

    @functools.cache
    def network(bare: bool) -> Any:
        chosen = dataclasses.replace(settings, hidden=(), freeze=()) if bare else settings
        return make_network(chosen, outputs, own, example, inside)

    @functools.cache
    def learner(bare: bool, squared: bool) -> Learner:
        # A backbone's activations are large, so it sees no more rows at once than in training.
        chunk = None if inside is None else settings.batch_size
        return Learner(settings, network(bare), width, example, squared=squared, chunk=chunk)

    # Dense layers that nothing trains would only spoil a backbone's features.
    pretrained = backbone is not None and own is None
    return lambda method: learner(pretrained and method.frozen is True, method.loss == "squared")
