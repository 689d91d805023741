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


def ideal_fit(places: np.ndarray, noise: np.ndarray) -> tuple[float, float]:
    """k and its standard error with no network: the noise's regression on ∂u/∂k, by finite differences."""
    grid, spacing = np.linspace(0, 1, 401, retstep=True)
    solution, ones = np.sin(np.pi * grid[1:-1]), np.ones(len(grid) - 2) / spacing**2
    bands = np.stack([-ones, 2 * ones + 3 * TRUTH * solution**2, -ones])
    slopes = np.interp(places, grid, np.pad(scipy.linalg.solve_banded((1, 1), bands, -(solution**3)), 1))
    shift = slopes @ noise / (slopes @ slopes)
    variance = np.sum((noise - shift * slopes) ** 2) / (len(noise) - 1)
    return TRUTH + shift, np.sqrt(variance / (slopes @ slopes))


def figures(estimates: np.ndarray, errors: np.ndarray) -> dict[str, Any]:
    distances = np.abs(estimates - TRUTH) / errors
    return {
        "coverage": {
            str(level): np.mean(distances <= scipy.stats.norm.ppf((1 + level) / 2)) for level in LEVELS
        },
        "median_miss": np.median(np.abs(estimates - TRUTH)),
        "median_standard_error": np.median(errors),
    }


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
            places, noise = rng.random(OBSERVATIONS), NOISE * rng.normal(size=OBSERVATIONS)
            observed = np.sin(np.pi * places) + noise
            batch = {"inside": (x, source), "edge": (x[[0, -1]], np.zeros(2)), "data": (places, observed)}
            params = fitted({"network": rng.normal(size=(3, WIDTH)), "k": np.zeros(())}, batch)
            error = natgrad.standard_errors(model, params, batch)["k"]
            results.append([params["k"], error, residuals(params, batch)["data"], *ideal_fit(places, noise)])

    estimates, errors, misfits, *ideal = np.array(results).T
    stuck = np.sum(misfits > STUCK * NOISE)
    record = {"fits": fits, "stuck": stuck, "natgrad": figures(estimates, errors), "ideal": figures(*ideal)}
    write_record("inverse", record, directory=out)
    return record
