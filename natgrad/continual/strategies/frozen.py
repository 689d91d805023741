"""Features that stand still."""

from typing import Any, ClassVar, Literal

import optax

from natgrad.continual.strategies.base import CurrentTask, Option, RunState, Strategy
from natgrad.model import Batch


class Frozen(Strategy):
    """The network is never trained, or on the first task alone."""

    method_options: ClassVar = {
        "frozen": Option(
            bool | Literal["after-first"],
            False,
            'True never trains the network, and "after-first" trains it on the first task alone.',
            flag=False,
        ),
    }

    @classmethod
    def check_method(cls, method: Any) -> None:
        if method.head == "linear":
            raise ValueError("Frozen features need an exact head, as in frozen+ridge.")
        if method.penalty or method.replay:
            raise ValueError("A frozen network has no use for a penalty or for replay. Leave those out.")

    def steps(self, task: CurrentTask) -> int:
        return super().steps(task) if self.method.frozen == "after-first" and task.number == 0 else 0

    def optimizer(
        self, state: RunState, batch: Batch, values: dict[str, Any]
    ) -> optax.GradientTransformation:
        return optax.set_to_zero() if self.method.frozen is True else super().optimizer(state, batch, values)
