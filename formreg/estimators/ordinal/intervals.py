"""The probability P = F(upper) - F(lower) of an interval of a latent variable, in log space.

Each link has a form without cancellation in either tail. `width` is `upper - lower`, which the
caller knows more accurately than that difference.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import scipy

from formreg.numerics.arrays import Array

type OrdinalLinkName = Literal["logit", "probit", "cloglog"]

# The outermost thresholds. Unlike infinity, this value gives no NaN when multiplied by 0.
OUTER_THRESHOLD = 1e100
# Exponentials of arguments up to this magnitude, and their products, are normal numbers.
_MAX_EXPONENT = 300.0
# Normal probabilities below this value are recomputed from their logarithms.
_MIN_DIRECT_PROBABILITY = 1e-100
# Below this argument, the cloglog probability is exp(argument) to machine precision.
_CLOGLOG_EXPONENTIAL_BOUND = -40.0
_LOG_NORMAL_CONSTANT = math.log(2 * math.pi) / 2


class IntervalTerms(NamedTuple):
    """log P and its derivatives, each with the shape of the arguments.

    `upper_score` is d log P / d upper, and `lower_score` is minus d log P / d lower. `coupling`
    is the mixed second derivative. Minus the second derivative in
    `upper` is `upper_curvature + coupling`, and likewise for `lower`.
    """

    log_probability: Array
    upper_score: Array
    lower_score: Array
    upper_curvature: Array
    lower_curvature: Array
    coupling: Array


def compute_logit_terms(upper: Array, lower: Array, width: Array) -> IntervalTerms:
    """Return the terms from P = F(upper) F(-lower) (1 - exp(-width))."""
    upper_exponent, lower_exponent = (
        np.clip(value, -_MAX_EXPONENT, _MAX_EXPONENT) for value in (-upper, lower)
    )
    upper_odds, lower_odds = np.exp(upper_exponent), np.exp(lower_exponent)
    upper_cdf, lower_survival = 1 / (1 + upper_odds), 1 / (1 + lower_odds)
    upper_survival, lower_cdf = upper_odds * upper_cdf, lower_odds * lower_survival
    width_factor = -np.expm1(-np.minimum(width, _MAX_EXPONENT))
    log_probability = np.log(upper_cdf * lower_survival * width_factor)
    log_probability -= np.maximum(np.maximum(-upper, lower) - _MAX_EXPONENT, 0.0)
    width_score = 1 / width_factor - 1
    return IntervalTerms(
        log_probability,
        upper_survival + width_score,
        lower_cdf + width_score,
        upper_cdf * upper_survival,
        lower_cdf * lower_survival,
        width_score / width_factor,
    )


def compute_probit_terms(upper: Array, lower: Array, width: Array) -> IntervalTerms:
    """Return the terms, with the interval reflected into the lower tail of the normal."""
    near, far = np.minimum(upper, -lower), np.minimum(lower, -upper)
    probability = scipy.special.ndtr(near) - scipy.special.ndtr(far)
    log_probability = np.log(probability)
    if (is_extreme := probability < _MIN_DIRECT_PROBABILITY).any():
        log_near, log_far = (scipy.special.log_ndtr(end[is_extreme]) for end in (near, far))
        log_probability[is_extreme] = log_near + np.log(-np.expm1(log_far - log_near))
    log_denominator = log_probability + _LOG_NORMAL_CONSTANT
    upper_score, lower_score = (
        np.exp(-0.5 * end * end - log_denominator) for end in (upper, lower)
    )
    difference = upper_score - lower_score
    return IntervalTerms(
        log_probability,
        upper_score,
        lower_score,
        upper_score * (difference + upper),
        lower_score * (-difference - lower),
        upper_score * lower_score,
    )


def compute_cloglog_terms(upper: Array, lower: Array, width: Array) -> IntervalTerms:
    """Return the terms from P = exp(-exp(lower)) (1 - exp(-(exp(upper) - exp(lower))))."""
    upper_hazard = np.exp(np.clip(upper, _CLOGLOG_EXPONENTIAL_BOUND, _MAX_EXPONENT))
    width_exponent = -np.minimum(width, _MAX_EXPONENT)
    excess = np.minimum(upper - _CLOGLOG_EXPONENTIAL_BOUND, 0.0)
    lower_hazard = np.exp(lower - excess)
    hazard = np.minimum(-upper_hazard * np.expm1(width_exponent), _MAX_EXPONENT)
    conditional = -np.expm1(-hazard)
    reciprocal_odds = np.where(hazard < _MAX_EXPONENT, np.exp(-hazard) / conditional, 0.0)
    upper_score, lower_score = upper_hazard * reciprocal_odds, lower_hazard / conditional
    complement = 1 - hazard * reciprocal_odds
    return IntervalTerms(
        np.log(conditional) - lower_hazard + excess,
        upper_score,
        lower_score,
        upper_score * (hazard - complement),
        lower_score * complement,
        upper_score * lower_score,
    )


INTERVAL_FUNCTIONS: dict[str, Callable[[Array, Array, Array], IntervalTerms]] = {
    "logit": compute_logit_terms,
    "probit": compute_probit_terms,
    "cloglog": compute_cloglog_terms,
}


def bound_thresholds(thresholds: Array) -> Array:
    """Return `thresholds`, of shape (t, ...), between the two outer ones: shape (t + 2, ...)."""
    outer = np.full((1, *thresholds.shape[1:]), OUTER_THRESHOLD)
    return np.concatenate([-outer, thresholds, outer])
