"""Elastic weight consolidation (Kirkpatrick et al., 2017), and its kin with another F."""

import functools
from typing import Any, ClassVar, Literal

import jax
import numpy as np
import scipy

import natgrad
from natgrad.continual.strategies.base import CurrentTask, Option, RunState
from natgrad.continual.strategies.quadratic import Quadratic
from natgrad.continual.strategies.sums import cholesky
from natgrad.likelihoods import Gaussian
from natgrad.operators import Diagonal, Operator

# A share of the mean variance. Without it, directions in which nothing varies would count the most.
_WHITENING_SHRINKAGE = 0.1


class DiagonalEWC(Quadratic):
    """λ/2 · Σᵢ Fᵢᵢ(θᵢ − θ*ᵢ)², where θ* is the weights after the last task.

    F is the Fisher of the outputs or, under an exact head, of the whitened features.
    """

    method_options: ClassVar = {
        "estimator": Option(
            Literal["exact", "sampled", "empirical"],
            "exact",
            "How +ewc and +kfac-ewc estimate the Fisher: over all targets, on targets that the model draws, "
            "or on the data's. Under the head +mean, +ridge or +gaussian it is always sampled.",
            flag=lambda method: method.penalty in ("ewc", "kfac-ewc") and method.head == "linear",
        ),
    }
    structure: ClassVar[str] = "diagonal"

    @classmethod
    def check_method(cls, method: Any) -> None:
        super().check_method(method)
        if method.head != "linear" and method.estimator == "empirical":
            raise ValueError(
                "An exact head protects the features, which have no targets for the empirical Fisher. "
                "Leave out the estimator."
            )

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


def whitening(features: np.ndarray) -> np.ndarray:
    """M with M·Mᵀ ∝ (Σ + 0.1·v·I)⁻¹, for the covariance Σ of `features` [n, d] and its mean eigenvalue v.

    A head can read any direction, however little it varies, so ‖Δ·M‖² is what a drift Δ can cost it.
    The rows of `features`·M have a total variance of 1, which frees a penalty's strength of their scale.
    """
    centred = features - features.mean(0, dtype=float)
    covariance, identity = centred.T @ centred / len(centred), np.eye(centred.shape[1])
    root = cholesky(covariance + _WHITENING_SHRINKAGE * (np.diag(covariance).mean() or 1) * identity)
    matrix = scipy.linalg.solve_triangular(root, identity, lower=True).T
    return np.asarray(matrix / np.sqrt(np.vdot(matrix, covariance @ matrix) or 1), np.float32)
