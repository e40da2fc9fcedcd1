"""The table of diagnostic checks of a model's assumptions, each with its interpretation."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from formreg.errors import FitError, format_count, format_list
from formreg.estimators.base import get_capability, require_capability
from formreg.estimators.protocols import ScoreRows, SupportsResponses, SupportsScores, SupportsWald
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_chi2_p_value
from formreg.postestimation.diagnostics.collinearity import (
    MODERATE_VIF,
    SEVERE_VIF,
    compute_gvif_per_df,
    compute_log_gvif,
)
from formreg.postestimation.diagnostics.influence import (
    INFLUENCE_MEASURES,
    compute_influence_measures,
)
from formreg.postestimation.diagnostics.remedies import Remedies
from formreg.postestimation.diagnostics.residual_tests import (
    MAX_SHAPIRO_ROWS,
    ResidualTestResult,
    ResidualTests,
    run_outlier_test,
)
from formreg.postestimation.marginal.outcome_tables import build_by_response
from formreg.tables.number_format import format_number
from formreg.tables.table import Table

SIGNIFICANCE_LEVEL = 0.05
# Conventional cutoffs: leverage as a multiple of its mean, and Cook's distance.
_HIGH_LEVERAGE_RATIO = 3
_HIGH_COOKS_DISTANCE = 0.5
_MAX_LISTED_ROWS = 5
_ORDER_DEPENDENT_CHECKS = ("durbin_watson", "breusch_godfrey")


class _Check(NamedTuple):
    """One row of the table. `p_value` is NaN for a check that is not a hypothesis test."""

    name: str
    statistic: float
    p_value: float
    finding: str


def build_check_table(fit: SupportsWald) -> Table:
    """Build the table of residual tests, collinearity and leverage for each response of `fit`."""
    has_other_responses = get_capability(fit, SupportsResponses) is not None
    return build_by_response(
        fit,
        lambda response_fit: _build_response_table(
            require_capability(response_fit, SupportsScores, "check"), has_other_responses
        ),
    )


def _build_response_table(fit: SupportsScores, has_other_responses: bool) -> Table:
    """Build the table for `fit`, which is part of a larger model if `has_other_responses`."""
    if fit.df_resid < 2:
        raise FitError(f"check() requires df_resid >= 2, but the model has {fit.df_resid}.")
    if fit.solution.is_perfect:
        raise FitError("check() requires nonzero residuals, but the fit is perfect.")
    rows = fit.bind_rows_in_memory("checking the residuals")
    tests, remedies = ResidualTests(rows), Remedies(rows, has_other_responses)
    checks = [
        *(
            _run_glm_checks(rows, tests, remedies)
            if fit.response.has_family
            else _run_linear_checks(fit, tests, remedies)
        ),
        *_run_design_checks(rows, remedies),
    ]
    if _is_sorted_by_response(rows):
        checks = list(map(_remove_order_dependent_finding, checks))
    names, statistics, p_values, findings = zip(*checks, strict=True)
    notes = [
        f"Findings use the {SIGNIFICANCE_LEVEL:.0%} significance level. Autocorrelation tests use "
        "the data's row order.",
        "Rows are identified by the data's index. In a file, the first data row is 0.",
    ]
    if fit.absorbed:
        notes[0] = (
            f"Findings use the {SIGNIFICANCE_LEVEL:.0%} significance level. Autocorrelation is not "
            "tested, because absorbing effects makes the residuals of a level correlated."
        )
    if not fit.has_leverages:
        notes.append("Outliers and leverages are not checked: there are too many absorbed effects.")
    if fit.nobs > MAX_SHAPIRO_ROWS:
        notes.append(
            "With this many rows a negligible deviation can be significant: see the plots."
        )
    return Table(
        {"statistic": statistics, "p_value": p_values, "finding": findings},
        list(names),
        f"Checks of {fit.spec.formula}",
        notes,
        titles={"statistic": "Statistic", "p_value": "p-value", "finding": "Finding"},
        show_stars=False,
    )


def _run_design_checks(rows: ScoreRows, remedies: Remedies) -> list[_Check]:
    """Return the checks of collinearity and, if leverages are affordable, of influential rows."""
    fit = rows.result
    if not fit.has_leverages:
        return [_check_collinearity(fit, remedies)]
    measures = dict(zip(INFLUENCE_MEASURES, compute_influence_measures(fit), strict=True))
    return [
        _check_outliers(rows, measures["studentized"], remedies),
        _check_collinearity(fit, remedies),
        _check_leverage(rows, measures["leverage"], measures["cooks_d"]),
    ]


def _is_sorted_by_response(rows: ScoreRows) -> bool:
    """Return whether the response is monotonic over `rows`."""
    y = rows.result.get_observations(rows.frame).y[rows.frame.get_row_indexer()]
    differences = np.diff(y)
    return bool((differences >= 0).all() or (differences <= 0).all())


def _remove_order_dependent_finding(check: _Check) -> _Check:
    """Return `check`, without a conclusion if it depends on the order of the rows."""
    if check.name in _ORDER_DEPENDENT_CHECKS:
        return check._replace(
            finding="No conclusion: the rows are sorted by the response, which biases this test."
        )
    return check


def _describe_test(
    name: str, result: ResidualTestResult, *, if_not_significant: str, if_significant: str
) -> _Check:
    """Return the table row for `result`, with the finding that its p-value selects."""
    if math.isnan(result.p_value):
        finding = "This test is undefined for this model."
    elif result.p_value < SIGNIFICANCE_LEVEL:
        finding = if_significant
    else:
        finding = if_not_significant
    return _Check(name, result.statistic, result.p_value, finding)


def _run_linear_checks(
    fit: SupportsScores, tests: ResidualTests, remedies: Remedies
) -> Iterator[_Check]:
    """Yield the checks of variance, autocorrelation, normality and linearity for least squares."""
    remedy = remedies.advise_on_variance()
    yield _describe_test(
        "breusch_pagan",
        tests.run_breusch_pagan(),
        if_not_significant="No evidence of unequal variance.",
        if_significant=f"The errors have unequal variance. {remedy}",
    )
    variables = fit.spec.formula.variables
    if variables and all(variable.key in fit.spec.factors for variable in variables):
        yield _describe_test(
            "levene",
            tests.run_levene(),
            if_not_significant="No evidence that the variance differs between cells.",
            if_significant=f"The variance differs between cells. {remedy}",
        )
    if not fit.absorbed:
        yield _describe_test(
            "durbin_watson",
            tests.run_durbin_watson(),
            if_not_significant="No evidence of positive autocorrelation.",
            if_significant="The errors are positively autocorrelated (2 means no autocorrelation). "
            f"{remedies.advise_on_autocorrelation()}",
        )
        yield _check_autocorrelation(tests, remedies)
    sample_note = ""
    if fit.nobs > MAX_SHAPIRO_ROWS:
        sample_note = f" (Tested on {MAX_SHAPIRO_ROWS:,} evenly spaced rows.)"
    yield _describe_test(
        "shapiro_wilk",
        tests.run_shapiro_wilk(),
        if_not_significant=f"No evidence of non-normal errors.{sample_note}",
        if_significant="The errors are not normal, which matters most for prediction intervals "
        f"and small samples. {remedies.advise_on_normality()}{sample_note}",
    )
    yield _check_linearity(tests, remedies)


def _run_glm_checks(rows: ScoreRows, tests: ResidualTests, remedies: Remedies) -> Iterator[_Check]:
    """Yield the checks of dispersion, autocorrelation and linearity for a GLM."""
    yield _check_overdispersion(rows, remedies)
    if not rows.result.absorbed:
        yield _check_autocorrelation(tests, remedies)
    yield _check_linearity(tests, remedies)


def _check_autocorrelation(tests: ResidualTests, remedies: Remedies) -> _Check:
    """Return the Breusch-Godfrey check."""
    return _describe_test(
        "breusch_godfrey",
        tests.run_breusch_godfrey(),
        if_not_significant="No evidence of correlation between consecutive errors.",
        if_significant="Consecutive errors are correlated, which invalidates classical standard "
        f"errors. {remedies.advise_on_autocorrelation()}",
    )


def _check_linearity(tests: ResidualTests, remedies: Remedies) -> _Check:
    """Return the check for nonlinearity by Ramsey's RESET."""
    return _describe_test(
        "reset",
        tests.run_ramsey_reset(),
        if_not_significant="No evidence of unmodelled nonlinearity.",
        if_significant="The residuals depend nonlinearly on the fitted values. "
        f"{remedies.advise_on_linearity()}",
    )


def _check_overdispersion(rows: ScoreRows, remedies: Remedies) -> _Check:
    """Return the check of a GLM's Pearson chi-squared against its residual degrees of freedom."""
    name, fit = "overdispersion", rows.result
    response = fit.response
    assert response is not None
    dispersion = fit.solution.rss / fit.df_resid
    if fit.estimates_dispersion:
        finding = "The dispersion is estimated, and the standard errors account for it."
        return _Check(name, dispersion, math.nan, finding)
    if response.family.base_name == "binomial" and _has_binary_response(rows):
        return _Check(name, dispersion, math.nan, "A 0/1 response cannot show overdispersion.")
    return _describe_test(
        name,
        ResidualTestResult(dispersion, float(compute_chi2_p_value(fit.solution.rss, fit.df_resid))),
        if_not_significant="No evidence of overdispersion.",
        if_significant=f"The variance is {dispersion:.3g} times what the family implies, which "
        f"makes classical standard errors too small. {remedies.advise_on_dispersion()}",
    )


def _has_binary_response(rows: ScoreRows) -> bool:
    """Return whether each of `rows` is a single trial with the response 0 or 1."""
    observations = rows.result.get_observations(rows.frame)
    row_indexer = rows.frame.get_row_indexer()
    if observations.trials is not None and observations.trials[row_indexer].max() > 1:
        return False
    return bool(np.isin(observations.y[row_indexer], (0, 1)).all())


def _check_outliers(rows: ScoreRows, studentized: Array, remedies: Remedies) -> _Check:
    """Return the Bonferroni check of the largest of the `studentized` residuals."""
    fit = rows.result
    df = fit.df_resid - 1 if fit.estimates_dispersion else math.inf
    index, result = run_outlier_test(studentized, df)
    return _describe_test(
        "outlier",
        result,
        if_not_significant="No studentised residual is significantly large.",
        if_significant=f"Row {_format_row_labels(rows, [index])} is an outlier. "
        f"{remedies.advise_on_outliers()}",
    )


def _check_collinearity(fit: SupportsScores, remedies: Remedies) -> _Check:
    """Return the check of the largest GVIF^(1/df) among the terms of `fit`."""
    vifs = compute_gvif_per_df(*compute_log_gvif(fit))
    max_vif = float(vifs.max(initial=1.0))
    if max_vif <= MODERATE_VIF:
        return _Check("collinearity", max_vif, math.nan, f"No VIF is over {MODERATE_VIF}.")
    severity, limit = ("Severe", SEVERE_VIF) if max_vif > SEVERE_VIF else ("Moderate", MODERATE_VIF)
    terms = [term for term, vif in zip(fit.spec.terms, vifs, strict=True) if vif > limit]
    if any(len(term.variables) > 1 or term.label.startswith("I(") for term in terms):
        remedy = (
            "Interactions and powers cause some of this, harmlessly; center() for covariates and "
            "C(..., contr.sum) for factors remove it."
        )
    else:
        remedy = remedies.advise_on_collinearity()
    term_labels = format_list(term.label for term in terms)
    finding = f"{severity} collinearity (VIF over {limit}) in {term_labels}. {remedy}"
    return _Check("collinearity", max_vif, math.nan, finding)


def _check_leverage(rows: ScoreRows, leverage: Array, cooks_distances: Array) -> _Check:
    """Return the check that lists the rows with high `leverage` or high `cooks_distances`."""
    leverage_cutoff = _HIGH_LEVERAGE_RATIO * rows.result.total_rank / len(leverage)
    high_rows = np.flatnonzero((leverage > leverage_cutoff) | (leverage == 1))
    influential_rows = np.flatnonzero(cooks_distances > _HIGH_COOKS_DISTANCE)
    finding = f"No row has over {_HIGH_LEVERAGE_RATIO} times the mean leverage."
    if high_rows.size:
        high_rows = high_rows[np.argsort(-leverage[high_rows])]
        finding = (
            f"High leverage (over {_HIGH_LEVERAGE_RATIO} times the mean) in "
            f"{format_count(high_rows.size, 'row')}: {_format_row_labels(rows, high_rows)}."
        )
    if (leverage == 1).any():
        finding += " A row with leverage 1 determines a coefficient by itself."
    if influential_rows.size:
        influential_rows = influential_rows[np.argsort(-cooks_distances[influential_rows])]
        max_distance = format_number(cooks_distances[influential_rows[0]], 3)
        finding += (
            f" Cook's distance reaches {max_distance}: compare a fit without "
            f"row{'s' * (influential_rows.size > 1)} "
            f"{_format_row_labels(rows, influential_rows)}, by update(subset=...)."
        )
    elif high_rows.size:
        finding += f" No Cook's distance is over {_HIGH_COOKS_DISTANCE}."
    if high_rows.size or influential_rows.size:
        finding += " See influence()."
    return _Check("leverage", float(leverage.max()), math.nan, finding)


def _format_row_labels(rows: ScoreRows, indices: Array | list[int]) -> str:
    """Format the data's index labels for the first few of the row `indices`."""
    # One more label than is shown makes format_list append an ellipsis.
    labels = rows.frame.index.take(indices[: _MAX_LISTED_ROWS + 1]).tolist()
    return format_list(labels, _MAX_LISTED_ROWS)
