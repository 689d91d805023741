"""The optimizers that have a name, each with the defaults that suit it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

import natgrad
from natgrad.tracing.surgery import weight_axes

_MUON_ADAM_SHARE = 0.05  # at Muon's default rate, biases and scales get Adam's default of 1e-3


class Recipe(NamedTuple):
    """An optimizer, and a method's defaults under it.

    Attributes:
        make: `make(rate, **options)`. It also gets `model` and `batch` if it requires them.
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


def _rate_first(optimizer: Callable[..., Any]) -> Callable[..., Any]:
    """One of natgrad's optimizers, with the rate as its first argument."""

    @functools.wraps(optimizer)  # so that its signature names the options
    def make(rate: Any, model: natgrad.Model, batch: natgrad.Batch, **options: Any) -> Any:
        return optimizer(model, batch, rate, **options)

    return make


def _muon(rate: Any, model: natgrad.Model, batch: natgrad.Batch, **options: Any) -> Any:
    """Muon for each weight that the network uses as a matrix, whatever its layout, and Adam for the rest."""

    def muon_for(params: Any) -> optax.GradientTransformation:
        matrices = [
            axes and optax.contrib.MuonDimensionNumbers(axes.inputs, axes.outputs)
            for axes in weight_axes(model.outputs, params, batch)
        ]
        layouts = jax.tree.unflatten(jax.tree.structure(params), matrices)
        defaults: dict[str, Any] = {
            "adam_learning_rate": _MUON_ADAM_SHARE * rate,
            "muon_weight_dimension_numbers": lambda _: layouts,  # optax may show it only some of the weights
        }
        return optax.contrib.muon(rate, **defaults | options)

    inspect.signature(optax.contrib.muon).bind(rate, **options)  # refuses unknown options at once
    return optax.GradientTransformation(
        lambda params: muon_for(params).init(params),
        lambda grads, state, params=None: muon_for(params).update(grads, state, params),
    )


OPTIMIZERS = {
    "sgd": Recipe(optax.sgd, 0.1),
    "adam": Recipe(optax.adam),
    "muon": Recipe(_muon, 0.02, decays=True, warm_up=0.05),
    "kfac": Recipe(_rate_first(natgrad.kfac), 1.0, decays=True, applies_penalty=True),
    "ng": Recipe(_rate_first(natgrad.natural_gradient), 1.0, decays=True, step_cost=4, applies_penalty=True),
}


def recipe_of(method: Any) -> Recipe:
    named = isinstance(method.optimizer, str) and OPTIMIZERS.get(method.optimizer)
    return named or Recipe(method.optimizer, applies_penalty=None)


def takes(method: Any, keyword: str) -> bool:
    """Whether the method's optimizer names `keyword` among its arguments."""
    make = optax.contrib.muon if method.optimizer == "muon" else recipe_of(method).make
    return callable(make) and keyword in inspect.signature(make).parameters


def make_optimizer(method: Any, model: natgrad.Model, batch: natgrad.Batch, values: dict[str, Any]) -> Any:
    """The optax transformation of `method` at `values`, which may be traced."""
    make = recipe_of(method).make
    parameters = inspect.signature(make).parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    offered = {"model": model, "batch": batch, "damping": None}
    keywords = {name: value for name, value in offered.items() if name in required} | method.options
    if "damping" in values:
        keywords["damping"] = values["damping"]
    try:
        return make(values["rate"], **keywords)
    except TypeError as error:
        raise ValueError(f"The optimizer of {method.name!r} refuses its options: {error}") from error
