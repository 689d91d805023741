"""The built-in strategies by name, and how the parts of a method make one strategy.

A run trains one network on each task in turn. A step goes down the gradient of

    −mean log p(y | x, θ)  +  λ/2 · (θ − θ*)ᵀF(θ − θ*)

where θ* is the weights after the last task. `base.py` has the first term and the update, and `quadratic.py`
the second. Each word of a method's name changes one thing, and has its formula in one file:

    ewc, kfac-ewc, l2      F is the Fisher's diagonal, its Kronecker blocks, or I       ewc.py
    si, mas                F is a diagonal from the path, or from the outputs' slopes   si.py, mas.py
    lwf                    the second term is a KL from the network at θ*               lwf.py
    replay, joint          the mean is over stored examples too, or over all tasks      replay.py, joint.py
    mean, ridge, gaussian  a head in closed form predicts from the features             mean.py, ...
    frozen                 θ stands still                                               frozen.py

A new strategy is a file of this package and an entry here. Its options become keywords of `Method`, and flags
of `natgrad run`.
"""

from typing import Any, NamedTuple

from natgrad.continual.learner import Learner
from natgrad.continual.strategies.base import Strategy
from natgrad.continual.strategies.ewc import L2, DiagonalEWC, GivenPenalty, KroneckerEWC
from natgrad.continual.strategies.frozen import Frozen
from natgrad.continual.strategies.gaussian import GaussianHead
from natgrad.continual.strategies.joint import Joint
from natgrad.continual.strategies.lwf import LearningWithoutForgetting
from natgrad.continual.strategies.mas import MemoryAwareSynapses
from natgrad.continual.strategies.mean import MeanHead
from natgrad.continual.strategies.replay import Replay
from natgrad.continual.strategies.ridge import RidgeHead
from natgrad.continual.strategies.si import SynapticIntelligence
from natgrad.continual.strategies.unseen import MaskUnseen


class Switch(NamedTuple):
    """A strategy that an option of its own turns on. In a method's name, "+option" sets that to `value`."""

    strategy: type[Strategy]
    value: Any


PENALTIES: dict[str, type[Strategy]] = {
    "l2": L2,
    "ewc": DiagonalEWC,
    "kfac-ewc": KroneckerEWC,
    "si": SynapticIntelligence,
    "mas": MemoryAwareSynapses,
    "lwf": LearningWithoutForgetting,
}
HEADS: dict[str, type[Strategy]] = {"mean": MeanHead, "ridge": RidgeHead, "gaussian": GaussianHead}
SWITCHES = {
    "joint": Switch(Joint, True),
    "replay": Switch(Replay, 1000),
    "frozen": Switch(Frozen, "after-first"),
}

# The names that stand for more than their words say, with their keywords of `Method`.
PRESETS: dict[str, dict[str, Any]] = {
    "joint": {"optimizer": "adam", "joint": True},
    "frozen+ridge": {"optimizer": "adam", "frozen": True, "head": "ridge", "expand": 4000},
    "fisher-ridge": {
        "name": "fisher-ridge",
        "optimizer": "kfac",
        "penalty": "kfac-ewc",
        "strength": 3,
        "head": "ridge",
        "skip": 2700,
        "transport": True,
    },
}


def declared(parts: Any, attribute: str) -> dict[str, Any]:
    """A dictionary such as "method_options", over `parts` and their bases. The first part's prevail."""
    classes = [base for part in reversed(parts) for base in reversed(part.__mro__)]
    return {name: value for base in classes for name, value in vars(base).get(attribute, {}).items()}


BUILT_IN = PENALTIES | {name: switch.strategy for name, switch in SWITCHES.items()} | HEADS
OPTIONS = declared([MaskUnseen, *BUILT_IN.values()], "method_options")


def strategies_of(method: Any) -> list[type[Strategy]]:
    """The classes that the strategy of `method` inherits from. The hooks of the first run first."""
    named = [
        method.strategy,
        HEADS.get(method.head),
        *(switch.strategy for name, switch in SWITCHES.items() if getattr(method, name)),
        method.penalty is not None and PENALTIES.get(str(method.penalty), GivenPenalty),
    ]
    parts: list[Any] = [
        part for part in dict.fromkeys(named) if isinstance(part, type) and part is not Strategy
    ]
    masks = any(part.masks_unseen for part in parts) if method.mask_unseen is None else method.mask_unseen
    return [*parts, MaskUnseen] if masks else parts


def make_strategy(method: Any, learner: Learner) -> Strategy:
    classes_in_turn = learner.settings.scenario == "class" and not learner.settings.regression
    parts = [part for part in method.parts if classes_in_turn or part is not MaskUnseen]
    return type(Strategy.__name__, (*parts, Strategy), {})(method, learner)
