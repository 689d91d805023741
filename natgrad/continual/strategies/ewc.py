"""Elastic weight consolidation (Kirkpatrick et al., 2017), and its kin with another F."""

from typing import ClassVar

import jax
import numpy as np

import natgrad
from natgrad.continual.strategies.base import CurrentTask, RunState
from natgrad.continual.strategies.quadratic import Quadratic
from natgrad.operators import Diagonal, Operator


class DiagonalEWC(Quadratic):
    """F is the diagonal of the Fisher: that of the outputs or, under an exact head, that of the features."""

    structure: ClassVar[str] = "diagonal"

    @property
    def protected(self) -> natgrad.Model:
        """The model whose predictions the penalty holds still."""
        return self.learner.model if self.method.head == "linear" else self.learner.feature_model

    def importance(self, state: RunState, task: CurrentTask, limit: int | None) -> Operator:
        batches = self.batches(state, task, limit)
        if self.method.head != "linear":  # the features have no targets
            batches = (batch._replace(targets=None) for batch in batches)
        estimator = self.method.estimator
        return natgrad.fisher(
            self.protected, state.params, batches, structure=self.structure, estimator=estimator, key=task.key
        )


class KroneckerEWC(DiagonalEWC):
    """F is the same Fisher with a Kronecker block for each layer."""

    structure = "kfac"


class L2(Quadratic):
    """F is the identity."""

    strength = 0.01

    def importance(self, state: RunState, task: CurrentTask, limit: int | None) -> Operator:
        return Diagonal.of(jax.tree.map(np.ones_like, state.params))


class GivenPenalty(Quadratic):
    """F is what a user's `penalty(model, params, batches)` returns."""

    def importance(self, state: RunState, task: CurrentTask, limit: int | None) -> Operator:
        return self.method.penalty(self.learner.model, state.params, self.batches(state, task, limit))
