"""The network of `sliced-1/`, a run that version 1 left after the first of its tasks."""

import jax.numpy as jnp
import numpy as np

from natgrad.continual import Method, Network, Settings, Task

X = np.random.RandomState(0).normal(size=(40, 3))
TASKS = [Task(*[(X, np.int32(X[:, column] > 0))] * 2) for column in range(3)]
SETTINGS = Settings(steps=5, batch_size=8, curve_points=1)
METHOD = Method("sgd", "kfac-ewc", strength=3)


def network(outputs):
    return Network(lambda key, x: jnp.zeros((4, outputs)), lambda w, x: x @ w[:3])
