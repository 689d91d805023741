"""`natural_gradient` on Gaussian losses under an exact structure, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy

import natgrad
from natgrad import Batch, Composite, Model
from natgrad.likelihoods import Categorical, Gaussian, Weighted
from tests.training import stepper, train

LINEAR = Model(lambda w, x: x @ w, Gaussian())
slow = pytest.mark.slow


def dense(model, batch, *args, **options):
    return natgrad.natural_gradient(model, batch, *args, structure="dense", **options)


def regression(rows, columns, dtype=float):
    rng = np.random.default_rng(0)
    return Batch(rng.normal(size=(rows, columns)).astype(dtype), rng.normal(size=rows).astype(dtype))


def network(params, x):
    return jnp.tanh(x * params[0] + params[1]) @ params[2]


def poisson(scale=1.0):
    """−u″ = π²·sin πx with u(0) = u(1) = 0, with the equation's residual multiplied by `scale`."""

    def inside(params, x):
        return scale * (jax.grad(jax.grad(network, 1), 1)(params, x) + jnp.pi**2 * jnp.sin(jnp.pi * x))

    terms = {"inside": inside, "edge": network}
    return Composite({name: Model(jax.vmap(f, (None, 0)), Gaussian()) for name, f in terms.items()})


def points(x):
    return {"inside": Batch(x, 0 * x), "edge": Batch(jnp.array([0, 1], x.dtype), jnp.zeros(2, x.dtype))}


def solved(model, batches, steps, dtype=float, **options):
    """The largest error of u."""
    params = jnp.asarray(np.random.default_rng(0).normal(size=(3, 10)), dtype)
    tx = dense(model, batches(0), **options)
    params, state, _ = train(model, tx, params, batches, steps)
    assert natgrad.diagnostics(state).skipped == 0
    x = np.linspace(0, 1, 101)
    params = np.float64(params)
    return np.abs(np.tanh(x[:, None] * params[0] + params[1]) @ params[2] - np.sin(np.pi * x)).max()


@slow
@pytest.mark.parametrize("rows", [20, 50], ids=["samples", "parameters"])
def test_an_equation_is_solved_to_nine_digits(rows):
    assert solved(poisson(), lambda _: points(jnp.linspace(0, 1, rows)), 60) < 1e-9


@slow
def test_small_batches_that_change_at_each_step_still_give_six_digits():
    def batches(step):
        return points(jax.random.uniform(jax.random.key(step), (16,)))

    assert solved(poisson(), batches, 200) < 1e-6


@slow
@pytest.mark.float32
def test_float32_gives_five_digits_even_with_terms_a_million_apart():
    assert solved(poisson(1e6), lambda _: points(jnp.linspace(0, 1, 50)), 60, "float32", balance=True) < 5e-6


@slow
@pytest.mark.float32
def test_float32_does_not_square_the_condition_number():
    """The condition number is 1e5, and no scaling of the columns lowers it."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=shape))[0] for shape in [(40, 6), (6, 6)])
    x = np.float32(left * np.geomspace(1, 1e-5, 6) @ right)
    batch = Batch(x, x @ np.ones(6, np.float32))
    np.testing.assert_allclose(train(LINEAR, dense(LINEAR, batch), jnp.zeros(6), batch, 20)[0], 1, atol=0.02)


@slow
def test_balance_gives_the_same_steps_at_any_scale_of_a_term():
    model = Composite({"first": LINEAR, "second": LINEAR})
    first, second = regression(9, 3), regression(5, 3)._replace(targets=np.ones(5))

    def fitted(scale):
        batch = {"first": Batch(scale * first.inputs, scale * first.targets), "second": second}
        return train(model, dense(model, batch, balance=True), jnp.zeros(3), batch, 10)[0]

    x, y = (np.concatenate([b[i] / np.linalg.norm(b.inputs) for b in (first, second)]) for i in (0, 1))
    for w in jax.vmap(fitted)(jnp.array([1e-6, 1, 1e6])):
        np.testing.assert_allclose(w, np.linalg.lstsq(x, y, rcond=None)[0], rtol=1e-9)


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        (Gaussian(), {}),
        (Gaussian(), {"structure": "dense", "damping": 1.0}),
        (Categorical(), {"structure": "dense"}),
    ],
)
def test_balance_is_refused_where_it_would_do_nothing(likelihood, options):
    with pytest.raises(ValueError, match=r"balance=True.*Weighted"):
        natgrad.natural_gradient(Model(LINEAR.apply, likelihood), regression(4, 2), balance=True, **options)


def test_balance_is_refused_with_a_value_fn():
    batch, w = regression(4, 2), np.zeros(2)
    tx = dense(LINEAR, batch, balance=True)
    with pytest.raises(ValueError, match="balance=True"):
        tx.update(w, tx.init(w), w, batch=batch, value_fn=jnp.sum)


@slow
def test_it_minimises_the_given_loss_with_weights_scales_heads_and_padding():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(7, 3)), rng.uniform(1, 2, size=(7, 2)), np.arange(7.0)
    likelihoods = {"pair": Gaussian(0.5), "one": Weighted(Gaussian(), 3.0)}
    model = Model(lambda w, x: {"pair": jnp.exp(x @ w), "one": x @ w[:, 0]}, likelihoods)
    batch = Batch(np.where(weights[:, None] > 0, x, np.nan), {"pair": y, "one": y[:, 1]}, weights)

    def residuals(w):
        z = x @ w.reshape(3, 2)
        return (weights[:, None] ** 0.5 * np.c_[(np.exp(z) - y) / 0.5, 3**0.5 * (z[:, 0] - y[:, 1])]).ravel()

    expected = scipy.optimize.least_squares(
        residuals, np.zeros(6), "cs", ftol=1e-15, xtol=1e-15, gtol=1e-15
    ).x
    w = train(model, dense(model, batch), jnp.zeros((3, 2)), batch, 60)[0]
    np.testing.assert_allclose(w.ravel(), expected, atol=1e-6)


@slow
@pytest.mark.parametrize("columns", [3, 40], ids=["forward", "backward"])
def test_rows_that_depend_on_each_other(columns):
    model, batch = Model(lambda w, x: jnp.cumsum(x @ w), Gaussian()), regression(33, columns)
    w = train(model, dense(model, batch), jnp.zeros(columns), batch, 15)[0]
    expected = np.linalg.lstsq(np.cumsum(batch.inputs, 0), batch.targets, rcond=None)[0]
    np.testing.assert_allclose(w, expected, atol=1e-8)


@slow
@pytest.mark.parametrize("shape", [(700, 460), (460, 700)], ids=["parameters", "samples"])
def test_a_matrix_of_several_chunks_and_blocks(shape):
    batch = regression(*shape)
    w = train(LINEAR, dense(LINEAR, batch), jnp.zeros(shape[1]), batch, 8)[0]
    np.testing.assert_allclose(w, np.linalg.lstsq(*batch[:2], rcond=None)[0], atol=1e-9)


@slow
@pytest.mark.parametrize("rows", [10, 60], ids=["samples", "parameters"])
def test_a_sketch_reaches_the_same_minimum(rows, monkeypatch):
    monkeypatch.setattr("natgrad.optimizer.gram.affordable_columns", lambda rows: 13)
    model, batch = Model(lambda w, x: x @ w, Gaussian()), regression(rows, 30)  # not yet compiled
    x, y = batch[:2]
    run = jax.jit(
        lambda steps: train(model, dense(model, batch, weight_decay=1.0), jnp.zeros(30), batch, steps)[0],
        static_argnums=0,
    )
    np.testing.assert_allclose(
        run(300), np.linalg.solve(x.T @ x / rows + np.eye(30), x.T @ y / rows), atol=1e-8
    )


@slow
@pytest.mark.parametrize("rows", [4, 20], ids=["samples", "parameters"])
def test_the_gradient_may_be_a_multiple_or_hold_another_term(rows):
    batch = regression(rows, 8)
    tx, (x, y) = dense(LINEAR, batch, weight_decay=0.01), batch[:2]

    @jax.jit
    def fitted(multiple, ridge):
        def step(_, carry):
            w, state = carry
            grads = multiple * jax.grad(LINEAR.loss)(w, batch) + ridge * (w - 1)
            updates, state = tx.update(grads, state, w, batch=batch)
            return w + updates, state

        return jax.lax.fori_loop(0, 150, step, (jnp.zeros(8), tx.init(jnp.zeros(8))))[0]

    for multiple, ridge in [(1.0, 0.0), (50.0, 0.0), (1.0, 0.1), (1.0, 30.0)]:
        hessian = multiple * x.T @ x / rows + (ridge + 0.01) * np.eye(8)
        expected = np.linalg.solve(hessian, multiple * x.T @ y / rows + ridge)
        np.testing.assert_allclose(
            fitted(multiple, ridge), expected, atol=1e-6, err_msg=f"{multiple} {ridge}"
        )


@slow
def test_the_learning_rate_shortens_the_change_of_the_residuals_and_the_report_is_the_updates():
    model, batch = Model(lambda w, x: jnp.exp(w) * x, Gaussian()), Batch(np.ones(1), np.full(1, 3.0))
    w, state, _ = train(model, dense(model, batch, 0.5), jnp.zeros(()), batch, 1)
    report = natgrad.diagnostics(state)
    assert np.exp(w) == pytest.approx(2, abs=0.15)  # half of the whole step, log 3, would give 1.73
    np.testing.assert_allclose([report.step_norm, report.kl], [w, w**2 / 2])


@slow
def test_an_update_raises_its_damping_until_the_loss_falls_and_skips_what_is_not_finite():
    model, batch = Model(lambda w, x: jnp.exp(w) * x, Gaussian()), Batch(np.ones(1), np.full(1, 300.0))
    tx, w = dense(model, batch), jnp.zeros(())
    step, state = jax.jit(stepper(model, tx)), tx.init(w)
    for bad in (batch._replace(inputs=np.full(1, np.nan)), batch._replace(targets=np.full(1, np.inf))):
        w, state, _ = step(w, state, bad)
    assert (w, natgrad.diagnostics(state).skipped) == (0, 2)
    w, state, before = step(w, state, batch)
    assert model.loss(w, batch) < before  # the undamped step is 299
    for _ in range(20):
        w, state, _ = step(w, state, batch)
    assert w == pytest.approx(np.log(300), rel=1e-12)


@slow
@pytest.mark.free_promotion
@pytest.mark.parametrize("padding", [0, 1, 2], ids=["first", "last", "none"])
def test_accumulated_gradients_reach_the_minimum_of_all_micro_batches(padding):
    x, y = regression(40, 3)[:2]
    x, y = jnp.asarray(x.reshape(2, 20, 3)), jnp.asarray(y.reshape(2, 20))
    counts = np.arange(2) != padding

    def batches(i):
        return Batch(x[i % 2], y[i % 2], jnp.full(20, i % 2 != padding, float))

    natural = dense(LINEAR, batches(0), optax.linear_schedule(1.0, 0.0, 80))
    w = train(LINEAR, optax.MultiSteps(natural, 2, accumulator_dtype=float), jnp.ones(3), batches, 160)[0]
    expected = np.linalg.lstsq(x[counts].reshape(-1, 3), y[counts].ravel(), rcond=None)[0]
    np.testing.assert_allclose(w, expected, atol=0.01)


@slow
@pytest.mark.float32
def test_parameters_in_units_a_million_apart_are_fitted_in_float32():
    model = Model(lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)), Gaussian())
    x = np.linspace(80, 760, 14, dtype=np.float32)
    batch = Batch(x, np.float32(240 * -np.expm1(-5e-4 * np.float64(x))))
    b = train(model, dense(model, batch), jnp.array([500, 1e-4]), batch, 40)[0]
    np.testing.assert_allclose(b, [240, 5e-4], rtol=1e-4)


@slow
@pytest.mark.float32
def test_a_steep_parameter_does_not_hide_another_term_on_the_rest():
    x = regression(200, 2, "float32").inputs * np.float32([1000, 1])
    batch = Batch(x, x.sum(1))
    tx = optax.chain(optax.add_decayed_weights(0.5), dense(LINEAR, batch))
    x, y = np.float64(x), np.float64(batch.targets)
    expected = np.linalg.solve(x.T @ x / 200 + 0.5 * np.eye(2), x.T @ y / 200)
    np.testing.assert_allclose(train(LINEAR, tx, jnp.zeros(2), batch, 200)[0], expected, atol=0.01)


@slow
def test_balance_makes_no_constraint_of_a_term_that_holds_but_for_rounding():
    model = Composite({"fit": LINEAR, "idle": LINEAR})
    batch = {"fit": Batch(np.eye(2), np.ones(2)), "idle": Batch(np.full((1, 2), np.sin(np.pi)), np.zeros(1))}
    np.testing.assert_allclose(train(model, dense(model, batch, balance=True), jnp.zeros(2), batch, 10)[0], 1)


@slow
@pytest.mark.float32
@pytest.mark.parametrize(
    "idle",
    [
        lambda w, x: jnp.sin(jnp.pi * x[:, 0]) * w[0],
        lambda w, x: (x @ w / 3) * 0.1 - (x @ w * 0.1) * 0.33333336,
    ],
    ids=["sine", "difference"],
)
def test_in_float32_balance_tells_rounding_from_a_term_that_is_as_small(idle):
    model = Composite({"large": LINEAR, "small": LINEAR, "idle": Model(idle, Gaussian())})
    batch = {
        "large": Batch(jnp.array([[1.0, 1]]), jnp.array([3.0])),
        "small": Batch(jnp.array([[1e-8, 0]]), jnp.array([1e-8])),
        "idle": Batch(jnp.ones((1, 2)), jnp.zeros(1)),
    }
    w = train(model, dense(model, batch, balance=True), jnp.zeros(2), batch, 10)[0]
    np.testing.assert_allclose(w, [1, 2], rtol=1e-5)


@slow
@pytest.mark.free_promotion
def test_balance_fits_the_earlier_micro_batches_too():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, 4)))  # neither alone determines the weights

    def batches(i):
        return Batch(x[i % 2], x[i % 2].sum(1))

    tx = optax.MultiSteps(dense(LINEAR, batches(0), balance=True), 2, accumulator_dtype=float)
    np.testing.assert_allclose(train(LINEAR, tx, jnp.zeros(4), batches, 400)[0], 1, atol=1e-3)


def test_balance_refuses_a_jacobian_that_cannot_fit():
    batch = Batch(jax.ShapeDtypeStruct((10**9, 600), float), jax.ShapeDtypeStruct((10**9,), float))
    tx, w = dense(LINEAR, batch, balance=True), np.zeros(600)
    with pytest.raises(ValueError, match="fewer points"):
        jax.eval_shape(lambda batch: tx.update(w, tx.init(w), w, batch=batch), batch)


@slow
@pytest.mark.float32
def test_balance_keeps_a_term_whose_long_sums_are_far_larger_than_its_changes():
    def heated(w, start):
        return jax.lax.scan(lambda t, _: (t + 1e-3 * (w - 0.1 * (t - 293)), None), start, length=1000)[0]

    model, start = Model(heated, Gaussian()), jnp.array([290.0, 300, 310])
    batch = Batch(start, heated(3.0, start))
    w = train(model, dense(model, batch, balance=True), jnp.zeros(()), batch, 10)[0]
    assert float(w) == pytest.approx(3, abs=0.01)


@slow
def test_under_balance_weight_decay_keeps_its_weight_beside_the_largest_term():
    batch = Batch(np.full((1, 1), 10.0), np.full(1, 10.0))
    w = train(LINEAR, dense(LINEAR, batch, balance=True, weight_decay=1.0), jnp.zeros(1), batch, 20)[0]
    np.testing.assert_allclose(w, 100 / 101)


@slow
@pytest.mark.float32
def test_balance_works_in_float32_through_a_custom_backward_rule_and_padding():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    model, x = Model(lambda w, x: sine(w * x + 0.1), Gaussian()), jnp.array([0.5, 1, jnp.nan])
    batch = Batch(x, jnp.sin(0.7 * x + 0.1), jnp.array([1.0, 1, 0]))
    w = train(model, dense(model, batch, balance=True), jnp.zeros(()), batch, 10)[0]
    assert float(w) == pytest.approx(0.7, abs=1e-5)
