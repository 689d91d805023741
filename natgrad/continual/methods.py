"""A method is an optimizer with a penalty."""

import functools
import hashlib
import inspect
import itertools
from collections.abc import Iterable
from dataclasses import KW_ONLY, field
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from pydantic import BeforeValidator, Field, NonNegativeFloat, PlainSerializer, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

import natgrad
from natgrad.continual.settings import STRICT
from natgrad.operators import Diagonal, Operator

RATES = {"sgd": 0.1, "adam": 1e-3, "ng": 1.0}
STRENGTHS = {"l2": 0.01, "ewc": 10.0, "kfac-ewc": 10.0}
_STRUCTURES = {"ewc": "diagonal", "kfac-ewc": "kfac"}


def identify(part: Any) -> Any:
    """How a record names a user's function: by its name and a digest of its source, where Python has that."""
    if not callable(part):
        return part
    if isinstance(part, functools.partial):  # its repr holds an address, which each process changes
        source = repr(jax.tree.map(identify, (part.func, part.args, part.keywords)))
    else:
        try:
            source = inspect.getsource(part)
        except (OSError, TypeError):
            source = repr(part)
    return f"python:{_name(part)}:{hashlib.sha256(source.encode()).hexdigest()[:8]}"


def _name(part: Any) -> str:
    if isinstance(part, functools.partial):
        return _name(part.func)
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


_Part = Annotated[Any, PlainSerializer(identify)]
_one_or_many = BeforeValidator(lambda value: value if isinstance(value, Iterable) else (value,))


@dataclass(frozen=True, config=STRICT)
class Method:
    """An optimizer with a penalty. Several values of `rate`, `strength` or `damping` make a sweep.

    Args:
        optimizer: "sgd", "adam", "ng" (natural gradient), or a function from the learning rate to an
            optax transformation, such as `optax.rmsprop`.
        penalty: "l2", "ewc" (diagonal), "kfac-ewc", or a function `(model, params, batches)` that returns
            the operator F of the penalty λ/2 · (θ−θ*)ᵀF(θ−θ*) for the task just learned.
        name: What tables and figures call it. Default: "optimizer+penalty".
        rate: The learning rate. Default: 0.1 for SGD, 1 for natural gradient, else 1e-3.
        strength: λ. Default: 0.01 for L2, else 10.
        emphasis: Factors on λ for some layers, by their paths: `{"Dense_0": 100, "Block_1/Dense_0": 3}`.
        unit_trace: Divide each task's Fisher by its trace, so that all tasks weigh the same.
        damping: A fixed damping for natural gradient. Default: automatic.
        steps: Steps a task. Default: those of the settings, or a quarter of them for natural gradient.
        schedule: "linear" decays the rate to zero in each task, the default for natural gradient alone.
        fresh: Start each task with a new optimizer state, the default for natural gradient alone.
        online: Keep one consolidated term. False keeps one term and one anchor a task.
        estimator: That of the penalty's Fisher.
        loss: "squared" fits the outputs to one-hot targets, under a Gaussian likelihood. So does the Fisher.
        joint: Train on all tasks at once, for as many steps as they would take in turn.
        options: Further keywords for the optimizer, such as `momentum`.
    """

    optimizer: _Part
    penalty: _Part = None
    _: KW_ONLY
    name: Annotated[str, Field(max_length=100)] = ""
    rate: Annotated[tuple[PositiveFloat, ...], _one_or_many] = ()
    strength: Annotated[tuple[NonNegativeFloat, ...], _one_or_many] = ()
    emphasis: dict[str, NonNegativeFloat] = field(default_factory=dict)
    unit_trace: bool = False
    damping: Annotated[tuple[PositiveFloat, ...], _one_or_many] = ()
    steps: PositiveInt | None = None
    schedule: Literal["constant", "linear"] | None = None
    fresh: bool | None = None
    online: bool = True
    estimator: Literal["exact", "sampled", "empirical"] = "exact"
    loss: Literal["cross-entropy", "squared"] = "cross-entropy"
    joint: bool = False
    options: dict[str, bool | int | float | str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for kind, part, known in (("optimizer", self.optimizer, RATES), ("penalty", self.penalty, STRENGTHS)):
            named = isinstance(part, str) and (part in known or part.startswith("python:"))
            if not (named or callable(part) or (kind == "penalty" and part is None)):
                raise ValueError(f"Unknown {kind} {part!r}: choose from {', '.join(known)}.")
        natural = self.optimizer == "ng"
        if (self.strength or self.emphasis or self.unit_trace) and self.penalty is None:
            raise ValueError("A strength needs a penalty, and so do emphasis and unit_trace.")
        if self.damping and not natural:
            raise ValueError("Only natural gradient (ng) has a damping.")
        if self.joint and (natural or self.penalty is not None):
            raise ValueError("Joint training takes a first-order optimizer and no penalty.")
        parts = [_name(part) for part in (self.optimizer, self.penalty) if part]
        strength = [STRENGTHS.get(identify(self.penalty), 10.0)] if self.penalty else []
        filled = {
            "name": self.name or ("joint" if self.joint else "+".join(parts)),
            "rate": tuple(sorted(set(self.rate or [RATES.get(identify(self.optimizer), 1e-3)]))),
            "strength": tuple(sorted(set(self.strength or strength))),
            "damping": tuple(sorted(set(self.damping))),
            "schedule": self.schedule or ("linear" if natural else "constant"),
            "fresh": natural if self.fresh is None else self.fresh,
        }
        for name, value in filled.items():
            object.__setattr__(self, name, value)


def as_method(method: "Method | str") -> Method:
    """The method that a name such as "adam+ewc" or "joint" stands for."""
    if isinstance(method, Method):
        return method
    optimizer, plus, penalty = method.partition("+")
    return Method("adam", joint=True) if method == "joint" else Method(optimizer, penalty if plus else None)


def axes(method: Method) -> dict[str, tuple[float, ...]]:
    """The values of each number that `method` has, in rising order."""
    values = {"rate": method.rate, "strength": method.strength, "damping": method.damping}
    return {name: axis for name, axis in values.items() if axis}


def grid(method: Method) -> list[dict[str, float]]:
    """Every combination of those values."""
    return [dict(zip(axes(method), row, strict=True)) for row in itertools.product(*axes(method).values())]


def steps_of(method: Method, steps: int) -> int:
    """The steps that `method` takes in a task when the settings allow `steps`."""
    return method.steps or (max(1, steps // 4) if method.optimizer == "ng" else steps)


def make_optimizer(method: Method, model: natgrad.Model, batch: natgrad.Batch, values: dict[str, Any]) -> Any:
    """The optax transformation of `method` at `values`, which may be traced."""
    options: dict[str, Any] = method.options
    try:
        if method.optimizer == "ng":
            damping = values.get("damping")
            return natgrad.natural_gradient(model, batch, values["rate"], damping=damping, **options)
        make = method.optimizer if callable(method.optimizer) else getattr(optax, method.optimizer)
        return make(values["rate"], **options)
    except TypeError as error:
        raise ValueError(f"The optimizer of {method.name!r} refuses its options: {error}") from error


def importance(
    method: Method, model: natgrad.Model, params: Any, batches: Iterable[natgrad.Batch], key: jax.Array
) -> Operator:
    """The operator F of the penalty that protects the task in `batches`."""
    if callable(method.penalty):
        fisher = method.penalty(model, params, batches)
    elif method.penalty == "l2":
        fisher = Diagonal.of(jax.tree.map(jnp.ones_like, params))
    else:
        structure = _STRUCTURES[method.penalty]
        fisher = natgrad.fisher(
            model, params, batches, structure=structure, estimator=method.estimator, key=key
        )
    if method.unit_trace:
        trace = fisher.trace()
        fisher *= 1 / jnp.where(trace > 0, trace, 1)
    return fisher.weighted(layer_weights(method, params)) if method.emphasis else fisher


def layer_weights(method: Method, params: Any) -> Any:
    """For each leaf, the emphasis of the longest path that leads to it, or else 1."""
    used = set()

    def weight(path: tuple[Any, ...], _: Any) -> float:
        above = [key for key in method.emphasis if f"{_spelled(path)}/".startswith(f"{key}/")]
        used.update(above)
        return method.emphasis[max(above, key=len)] if above else 1.0

    weights = jax.tree.map_with_path(weight, params)
    if unknown := sorted(set(method.emphasis) - used):
        paths = ", ".join(_spelled(path) for path, _ in jax.tree.leaves_with_path(params))
        raise ValueError(f"The emphasis of {method.name!r} names {unknown}, but the paths are {paths:.500}.")
    return weights


def _spelled(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/").removeprefix("params/")
