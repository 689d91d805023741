"""The Laplace approximation N(θ*, (nF + τI)⁻¹) of the posterior under the prior N(0, I/τ)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from natgrad.checks import PyTree, Scalar, guard, is_float, require_scalar
from natgrad.ewc import EWC
from natgrad.inference.objective import COUPLED, coupled, flatten, to_float64
from natgrad.model import Batch, Model, as_batch, map_rows
from natgrad.operators import Dense, Diagonal, EigenKronecker, Kronecker, Operator
from natgrad.operators.base import precise
from natgrad.operators.space import inner


def posterior(
    fisher: Operator, params: PyTree, *, prior_precision: Scalar = 1.0, count: Any = None
) -> "Posterior":
    """The Laplace approximation at `params`, which should minimise n·loss + τ/2·‖θ‖².

    τ is `prior_precision`. n is `fisher.count`; if F came from part of the data, give n as `count`.
    """
    if not isinstance(fisher, Dense | Diagonal | Kronecker | EigenKronecker):
        raise TypeError(
            f'The posterior needs a "dense", "diagonal", "kfac" or "ekfac" Fisher; got {fisher!r}.'
        )
    count = fisher.count if count is None else count
    require_scalar("prior_precision", prior_precision)
    require_scalar("count", count, positive=True)
    fisher.space.flatten(params)
    # Copies, so that the mean outlives a step that donates the parameters.
    mean = jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, params)
    return Posterior(count * fisher, mean, prior_precision, count)


def _keeping_float64(method: Callable) -> Callable:
    """Where the mean is float64, as a fit's is, but JAX's x64 is off, work in float64 and return numpy."""

    @functools.wraps(method)
    def wrapped(self: "Posterior", *args: Any, **kwargs: Any) -> Any:
        dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(self.mean)]
        if jnp.result_type(float) == np.float64 or "float64" not in map(str, dtypes):
            return method(self, *args, **kwargs)
        with jax.enable_x64(True):
            return jax.device_get(method(to_float64(self), *args, **kwargs))

    return wrapped


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Posterior:
    """N(mean, (information + prior_precision·I)⁻¹), where `information` is nF and `count` is n."""

    information: Operator
    mean: PyTree
    prior_precision: Scalar
    count: Scalar

    @_keeping_float64
    def sample(self, key: jax.Array) -> PyTree:
        """One draw, shaped like the parameters. Use `jax.vmap` over keys for many."""
        noise = jax.tree.leaves(self.information.sample(key, self.prior_precision))
        leaves, tree = jax.tree.flatten(self.mean)
        pairs = zip(leaves, noise, strict=True)
        drawn = [(x + e).astype(jnp.result_type(x)) if is_float(x) else x for x, e in pairs]
        return jax.tree.unflatten(tree, drawn)

    @_keeping_float64
    def predict(self, model: Model, inputs: PyTree, *, context: PyTree = None) -> tuple[Any, Any]:
        """The mean f(θ*) and the variance diag(J·Σ·Jᵀ) of the linearised outputs, without noise."""
        mean, variance, fault = _predict(self, model, as_batch(Batch(inputs, context=context)))
        self.information.solve(self.mean, self.prior_precision)  # which raises if there is no inverse
        return guard((mean, variance), {COUPLED: fault})

    def log_evidence(self, loss: Scalar) -> float:
        """log p(data) ≈ −n·loss − τ/2·‖θ*‖² − ½·log det(I + nF/τ), given the mean `model.loss` at θ*."""
        tau = float(self.prior_precision)
        require_scalar("For the evidence, prior_precision", tau, positive=True)
        with jax.enable_x64(True):  # the determinant cancels against p·log τ, which float32 does not survive
            logdet = float(to_float64(self.information).logdet(tau)) - self.information.space.size * np.log(
                tau
            )
        square = np.sum(flatten(self.mean) ** 2)
        return float(-float(self.count) * float(loss) - (tau * square + logdet) / 2)

    def fit_prior(self) -> "Posterior":
        """This posterior with the prior precision that maximises the evidence while θ* stays where it is.

        It is concave in log τ, and highest where τ·‖θ*‖² = Σ λ/(λ + τ) over the eigenvalues of nF.
        """
        square = np.sum(flatten(self.mean) ** 2)
        if not (0 < square < np.inf and self.information.trace() > 0):
            raise ValueError("No prior precision is best, for the parameters or the Fisher are zero or NaN.")
        top = np.log(self.information.space.size / square)
        best = optimize.minimize_scalar(
            lambda log_tau: -replace(self, prior_precision=np.exp(log_tau)).log_evidence(0.0),
            bounds=(top - 100, top),
            options={"xatol": 1e-7},
        )
        return replace(self, prior_precision=float(np.exp(best.x)))

    def to_ewc(self, *, count: Scalar = 1.0) -> EWC:
        """½(θ − θ*)ᵀ(nF + τI)(θ − θ*)/`count`, the penalty for a mean loss over `count` new examples."""
        require_scalar("count", count, positive=True)
        tau = self.prior_precision
        prior = jax.tree.map(lambda x: jnp.full_like(x, tau), self.information.diagonal())
        return EWC(self.information + Diagonal.of(prior, count=0.0), anchor=self.mean, strength=1 / count)


@functools.partial(jax.jit, static_argnums=1)
@precise
def _predict(belief: Posterior, model: Model, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
    space, mean = belief.information.space, model.outputs(belief.mean, batch)
    batch, width = map_rows(jnp.asarray, batch), mean.size // len(mean)
    # Linearising takes the factorisation out of the loop.
    _, solve = jax.linearize(
        lambda v: space.flatten(belief.information.solve(space.unflatten(v), belief.prior_precision)),
        space.flatten(belief.mean),
    )

    def one(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = map_rows(lambda x: x[index // width][None], batch)
        output = jax.value_and_grad(lambda p: model.outputs(p, row).ravel()[index % width], allow_int=True)
        value, gradient = output(belief.mean)
        return value, inner(space.flatten(gradient), solve(space.flatten(gradient)))

    alone, variance = jax.lax.map(
        one, jnp.arange(mean.size), batch_size=min(mean.size, 2**22 // space.size + 1)
    )
    return mean, variance.reshape(mean.shape), coupled(alone.reshape(mean.shape), mean, 0.03)
