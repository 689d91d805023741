"""Features that stand still."""

from typing import Any

import optax

from natgrad.continual.strategies.base import CurrentTask, RunState, Strategy
from natgrad.model import Batch


class Frozen(Strategy):
    """The network is never trained."""

    def steps(self, task: CurrentTask) -> int:
        return 0

    def optimizer(
        self, state: RunState, batch: Batch, values: dict[str, Any]
    ) -> optax.GradientTransformation:
        return optax.set_to_zero()


class FrozenAfterFirst(Strategy):
    """The network is trained on the first task alone."""

    def steps(self, task: CurrentTask) -> int:
        return super().steps(task) if task.number == 0 else 0
