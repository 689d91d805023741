"""A method: an optimizer and the strategies around it. It parses their options, and passes them on."""

import dataclasses
import inspect
import itertools
from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from natgrad.continual.identity import identify, name_of
from natgrad.continual.settings import ONE_OR_MANY, STRICT, describe
from natgrad.continual.strategies.base import Strategy
from natgrad.continual.strategies.catalogue import (
    HEADS,
    OPTIONS,
    PENALTIES,
    PRESETS,
    SWITCHES,
    declared,
    strategies_of,
)
from natgrad.continual.strategies.optimizers import OPTIMIZERS, recipe_of, takes

CODE = ("optimizer", "penalty", "strategy")  # the fields that may hold a user's code
_Scalar = bool | int | float | str | None
_Axis = Annotated[tuple[float, ...], ONE_OR_MANY, Field(min_length=1)]


@dataclass(frozen=True, config=STRICT)
class Method:
    """An optimizer with any of a penalty, replay and a head. Several values of any number make a sweep.

    Any further keyword goes to the part of the method that names it: a strategy, as `replay=500` and
    `shrinkage=0.1` do, or else the optimizer. The page on methods lists those of the built-in strategies.

    Attributes:
        optimizer: "sgd", "adam", "muon", "kfac", "ng" (natural gradient), or a function from the learning
            rate to an optax transformation, such as `optax.rmsprop`.
        penalty: A built-in penalty's name, such as "ewc" or "kfac-ewc", or a function
            `(model, params, batches)` that returns the F of λ/2 · (θ−θ*)ᵀF(θ−θ*) for the task just learned.
        name: What tables and figures call it. Default: its parts, as in "adam+ewc+replay".
        head: What predicts: the network's own "linear" layer, or an exact head such as "ridge".
        strategy: A subclass of `Strategy`.
        rate: The learning rate. Default: 0.1 for SGD, 0.02 for Muon, 1 for kfac and ng, else 1e-3.
        strength: λ. Default: that of the penalty.
        damping: The `damping` of an optimizer that has one, as kfac and ng do. Default: the optimizer's.
        steps: Steps a task. Default: those of the settings, or a quarter of them for natural gradient.
        schedule: "linear" decays the rate to zero in each task, the default for muon, kfac and ng.
        fresh: Start each task with a new optimizer state, the default for the same three.
        loss: "squared" fits the outputs to one-hot targets, under a Gaussian likelihood. So does the Fisher.
        options: Further keywords for the optimizer, such as `momentum`.
        hyperparameters: The numbers that the method's strategies declare: `{"shrinkage": [0.1, 1]}`.
        strategy_options: The strategies' options that are not at their defaults. Each option is also an
            attribute, as in `method.replay`.
    """

    optimizer: Any
    penalty: Any = None
    _: KW_ONLY
    name: Annotated[str, Field(max_length=100)] = ""
    head: str = "linear"
    strategy: Any = None
    rate: Annotated[tuple[PositiveFloat, ...], ONE_OR_MANY] = ()
    strength: Annotated[tuple[NonNegativeFloat, ...], ONE_OR_MANY] = ()
    damping: Annotated[tuple[PositiveFloat, ...], ONE_OR_MANY] = ()
    steps: PositiveInt | None = None
    schedule: Literal["constant", "linear"] | None = None
    fresh: bool | None = None
    loss: Literal["cross-entropy", "squared"] = "cross-entropy"
    options: dict[str, _Scalar] = field(default_factory=dict)
    hyperparameters: dict[str, _Axis] = field(default_factory=dict)
    strategy_options: dict[str, Any] = field(default_factory=dict)

    if TYPE_CHECKING:

        def __init__(self, optimizer: Any, penalty: Any = None, **keywords: Any) -> None: ...

    @pydantic.model_validator(mode="before")
    @classmethod
    def _gather_keywords(cls, given: Any) -> Any:
        """Keywords that are no field wait in `strategy_options`, until `_pass_on` finds their owners."""
        keywords = getattr(given, "kwargs", given)  # of a call, or from a record
        if isinstance(keywords, dict) and isinstance(keywords.get("strategy_options", {}), dict):
            further = {name: keywords.pop(name) for name in list(keywords) if name not in _FIELDS}
            keywords["strategy_options"] = keywords.get("strategy_options", {}) | further
        return given

    def __post_init__(self) -> None:
        _check_names(self)
        _pass_on(self)
        _check_parts(self)
        recipe = recipe_of(self)
        strengths = [part.strength for part in self.parts if part.strength is not None]
        vars(self).update(
            name=self.name or _name(self),
            rate=_axis(self.rate or [recipe.rate]),
            strength=_axis(self.strength or strengths[-1:]),
            damping=_axis(self.damping),
            schedule=self.schedule or ("linear" if recipe.decays else "constant"),
            fresh=recipe.decays if self.fresh is None else self.fresh,
            hyperparameters=_hyperparameters(self),
            strategy_options=self.strategy_options | declared(self.parts, "implied_options"),
        )

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("strategy_options", {}):
            return self.strategy_options[name]
        if option := _known_options(vars(self).get("strategy")).get(name):
            return option.default
        raise AttributeError(f"A method has no option {name!r}.")

    @property
    def parts(self) -> list[type[Strategy]]:
        """The classes of the method's strategies."""
        return strategies_of(self)

    @pydantic.model_serializer(mode="wrap")
    def _as_keywords(self, serialize: Any) -> dict[str, Any]:
        """The keywords that make this method again, with a label in the place of a user's code."""
        labelled = object.__new__(Method)
        vars(labelled).update(vars(self), **{name: identify(getattr(self, name)) for name in CODE})
        keywords = serialize(labelled)
        options = keywords.pop("strategy_options", {})
        return keywords | options


_FIELDS = {each.name for each in dataclasses.fields(Method)}


def from_python(part: Any) -> bool:
    """Whether `part` is only a record's label for a user's code."""
    return isinstance(part, str) and part.startswith("python:")


def _known_options(strategy: Any) -> dict[str, Any]:
    return OPTIONS | declared([strategy] if inspect.isclass(strategy) else [], "method_options")


def _check_names(method: Method) -> None:
    for kind, part, known in (
        ("optimizer", method.optimizer, OPTIMIZERS),
        ("penalty", method.penalty, PENALTIES),
    ):
        named = isinstance(part, str) and (part in known or from_python(part))
        if not (named or callable(part) or (kind == "penalty" and part is None)):
            example = " A method's name starts with its optimizer, as in adam+ewc." * (kind == "optimizer")
            raise ValueError(f"Unknown {kind} {part!r}: choose from {', '.join(known)}.{example}")
    if method.head not in ("linear", *HEADS):
        raise ValueError(f"Unknown head {method.head!r}: choose from linear, {', '.join(HEADS)}.")
    own = method.strategy
    if not (own is None or from_python(own) or (inspect.isclass(own) and issubclass(own, Strategy))):
        raise ValueError(f"strategy takes a subclass of natgrad.continual.Strategy, not {own!r}.")


def _pass_on(method: Method) -> None:
    """Make each further keyword an option of a strategy, a hyperparameter or an option of the optimizer."""
    given, known = dict(method.strategy_options), _known_options(method.strategy)
    method.strategy_options.clear()
    for name, option in known.items():
        if name in given and (value := _checked(name, option.kind, given.pop(name))) != option.default:
            method.strategy_options[name] = value
    for name, value in given.items():
        if name in declared(method.parts, "hyperparameters"):
            method.hyperparameters[name] = _checked(name, _Axis, value)
        elif takes(method, name):
            method.options[name] = _checked(name, _Scalar, value)
        elif from_python(method.strategy):  # a record cannot tell which options its class declares
            method.strategy_options[name] = value
        else:
            raise ValueError(
                f"{name!s:.100}: no such option, in a strategy or the optimizer of this method. "
                "Check its spelling, or add the part that takes it."
            )


def _checked(name: str, kind: Any, value: Any) -> Any:
    try:
        return pydantic.TypeAdapter(kind, config=STRICT).validate_python(value)
    except pydantic.ValidationError as error:
        raise ValueError(f"{name}: {describe(error)}") from error


def _check_parts(method: Method) -> None:
    if not from_python(method.strategy):
        if method.strength and all(part.strength is None for part in method.parts):
            raise ValueError(
                "A strength needs a penalty. Add one, as in adam+ewc, or leave out the strength."
            )
        for name in method.strategy_options.keys() - declared(method.parts, "method_options").keys():
            if OPTIONS[name].needs:
                raise ValueError(f"{name} needs {OPTIONS[name].needs}. Add that, or leave out {name}.")
    if method.damping and not (takes(method, "damping") or from_python(method.optimizer)):
        raise ValueError(f"The optimizer {name_of(method.optimizer)} has no damping. kfac and ng have one.")
    if method.damping and "damping" in method.options:
        raise ValueError("The damping is given twice. Take it out of `options`.")
    for part in method.parts:
        part.check_method(method)


def _name(method: Method) -> str:
    words = [
        not (method.joint or method.frozen is True) and method.optimizer,
        method.penalty,
        *(name for name in SWITCHES if getattr(method, name)),
        method.head != "linear" and method.head,
        method.strategy,
    ]
    return "+".join(name_of(word) for word in words if word)


def _axis(values: Any) -> tuple[float, ...]:
    return tuple(sorted(set(map(float, values))))


def _hyperparameters(method: Method) -> dict[str, tuple[float, ...]]:
    """The method's values over the defaults of its strategies."""
    defaults = {name: (value,) for name, value in declared(method.parts, "hyperparameters").items()}
    if (unknown := sorted(set(method.hyperparameters) - set(defaults))) and not from_python(method.strategy):
        raise ValueError(f"No strategy of this method declares {unknown}. They declare {sorted(defaults)}.")
    values = {name: _axis(axis) for name, axis in sorted((defaults | method.hyperparameters).items())}
    if taken := sorted(set(values) & {*_FIELDS, *OPTIONS}):
        raise ValueError(f"{taken} belong to the method itself: give the hyperparameter another name.")
    built_in = [part for part in method.parts if part is not method.strategy]
    for name in declared(built_in, "hyperparameters"):
        if values[name][0] <= 0:
            raise ValueError(f"{name} must be above 0, not {values[name][0]:g}.")
    return values


def as_method(method: Method | str) -> Method:
    """The method that a name such as "adam+ewc", "adam+replay", "fisher-ridge" or "joint" stands for."""
    if isinstance(method, Method):
        return method
    if method in PRESETS:
        return Method(**PRESETS[method])
    first, *words = method.split("+")
    keywords: dict[str, Any] = (
        {"optimizer": "adam", "frozen": True} if first == "frozen" else {"optimizer": first}
    )
    meanings: dict[str, tuple[str, Any]] = {name: ("penalty", name) for name in PENALTIES}
    meanings |= {name: (name, switch.value) for name, switch in SWITCHES.items()}
    meanings |= {name: ("head", name) for name in HEADS}
    for word in words:
        if word not in meanings:
            raise ValueError(f"Unknown part {word!r} in {method!r}: choose from {', '.join(meanings)}.")
        keyword, value = meanings[word]
        if keyword in keywords:
            raise ValueError(f"{method!r} names its {keyword} twice. Give each in a method of its own.")
        keywords[keyword] = value
    return Method(**keywords)


def axes(method: Method) -> dict[str, tuple[float, ...]]:
    """The values of each number that `method` has, in rising order."""
    values = {"rate": method.rate, "strength": method.strength, "damping": method.damping}
    return {name: axis for name, axis in (values | method.hyperparameters).items() if axis}


def grid(method: Method) -> list[dict[str, float]]:
    """Every combination of those values."""
    return [dict(zip(axes(method), row, strict=True)) for row in itertools.product(*axes(method).values())]


def steps_of(method: Method, steps: int) -> int:
    """The steps that `method` has for a task when the settings allow `steps`."""
    return method.steps or max(1, steps // recipe_of(method).step_cost)
