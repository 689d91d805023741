"""Predictions of a fit, with intervals from the variance J·Σ·Jᵀ of the linearised outputs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from natgrad.checks import require_choice
from natgrad.inference import labels, objective, tables
from natgrad.inference.objective import Place, flatten, in_chunks, to_float64
from natgrad.likelihoods import Gaussian
from natgrad.model import Batch, Model, as_batch


class Prediction(NamedTuple):
    """A predicted value and the ends of its interval, each with the inputs' rows along the first axis."""

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True, eq=False)
class Predictor:
    """What a fit keeps in order to predict. `noise` is the variance of a Gaussian target, else None."""

    model: Model
    context: Any
    columns: tuple[str, ...]
    noise: float | None

    def __call__(
        self, params: Any, covariance: np.ndarray, quantile: float, inputs: Any, context: Any, of: str
    ) -> Prediction:
        """An interval is formed where the estimate is near normal, and its ends are mapped to the mean."""
        require_choice("of", of, ("mean", "outputs", "targets"))
        if of == "targets" and self.noise is None:
            raise ValueError('of="targets" needs a Gaussian likelihood. For any other, use of="mean".')
        likelihood = self.model.likelihood
        if of == "mean" and not likelihood.provides("target_mean"):
            raise ValueError(f'{likelihood} has no `target_mean`. Give it one, or pass of="outputs".')
        by_outputs = of != "mean" or likelihood.event_ndim == 0
        batch = Batch(self._numbers(inputs), context=self.context if context is None else context)
        with jax.enable_x64(True):
            model = self.model if by_outputs else Model(_Means(self.model), Gaussian())
            value, variance = _linearised(model, params, covariance, to_float64(as_batch(batch)))
            half = quantile * np.sqrt(variance + (self.noise if of == "targets" else 0))
            ends = np.array([value, value - half, value + half])
            if of == "mean" and by_outputs:
                ends = np.array([likelihood.target_mean(jnp.asarray(end)) for end in ends])
            elif of == "mean" and likelihood.has_logits:
                ends = scipy.special.expit(ends)
        return Prediction(ends[0], ends[1:].min(0), ends[1:].max(0))

    def _numbers(self, inputs: Any) -> Any:
        """A table's columns are taken by name, in the order of the fit."""
        given = tables.columns_of(inputs)
        if given and self.columns and given != self.columns:
            if missing := [name for name in self.columns if name not in given]:
                raise ValueError(f"The inputs lack columns that the fit had: {labels.listed(missing)}.")
            inputs = inputs[[inputs.columns[given.index(name)] for name in self.columns]]
        return tables.as_numbers("inputs", inputs)


@dataclass(frozen=True)
class _Means:
    """The mean where several outputs make one. A class's probability is given as its log odds."""

    model: Model

    def __call__(self, params: Any, inputs: Any, context: Any = None) -> jax.Array:
        f, likelihood = self.model.outputs(params, Batch(inputs, context=context)), self.model.likelihood
        if not likelihood.has_logits:
            return likelihood.target_mean(f)
        own = jnp.broadcast_to(jnp.eye(f.shape[-1], dtype=bool), (*f.shape, f.shape[-1]))
        others = jnp.where(own, -jnp.inf, f[..., None, :])
        return f - jax.nn.logsumexp(others, -1)


def _linearised(model: Model, params: Any, covariance: np.ndarray, batch: Batch) -> tuple[Any, Any]:
    at = Place(flatten(params), params, {})
    values, variances = [], []
    for chunk in in_chunks(batch, jax.eval_shape(model.outputs, params, batch).shape, len(covariance)):
        jacobian = np.asarray(objective.jacobian(model, chunk, at))
        values.append(objective.outputs(model, chunk, at))
        variances.append(np.maximum((jacobian @ covariance * jacobian).sum(-1), 0))
    return np.concatenate(values), np.concatenate(variances)
