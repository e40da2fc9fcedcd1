"""The fitted equation of a model, as text."""

import re

import numpy as np

from formreg.data.values import format_level
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import (
    SupportsCategories,
    SupportsCoefficients,
    SupportsOutcomes,
    SupportsWald,
)
from formreg.numerics.arrays import Array
from formreg.tables.number_format import format_number

_MAX_SHOWN_TERMS = 12
_MAX_SINGLE_LINE_LENGTH = 60
_MAX_INDENT = 16
_MIN_DIGITS, _DEFAULT_DIGITS, _MAX_DIGITS = 4, 6, 15


def format_equation(result: SupportsCoefficients) -> str:
    """Return each equation of `result`, with its nonzero coefficients and its offsets."""
    outcome_result = get_capability(result, SupportsOutcomes)
    if outcome_result is None:
        left_side, digits = _format_left_side(result), _count_required_digits(result)
        by_column = np.zeros(result.spec.column_count)
        by_column[result.coefficient_labels.columns] = result.coefficients
        return _format_sum(result, left_side, by_column, digits)
    coefficients = map(
        outcome_result.solution.convert_to_unshifted, outcome_result.equation_coefficients
    )
    pairs = zip(_list_left_sides(outcome_result), coefficients, strict=True)
    return "\n".join(_format_sum(result, *pair, _DEFAULT_DIGITS) for pair in pairs)


def _list_left_sides(result: SupportsOutcomes) -> list[str]:
    """Return what each equation of `result` predicts."""
    labels, variable = list(map(format_level, result.outcomes)), result.spec.formula.response
    if variable is None or not get_capability(result, SupportsCategories):
        return labels
    name = variable.short_name
    if result.shares_slopes:
        link_name = result.response.link.name
        return [f"−{link_name}(P({name} ≤ {label}))" for label in labels[:-1]]
    return [f"log(P({name} = {label}) / P({name} = {labels[0]}))" for label in labels[1:]]


def _format_sum(result: FitResult, left_side: str, coefficients: Array, digits: int) -> str:
    """Return the equation for `left_side`, with one of `coefficients` for each design column."""
    spec = result.spec
    summands = []
    for name, term_index, value in zip(
        spec.column_names, spec.term_index_by_column, coefficients.tolist(), strict=True
    ):
        if value and np.isfinite(value):
            summand = f"{'−' if value < 0 else '+'} {format_number(abs(value), digits)}"
            summands.append(f"{summand} × {name}" if term_index >= 0 else summand)
    if len(summands) > _MAX_SHOWN_TERMS + 1:
        summands[_MAX_SHOWN_TERMS:] = [f"+ {len(summands) - _MAX_SHOWN_TERMS:,} more terms"]
    summands += [f"+ {offset.label}" for offset in spec.formula.rhs.offsets]
    summands += [f"+ {term.label}" for term in spec.formula.random_terms]
    summands += [f"+ effect of {term.label}" for term in spec.formula.absorbed_terms]
    separator = " "
    if sum(map(len, summands)) >= _MAX_SINGLE_LINE_LENGTH:
        separator = "\n" + " " * (min(len(left_side), _MAX_INDENT) + 1)
    right_side = re.sub(r"^− ", "−", separator.join(summands).removeprefix("+ "))
    return f"{left_side} = {right_side or 0}"


def _format_left_side(result: FitResult) -> str:
    """Return the response or, for a GLM family, the link function of its mean."""
    variable, response = result.spec.formula.response, result.response
    name = variable.short_name if variable else ""
    if not response.has_family:
        return name
    mean = f"P({name} = {response.event})" if response.event else f"mean of {name}"
    return mean if response.link.name == "identity" else f"{response.link.name}({mean})"


def _count_required_digits(result: SupportsCoefficients) -> int:
    """Return the significant digits that predictions need, given cancellation between terms."""
    wald_result = get_capability(result, SupportsWald)
    if wald_result is None:
        return _DEFAULT_DIGITS
    r_factor, column_count = wald_result.solution.r_factor, result.spec.column_count
    with np.errstate(all="ignore"):
        column_norms = r_factor.unshifted_norms[result.coefficient_labels.columns]
        term_norms = np.abs(result.coefficients) * column_norms
        cancellation = np.nansum(term_norms) / r_factor.column_norms[column_count]
        digits = np.nan_to_num(np.ceil(_MIN_DIGITS - 1 + np.log10(cancellation)))
    return int(np.clip(digits, _MIN_DIGITS, _MAX_DIGITS))
