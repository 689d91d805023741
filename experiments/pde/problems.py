"""The equations. Each is a few residuals of a network u at one point, with a way to draw those points."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import natgrad
from experiments.pde import solutions
from natgrad.likelihoods import Gaussian

Field = Callable[[Array], Array]  # from a point to the solution's components
Points = dict[str, Array]
CANDIDATES = 4  # for each point that is drawn by its residual


class Term(NamedTuple):
    """`residual(u, point)` should vanish at the points that `place` makes of those in the unit cube."""

    residual: Callable[[Field, Array], Array]
    place: Callable[[Array], Array]
    share: float  # of the points


@dataclass(frozen=True, eq=False)
class Problem:
    """An equation, and the tanh network and number of points with which it is solved."""

    terms: dict[str, Term]
    reference: Callable[[], tuple[np.ndarray, np.ndarray]]  # test points, and the solution there
    widths: tuple[int, ...]
    points: int
    dimension: int = 2
    features: Field = lambda point: point

    def init(self, seed: int) -> list[dict[str, Array]]:
        rng = np.random.default_rng(seed)
        layers = [
            {"w": rng.normal(size=(m, n)) * (2 / (m + n)) ** 0.5, "b": rng.normal(size=n) / 10}
            for m, n in pairwise(self.widths)
        ]
        return jax.device_put(layers)

    def u(self, params: Any, point: Array) -> Array:
        x = self.features(point)
        for layer in params[:-1]:
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return x @ params[-1]["w"] + params[-1]["b"]

    def residuals(self, name: str, params: Any, points: Array) -> Array:
        return jax.vmap(functools.partial(self.terms[name].residual, functools.partial(self.u, params)))(
            points
        )

    @functools.cached_property
    def model(self) -> natgrad.Composite:
        residuals = {name: functools.partial(self.residuals, name) for name in self.terms}
        return natgrad.Composite({name: natgrad.Model(f, Gaussian()) for name, f in residuals.items()})

    def batch(self, params: Any, points: Points) -> dict[str, natgrad.Batch]:
        """The points with targets of zero."""
        shapes = jax.eval_shape(self.model.outputs, params, {name: (x,) for name, x in points.items()})
        return {name: natgrad.Batch(x, jnp.zeros_like(shapes[name])) for name, x in points.items()}

    def draw(self, rng: np.random.Generator, params: Any = None) -> Points:
        """Uniform points. Given `params`, half of the probability goes by the size of the residuals."""
        points = {}
        for name, term in self.terms.items():
            count = round(term.share * self.points)
            x = term.place(rng.random((count * (1 if params is None else CANDIDATES), self.dimension)))
            if params is not None:
                sizes = (
                    np.abs(np.asarray(self._compiled[0](name, params, x), float)).reshape(len(x), -1).sum(1)
                )
                odds = np.nan_to_num(sizes / sizes.mean()) + 1
                x = x[rng.choice(len(x), count, replace=False, p=odds / odds.sum())]
            points[name] = x
        return jax.device_put(points)

    def error(self, params: Any) -> float:
        """The relative L2 error over the test points and all components."""
        points, wanted = self.reference()
        found = np.asarray(self._compiled[1](params, points), float).reshape(wanted.shape)
        return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))

    @functools.cached_property
    def _compiled(self) -> tuple[Callable, Callable]:
        return jax.jit(self.residuals, static_argnums=0), jax.jit(jax.vmap(self.u, (None, 0)))


def derivatives(u: Field, point: Array, axis: int) -> tuple[Array, Array, Array]:
    """u, and its first and second derivatives along an axis."""
    unit = np.eye(len(point), dtype=point.dtype)[axis]
    (value, first), (_, second) = jax.jvp(lambda x: jax.jvp(u, (x,), (unit,)), (point,), (unit,))
    return value, first, second


def gradient_and_laplacian(u: Field, point: Array) -> tuple[Array, Array, Array]:
    """u, its derivative along each axis, and Δu."""

    def along(unit: Array) -> Any:
        return jax.jvp(lambda x: jax.jvp(u, (x,), (unit,)), (point,), (unit,))

    (value, first), (_, second) = jax.vmap(along, out_axes=((None, 0), 0))(
        jnp.eye(len(point), dtype=point.dtype)
    )
    return value, first, second.sum(0)


def _box(low: Any, high: Any) -> Callable[[Array], Array]:
    return lambda unit: np.add(low, np.subtract(high, low) * unit)


def _faces(low: Any, high: Any, faces: list[tuple[int, int]]) -> Callable[[Array], Array]:
    """Points on the box's faces in turn. A face is an axis, and 0 or 1 for its side."""

    def place(unit: Any) -> Array:
        axes, sides = np.resize(faces, (len(unit), 2)).T
        return _box(low, high)(np.where(np.arange(unit.shape[1]) == axes[:, None], sides[:, None], unit))

    return place


def _grid(times: np.ndarray, x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.stack(np.meshgrid(times, x, indexing="ij"), -1).reshape(-1, 2), values.ravel()


def _with_solution(
    residual: Callable, solution: Callable, low: tuple, high: tuple, edge_share: float, **sizes: Any
) -> Problem:
    """A boundary-value problem on a box, whose `solution(numpy, point)` gives the boundary values."""
    dimension = len(low)
    edge = _faces(low, high, [(axis, side) for axis in range(dimension) for side in (0, 1)])

    @functools.cache
    def reference() -> tuple[np.ndarray, np.ndarray]:
        points = _box(low, high)(np.random.default_rng(1000).random((10_000, dimension)))
        return points, solution(np, points.T).T

    terms = {
        "inside": Term(residual, _box(low, high), 1 - edge_share),
        "edge": Term(lambda u, point: u(point) - solution(jnp, point), edge, edge_share),
    }
    return Problem(terms, reference, dimension=dimension, **sizes)


def burgers() -> Problem:
    """uₜ + u·uₓ = ν·uₓₓ with ν = 0.01/π, u(0, x) = −sin πx and u(t, ±1) = 0. A shock forms at x = 0."""

    def inside(u: Field, point: Array) -> Array:
        value, u_x, u_xx = derivatives(u, point, 1)
        return derivatives(u, point, 0)[1] + value * u_x - solutions.BURGERS_VISCOSITY * u_xx

    def edge(u: Field, point: Array) -> Array:
        return u(point) + jnp.sin(jnp.pi * point[1])

    times, x, box = np.linspace(0, 1, 51), np.linspace(-1, 1, 256), ((0, -1), (1, 1))
    terms = {
        "inside": Term(inside, _box(*box), 0.9),
        "edge": Term(edge, _faces(*box, [(0, 0), (1, 0), (0, 0), (1, 1)]), 0.1),
    }
    reference = functools.cache(lambda: _grid(times, x, solutions.burgers(times, x)))
    return Problem(terms, reference, (2, 20, 20, 20, 20, 1), 2800)


def allen_cahn() -> Problem:
    """uₜ = 1e-4·uₓₓ + 5u − 5u³ with u(0, x) = x²·cos πx. The network's features make it periodic in x."""

    def inside(u: Field, point: Array) -> Array:
        value, _, u_xx = derivatives(u, point, 1)
        reaction = 5 * value - 5 * value**3
        return derivatives(u, point, 0)[1] - solutions.ALLEN_CAHN_DIFFUSION * u_xx - reaction

    def start(u: Field, point: Array) -> Array:
        return u(point) - point[1] ** 2 * jnp.cos(jnp.pi * point[1])

    def features(point: Array) -> Array:
        return jnp.stack([point[0], jnp.cos(jnp.pi * point[1]), jnp.sin(jnp.pi * point[1])])

    times, x, box = np.linspace(0, 1, 51), np.linspace(-1, 1, 512, endpoint=False), ((0, -1), (1, 1))
    terms = {"inside": Term(inside, _box(*box), 0.85), "start": Term(start, _faces(*box, [(0, 0)]), 0.15)}
    reference = functools.cache(lambda: _grid(times, x, solutions.allen_cahn(50, 512)))
    return Problem(terms, reference, (3, 20, 20, 20, 20, 1), 2800, features=features)


def helmholtz() -> Problem:
    """Δu + u = (1 − 17π²)·sin πx·sin 4πy on [−1, 1]², with u = 0 on the edge."""

    def solution(xp: Any, point: Array) -> Array:
        return xp.sin(np.pi * point[0]) * xp.sin(4 * np.pi * point[1])

    def inside(u: Field, point: Array) -> Array:
        value, _, laplacian = gradient_and_laplacian(u, point)
        return laplacian + value - (1 - 17 * np.pi**2) * solution(jnp, point)

    return _with_solution(inside, solution, (-1, -1), (1, 1), 0.15, widths=(2, 32, 32, 1), points=2000)


def poisson() -> Problem:
    """−Δu = π²·Σ cos πxᵢ on [0, 1]⁵, with u = Σ cos πxᵢ on the edge."""

    def solution(xp: Any, point: Array) -> Array:
        return xp.cos(np.pi * point).sum(0)

    def inside(u: Field, point: Array) -> Array:
        return gradient_and_laplacian(u, point)[2] + np.pi**2 * solution(jnp, point)

    return _with_solution(inside, solution, (0,) * 5, (1,) * 5, 0.3, widths=(5, 32, 32, 1), points=2000)


def kovasznay() -> Problem:
    """Steady Navier–Stokes flow (u, v, p) at Reynolds number 40, on [−0.5, 1] × [−0.5, 1.5]."""
    viscosity = 1 / 40
    rate = 1 / (2 * viscosity) - (1 / (4 * viscosity**2) + 4 * np.pi**2) ** 0.5

    def solution(xp: Any, point: Array) -> Array:
        decay, angle = xp.exp(rate * point[0]), 2 * np.pi * point[1]
        flow = [1 - decay * xp.cos(angle), rate / (2 * np.pi) * decay * xp.sin(angle)]
        return xp.stack([*flow, (1 - decay**2) / 2])

    def inside(u: Field, point: Array) -> Array:
        value, slopes, laplacian = gradient_and_laplacian(u, point)
        momentum = value[:2] @ slopes[:, :2] + slopes[:, 2] - viscosity * laplacian[:2]
        return jnp.append(momentum, slopes[0, 0] + slopes[1, 1])

    return _with_solution(inside, solution, (-0.5, -0.5), (1, 1.5), 0.2, widths=(2, 32, 32, 3), points=700)


PROBLEMS = {make.__name__: make for make in (burgers, allen_cahn, helmholtz, poisson, kovasznay)}
