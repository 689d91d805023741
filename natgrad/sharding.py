"""Many devices. The compiler partitions the work; this only keeps arrays in the form that lets it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from natgrad.checks import PyTree


def mesh_of(tree: PyTree) -> Any:
    """The abstract mesh that the arrays live on, or None."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def auto_sharded(function: Callable[..., Any], *args: PyTree, like: PyTree = ()) -> Any:
    """`function(*args)`, with any explicit mesh axes left to the compiler.

    Explicit axes would want an annotation on every sum over the batch. The results are sharded as the
    leaves of `like` are, one for one, and replicated beyond those.
    """
    mesh = mesh_of(args)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)
    results: list[Any] = []
    with jax.sharding.use_abstract_mesh(mesh):
        jax.sharding.auto_axes(lambda *a: results.append(function(*a)), out_sharding=PartitionSpec())(*args)
        leaves, treedef = jax.tree.flatten(results[0])
        specs = [PartitionSpec()] * len(leaves)
        for i, (leaf, model) in enumerate(zip(leaves, jax.tree.leaves(like), strict=False)):
            if jnp.shape(leaf) == jnp.shape(model):
                specs[i] = jax.typeof(model).sharding.spec
        return jax.tree.unflatten(treedef, jax.sharding.reshard(leaves, specs))


def placed_like(values: Sequence[Array | None], params: PyTree) -> tuple[Any, ...]:
    """One value for each leaf of `params`, sharded as that leaf is."""

    def place(value: Array | None, leaf: Any) -> Array | None:
        if value is None or (mesh := mesh_of(leaf)) is None:
            return value
        if isinstance(leaf, jax.core.Tracer) or isinstance(value, jax.core.Tracer):
            sharding = NamedSharding(mesh, jax.typeof(leaf).sharding.spec)
            return jax.sharding.reshard(value, sharding) if mesh.explicit_axes else value
        return jax.device_put(value, leaf.sharding)

    return tuple(map(place, values, jax.tree.leaves(params)))


def divided(function: Callable[..., Array], mesh: Any, *stacks: Array) -> Array:
    """`function(*stacks)`, which maps over the first axis, with each device taking its share of that axis."""
    count = len(stacks[0])
    if mesh is None or mesh.size == 1 or count == 1 or mesh.manual_axes:
        return function(*stacks)
    padded = [jnp.pad(x, [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1), "edge") for x in stacks]
    spec = PartitionSpec(mesh.axis_names)
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*padded)[:count]
