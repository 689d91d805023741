"""What a function's jaxpr shows about the way that it treats a batch."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from natgrad.checks import PyTree, is_float
from natgrad.tracing.interpreter import equations


class Survey(NamedTuple):
    reduces: bool  # it sums over the batch axis, or compares rows, as BatchNorm in training mode does
    noisy: bool  # it draws random numbers for each row, as dropout does


def survey(function: Callable[[PyTree, PyTree], Any], shared: PyTree, rows: PyTree) -> Survey:
    """Trace `function(shared, rows)` on a prime number of rows, which gives the batch axis away."""
    sizes = [
        size for x in jax.tree.leaves((shared, jax.tree.map(lambda x: x[:0], rows))) for size in jnp.shape(x)
    ]
    primes = (n for n in itertools.count(101) if all(n % k for k in range(2, n)))
    prime = next(n for n in primes if all(size % n for size in sizes if size))
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((prime, *x.shape[1:]), x.dtype), rows)

    def batch_axes(variables: Any) -> int:
        return max(
            (sum(n > 0 and n % prime == 0 for n in getattr(v.aval, "shape", ())) for v in variables),
            default=0,
        )

    reduces = noisy = False
    for eqn in equations(jax.make_jaxpr(function)(shared, rows)):
        if any(is_float(v.aval) for v in eqn.outvars if hasattr(v.aval, "dtype")):
            reduces |= batch_axes(eqn.outvars) > 1 or batch_axes(eqn.invars) > batch_axes(eqn.outvars)
        noisy |= eqn.primitive.name == "random_bits" and batch_axes(eqn.outvars) > 0
    return Survey(reduces, noisy)
