"""The maps between correlated errors of unit variance and independent ones, row by row."""

import math

import numpy as np
from scipy.linalg import lapack

from formreg.estimators.gls.layout import ErrorLayout
from formreg.estimators.gls.structures import CorrelationEstimate
from formreg.numerics.arrays import Array


def _compute_serial_correlations(layout: ErrorLayout, correlation: CorrelationEstimate) -> Array:
    """Return the correlation of each row of `layout.order` with the row before it."""
    gaps = layout.gaps
    correlations = np.where(gaps > 0, abs(correlation.value) ** (gaps / correlation.distance), 0.0)
    return correlations * (-1.0) ** gaps if correlation.value < 0 else correlations


def compute_innovations(
    errors: Array, layout: ErrorLayout, correlation: CorrelationEstimate
) -> Array:
    """Return each of `errors` standardized, given the earlier rows of its group."""
    order = layout.order
    ordered = errors[order]
    if layout.structure.correlation == "ar1":
        correlations = _compute_serial_correlations(layout, correlation)
        means, variances = correlations * np.roll(ordered, 1), 1 - np.square(correlations)
    else:
        rho, sizes = correlation.value, np.bincount(layout.group_codes)
        starts = (sizes.cumsum() - sizes).repeat(sizes)
        earlier_counts, earlier_sums = np.arange(len(order)) - starts, ordered.cumsum() - ordered
        coefficients = rho / (1 + (earlier_counts - 1) * rho)
        means = coefficients * (earlier_sums - earlier_sums[starts])
        variances = 1 - earlier_counts * rho * coefficients
    innovations = np.empty(len(order))
    innovations[order] = (ordered - means) / np.sqrt(variances)
    return innovations


def correlate_errors(
    normals: Array, layout: ErrorLayout, correlation: CorrelationEstimate
) -> Array:
    """Return errors with the `correlation` of `layout`, from independent standard `normals`."""
    if layout.structure.correlation == "ar1":
        correlations = _compute_serial_correlations(layout, correlation)
        bands = np.array([np.ones(len(normals)), -np.roll(correlations, -1)])
        innovations = normals * np.sqrt(1 - np.square(correlations))
        errors = np.empty(len(normals))
        errors[layout.order] = lapack.dtbtrs(bands, innovations[:, None], uplo="L")[0][:, 0]
        return errors
    rho, codes = correlation.value, layout.group_codes
    sizes = np.bincount(codes)
    means, mean_sds = np.bincount(codes, normals) / sizes, np.sqrt(1 + (sizes - 1) * rho)
    return np.asarray(math.sqrt(1 - rho) * (normals - means[codes]) + (mean_sds * means)[codes])
