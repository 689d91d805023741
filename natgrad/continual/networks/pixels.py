"""Whether a user's network wants its images as fractions, or as the bytes that they were."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from natgrad.continual.networks.network import Adapter
from natgrad.tracing.surgery import first_operands

# Dividing [0, 1] by 255 leaves a range of 0.004, or of 0.02 after ImageNet's normalisation.
_LEAST_RANGE = 1 / 32
_TRACING_ERRORS = (TypeError, ValueError, IndexError)  # what JAX and Flax raise for floats as indices


def takes_bytes(make: Callable[[np.ndarray], Adapter], shape: tuple[int, ...]) -> bool:
    """Whether the network `make(example)` was written for images of this shape with values from 0 to 255.

    It was if it runs on integers alone, or if its first layer can hardly tell [0, 1] from black.
    """
    image = np.random.default_rng(0).uniform(0, 0.99, shape).astype(np.float32)
    if (network := _traced(make, image)) is None:
        return _traced(make, image.astype(np.int32)) is not None
    weights = network.init(jax.random.key(0))
    black, grey = first_operands(functools.partial(_outputs, network), weights, [0 * image, image])
    changes = [np.abs(np.float32(a) - np.float32(b)).max(initial=0) for a, b in zip(black, grey, strict=True)]
    return bool(changes) and next((change for change in changes if change), 0) < _LEAST_RANGE


def _outputs(network: Adapter, weights: tuple, x: jax.Array) -> jax.Array:
    return network.apply(*weights, x, None)[0]


def _traced(make: Callable[[np.ndarray], Adapter], example: np.ndarray) -> Adapter | None:
    """The network for `example`, or None if it cannot run on that. Training reports any other fault."""
    try:
        network = make(example)
        jax.eval_shape(lambda: _outputs(network, network.init(jax.random.key(0)), jax.numpy.asarray(example)))
    except _TRACING_ERRORS:
        return None
    return network
