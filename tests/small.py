"""One small network, and its Fisher in every structure."""

import functools

import jax.numpy as jnp
import numpy as np

import natgrad
from natgrad.likelihoods import Categorical


def apply(p, x):
    return jnp.tanh(p["table"][x[0]] * p["scale"] + x[1]) @ p["head"]["w"] + p["head"]["b"]


MODEL = natgrad.Model(apply, Categorical())


def params(seed=0, classes=2):
    normal = np.random.default_rng(seed).normal
    head = {"w": normal(size=(3, classes)), "b": normal(size=classes)}
    return {"table": normal(size=(4, 3)), "scale": normal(size=3), "head": head}


def batch(seed=0):
    rng = np.random.default_rng(seed)
    return natgrad.Batch((rng.integers(0, 4, 12), rng.normal(size=(12, 3))), rng.integers(0, 2, 12))


@functools.cache
def fisher(structure, seed=0):
    if structure == "sum":
        return fisher("kfac", seed) + 0.5 * fisher("diagonal", seed + 1)
    return natgrad.fisher(MODEL, params(seed), batch(seed), structure=structure)
