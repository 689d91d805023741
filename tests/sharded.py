"""Run as a script by test_sharding.py, since the number of devices is fixed when JAX starts."""

import contextlib
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import natgrad
import tests.conftest  # noqa: F401
from tests.training import MODEL, stepper

ROWS = 88  # no other axis is a multiple of 11, so an array with such an axis holds activations


def results(params, batch, grads, moved):
    diagonal, kfac = (
        natgrad.fisher(MODEL, params, batch, structure=s, chunk_size=44) for s in ("diagonal", "kfac")
    )
    penalty, tx = natgrad.EWC(kfac, anchor=moved, strength=2.0), natgrad.natural_gradient(MODEL, batch)
    updates, _ = tx.update(grads, tx.init(params), params, batch=batch, penalty=penalty)
    plain = natgrad.EWC(diagonal, anchor=moved)
    return (
        diagonal.diagonal(),
        plain.anchor,
        updates,
        kfac.solve(grads, 0.1),
        plain(params),
        jax.grad(penalty)(params),
    )


def main(kind):
    normal = np.random.default_rng(0).normal
    params = {
        "w1": normal(size=(7, 8)),
        "b1": normal(size=8),
        "scale": normal(size=8),
        "w2": normal(size=(8, 4)),
    }
    weights = np.r_[0, 0, np.ones(ROWS - 2)]
    batch = natgrad.Batch(normal(size=(ROWS, 7)), np.arange(ROWS) % 4, weights)
    args = params, batch, jax.jit(jax.grad(MODEL.loss))(params, batch), jax.tree.map(np.sin, params)
    expected = results(*args)

    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    )
    specs = {"w1": P(None, "model"), "b1": P("model"), "scale": P("model"), "w2": P("model")}

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), np.asarray(x).__getitem__)

    params, grads, moved = (jax.tree.map(place, args[i], specs) for i in (0, 2, 3))
    batch = jax.tree.map(lambda x: place(x, P("data")), batch)
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        actual = results(params, batch, grads, moved)
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        for shard in x.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(y)[shard.index], atol=1e-9)
    for tree in actual[:2]:
        assert all(tree[name].sharding.is_equivalent_to(x.sharding, x.ndim) for name, x in params.items())
    if kind != "auto":
        return

    tx = natgrad.natural_gradient(MODEL, batch)

    def both(params, batch):
        return natgrad.fisher(MODEL, params, batch, chunk_size=44), stepper(MODEL, tx)(
            params, tx.init(params), batch
        )

    params = jax.tree.map(lambda x: place(x, P()), args[0])
    lowered = jax.jit(both).lower(params, batch)
    program = lowered.compile().as_text()
    assert "all-reduce" in program
    moved = re.findall(r"= \(?f64\[([\d,]+)\].* (?:all-gather|all-to-all|collective-permute)\(", program)
    assert not [shape for shape in moved if any(int(n) % 11 == 0 for n in shape.split(","))], moved
    # Four factors are padded to 8 × 8, and each device inverts one.
    assert re.search(r"manual_computation.*tensor<1x8x8xf64>", lowered.as_text())


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1] == "process" else 4)
    if sys.argv[1] == "process":
        jax.distributed.initialize(
            f"127.0.0.1:{sys.argv[2]}",
            2,
            int(sys.argv[3]),
            coordinator_bind_address=f"127.0.0.1:{sys.argv[2]}",
            cluster_detection_method="deactivate",
        )
    main(sys.argv[1])
