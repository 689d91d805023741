"""The damped normal equations of a stored matrix A, solved through the smaller of AᵀA and AAᵀ.

A is R, the root of the Fisher, where that is affordable. Otherwise it is R·Ω for a random sketch Ω, which
narrows smoothly as the problem grows. So the cost of the solve levels off, and never jumps.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from natgrad.estimation.root import Sketch
from natgrad.memory import require_room

MAX_PRODUCTS = 2**38  # multiplications in a whole Gram matrix, which one core does in some five seconds
_ACCELERATOR_GAIN = 16  # how many times more a GPU or a TPU may spend
_MAX_ENTRIES = 2**27  # of A: a gigabyte in float64
_LEAST_COLUMNS = 512  # that memory must find room for, however many rows there are
_BLOCK, _MAX_BLOCKS = 224, 6  # smaller blocks multiply slowly, and more take long to compile


def affordable_columns(rows: int) -> int:
    """The most columns of A. Its Gram matrix costs its shorter side squared, times its longer side."""
    products = MAX_PRODUCTS * (1 if jax.default_backend() == "cpu" else _ACCELERATOR_GAIN)
    by_cost = max(products // rows**2, math.isqrt(products // rows), 1)
    return min(by_cost, max(_MAX_ENTRIES // rows, _LEAST_COLUMNS))


def has_room(rows: int, parameters: int) -> bool:
    """Whether even the narrowest A keeps within the limit of memory."""
    return rows * min(parameters, _LEAST_COLUMNS) <= _MAX_ENTRIES


def require_room_for(rows: int, parameters: int) -> None:
    size = 8 * rows * min(parameters, affordable_columns(rows))
    require_room("The Jacobian", size, "Use fewer points a step, and draw new ones at each step.")


def affordable_sketch(free: Array, rows: int, step: Array) -> Sketch:
    """The widest Ω, with new signs at each step. `free` is 0 for a frozen parameter, and otherwise 1."""
    if (width := affordable_columns(rows)) >= len(free):
        return Sketch(free, len(free))
    key = jax.random.fold_in(jax.random.key(0), step)
    return Sketch(free * jax.random.rademacher(key, free.shape, free.dtype), width)


def _upper_gram(x: Array) -> Array:
    """x·xᵀ on and above the diagonal. In blocks, that is little over half the work of the whole."""
    blocks = jnp.array_split(x, min(max(len(x) // _BLOCK, 1), _MAX_BLOCKS))
    strips = [jnp.hstack([a @ b.T for b in blocks[i:]]) for i, a in enumerate(blocks)]
    return jnp.vstack([jnp.pad(strip, [(0, 0), (len(x) - strip.shape[1], 0)]) for strip in strips])


class NormalEquations:
    """The equation Aᵀr + damping·x + e = 0, for A = diag(scales)·matrix, written in an unknown z.

    In parameter space z is x. In sample space, which is the smaller if A is wide, x = Aᵀz − e/damping, and
    the equation holds if r + damping·z = 0. Either way, where r = r₀ + A·x, the left side has the derivative
    gram + damping·I in z.
    """

    def __init__(self, matrix: Array, scales: Array) -> None:
        self._matrix, self._scales, self._in_samples = matrix, scales, len(matrix) < matrix.shape[1]
        scaled = scales[:, None] * matrix
        self.gram = _upper_gram(scaled if self._in_samples else scaled.T)

    def push(self, x: Array) -> Array:
        """A·x."""
        return self._scales * (self._matrix @ x)

    def pull(self, r: Array) -> Array:
        """Aᵀr."""
        return (self._scales * r) @ self._matrix

    def column_squares(self) -> Array:
        """The diagonal of AᵀA."""
        return self._scales**2 @ self._matrix**2 if self._in_samples else self.gram.diagonal()

    def point(self, z: Array, e: Array, damping: Array) -> Array:
        """x."""
        return self.pull(z) - e / damping if self._in_samples else z

    def defect(self, z: Array, r: Array, e: Array, damping: Array) -> Array:
        """The left side."""
        return damping * z + (r if self._in_samples else self.pull(r) + e)

    def linear_at_zero(self, r: Array, e: Array, damping: Array) -> Array:
        """r + A·x, at z = 0."""
        return r - self.push(e) / damping if self._in_samples else r

    def least_damping(self, trace: Array) -> Array:
        """Next to none in parameter space, where rounding goes by each parameter's own curvature."""
        eps = jnp.finfo(trace.dtype).eps
        return eps * trace * (1 / len(self.gram) if self._in_samples else eps)

    def factorised(self, damping: Array) -> Callable[[Array], Array]:
        """b ↦ (gram + damping·I)⁻¹·b, but for rounding. It gives NaN if that defeats Cholesky."""
        gram = self.gram
        shifted = gram + jnp.where(
            jnp.eye(len(gram), dtype=bool), jnp.maximum(damping, jnp.finfo(gram.dtype).eps * gram), 0
        )
        # LAPACK stores by columns, so these transposes save a copy at each solve.
        upper = jax.lax.optimization_barrier(jax.lax.linalg.cholesky(shifted.T, symmetrize_input=False).T)
        return lambda b: cho_solve((upper.T, True), b)
