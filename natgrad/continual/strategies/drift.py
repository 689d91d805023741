"""The drift of the features under an exact head: the units that a penalty takes, and a map that undoes it."""

import numpy as np
import scipy

from natgrad.continual.strategies.sums import cholesky

_SHRINKAGE = 0.1  # of the mean variance; without it, directions in which nothing varies would count the most


def whitening(features: np.ndarray) -> np.ndarray:
    """M with M·Mᵀ ∝ (Σ + 0.1·v·I)⁻¹, for the covariance Σ of `features` [n, d] and its mean eigenvalue v.

    A head can read any direction, however little it varies, so ‖Δ·M‖² is what a drift Δ can cost it.
    The rows of `features`·M have a total variance of 1, which frees a penalty's strength of their scale.
    """
    centred = features - features.mean(0, dtype=float)
    covariance, identity = centred.T @ centred / len(centred), np.eye(centred.shape[1])
    root = cholesky(covariance + _SHRINKAGE * (np.diag(covariance).mean() or 1) * identity)
    matrix = scipy.linalg.solve_triangular(root, identity, lower=True).T
    return np.asarray(matrix / np.sqrt(np.vdot(matrix, covariance @ matrix) or 1), np.float32)


def drift_map(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, b and C such that `after` = `before`·A + b, plus noise of covariance C, for features [n, d].

    A − I is a ridge fit to the drift, so the map is the identity in directions that these rows do not show.
    """
    mean, identity = before.mean(0, dtype=float), np.eye(before.shape[1])
    centred, drift = before - mean, np.subtract(after, before, dtype=float)
    scatter = centred.T @ centred
    root = cholesky(scatter + _SHRINKAGE * (np.trace(scatter) / len(before) or 1) * identity)
    slope = scipy.linalg.cho_solve((root, True), centred.T @ drift)
    residual = drift - drift.mean(0) - centred @ slope
    return identity + slope, drift.mean(0) - mean @ slope, residual.T @ residual / len(before)
