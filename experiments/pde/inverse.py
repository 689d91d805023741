"""How often the interval of an unknown coefficient covers the truth, over many draws of the noise.

The equation is −u″ + k·u³ = f on [0, 1], where k = 2 and u = sin πx. The fit knows f, the boundary values and
noisy observations of u. The network and k are its parameters.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jax import Array

import natgrad
from experiments.common import write_record
from natgrad.likelihoods import Gaussian

TRUTH, NOISE, WIDTH, POINTS, OBSERVATIONS, STEPS = 2.0, 0.01, 10, 100, 40, 100
STUCK = 2  # a fit that misses the observations by this many times the noise is in a false minimum
LEVELS = (0.68, 0.95)


def u(params: Any, x: Array) -> Array:
    slopes, shifts, weights = params["network"]
    return jnp.tanh(slopes * x + shifts) @ weights


def equation(params: Any, x: Array) -> Array:
    return -jax.grad(jax.grad(u, 1), 1)(params, x) + params["k"] * u(params, x) ** 3


def coverage(fits: int, out: Path) -> dict[str, Any]:
    """Write the record inverse.json. Each fit has its own noise, places of observation and first weights."""
    terms = {"inside": (equation, Gaussian()), "edge": (u, Gaussian(0.1)), "data": (u, Gaussian())}
    model = natgrad.Composite(
        {k: natgrad.Model(jax.vmap(f, (None, 0)), lik) for k, (f, lik) in terms.items()}
    )

    @jax.jit
    def fitted(params: Any, batch: Any) -> Any:
        tx = natgrad.natural_gradient(model, batch, structure="dense")

        def step(_: Array, carry: Any) -> Any:
            params, state = carry
            updates, state = tx.update(jax.grad(model.loss)(params, batch), state, params, batch=batch)
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, STEPS, step, (params, tx.init(params)))[0]

    rng, x, results = np.random.default_rng(0), np.linspace(0, 1, POINTS), []
    residuals = jax.jit(model.rms_residual)
    source = np.pi**2 * np.sin(np.pi * x) + TRUTH * np.sin(np.pi * x) ** 3
    with jax.enable_x64(True):
        for _ in range(fits):
            places = rng.random(OBSERVATIONS)
            observed = np.sin(np.pi * places) + NOISE * rng.normal(size=OBSERVATIONS)
            batch = {"inside": (x, source), "edge": (x[[0, -1]], np.zeros(2)), "data": (places, observed)}
            params = fitted({"network": rng.normal(size=(3, WIDTH)), "k": np.zeros(())}, batch)
            error = natgrad.standard_errors(model, params, batch)["k"]
            results.append([params["k"], error, residuals(params, batch)["data"]])

    estimates, errors, misfits = np.array(results).T
    found = misfits < STUCK * NOISE
    covered = {
        str(level): np.abs(estimates - TRUTH) <= scipy.stats.norm.ppf((1 + level) / 2) * errors
        for level in LEVELS
    }
    record = {
        "fits": fits,
        "coverage": {level: own.mean() for level, own in covered.items()},
        "stuck": (~found).sum(),
        "others": {
            "coverage": {level: own[found].mean() for level, own in covered.items()},
            "mean_estimate": estimates[found].mean(),
            "spread_of_estimates": estimates[found].std(),
            "median_standard_error": np.median(errors[found]),
        },
    }
    write_record("inverse", record, directory=out)
    return record
