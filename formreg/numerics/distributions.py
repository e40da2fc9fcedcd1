"""Tail probabilities and quantiles, from scipy.special because scipy.stats is slow to import.

Infinite degrees of freedom give the normal and chi-squared limits, and zero gives NaN.
"""

from typing import Any

import numpy as np
import scipy

from formreg.numerics.arrays import Array

# The p-value functions return the kind that they are given, as scipy's untyped ufuncs do.
type ScalarOrArray = float | Array


def compute_t_p_value(statistic: ScalarOrArray, df: ScalarOrArray) -> Any:
    """Return the two-sided p-value of the t `statistic` on `df` degrees of freedom."""
    lower = -np.abs(statistic)
    return 2 * scipy.special.stdtr(df, lower)


def compute_t_critical_value(level: float, df: ScalarOrArray) -> Any:
    """Return the t quantile for a two-sided interval with confidence `level`, shaped like `df`."""
    tail = (1 - level) / 2
    return -scipy.special.stdtrit(df, tail)


def compute_f_p_value(statistic: ScalarOrArray, df1: ScalarOrArray, df2: ScalarOrArray) -> Any:
    """Return the upper tail probability of the F `statistic` on (`df1`, `df2`) df."""
    p_value = scipy.special.fdtrc(df1, df2, statistic)
    if not np.isinf(df2).any():
        return p_value
    chi2_limit = compute_chi2_p_value(np.multiply(statistic, df1), df1)
    return np.where(np.isinf(df2), chi2_limit, p_value)[()]


def combine_denominator_df(contrast_df: Array) -> float:
    """Return the denominator df of the mean square of independent t statistics on `contrast_df`.

    This is Fai and Cornelius's F distribution with the same mean, or the smallest of `contrast_df`
    if that mean is infinite.
    """
    if not contrast_df.min() > 2:
        return float(contrast_df.min())
    return float(2 + 1 / np.mean(1 / (contrast_df - 2)))


def compute_chi2_p_value(statistic: ScalarOrArray, df: ScalarOrArray) -> Any:
    """Return the upper tail probability of the chi-squared `statistic` on `df` df."""
    return scipy.special.chdtrc(np.where(np.greater(df, 0), df, np.nan), statistic)


def compute_f_quantile(level: float, df1: int, df2: Array) -> Array:
    """Return the `level` quantile of the F distribution on (`df1`, `df2`) df, shaped like `df2`."""
    chi2_limit = scipy.special.chdtri(df1, 1 - level) / df1
    return np.asarray(np.where(np.isinf(df2), chi2_limit, scipy.special.fdtri(df1, df2, level)))
