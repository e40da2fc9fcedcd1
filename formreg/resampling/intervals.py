"""Moments of the replicates, and the percentile and BCa limits of R's `boot.ci`."""

from typing import NamedTuple

import numpy as np
import scipy

from formreg.numerics.arrays import Array, compute_norms

# Two estimates differ by rounding error alone below this fraction of their standard error.
_TIE_TOLERANCE = 1e-8


class ConfidenceLimits(NamedTuple):
    """The lower and upper `limits` of each estimate, shape (2, estimate_count).

    `is_extreme` marks the estimates for which a limit is the smallest or largest replicate.
    """

    limits: Array
    is_extreme: Array


def count_values(replicates: Array) -> Array:
    """Count the entries that are not NaN in each column of `replicates`."""
    return np.asarray(np.count_nonzero(~np.isnan(replicates), axis=0))


def compute_means(replicates: Array) -> Array:
    """Return the mean of each column of `replicates`, without the entries that are NaN."""
    counts = count_values(replicates)
    return np.asarray(np.nansum(replicates, axis=0) / np.where(counts, counts, np.nan))


def compute_standard_deviations(replicates: Array) -> Array:
    """Return the SD of each column of `replicates`, without the entries that are NaN."""
    counts, means = count_values(replicates), compute_means(replicates)
    is_finite = np.isfinite(means)
    deviations = np.where(is_finite, replicates, 0.0) - np.where(is_finite, means, 0.0)
    norms = np.where(is_finite, compute_norms(np.nan_to_num(deviations)), np.inf)
    return np.asarray(norms / np.sqrt(np.where(counts > 1, counts - 1, np.nan)))


def compute_tie_tolerances(replicates: Array) -> Array:
    """Return the difference within which two values tie, for each column of `replicates`."""
    deviations = np.nan_to_num(compute_standard_deviations(replicates), posinf=0.0)
    return np.asarray(_TIE_TOLERANCE * deviations)


def compute_percentile_limits(replicates: Array, level: float) -> ConfidenceLimits:
    """Return the limits for `replicates`, of shape (replicate_count, estimate_count)."""
    probabilities = np.array([[1 - level], [1 + level]]) / 2
    return _interpolate_quantiles(replicates, probabilities.repeat(replicates.shape[1], axis=1))


def compute_bca_limits(
    replicates: Array, estimates: Array, acceleration: Array, level: float
) -> ConfidenceLimits:
    """Return the bias-corrected and accelerated limits; NaN if all replicates are on one side.

    A replicate that equals its estimate, as after selection or for a quantile of a discrete
    response, counts as half below it.
    """
    tolerances = compute_tie_tolerances(replicates)
    is_below, is_not_above = (
        replicates < estimates - tolerances,
        replicates <= estimates + tolerances,
    )
    below_count = (is_below.sum(axis=0) + is_not_above.sum(axis=0)) / 2
    normal_quantiles = scipy.special.ndtri(np.array([[1 - level], [1 + level]]) / 2)
    with np.errstate(invalid="ignore", divide="ignore"):
        bias = scipy.special.ndtri(below_count / count_values(replicates))
        shifted = bias + normal_quantiles
        # Beyond the pole of the adjustment, the limit is an end of the distribution.
        adjusted = bias + shifted / np.maximum(1 - acceleration * shifted, 0.0)
    probabilities = np.where(np.isfinite(bias), scipy.special.ndtr(adjusted), np.nan)
    return _interpolate_quantiles(replicates, probabilities)


def _interpolate_quantiles(replicates: Array, probabilities: Array) -> ConfidenceLimits:
    """Return each column's quantiles at `probabilities`, of shape (2, estimate_count).

    The quantile at p is order statistic (count + 1) p, interpolated on the scale of the normal
    quantiles. Replicates that are NaN are ignored.
    """
    ordered, counts = np.sort(replicates, axis=0), count_values(replicates)
    is_defined = np.isfinite(probabilities) & (counts > 1)
    counts = np.maximum(counts, 2)
    ranks = np.where(is_defined, probabilities, 0.5) * (counts + 1)
    is_extreme = is_defined & ((ranks <= 1) | (ranks >= counts))
    ranks = ranks.clip(1, counts)
    lower_ranks = np.minimum(ranks.astype(np.intp), counts - 1)
    start, target, stop = scipy.special.ndtri(
        np.array([lower_ranks, ranks, lower_ranks + 1]) / (counts + 1)
    )
    lower = np.take_along_axis(ordered, lower_ranks - 1, axis=0)
    upper = np.take_along_axis(ordered, lower_ranks, axis=0)
    fractions = (target - start) / (stop - start)
    # A negative binomial theta can be infinite.
    with np.errstate(invalid="ignore"):
        interpolated = lower + fractions * (upper - lower)
    limits = np.where((fractions == 0) | np.isinf(lower), lower, interpolated)
    return ConfidenceLimits(np.where(is_defined, limits, np.nan), is_extreme.any(axis=0))
