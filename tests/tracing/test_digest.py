import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from natgrad.tracing.digest import digest

X = jax.ShapeDtypeStruct((3,), np.float32)


def made(table=(1, 2, 3), step=jnp.sin, length=2, seed=0):
    table, key = np.float32(table), jax.random.key(seed)

    def function(x):
        x = jax.lax.scan(lambda h, _: (step(h) * table, None), x, length=length)[0]
        x = jax.lax.cond(x[0] > 0, jax.checkpoint(jax.nn.relu), jnp.cos, x)
        return jax.pure_callback(np.negative, X, x) + jax.random.normal(key, (3,), np.float32)

    return function


def test_only_functions_that_compute_the_same_share_a_digest():
    others = made(table=(1, 2, 4)), made(step=jnp.tanh), made(length=3), made(seed=1)
    assert digest(made(), X) == digest(made(), X)
    assert len({digest(function, X) for function in (made(), *others)}) == 5


@pytest.mark.slow
@pytest.mark.float32
def test_another_process_gives_the_same_digest():
    script = "from tests.tracing.test_digest import *; print(digest(made(), X))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == digest(made(), X)
