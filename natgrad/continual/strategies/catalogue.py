"""The strategies that have a name, and how a method's parts make one."""

from typing import TYPE_CHECKING

from natgrad.continual.learner import Learner
from natgrad.continual.strategies.base import Strategy
from natgrad.continual.strategies.ewc import L2, DiagonalEWC, GivenPenalty, KroneckerEWC
from natgrad.continual.strategies.frozen import Frozen, FrozenAfterFirst
from natgrad.continual.strategies.gaussian import GaussianHead
from natgrad.continual.strategies.joint import Joint
from natgrad.continual.strategies.lwf import LearningWithoutForgetting
from natgrad.continual.strategies.mas import MemoryAwareSynapses
from natgrad.continual.strategies.mean import MeanHead
from natgrad.continual.strategies.replay import Replay
from natgrad.continual.strategies.ridge import RidgeHead, TransportedRidgeHead
from natgrad.continual.strategies.si import SynapticIntelligence
from natgrad.continual.strategies.unseen import MaskUnseen

if TYPE_CHECKING:
    from natgrad.continual.methods import Method

PENALTIES: dict[str, type[Strategy]] = {
    "l2": L2,
    "ewc": DiagonalEWC,
    "kfac-ewc": KroneckerEWC,
    "si": SynapticIntelligence,
    "mas": MemoryAwareSynapses,
    "lwf": LearningWithoutForgetting,
}
HEADS: dict[str, type[Strategy]] = {"mean": MeanHead, "ridge": RidgeHead, "gaussian": GaussianHead}

# Raise a part's number when a change alters its results. A record's runs are then not mixed with new ones.
REVISIONS = dict.fromkeys(("sgd", "adam", "muon", "kfac", "ng", *PENALTIES, "replay", *HEADS, "joint"), 1)


def parts_of(method: "Method") -> list[type[Strategy]]:
    """The classes that `method` inherits from. The hooks of the first run first."""
    parts = [
        method.strategy,
        {True: Frozen, "after-first": FrozenAfterFirst}.get(method.frozen),
        TransportedRidgeHead if method.transport else HEADS.get(method.head),
        method.joint and Joint,
        method.replay and Replay,
        method.penalty is not None and PENALTIES.get(str(method.penalty), GivenPenalty),
        (method.replay if method.mask_unseen is None else method.mask_unseen) and MaskUnseen,
    ]
    return [part for part in dict.fromkeys(parts) if isinstance(part, type) and part is not Strategy]


def make_strategy(method: "Method", learner: Learner) -> Strategy:
    classes_in_turn = learner.settings.scenario == "class" and not learner.settings.regression
    parts = [part for part in parts_of(method) if classes_in_turn or part is not MaskUnseen]
    return type(Strategy.__name__, (*parts, Strategy), {})(method, learner)


def revision(method: "Method") -> int:
    """A number that rises with that of any built-in part of `method`. It is 1 until one has changed."""
    names = (
        method.optimizer,
        method.penalty,
        method.head,
        method.replay and "replay",
        method.joint and "joint",
    )
    return 1 + sum(REVISIONS.get(name, 1) - 1 for name in names if isinstance(name, str))
