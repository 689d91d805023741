"""NNX modules."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from natgrad.continual.networks.network import BoundNetwork, switches


def from_module(module: nnx.Module, make: Callable[[jax.Array], nnx.Module]) -> BoundNetwork:
    """`nnx.Param`s are trained, random streams are seeded anew in each step, and the rest is the state."""

    def split(module: nnx.Module) -> Any:
        parts: Any = nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, nnx.Intermediate, ...)
        graph, params, keys, counts, _, state = parts
        return graph, params, state, keys, counts

    module, graphs = nnx.clone(module), {}
    for training, switch in ((True, module.train), (False, module.eval)):
        switch()
        graphs[training], *own, keys, counts = split(module)
    structure = jax.tree.structure(tuple(own))

    def init(key: jax.Array) -> tuple[Any, Any]:
        return jax.tree.unflatten(structure, jax.tree.leaves(split(make(key))[1:3]))

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, Any]:
        streams, layout = jax.tree.flatten(keys)
        if key is not None:
            streams = [
                jax.random.split(jax.random.fold_in(key, i), old.shape) for i, old in enumerate(streams)
            ]
        parts = (params, state, jax.tree.unflatten(layout, streams), counts)
        live = nnx.merge(graphs[key is not None], *parts, copy=True)
        outputs = live(x, **switches(live.__call__, key is not None))  # type: ignore[operator]
        return outputs, state if key is None else split(live)[2]

    return BoundNetwork(init, apply)
