"""Level a direction's largest singular values, so that no few of them take the whole step.

For X = U/‖U‖, a Newton–Schulz step is X ← p(X·Xᵀ)·X, which maps each singular value σ to σ·p(σ²). Small ones
grow 3.4-fold, and none passes 1.21. Five steps, as in Muon, make nearly all of them equal. Two cut down those
above a twelfth of the norm, and leave the others in the proportions that the Fisher gave them.
"""

import jax.numpy as jnp
from jax import Array

# p(s) = 3.4445 − 4.775·s + 2.0315·s², from Jordan et al., "Muon: an optimizer for hidden layers" (2024).
_COEFFICIENTS = 3.4445, -4.775, 2.0315


def flattened(direction: Array) -> Array:
    """Two Newton–Schulz steps on each matrix of a stack, at its own norm. Both act on the shorter side."""
    wide = direction.shape[1] <= direction.shape[2]
    gram = direction @ direction.mT if wide else direction.mT @ direction
    gram = gram / jnp.maximum(jnp.trace(gram, axis1=1, axis2=2), jnp.finfo(gram.dtype).tiny)[:, None, None]
    first = _polynomial(gram)
    both = _polynomial(first @ gram @ first) @ first
    result = both @ direction if wide else direction @ both
    before, after = (jnp.sqrt((x**2).sum((1, 2), keepdims=True)) for x in (direction, result))
    return result * jnp.where(after > 0, before / after, 1)


def _polynomial(gram: Array) -> Array:
    a, b, c = _COEFFICIENTS
    return a * jnp.eye(gram.shape[1], dtype=gram.dtype)[None] + b * gram + c * gram @ gram
