import jax
import numpy as np
import pytest

import natgrad
from natgrad.likelihoods import Gaussian
from natgrad.operators import Diagonal
from tests import mixed
from tests.oracle import flatten


def by_definition(points, fishers, damping):
    matrices = [np.float64(f.to_dense()) + damping * np.eye(f.space.size) for f in fishers]
    return np.linalg.solve(sum(matrices), sum(m @ flatten(p) for m, p in zip(matrices, points, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "structures",
    [
        ["kfac"] * 2,
        ["dense", "kfac"],
        ["ekfac", "diagonal", "kfac"],
        ["implicit", "diagonal"],
    ],
)
def test_it_minimises_the_sum_of_the_penalties(structures):
    points = [mixed.params(seed) for seed in range(len(structures))]
    fishers = [mixed.fisher(structure, seed) for seed, structure in enumerate(structures)]
    merged = natgrad.merge(points, fishers, damping=1e-4)
    np.testing.assert_allclose(flatten(merged), by_definition(points, fishers, 1e-4), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.float32
def test_it_is_the_joint_fit_of_a_linear_gaussian_model():
    rng, model = np.random.default_rng(0), natgrad.Model(lambda w, x: x @ w, Gaussian())
    x, y = rng.normal(size=(20, 3)) * [1, 10, 0.1], rng.normal(size=(20, 2))
    tasks = [(x[:10], y[:10], np.arange(10) < 6), (x[10:], y[10:], np.ones(10, bool))]
    points = [np.linalg.lstsq(x[kept], y[kept])[0] for x, y, kept in tasks]
    fishers = [
        natgrad.fisher(model, p, task, structure="kfac") for p, task in zip(points, tasks, strict=True)
    ]
    merged = jax.jit(natgrad.merge)(points, [f.count * f for f in fishers], damping=0.0)
    kept = np.r_[:6, 10:20]
    assert merged.dtype == np.float32
    np.testing.assert_allclose(merged, np.linalg.lstsq(x[kept], y[kept])[0], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_the_rounding_of_a_singular_fisher_does_not_outweigh_the_damping(structure):
    rng, model = np.random.default_rng(0), natgrad.Model(lambda w, x: x @ w, Gaussian())
    inputs, points = np.float32(rng.normal(30, 30, (2, 4, 30))), np.float32(rng.normal(size=(2, 30)))
    fishers = [natgrad.fisher(model, points[0], (x,), structure=structure) for x in inputs]
    matrices = np.float64(inputs).mT @ inputs / 4 + 1e-6 * np.eye(30)
    expected = np.linalg.solve(matrices.sum(0), np.einsum("tij,tj->i", matrices, points))
    np.testing.assert_allclose(natgrad.merge(list(points), fishers), expected, atol=1e-3)


def test_what_no_task_knows_is_averaged_and_integers_pass():
    points = [{"w": np.array([1.0, 2.0]), "n": 3}, {"w": np.array([5.0, 4.0]), "n": 3}]
    fishers = [Diagonal.of({"w": np.array([f, 0.0]), "n": 0.0}) for f in (3.0, 1.0)]
    merged = natgrad.merge(points, fishers, damping=1e-12)
    np.testing.assert_allclose([*merged["w"], merged["n"]], [2, 3, 3])
    for arguments, damping, message in [
        ((points, fishers), 0.0, "singular"),
        ((points, fishers[:1]), 1.0, "one Fisher for each"),
        (([points[0], points[1] | {"n": 4}], fishers), 1.0, r"\['n'\] holds integers that differ"),
        (([points[0], points[1] | {"w": np.ones(3)}], fishers), 1.0, "another shape"),
        (([points[0], points[1] | {"w": np.full(2, np.nan)}], fishers), 1.0, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            natgrad.merge(*arguments, damping=damping)
