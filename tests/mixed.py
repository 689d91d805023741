"""A small classifier with each kind of layer that per-example work tells apart."""

import functools

import jax.numpy as jnp
import numpy as np

import natgrad
from natgrad.likelihoods import Categorical


def apply(p, tokens):
    x = jnp.tanh(p["table"][tokens] @ p["shared"]["w"] + p["shared"]["b"]).mean(1) * p["gain"]
    return x @ p["head"]["w"] + p["head"]["b"]


MODEL = natgrad.Model(apply, Categorical())
STRUCTURES = ["dense", "diagonal", "kfac", "ekfac"]


def params(seed=0):
    normal = np.random.default_rng(seed).normal
    layers = {
        name: {"w": normal(size=(2, n)), "b": normal(size=n)} for name, n in (("shared", 2), ("head", 3))
    }
    return {"table": normal(size=(4, 2)), "gain": normal(size=2), **layers}


def batch(seed=0):
    rng = np.random.default_rng(seed)
    return natgrad.Batch(rng.integers(0, 4, (6, 3)), rng.integers(0, 3, 6))


@functools.cache
def fisher(structure, seed=0):
    return natgrad.fisher(MODEL, params(seed), batch(seed), structure=structure)
