"""SOAP (Vyas and others, 2024): Adam in the eigenbases of the running means of G·Gᵀ and Gᵀ·G."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array


class SoapLeaf(NamedTuple):
    mean: Array
    square: Array  # in the bases
    factors: tuple[Array, Array]
    bases: tuple[Array, Array]


def soap(b1: float = 0.95, b2: float = 0.99, period: int = 5) -> optax.GradientTransformation:
    """The direction, without a rate or a sign. A vector counts as a matrix of one row."""

    def init(params: Any) -> tuple[Array, list[SoapLeaf]]:
        def leaf(x: Array) -> SoapLeaf:
            left, right = (jnp.eye(n, dtype=x.dtype) for n in x.shape)
            return SoapLeaf(jnp.zeros_like(x), jnp.zeros_like(x), (0 * left, 0 * right), (left, right))

        return jnp.zeros((), jnp.int32), [leaf(jnp.atleast_2d(x)) for x in jax.tree.leaves(params)]

    def update(grads: Any, state: tuple[Array, list[SoapLeaf]], params: Any = None) -> tuple[Any, Any]:
        count, (leaves, structure) = state[0] + 1, jax.tree.flatten(grads)
        matrices = list(map(jnp.atleast_2d, leaves))
        factors = [
            (b2 * old.factors[0] + (1 - b2) * g @ g.T, b2 * old.factors[1] + (1 - b2) * g.T @ g)
            for old, g in zip(state[1], matrices, strict=True)
        ]
        bases = jax.lax.cond(
            count % period == 1,
            lambda: jax.tree.map(lambda factor: jnp.linalg.eigh(factor)[1], factors),
            lambda: [old.bases for old in state[1]],
        )
        directions, new = [], []
        for old, g, pair, (left, right) in zip(state[1], matrices, factors, bases, strict=True):
            mean = b1 * old.mean + (1 - b1) * g
            square = b2 * old.square + (1 - b2) * (left.T @ g @ right) ** 2
            unbiased = (
                optax.tree.bias_correction(mean, b1, count),
                optax.tree.bias_correction(square, b2, count),
            )
            directions.append(
                left @ (left.T @ unbiased[0] @ right / (jnp.sqrt(unbiased[1]) + 1e-12)) @ right.T
            )
            new.append(SoapLeaf(mean, square, pair, (left, right)))
        shaped = [x.reshape(leaf.shape) for x, leaf in zip(directions, leaves, strict=True)]
        return jax.tree.unflatten(structure, shaped), (count, new)

    return optax.GradientTransformation(init, update)
