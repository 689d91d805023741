"""One Gaussian in two parameterisations: gradient descent takes two paths, and natural gradient one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import natgrad
from experiments.common import RESULTS, write_record
from natgrad.continual.reports.style import COLORS, figure, save_figure
from natgrad.likelihoods import HeteroscedasticGaussian

START = (-1.0, 1.0)  # μ and σ
RATES = 0.1 / 2 ** np.arange(8)
# Each parameterisation, as a map from (μ, σ) and a map back.
FORMS = {
    "(μ, log σ)": (lambda m, s: (m, jnp.log(s)), lambda a, b: (a, jnp.exp(b))),
    "(μ/σ, 1/σ)": (lambda m, s: (m / s, 1 / s), lambda a, b: (a / b, 1 / b)),
}
METHODS = {"Gradient descent": False, "Natural gradient": True}


def follower(
    to: Callable, back: Callable, natural: bool, y: np.ndarray, duration: float
) -> Callable[[float], np.ndarray]:
    """A function from the rate to the path (μ, σ), seen at the times that the largest rate steps on."""

    def apply(theta: jax.Array, x: jax.Array) -> jax.Array:
        mean, scale = back(*theta)
        return x * jnp.array([mean, jnp.log(scale)])

    model, batch = natgrad.Model(apply, HeteroscedasticGaussian()), (np.ones((len(y), 1)), y)

    def step(rate: float, _: int, theta: jax.Array) -> jax.Array:
        direction = jax.grad(model.loss)(theta, batch)
        if natural:
            direction = natgrad.fisher(model, theta, batch, structure="dense").solve(direction)
        return theta - rate * direction

    @jax.jit
    def path(rate: float) -> jax.Array:
        def stretch(theta: jax.Array, _: None) -> tuple:
            steps = jnp.round(RATES[0] / rate).astype(int)
            return jax.lax.fori_loop(0, steps, partial(step, rate), theta), jnp.array(back(*theta))

        return jax.lax.scan(stretch, jnp.array(to(*START)), length=round(duration / RATES[0]))[1]

    return lambda rate: np.asarray(path(rate))


def main(*, duration: float = 60, out: Path = RESULTS / "inference") -> None:
    """Write parameterisations.json and its figure to `out`. `duration` is the rate times the steps."""
    y = np.random.default_rng(0).normal(1.0, 0.6, size=20)
    record = {"rates": RATES, "duration": duration, "start": START, "optimum": [y.mean(), y.std()], "gap": {}}
    with jax.enable_x64(True), figure(1, 3, size=(7.6, 2.7)) as (fig, axes):
        axes[1].sharey(axes[0])
        for ax, color, (method, natural) in zip(axes, COLORS[2:], METHODS.items(), strict=False):
            followers = [follower(*maps, natural, y, duration) for maps in FORMS.values()]
            paths = np.array([[follow(rate) for rate in RATES] for follow in followers])
            record["gap"][method] = np.linalg.norm(paths[0] - paths[1], axis=-1).max(1)
            for path, form, dashes in zip(paths[:, -1], FORMS, ("-", "--"), strict=True):
                ax.plot(*path.T, dashes, label=f"in {form}")
            for name, point, marker in (
                ("Start", START, "o"),
                ("Maximum likelihood", record["optimum"], "*"),
            ):
                ax.plot(*point, marker, color="black", label=name)
            ax.set(xlabel="Mean μ", ylabel="Scale σ", title=method)
            axes[2].loglog(RATES, record["gap"][method], "o-", color=color, markersize=3, label=method)
        axes[1].legend(loc="lower left")
        axes[2].set(xlabel="Step size", ylabel="Largest distance in (μ, σ)", title="Between the two paths")
        axes[2].legend(loc="upper left", bbox_to_anchor=(0, 0.9))
        write_record("parameterisations", record, directory=out)
        save_figure(fig, out / "parameterisations.png")


if __name__ == "__main__":
    tyro.cli(main)
