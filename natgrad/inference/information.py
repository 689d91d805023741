"""The information nF = RᵀR at one θ, factored so that units affect neither its rank nor its accuracy."""

from typing import NamedTuple

import numpy as np

from natgrad.inference import objective
from natgrad.inference.objective import FitProblem

# Forming RᵀR squares the condition. Past this one, fewer than ten digits are left, so R itself is factored.
MAX_CONDITION = 1e6
# A singular value this far below the largest is rounding: some 1e5 times float64's, to allow for long sums.
RANK_TOLERANCE = 1e-11
# A parameter is undetermined if a null vector leans on it by more than this, over the least singular value.
NULL_TOLERANCE = 1e-12


class Information(NamedTuple):
    """nF = rootᵀ·root, whose inverse is basis·basisᵀ but for the `undetermined` parameters."""

    root: np.ndarray  # [p, p]
    basis: np.ndarray  # [p, rank]
    undetermined: np.ndarray  # [p]

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def scales(self) -> np.ndarray:
        """√diag(nF)."""
        return np.linalg.norm(self.root, axis=0)


def information_at(problem: FitProblem, theta: np.ndarray) -> Information | None:
    """None if it is not finite."""
    matrix = problem.total(objective.information, theta)
    if not np.isfinite(matrix).all():
        return None
    scale = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1))
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    singular = np.sqrt(np.abs(values))
    if MAX_CONDITION * values[0] <= values[-1]:
        triangle = np.zeros_like(matrix)
        for rows in problem.each(objective.rows, theta):
            triangle = np.linalg.qr(np.vstack([triangle, rows / scale]), mode="r")
        vectors, singular, _ = np.linalg.svd(triangle.T)
    kept = singular > RANK_TOLERANCE * singular.max()
    leaning = np.linalg.norm(vectors[:, ~kept], axis=1)
    return Information(
        root=(vectors * singular).T * scale,
        basis=vectors[:, kept] / singular[kept] / scale[:, None],
        undetermined=leaning > NULL_TOLERANCE / singular[kept].min(initial=1),
    )
