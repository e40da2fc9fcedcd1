"""Dunnett's distribution: the largest absolute coordinate of a multivariate t vector.

If the correlations are products of loadings on one common factor, as in a one-way layout, the
normal tail is a one-dimensional integral. Otherwise the nearest such model is corrected by
quasi-Monte Carlo integration.
"""

import math
from functools import partial

import numpy as np
import scipy

from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_t_p_value
from formreg.numerics.simultaneous.maximum_t import MAX_LIMIT, MaximumT
from formreg.numerics.simultaneous.normal_integration import (
    estimate_central_tails,
    estimate_extreme_tails,
)

# A larger loading would make the integrand over the factor nearly discontinuous.
_MAX_LOADING = 0.995
_MAX_LOADING_ITERATIONS, _LOADING_TOLERANCE = 200, 1e-13
# Correlations within this of the factor model change a probability by less than 1e-8.
_CORRELATION_TOLERANCE = 1e-9
# Loadings that agree to this many decimals share one evaluation.
_LOADING_DECIMALS = 12
# The trapezoid grid of the factor: its extent beyond the last mode, and its step in residual SDs.
_FACTOR_MARGIN, _FACTOR_STEP = 7.0, 0.3
# Below this Bonferroni bound, importance sampling has the smaller absolute error.
_EXTREME_TAIL_PROBABILITY = 1e-3
# The correction is computed at these limits, which are densest where it varies fastest.
_CORRECTION_LIMITS = np.concatenate(
    [np.geomspace(0.004, 0.8, 18), np.arange(1, 4.1, 0.25), [4.4, 5, 6, 7, 8.5, 11, MAX_LIMIT]]
)
_SPLINE_DEGREE = 5


def create_dunnett_distribution(correlation: Array) -> MaximumT:
    """Return the distribution of max |T| for the square matrix `correlation`, of any rank."""
    test_count = len(correlation)
    loadings = _fit_loadings(correlation)
    compute_factor_tail = partial(_compute_factor_tail, loadings)
    factor_correlation = np.outer(loadings, loadings)
    np.fill_diagonal(factor_correlation, 1.0)
    if np.abs(correlation - factor_correlation).max() < _CORRELATION_TOLERANCE:
        return MaximumT(compute_factor_tail, test_count)
    limits = _CORRECTION_LIMITS
    factor_tails = compute_factor_tail(limits)
    is_central = test_count * compute_t_p_value(limits, math.inf) > _EXTREME_TAIL_PROBABILITY
    central_tails, error = estimate_central_tails(
        correlation, limits[is_central], factor_correlation, factor_tails[is_central]
    )
    extreme_tails, extreme_factor_tails = (
        estimate_extreme_tails(matrix, limits[~is_central])
        for matrix in (correlation, factor_correlation)
    )
    # Both tails are 1 at the limit 0. In the last ratio, common sampling errors cancel.
    ratios = [[1.0], central_tails / factor_tails[is_central], extreme_tails / extreme_factor_tails]
    log_correction = scipy.interpolate.make_interp_spline(
        np.append(0.0, limits), np.log(np.concatenate(ratios)), _SPLINE_DEGREE
    )

    def compute_corrected_tail(points: Array) -> Array:
        tails = compute_factor_tail(points) * np.exp(log_correction(points))
        single_tails = compute_t_p_value(points, math.inf)
        return np.asarray(np.clip(tails, single_tails, test_count * single_tails))

    return MaximumT(compute_corrected_tail, test_count, error)


def _fit_loadings(correlation: Array) -> Array:
    """Return the loadings whose products fit the off-diagonal of `correlation` by least squares."""
    off_diagonal = correlation - np.diag(np.diag(correlation))
    eigenvalues, eigenvectors = np.linalg.eigh(off_diagonal)
    loadings: Array = eigenvectors[:, -1] * math.sqrt(max(eigenvalues[-1], 0.0))
    for _ in range(_MAX_LOADING_ITERATIONS):
        previous = loadings.copy()
        for index, row in enumerate(off_diagonal):
            loadings[index] = 0.0
            if squared_norm := loadings @ loadings:
                loading = row @ loadings / squared_norm
                loadings[index] = min(max(loading, -_MAX_LOADING), _MAX_LOADING)
        if np.abs(loadings - previous).max() < _LOADING_TOLERANCE:
            break
    return loadings


def _compute_factor_tail(loadings: Array, limits: Array) -> Array:
    """Return P(max |Z| > limit) for variables that are independent given one common factor."""
    magnitudes, counts = np.unique(np.abs(loadings).round(_LOADING_DECIMALS), return_counts=True)
    residual_sds = np.sqrt(1 - np.square(magnitudes))
    step = _FACTOR_STEP * residual_sds.min()
    # The integrand is even, so the midpoints of the positive half suffice.
    factors = np.arange(step / 2, MAX_LIMIT * magnitudes.max() + _FACTOR_MARGIN, step)
    log_inside = np.zeros((len(limits), len(factors)))
    for loading, sd, count in zip(magnitudes, residual_sds, counts, strict=True):
        means, bounds = loading * factors / sd, limits[:, None] / sd
        outside = scipy.special.ndtr(means - bounds) + scipy.special.ndtr(-means - bounds)
        with np.errstate(divide="ignore"):
            log_inside += count * np.log1p(-np.minimum(outside, 1.0))
    weights = 2 * step * np.exp(-np.square(factors) / 2) / math.sqrt(2 * math.pi)
    return np.asarray(-np.expm1(log_inside) @ weights)
