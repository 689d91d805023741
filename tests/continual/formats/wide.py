"""The program of `wide-1/`, a run that version 1 left after the first of its tasks.

Its labels run on across the tasks, its network scales the bytes itself, and its optimizer has a closure.
"""

import jax.numpy as jnp
import numpy as np
import optax

from natgrad.continual import Method, Network, Settings, Task

X = np.random.RandomState(0).randint(256, size=(40, 2, 2)).astype(np.uint8)
TASKS = [Task(*[(X, 2 * task + (X[:, 0, task] > 127))] * 2) for task in range(2)]
SETTINGS = Settings(scenario="task", steps=5, batch_size=8, curve_points=1)


def method(momentum):
    return Method(lambda rate: optax.sgd(rate, momentum), name="heavy", rate=0.5)


def network(outputs):
    return Network(
        lambda key, x: jnp.zeros((4, outputs)), lambda w, x: x.reshape(-1, 4).astype("f") / 255 @ w
    )
