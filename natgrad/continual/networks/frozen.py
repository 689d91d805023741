"""A network with frozen weights, and with LoRA on the dense layers among them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from natgrad.checks import PyTree
from natgrad.continual.networks.network import BoundNetwork, NetworkState, longest_prefixes, paths_of
from natgrad.tracing.low_rank import LowRank, with_low_rank
from natgrad.tracing.surgery import WeightAxes, dense_layers


def partly_frozen(
    network: BoundNetwork, freeze: Sequence[str], rank: int | None, example: Any
) -> BoundNetwork:
    """`network` with a `NetworkState`, which holds the weights under the paths `freeze`.

    Its parameters have None in their places. With a `rank` they are {"params": those, "lora": the factors}.
    """
    shapes, own_shapes = jax.eval_shape(lambda: network.init(jax.random.key(0)))
    paths, structure = paths_of(shapes), jax.tree.structure(shapes)
    is_frozen = [prefix is not None for prefix in longest_prefixes(shapes, freeze, "--freeze")]
    if freeze and all(is_frozen) and not rank:
        raise ValueError("--freeze leaves nothing to train. For that, use a method such as frozen+ridge.")

    def split(params: PyTree) -> tuple[dict[str, Any], PyTree]:
        leaves = list(zip(paths, jax.tree.leaves(params), is_frozen, strict=True))
        trained = [None if frozen else leaf for _, leaf, frozen in leaves]
        return {path: leaf for path, leaf, frozen in leaves if frozen}, jax.tree.unflatten(structure, trained)

    def joined(function: Any, weights: dict[str, Any], trained: PyTree, *args: Any) -> Any:
        rest = iter(jax.tree.leaves(trained))
        leaves = [
            weights[path] if frozen else next(rest) for path, frozen in zip(paths, is_frozen, strict=True)
        ]
        return function(jax.tree.unflatten(structure, leaves), *args)

    weights, trained = split(shapes)
    arguments = (weights, trained, own_shapes, example, None)
    found = dense_layers(functools.partial(joined, network.apply), *arguments) if rank else []
    layers = {path: axes for path, axes in zip(sorted(weights), found, strict=False) if axes}

    @jax.jit
    def new_factors(key: jax.Array) -> dict[str, dict[str, jax.Array]]:
        return {
            path: _factors(jax.random.fold_in(key, index), weight.shape, layers[path], rank or 0)
            for index, (path, weight) in enumerate(weights.items())
            if path in layers
        }

    if rank and not layers:
        raise ValueError(
            "LoRA adapts frozen dense layers, and there are none. "
            "Name some with --freeze, or give a --backbone without --fine-tune."
        )

    def init(key: jax.Array) -> tuple[PyTree, NetworkState]:
        params, own = network.init(key)
        frozen, trained = split(params)
        if rank:
            trained = {"params": trained, "lora": new_factors(jax.random.fold_in(key, 1))}
        return trained, NetworkState(own, frozen)

    def call(function: Callable[..., Any] | None, params: PyTree, state: NetworkState, *args: Any) -> Any:
        whole = functools.partial(joined, function)
        if not rank:
            return whole(state.frozen, params, state.own, *args)
        adapted = {path: _adapted(state.frozen[path], **factors) for path, factors in params["lora"].items()}
        return with_low_rank(whole, state.frozen | adapted, params["params"], state.own, *args)

    def apply(params: PyTree, state: NetworkState, x: jax.Array, key: Any) -> tuple[jax.Array, NetworkState]:
        outputs, own = call(network.apply, params, state, x, key)
        return outputs, state._replace(own=own)

    return BoundNetwork(init, apply, functools.partial(call, network.features), network.brings_weights)


def _factors(key: jax.Array, shape: tuple[int, ...], axes: WeightAxes, rank: int) -> dict[str, jax.Array]:
    """A and B, with A·B in the weight's shape. The one that meets the input is normal, and the other 0."""
    inputs, outputs = ([shape[axis] for axis in side] for side in axes)
    drawn = jax.random.normal(key, (*inputs, rank), jnp.float32) / math.sqrt(math.prod(inputs))
    zeros = jnp.zeros((rank, *outputs), jnp.float32)
    return {"a": drawn, "b": zeros} if axes.inputs[0] == 0 else {"a": zeros.T, "b": drawn.T}


def _adapted(weight: jax.Array, a: jax.Array, b: jax.Array) -> LowRank:
    axes = tuple(range(-weight.ndim, 0))
    return LowRank(weight, a, b, axes[: a.ndim - 1], axes[a.ndim - 1 :])
