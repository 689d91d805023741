import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import natgrad
from natgrad import likelihoods as lik

# Each likelihood, two outputs for one term, and SciPy's distribution for an output.
FAMILIES = {
    "categorical": (
        lik.Categorical(),
        [[0.3, -1.0, 0.8], [0.0, 0.5, -0.4]],
        lambda z: stats.rv_discrete(values=(range(3), special.softmax(z))),
    ),
    "bernoulli": (lik.Bernoulli(), [0.7, -0.2], lambda z: stats.bernoulli(special.expit(z))),
    "binomial": (lik.Binomial(5), [0.7, -0.2], lambda z: stats.binom(5, special.expit(z))),
    "poisson": (lik.Poisson(), [0.7, -0.2], lambda z: stats.poisson(np.exp(z))),
    "negative binomial": (
        lik.NegativeBinomial(size=2.5),
        [0.7, -0.2],
        lambda z: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(z))),
    ),
    "student": (lik.StudentT(df=25.0, scale=0.5), [0.7, -0.2], lambda z: stats.t(25, z, 0.5)),
    "gaussian": (lik.Gaussian(scale=0.5), [0.7, -0.2], lambda z: stats.norm(z, 0.5)),
    "laplace": (lik.Laplace(scale=2.0), [0.7, -0.2], lambda z: stats.laplace(z, 2.0)),
    "gamma": (lik.Gamma(shape=3.0), [0.7, -0.2], lambda z: stats.gamma(3.0, scale=np.exp(z) / 3)),
    "heteroscedastic": (
        lik.HeteroscedasticGaussian(),
        [[0.3, -0.5], [1.0, 0.2]],
        lambda z: stats.norm(z[0], np.exp(z[1])),
    ),
}
families = pytest.mark.parametrize("family", FAMILIES)


def log_density(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "pmf") else distribution.logpdf(y)


@pytest.mark.slow
@families
def test_samples_log_prob_and_root_describe_scipys_distribution(family):
    likelihood, (z, _), scipy = FAMILIES[family]
    z = jnp.array(z)
    outputs = jnp.broadcast_to(z, (40_000, *z.shape))

    @jax.jit
    def compute():
        y = likelihood.sample(jax.random.key(0), outputs)
        scores = jax.grad(lambda o: likelihood.log_prob(o, y).sum())(outputs).reshape(len(y), -1)
        root = jax.jacobian(lambda v: likelihood.root(z, v))(z).reshape(z.size, z.size)
        return y, likelihood.log_prob(outputs, y), scores, root, likelihood.in_support(outputs, y)

    y, log_prob, scores, root, valid = map(np.asarray, compute())
    assert valid.all()
    np.testing.assert_allclose(log_prob, log_density(scipy(np.array(z)), y), rtol=1e-10)
    np.testing.assert_allclose(
        [y.mean(), y.var()], [scipy(np.array(z)).mean(), scipy(np.array(z)).var()], rtol=0.06
    )
    np.testing.assert_allclose(
        likelihood.target_cdf(np.array(outputs[:9]), y[:9])[0], scipy(np.array(z)).cdf(y[:9])
    )
    fisher = root @ root.T
    np.testing.assert_allclose(scores.T @ scores / len(y), fisher, atol=0.04 * fisher.max())


@families
def test_kl_is_the_expected_log_ratio(family):
    likelihood, pair, scipy = FAMILIES[family]
    p, q = (scipy(np.array(z)) for z in pair)

    def term(y):
        return np.exp(log_density(p, y)) * (log_density(p, y) - log_density(q, y))

    low, high = p.ppf(1e-14), p.ppf(1 - 1e-14)
    if hasattr(p, "pmf"):
        expected = term(np.arange(low, high + 1)).sum()
    else:
        expected = integrate.quad(term, low, high, points=[p.median(), q.median()])[0]
    model = natgrad.Model(lambda z, x: jnp.stack([z] * len(x)), likelihood)
    actual = natgrad.kl(model, *jnp.array(pair), natgrad.Batch(np.zeros(2), weights=np.array([3.0, 0.0])))
    assert actual == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "laplace"])
def test_the_fisher_is_the_hessian_of_the_kl(family):
    likelihood, (z, _), _ = FAMILIES[family]
    z = jnp.array(z)
    root = jax.jit(jax.jacobian(lambda v: likelihood.root(z, v)))(z).reshape(z.size, z.size)
    hessian = jax.jit(jax.hessian(lambda other: likelihood.kl(z, other)))(z)
    np.testing.assert_allclose(root @ root.T, hessian.reshape(z.size, z.size), atol=1e-12)


@pytest.mark.slow
def test_large_sizes_and_degrees_of_freedom_keep_their_digits():
    y, z = jnp.array([0.0, 3.0, 40.0]), jnp.full(3, 1.5)
    for likelihood, limit in (
        (lik.NegativeBinomial(1e15), lik.Poisson()),
        (lik.StudentT(1e15), lik.Gaussian()),
    ):
        np.testing.assert_allclose(likelihood.log_prob(z, y), limit.log_prob(z, y), rtol=1e-11)
    expected = stats.nbinom.logpmf(y, 20, 20 / (20 + np.exp(1.5)))
    np.testing.assert_allclose(lik.NegativeBinomial(20.0).log_prob(z, y), expected, rtol=1e-13)


def test_the_kl_of_cauchy_distributions_has_its_closed_form():
    shifts = jnp.array([1e-3, 1.0, 5.0])
    np.testing.assert_allclose(lik.StudentT(1.0).kl(jnp.zeros(3), shifts), np.log1p(shifts**2 / 4), rtol=1e-7)


def test_a_subclass_with_another_density_inherits_nothing_that_follows_from_it():
    censored = type("Censored", (lik.Gaussian,), {"log_prob": lambda self, outputs, targets: -outputs})()
    assert not any(map(censored.provides, ["unit_deviance", "ml_dispersion", "target_mean", "sample"]))
    assert (censored.residual_loss, lik.Gaussian().residual_loss) == (None, "squared")


@pytest.mark.slow
def test_trials_in_the_targets_give_the_fisher_and_the_kl_of_fixed_trials():
    x, w, targets = np.array([[1.0, 2.0], [-1.0, 0.5]]), np.array([0.3, -0.2]), np.array([[2, 3], [5, 0]])
    own, fixed = (natgrad.Model(lambda w, x: x @ w, lik.Binomial(trials)) for trials in (None, 5))
    for structure in ("kfac", "implicit"):
        products = (
            natgrad.fisher(model, w, data, structure=structure).matvec(w)
            for model, data in ((own, (x, targets)), (fixed, (x,)))
        )
        np.testing.assert_allclose(*products)
    assert natgrad.kl(own, w, -w, (x, targets)) == pytest.approx(natgrad.kl(fixed, w, -w, (x,)))
    with pytest.raises(ValueError, match="Pass the targets"):
        natgrad.fisher(own, w, (x,))


@pytest.mark.slow
def test_bernoulli_has_the_right_derivatives_at_a_logit_of_zero():
    def log_prob(z):
        return lik.Bernoulli().log_prob(z, jnp.array(1.0))

    assert (jax.grad(log_prob)(0.0), jax.hessian(log_prob)(0.0)) == (0.5, -0.25)


def test_a_users_likelihood_needs_two_methods():
    class Exponential(lik.Likelihood):
        def log_prob(self, outputs, targets):
            return outputs - jnp.exp(outputs) * targets

        def root(self, outputs, v):
            return v

    model, batch = natgrad.Model(jnp.multiply, Exponential()), natgrad.Batch(np.array([1.0, 3.0]))
    assert natgrad.fisher(model, 0.3, batch).diagonal() == pytest.approx(5.0)
    with pytest.raises(NotImplementedError, match="`sample` method"):
        natgrad.fisher(model, 0.3, batch, estimator="sampled", key=jax.random.key(0))


@pytest.mark.parametrize(
    "build", [lambda: lik.Gaussian(0.0), lambda: lik.Gamma(-1.0), lambda: lik.Binomial(0)]
)
def test_impossible_constants_are_refused(build):
    with pytest.raises(ValueError, match="must be"):
        build()


LOGITS, KEY = np.array([[0.3, -1.0, 0.8], [0.0, -np.inf, -0.4]]), jax.random.key(0)


@pytest.mark.slow
def test_smoothing_is_a_soft_target_spread_over_the_classes_that_are_not_masked():
    soft = np.array([[0.1, 0.8, 0.1], [0.85, 0, 0.15]])
    expected = (soft * np.where(soft > 0, special.log_softmax(LOGITS, -1), 0)).sum(-1)
    for likelihood, targets in (lik.Categorical(smoothing=0.3), [1, 0]), (lik.SoftCategorical(), soft):
        outputs, targets = jnp.asarray(LOGITS), jnp.asarray(targets)
        np.testing.assert_allclose(likelihood.log_prob(outputs, targets), expected)
        score = likelihood.observed_score(outputs, targets)
        np.testing.assert_allclose(score, soft - special.softmax(LOGITS, -1), atol=1e-15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "likelihood",
    [lik.Categorical(smoothing=0.3), lik.SoftCategorical(), lik.Weighted(lik.Categorical(), 0.3)],
)
def test_check_accepts_a_right_root_with_masked_and_rare_classes(likelihood):
    assert lik.check(likelihood, np.vstack([LOGITS, [0, 9, -30], [0, 0, -8]]), KEY) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("root", 1.15, r"root disagrees.*2\.66"),
        ("root", 0.9, "root disagrees"),
        ("sample", 1.1, "average to 0"),
    ],
)
@pytest.mark.free_promotion
def test_check_names_the_method_that_is_wrong(method, change, message):
    wrong = type("Mine", (lik.Poisson,), {method: lambda *args: change * getattr(lik.Poisson, method)(*args)})
    with pytest.raises(ValueError, match=message):
        lik.check(wrong(), np.array([0.7, 1.5]), KEY)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["distrax", "numpyro.distributions"])
def test_a_distribution_of_another_library_is_the_built_in_likelihood(library):
    normal = importlib.import_module(library).Normal
    theirs, ours = (
        lik.from_distribution(lambda z: normal(z[..., 0], jnp.exp(z[..., 1]))),
        FAMILIES["heteroscedastic"],
    )
    outputs, targets = jnp.array(ours[1]), jnp.array([0.5, -1.0])
    np.testing.assert_allclose(theirs.log_prob(outputs, targets), ours[0].log_prob(outputs, targets))
    assert (theirs.target_shape(outputs), theirs.has_root) == ((2,), False)
    scores = theirs.sampled_score(KEY, jnp.broadcast_to(outputs[0], (40_000, 2)))
    np.testing.assert_allclose(scores.T @ scores / 40_000, np.diag([np.e, 2]), atol=0.1)
