"""Which network each method of a run learns with, and whether a backbone runs inside it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from natgrad.continual.learner import Learner
from natgrad.continual.methods import Method
from natgrad.continual.networks import make_network
from natgrad.continual.networks.network import BoundNetwork
from natgrad.continual.networks.pretrained import has_fixed_features
from natgrad.continual.settings import Settings
from natgrad.pretrained import Backbone


def learner_maker(
    settings: Settings, width: int, example: Any, own: Callable[..., Any] | None, backbone: Backbone | None
) -> Callable[[Method], Learner]:
    """A function from a method to its learner. Methods share one where they can, and so its compiled code."""
    inside = None if has_fixed_features(settings) else backbone
    outputs = width * ((settings.tasks or 1) if settings.scenario == "task" else 1)

    @functools.cache
    def network(bare: bool) -> BoundNetwork:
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
