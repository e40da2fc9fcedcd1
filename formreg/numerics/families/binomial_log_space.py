"""The binomial likelihood in log space, for rows whose outcome has a probability near zero.

Such probabilities have lost digits or been clipped, which would cap the rows' scores, so their
deviances and scores are computed from the linear predictor.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from formreg.numerics.arrays import Array

_LOG_SPACE_LINKS = ("logit", "probit", "cloglog")
# Outcomes with a probability below this are evaluated in log space.
_TAIL_PROBABILITY = 1e-6
# Below this linear predictor, the cloglog log-probability equals it to machine precision.
_CLOGLOG_LINEAR_BOUND = -40


@dataclass(frozen=True)
class TailTerms:
    """The unit `deviances` and `scores`, shape (k,), of the k rows selected by `mask`."""

    mask: Array
    deviances: Array
    scores: Array


def compute_tail_terms(link_name: str, y: Array, eta: Array, mean: Array) -> TailTerms | None:
    """Return the terms of the rows whose outcome `y` is nearly impossible under `mean`.

    Return None if there are none, or if `link_name` has no log-space form.
    """
    lower, upper = _TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY
    if link_name not in _LOG_SPACE_LINKS:
        return None
    if mean.min(initial=0.5) >= lower and mean.max(initial=0.5) <= upper:
        return None
    mask = ((mean < lower) & (y > 0)) | ((mean > upper) & (y < 1))
    if not np.count_nonzero(mask):
        return None
    with np.errstate(all="ignore"):
        y = np.broadcast_to(y, mask.shape)[mask]
        log_p, log_q, log_slope = compute_log_probabilities(link_name, eta[mask])
        entropy = scipy.special.entr(y) + scipy.special.entr(1 - y)
        return TailTerms(
            mask,
            -2 * (entropy + y * log_p + (1 - y) * log_q),
            y * np.exp(log_slope - log_p) - (1 - y) * np.exp(log_slope - log_q),
        )


def compute_log_probabilities(link_name: str, eta: Array) -> tuple[Array, Array, Array]:
    """Return log(p), log(1 - p) and log(dp / d eta) at the linear predictor `eta`."""
    if link_name == "logit":
        log_p, log_q = scipy.special.log_expit(eta), scipy.special.log_expit(-eta)
        return log_p, log_q, log_p + log_q
    if link_name == "probit":
        log_density = -(eta * eta + math.log(2 * math.pi)) / 2
        return scipy.special.log_ndtr(eta), scipy.special.log_ndtr(-eta), log_density
    hazard = np.exp(eta)
    log_p = np.where(eta < _CLOGLOG_LINEAR_BOUND, eta, np.log(-np.expm1(-hazard)))
    return log_p, -hazard, eta - hazard
