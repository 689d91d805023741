import contextlib

import jax


@contextlib.contextmanager
def free_promotion():
    """JAX's default rules, under which users write their models."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
