"""Fisher information for any JAX model, and what follows from it."""

from natgrad import finetuning, inference, likelihoods, operators, pretrained
from natgrad.estimation.fisher import fisher
from natgrad.estimation.plan import explain
from natgrad.ewc import EWC
from natgrad.finetuning.lora import LoRA
from natgrad.finetuning.tuning import finetune
from natgrad.inference import fisher_scoring, fit_temperature, posterior
from natgrad.inference.influence import influence, self_influence
from natgrad.inference.merging import merge
from natgrad.inference.standard_errors import standard_errors
from natgrad.migrations.states import upgrade_state
from natgrad.model import Batch, Composite, Model, kl
from natgrad.optimizer.kfac import kfac
from natgrad.optimizer.natural_gradient import natural_gradient, scale_by_fisher
from natgrad.optimizer.proximal import proximal
from natgrad.optimizer.state import diagnostics
from natgrad.storage import load, save

__all__ = [
    "EWC",
    "Batch",
    "Composite",
    "LoRA",
    "Model",
    "diagnostics",
    "explain",
    "finetune",
    "finetuning",
    "fisher",
    "fisher_scoring",
    "fit_temperature",
    "inference",
    "influence",
    "kfac",
    "kl",
    "likelihoods",
    "load",
    "merge",
    "natural_gradient",
    "operators",
    "posterior",
    "pretrained",
    "proximal",
    "save",
    "scale_by_fisher",
    "self_influence",
    "standard_errors",
    "upgrade_state",
]
