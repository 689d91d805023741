"""Networks of several parts: a backbone under a head, a frozen part, and LoRA."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from natgrad.checks import PyTree
from natgrad.continual.networks.network import Adapter, longest_prefixes, paths_of
from natgrad.tracing.surgery import dense_weights, last_layer_inputs, with_low_rank


class NetworkState(NamedTuple):
    """All of a network that no optimizer trains.

    Attributes:
        own: What the network itself updates in training, such as BatchNorm's statistics.
        frozen: The weights that stand still, by their paths.
    """

    own: PyTree
    frozen: dict[str, jax.Array]


def with_features(network: Adapter) -> Adapter:
    """`network`, whose features are the inputs of its last dense layer unless it names others."""

    def features(params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        found = last_layer_inputs(lambda weights, x: network.apply(*weights, x, None)[0], (params, state), x)
        if found is None:
            raise ValueError(
                "An exact head reads the inputs of the last dense layer, but the network does not end in "
                "one. Return a StatefulNetwork that has `features`."
            )
        return found

    return network._replace(features=network.features or features)


def on_backbone(backbone: Any, head: Adapter) -> Adapter:
    """`head` on the features of `backbone`, whose weights are under the path "backbone"."""

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        params, state = head.init(key)
        return {"backbone": backbone.params, "params": params}, state

    def above(function: Any, params: PyTree, state: PyTree, x: jax.Array, *key: Any) -> Any:
        return function(params["params"], state, backbone.apply(params["backbone"], x), *key)

    apply, features = (functools.partial(above, function) for function in (head.apply, head.features))
    return Adapter(init, apply, features, head.weights)


def partly_frozen(network: Adapter, freeze: Sequence[str], rank: int | None, example: Any) -> Adapter:
    """`network` with a `NetworkState`, which holds the weights under the paths `freeze`.

    With a `rank`, each frozen dense layer x·W becomes x·W + (x·A)·B, and A and B are trained. B starts at 0.
    """
    shapes, own_shapes = jax.eval_shape(lambda: network.init(jax.random.key(0)))
    paths, (leaves, structure) = paths_of(shapes), jax.tree.flatten(shapes)
    still = [prefix is not None for prefix in longest_prefixes(shapes, freeze, "--freeze")]
    names = [path for path, is_frozen in zip(paths, still, strict=True) if is_frozen]
    frozen_shapes = [leaf for leaf, is_frozen in zip(leaves, still, strict=True) if is_frozen]
    if freeze and all(still) and not rank:
        raise ValueError("--freeze leaves nothing to train. For that, use a method such as frozen+ridge.")

    def whole(trained: PyTree, frozen: Sequence[jax.Array]) -> PyTree:
        parts = iter(jax.tree.leaves(trained)), iter(frozen)
        return jax.tree.unflatten(structure, [next(parts[is_frozen]) for is_frozen in still])

    def without_frozen(params: PyTree) -> PyTree:
        pairs = zip(jax.tree.leaves(params), still, strict=True)
        return jax.tree.unflatten(structure, [None if is_frozen else leaf for leaf, is_frozen in pairs])

    def joined(function: Any) -> Callable[..., Any]:
        return lambda frozen, trained, *args: function(whole(trained, frozen), *args)

    row_axes: dict[int, int] = {}
    if rank:
        arguments = without_frozen(shapes), own_shapes, example, None
        row_axes = dense_weights(joined(network.apply), frozen_shapes, *arguments)
        if not row_axes:
            raise ValueError("LoRA adapts frozen dense layers, and there are none: see --freeze.")

    @jax.jit
    def new_factors(key: jax.Array) -> dict[str, Any]:
        return {
            names[index]: _factors(jax.random.fold_in(key, index), frozen_shapes[index], axes, rank or 0)
            for index, axes in row_axes.items()
        }

    def init(key: jax.Array) -> tuple[PyTree, NetworkState]:
        params, own = network.init(key)
        frozen = {
            path: leaf for path, leaf in zip(paths, jax.tree.leaves(params), strict=True) if path in names
        }
        trained = without_frozen(params)
        if rank:
            trained = {"params": trained, "lora": new_factors(jax.random.fold_in(key, 1))}
        return trained, NetworkState(own, frozen)

    def call(function: Any, params: PyTree, state: NetworkState, *args: Any) -> Any:
        frozen = [state.frozen[name] for name in names]
        if not rank:
            return joined(function)(frozen, params, state.own, *args)
        factors = {index: [params["lora"][names[index]][name] for name in "ab"] for index in row_axes}
        return with_low_rank(joined(function), frozen, factors, params["params"], state.own, *args)

    def apply(params: PyTree, state: NetworkState, x: jax.Array, key: Any) -> tuple[jax.Array, NetworkState]:
        outputs, own = call(network.apply, params, state, x, key)
        return outputs, state._replace(own=own)

    return Adapter(init, apply, functools.partial(call, network.features), network.weights)


def _factors(key: jax.Array, weight: Any, row_axes: int, rank: int) -> dict[str, jax.Array]:
    rows, columns = weight.shape[:row_axes], weight.shape[row_axes:]
    a = jax.random.normal(key, (*rows, rank), jnp.float32) / math.sqrt(math.prod(rows))
    return {"a": a, "b": jnp.zeros((rank, *columns), jnp.float32)}
