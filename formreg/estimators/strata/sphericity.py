"""Greenhouse and Geisser's estimate of the departure from sphericity."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from formreg.data.values import Factor, MatrixColumn
from formreg.design.frame import ModelFrame
from formreg.estimators.strata.decomposition import Stratum
from formreg.estimators.strata.partitions import Partition
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array


def estimate_term_epsilon(
    term: Term, frame: ModelFrame, strata: Sequence[Stratum], stratum_residuals: Array
) -> float:
    """Return epsilon for a within-subject `term`, and NaN for any other.

    `strata` ends with the term's stratum, and `stratum_residuals`, of shape (row_count,), are the
    residuals' projection on it. A term is within-subject if that stratum is the interaction of the
    subjects, which are the units of an earlier stratum, with the term's factors that vary in them.
    """
    *earlier_strata, stratum = strata
    for earlier in earlier_strata:
        subjects = earlier.partition
        contrast_count, remainder = divmod(stratum.df, subjects.unit_count)
        if remainder:
            continue
        factors = _list_within_factors(term, frame, subjects)
        level_counts = [factor.unit_count for factor in factors]
        if (
            factors
            and math.prod(count - 1 for count in level_counts) == contrast_count
            and math.prod(level_counts) * subjects.unit_count == stratum.partition.unit_count
        ):
            cells = reduce(Partition.intersect_units, factors)
            if subjects.intersect_units(cells).is_equivalent_to(stratum.partition):
                residuals = np.empty((subjects.unit_count, cells.unit_count))
                residuals[subjects.codes, cells.codes] = stratum_residuals
                return _compute_epsilon(residuals, contrast_count)
    return math.nan


def _list_within_factors(term: Term, frame: ModelFrame, subjects: Partition) -> list[Partition]:
    """Return the factors of `term` that vary within `subjects`; none if a covariate does too."""
    factors, rows = [], frame.get_row_indexer()
    for variable in term.variables:
        value = frame.values[variable.key]
        if isinstance(value, Factor):
            factor = Partition.from_codes(value.codes[rows])
            if not subjects.is_nested_in(factor):
                factors.append(factor)
            continue
        columns = value.columns if isinstance(value, MatrixColumn) else value[None]
        if not all(map(subjects.is_constant_within_units, columns[:, rows])):
            return []
    return factors


def _compute_epsilon(residuals: Array, contrast_count: int) -> float:
    """Return tr(S)² / (q tr(S²)), for the covariance S of q orthonormal contrasts.

    The rows of `residuals`, shape (subject_count, cell_count), lie in the span of the contrasts,
    so both of its Gram matrices have the nonzero eigenvalues of a multiple of S.
    """
    if contrast_count == 1:
        return 1.0
    if not (largest := np.abs(residuals).max()):
        return math.nan
    tall = (residuals if len(residuals) >= residuals.shape[1] else residuals.T) / largest
    gram = tall.T @ tall
    return float(np.trace(gram) ** 2 / (contrast_count * np.vdot(gram, gram)))
