"""The table of tests that an ordinal model's slopes are the same at every threshold."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from formreg.estimators.protocols.common_slopes import SlopeTest, SupportsCommonSlopes
from formreg.formula.formula import Formula
from formreg.numerics.distributions import compute_chi2_p_value
from formreg.postestimation.diagnostics.checks import SIGNIFICANCE_LEVEL
from formreg.postestimation.diagnostics.remedies import format_fit_arguments
from formreg.tables.table import Table


def build_proportional_odds_table(fit: SupportsCommonSlopes) -> Table:
    """Build the table with a test of all terms together, and then of each term with its margins."""
    spec = fit.spec
    names, subjects = ["proportional_odds"], ["the terms"]
    column_sets = [list(range(1, spec.column_count))]
    for term in spec.terms if len(spec.terms) > 1 else ():
        indices = [index for index, other in enumerate(spec.terms) if other.key <= term.key]
        column_sets.append(np.flatnonzero(np.isin(spec.term_index_by_column, indices)).tolist())
        names.append(f"proportional_odds[{term.label}]")
        subjects.append(term.label)
    tests = fit.test_common_slopes(column_sets)
    p_values = [
        compute_chi2_p_value(test.statistic, test.df) if test.df else math.nan for test in tests
    ]
    describe_finding = partial(_describe_finding, advice=_advise_on_slopes(spec.formula))
    findings = list(map(describe_finding, subjects, tests, p_values, strict=True))
    return Table(
        {
            "statistic": [test.statistic if test.df else math.nan for test in tests],
            "p_value": p_values,
            "df": [test.df for test in tests],
            "finding": findings,
        },
        names,
        f"Checks of {spec.formula}",
        [
            "Likelihood-ratio tests against separate slopes at each threshold. Findings use the "
            f"{SIGNIFICANCE_LEVEL:.0%} significance level."
        ],
        titles={"statistic": "Statistic", "p_value": "p-value", "df": "Df", "finding": "Finding"},
        show_stars=False,
    )


def _advise_on_slopes(formula: Formula) -> str:
    """Return the advice on slopes that differ between the thresholds of a model of `formula`."""
    arguments = "..."
    if formula.rhs.offsets:
        # multinom accepts no offset for 3 or more levels.
        rhs = replace(formula.rhs, offsets=())
        arguments = format_fit_arguments(Formula.from_parts(formula.response, rhs))
    return f"Try update(link=...), or fr.multinom({arguments}) for separate slopes."


def _describe_finding(subject: str, test: SlopeTest, p_value: float, advice: str) -> str:
    """Return the conclusion of `test` about the slopes of `subject`, and `advice` if it rejects."""
    if not test.df:
        return "Nothing to test: that needs 3 or more levels, and a term that is not aliased."
    if math.isnan(p_value):
        return "This test is undefined: the fit with separate slopes did not converge."
    if not test.has_maximum:
        return "No conclusion: some levels have too few rows for separate slopes."
    if p_value < SIGNIFICANCE_LEVEL:
        return f"The slopes of {subject} differ between thresholds. {advice}"
    return f"No evidence that the slopes of {subject} differ between thresholds."
