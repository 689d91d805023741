"""Every operator agrees with NumPy on its own dense form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import natgrad
from natgrad.likelihoods import Gaussian
from natgrad.operators.iterative import lanczos
from tests import small
from tests.oracle import flatten

EXPLICIT = ["dense", "diagonal", "kfac", "ekfac"]
V = small.params(5)


@pytest.mark.slow
@pytest.mark.parametrize("structure", [*EXPLICIT, "implicit", "sum"])
def test_products_and_solves(structure):
    fisher, v = small.fisher(structure), flatten(V)
    matrix = np.asarray(fisher.to_dense())
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-14)
    np.testing.assert_allclose(flatten(fisher.matvec(V)), matrix @ v, atol=1e-13)
    np.testing.assert_allclose(flatten(fisher.diagonal()), np.diag(matrix), atol=1e-14)
    np.testing.assert_allclose([fisher.trace(), fisher.quadratic(V)], [np.trace(matrix), v @ matrix @ v])
    np.testing.assert_allclose(flatten(jax.grad(fisher.quadratic)(V)), 2 * matrix @ v, atol=1e-13)
    expected = np.linalg.solve(matrix + 0.1 * np.eye(len(v)), v)
    np.testing.assert_allclose(flatten(fisher.solve(V, 0.1)), expected, atol=1e-9)
    combined = jax.jit(lambda f: (np.float64(2) * f + f).matvec(V))(fisher)
    np.testing.assert_allclose(flatten(combined), 3 * matrix @ v, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("structure", EXPLICIT)
def test_logdet_and_samples(structure):
    fisher = small.fisher(structure)
    precision = fisher.to_dense() + 0.05 * np.eye(fisher.space.size)
    assert fisher.logdet(0.05) == pytest.approx(np.linalg.slogdet(precision)[1])
    draws = jax.jit(jax.vmap(lambda key: fisher.sample(key, 0.05)))(
        jax.random.split(jax.random.key(0), 20_000)
    )
    white = np.hstack([x.reshape(20_000, -1) for x in jax.tree.leaves(draws)]) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.T @ white / 20_000, np.eye(len(precision)), atol=0.04)


@pytest.mark.parametrize("structure", ["implicit", "sum"])
def test_what_needs_a_factorisation_is_refused(structure):
    with pytest.raises(ValueError, match="logdet needs an explicit structure"):
        small.fisher(structure).logdet(1.0)
    with pytest.raises(ValueError, match="sample needs an explicit structure"):
        small.fisher(structure).sample(jax.random.key(0), 1.0)


@pytest.mark.parametrize("structure", ["dense", "kfac", "implicit"])
def test_a_singular_solve_raises(structure):
    with pytest.raises(ValueError, match="singular"):
        small.fisher(structure).solve(V, 0.0)  # shifting every logit changes nothing


@pytest.mark.slow
def test_the_quadratic_form_has_derivatives_in_the_operator_and_a_hessian():
    fisher = small.fisher("kfac")
    assert jax.grad(lambda c: (c * fisher).quadratic(V))(2.0) == pytest.approx(fisher.quadratic(V))
    _, product = jax.jvp(jax.grad(fisher.quadratic), (V,), (V,))
    np.testing.assert_allclose(flatten(product), 2 * flatten(fisher.matvec(V)), atol=1e-13)


@pytest.mark.parametrize("structure", [*EXPLICIT, "implicit", "sum"])
def test_weights_scale_the_rows_and_columns_of_their_leaves(structure):
    fisher, weights = small.fisher(structure), {"head": 9.0, "scale": 0.0, "table": 4.0}
    root = np.repeat([3.0, 0.0, 2.0], [2 + 6, 3, 12])
    expected = np.outer(root, root) * fisher.to_dense()
    for weighted in (fisher.weighted(weights), jax.jit(type(fisher).weighted)(fisher, weights)):
        assert (type(weighted), weighted.count) == (type(fisher), fisher.count)
        np.testing.assert_allclose(weighted.to_dense(), expected, atol=1e-13)
    assert np.isnan(jax.jit(lambda weight: fisher.weighted(weight).trace())(-1.0))


@pytest.mark.parametrize(
    ("structure", "weights", "message"),
    [
        ("kfac", {"head": {"b": 1, "w": 2}, "scale": 1, "table": 1}, "share a Kronecker block"),
        ("dense", {"head": 1}, "shaped like params"),
        ("dense", {"head": 1, "scale": -1, "table": 1}, r"weight of params\['scale'\]"),
        ("dense", {"head": 1, "scale": np.ones(3), "table": 1}, r"weight of params\['scale'\]"),
    ],
)
def test_weights_that_do_not_fit_are_refused(structure, weights, message):
    with pytest.raises(ValueError, match=message):
        small.fisher(structure).weighted(weights)


def test_counts_add_and_do_not_scale():
    assert (3.0 * sum([small.fisher("kfac"), small.fisher("dense")])).count == 24


@pytest.mark.slow
def test_a_sum_stays_known_as_one(tmp_path):
    F = small.fisher("kfac")
    natgrad.save(tmp_path / "F", F.merge(F))
    total = natgrad.load(tmp_path / "F", like=V)
    assert not (2 * F).is_sum and (F + F).is_sum
    assert (2 * total).weighted(3).grow(small.params(classes=3)).diagonalized().is_sum


def test_an_iterative_solve_has_a_gradient():
    fisher = small.fisher("sum")
    gradient = jax.grad(lambda v: fisher.solve(v, 0.1)["scale"][0])(V)
    expected = np.linalg.inv(fisher.to_dense() + 0.1 * np.eye(23))[8]
    np.testing.assert_allclose(flatten(gradient), expected, atol=1e-9)


def test_a_vector_of_another_shape_is_never_broadcast():
    with pytest.raises(ValueError, match=r"params\['scale'\]: expected \(3,\), got \(1,\)"):
        small.fisher("diagonal").matvec(V | {"scale": np.ones(1)})
    with pytest.raises(ValueError, match="at least 0"):
        -1.0 * small.fisher("diagonal")


@pytest.mark.float32
@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_a_solve_survives_rounding_that_defeats_cholesky(structure):
    x, g = (jax.random.normal(jax.random.key(0), shape) for shape in ((4, 64), (64,)))
    fisher = natgrad.fisher(
        natgrad.Model(lambda w, x: x @ w, Gaussian()), g, natgrad.Batch(100 * x), structure=structure
    )
    assert 0 < g @ fisher.solve(g, 1e-3) < jnp.inf


@pytest.mark.parametrize("structure", [*EXPLICIT, "implicit", "sum"])
def test_a_solver_and_the_eigenvalues(structure):
    fisher = small.fisher(structure)
    matrix, solver = np.asarray(fisher.to_dense()), fisher.factorize(0.1)
    program = jax.jit(lambda solver: solver.solve(V))
    expected = np.linalg.solve(matrix + 0.1 * np.eye(len(matrix)), flatten(V))
    np.testing.assert_allclose(flatten(program(solver)), expected, atol=1e-9)
    assert "eigh" not in str(jax.make_jaxpr(program)(solver))
    np.testing.assert_allclose(fisher.eigenvalues(5), np.linalg.eigvalsh(matrix)[::-1][:5], atol=1e-12)
    with pytest.raises(ValueError, match="has 23 eigenvalues"):
        fisher.eigenvalues(24)


@pytest.mark.slow
@pytest.mark.parametrize("structure", EXPLICIT)
def test_a_function_of_the_matrix(structure):
    fisher = small.fisher(structure)
    expected = scipy.linalg.expm(np.asarray(fisher.to_dense())) @ flatten(V)
    np.testing.assert_allclose(flatten(fisher.apply_function(jnp.exp, V)), expected, atol=1e-12)


@pytest.mark.float32
def test_lanczos_finds_repeated_clustered_and_zero_eigenvalues():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0]
    largest = jax.jit(lambda matrix: lanczos(lambda x: matrix @ x, 200, 4, matrix.dtype))
    for values in (
        np.repeat([5, 2, 1, 0], [3, 7, 90, 100]),
        np.linspace(1e-20, 0, 200),
        np.eye(200)[0],
        np.zeros(200),
    ):
        found, faults = largest(jnp.asarray(basis * values @ basis.T))
        assert not any(faults.values())
        np.testing.assert_allclose(found, values[:4], atol=1e-4 * values[0])


@pytest.mark.slow
def test_the_eigenvalues_of_a_large_implicit_fisher_are_those_of_the_inputs():
    x = np.random.default_rng(0).normal(size=(30, 40))
    model = natgrad.Model(lambda w, x: x @ w, Gaussian())
    fisher = natgrad.fisher(model, np.zeros((40, 2)), natgrad.Batch(x), structure="implicit")
    np.testing.assert_allclose(fisher.eigenvalues(3), np.linalg.eigvalsh(x.T @ x / 30)[[-1, -1, -2]])
