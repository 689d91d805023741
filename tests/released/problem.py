"""The model and the runs behind the files in this folder, which has one folder for each release.

The sliced weight has no Kronecker block in fd3a575's files, nor in version 1 of natural_gradient's state.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import natgrad
from natgrad.continual import Method, Settings
from natgrad.likelihoods import Categorical

STRUCTURES = ["dense", "implicit", "diagonal", "kfac", "ekfac"]
OPTIMIZERS = [*STRUCTURES, "scale_by_fisher", "chained-kfac"]
SETTINGS = Settings(stream="split", scenario="class", tasks=2, hidden=(4,), steps=8, curve_points=1)
METHODS = [Method("sgd", rate=0.1), Method("ng", "kfac-ewc", strength=10.0)]


def interrupted_methods():
    """Those of `interrupted/`. The optimizers of the first two carry their states from task to task."""
    return [
        Method("kfac", "kfac-ewc", strength=10.0, fresh=False),
        Method("ng", "kfac-ewc", strength=10.0, fresh=False),
        Method("adam", "ewc", replay=4),
    ]


def finished_methods():
    """Those of `finished/`, which keeps their weights."""
    return [Method("sgd", rate=0.1), Method("kfac", "kfac-ewc", name="ridge", head="ridge", skip=8)]


def apply(p, x):
    return jnp.tanh(jnp.tanh(x @ p["w1"] + p["b1"]) * p["scale"] @ p["sliced"][:3]) @ p["w2"]


MODEL = natgrad.Model(apply, Categorical())


def start():
    normal = np.random.default_rng(0).normal
    shapes = {"w1": (3, 3), "b1": (3,), "scale": (3,), "sliced": (4, 3), "w2": (3, 3)}
    x = normal(size=(32, 3))
    return {name: jnp.asarray(normal(size=s)) for name, s in shapes.items()}, natgrad.Batch(x, x.argmax(1))


def optimizer(name, batch):
    if name == "chained-kfac":
        return optax.chain(optax.clip_by_global_norm(10.0), natgrad.kfac(MODEL, batch, 0.5))
    if name == "scale_by_fisher":
        return optax.chain(natgrad.scale_by_fisher(MODEL, batch, damping=0.1), optax.scale(-0.05))
    return natgrad.natural_gradient(MODEL, batch, structure=name)


def train(tx, params, state, batch, steps):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(MODEL.loss)(params, batch), state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = step(params, state)
    return params, state
