"""The table of checks of a model with instruments."""

import math
from dataclasses import replace

import numpy as np

from formreg.estimators.protocols.instruments import (
    MIN_STRONG_F,
    InstrumentTest,
    SupportsInstruments,
)
from formreg.formula.formula import Formula
from formreg.formula.terms import Term
from formreg.postestimation.diagnostics.checks import SIGNIFICANCE_LEVEL
from formreg.postestimation.diagnostics.remedies import format_fit_arguments
from formreg.tables.table import Table

_UNDEFINED_FINDING = "This test is undefined for this model."
_COLUMN_TITLES = {
    "statistic": "Statistic",
    "den_df": "Den. Df",
    "p_value": "p-value",
    "finding": "Finding",
}


def build_instrument_check_table(fit: SupportsInstruments) -> Table:
    """Build the table of the weak-instrument, Wu-Hausman and Sargan tests of `fit`."""
    stage_tests, wu_hausman, sargan, corrected_sargan = fit.diagnostics
    formula = fit.spec.formula
    notes = [
        f"Findings use the {SIGNIFICANCE_LEVEL:.0%} significance level. The F tests use the "
        "model's covariance. Sargan's chi-squared test assumes independent errors of equal "
        "variance.",
        *fit.covariance.notes,
    ]
    weakest = min(
        stage_tests.values(),
        key=lambda test: np.nan_to_num(test.statistic, nan=-1.0),
        default=InstrumentTest(math.nan, 0, math.nan, math.nan),
    )
    rows = {"weak_instruments": (weakest, _describe_strength(weakest, formula))}
    if len(stage_tests) > 1:
        for name, test in stage_tests.items():
            rows[f"weak_instruments ({name})"] = test, _describe_strength(test, formula)
        notes.append(
            "weak_instruments is the smallest first-stage F. Each can be large while the "
            "instruments barely distinguish the endogenous columns."
        )
    rows["wu_hausman"] = wu_hausman, _describe_endogeneity(wu_hausman, formula)
    rows["sargan"] = sargan, _describe_overidentification(corrected_sargan or sargan)
    if corrected_sargan:
        notes.append(
            f"Sargan's n R² is inflated by the {fit.absorbed_rank:,} absorbed effects, so its "
            f"finding subtracts them from n. {corrected_sargan.format_line('Corrected')}."
        )
    tests, findings = zip(*rows.values(), strict=True)
    columns = dict(zip(InstrumentTest._fields, zip(*tests, strict=True), strict=True))
    return Table(
        {**columns, "finding": findings},
        list(rows),
        f"Checks of {formula}",
        notes,
        titles=dict(_COLUMN_TITLES),
        show_stars=False,
    )


def _format_least_squares_call(formula: Formula, terms: tuple[Term, ...]) -> str:
    """Return the call that fits the covariates of `formula` and `terms` without instruments."""
    terms = (*formula.rhs.exogenous_terms, *terms)
    rhs = replace(formula.rhs, terms=terms, declared_endogenous=(), declared_instruments=())
    return f"fr.lm({format_fit_arguments(Formula.from_parts(formula.response, rhs))})"


def _describe_strength(test: InstrumentTest, formula: Formula) -> str:
    """Return the finding of a first stage's F `test`."""
    if math.isnan(test.statistic):
        return _UNDEFINED_FINDING
    if test.statistic >= MIN_STRONG_F:
        return f"The first-stage F is at least {MIN_STRONG_F}, the usual minimum."
    call = _format_least_squares_call(formula, formula.instrument_terms)
    return (
        f"The instruments are weak (F below {MIN_STRONG_F}): the estimates are biased towards "
        "least squares, and their tests are unreliable. See first_stages. For a valid test of no "
        f"effect, test the instruments jointly in {call}."
    )


def _describe_endogeneity(test: InstrumentTest, formula: Formula) -> str:
    """Return the finding of the Wu-Hausman `test`."""
    if math.isnan(test.p_value):
        return _UNDEFINED_FINDING
    call = _format_least_squares_call(formula, formula.endogenous_terms)
    if test.p_value < SIGNIFICANCE_LEVEL:
        return f"The instrumented terms are endogenous, so prefer this model to {call}."
    return f"No evidence that least squares is inconsistent, and {call} is more precise."


def _describe_overidentification(test: InstrumentTest) -> str:
    """Return the finding of Sargan's `test`."""
    if not test.df:
        return "The model is exactly identified, so the instruments' validity cannot be tested."
    if math.isnan(test.p_value):
        return _UNDEFINED_FINDING
    if test.p_value < SIGNIFICANCE_LEVEL:
        return (
            "The instruments imply different estimates, so at least one may be invalid. Make a "
            'doubtful instrument a covariate, by update(". ~ . + ...").'
        )
    return "No evidence that the instruments imply different estimates."
