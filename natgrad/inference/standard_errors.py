"""Standard errors of a least-squares fit whose terms have unknown noise, as in an inverse problem.

The fit minimises ½·|r|², where r has the Jacobian R = U·S·Vᵀ. Noise in r moves θ by V·S⁻¹·Uᵀ times that
noise. So with the variance vᵢ in each row of term i, the covariance is the sandwich

    V·S⁻¹·(Σᵢ vᵢ·UᵢᵀUᵢ)·S⁻¹·Vᵀ.

vᵢ is estimated from the term's own residuals, for each of its outputs apart. An equation's is next to zero.
A term that the model fits exactly shows no noise, whatever it has. So no error may rest on such terms alone.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from natgrad.checks import PyTree, is_float
from natgrad.estimation.closures import retraced
from natgrad.estimation.in_step import BatchFisher
from natgrad.estimation.root import Sketch, residuals_of, root_of
from natgrad.memory import require_room
from natgrad.model import Data, Objective, Part, as_data, is_least_squares, parts_of, zero_masked
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, working_dtype

_RANK_DIGITS = 0.75  # of the type's digits: how far below the largest a singular value still counts
_UNDETERMINED = 1e-4  # the squared part of a parameter in R's null space, from which the data do not fix it
_LEAST_FREEDOM = 0.5  # residual degrees of freedom, below which a term's noise cannot be seen
_MOST_RELIANCE = 100  # how many times smaller such terms may make an error
_UNFINISHED = 0.5  # the share of |r|² that a linear step must not be able to remove
_NO_MINIMUM = (
    "params seem not to minimise model.loss on this batch, so the standard errors may be far off. Fit for "
    "longer, on these points and without balance=True."
)


def standard_errors(model: Objective, params: PyTree, batch: Data) -> PyTree:
    """The standard error of each parameter of a least-squares fit, shaped like `params`.

    It is infinite for a parameter that the data do not determine, such as most of a network's weights, or
    that only terms with too few rows to show their noise determine. Each term's noise is estimated from its
    residuals, so the likelihoods' scales only weigh the terms, and need not be those of the noise.

    Args:
        model: A `Model` or a `Composite` whose likelihoods are all Gaussian.
        params: The minimum of `model.loss` on `batch`. A fit under `balance=True` minimises another loss.
        batch: All the data. Rows are independent, and a weight divides the variance of its row.
    """
    data = as_data(model, batch)
    if not is_least_squares(model, data):
        raise TypeError("standard_errors takes Gaussian likelihoods. For others, use natgrad.fisher_scoring.")
    if not np.isfinite(model.loss(params, data)):
        raise ValueError("The loss is not finite at params, so they are no fit. Look for NaN in the batch.")
    space, parts = Space.of(params), parts_of(model, data)
    rows = sum(part.batch.targets.size for part in parts)
    require_room("The Jacobian", 8 * rows * space.size, "Fit a smaller network, or use fewer points.")
    root, residuals = jax.device_get(_linearised(retraced(model, params, data), params, data))
    if not np.isfinite(root).all():
        raise ValueError(
            "The model's derivatives are not finite at params. Move or drop the points at which it has none."
        )

    eps, root, r = np.finfo(root.dtype).eps, root.astype(float), np.concatenate(residuals).astype(float)
    sources, counts = _sources(parts)
    left, gains, determined = _inverse(root, eps)
    if counts.sum() - left.shape[1] < _LEAST_FREEDOM:
        raise ValueError(
            "The model can fit every row exactly, so the residuals do not show the noise. Use more points, "
            "or fewer parameters."
        )
    if np.sum((r @ left) ** 2) > _UNFINISHED * (r @ r):
        warnings.warn(_NO_MINIMUM, RuntimeWarning, stacklevel=2)
    freedom = counts - np.bincount(sources, np.sum(left**2, 1))
    noise = (np.bincount(sources, r**2) / np.maximum(freedom, _LEAST_FREEDOM))[sources]
    variances = noise @ gains**2
    if not (seen := ((freedom >= _LEAST_FREEDOM) | (counts == 0))[sources]).all():
        _, gains, still = _inverse(root[seen], eps)
        determined &= still & (noise[seen] @ gains**2 <= _MOST_RELIANCE**2 * variances)
    errors = np.where(determined, np.sqrt(variances), np.inf)
    leaves = zip(
        space.unravel(jnp.asarray(errors, working_dtype(params))), jax.tree.leaves(params), strict=True
    )
    return space.unflatten([error if is_float(leaf) else jnp.zeros_like(error) for error, leaf in leaves])


@functools.partial(jax.jit, static_argnums=0)
@precise
def _linearised(model: Objective, params: PyTree, data: Any) -> tuple[Array, list[Array]]:
    """R, and each part's residuals."""
    parts, size = BatchFisher(model, params, data).parts, Space.of(params).size
    root = root_of(parts, Sketch(jnp.ones(size, working_dtype(params)), size))
    return root.matrix, list(map(residuals_of, parts, root.outputs))


def _inverse(root: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """U, how the noise of each residual moves each parameter, and which parameters R determines."""
    lengths = np.linalg.norm(root, axis=0)
    lengths[lengths == 0] = 1  # columns of one length, so that the parameters' units do not matter
    left, singular, right = scipy.linalg.svd(root / lengths, full_matrices=False)
    kept = singular > eps**_RANK_DIGITS * singular.max(initial=0)
    left, singular, right = left[:, kept], singular[kept], right[kept]
    return left, (left / singular) @ (right / lengths), 1 - np.sum(right**2, 0) <= _UNDETERMINED


def _sources(parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray]:
    """Each residual's source of noise, which is one output of one term, and each source's counted rows."""
    sources, counts = [], np.zeros(0)
    for _, _, batch in parts:
        own = np.asarray(zero_masked(jnp.ones(batch.targets.shape, int), batch.weights)).sum(0).ravel()
        sources.append(np.tile(len(counts) + np.arange(len(own)), len(batch.targets)))
        counts = np.append(counts, own)
    return np.concatenate(sources), counts
