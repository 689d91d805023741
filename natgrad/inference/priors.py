"""A Gaussian prior's precision and mean, each one value, or one for each subtree of the parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import PyTree, is_float, require_scalar
from natgrad.operators.space import Space, as_float


def by_leaf(name: str, tree: PyTree, space: Space) -> list[Any]:
    """The value of `tree` that covers each leaf of the parameters. Leaves under one share that object."""
    structure: Any
    values, structure = jax.tree.flatten(tree, is_leaf=lambda x: x is None)
    try:
        subtrees = structure.flatten_up_to(space.unflatten(space.paths))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be shaped like params, with one value a subtree: {error}") from None
    return [value for value, subtree in zip(values, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def require_prior(precision: PyTree, mean: PyTree, space: Space, *, proper: bool = False) -> None:
    """A flat prior, of precision 0, has to be that for all parameters, and is not `proper`."""
    taus = by_leaf("prior_precision", precision, space)
    if all(tau is None for tau in taus):
        raise ValueError(
            "prior_precision is None throughout, which holds every parameter fixed. Give a number."
        )
    is_single = jax.tree_util.all_leaves([precision])
    for path, shape, tau, mu in zip(
        space.paths, space.shapes, taus, by_leaf("prior_mean", mean, space), strict=True
    ):
        if tau is not None:
            name = "prior_precision" if is_single else f"prior_precision for params{path}, unless it is None,"
            require_scalar(name, tau, positive=proper or not is_single)
        if mu is not None and np.shape(mu) not in ((), shape):
            raise ValueError(
                f"prior_mean for params{path} must have shape () or {shape}; got {np.shape(mu)}."
            )


def squared_distances(params: PyTree, mean: PyTree, space: Space) -> list[Any]:
    """‖θ − μ‖² for each leaf. Integers have none."""
    pairs = zip(jax.tree.leaves(params), by_leaf("prior_mean", mean, space), strict=True)
    return [
        jnp.sum((as_float(x) - (0 if mu is None else mu)) ** 2) if is_float(x) else 0.0 for x, mu in pairs
    ]
