"""KL(θ ‖ θ + δ) against ½δᵀFδ as δ shrinks, and how far each approximate Fisher is from the exact one."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_digits

import natgrad
from experiments.common import RESULTS, write_record
from natgrad.continual.reports.style import COLORS, figure, save_figure
from natgrad.likelihoods import Categorical, Poisson

LENGTHS = np.logspace(-4, 0, 9)
DIRECTIONS = 20
STEPS = 300
FORMS = {
    "Diagonal": {"structure": "diagonal"},
    "K-FAC": {"structure": "kfac"},
    "EKFAC": {"structure": "ekfac"},
    "Empirical": {"structure": "dense", "estimator": "empirical"},
}


def network(params: dict, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def train(model: natgrad.Model, params: dict, batch: tuple) -> dict:
    tx = optax.adam(1e-2)

    def step(_: int, carry: tuple) -> tuple:
        updates, state = tx.update(jax.grad(model.loss)(carry[0], batch), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, STEPS, step, (params, tx.init(params)))[0]


def expansion(model: natgrad.Model, params: dict | np.ndarray, batch: tuple) -> dict:
    """Means over random directions at each length, and the power of the length that the error follows."""
    theta, unravel = ravel_pytree(params)
    fisher = natgrad.fisher(model, params, batch, structure="dense")
    directions = np.random.default_rng(0).normal(size=(DIRECTIONS, theta.size))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    @jax.jit
    def both(delta: jax.Array) -> tuple:
        return natgrad.kl(model, params, unravel(theta + delta), batch), fisher.quadratic(unravel(delta)) / 2

    kl, quadratic = np.array([[both(length * d) for length in LENGTHS] for d in directions]).T
    error, fitted = np.abs(kl - quadratic).mean(1), (LENGTHS >= 1e-3) & (LENGTHS <= 1e-1)
    power = np.polyfit(np.log(LENGTHS[fitted]), np.log(error[fitted]), 1)[0]
    return {"kl": kl.mean(1), "quadratic": quadratic.mean(1), "error": error, "power": power}


def distances(model: natgrad.Model, params: dict, batch: tuple) -> dict:
    """‖approximation − F‖ / ‖F‖ in the Frobenius norm."""
    exact = natgrad.fisher(model, params, batch, structure="dense").to_dense()
    forms = {name: natgrad.fisher(model, params, batch, **options) for name, options in FORMS.items()}
    return {name: np.linalg.norm(f.to_dense() - exact) / np.linalg.norm(exact) for name, f in forms.items()}


def draw(record: dict, path: Path) -> None:
    with figure(1, 2, size=(7.2, 2.9)) as (fig, (left, right)):
        for (name, result), color in zip(record["expansion"].items(), COLORS, strict=False):
            left.loglog(LENGTHS, result["kl"], "--", color=color, linewidth=1, label=f"{name}: KL")
            label = f"{name}: error, slope {result['power']:.2f}"
            left.loglog(LENGTHS, result["error"], "o-", color=color, markersize=3, label=label)
        left.set(
            xlabel=r"$\|\delta\|$",
            ylabel="Nats",
            title=r"KL, and the error of $\frac{1}{2}\delta^\top F\delta$",
        )
        left.set_ylim(1e-19, 10)
        left.legend(loc="lower right", handlelength=1.6, fontsize=7.5)
        for i, (stage, values) in enumerate(record["distance"].items()):
            places = np.arange(len(FORMS)) + 0.38 * (i - 0.5)
            bars = right.bar(places, list(values.values()), 0.36, color=COLORS[2 + i], label=stage)
            right.bar_label(bars, fmt="%.2f", fontsize=7, padding=1)
        right.set_xticks(range(len(FORMS)), list(FORMS))
        right.set(
            ylabel="Relative Frobenius error",
            title="Distance from the network's exact Fisher",
            ylim=(0, 1.25),
        )
        right.xaxis.grid(False)
        right.legend(ncols=2, loc="upper center")
        save_figure(fig, path)


def main(images: int | None = None, out: Path = RESULTS / "fisher") -> None:
    """Write kl_expansion.json and its figure.

    Args:
        images: How many of the digits to use. None takes them all.
        out: The folder for the record and the figure.
    """
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    x, y = load_digits(return_X_y=True)
    digits, model = (x[:images] / 16, y[:images]), natgrad.Model(network, Categorical())
    start = {"w1": rng.normal(size=(64, 8)) / 8, "w2": rng.normal(size=(8, 10)) / 8**0.5}
    start |= {"b1": np.zeros(8), "b2": np.zeros(10)}
    trained = train(model, start, digits)
    poisson = natgrad.Model(lambda w, x: x @ w, Poisson())
    record = {
        "network": "64-8-10, tanh, on scikit-learn's digits",
        "adam_steps": STEPS,
        "lengths": LENGTHS,
        "directions": DIRECTIONS,
        "expansion": {
            "Poisson": expansion(poisson, rng.normal(size=5) / 2, (rng.normal(size=(500, 5)),)),
            "Network": expansion(model, trained, digits),
        },
        "distance": {
            "At the start": distances(model, start, digits),
            "Trained": distances(model, trained, digits),
        },
    }
    write_record("kl_expansion", record, directory=out)
    draw(record, out / "kl_expansion.png")


if __name__ == "__main__":
    tyro.cli(main)
