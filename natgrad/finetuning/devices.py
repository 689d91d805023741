"""On several devices, each takes a share of every chunk's rows, and the compiler divides the work."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from natgrad.checks import PyTree
from natgrad.model import Batch


@contextlib.contextmanager
def on_devices(params: PyTree) -> Iterator[PyTree]:
    """`params` on a mesh, which is the current one within the block.

    Parameters that are sharded already keep their layout. The others are copied to every device.
    """
    shardings = [getattr(x, "sharding", None) for x in jax.tree.leaves(params)]
    own = next((x.mesh for x in shardings if isinstance(x, NamedSharding)), None)
    if own is None and jax.device_count() == 1:
        yield jax.device_put(params)
        return
    devices, names = (np.array(jax.devices()), ("rows",)) if own is None else (own.devices, own.axis_names)
    mesh = Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names))
    layout = [NamedSharding(mesh, getattr(x, "spec", PartitionSpec())) for x in shardings]
    with jax.set_mesh(mesh):
        yield jax.device_put(params, jax.tree.unflatten(jax.tree.structure(params), layout))


def device_count() -> int:
    """How many devices share a chunk."""
    return max(jax.sharding.get_abstract_mesh().size, 1)


def placed(chunk: Batch) -> Batch:
    """`chunk`, with its rows divided among the devices."""
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        return chunk
    rows = jax.device_put(chunk[:3], PartitionSpec(mesh.axis_names))
    return Batch(*rows)._replace(context=jax.device_put(chunk.context, PartitionSpec()))


def placed_as(values: PyTree, params: PyTree) -> PyTree:
    """`values`, where the user's `params` are."""
    home = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return jax.tree.map(lambda x, like: jax.device_put(x, getattr(like, "sharding", home)), values, params)
