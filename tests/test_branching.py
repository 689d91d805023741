import jax
import numpy as np

from natgrad.branching import when


def test_under_vmap_a_change_runs_only_when_some_lane_is_due():
    calls = []

    def change(x):
        jax.debug.callback(lambda: calls.append(1))
        return x + 1

    lanes = jax.jit(jax.vmap(lambda due, x: when(due, change, x)))
    assert lanes(np.array([False, False]), np.zeros(2)).tolist() == [0, 0]
    jax.effects_barrier()
    assert not calls
    assert lanes(np.array([False, True]), np.zeros(2)).tolist() == [0, 1]
