"""Correlations between design columns, variance inflation factors, and linear dependencies."""

import numpy as np

from formreg.estimators.absorbed_effects import AbsorbedEffects
from formreg.estimators.protocols import SupportsWald
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor, invert_upper
from formreg.parallel import limit_blas_threads
from formreg.tables.table import Table

MODERATE_VIF, SEVERE_VIF = 5, 10
# A column is part of a dependency if its contribution exceeds this fraction of the aliased column,
_CONTRIBUTION_TOLERANCE = 1e-8
# plus this fraction of the sum of the unshifted contributions, which bounds the rounding error.
_ROUNDING_TOLERANCE = 1e-12
# A weight this close to 1 or -1 prints as 1 with six significant digits.
_UNIT_WEIGHT_TOLERANCE = 5e-7
_MAX_EQUATION_TERMS = 8


def build_correlation_table(fit: SupportsWald) -> Table:
    """Build the correlation matrix of the design columns of `fit`, omitting the intercept."""
    solution = fit.design_solution
    r_factor = solution.r_factor
    columns = np.flatnonzero(fit.spec.term_index_by_column >= 0)
    ones = r_factor.ones_column if fit.spec.constant_column_count else r_factor.r[:, -1]
    predictors = r_factor.r[:, columns]
    centered = predictors - np.outer(ones, ones @ predictors / (ones @ ones))
    norms = compute_norms(centered)
    is_varying = norms > solution.rank_tolerance.column_tolerances[columns]
    normalized = centered / np.where(is_varying, norms, np.nan)
    correlations = np.clip(normalized.T @ normalized, -1.0, 1.0)
    names = [fit.spec.column_names[column] for column in columns]
    heading = "Correlations between columns"
    if fit.response.has_family or fit.row_counts.is_weighted:
        heading = "Weighted correlations between columns"
    return Table(dict(zip(names, correlations.T, strict=True)), names, heading, decimals=3)


def find_linear_dependencies(fit: SupportsWald) -> dict[int, dict[int, float]]:
    """Express each aliased column of `fit` as a linear combination of other columns.

    The result maps the index of an aliased column to the nonzero weights, by column index.
    """
    solution = fit.solution
    if not len(solution.aliased_columns):
        return {}
    combinations = -solution.convert_to_unshifted(solution.null_space)
    norms = solution.r_factor.column_norms[: solution.column_count]
    unshifted_norms = solution.r_factor.unshifted_norms[: solution.column_count]
    dependencies = {}
    for aliased, weights in zip(solution.aliased_columns.tolist(), combinations.T, strict=True):
        rounding_error = _ROUNDING_TOLERANCE * (np.abs(weights) @ unshifted_norms)
        threshold = _CONTRIBUTION_TOLERANCE * norms[aliased] + rounding_error
        columns = np.flatnonzero(np.abs(weights) * norms > threshold).tolist()
        dependencies[aliased] = {
            column: float(weights[column]) for column in columns if column != aliased
        }
    return dependencies


def format_alias_equations(fit: SupportsWald) -> dict[str, str]:
    """Return the linear combination that equals each aliased column of `fit`, by column name."""
    names = fit.spec.column_names
    if fit.absorbed:
        return _format_absorbed_aliases(fit, fit.absorbed)
    return {
        names[aliased]: _format_linear_combination(weights, names)
        for aliased, weights in find_linear_dependencies(fit).items()
    }


def _format_absorbed_aliases(fit: SupportsWald, absorbed: AbsorbedEffects) -> dict[str, str]:
    """Return `format_alias_equations` with the absorbing factors in place of the intercept."""
    names, solution, equations = fit.spec.column_names, fit.solution, {}
    dependencies = find_linear_dependencies(fit)
    for (aliased, weights), null_vector in zip(
        dependencies.items(), solution.null_space.T, strict=True
    ):
        slopes = {column: weight for column, weight in weights.items() if column}
        parts = [_format_linear_combination(slopes, names)] if slopes else []
        size = solution.r_factor.column_norms[aliased] / solution.r_factor.column_norms[0]
        if factors := absorbed.list_absorbing_factors(null_vector, _CONTRIBUTION_TOLERANCE * size):
            parts.append(f"the absorbed effects of {' and '.join(factors)}")
        elif 0 in weights or not slopes:
            parts.append(f"a constant, which {absorbed.labels[0]} absorbs")
        equations[names[aliased]] = " + ".join(parts)
    return equations


def _format_linear_combination(weight_by_column: dict[int, float], names: list[str]) -> str:
    """Format a weighted sum of the columns `names`, such as "3 * Intercept + x - 2 * z"."""
    parts = []
    for column, weight in list(weight_by_column.items())[:_MAX_EQUATION_TERMS]:
        sign = "-" if weight < 0 else "+"
        if abs(abs(weight) - 1) < _UNIT_WEIGHT_TOLERANCE:
            parts.append(f"{sign} {names[column]}")
        else:
            parts.append(f"{sign} {abs(weight):.6g} * {names[column]}")
    if len(weight_by_column) > _MAX_EQUATION_TERMS:
        parts.append("...")
    return " ".join(parts).removeprefix("+ ") or "0 in every row"


def compute_log_gvif(fit: SupportsWald) -> tuple[Array, Array]:
    """Compute the log of each term's generalised VIF (Fox and Monette), and the term's df.

    Both have shape (term_count,). The GVIF is infinite for exactly collinear terms.
    """
    spec, solution = fit.spec, fit.solution
    has_intercept = spec.formula.rhs.intercept
    columns = solution.kept_columns[1:] if has_intercept else solution.kept_columns
    term_indices = spec.term_index_by_column[columns]
    log_gvif = np.zeros(len(spec.terms))
    with limit_blas_threads(len(columns)):
        if has_intercept:
            r = solution.kept_r[1:, 1:]
        else:
            r = compute_r_factor(solution.r_factor.remove_shift().r[:, columns])
        inverse_r_transposed = invert_upper(r).T
        # The GVIF is the determinant of the term's block of X'X, times that of its inverse's block.
        for term_index in np.unique(term_indices):
            for matrix in (r, inverse_r_transposed):
                diagonal = compute_r_factor(matrix[:, term_indices == term_index]).diagonal()
                log_gvif[term_index] += 2 * np.log(np.abs(diagonal)).sum()
    for aliased, weights in find_linear_dependencies(fit).items():
        involved_terms = spec.term_index_by_column[[aliased, *weights]]
        involved_terms = involved_terms[involved_terms >= 0]
        is_term_aliased = spec.term_index_by_column[aliased] not in term_indices
        if len(set(involved_terms)) > 1 or is_term_aliased:
            log_gvif[involved_terms] = np.inf
    return log_gvif, np.bincount(term_indices, minlength=len(spec.terms))


def compute_gvif_per_df(log_gvif: Array, df: Array) -> Array:
    """Compute GVIF^(1/df), which is on the scale of the VIF of a single column."""
    divisors = np.maximum(df, 1)
    exponents: Array = log_gvif / divisors
    return np.exp(exponents)


def build_vif_table(fit: SupportsWald) -> Table:
    """Build the table of generalised variance inflation factors, with a row for each term."""
    log_gvif, df = compute_log_gvif(fit)
    notes = []
    with np.errstate(over="ignore"):
        columns = {"vif": np.exp(log_gvif), "df": df}
    if (df > 1).any():
        columns["vif_per_df"] = compute_gvif_per_df(log_gvif, df)
        notes.append("For a term with several columns, compare VIF^(1/Df) with the usual limits.")
    if np.isinf(log_gvif).any():
        notes.append("An infinite VIF means exact collinearity: see aliases().")
    if not fit.spec.formula.rhs.intercept:
        notes.append("With no intercept the columns are not centred, which inflates every VIF.")
    titles = {"vif": "VIF", "vif_per_df": "VIF^(1/Df)"}
    return Table(
        columns, fit.spec.formula.terms, "Variance inflation factors", notes, titles=titles
    )
