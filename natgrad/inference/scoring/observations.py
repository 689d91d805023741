"""The data of a fit, checked: what its weights stand for, and which of its rows are independent."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import require_choice
from natgrad.estimation.audit import Audit
from natgrad.estimation.closures import retraced
from natgrad.estimation.examples import PerExample
from natgrad.inference.scoring import tables
from natgrad.inference.scoring.problem import Arguments, FitProblem, flatten, jacobian, to_float64, unflatten
from natgrad.likelihoods import Likelihood
from natgrad.model import Batch, Model, as_batch, expand, zero_masked

MAX_PARAMETERS = 10_000
# What a missing label prints as. numpy turns a NaN among strings into the text "nan".
_MISSING_LABELS = {"", "nan", "NaT", "<NA>"}
_USERS_FRAME = 4  # above a function of this module, `read_observations` and `fisher_scoring`


class Observations(NamedTuple):
    """What a fit works on.

    Attributes:
        problem: L. Under variance weights, targets with units are in it divided by their own spread.
        counts: How many observations each term stands for.
        log_spreads: Σ log of those spreads, which the density of the targets as given has to lose.
        clusters: Each row's cluster, numbered from 0, or None.
        names: Of the entries of θ.
        columns: Of the inputs, if they were a table.
        context: The batch's.
        digest: Equal for equal targets and weights of one kind.
        audit: Raises unless the rows are separate and free of noise at a given θ.
    """

    problem: FitProblem
    counts: np.ndarray
    log_spreads: float
    clusters: np.ndarray | None
    names: tuple[str, ...]
    columns: tuple[str, ...]
    context: Any
    digest: str
    audit: Callable[[np.ndarray], None]


def read_observations(
    model: Model, params: Any, data: Any, weight_kind: str | None, clusters: Any
) -> Observations:
    like = _start(params)
    columns: tuple[str, ...] = ()
    if isinstance(data, tuple | list) and data:
        tables.require_aligned(*data[:3], clusters)
        columns = tables.columns_of(data[0])
        data = (*map(tables.as_numbers, Batch._fields, data[:3]), *data[3:])
    given = to_float64(as_batch(data))
    batch = jax.device_put(given)
    model = retraced(model, like, batch)
    _require_finite_loss(model, like, batch)
    audit = partial(_audit, model, like, batch)
    audit(flatten(like))
    weights = np.ones(len(given.targets)) if given.weights is None else np.asarray(given.weights, float)
    weight_kind = _weight_kind(weight_kind, model.likelihood, given.targets, weights)

    if weight_kind == "variance" and model.likelihood.output_units == "targets":
        standardised = Model(_Standardised(model), model.likelihood)
        roots: Any = np.sqrt(weights)
        targets = expand(roots, given.targets) * np.asarray(given.targets, float)
        problem = FitProblem(
            standardised, like, Batch((batch.inputs, roots), targets, roots > 0, batch.context)
        )
        per_term = (roots.T * problem.weights.T).T
        log_spreads = -np.log(per_term[per_term > 0]).sum()
    else:
        problem, log_spreads = FitProblem(model, like, batch), 0.0
    counts = 1.0 * (problem.weights > 0) if weight_kind == "variance" else problem.weights

    used: Any = weights.reshape(len(weights), -1).any(1)
    found = _coefficient_columns(model, like, given, used, columns) if columns else []
    observed = np.asarray(given.targets, float)[weights > 0], weights[weights > 0], counts[counts > 0]
    return Observations(
        problem,
        counts,
        log_spreads,
        None if clusters is None else _numbered(clusters, used),
        tables.parameter_names(like, found),
        columns,
        given.context,
        hashlib.sha256(b"".join(x.tobytes() for x in observed)).hexdigest(),
        audit,
    )


def _start(params: Any) -> Any:
    like = to_float64(params)
    if not 0 < (size := flatten(like).size) <= MAX_PARAMETERS:
        raise ValueError(
            f"params holds {size:,} floats; Fisher scoring takes 1 to {MAX_PARAMETERS:,}. Integers are "
            "held fixed: start from 0.0, not 0. Train larger models with natural_gradient."
        )
    leaves = jax.tree.leaves_with_path(like)
    if fixed := [
        tables.leaf_name(path) for path, x in leaves if jnp.issubdtype(jnp.result_type(x), np.integer)
    ]:
        warnings.warn(
            f"Integers in params are held fixed, not fitted: {tables.listed(fixed)}. To fit them, start from "
            "floats, as 0.0. To keep them fixed without this warning, pass them as the batch's context.",
            stacklevel=_USERS_FRAME,
        )
    return like


def _weight_kind(stated: str | None, likelihood: Likelihood, targets: Any, weights: np.ndarray) -> str:
    """The `stated` kind. Without one, weights count repeats unless repeated rows cannot give these data."""
    kind = stated or "frequency"
    require_choice("weight_kind", kind, ("frequency", "variance"))
    reason = "" if stated else _why_not_repeats(likelihood, targets, weights)
    if (reason or kind == "variance") and likelihood.output_units == "mixed":
        raise ValueError(
            f"Under {likelihood} the model predicts the variance, so put variance weights into that "
            'prediction. If the weights count repeated rows, pass weight_kind="frequency".'
        )
    if not reason:
        return kind
    warnings.warn(
        f"Each weight is taken as an inverse variance, such as an exposure or a number of trials, because "
        f'{reason}. Say so with weight_kind="variance", or pass "frequency" if it counts repeats of its row.',
        stacklevel=_USERS_FRAME,
    )
    return "variance"


def _why_not_repeats(likelihood: Likelihood, targets: Any, weights: np.ndarray) -> str:
    weighted = np.asarray(targets, float)[(weights != 0) & (weights != 1)]
    takes_shares = likelihood.has_logits and likelihood.target_ndim == likelihood.event_ndim
    if takes_shares and ((weighted > 0) & (weighted < 1)).any():
        return "the targets are shares"
    if (weights % 1).any():
        return "the weights are not whole numbers"
    return "the counts are not whole numbers" if (weighted % 1).any() and _is_of_counts(likelihood) else ""


def _is_of_counts(likelihood: Likelihood) -> bool:
    """Whether a target is one number, with a probability of its own."""
    if likelihood.event_ndim or likelihood.target_ndim or not likelihood.provides("target_cdf"):
        return False
    _, mass = likelihood.target_cdf(np.zeros(1), np.ones(1))
    return mass is not None


def _require_finite_loss(model: Model, like: Any, batch: Batch) -> None:
    if not np.isfinite(jax.jit(Model.loss)(model, like, batch)):
        model.loss(like, batch)  # outside jit it names bad weights, targets and inputs
        raise ValueError(
            "The loss is not finite at the start. Start from other params, or rescale the inputs."
        )
    if jax.eval_shape(model.outputs, like, batch).dtype != np.float64:
        raise ValueError("The model rounds its outputs below float64. Let it follow its parameters' dtype.")


def _audit(model: Model, like: Any, batch: Batch, theta: np.ndarray) -> None:
    """It runs again at the estimate, because parameters that start at 0 can hide a coupling."""
    params = unflatten(theta, like)
    if any(Audit(model, params).faults(batch).values()) or _draws_noise.eval_shape(model, params, batch):
        raise ValueError(
            "The model couples its examples or draws noise, as BatchNorm and dropout do in training mode. "
            "Use evaluation mode, centre the inputs beforehand, and pass any per-row array in `inputs`."
        )


@jax.jit
def _draws_noise(model: Model, params: Any, batch: Batch) -> tuple:
    """Empty unless it does, which shapes alone show."""
    return tuple(PerExample(model, params, batch).keys)


@dataclass(frozen=True)
class _Standardised:
    """√w·f. Its errors on √w·y have the likelihood's variance, where those of f on y have that over w."""

    model: Model

    def __call__(self, params: Any, inputs: Any, context: Any = None) -> jax.Array:
        f = self.model.outputs(params, Batch(inputs[0], context=context))
        return expand(inputs[1], f) * zero_masked(f, inputs[1])


def _coefficient_columns(
    model: Model, like: Any, batch: Batch, used: np.ndarray, columns: tuple[str, ...]
) -> list[str | None]:
    # Beside the start, since a parameter that is 0 can hide another.
    at = Arguments(flatten(like) + (flatten(like) == 0), like, {})

    def sensitivity(rows: np.ndarray) -> np.ndarray:
        slopes = jacobian(model, Batch(rows, context=batch.context), at)
        return np.abs(slopes).reshape(len(rows), -1, at.theta.size).sum(1)

    return tables.coefficient_columns(columns, batch.inputs[used], sensitivity)


def _numbered(clusters: Any, used: np.ndarray) -> np.ndarray:
    """Numbers from 0 for the labels of the rows that count. The others, whose scores are zero, get 0."""
    clusters = np.ma.asarray(clusters, object)
    if clusters.shape != used.shape:
        raise ValueError(f"clusters must hold one label for each of {len(used)} rows; got {clusters.shape}.")
    labels = clusters[used].tolist()  # with None for a masked one
    missing = [label is None or str(label).strip() in _MISSING_LABELS for label in labels]
    if any(missing):
        raise ValueError(
            f"There is no cluster for row {tables.listed(np.flatnonzero(used)[missing])} (counted from 0). "
            "Give each row a label, or weight 0."
        )
    number_of = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    if len(number_of) < 2:
        raise ValueError(
            "All rows are in one cluster, but clustered errors compare several, and need dozens. "
            "Give finer clusters, or leave out clusters=."
        )
    numbers = np.zeros(len(used), int)
    numbers[used] = [number_of[label] for label in labels]
    return numbers
