"""A method: an optimizer, with a penalty, replay, a head or a strategy of the user's."""

import inspect
import itertools
from dataclasses import KW_ONLY, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_serializer
from pydantic.dataclasses import dataclass

from natgrad.continual.identity import identify, name_of
from natgrad.continual.settings import ONE_OR_MANY, STRICT
from natgrad.continual.strategies.base import Strategy
from natgrad.continual.strategies.catalogue import HEADS, PENALTIES, parts_of
from natgrad.continual.strategies.optimizers import OPTIMIZERS, recipe_of
from natgrad.continual.strategies.quadratic import Quadratic
from natgrad.continual.strategies.quadratic import layer_weights as layer_weights

_REPLAY = 1000  # examples, in a name with +replay
_EXPAND = 4000  # random features, in frozen+ridge
_FISHER_RIDGE: dict[str, Any] = {"head": "ridge", "skip": 2700, "transport": True, "strength": 3}
_CODE = ("optimizer", "penalty", "strategy")


@dataclass(frozen=True, config=STRICT)
class Method:
    """An optimizer with any of a penalty, replay and a head. Several values of any number make a sweep.

    Args:
        optimizer: "sgd", "adam", "muon", "kfac", "ng" (natural gradient), or a function from the learning
            rate to an optax transformation, such as `optax.rmsprop`.
        penalty: "l2", "ewc" (diagonal), "kfac-ewc", "si", "mas", "lwf", or a function
            `(model, params, batches)` that returns the F of λ/2 · (θ−θ*)ᵀF(θ−θ*) for the task just learned.
        name: What tables and figures call it. Default: its parts, as in "adam+ewc+replay".
        rate: The learning rate. Default: 0.1 for SGD, 0.02 for Muon, 1 for kfac and ng, else 1e-3.
        strength: λ. Default: 0.01 for L2 and MAS, 1 for SI and LwF, else 10.
        emphasis: Factors on λ for some layers, by their paths: `{"Dense_0": 100, "Block_1/Dense_0": 3}`.
        unit_trace: Divide each task's Fisher by its trace, so that all tasks weigh the same.
        damping: A fixed damping for natural gradient. Default: automatic.
        steps: Steps a task. Default: those of the settings, or a quarter of them for natural gradient.
        schedule: "linear" decays the rate to zero in each task, the default for muon, kfac and ng.
        fresh: Start each task with a new optimizer state, the default for the same three.
        online: Keep one consolidated term. False keeps one term and one anchor a task.
        estimator: That of the penalty's Fisher. Under an exact head it is always "sampled".
        loss: "squared" fits the outputs to one-hot targets, under a Gaussian likelihood. So does the Fisher.
        joint: Train on all tasks at once, for as many steps as they would take in turn.
        options: Further keywords for the optimizer, such as `momentum`.
        replay: The number of examples to store and replay.
        mask_unseen: In the class scenario, leave the classes of later tasks out of the softmax. Default: only
            with replay.
        head: What predicts: the network's own "linear" layer, or an exact head on its features.
        expand: Give the exact head this many random ReLU features of the network's features.
        skip: Give the ridge head this many random ReLU features of the inputs too. They never drift.
        transport: After each task, move the ridge head's sums by an affine map from old features to new.
        covariance: That of the Gaussian head.
        frozen: True never trains the network, and "after-first" trains it on the first task alone.
        strategy: A subclass of `Strategy`.
        hyperparameters: The numbers that the method's strategies declare: `{"shrinkage": [0.1, 1]}`.
    """

    optimizer: Any
    penalty: Any = None
    _: KW_ONLY
    name: Annotated[str, Field(max_length=100)] = ""
    rate: Annotated[tuple[PositiveFloat, ...], ONE_OR_MANY] = ()
    strength: Annotated[tuple[NonNegativeFloat, ...], ONE_OR_MANY] = ()
    emphasis: dict[str, NonNegativeFloat] = field(default_factory=dict)
    unit_trace: bool = False
    damping: Annotated[tuple[PositiveFloat, ...], ONE_OR_MANY] = ()
    steps: PositiveInt | None = None
    schedule: Literal["constant", "linear"] | None = None
    fresh: bool | None = None
    online: bool = True
    estimator: Literal["exact", "sampled", "empirical"] = "exact"
    loss: Literal["cross-entropy", "squared"] = "cross-entropy"
    joint: bool = False
    options: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    replay: NonNegativeInt = 0
    mask_unseen: bool | None = None
    head: Literal["linear", "mean", "ridge", "gaussian"] = "linear"
    expand: NonNegativeInt = 0
    skip: NonNegativeInt = 0
    transport: bool = False
    covariance: Literal["pooled", "per-class"] = "pooled"
    frozen: bool | Literal["after-first"] = False
    strategy: Any = None
    hyperparameters: dict[str, Annotated[tuple[float, ...], ONE_OR_MANY, Field(min_length=1)]] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        _check_parts(self)
        recipe = recipe_of(self)
        # Taken once, since a user's object may change as it is used.
        identities = {name: identify(getattr(self, name)) for name in _CODE}
        strength = [part.strength for part in parts_of(self) if part.strength is not None][-1:]
        filled = {
            "_identities": identities,
            "name": self.name or _name(self),
            "rate": _axis(self.rate or [recipe.rate]),
            "strength": _axis(self.strength or strength),
            "damping": _axis(self.damping),
            "schedule": self.schedule or ("linear" if recipe.decays else "constant"),
            "fresh": recipe.decays if self.fresh is None else self.fresh,
            "estimator": self.estimator if self.head == "linear" else "sampled",
            "hyperparameters": _hyperparameters(self),
        }
        _check_options(self)
        for name, value in filled.items():
            object.__setattr__(self, name, value)

    @field_serializer(*_CODE)
    def _identity(self, _: Any, info: Any) -> Any:
        return vars(self)["_identities"][info.field_name]


def from_python(part: Any) -> bool:
    """Whether `part` is only a record's name for a user's code."""
    return isinstance(part, str) and part.startswith("python:")


def _check_parts(method: Method) -> None:
    for kind, part, known in (
        ("optimizer", method.optimizer, OPTIMIZERS),
        ("penalty", method.penalty, PENALTIES),
    ):
        named = isinstance(part, str) and (part in known or from_python(part))
        if not (named or callable(part) or (kind == "penalty" and part is None)):
            raise ValueError(f"Unknown {kind} {part!r}: choose from {', '.join(known)}.")
    own = method.strategy
    if not (own is None or from_python(own) or (inspect.isclass(own) and issubclass(own, Strategy))):
        raise ValueError(f"strategy takes a subclass of natgrad.continual.Strategy, not {own!r}.")


def _check_options(method: Method) -> None:
    natural, exact, extras = (
        method.optimizer == "ng",
        method.head != "linear",
        method.penalty or method.replay,
    )
    parts, unknown = parts_of(method), from_python(method.strategy)
    penalised = unknown or any(part.strength is not None for part in parts)
    quadratic = unknown or any(issubclass(part, Quadratic) for part in parts)
    faults = {
        "A strength needs a penalty, and so do emphasis and unit_trace.": (
            (method.strength or method.emphasis or method.unit_trace) and not penalised
        ),
        "Only a quadratic penalty takes emphasis or unit_trace.": (
            (method.emphasis or method.unit_trace) and not quadratic
        ),
        "SI and LwF keep one term, so they are always online.": method.penalty in ("si", "lwf")
        and not method.online,
        "A method takes one quadratic penalty: leave out the penalty, or the strategy.": (
            sum(issubclass(part, Quadratic) for part in parts) > 1
        ),
        "Only natural gradient (ng) has a damping.": method.damping and not natural,
        "Joint training takes a first-order optimizer and no penalty, replay or exact head.": (
            method.joint and (natural or extras or exact)
        ),
        "Joint training sees every class from the start, so it has none to mask.": method.joint
        and method.mask_unseen,
        "frozen and expand need an exact head: mean, ridge or gaussian.": (method.frozen or method.expand)
        and not exact,
        "skip and transport need the ridge head.": (method.skip or method.transport)
        and method.head != "ridge",
        "transport follows the network's features, so it goes with neither frozen nor expand.": (
            method.transport and (method.frozen or method.expand)
        ),
        "A frozen network has no use for a penalty or for replay.": method.frozen and extras,
        "Only the gaussian head has a covariance.": method.covariance != "pooled"
        and method.head != "gaussian",
        "An exact head protects the features, which have no targets for the empirical Fisher.": (
            exact and method.estimator == "empirical"
        ),
    }
    for message, holds in faults.items():
        if holds:
            raise ValueError(message)


def _name(method: Method) -> str:
    parts = [
        method.joint and "joint",
        not (method.joint or method.frozen is True) and method.optimizer,
        method.penalty,
        method.replay and "replay",
        method.frozen and "frozen",
        method.head != "linear" and method.head,
        method.strategy,
    ]
    return "+".join(name_of(part) for part in parts if part)


def _axis(values: Any) -> tuple[float, ...]:
    return tuple(sorted(set(map(float, values))))


def _hyperparameters(method: Method) -> dict[str, tuple[float, ...]]:
    """The method's values over the defaults of its strategies."""
    declaring = [base for part in reversed(parts_of(method)) for base in reversed(part.__mro__)]
    defaults = {k: (v,) for base in declaring for k, v in vars(base).get("hyperparameters", {}).items()}
    if (unknown := sorted(set(method.hyperparameters) - set(defaults))) and not from_python(method.strategy):
        raise ValueError(f"No strategy of this method declares {unknown}. They declare {sorted(defaults)}.")
    values = {name: _axis(axis) for name, axis in sorted((defaults | method.hyperparameters).items())}
    if taken := sorted(set(values) & set(vars(method))):
        raise ValueError(f"{taken} belong to the method itself: give the hyperparameter another name.")
    built_in = [part for part in parts_of(method) if part is not method.strategy]
    for name in (name for part in built_in for name in part.hyperparameters):
        if values[name][0] <= 0:
            raise ValueError(f"{name} must be above 0, not {values[name][0]:g}.")
    return values


def as_method(method: "Method | str") -> Method:
    """The method that a name such as "adam+ewc", "adam+replay", "fisher-ridge" or "joint" stands for."""
    if isinstance(method, Method):
        return method
    if method == "joint":
        return Method("adam", joint=True)
    if method == "fisher-ridge":
        return Method("kfac", "kfac-ewc", name=method, **_FISHER_RIDGE)
    first, *words = method.split("+")
    options: dict[str, Any] = (
        {"optimizer": "adam", "frozen": True} if first == "frozen" else {"optimizer": first}
    )
    meanings = {"replay": ("replay", _REPLAY), "frozen": ("frozen", "after-first")}
    meanings |= {head: ("head", head) for head in HEADS}
    for word in words:
        if word not in (*PENALTIES, *meanings):
            raise ValueError(f"Unknown penalty {word!r}: choose from {', '.join([*PENALTIES, *meanings])}.")
        option, value = meanings.get(word, ("penalty", word))
        if option in options:
            raise ValueError(f"{method!r} names its {option} twice.")
        options[option] = value
    return Method(**options, expand=_EXPAND if method == "frozen+ridge" else 0)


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
