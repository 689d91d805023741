"""The optimizers that have a name, each with the defaults that suit it."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import optax

import natgrad

if TYPE_CHECKING:
    from natgrad.continual.methods import Method

_MUON_ADAM_SHARE = 0.05  # at Muon's default rate, biases and scales get Adam's default of 1e-3


class Recipe(NamedTuple):
    """An optimizer, and a method's defaults under it.

    Attributes:
        make: `make(rate, **options)`. It also gets `model`, `batch` and `damping` if it names them.
        rate: The default rate.
        decays: Whether each task starts the optimizer afresh and decays its rate to zero, by default.
        warm_up: The share of a decaying task in which the rate rises.
        step_cost: Its default number of steps is that of the settings over this.
        applies_penalty: Whether it applies a `penalty=` itself. None where only a trace can tell.
    """

    make: Callable[..., optax.GradientTransformation]
    rate: float = 1e-3
    decays: bool = False
    warm_up: float = 0.0
    step_cost: int = 1
    applies_penalty: bool | None = False


def _natural_gradient(
    rate: Any, model: natgrad.Model, batch: natgrad.Batch, damping: Any, **options: Any
) -> Any:
    return natgrad.natural_gradient(model, batch, rate, damping=damping, **options)


def _kfac(rate: Any, model: natgrad.Model, batch: natgrad.Batch, **options: Any) -> Any:
    return natgrad.kfac(model, batch, rate, **options)


def _muon(rate: Any, **options: Any) -> Any:
    """Muon for matrices and convolution kernels, and Adam for the rest."""

    def as_matrix(leaf: jax.Array) -> Any:
        if leaf.ndim < 2:
            return None
        # Flax puts a kernel's output channels last, and Equinox first.
        outputs = 0 if leaf.ndim > 2 and leaf.shape[0] > leaf.shape[-1] else leaf.ndim - 1
        return optax.contrib.MuonDimensionNumbers([i for i in range(leaf.ndim) if i != outputs], outputs)

    defaults: dict[str, Any] = {
        "adam_learning_rate": _MUON_ADAM_SHARE * rate,
        "muon_weight_dimension_numbers": lambda params: jax.tree.map(as_matrix, params),
    }
    return optax.contrib.muon(rate, **defaults | options)


OPTIMIZERS = {
    "sgd": Recipe(optax.sgd, 0.1),
    "adam": Recipe(optax.adam),
    "muon": Recipe(_muon, 0.02, decays=True, warm_up=0.05),
    "kfac": Recipe(_kfac, 1.0, decays=True, applies_penalty=True),
    "ng": Recipe(_natural_gradient, 1.0, decays=True, step_cost=4, applies_penalty=True),
}


def recipe_of(method: "Method") -> Recipe:
    named = isinstance(method.optimizer, str) and OPTIMIZERS.get(method.optimizer)
    return named or Recipe(method.optimizer, applies_penalty=None)


def make_optimizer(
    method: "Method", model: natgrad.Model, batch: natgrad.Batch, values: dict[str, Any]
) -> Any:
    """The optax transformation of `method` at `values`, which may be traced."""
    make = recipe_of(method).make
    offered = {"model": model, "batch": batch, "damping": values.get("damping")}
    parameters = inspect.signature(make).parameters
    wanted = {
        k: v
        for k, v in offered.items()
        if k in parameters and parameters[k].default is inspect.Parameter.empty
    }
    try:
        return make(values["rate"], **wanted, **method.options)
    except TypeError as error:
        raise ValueError(f"The optimizer of {method.name!r} refuses its options: {error}") from error
