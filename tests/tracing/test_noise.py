import jax
import jax.numpy as jnp
import numpy as np
import scipy

from natgrad.tracing.noise import signs_for_rows


def test_signs_are_uncorrelated_between_places_rows_and_keys_and_do_not_depend_on_the_chunk():
    def drawn(seed, rows):
        return signs_for_rows(jax.random.key(seed), rows, (8, 8), jnp.float32).reshape(len(rows), 64)

    signs = np.asarray(jax.vmap(drawn, (0, None))(jnp.arange(64), jnp.arange(64)))
    assert set(np.unique(signs)) == {-1, 1} and abs(signs.mean()) < 4 / 64**1.5
    for axis in range(3):
        each = np.moveaxis(signs, axis, 0).reshape(64, -1)
        scores = (each @ each.T / 64)[np.triu_indices(64, 1)]
        assert np.abs(scores).max() < 5 and scipy.stats.kstest(scores, "norm").pvalue > 0.001
    np.testing.assert_array_equal(drawn(3, jnp.array([40, 2])), signs[3, [40, 2]])
