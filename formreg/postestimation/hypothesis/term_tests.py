"""Tests of whole terms, and the table layout that anova, drop1, add1 and step share."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from formreg.estimators.base import get_capability
from formreg.estimators.protocols import (
    SupportsLikelihood,
    SupportsLikelihoodRatio,
    SupportsLoss,
    SupportsResponses,
    SupportsSumsOfSquares,
    SupportsTermTable,
    SupportsWald,
)
from formreg.estimators.submodels import SubmodelStatistics
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_f_p_value
from formreg.postestimation.hypothesis.manova import get_test_titles

# An iterative fit's objective is accurate to this fraction of its size.
_OBJECTIVE_TOLERANCE = 1e-6
# The columns that only a result with a likelihood can fill.
_DEVIANCE_COLUMNS = frozenset({"sum_sq", "mean_sq", "rss", "deviance", "aic"})


def compute_term_tests(
    result: SupportsWald, df: Array, chi_squared: Array, denominator_df: Array | float
) -> dict[str, Array]:
    """Return the "statistic" and "p_value" columns for terms with `df` degrees of freedom.

    `chi_squared` holds Wald statistics, or decreases in deviance divided by the dispersion. They
    become F statistics unless the dispersion is known. If the denominator df of Wald tests differ
    between terms, there is also a "den_df" column. Several responses multiply the "num_df".
    """
    if multivariate := get_capability(result, SupportsResponses):
        num_df = df * multivariate.equation_count
        return {"num_df": num_df, **compute_test_columns(num_df, chi_squared, denominator_df, True)}
    columns = compute_test_columns(df, chi_squared, denominator_df, not uses_chi_squared(result))
    if result.uses_wald_tests and result.covariance.has_variable_df:
        return {"den_df": np.asarray(denominator_df), **columns}
    return columns


def compute_test_columns(
    df: Array, chi_squared: Array, denominator_df: Array | float, is_f_test: bool
) -> dict[str, Array]:
    """Return the "statistic" and "p_value" columns. If `is_f_test`, the statistic is F."""
    with np.errstate(divide="ignore", invalid="ignore"):
        f_statistics = np.maximum(np.where(df > 0, chi_squared, np.nan), 0.0) / df
    p_values = [compute_f_p_value(*test) for test in np.broadcast(f_statistics, df, denominator_df)]
    return {
        "statistic": f_statistics if is_f_test else f_statistics * df,
        "p_value": np.array(p_values, dtype=float),
    }


def scale_deviance_change(change: Array, dispersion: Array | float) -> Array:
    """Return the likelihood-ratio statistics `change / dispersion`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(change / dispersion)


def get_objective(result: SupportsWald, statistics: SubmodelStatistics) -> Array:
    """Return the deviances or, if each submodel estimates its own shape, -2 log L."""
    likelihood_result = get_capability(result, SupportsLikelihood)
    if likelihood_result and likelihood_result.estimates_shape:
        return -2 * statistics.log_likelihood
    return statistics.deviance


def compute_objective_decrease(
    result: SupportsWald, reduced_objective: Array, full_objective: Array
) -> Array:
    """Return `reduced_objective - full_objective`, clipped at 0.

    Return NaN where the full model's objective is higher beyond the tolerance, which indicates a
    local optimum. A least-squares fit has none.
    """
    decrease = np.asarray(np.maximum(reduced_objective - full_objective, 0.0))
    if get_capability(result, SupportsSumsOfSquares):
        return decrease
    tolerance = _OBJECTIVE_TOLERANCE * (np.abs(full_objective) + result.dispersion)
    return np.where(full_objective > reduced_objective + tolerance, np.nan, decrease)


def uses_chi_squared(result: SupportsWald) -> bool:
    """Return whether the tests are chi-squared tests, as for a known dispersion."""
    return bool(get_capability(result, SupportsLikelihoodRatio)) or math.isinf(result.covariance.df)


def uses_contrast_table(result: SupportsWald) -> bool:
    """Return whether the ANOVA table has Wald tests alone, although `result` has a likelihood."""
    return bool(
        get_capability(result, SupportsLikelihoodRatio) or get_capability(result, SupportsLoss)
    )


def select_available_columns[Column](
    result: SupportsWald, columns: Mapping[str, Column]
) -> dict[str, Column]:
    """Return `columns`, without those that need a likelihood if `result` has none."""
    if get_capability(result, SupportsResponses):
        # Sums of squares of different responses have no common unit.
        omitted = _DEVIANCE_COLUMNS - {"aic"}
        return {name: column for name, column in columns.items() if name not in omitted}
    if get_capability(result, SupportsLikelihood):
        return dict(columns)
    return {name: column for name, column in columns.items() if name not in _DEVIANCE_COLUMNS}


def get_column_titles(result: SupportsWald) -> dict[str, str | None]:
    """Return R's printed title for each column; None hides the column."""
    is_chi_squared = uses_chi_squared(result)
    titles: dict[str, str | None] = {
        "statistic": "Chisq" if is_chi_squared else "F value",
        "p_value": "Pr(>Chi)" if is_chi_squared else "Pr(>F)",
        "num_df": "Num. Df",
        "den_df": "Den. Df",
        "partial_eta_sq": "Partial eta^2",
        "partial_omega_sq": "Partial omega^2",
    }
    if get_capability(result, SupportsLikelihoodRatio):
        titles |= {"sum_sq": None, "deviance": "-2 logLik"}
    elif loss_result := get_capability(result, SupportsLoss):
        titles |= {"sum_sq": None, "deviance": loss_result.loss_title}
    elif result.response.has_family:
        titles |= {"sum_sq": "Deviance", "mean_sq": None, "deviance": "Resid. Dev"}
    elif get_capability(result, SupportsResponses) and not result.uses_wald_tests:
        titles |= get_test_titles("wilks")
    if result.covariance.has_variable_df:
        # No test uses the total residual df.
        titles["df_resid"] = None
    return titles


def get_deviance_name(result: SupportsWald) -> str:
    """Return the name of the column that holds the residual deviance."""
    return "rss" if get_capability(result, SupportsSumsOfSquares) else "deviance"


def get_table_title(result: SupportsWald) -> str:
    """Return the first line of an ANOVA table's heading."""
    if get_capability(result, SupportsResponses):
        return (
            "Wald Tests of Terms"
            if result.uses_wald_tests
            else "Multivariate Analysis of Variance Table"
        )
    if get_capability(result, SupportsTermTable):
        return "Analysis of Variance Table"
    if uses_contrast_table(result) or not get_capability(result, SupportsLikelihood):
        return "Wald Tests of Terms"
    return f"Analysis of {'Deviance' if result.response.has_family else 'Variance'} Table"


def get_wald_notes(result: SupportsWald) -> list[str]:
    """Return the notes that describe a robust or undefined covariance, if the tests use one."""
    if get_capability(result, SupportsLoss) and math.isnan(result.covariance.scale):
        return ["Wald tests are blank, because the model has no standard errors."]
    if result.robust_covariance is None:
        return []
    covariance = result.covariance
    return [f"Wald tests, with standard errors {covariance.description}.", *covariance.repair_notes]


def get_refit_notes(result: SupportsWald) -> list[str]:
    """Return a note that submodels are fitted by maximum likelihood, if `result` is not."""
    return ["Models are compared by maximum likelihood, not REML."] if result.is_restricted else []


def format_model_legend(results: Sequence[SupportsWald], labels: Sequence[str]) -> str:
    """Return a line with each model's formula, after its label or else its number."""
    names = labels or [f"Model {index + 1}" for index in range(len(results))]
    pairs = zip(names, results, strict=True)
    return "\n".join(f"{name}: {_describe_model(result)}" for name, result in pairs)


def _describe_model(result: SupportsWald) -> str:
    """Return the formula, and any structure of the errors that it does not show."""
    ratio_result = get_capability(result, SupportsLikelihoodRatio)
    errors = ratio_result.error_description if ratio_result else ""
    return f"{result.spec.formula}; errors {errors}" if errors else str(result.spec.formula)


def explain_blank_cells(
    result: SupportsWald, df: Array, changes: Array, p_values: Array
) -> list[str]:
    """Return a note for each reason why a term with `df > 0` has no deviance or no test."""
    notes = []
    if get_capability(result, SupportsLikelihood) and np.isnan(changes[df > 0]).any():
        notes.append(
            "Where the deviance is blank, one of the two models cannot be fitted with this link, "
            "or reached only a local optimum."
        )
    if result.robust_covariance and np.isnan(p_values[df > 0]).any():
        if result.is_on_boundary:
            notes.append(
                "Wald tests are blank, because the fit is on the boundary of the mean's range."
            )
        else:
            notes.append(
                "Where the test is blank, the robust covariance cannot test the whole term, as "
                "when it has more columns than the clusters allow."
            )
    return notes
