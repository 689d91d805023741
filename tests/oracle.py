"""The Fisher by its definition, F = Σ w·JᵀHJ / Σ w, with none of natgrad's estimation code.

J is the Jacobian of the whole batch's outputs, and H the textbook Fisher of one term's distribution.
"""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.special import expit, softmax

from natgrad import Composite, Model, likelihoods
from tests.promotion import free_promotion


def output_fisher(likelihood, outputs):
    """H for every term, shaped [*terms, k, k]; k is 1 where a term has one output."""
    match likelihood:
        case likelihoods.Weighted():
            return likelihood.weight * output_fisher(likelihood.likelihood, outputs)
        case likelihoods.Categorical() | likelihoods.SoftCategorical():
            p = softmax(outputs, axis=-1)
            return p[..., None] * (np.eye(p.shape[-1]) - p[..., None, :])
        case likelihoods.HeteroscedasticGaussian():
            precision = np.exp(-2 * outputs[..., 1])
            return np.stack([precision, np.full_like(precision, 2.0)], -1)[..., None] * np.eye(2)
        case likelihoods.Binomial():
            h = np.asarray(likelihood.trials) * expit(outputs) * expit(-outputs)
        case likelihoods.Bernoulli():
            h = expit(outputs) * expit(-outputs)
        case likelihoods.Poisson():
            h = np.exp(outputs)
        case likelihoods.Gaussian() | likelihoods.Laplace():
            h = np.ones_like(outputs) / likelihood.scale**2
        case likelihoods.Gamma():
            h = np.ones_like(outputs) * likelihood.shape
        case _:
            raise NotImplementedError(f"no closed form for {likelihood}")
    return h[..., None, None]


@free_promotion()
def fisher_by_example(model, params, batch):
    """Each example's Σ w·JᵀHJ, [B, P, P] in `ravel_pytree` order, and its Σ w, [B]."""
    flat, unravel = ravel_pytree(params)
    context = () if batch.context is None else (batch.context,)

    def outputs_twice(theta):
        return (model.apply(unravel(theta), batch.inputs, *context),) * 2

    jacobian, outputs = jax.jit(jax.jacrev(outputs_twice, has_aux=True))(flat)
    h = output_fisher(model.likelihood, np.asarray(outputs, np.float64))
    size, k = len(h), h.shape[-1]
    weights = np.ones(size) if batch.weights is None else np.asarray(batch.weights, np.float64)
    h = (h.T * weights.T).T.reshape(size, -1, k, k)  # weights have the leading axes of the terms
    j = np.asarray(jacobian, np.float64).reshape(size, -1, k, flat.size)
    sums = np.einsum("btkp,btkq->bpq", j, h @ j, optimize=True)
    return sums, weights.reshape(size, -1).sum(1)


def fisher(model, params, batch):
    """The dense Fisher, [P, P] in `ravel_pytree` order. Several likelihoods must come in a dict."""
    if isinstance(model, Composite):
        return sum(fisher(term, params, batch[name]) for name, term in model.terms.items())
    if model.has_aux:
        return fisher(Model(lambda *args: model.apply(*args)[0], model.likelihood), params, batch)
    if isinstance(model.likelihood, dict):
        return sum(
            fisher(
                Model(lambda *args, name=name: model.apply(*args)[name], likelihood),
                params,
                batch._replace(weights=batch.weights[name]) if isinstance(batch.weights, dict) else batch,
            )
            for name, likelihood in model.likelihood.items()
        )
    sums, counts = fisher_by_example(model, params, batch)
    return sums.sum(0) / counts.sum()


def flatten(tree):
    """A pytree as one float64 vector, in `ravel_pytree` order."""
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])


def per_entry(params, values):
    """One value for each leaf, repeated to one for each entry of the flattened parameters."""
    return np.repeat(list(values), [leaf.size for leaf in jax.tree.leaves(params)])


def assert_close(actual, expected, tolerance=1e-6):
    """Entry by entry to `tolerance`; entries that are all but zero are judged against the largest."""
    assert np.abs(expected).max() > 0
    floor = tolerance**2 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=floor, equal_nan=False)
