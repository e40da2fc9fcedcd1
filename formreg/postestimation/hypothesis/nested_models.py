"""The ANOVA table of nested models."""

from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise

import numpy as np

from formreg.errors import ComparisonError, check_choice
from formreg.estimators.base import get_capability, require_capability
from formreg.estimators.protocols import (
    SupportsLikelihood,
    SupportsLikelihoodRatio,
    SupportsResponses,
    SupportsWald,
)
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis import manova, term_tests
from formreg.postestimation.hypothesis.absorbed_nesting import compute_absorbed_basis
from formreg.postestimation.hypothesis.comparability import (
    compute_nested_basis,
    describe_sample_mismatch,
    refit_on_common_rows,
)
from formreg.postestimation.hypothesis.likelihood_ratio import create_likelihood_ratio_table
from formreg.postestimation.hypothesis.wald import (
    WaldStatistics,
    compute_subspace_wald_statistic,
    get_whitened_columns,
)
from formreg.tables.table import Table


def create_nested_anova_table(
    results: Sequence[SupportsWald], rows: str, labels: Sequence[str] = (), test: str | None = None
) -> Table:
    """Return the test of each model against the next smaller one.

    `rows="common"` first refits them on their shared rows. `labels` name the models, in order of
    increasing parameter count. `test` names the multivariate test for several responses.
    """
    check_choice("rows", rows, ("same", "common"))
    notes = []
    if rows == "common":
        max_row_count = max(result.nobs for result in results)
        results = refit_on_common_rows(results)
        if results[0].nobs < max_row_count:
            notes.append(f"Refitted on the {results[0].nobs:,} rows that the models share.")
    _check_comparable(results)
    results = sort_by_parameter_count(results)
    bases = [_require_nested(reduced, full) for reduced, full in pairwise(results)]
    multivariate_tests = [manova.resolve_test(result, test) for result in results]
    if all(multivariate_tests):
        return _create_manova_table(results, bases, str(multivariate_tests[0]), labels, notes)
    if any(get_capability(result, SupportsLikelihoodRatio) for result in results):
        likelihood_results = [require_capability(r, SupportsLikelihood, "anova") for r in results]
        return create_likelihood_ratio_table(likelihood_results, labels, notes)
    largest = results[-1]
    largest.check_response_scale()
    df = np.append(np.nan, np.diff([result.total_rank for result in results]))
    objectives = np.array([_get_objective(result) for result in results])
    decreases = term_tests.compute_objective_decrease(largest, objectives[:-1], objectives[1:])
    change = np.append(np.nan, np.where(df[1:] > 0, decreases, 0.0))
    if any(result.uses_wald_tests for result in results):
        wald_tests = map(_compute_wald_statistic, results[1:], bases, strict=True)
        chi_squared, denominator_df = WaldStatistics.stack_tests([(np.nan, np.nan), *wald_tests])
    else:
        chi_squared = term_tests.scale_deviance_change(change, largest.dispersion)
        denominator_df = np.full(len(results), float(largest.covariance.df))
    tests = term_tests.compute_term_tests(largest, df, chi_squared, denominator_df)
    columns = {
        "df_resid": np.array([result.df_resid for result in results]),
        term_tests.get_deviance_name(largest): np.array([result.deviance for result in results]),
        "df": df,
        "sum_sq": change,
        **tests,
    }
    names = labels or [f"Model {index + 1}" for index in range(len(results))]
    notes += term_tests.explain_blank_cells(largest, df, change, tests["p_value"])
    notes += _list_covariance_notes(results[1:], names[1:])
    legend = term_tests.format_model_legend(results, labels)
    return Table(
        term_tests.select_available_columns(largest, columns),
        labels or range(1, len(results) + 1),
        f"{term_tests.get_table_title(largest)}\n\n{legend}",
        notes,
        titles=term_tests.get_column_titles(largest),
    )


def _create_manova_table(
    results: Sequence[SupportsWald],
    bases: Sequence[Array],
    test: str,
    labels: Sequence[str],
    notes: Sequence[str],
) -> Table:
    """Return the table of the multivariate `test` between consecutive `results`."""
    multivariate = [require_capability(result, SupportsResponses, "anova") for result in results]
    legend = term_tests.format_model_legend(results, labels)
    return Table(
        manova.compute_nested_columns(multivariate, bases, test),
        labels or range(1, len(results) + 1),
        f"{term_tests.get_table_title(results[-1])}\n\n{legend}",
        [*notes, *manova.list_test_notes(test)],
        titles=manova.get_test_titles(test),
    )


def sort_by_parameter_count(results: Iterable[SupportsWald]) -> list[SupportsWald]:
    """Return `results` from the smallest model to the largest."""
    return sorted(results, key=lambda result: result.total_rank + result.extra_parameter_count)


def _get_objective(result: SupportsWald) -> float:
    """Return the deviance or, if the model estimates its own shape, -2 log L."""
    likelihood_result = get_capability(result, SupportsLikelihood)
    if likelihood_result and likelihood_result.estimates_shape:
        return -2 * likelihood_result.log_likelihood
    return result.deviance


def _list_covariance_notes(results: Sequence[SupportsWald], names: Sequence[str]) -> list[str]:
    """Return the notes on robust covariances: once if all are the same, else for each model."""
    notes_by_model = [term_tests.get_wald_notes(result) for result in results]
    if all(notes == notes_by_model[0] for notes in notes_by_model):
        return notes_by_model[0] if notes_by_model else []
    return [f"{name}: {' '.join(notes)}" for name, notes in zip(names, notes_by_model, strict=True)]


def _check_comparable(results: Sequence[SupportsWald]) -> None:
    """Raise ComparisonError unless all models share their observations and their estimator."""

    def create_error(first: SupportsWald, second: SupportsWald, reason: str) -> ComparisonError:
        formulas = f"'{first.spec.formula}' and '{second.spec.formula}'"
        return ComparisonError(f"{formulas} cannot be compared: {reason}")

    for first, second in pairwise(results):
        if reason := describe_sample_mismatch(first, second):
            if describe_sample_mismatch(first, second, ["rows"]):
                reason += " Pass rows='common' to refit them on the rows that they share."
            raise create_error(first, second, reason)
    for first, second in combinations(results, 2):
        if reason := _describe_estimator_mismatch(first, second):
            raise create_error(first, second, reason)


def _describe_estimator_mismatch(first: SupportsWald, second: SupportsWald) -> str | None:
    """Return the first difference in estimation method or response model, as a sentence."""
    if first.estimation_method != second.estimation_method:
        return (
            f"one is fitted by {first.estimation_method} and the other by "
            f"{second.estimation_method}."
        )
    one, other = first.response, second.response
    if one.name != other.name:
        return f"the family is {one.name} in one and {other.name} in the other."
    if one.fixed_theta != other.fixed_theta:
        return (
            f"one has theta={one.fixed_theta} and the other theta={other.fixed_theta}. Fit both "
            "with the same theta=."
        )
    if one.event and other.event and one.event != other.event:
        return f"the event is {one.event!r} in one and {other.event!r} in the other."
    return None


def _require_nested(reduced: SupportsWald, full: SupportsWald) -> Array:
    """Return the basis of `reduced` in the whitened coordinates of `full`, or raise."""
    has_effects = reduced.absorbed or full.absorbed
    basis = (compute_absorbed_basis if has_effects else compute_nested_basis)(reduced, full)
    if isinstance(basis, str):
        raise ComparisonError(
            f"the models are not nested: '{full.spec.formula}' cannot reproduce {basis} of "
            f"'{reduced.spec.formula}'. Set them side by side with fr.compare."
        )
    added_rank = full.total_rank - reduced.total_rank
    if has_effects and full.uses_wald_tests and added_rank != full.rank - basis.shape[1]:
        raise ComparisonError(
            f"'{reduced.spec.formula}' and '{full.spec.formula}' differ in their absorbed effects, "
            "which a Wald test cannot compare. Absorb the same factors in both, and write the "
            "factor to test as a covariate, as in y ~ x + C(year) | firm."
        )
    return basis


def _compute_wald_statistic(full: SupportsWald, reduced_basis: Array) -> tuple[float, float]:
    """Return the chi-squared statistic and its denominator df for the reduced model."""
    if not full.uses_wald_tests:
        raise ComparisonError(
            f"'{full.spec.formula}' has classical standard errors and another model has robust "
            "ones. Give them all the same vcov= or cluster=."
        )
    effects = get_whitened_columns(full, shifted=False)[:, full.spec.column_count]
    return compute_subspace_wald_statistic(full, reduced_basis, effects)
