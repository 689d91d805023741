"""What Fisher scoring returns: the estimate with its dispersion, covariances, intervals and summary."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

from natgrad.checks import is_float
from natgrad.inference import objective
from natgrad.inference.least_absolute import smoothed_curvature
from natgrad.likelihoods import Categorical, Gamma, Gaussian, Laplace, Likelihood
from natgrad.model import Model


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A maximum-likelihood fit, in numpy float64. Errors that would mean nothing are NaN.

    Attributes:
        params: The estimate. Integer leaves are as they were given.
        covariance: φ·(nF)⁻¹, [p, p] over the floating-point leaves in `ravel_pytree` order.
        sandwich_covariance: White's H⁻¹(Σ ggᵀ)H⁻¹, with H the observed information and g a row's score.
        log_likelihood: Summed over the data, with the likelihood's scale fitted unless that is "fixed".
        dispersion: φ.
        variance: The mean squared residual under a Gaussian likelihood, else None.
        degrees_of_freedom: Of the intervals' t distribution: n − p for "pearson", else infinite.
        rank: Of F.
        steps: How many were taken.
        converged: Whether `params` is an isolated local maximum of the likelihood.
        message: Why not.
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

    @property
    def standard_errors(self) -> Any:
        """From `covariance`, shaped like `params`."""
        return self._errors(self.covariance)

    @property
    def sandwich_errors(self) -> Any:
        """From `sandwich_covariance`, shaped like `params`. They hold even if the likelihood is wrong."""
        return self._errors(self.sandwich_covariance)

    def intervals(self, *, level: float = 0.95, sandwich: bool = False) -> tuple[Any, Any]:
        """The lower and the upper ends of the Wald intervals, each shaped like `params`."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}.")
        q = stats.t.ppf((1 + level) / 2, self.degrees_of_freedom)
        half = q * np.sqrt(np.diag(self.sandwich_covariance if sandwich else self.covariance))
        theta = objective.flatten(self.params)
        return objective.unflatten(theta - half, self.params), objective.unflatten(theta + half, self.params)

    def summary(self, *, level: float = 0.95, sandwich: bool = False) -> str:
        """A table of the estimates, their errors and their intervals. `print(fit)` shows it too."""
        errors = np.sqrt([np.diag(self.covariance), np.diag(self.sandwich_covariance)])
        ends = map(objective.flatten, self.intervals(level=level, sandwich=sandwich))
        table = np.column_stack([objective.flatten(self.params), *errors, *ends])
        names = _names(self.params)
        width = max(map(len, names))
        header = ("estimate", "std. error", "sandwich", f"{50 - 50 * level:.6g}%", f"{50 + 50 * level:.6g}%")
        lines = [
            self.message,
            f"Log-likelihood {self.log_likelihood:.10g}, dispersion {self.dispersion:.6g}.",
        ]
        lines += [f"Intervals use the {'sandwich' if sandwich else 'standard'} errors."]
        lines += [" " * width + "".join(f"{word:>14}" for word in header)]
        lines += [
            n.ljust(width) + "".join(f"{v:14.6g}" for v in row) for n, row in zip(names, table, strict=True)
        ]
        if len(fixed := [leaf for leaf in jax.tree.leaves(self.params) if not is_float(leaf)]):
            lines += [f"Integer leaves held fixed: {len(fixed)}."]
        return "\n".join(lines)

    __str__ = summary

    def _errors(self, covariance: np.ndarray) -> Any:
        errors = objective.unflatten(np.sqrt(np.diag(covariance)), self.params)
        return jax.tree.map(lambda x: x if is_float(x) else np.zeros(np.shape(x)), errors)


def parameter_names(params: Any, chosen: np.ndarray) -> str:
    names = np.array(_names(params))[chosen]
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _names(params: Any) -> list[str]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "θ") + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(params)
        if is_float(leaf)
        for index in np.ndindex(leaf.shape)
    ]


def check_dispersion(likelihood: Likelihood, dispersion: str) -> None:
    allowed = ["fixed"] + ["ml"] * (type(likelihood) in (Gaussian, Laplace, Gamma))
    allowed += ["pearson"] * (likelihood.event_ndim == 0 and type(likelihood) is not Laplace)
    if dispersion not in allowed:
        raise ValueError(f"Under {likelihood}, dispersion must be one of {allowed}, not {dispersion!r}.")


def summarise(
    problem: objective.Objective,
    theta: np.ndarray,
    basis: np.ndarray,
    free: np.ndarray,
    dispersion: str,
    steps: int,
    failure: str,
) -> Fit:
    """The fit at `theta`, where (nF)⁻¹ = basis·basisᵀ but for the undetermined parameters `free` [p]."""
    likelihood: Any = problem.model.likelihood
    used, rank = problem.weights > 0, basis.shape[1]
    f, y, w = problem.stacked(objective.outputs, theta)[used], problem.targets[used], problem.weights[used]
    variance = float(np.average((y - f) ** 2, weights=w)) if type(likelihood) is Gaussian else None
    freedom = w.sum() - rank if dispersion == "pearson" else np.inf
    if freedom <= 0:
        raise ValueError(f'"pearson" needs more observations than parameters; the weights count {w.sum():g}.')
    phi, log_likelihood = _dispersion(problem.model, f, y, w, dispersion, freedom)

    bread, meat = problem.total(objective.bread_and_meat, theta, basis)
    if type(likelihood) is Laplace:
        rows = problem.stacked(objective.rows, theta)[used.ravel()] @ basis
        bread = rows.T * smoothed_curvature((y - f) / likelihood.scale, w) @ rows
    elif not failure and not (np.linalg.eigvalsh(bread) > 0).all():
        failure = "a saddle or a minimum of the likelihood. Start from other params."
    spread = basis @ np.linalg.pinv(bread, hermitian=True) if np.isfinite(bread).all() else basis * np.nan
    shown = np.where(free | free[:, None] | bool(failure), np.nan, 1.0)
    if rank < theta.size and not failure:
        failure = (
            f"rank deficiency. F has rank {rank} of {theta.size}, and the data do not determine "
            f"{parameter_names(problem.like, free)}. Remove redundant parameters"
        ) + (
            ": of a Categorical's logits, one must be fixed at 0."
            if isinstance(likelihood, Categorical)
            else "."
        )
    return Fit(
        params=objective.unflatten(theta, problem.like),
        covariance=shown * phi * (basis @ basis.T),
        sandwich_covariance=shown * (spread @ meat @ spread.T),
        log_likelihood=float(log_likelihood),
        dispersion=float(phi),
        variance=variance,
        degrees_of_freedom=float(freedom),
        rank=rank,
        steps=steps,
        converged=not failure,
        message=f"Not converged: {failure}" if failure else f"Converged in {steps} steps.",
    )


def _dispersion(model: Any, f: Any, y: Any, w: np.ndarray, how: str, freedom: float) -> tuple[float, float]:
    """φ, and the log-likelihood at the fitted scale. For a Gaussian that is always the ML one."""
    likelihood, n = model.likelihood, w.sum()
    log_prob, residuals = jax.device_get(_terms(model, f, y))
    if how == "fixed":
        return 1.0, w @ log_prob
    pearson = w @ residuals**2
    phi = pearson / (freedom if how == "pearson" else n)
    if type(likelihood) is Gaussian:
        return phi, -special.xlogy(n / 2, 2 * np.pi * np.e * likelihood.scale**2 * pearson / n)
    if type(likelihood) is Laplace:
        scale = w @ np.abs(y - f) / n
        return (scale / likelihood.scale) ** 2, -special.xlogy(n, 2 * np.e * scale)
    if type(likelihood) is Gamma and how == "ml":
        # The shape k solves log k − ψ(k) = c. So k·c lies between ½ and 1, and tends to ½ as c shrinks.
        c = w @ (np.expm1(np.log(y) - f) - (np.log(y) - f)) / n
        kc = optimize.brentq(lambda x: np.log(x / c) - special.psi(x / c) - c, 0.4, 1.1) if c > 1e-8 else 0.5
        phi = likelihood.shape * c / kc
    if type(likelihood) is Gamma:
        k = likelihood.shape / (phi or np.nan)
        log_prob = stats.gamma.logpdf(y, k, scale=np.exp(f) / k)
    return phi, w @ log_prob


@jax.jit
def _terms(model: Model, f: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log p, and Pearson's residuals: the score of each output over the root of its information."""
    log_prob, pull = jax.vjp(lambda f: model.likelihood.log_prob(f, y), f)
    root = model.likelihood.root(f, jnp.ones_like(f))
    return log_prob, jnp.where(root == 0, 0, pull(jnp.ones_like(log_prob))[0] / root)
