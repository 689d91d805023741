"""What the runner asks of a network."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from natgrad.checks import PyTree

# The usual names of a module's switch, each with its value in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
    "inference": False,
}


class Network(NamedTuple):
    """Any model: `init(key, inputs)` gives its parameters, and `apply(params, inputs)` logits [B, outputs].

    Training calls `train(params, inputs, key)` in the place of `apply` where it is given, as for dropout.
    """

    init: Callable[..., Any]
    apply: Callable[..., Any]
    train: Callable[..., Any] | None = None


class StatefulNetwork(NamedTuple):
    """A model that keeps a state beside its parameters, such as running statistics.

    Attributes:
        init: `init(key, inputs) -> (params, state)`.
        apply: `apply(params, state, inputs, key) -> (outputs, state)`. Outside training `key` is None.
        features: `features(params, state, inputs) -> [B, d]`, for the exact heads. Default: the inputs of
            the last dense layer.
    """

    init: Callable[..., Any]
    apply: Callable[..., Any]
    features: Callable[..., Any] | None = None


class BoundNetwork(NamedTuple):
    """The one form that networks of every library take: a `StatefulNetwork` bound to its inputs' shape.

    So `init` needs only a key. With `brings_weights` it ignores that, and every seed gets the same.
    """

    init: Callable[[jax.Array], tuple[PyTree, PyTree]]
    apply: Callable[..., Any]
    features: Callable[..., Any] | None = None
    brings_weights: bool = False


class NetworkState(NamedTuple):
    """All of a network that no optimizer trains.

    Attributes:
        own: What the network itself updates in training, such as BatchNorm's statistics.
        frozen: The weights that stand still, by their paths.
    """

    own: PyTree
    frozen: dict[str, jax.Array]


def switches(function: Callable[..., Any], training: bool) -> dict[str, Any]:
    """The keywords that put a call of `function` into training, or out of it."""
    names = inspect.signature(function).parameters
    return {name: value == training for name, value in _SWITCHES.items() if name in names}


def paths_of(params: PyTree) -> list[str]:
    """The path of each leaf as users write it, such as "Block_1/Dense_0/kernel"."""
    paths = (
        jax.tree_util.keystr(p, simple=True, separator="/") for p, _ in jax.tree.leaves_with_path(params)
    )
    return [re.sub(r"^(params/)+|/value$", "", path) for path in paths]


def longest_prefixes(params: PyTree, prefixes: Any, owner: str) -> list[str | None]:
    """For each leaf, the longest of `prefixes` that leads to it. Each of them must lead to some leaf."""
    paths = paths_of(params)
    above = [[prefix for prefix in prefixes if f"{path}/".startswith(f"{prefix}/")] for path in paths]
    if unknown := sorted(set(prefixes).difference(*above)):
        raise ValueError(f"{owner} names {unknown}, but the paths are {', '.join(paths):.500}.")
    return [max(found, key=len, default=None) for found in above]
