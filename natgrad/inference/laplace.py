"""The Laplace approximation N(θ*, (nF + T)⁻¹) of the posterior under a prior N(μ, T⁻¹) with diagonal T."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from natgrad.checks import (
    PyTree,
    Scalar,
    all_finite,
    guard,
    is_float,
    require_choice,
    require_count,
    require_scalar,
)
from natgrad.ewc import EWC
from natgrad.inference.inverse import Inverse, inverse, log_det_ratio
from natgrad.inference.predictive import Query, predictive
from natgrad.model import Batch, Model, as_batch
from natgrad.operators import Dense, Diagonal, EigenKronecker, Kronecker, Operator, Sum
from natgrad.operators.base import SINGULAR
from natgrad.operators.pytrees import precise
from natgrad.operators.space import Space, as_float, in_float64

# An eigenvalue of nF is uncertain by a few roundings of the largest. Past this error in a variance, we warn.
_ROUNDINGS, _VARIANCE_ERROR = 4, 0.1
_LOG_PRIOR_RANGE = 60  # how far below its upper bound a fitted log τ is sought


def posterior(
    fisher: Operator,
    params: PyTree,
    *,
    prior_precision: PyTree = 1.0,
    prior_mean: PyTree = 0.0,
    count: Any = None,
) -> "Posterior":
    """The Laplace approximation at `params`, which should minimise n·loss + Σ τ/2·‖θ − μ‖².

    Args:
        fisher: F, the mean over the data. An implicit one gives predictions, but no draws or evidence.
        params: θ*.
        prior_precision: τ: one number, or a pytree like `params` in which a number may stand for a subtree.
            A subtree that has None stays fixed at θ*, as the body does in a last-layer posterior.
        prior_mean: μ: one number, or a pytree such as pretrained parameters.
        count: n, if F came from part of the data or is a sum. It is `fisher.count` otherwise.
    """
    if not isinstance(fisher, Operator) or isinstance(fisher, Sum):
        raise TypeError(
            'The posterior needs one "dense", "implicit", "diagonal", "kfac" or "ekfac" Fisher; got '
            f"{fisher!r}. For data in parts, give `natgrad.fisher` the list of them."
        )
    if fisher.is_sum and count is None:
        raise ValueError(
            "This Fisher is a sum of several means, so its count does not tell the information in the data. "
            "Give `natgrad.fisher` the list of the parts, or pass the count n for which n·F is that "
            "information: count=1 for sum(F.count * F for F in parts)."
        )
    count = fisher.count if count is None else count
    require_scalar("count", count, positive=True)
    fisher.space.flatten(params)
    _require_prior(prior_precision, prior_mean, fisher.space)
    # Copies, so that they outlive a step that donates the parameters.
    mean, prior_mean = jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, (params, prior_mean))
    information = count * (fisher.diagonalized() if isinstance(fisher, Kronecker) else fisher)
    return _checked(Posterior(information, mean, prior_precision, count, prior_mean))


def _is_traced(tree: PyTree) -> bool:
    """Whether a leaf is, or else the call is inside `jit`, where even a sum of constants is traced."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((tree, jnp.add(0, 0))))


def _keeping_float64(method: Callable) -> Callable:
    """Where the mean is float64, as a fit's is, but JAX's x64 is off, work in float64 and return numpy.

    Not inside `jit`: JAX 0.12 cannot compile random draws that were traced under another setting.
    """

    @functools.wraps(method)
    def wrapped(self: "Posterior", *args: Any, **kwargs: Any) -> Any:
        dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(self.mean)]
        if jnp.result_type(float) == np.float64 or "float64" not in map(str, dtypes) or _is_traced(self):
            return method(self, *args, **kwargs)
        with jax.enable_x64(True):
            return jax.device_get(method(in_float64(self), *args, **kwargs))

    return wrapped


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Posterior:
    """N(mean, (information + T)⁻¹), where `information` is nF, `count` is n, and T is the prior's precision.

    `dataclasses.replace(belief, prior_precision=...)` tries another prior without decomposing nF again.
    """

    information: Operator
    mean: PyTree
    prior_precision: PyTree
    count: Scalar
    prior_mean: PyTree = 0.0

    @_keeping_float64
    def sample(self, key: Array) -> PyTree:
        """One draw, shaped like the parameters. Use `jax.vmap` over keys for many.

        It is in float32 at least, since half precision would round the noise away.
        """
        noise = _noise(self, key)
        leaves, tree = jax.tree.flatten(self.mean)
        pairs = zip(leaves, guard(noise, {SINGULAR: ~all_finite(noise)}), strict=True)
        drawn = [as_float(x) + e.astype(as_float(x).dtype) if is_float(x) else x for x, e in pairs]
        return jax.tree.unflatten(tree, drawn)

    @_keeping_float64
    def predict(
        self, model: Model, inputs: PyTree, *, context: PyTree = None, covariance: bool = False
    ) -> tuple[Any, Any]:
        """The mean f(θ*) and the variance diag(J·Σ·Jᵀ) of the linearised outputs, without noise.

        With `covariance`, the second is each row's whole J·Σ·Jᵀ: `[rows, k, k]` for outputs `[rows, k]`.
        """
        return self._predict(Query("covariance" if covariance else "variance"), model, inputs, context)

    @_keeping_float64
    def predict_probabilities(
        self,
        model: Model,
        inputs: PyTree,
        *,
        context: PyTree = None,
        method: Literal["sampled", "probit"] = "sampled",
        key: Array | None = None,
        samples: int = 4096,
    ) -> Array:
        """Class probabilities E[softmax(z)] under the linearised logits z ~ N(f(θ*), J·Σ·Jᵀ), shaped like z.

        "sampled" averages over `samples` quasi-random draws, which are the same at each call unless `key`
        changes. "probit" is a closed form that is quicker, and less exact for three classes or more.
        """
        require_choice("method", method, ("sampled", "probit"))
        require_count("samples", samples)
        if method == "probit" and key is not None:
            raise ValueError('method="probit" draws nothing, so it takes no key.')
        key = jax.random.key(0) if key is None else key
        return self._predict(Query(method, samples), model, inputs, context, key)[1]

    def log_evidence(self, loss: Scalar) -> Any:
        """log p(data) ≈ −n·loss − Σ τ/2·‖θ* − μ‖² − ½·log det(I + T⁻¹·nF), given the mean loss at θ*.

        It is a float, summed in float64. Under `jax.grad` or `jax.jit` it is an array, which can be
        differentiated in the prior, the loss and the scale of F.
        """
        _require_prior(self.prior_precision, self.prior_mean, self.information.space, proper=True)
        if _is_traced((self, loss)):
            return -self.count * loss - _complexity(self)
        with jax.enable_x64(True):
            return -float(self.count) * float(loss) - float(_complexity(in_float64(self)))

    def fit_prior(self) -> "Posterior":
        """This posterior with the precisions that maximise the evidence while θ* stays where it is.

        Each number in `prior_precision` is fitted. The evidence is concave in their logarithms, and highest
        where each τ·‖θ* − μ‖² equals the number of its parameters that the data determine.
        """
        with jax.enable_x64(True):
            belief = in_float64(self)
            tops = _largest_log_precisions(belief)
            best = scipy.optimize.minimize(
                lambda logs: jax.device_get(_complexity_and_slopes(logs, belief)),
                tops,
                jac=True,
                bounds=scipy.optimize.Bounds(tops - _LOG_PRIOR_RANGE, tops),
                options={"ftol": 0, "gtol": 0, "maxiter": 200},  # until rounding stops it
            )
        return _checked(replace(self, prior_precision=_as_prior(self, np.exp(best.x).tolist())))

    def to_ewc(self, *, count: Scalar = 1.0) -> EWC:
        """½(θ − θ*)ᵀ(nF + T)(θ − θ*)/`count`, the penalty for a mean loss over `count` new examples."""
        require_scalar("count", count, positive=True)
        space, taus = self.information.space, _precisions(self)
        if any(tau is None for tau in taus):
            raise ValueError("A penalty cannot hold a subtree fixed. Give it a precision in place of None.")
        prior = [
            jnp.full(s, tau, self.information.count.dtype) for s, tau in zip(space.shapes, taus, strict=True)
        ]
        precision = self.information + Diagonal.of(space.unflatten(prior), count=0.0)
        return EWC(precision, anchor=self.mean, strength=1 / count)

    def _predict(self, query: Query, model: Model, inputs: PyTree, context: PyTree, key: Any = None) -> Any:
        return predictive(
            query, model, self.mean, _covariance(self), as_batch(Batch(inputs, context=context)), key
        )


def _as_prior(belief: Posterior, numbers: Any) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(belief.prior_precision), list(numbers))


def _precisions(belief: Posterior) -> list[Any]:
    return _by_leaf("prior_precision", belief.prior_precision, belief.information.space)


@jax.jit
@precise
def _covariance(belief: Posterior) -> Inverse:
    return inverse(belief.information, _precisions(belief))


@jax.jit
@precise
def _noise(belief: Posterior, key: Array) -> list[Array]:
    return _covariance(belief).draw(key)


@jax.jit
@precise
def _complexity(belief: Posterior) -> Array:
    """What the evidence charges beyond the loss: Σ τ/2·‖θ* − μ‖² + ½·log det(I + T⁻¹·nF)."""
    taus = _precisions(belief)
    squares = _squared_distances(belief.mean, belief.prior_mean, belief.information.space)
    distance = sum(tau * square for tau, square in zip(taus, squares, strict=True) if tau is not None)
    return (distance + log_det_ratio(belief.information, taus)) / 2


@jax.jit
@jax.value_and_grad
def _complexity_and_slopes(logs: Array, belief: Posterior) -> Array:
    return _complexity(replace(belief, prior_precision=_as_prior(belief, jnp.exp(logs))))


def _largest_log_precisions(belief: Posterior) -> np.ndarray:
    """log(p/‖θ* − μ‖²) for each number of the prior: the data determine at most all its p parameters."""
    space, numbers = belief.information.space, len(jax.tree.leaves(belief.prior_precision))
    groups = _by_leaf("prior_precision", _as_prior(belief, range(numbers)), space)
    squares = _squared_distances(belief.mean, belief.prior_mean, space)
    diagonal = jax.device_get(jax.tree.leaves(belief.information.diagonal()))
    sums = np.zeros((numbers, 3))
    for group, square, entries in zip(groups, squares, diagonal, strict=True):
        if group is not None:
            sums[group] += entries.size, square, entries.sum()
    if bad := np.flatnonzero(~(np.isfinite(sums) & (sums > 0)).all(1)).tolist():
        path = space.paths[groups.index(bad[0])] if len(sums) > 1 and bad[0] in groups else ""
        raise ValueError(
            f"No prior precision is best for params{path}: it equals the prior's mean, or its Fisher is "
            "zero, or one is NaN. Let it share a number with other parameters, or hold it fixed with None."
        )
    return np.log(sums[:, 0] / sums[:, 1])


def _checked(belief: Posterior) -> Posterior:
    """`belief`, with a warning if float32 cannot resolve its widest direction."""
    if not _is_traced(belief) and belief.information.count.dtype == np.float32:
        error = _ROUNDINGS * np.finfo(np.float32).eps * _condition(belief)
        if error > _VARIANCE_ERROR:
            warnings.warn(
                "nF + prior is too ill-conditioned for float32, so the largest variances may be far off. "
                "Estimate the Fisher in float64, with jax.config.update('jax_enable_x64', True) and float64 "
                "params, or raise prior_precision.",
                RuntimeWarning,
                stacklevel=3,
            )
    return belief


@jax.jit
@precise
def _condition(belief: Posterior) -> Array:
    """The largest ratio of eigenvalues within anything that is decomposed as one."""
    information, taus = belief.information, _precisions(belief)
    if isinstance(information, Dense):  # which is scaled to a unit diagonal first
        pairs = list(zip(information.space.shapes, taus, strict=True))
        free = np.flatnonzero(np.concatenate([np.full(s, tau is not None).ravel() for s, tau in pairs]))
        prior = jnp.concatenate([jnp.full(s, tau).ravel() for s, tau in pairs if tau is not None])
        matrix = information.matrix[np.ix_(free, free)] + jnp.diag(prior)
        scale = jnp.sqrt(jnp.diag(matrix))
        values = jnp.linalg.eigvalsh(matrix / jnp.outer(scale, scale))
        return values[-1] / jnp.maximum(values[0], 0)
    if not isinstance(information, EigenKronecker):
        return jnp.ones(())
    ratios = [jnp.ones(1, information.count.dtype)]
    for block, (left, right, values) in zip(information.blocks, information.parts, strict=True):
        if (tau := taus[block.weight]) is not None and not (left is None and right is None):
            ratios.append((values.max((1, 2)) + tau) / (values.min((1, 2)) + tau))
    return jnp.concatenate(ratios).max()


def _by_leaf(name: str, tree: PyTree, space: Space) -> list[Any]:
    """The value of `tree` that covers each leaf of the parameters. Leaves under one share that object."""
    structure: Any
    values, structure = jax.tree.flatten(tree, is_leaf=lambda x: x is None)
    try:
        subtrees = structure.flatten_up_to(space.unflatten(space.paths))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be shaped like params, with one value a subtree: {error}") from None
    return [value for value, subtree in zip(values, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def _require_prior(precision: PyTree, mean: PyTree, space: Space, *, proper: bool = False) -> None:
    """A flat prior, of precision 0, has to be that for all parameters, and is not `proper`."""
    taus = _by_leaf("prior_precision", precision, space)
    if all(tau is None for tau in taus):
        raise ValueError(
            "prior_precision is None throughout, which holds every parameter fixed. Give a number."
        )
    is_single = jax.tree_util.all_leaves([precision])
    for path, shape, tau, mu in zip(
        space.paths, space.shapes, taus, _by_leaf("prior_mean", mean, space), strict=True
    ):
        if tau is not None:
            name = "prior_precision" if is_single else f"prior_precision for params{path}, unless it is None,"
            require_scalar(name, tau, positive=proper or not is_single)
        if mu is not None and np.shape(mu) not in ((), shape):
            raise ValueError(
                f"prior_mean for params{path} must have shape () or {shape}; got {np.shape(mu)}."
            )


def _squared_distances(params: PyTree, mean: PyTree, space: Space) -> list[Any]:
    """‖θ − μ‖² for each leaf. Integers have none."""
    pairs = zip(jax.tree.leaves(params), _by_leaf("prior_mean", mean, space), strict=True)
    return [
        jnp.sum((as_float(x) - (0 if mu is None else mu)) ** 2) if is_float(x) else 0.0 for x, mu in pairs
    ]
