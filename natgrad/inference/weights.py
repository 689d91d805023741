"""What the weights of a fit stand for. The estimates are often the same either way, but not the errors."""

import warnings
from typing import Any

import numpy as np

from natgrad.checks import require_choice
from natgrad.likelihoods import Likelihood

_SHARES_AS_TRIALS = (
    "The targets are shares and the rows have weights, so each weight is taken as the number of trials "
    'behind its share. Say so with weight_kind="variance", or use Binomial() with (successes, failures). If '
    'the weights count repeated rows, pass weight_kind="frequency".'
)
_DOUBTFUL_REPEATS = (
    "Each weight is taken as the number of repeats of its row, although the {} are not whole numbers. If the "
    'weights are inverse variances, exposures or sampling weights, pass weight_kind="variance", or the '
    'errors will be wrong. If they do count rows, pass weight_kind="frequency".'
)
_USERS_FRAME = 4  # above this module, read_sample and fisher_scoring


def kind_of_weights(stated: str | None, likelihood: Likelihood, targets: Any, weights: np.ndarray) -> str:
    """The `stated` kind. Where there is none, it warns of data that repeated rows could not have given."""
    if stated is not None:
        require_choice("weight_kind", stated, ("frequency", "variance"))
        if stated == "variance" and likelihood.output_units == "mixed":
            raise ValueError(
                f"Under {likelihood} the model predicts the variance. Put the weights into that prediction."
            )
        return stated
    weighted = np.asarray(targets, float)[(weights != 0) & (weights != 1)]
    takes_shares = likelihood.has_logits and likelihood.target_ndim == likelihood.event_ndim
    if takes_shares and ((weighted > 0) & (weighted < 1)).any():
        warnings.warn(_SHARES_AS_TRIALS, stacklevel=_USERS_FRAME)
        return "variance"
    if (weights % 1).any():
        warnings.warn(_DOUBTFUL_REPEATS.format("weights"), stacklevel=_USERS_FRAME)
    elif (weighted % 1).any() and _is_of_counts(likelihood):
        warnings.warn(_DOUBTFUL_REPEATS.format("counts"), stacklevel=_USERS_FRAME)
    return "frequency"


def _is_of_counts(likelihood: Likelihood) -> bool:
    """Whether a target is one number, with a probability of its own."""
    if likelihood.event_ndim or likelihood.target_ndim or not likelihood.provides("target_cdf"):
        return False
    _, mass = likelihood.target_cdf(np.zeros(1), np.ones(1))
    return mass is not None
