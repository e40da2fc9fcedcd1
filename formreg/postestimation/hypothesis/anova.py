"""The ANOVA table of one model, of type 1, 2 or 3."""

from typing import NamedTuple

import numpy as np

from formreg.data.values import Contrast
from formreg.design.spec import DesignSpec
from formreg.errors import FitError, check_choice, format_list
from formreg.estimators.base import get_capability, require_capability
from formreg.estimators.protocols import (
    SupportsResponses,
    SupportsSumsOfSquares,
    SupportsTermTable,
    SupportsWald,
)
from formreg.estimators.submodels import remove_indices
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis import manova, term_tests
from formreg.postestimation.hypothesis.contrast_anova import compute_contrast_tests, uses_f_tests
from formreg.postestimation.hypothesis.recoding import transfer_covariance
from formreg.postestimation.hypothesis.wald import (
    compute_sequential_wald_statistics,
    compute_submodel_wald_statistics,
)
from formreg.tables.table import Table

_DESCRIPTION_BY_TYPE = {
    1: "each term after those above it",
    2: "each term after all that do not contain it",
    3: "each term after all others",
}


class _TermChanges(NamedTuple):
    """For each term: its df, its decrease in deviance, and any Wald statistic."""

    df: Array
    deviance_decrease: Array
    wald_statistics: Array | None


def create_anova_table(result: SupportsWald, anova_type: int, test: str | None = None) -> Table:
    """Return the table with a test of each term of `result`, and a row for the residuals.

    `test` names the multivariate test for several responses.
    """
    check_choice("type", anova_type, _DESCRIPTION_BY_TYPE)
    test = manova.resolve_test(result, test)
    result, notes = result.keep_shape_fixed(), term_tests.get_wald_notes(result)
    if anova_type == 3:
        notes += _list_type3_notes(result)
        result = _refit_with_sum_coding(result)
    if test is not None:
        return _create_manova_table(result, anova_type, test, notes)
    if table_result := get_capability(result, SupportsTermTable):
        return table_result.build_term_table(anova_type, _format_heading(result, anova_type), notes)
    if term_tests.uses_contrast_table(result):
        return _create_contrast_table(result, anova_type, notes)
    if anova_type == 1:
        df, change, chi_squared = _compute_sequential_changes(result)
    else:
        df, change, chi_squared = _compute_marginal_changes(result, anova_type)
    change = np.where(df > 0, change, 0.0)
    if chi_squared is None:
        chi_squared = term_tests.scale_deviance_change(change, result.dispersion)
    tests = term_tests.compute_term_tests(result, df, chi_squared, result.covariance.df)
    notes += term_tests.explain_blank_cells(result, df, change, tests["p_value"])
    notes += _list_aliased_term_notes(result, df)
    if result.absorbed:
        # A Wald test needs coefficients, so it cannot compare models by their absorbed effects.
        remedy = (
            "write them as covariates, with C()"
            if result.uses_wald_tests
            else "give fr.anova a model without them"
        )
        notes.append(
            f"Every term is tested after the effects of {' and '.join(result.absorbed.labels)}. "
            f"To test those, {remedy}."
        )
    all_df, sums = np.append(df, result.df_resid), np.append(change, result.deviance)
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "df": all_df,
            "sum_sq": sums,
            "mean_sq": np.where(all_df > 0, sums / all_df, np.nan),
            **{name: np.append(values, np.nan) for name, values in tests.items()},
        }
        if anova_type > 1 and get_capability(result, SupportsSumsOfSquares):
            columns |= _compute_effect_sizes(result, df, change)
    return Table(
        term_tests.select_available_columns(result, columns),
        [*result.spec.formula.terms, "Residuals"],
        _format_heading(result, anova_type),
        notes,
        titles=term_tests.get_column_titles(result),
    )


def _compute_effect_sizes(result: SupportsWald, df: Array, sums: Array) -> dict[str, Array]:
    """Return partial eta² and omega² for the terms' `sums` of squares, then NaN for residuals."""
    sums = np.where(df > 0, sums, np.nan)
    variance = result.dispersion
    omega_squared = (sums - df * variance) / (sums + (result.nobs - df) * variance)
    return {
        "partial_eta_sq": np.append(sums / (sums + result.deviance), np.nan),
        # The estimate is negative where F < 1, but the parameter cannot be.
        "partial_omega_sq": np.append(np.maximum(omega_squared, 0.0), np.nan),
    }


def _format_heading(result: SupportsWald, anova_type: int) -> str:
    """Return the table's title, its type, and the response."""
    response = result.spec.formula.response
    return (
        f"{term_tests.get_table_title(result)} "
        f"(type {anova_type}: {_DESCRIPTION_BY_TYPE[anova_type]})\n\n"
        f"Response: {response.label if response else ''}"
    )


def _list_aliased_term_notes(result: SupportsWald, df: Array) -> list[str]:
    """Return a note that names the terms with `df` of 0, if there are any."""
    labels = [result.spec.formula.terms[index] for index in np.flatnonzero(df == 0)]
    return (
        [f"Aliased with other terms, and so not tested: {format_list(labels)}."] if labels else []
    )


def _create_manova_table(
    result: SupportsWald, anova_type: int, test: str, notes: list[str]
) -> Table:
    """Return the table of the multivariate `test` of each term."""
    multivariate = require_capability(result, SupportsResponses, "anova(test=)")
    columns = manova.compute_term_columns(multivariate, anova_type, test)
    return Table(
        columns,
        [*result.spec.formula.terms, "Residuals"],
        _format_heading(result, anova_type),
        [
            *notes,
            *_list_aliased_term_notes(result, columns["df"][:-1]),
            *manova.list_test_notes(test),
        ],
        titles=manova.get_test_titles(test),
    )


def _create_contrast_table(result: SupportsWald, anova_type: int, notes: list[str]) -> Table:
    """Return the table of Wald tests, in which each term may have its own denominator df."""
    columns = compute_contrast_tests(result, anova_type)
    titles: dict[str, str | None] = {"statistic": "Chisq", "p_value": "Pr(>Chi)", "den_df": None}
    if uses_f_tests(result):
        titles = {"statistic": "F value", "p_value": "Pr(>F)", "den_df": "Den. Df"}
    return Table(
        columns,
        result.spec.formula.terms,
        _format_heading(result, anova_type),
        [*notes, *_list_aliased_term_notes(result, columns["df"]), *result.covariance.notes],
        titles=titles,
    )


def _compute_sequential_changes(result: SupportsWald) -> _TermChanges:
    """Return the change from adding each term to those before it."""
    spec = result.spec
    column_counts = np.searchsorted(spec.term_index_by_column, np.arange(len(spec.terms) + 1))
    evaluator = result.create_submodel_evaluator(spec, result.sample)
    statistics = evaluator.evaluate_sequence(range(spec.column_count), column_counts.tolist())
    objectives = term_tests.get_objective(result, statistics)
    wald_statistics = None
    if result.uses_wald_tests:
        wald_statistics = compute_sequential_wald_statistics(
            result, statistics.rank - result.absorbed_rank
        )
    decreases = term_tests.compute_objective_decrease(result, objectives[:-1], objectives[1:])
    return _TermChanges(np.diff(statistics.rank), decreases, wald_statistics)


def _compute_marginal_changes(result: SupportsWald, anova_type: int) -> _TermChanges:
    """Return the change from dropping each term; for type 2, after the terms that contain it."""
    spec = result.spec
    evaluator = result.create_submodel_evaluator(spec, result.sample)
    columns_by_term: list[list[int]] = [[] for _ in spec.terms]
    for coded_term, columns in zip(spec.coded_terms, spec.column_ranges, strict=True):
        if coded_term.term_index >= 0:
            columns_by_term[coded_term.term_index].extend(columns)
    term_count = len(spec.terms)
    df, change, wald = np.zeros(term_count, dtype=int), np.zeros(term_count), np.zeros(term_count)
    for containing_terms, term_indices in _group_by_containing_terms(spec, anova_type).items():
        excluded = [column for index in containing_terms for column in columns_by_term[index]]
        base = remove_indices(range(spec.column_count), excluded)
        drops = [columns_by_term[index] for index in term_indices]
        statistics = evaluator.evaluate_neighbors(base, drops, [])
        df[term_indices] = statistics.rank[0] - statistics.rank[1:]
        objectives = term_tests.get_objective(result, statistics)
        change[term_indices] = term_tests.compute_objective_decrease(
            result, objectives[1:], objectives[0]
        )
        if result.uses_wald_tests:
            models = [base, *(remove_indices(base, drop) for drop in drops)]
            against_full_model = compute_submodel_wald_statistics(result, models).chi_squared
            wald[term_indices] = against_full_model[1:] - against_full_model[0]
    return _TermChanges(df, change, wald if result.uses_wald_tests else None)


def _group_by_containing_terms(
    spec: DesignSpec, anova_type: int
) -> dict[tuple[int, ...], list[int]]:
    """Map the terms that a test excludes to the terms that are tested without them, by index."""
    interactions = [(index, term) for index, term in enumerate(spec.terms) if len(term.key) > 1]
    groups: dict[tuple[int, ...], list[int]] = {}
    for term_index, term in enumerate(spec.terms):
        containing = [index for index, other in interactions if term.key < other.key]
        groups.setdefault(tuple(containing) if anova_type == 2 else (), []).append(term_index)
    return groups


def _find_interacting_variables(spec: DesignSpec) -> dict[str, str]:
    """Return the label of each variable that is part of an interaction, by key."""
    interactions = (term for term in spec.terms if len(term.variables) > 1)
    return {variable.key: variable.label for term in interactions for variable in term.variables}


def _refit_with_sum_coding(result: SupportsWald) -> SupportsWald:
    """Return `result` with sum-to-zero contrasts, wherever the coding affects a type 3 test."""
    spec = result.spec
    if result.solution.rank < spec.column_count:
        aliased = format_list(spec.column_names[index] for index in result.solution.aliased_columns)
        raise FitError(
            f"type 3 tests are undefined with empty cells or aliased columns ({aliased}). "
            "Use type=2."
        )
    if not spec.factors or (spec.formula.rhs.intercept and not _find_interacting_variables(spec)):
        return result
    sample = result.require_sample("a type 3 table")
    recoded = result.refit(spec.replace_contrasts(Contrast("sum")), sample)
    return transfer_covariance(result, recoded)


def _list_type3_notes(result: SupportsWald) -> list[str]:
    """Return the notes on the coding and the origin at which type 3 tests are made."""
    spec = result.spec
    notes = ["Factors are tested with sum-to-zero coding."] if spec.factors else []
    interacting = _find_interacting_variables(spec)
    if covariates := [label for key, label in interacting.items() if key not in spec.factors]:
        notes.append(
            f"Terms that interact with a covariate ({', '.join(covariates)}) are tested where it "
            "is zero. Centre it if zero has no meaning."
        )
    return notes
