"""Standard errors of a least-squares fit whose terms have unknown noise, as in an inverse problem.

The fit minimises ½·|r|², where r has the Jacobian R = U·S·Vᵀ. Noise in r moves θ by V·S⁻¹·Uᵀ times that
noise. So with the variance vᵢ in each row of term i, the covariance is the sandwich

    V·S⁻¹·(Σᵢ vᵢ·UᵢᵀUᵢ)·S⁻¹·Vᵀ.

vᵢ is estimated from the term's own residuals, for each of its outputs apart. An equation's is next to zero.
"""

import functools
import warnings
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
from natgrad.model import Batch, Data, Objective, as_data, is_least_squares, parts_of, zero_masked
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, working_dtype

_RANK_DIGITS = (
    0.75  # a singular value counts if it lies within this share of the type's digits of the largest
)
_UNDETERMINED = 1e-4  # the squared part of a parameter in R's null space, from which the data do not fix it
_LEAST_FREEDOM = 0.5  # residual degrees of freedom, below which a term's noise cannot be seen
_UNFINISHED = 0.5  # the share of |r|² that a linear step must not be able to remove
_NO_MINIMUM = (
    "params seem not to minimise model.loss on this batch, so the standard errors may be far off. Fit for "
    "longer, on these points and without balance=True."
)


def standard_errors(model: Objective, params: PyTree, batch: Data) -> PyTree:
    """The standard error of each parameter of a least-squares fit, shaped like `params`.

    It is infinite for a parameter that the data do not determine, such as most of a network's weights. The
    other errors allow for those. Each term's noise is estimated from its residuals, so the likelihoods'
    scales only weigh the terms, and need not be those of the noise.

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

    eps, root = np.finfo(root.dtype).eps, root.astype(float)
    lengths = np.linalg.norm(root, axis=0)
    lengths[lengths == 0] = 1  # columns of one length, so that the parameters' units do not matter
    left, singular, right = scipy.linalg.svd(root / lengths, full_matrices=False)
    kept = singular > eps**_RANK_DIGITS * singular[0]
    left, singular, right = left[:, kept], singular[kept], right[kept]

    variances, blocks = np.zeros(space.size), np.split(left, np.cumsum([len(r) for r in residuals])[:-1])
    for part, r, block in zip(parts, residuals, blocks, strict=True):
        counts = _observations(part.batch)
        r, block = r.astype(float).reshape(-1, len(counts)), block.reshape(-1, len(counts), len(singular))
        noise = np.sum(r**2, 0) / np.maximum(counts - np.sum(block**2, (0, 2)), _LEAST_FREEDOM)
        gains = (block / singular) @ right  # how the noise of each residual moves each parameter
        variances += noise @ np.sum(gains**2, 0)
    if sum(_observations(part.batch).sum() for part in parts) - len(singular) < _LEAST_FREEDOM:
        raise ValueError(
            "The model can fit every row exactly, so the residuals do not show the noise. Use more points, "
            "or fewer parameters."
        )
    r = np.concatenate(residuals).astype(float)
    if np.sum((r @ left) ** 2) > _UNFINISHED * (r @ r):
        warnings.warn(_NO_MINIMUM, RuntimeWarning, stacklevel=2)
    errors = np.where(1 - np.sum(right**2, 0) > _UNDETERMINED, np.inf, np.sqrt(variances) / lengths)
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


def _observations(batch: Batch) -> np.ndarray:
    """For each output of a row, the rows in which it has weight."""
    counted = zero_masked(jnp.ones(batch.targets.shape, int), batch.weights)
    return np.asarray(counted).sum(0).ravel()
