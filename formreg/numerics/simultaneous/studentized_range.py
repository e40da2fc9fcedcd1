"""Tukey's distribution: the largest t statistic among all differences of independent means."""

import math
from functools import partial

import numpy as np
import scipy

from formreg.numerics.arrays import Array
from formreg.numerics.simultaneous.maximum_t import MaximumT

# Trapezoid grid for the largest standard normal mean, measured from half of the range.
_GRID_START, _GRID_STOP, _GRID_STEP = -7.0, 8.0, 0.125
# The largest float below 1, which keeps log1p(-p) finite.
_MAX_PROBABILITY = 1 - 1e-16


def create_tukey_distribution(mean_count: int) -> MaximumT:
    """Return the distribution of the studentised range of `mean_count` means, over sqrt(2)."""
    return MaximumT(partial(_compute_range_tail, mean_count), math.comb(mean_count, 2))


def _compute_range_tail(mean_count: int, limits: Array) -> Array:
    """Return the probability that the range of standard normals exceeds sqrt(2) times `limits`."""
    half_ranges = limits[:, None] / math.sqrt(2)
    grid = np.arange(_GRID_START, _GRID_STOP, _GRID_STEP)
    maxima = grid + half_ranges
    cdf = scipy.special.ndtr(maxima)
    densities = np.exp((mean_count - 1) * np.log(cdf) - np.square(maxima) / 2)
    # The probability that one other mean is more than the range below the largest.
    outside = np.minimum(scipy.special.ndtr(grid - half_ranges) / cdf, _MAX_PROBABILITY)
    any_outside = -np.expm1((mean_count - 1) * np.log1p(-outside))
    constant = _GRID_STEP * mean_count / math.sqrt(2 * math.pi)
    return np.asarray(constant * np.vecdot(densities, any_outside))
