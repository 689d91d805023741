"""Single steps against the formulas, by NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import natgrad
from natgrad.likelihoods import Gaussian, HeteroscedasticGaussian
from natgrad.operators import Diagonal
from tests import oracle
from tests.oracle import flatten
from tests.training import MODEL, problem, stepper, train

LINEAR = natgrad.Model(lambda w, x: x @ w, Gaussian())
LINE = natgrad.Batch(np.array([[1.0, 0], [1, 2]]), np.array([1.0, 5]))


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["kfac", "dense"])
def test_one_undamped_step_solves_least_squares(structure):
    tx = natgrad.natural_gradient(LINEAR, LINE, structure=structure, damping=0.0)
    np.testing.assert_allclose(train(LINEAR, tx, jnp.zeros(2), LINE, 1)[0], [1, 2], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "products"), [(32, 2**38), (4, 2**38), (4, 0)], ids=["parameters", "samples", "cg"]
)
def test_the_exact_direction_by_each_method(rows, products, monkeypatch):
    monkeypatch.setattr("natgrad.optimizer.gram.MAX_PRODUCTS", products)
    params, batch = problem(rows=rows)
    batch = batch._replace(weights=np.arange(rows, dtype=float))
    model = natgrad.Model(lambda p, x: MODEL.apply(p, x), MODEL.likelihood)  # not yet compiled
    tx = natgrad.scale_by_fisher(model, batch, structure="implicit", damping=0.01)
    matrix = oracle.fisher(model, params, batch) + 0.01 * np.eye(24)
    for bias in (1.0, 0.0):  # a gradient of zero freezes it
        g = params | {"b1": jnp.full(3, bias)}
        free, expected = np.asarray(flatten(g)) != 0, np.zeros(24)
        expected[free] = np.linalg.solve(matrix[free][:, free], flatten(g)[free])
        direction, _ = tx.update(g, tx.init(params), params, batch=batch)
        np.testing.assert_allclose(flatten(direction), expected, atol=1e-6)


@pytest.mark.parametrize("structure", ["diagonal", "kfac", "ekfac", "dense"])
def test_the_preconditioner_holds_the_penaltys_curvature(structure):
    """With one Gaussian output, random signs square to 1, and every estimate is exact in its structure."""
    x = np.array([[1.0, 0], [0, 2]]) if structure == "diagonal" else LINE.inputs
    batch, w, g = natgrad.Batch(x), np.array([1.0, -1]), np.array([0.3, 0.7])
    past = natgrad.fisher(LINEAR, w, batch, structure="diagonal" if structure == "diagonal" else "kfac")
    tx = natgrad.scale_by_fisher(LINEAR, batch, structure=structure, damping=0.0)
    state, fisher = tx.init(w), x.T @ x / 2
    for _ in range(13):  # past the first steps, which always refresh
        _, state = tx.update(g, state, w, batch=batch, penalty=natgrad.EWC(past, anchor=0 * w, strength=1.0))
    direction, _ = tx.update(g, state, w, batch=batch, penalty=natgrad.EWC(past, anchor=0 * w, strength=9.0))
    np.testing.assert_allclose(direction, np.linalg.solve(10 * fisher, g + 9 * fisher @ w), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fixed", [{}, {"momentum": 0.5}, {"rate": 0.3}, {"rate": 0.3, "momentum": lambda step: step / 4}]
)
def test_rate_and_momentum_minimise_the_quadratic_model(fixed):
    rng = np.random.default_rng(0)
    x, y, pull = rng.normal(size=(6, 3)), rng.normal(size=6), np.array([1.0, 0, 3])
    penalty = natgrad.EWC(Diagonal.of(pull), anchor=np.ones(3), strength=2.0)
    tx = natgrad.natural_gradient(
        LINEAR, (x, y), 0.5, structure="diagonal", damping=0.1, weight_decay=0.2, **fixed
    )
    actual, state, _ = train(LINEAR, tx, jnp.zeros(3), (x, y), 3, penalty=penalty)

    w, previous, hessian = np.zeros(3), np.zeros(3), x.T @ x / 6 + np.diag(2 * pull + 0.3)
    for step in range(3):
        gradient = x.T @ (x @ w - y) / 6 + 2 * pull * (w - 1) + 0.2 * w
        basis = np.stack([-gradient / np.diag(hessian), previous], 1)
        given = [fixed.get(name, np.nan) for name in ("rate", "momentum")]
        c = np.array([value(step) if callable(value) else value for value in given])
        free, c = np.isnan(c), np.nan_to_num(c)
        c[free] = (
            -np.linalg.pinv((basis.T @ hessian @ basis)[free][:, free])
            @ (basis.T @ (gradient + hessian @ basis @ c))[free]
        )
        previous = basis @ c
        w = w + 0.5 * previous
    np.testing.assert_allclose(actual, w, rtol=1e-9)
    report, update = natgrad.diagnostics((optax.EmptyState(), state)), 0.5 * previous
    expected = [*c, np.linalg.norm(update), np.mean((x @ update) ** 2) / 2]
    np.testing.assert_allclose(
        [report.rate, report.momentum, report.step_norm, report.kl], expected, rtol=1e-8
    )


def test_extra_terms_in_the_gradient_count_as_linear():
    tx = natgrad.natural_gradient(LINEAR, LINE, damping=0.0)
    _, state = tx.update(np.array([40.0, -9]), tx.init(np.zeros(2)), np.zeros(2), batch=LINE)
    assert natgrad.diagnostics(state).reduction_ratio == pytest.approx(1)


@pytest.mark.slow
def test_the_trust_region_bounds_the_true_kl():
    params, batch = problem()
    moved, _, _ = train(MODEL, natgrad.natural_gradient(MODEL, batch, max_kl=1e-6), params, batch, 1)
    assert natgrad.kl(MODEL, params, moved, batch) == pytest.approx(1e-6, rel=0.01)


@pytest.mark.slow
def test_a_rejected_step_is_shortened_where_the_damping_is_fixed():
    model, batch = natgrad.Model(lambda w, x: jnp.exp(w) * x, Gaussian()), (np.ones(1), np.full(1, 10.0))
    w, state, _ = train(model, natgrad.natural_gradient(model, batch, damping=1e-3), jnp.zeros(()), batch, 20)
    assert natgrad.diagnostics(state).rejected > 0
    assert w == pytest.approx(np.log(10))


def test_the_exact_step_takes_back_the_bend_of_the_outputs():
    x, y, w = np.array([[1.0, 0.5], [-0.3, 1], [0.7, 0.7]]), np.array([1.2, 0.9, 1.5]), np.zeros(2)
    model = natgrad.Model(lambda w, x: jnp.exp(x @ w), Gaussian())
    tx = natgrad.natural_gradient(model, (x, y), structure="dense")
    moved, state, _ = train(model, tx, w, (x, y), 1, value_fn=lambda w: model.loss(w, (x, y)))

    def solve(residual):  # at w = 0 the Jacobian is x, and the damping starts at 1
        return np.linalg.solve(x.T @ x / 3 + np.eye(2), x.T @ residual / 3)

    plain = solve(y - 1)
    expected = plain - solve(np.exp(x @ plain) - 1 - x @ plain)
    np.testing.assert_allclose(moved, expected, rtol=1e-9)
    assert natgrad.diagnostics(state).kl == pytest.approx(np.mean((x @ expected) ** 2) / 2)


@pytest.mark.float32
@pytest.mark.parametrize("structure", ["kfac", "dense"])
@pytest.mark.slow
def test_steps_too_small_to_measure_still_lower_the_damping(structure):
    x = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32) * np.float32([1, 0.5, 0.1, 0.03])
    batch = (x, x.sum(1) / 1000)
    tx = natgrad.natural_gradient(LINEAR, batch, structure=structure)
    np.testing.assert_allclose(1000 * train(LINEAR, tx, jnp.zeros(4), batch, 150)[0], 1, atol=0.02)


@pytest.mark.slow
def test_a_predicted_scale_does_not_cap_a_mean_that_has_units():
    y = 1000 + np.random.default_rng(0).normal(size=50)
    model = natgrad.Model(lambda w, x: x * w, HeteroscedasticGaussian())
    tx = natgrad.natural_gradient(model, (np.ones((50, 1)), y), structure="dense")
    w = train(model, tx, jnp.zeros(2), (np.ones((50, 1)), y), 300)[0]
    np.testing.assert_allclose(w, [y.mean(), np.log(y.std())], atol=1e-6)


@pytest.mark.slow
def test_a_lane_of_vmap_trains_as_it_would_alone():
    params, batch = problem()
    tx = natgrad.natural_gradient(MODEL, batch, structure="diagonal")

    def run(bad):  # a skipped step puts the lanes' refreshes out of phase
        def spoilt(step):
            return batch._replace(inputs=jnp.where(step == bad, jnp.nan, batch.inputs))

        step = stepper(MODEL, tx)
        return jax.lax.fori_loop(0, 22, lambda i, c: step(*c, spoilt(i))[:2], (params, tx.init(params)))[0]

    bad = jnp.array([3, 99])
    np.testing.assert_allclose(flatten(jax.vmap(run)(bad)), flatten(jax.lax.map(run, bad)), atol=1e-7)


@pytest.mark.slow
def test_the_damping_rises_while_steps_are_rejected_and_falls_once_the_model_holds():
    model, batch = natgrad.Model(lambda w, x: jnp.exp(w) * x, Gaussian()), (np.ones(1), np.full(1, 30.0))
    tx = natgrad.natural_gradient(model, batch)
    step, w, reports = jax.jit(stepper(model, tx)), jnp.zeros(()), []
    state = tx.init(w)
    for _ in range(60):
        moved, state, loss = step(w, state, batch)
        assert model.loss(moved, batch) <= loss + 1e-12
        w, reports = moved, [*reports, natgrad.diagnostics(state)]
    first, second, *_, last = reports
    assert (second.rejected, second.step_norm) == (2, 0) and second.damping > first.damping
    assert last.damping < first.damping and w == pytest.approx(np.log(30))


@pytest.mark.slow
def test_momentum_rises_past_the_minimiser_of_a_noisy_batch_and_still_descends():
    rng = np.random.default_rng(0)
    x, y = jnp.asarray(rng.normal(size=(150, 16, 20))), jnp.asarray(rng.normal(size=(150, 16)))
    tx = natgrad.natural_gradient(LINEAR, (x[0], y[0]), 0.1)

    def step(carry, batch):
        w, state, loss = stepper(LINEAR, tx)(*carry, batch)
        return (w, state), (natgrad.diagnostics(state).momentum, LINEAR.loss(w, batch) - loss)

    momenta, changes = jax.lax.scan(step, (jnp.zeros(20), tx.init(jnp.zeros(20))), (x, y))[1]
    assert momenta[-30:].mean() > momenta[:30].mean() + 0.2
    assert (changes < 0).all()
