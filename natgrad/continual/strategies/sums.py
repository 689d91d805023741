"""Means and scatters that grow with the data. A symmetric matrix is stored as one triangle."""

import numpy as np
import scipy

from natgrad.checks import NotFiniteError
from natgrad.memory import require_room


def empty_triangles(count: int, width: int) -> np.ndarray:
    """`count` symmetric matrices of zeros, packed."""
    size = count * width * (width + 1) // 2
    require_room("The exact head's statistics", 8 * size, "Lower --expand or --skip, or take fewer features.")
    return np.zeros((count, size // count), np.float32)


def packed(matrix: np.ndarray) -> np.ndarray:
    return matrix[np.tri(len(matrix), dtype=bool)]


def unpacked(triangle: np.ndarray, width: int) -> np.ndarray:
    matrix, lower = np.empty((width, width)), np.tri(width, dtype=bool)
    matrix[lower] = matrix.T[lower] = triangle
    return matrix


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """L, with L·Lᵀ = `matrix`, which is used up."""
    try:
        return scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True)
    except ValueError as error:
        raise NotFiniteError(
            "A head's sums overflowed, or its shrinkage is below their rounding. "
            "Raise --shrinkage, or scale the inputs down."
        ) from error


def merged(count: float, mean: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean with the rows `x` added, and D such that they add DᵀD to the scatter Σ (x − μ)(x − μ)ᵀ.

    This is the update of Chan, Golub and LeVeque, which subtracts no large sums.
    """
    own, share = x.mean(0), len(x) / (count + len(x))
    return mean + share * (own - mean), np.vstack([x - own, np.sqrt(count * share) * (own - mean)])
