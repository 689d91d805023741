"""Distributions over targets, parameterised by a model's outputs.

Log-probabilities keep their constants. A *term* is one target with the outputs that describe it. A new
likelihood is a class in the file of its kind of target, and its name below; no other package lists them.
"""

from natgrad.likelihoods.base import Likelihood
from natgrad.likelihoods.categorical import Categorical, SoftCategorical
from natgrad.likelihoods.checking import check
from natgrad.likelihoods.continuous import Gamma, Gaussian, HeteroscedasticGaussian, Laplace, StudentT
from natgrad.likelihoods.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from natgrad.likelihoods.distributions import from_distribution
from natgrad.likelihoods.weighted import Weighted

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gamma",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Laplace",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "SoftCategorical",
    "StudentT",
    "Weighted",
    "check",
    "from_distribution",
]
