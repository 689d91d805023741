"""Elastic weight consolidation (Kirkpatrick et al., 2017), and its kin with another F."""

import functools
from typing import ClassVar

import jax
import numpy as np

import natgrad
from natgrad.continual.strategies.base import CurrentTask, RunState
from natgrad.continual.strategies.drift import whitening
from natgrad.continual.strategies.quadratic import Quadratic
from natgrad.likelihoods import Gaussian
from natgrad.operators import Diagonal, Operator


class DiagonalEWC(Quadratic):
    """F is the diagonal Fisher of the outputs or, under an exact head, of the whitened features."""

    structure: ClassVar[str] = "diagonal"

    def importance(self, state: RunState, task: CurrentTask, limit: int | None) -> Operator:
        model, batches = self.learner.model, self.batches(state, task, limit)
        if self.method.head != "linear":
            parts = [
                np.asarray(self.learner.features(state.params, batch))[np.asarray(batch.weights) > 0]
                for batch in self.batches(state, task, limit)
            ]
            model, matrix = self._whitened_features, whitening(np.concatenate(parts))
            batches = (batch._replace(targets=None, context=(batch.context, matrix)) for batch in batches)
        estimator = self.method.estimator
        return natgrad.fisher(
            model, state.params, batches, structure=self.structure, estimator=estimator, key=task.key
        )

    @functools.cached_property
    def _whitened_features(self) -> natgrad.Model:
        """The features times a matrix, which comes with the context, as the mean of a unit Gaussian."""
        features = self.learner.feature_model.apply
        return natgrad.Model(
            lambda params, x, context: features(params, x, context[0]) @ context[1], Gaussian()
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
