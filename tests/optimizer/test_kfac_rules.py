"""`kfac`'s whitening and sizing, each against its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import natgrad
from natgrad.estimation.in_step import BatchFisher
from natgrad.likelihoods import Gaussian
from natgrad.operators import Diagonal
from natgrad.optimizer.blocks import Blocks
from natgrad.optimizer.flattening import flattened
from natgrad.optimizer.kfac import POLICY
from natgrad.optimizer.sizing import SizePolicy, scale_to_size, usual_norm
from natgrad.optimizer.whitening import Whitening

normal = np.random.default_rng(0).normal
PARAMS = {"scale": np.ones(3), "table": np.zeros((50, 4)), "w": np.zeros((4, 3))}
BATCH = natgrad.Batch(jnp.arange(6))


def layers_of(apply, params=PARAMS):
    return BatchFisher(natgrad.Model(apply, Gaussian()), params, BATCH).layers


@pytest.fixture(scope="module")
def layers():
    return layers_of(lambda p, x: jnp.tanh(p["table"][x] @ p["w"]) * p["scale"])


@pytest.fixture(scope="module")
def whiten(layers):
    whitening = Whitening(layers, [x.shape for x in PARAMS.values()], np.dtype(float), None)

    @jax.jit
    def run(estimates, damping, gradient, hessian=None):
        state = whitening.init()
        for weight, estimate in zip((1.0, 0.25), estimates, strict=True):
            state = whitening.refresh(state, estimate, weight, damping, hessian)
        return whitening.apply(state, gradient)

    return run


@pytest.fixture(scope="module")
def sizing(layers):
    tx = scale_to_size(layers, SizePolicy(), decay=0.95**2)
    return tx.init(PARAMS), jax.jit(
        lambda u, state, params: tx.update(u, state, params, largest=jnp.ones(()))
    )


def estimate(scale=1.0):
    g_table, a, g = (scale * (x @ x.T)[None] for x in (normal(size=(n, 2)) for n in (4, 4, 3)))
    return Blocks(
        ((scale * normal(size=(1, 50)) ** 2, g_table), (a, g)), (scale * normal(size=3) ** 2, None, None)
    )


def random_tree():
    return {name: normal(size=x.shape) for name, x in PARAMS.items()}


def level_tree():
    """Of rank one with entries ±1, which neither flattening nor balancing changes."""
    signs = {name: np.sign(normal(size=x.shape)) for name, x in PARAMS.items()}
    return signs | {"w": np.outer(signs["w"][:, 0], signs["w"][0])}


def by_singular_values(matrix):
    u, values, v = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return np.linalg.norm(matrix) * (u * values / np.linalg.norm(values)) @ v


def assert_parallel(actual, expected):
    np.testing.assert_allclose(*(np.ravel(x) / np.linalg.norm(x) for x in (actual, expected)), atol=1e-9)


def damped(factor, damping):
    matrix = np.diag(factor) if factor.ndim == 1 else factor
    return matrix + damping * np.linalg.eigvalsh(matrix).mean() * np.eye(len(matrix))


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_whitening_solves_with_the_running_mean_under_a_relative_damping(whiten, scale):
    old, new, gradient = estimate(scale), estimate(scale), list(random_tree().values())
    mean = jax.tree.map(lambda x, y: 0.75 * x + 0.25 * y, old, new)
    blocks = [damped(mean.diagonal[0], 0.3)]
    blocks += [np.kron(damped(a[0], 0.3), damped(g[0], 0.3)) for a, g in mean.factors]
    for actual, block, g in zip(whiten((old, new), 0.3, gradient), blocks, gradient, strict=True):
        assert_parallel(actual, np.linalg.solve(block, g.ravel()))


def test_zero_factors_leave_the_gradient_as_it_is(whiten):
    gradient = list(random_tree().values())
    for actual, g in zip(whiten((estimate(0.0), estimate(0.0)), 0.0, gradient), gradient, strict=True):
        np.testing.assert_allclose(actual, g)


def test_a_stiff_penalty_leaves_the_step_to_the_directions_that_it_does_not_hold(whiten):
    held = {name: 1e8 * np.ones(x.shape) for name, x in PARAMS.items()}
    for x in held.values():
        x[0] = 0
    for step in whiten((estimate(), estimate()), 0.1, list(random_tree().values()), Diagonal.of(held)):
        assert np.abs(step[1:]).max() < 1e-3 * np.abs(step[0]).max()


@pytest.mark.parametrize(("own", "size"), [(0.0, 3**0.5), (1.0, 3**0.5), (16 * 3**0.5, 4 * 3**0.5)])
def test_a_step_has_the_usual_norm_or_its_geometric_mean_with_the_layers_own(sizing, own, size):
    (state, update), direction = sizing, level_tree()
    params = jax.tree.map(lambda x: own * x / np.linalg.norm(x), random_tree())
    step, state = update(direction, state, params)
    for name in ("w", "scale"):
        np.testing.assert_allclose(step[name], size * direction[name] / np.linalg.norm(direction[name]))
    np.testing.assert_allclose(state.step_norm, np.sqrt(sum((x**2).sum() for x in step.values())))


@pytest.mark.parametrize("rows", [1, 5, 50])
def test_a_row_of_a_table_moves_as_far_however_few_rows_move(sizing, rows):
    (state, update), table = sizing, 7 * np.sign(normal(size=(50, 4))) * (np.arange(50) < rows)[:, None]
    step, _ = update(random_tree() | {"table": table}, state, PARAMS)
    np.testing.assert_allclose(step["table"], np.sign(table))


def test_a_step_shrinks_with_its_direction_until_the_peak_is_forgotten(sizing):
    (state, update), direction = sizing, level_tree()
    first, state = update(direction, state, PARAMS)
    for t in range(1, 30):
        step, state = update(jax.tree.map(lambda x: x / 10, direction), state, PARAMS)
        np.testing.assert_allclose(step["w"], min(3 * 0.1 / 0.95**t, 1) * np.asarray(first["w"]))


def test_each_output_is_divided_by_the_root_of_its_running_share(sizing):
    (state, update), share = sizing, 0
    for _ in range(4):
        direction = jax.tree.map(lambda x: x * np.geomspace(1, 1e-2, x.shape[-1]), random_tree())
        flat = by_singular_values(direction["w"])
        squares = (flat**2).sum(0)
        share = 0.9 * share + 0.1 * squares / squares.mean()
        step, state = update(direction, state, PARAMS)
        assert_parallel(step["w"], flat / np.sqrt(share / share.mean() + 0.01))
        assert_parallel(step["scale"], direction["scale"])


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (5, 1)])
def test_flattening_maps_the_singular_values_and_keeps_the_norm(shape):
    matrix = normal(size=shape) * np.geomspace(1, 1e-2, shape[1])
    actual = flattened(jnp.stack([matrix, 1e6 * matrix, 0 * matrix]))
    expected = by_singular_values(matrix)
    np.testing.assert_allclose(actual, [expected, 1e6 * expected, 0 * expected], rtol=1e-8)


@pytest.mark.parametrize(("step", "momentum"), [(0, 0.75), (300, 0.9), (800, 0.95), (10**6, 0.95)])
def test_the_momentum_grows_with_the_run(step, momentum):
    assert POLICY.momentum_at(jnp.asarray(float(step))) == pytest.approx(momentum)


def test_a_table_that_is_also_the_last_layer_is_sized_as_that():
    (tied,) = layers_of(lambda table, x: jnp.tanh(table[x]) @ table.T, PARAMS["table"])
    assert usual_norm(tied) == 50**0.5
