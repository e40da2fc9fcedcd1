"""Ties between values that differ only by rounding error, which depends on the row order."""

import numpy as np

from formreg.numerics.arrays import Array

# Relative tolerance within which two sums of squares are tied.
TIE_TOLERANCE = 1e-12


def merge_near_ties(
    values: Array, tolerance: float = TIE_TOLERANCE, scale_offset: float = 0.0
) -> Array:
    """Return `values`, shape (n,), with each group of near ties replaced by its minimum.

    Consecutive sorted values are tied if they differ by less than
    `tolerance * (abs(value) + scale_offset)`.
    """
    order = values.argsort()
    ascending = values[order]
    with np.errstate(invalid="ignore"):
        gaps = ascending[1:] - ascending[:-1]
        is_tied = gaps < tolerance * (np.abs(ascending[1:]) + scale_offset)
    if not np.count_nonzero(is_tied):
        return values
    group_starts = np.maximum.accumulate(np.arange(len(values)) * np.append(False, ~is_tied))
    merged = np.empty_like(values)
    merged[order] = ascending[group_starts]
    return merged
