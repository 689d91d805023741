"""A compiled training loop, and a small problem for it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import natgrad
from natgrad.likelihoods import Categorical


def apply(p, x):
    return jnp.tanh(x @ p["w1"] + p["b1"]) * p["scale"] @ p["w2"]


MODEL = natgrad.Model(apply, Categorical())


def problem(dtype=float, rows=32):
    normal = np.random.default_rng(0).normal
    params = {
        "w1": normal(size=(3, 3)) / 2,
        "b1": np.zeros(3),
        "scale": np.ones(3),
        "w2": normal(size=(3, 3)) / 2,
    }
    x = normal(size=(rows, 3))
    return jax.tree.map(lambda p: jnp.asarray(p, dtype), params), natgrad.Batch(
        jnp.asarray(x, dtype), x.argmax(1)
    )


def stepper(model, tx):
    def step(params, state, batch, **extra):
        loss, grads = jax.value_and_grad(model.loss)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch, **extra)
        return optax.apply_updates(params, updates), state, loss

    return step


def train(model, tx, params, batch, steps, **extra):
    """`batch` is one batch, or a function of the step. Returns the parameters, the state and the losses."""

    def body(carry, i):
        *carry, loss = stepper(model, tx)(*carry, batch(i) if callable(batch) else batch, **extra)
        return tuple(carry), loss

    carry, losses = jax.lax.scan(body, (params, tx.init(params)), jnp.arange(steps))
    return *carry, losses
