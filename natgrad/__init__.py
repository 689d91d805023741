"""Fisher information for any JAX model, and what follows from it."""

from natgrad import inference, likelihoods, operators
from natgrad.estimation.fisher import fisher
from natgrad.estimation.plan import explain
from natgrad.ewc import EWC
from natgrad.inference import fisher_scoring, fit_temperature
from natgrad.inference.laplace import posterior
from natgrad.model import Batch, Model, kl
from natgrad.storage import load, save
