"""The ANOVA table that needs no refit: a Wald test of a contrast matrix for each term.

Satterthwaite's denominator df depend on the rows of that matrix, and not only on their span, so
the rows are those of lmerTest.
"""

import math
from functools import partial, reduce

import numpy as np

from formreg.design.spec import DesignSpec
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsRandomEffects, SupportsWald
from formreg.estimators.r_factors import compute_design_r_factor
from formreg.estimators.submodels import ColumnBasisFinder
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.r_factor import RFactor
from formreg.postestimation.hypothesis import term_tests
from formreg.postestimation.hypothesis.wald import WaldStatistics, compute_wald_statistic


def uses_f_tests(result: SupportsWald) -> bool:
    """Return whether the Wald tests have a finite denominator df."""
    return result.covariance.has_variable_df or math.isfinite(result.covariance.df)


def compute_contrast_tests(result: SupportsWald, anova_type: int) -> dict[str, Array]:
    """Return the columns df, den_df, statistic and p_value, with an entry for each term.

    For type 3, `result` must have sum-to-zero contrasts wherever the coding affects a test.
    """
    term_indices = range(len(result.spec.terms))
    # The types coincide for a single term, for which lmerTest uses the contrasts of type 1.
    if anova_type == 3 and len(term_indices) > 1:
        matrices = [_build_type3_contrasts(result.spec, index) for index in term_indices]
    else:
        basis_finder = ColumnBasisFinder(result.spec, _get_hypothesis_r_factor(result))
        matrices = [
            _build_adjusted_contrasts(result, basis_finder, index, anova_type)
            for index in term_indices
        ]
    tests = []
    for matrix in matrices:
        values, whitened_functions, _ = result.estimate_contrasts(matrix)
        is_testable = len(matrix) > 0
        tests.append(
            compute_wald_statistic(result, whitened_functions, values)
            if is_testable
            else (np.nan, np.nan)
        )
    chi_squared, denominator_df = WaldStatistics.stack_tests(tests)
    df = np.array(list(map(len, matrices)), dtype=int)
    return {
        "df": df,
        "den_df": denominator_df,
        **term_tests.compute_test_columns(df, chi_squared, denominator_df, uses_f_tests(result)),
    }


def _get_hypothesis_r_factor(result: SupportsWald) -> RFactor:
    """Return the R factor whose rows define "adjusted for other terms".

    It is that of the unweighted design for a linear mixed model, as in lmerTest, and otherwise
    that of the fit, as in car and nlme.
    """
    if result.response.has_family or not get_capability(result, SupportsRandomEffects):
        return result.solution.r_factor
    factorize = partial(compute_design_r_factor, result.spec)
    return result.require_sample("an ANOVA table").map_reduce(factorize, RFactor.merge_factor)


def _build_adjusted_contrasts(
    result: SupportsWald, basis_finder: ColumnBasisFinder, term_index: int, anova_type: int
) -> Array:
    """Return the type 1 or type 2 contrasts of a term, of shape (df, column_count)."""
    spec = result.spec
    term_by_column, term = spec.term_index_by_column, spec.terms[term_index]
    if anova_type == 1 or len(spec.terms) == 1:
        is_later = term_by_column > term_index
    else:
        containing = [index for index, other in enumerate(spec.terms) if term.key < other.key]
        is_later = np.isin(term_by_column, containing)
    is_own = term_by_column == term_index
    is_full_rank = result.rank == spec.column_count
    if anova_type == 2 and len(spec.terms) > 1 and is_full_rank and not is_later.any():
        return np.eye(spec.column_count)[is_own]
    column_order = np.argsort(is_own + 2 * is_later, kind="stable")
    kept_positions, rotated = basis_finder.find_basis(column_order.tolist())
    rows = np.flatnonzero(is_own[column_order[kept_positions]])
    pivots = rotated[rows, kept_positions[rows]]
    contrasts = np.empty((len(rows), spec.column_count))
    contrasts[:, column_order] = rotated[rows, : spec.column_count] / pivots[:, None]
    # The entries of earlier columns are zero, apart from rounding.
    contrasts[:, ~(is_own | is_later)] = 0.0
    return contrasts


def _build_type3_contrasts(spec: DesignSpec, term_index: int) -> Array:
    """Return a term's differences from its first levels, of shape (df, column_count)."""
    blocks = []
    for coded_term, columns in zip(spec.coded_terms, spec.column_ranges, strict=True):
        if coded_term.term_index != term_index:
            continue
        matrices = []
        for variable in coded_term.variables:
            if variable.key not in spec.factors:
                matrices.append(
                    np.eye(spec.column_layout.count_variable_columns(variable.key, False))
                )
                continue
            coding = spec.get_coding_matrix(coded_term, variable.key).dense_transpose.T
            has_all_contrasts = coding.shape[1] == len(coding) - 1
            matrices.append(
                coding[1:] - coding[0] if has_all_contrasts else np.eye(coding.shape[1])
            )
        block = np.zeros((len(columns), spec.column_count))
        # The first variable's columns vary fastest.
        block[:, columns] = reduce(np.kron, reversed(matrices), np.eye(1))
        blocks.append(block)
    return np.vstack([np.zeros((0, spec.column_count)), *blocks])
