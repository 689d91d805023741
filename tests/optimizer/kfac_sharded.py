"""Run as a script by test_kfac_frameworks.py, since the number of devices is fixed when JAX starts."""

import contextlib

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import natgrad
import tests.conftest  # noqa: F401
from tests.training import MODEL

SHAPES = {"w1": (7, 8), "b1": (8,), "scale": (8,), "w2": (8, 4)}
SPECS = {"w1": P(None, "model"), "b1": P("model"), "scale": P("model"), "w2": P("model")}


def second_step(params, grads, batch):
    tx = natgrad.kfac(MODEL, batch, weight_decay=0.1)
    _, state = tx.update(params, tx.init(params), params, batch=batch)
    updates, state = tx.update(grads, state, params, batch=batch)
    return updates, state.momentum


def main():
    normal = np.random.default_rng(0).normal
    trees = [{name: normal(size=shape) for name, shape in SHAPES.items()} for _ in range(2)]
    batch = natgrad.Batch(normal(size=(16, 7)))
    expected = second_step(*trees, batch)
    for axes in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (axes, axes))
        places = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
        placed = [jax.device_put(tree, places) for tree in trees]
        with jax.set_mesh(mesh) if axes == AxisType.Explicit else contextlib.nullcontext():
            actual = second_step(*placed, jax.device_put(batch, NamedSharding(mesh, P("data"))))
        for tree, wanted in zip(actual, expected, strict=True):
            for name, x in tree.items():
                np.testing.assert_allclose(x, wanted[name], atol=1e-12)
                assert x.sharding.is_equivalent_to(places[name], x.ndim), (axes, name, x.sharding)


if __name__ == "__main__":
    main()
