"""What Fisher scoring returns: the estimate with its covariances, tests, predictions and summary."""

import copy
import dataclasses
import pickle
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from natgrad.checks import is_float, require_choice
from natgrad.estimation.closures import retraced
from natgrad.inference.scoring import tables
from natgrad.inference.scoring.problem import (
    Arguments,
    flatten,
    in_chunks,
    jacobian,
    outputs,
    to_float64,
    unflatten,
)
from natgrad.likelihoods import Gaussian
from natgrad.model import Batch, Model, as_batch

# Two fits at one maximum differ in log-likelihood by the rounding of a sum, relative to its size.
LIKELIHOOD_ROUNDING = 1e-9


class Prediction(NamedTuple):
    """A predicted value and the ends of its interval, each with the inputs' rows along the first axis."""

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Origin(NamedTuple):
    """What a likelihood-ratio test has to know of how a fit was made."""

    data: str  # a digest of the targets and the weights
    parameters: int  # all that were fitted, the dispersion included
    is_quasi: bool  # the log-likelihood is no maximum over the dispersion
    limits: tuple[type, ...]  # the likelihoods that this one tends to as a fitted field grows


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A maximum-likelihood fit, in numpy float64. Figures that would mean nothing are NaN.

    Attributes:
        params: The estimate. Integer leaves are as they were given.
        covariance: φ·(nF)⁻¹, [p, p] over the floating-point leaves in `ravel_pytree` order.
        sandwich_covariance: H⁻¹(Σ ggᵀ)H⁻¹, for the observed information H and a row's or a cluster's score g.
        log_likelihood: Summed over the data, at the fitted scale if one was fitted.
        dispersion: φ.
        variance: The mean squared residual under a Gaussian likelihood, else None.
        degrees_of_freedom: Of the intervals' t distribution: n − p for "pearson", else infinite.
        rank: Of F.
        steps: How many led from the start to `params`.
        converged: Whether `params` is an isolated local maximum of the likelihood.
        message: Why not.
        deviance: Twice the log-likelihood by which the fit falls short of a perfect one, at φ = 1.
        aic: −2·`log_likelihood` + 2k. k counts the parameters and a fitted `size` or `df`, but no scale.
        likelihood: The model's, with whatever was fitted of it: a scale, a shape, a `size` or `df`.
        names: Of the rows of `covariance`.
        clusters: How many there are, if any were given. Then tests and intervals always use the sandwich.
    """

    params: Any
    covariance: np.ndarray
    sandwich_covariance: np.ndarray
    log_likelihood: float
    dispersion: float
    variance: float | None
    degrees_of_freedom: float
    rank: int
    steps: int
    converged: bool
    message: str
    deviance: float = np.nan
    aic: float = np.nan
    likelihood: Any = None
    names: tuple[str, ...] = ()
    clusters: int | None = None
    _origin: Origin | None = dataclasses.field(default=None, repr=False)
    _predictor: "Predictor | None" = dataclasses.field(default=None, repr=False)

    @property
    def standard_errors(self) -> Any:
        """From `covariance`, shaped like `params`."""
        return self._shaped(np.sqrt(np.diag(self.covariance)), 0.0)

    @property
    def sandwich_errors(self) -> Any:
        """From `sandwich_covariance`, shaped like `params`. They hold even if the likelihood is wrong."""
        return self._shaped(np.sqrt(np.diag(self.sandwich_covariance)), 0.0)

    @property
    def p_values(self) -> Any:
        """Of two-sided Wald tests that a parameter is 0, shaped like `params`."""
        return self._shaped(self._p_values(False), np.nan)

    @property
    def sandwich_p_values(self) -> Any:
        """The same from the sandwich errors."""
        return self._shaped(self._p_values(True), np.nan)

    def intervals(self, *, level: float = 0.95, sandwich: bool = False) -> tuple[Any, Any]:
        """The lower and the upper ends of the Wald intervals, each shaped like `params`."""
        half = self._quantile(level) * np.sqrt(np.diag(self._covariance(sandwich)))
        theta = flatten(self.params)
        return unflatten(theta - half, self.params), unflatten(theta + half, self.params)

    def predict(
        self,
        inputs: Any,
        *,
        context: Any = None,
        of: Literal["mean", "outputs", "targets"] = "mean",
        level: float = 0.95,
        sandwich: bool = False,
    ) -> Prediction:
        """`(value, lower, upper)` at new inputs, by the delta method.

        `of` is the targets' "mean" (a probability, where the outputs are logits), the model's "outputs", or,
        under a Gaussian, new "targets" of weight 1, noise included. `context` defaults to that of the fit.
        """
        if self._predictor is None:
            raise ValueError(
                "This fit was pickled without its model. To keep that, define `apply` at the top of a module."
            )
        quantile = self._quantile(level)
        return self._predictor(self.params, self._covariance(sandwich), quantile, inputs, context, of)

    def summary(self, *, level: float = 0.95, sandwich: bool = False) -> str:
        """A table of the estimates, their errors, intervals and p-values. `print(fit)` shows it too."""
        errors = np.sqrt([np.diag(self.covariance), np.diag(self.sandwich_covariance)])
        ends = map(flatten, self.intervals(level=level, sandwich=sandwich))
        table = np.column_stack([flatten(self.params), *errors, *ends, self._p_values(sandwich)])
        names = self.names or tables.parameter_names(self.params)
        width = max(map(len, names))
        percents = (f"{50 + side * 50 * level:.6g}%" for side in (-1, 1))
        kind = "sandwich" if self._is_robust(sandwich) else "standard"
        lines = [
            self.message,
            f"Log-likelihood {self.log_likelihood:.10g}, dispersion {self.dispersion:.6g}.",
            f"Deviance {self.deviance:.10g}, AIC {self.aic:.10g}, under {self.likelihood}.",
            f"Intervals use the {kind} errors, as do p-values."
            + (f" The sandwich is over {self.clusters} clusters." if self.clusters else ""),
            " " * width + "".join(f"{x:>14}" for x in ("estimate", "std. error", "sandwich", *percents, "p")),
            *(
                n.ljust(width) + "".join(f"{v:14.6g}" for v in row)
                for n, row in zip(names, table, strict=True)
            ),
        ]
        if fixed := sum(not is_float(leaf) for leaf in jax.tree.leaves(self.params)):
            lines += [f"Integer leaves held fixed: {fixed}."]
        return "\n".join(lines)

    __str__ = summary

    def __getstate__(self) -> dict[str, Any]:
        """The numbers of a fit can be pickled even if its model, often a lambda, cannot."""
        state = dict(vars(self))
        for name in ("_predictor", "likelihood"):
            try:
                pickle.dumps(getattr(self, name))
            except (pickle.PicklingError, AttributeError, TypeError):
                state[name] = None
        return state

    def __copy__(self) -> "Fit":
        return dataclasses.replace(self)  # unlike a pickle, a copy keeps any model

    def __deepcopy__(self, memo: dict) -> "Fit":
        return Fit(**copy.deepcopy(vars(self), memo))

    def _is_robust(self, sandwich: bool) -> bool:
        return sandwich or self.clusters is not None

    def _covariance(self, sandwich: bool) -> np.ndarray:
        return self.sandwich_covariance if self._is_robust(sandwich) else self.covariance

    @property
    def _freedom(self) -> float:
        """Clustered errors rest on the clusters, however many rows there are."""
        if self.clusters and self.degrees_of_freedom < np.inf:
            return self.clusters - 1
        return self.degrees_of_freedom

    def _quantile(self, level: float) -> float:
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}.")
        return scipy.stats.t.ppf((1 + level) / 2, self._freedom)

    def _p_values(self, sandwich: bool) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has errors of 0
            t = flatten(self.params) / np.sqrt(np.diag(self._covariance(sandwich)))
        return 2 * scipy.stats.t.sf(np.abs(t), self._freedom)

    def _shaped(self, values: np.ndarray, for_integers: float) -> Any:
        tree = unflatten(values, self.params)
        return jax.tree.map(lambda x: x if is_float(x) else np.full(np.shape(x), for_integers), tree)


class LikelihoodRatio(NamedTuple):
    """The statistic, the degrees of freedom of its χ² distribution, and the chance of one as large."""

    statistic: float
    degrees_of_freedom: int
    p_value: float


def likelihood_ratio(small: Fit, large: Fit) -> LikelihoodRatio:
    """Test the model of `small` against that of `large`, which must contain it: 2·(ℓ_large − ℓ_small) ~ χ².

    Under `dispersion="pearson"` it is the fall in deviance over the φ of `large`, unless both are Gaussian.
    Where `small` is a limit of `large`, as a Poisson is of a negative binomial, it lies on a boundary. The
    statistic is then an equal mixture of χ² with k and with k − 1 degrees of freedom (Self and Liang).
    """
    first, second = small._origin, large._origin
    if first is None or second is None or not (small.converged and large.converged):
        raise ValueError("The test compares two maxima: both fits must come converged from fisher_scoring.")
    if first.data != second.data:
        raise ValueError(
            "The fits have different targets, weights or kinds of weight. Fit both models to the same rows."
        )
    if small.clusters or large.clusters:
        raise ValueError("The test assumes independent rows. With clusters, use the larger fit's p_values.")
    if first.is_quasi != second.is_quasi:
        raise ValueError('Only one of the fits has dispersion="pearson". Give it to both, or to neither.')
    if (freedom := second.parameters - first.parameters) <= 0:
        raise ValueError(
            f"The smaller model comes first; these fit {first.parameters} and {second.parameters} values."
        )
    rise = large.log_likelihood - small.log_likelihood
    if second.is_quasi and np.isfinite(large.deviance):  # a Gamma's two log-likelihoods are at different φ
        rise = (small.deviance - large.deviance) / 2
    if rise < -LIKELIHOOD_ROUNDING * (1 + abs(small.log_likelihood)):
        raise ValueError(
            "The larger model has the lower likelihood. So it does not contain the smaller one, or it "
            "stopped at a local maximum: start it from the smaller one's estimate."
        )
    statistic = 2 * max(rise, 0.0) / (large.dispersion if second.is_quasi else 1.0)
    p_value = scipy.stats.chi2.sf(statistic, freedom)
    if isinstance(small.likelihood, second.limits):
        p_value = (p_value + (scipy.stats.chi2.sf(statistic, freedom - 1) if freedom > 1 else 0)) / 2
    return LikelihoodRatio(statistic, freedom, float(p_value))


@dataclasses.dataclass(frozen=True, eq=False)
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
                raise ValueError(f"The inputs lack columns that the fit had: {tables.listed(missing)}.")
            inputs = inputs[[inputs.columns[given.index(name)] for name in self.columns]]
        return tables.as_numbers("inputs", inputs)


@dataclasses.dataclass(frozen=True)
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
    """The outputs, and their variance diag(J·Σ·Jᵀ)."""
    model, at = retraced(model, params, batch), Arguments(flatten(params), params, {})
    values, variances = [], []
    for chunk in in_chunks(batch, jax.eval_shape(model.outputs, params, batch).shape, len(covariance)):
        slopes = np.asarray(jacobian(model, chunk, at))
        values.append(outputs(model, chunk, at))
        variances.append(np.maximum((slopes @ covariance * slopes).sum(-1), 0))
    return np.concatenate(values), np.concatenate(variances)
