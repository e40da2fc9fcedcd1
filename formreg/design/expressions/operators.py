"""Evaluation of operators inside a call or on the left-hand side. Missing values propagate."""

import numpy as np
import pandas as pd

from formreg import limits
from formreg.data.text.labels import normalize_label
from formreg.data.text.numbers import parse_number
from formreg.data.text.validation import diagnose_text_values
from formreg.data.values import (
    DateColumn,
    Factor,
    LogicalColumn,
    convert_to_epoch_days,
    format_level,
)
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    Constant,
    ElementwiseFunction,
    ExpressionArgumentError,
    ExpressionDataError,
    Operand,
    apply_elementwise,
    convert_to_numeric,
    flatten_constant,
)
from formreg.numerics.arrays import Array

_ARITHMETIC_OPERATORS: dict[str, ElementwiseFunction] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": pow,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARISON_OPERATORS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
# The code of a level that another factor lacks. It differs from -1, the code of a missing value.
_UNMATCHED_CODE = -2


def apply_unary_operator(operator: str, operand: Operand) -> Operand:
    """Return `operator operand`, where `operator` is `!`, `-` or `+`."""
    if operator == "!":
        return _cast_to_logical(apply_elementwise(lambda x: 1 - _compute_truth_values(x), operand))
    return apply_elementwise(np.negative if operator == "-" else np.positive, operand)


def apply_binary_operator(operator: str, left: Operand, right: Operand) -> Operand:
    """Return `left operator right`, with R's semantics."""
    if operator in _ARITHMETIC_OPERATORS:
        return apply_elementwise(_ARITHMETIC_OPERATORS[operator], left, right)
    if operator in _COMPARISON_OPERATORS:
        return _compare_operands(operator, left, right)
    if operator == "%in%":
        return _evaluate_membership(left, flatten_constant(right))
    if operator == ":":
        return _create_sequence(left, right)
    return _apply_logical_operator(operator, left, right)


def _apply_logical_operator(operator: str, left: Operand, right: Operand) -> Operand:
    """Apply `&` or `|` in R's three-valued logic: FALSE & NA is FALSE, and TRUE | NA is TRUE."""
    absorbing_value = float(operator == "|")

    def combine_values(first: Array, second: Array) -> Array:
        first, second = _compute_truth_values(first), _compute_truth_values(second)
        is_absorbed = (first == absorbing_value) | (second == absorbing_value)
        return np.where(is_absorbed, absorbing_value, np.minimum(first, second))

    return _cast_to_logical(apply_elementwise(combine_values, left, right))


def _compute_truth_values(values: Array) -> Array:
    """Return 0 where `values` is zero, NaN where it is NaN, and 1 elsewhere."""
    truth_values: Array = np.abs(np.sign(values))
    return truth_values


def _cast_to_logical(value: Operand) -> Operand:
    """Convert a 0/1 array to a LogicalColumn and a 0/1 scalar to a bool; keep any other `value`."""
    if isinstance(value, np.ndarray):
        return LogicalColumn(value)
    return bool(value) if value in (0.0, 1.0) else value


def _compare_operands(operator: str, left: Operand, right: Operand) -> Operand:
    """Apply the comparison `operator`. The result is missing where either operand is."""
    if isinstance(left, Factor):
        return _compare_factor(operator, left, right)
    if isinstance(right, Factor):
        return _compare_factor(operator, right, left)

    def compare_values(first: Array, second: Array) -> Array:
        is_missing = np.isnan(first) | np.isnan(second)
        is_true = _COMPARISON_OPERATORS[operator](first, second)
        return np.asarray(np.where(is_missing, np.nan, is_true))

    left, right = coerce_for_comparison(left, right), coerce_for_comparison(right, left)
    return _cast_to_logical(apply_elementwise(compare_values, left, right))


def coerce_for_comparison[Value](value: Value, other: Operand) -> Value | float:
    """Convert the scalar `value` to the representation of the column `other`.

    An ISO 8601 string becomes days since the epoch, a numeric string becomes a number, and a number
    is rounded to float32 if `other` is float32. Any other `value` is returned unchanged.
    """
    result: Value | float = value
    if isinstance(value, str) and isinstance(other, DateColumn):
        try:
            timestamp = pd.to_datetime(value, format="ISO8601")
        except ValueError:
            raise ExpressionArgumentError(
                f"{value!r} is not an ISO 8601 date. Write it as '2024-01-31'."
            ) from None
        return convert_to_epoch_days(timestamp, other.time_zone)
    if isinstance(value, str) and isinstance(other, np.ndarray):
        number = parse_number(value)
        # '7' is the label of the number 7, but '007' is not the label of any number.
        if number is not None and format_level(number) == normalize_label(value):
            result = float(number)
    if isinstance(result, float) and isinstance(other, np.ndarray) and other.dtype == np.float32:
        return float(np.float32(result))
    return result


def _compare_factor(operator: str, factor: Factor, other: Operand) -> LogicalColumn:
    """Compare the labels of `factor` with a factor or scalar `other`, by `==` or `!=`."""
    if not len(factor.codes):
        # The schema of a Dask frame does not show whether an object column is text or numbers.
        return LogicalColumn(np.empty(0))
    if operator not in ("==", "!="):
        if factor.is_text:
            _reject_mistyped_text(factor)
        raise ExpressionDataError(
            f"levels cannot be compared with {operator}. Use == or %in%.", factor
        )
    if isinstance(other, Factor):
        code_by_label = {label: code for code, label in enumerate(factor.labels)}
        other_codes = other.map_levels(
            [code_by_label.get(label, _UNMATCHED_CODE) for label in other.labels], -1
        )
        is_missing = (factor.codes < 0) | (other_codes == -1)
        is_equal = np.where(is_missing, np.nan, factor.codes == other_codes)
    elif isinstance(other, (COLUMN_TYPES, tuple)):
        raise ExpressionArgumentError(
            f"{operator} compares a factor with one value or another factor. Use %in% for several "
            "values."
        )
    else:
        is_equal = _evaluate_factor_membership(factor, [other]).numbers
    return LogicalColumn(is_equal if operator == "==" else 1 - is_equal)


def _reject_mistyped_text(factor: Factor) -> None:
    """Raise the numeric conversion error if the text `factor` appears to hold numbers or dates."""
    if diagnose_text_values(factor.labels):
        convert_to_numeric(factor)


def _evaluate_membership(column: Operand, choices: list[Constant]) -> LogicalColumn:
    """Return `column %in% choices`, which is missing where `column` is."""
    if not isinstance(column, COLUMN_TYPES):
        raise ExpressionArgumentError("the left operand of %in% must be a column.")
    if isinstance(column, Factor):
        return _evaluate_factor_membership(column, choices)
    values = convert_to_numeric(column)
    coerced_choices: Constant = tuple(coerce_for_comparison(choice, column) for choice in choices)
    is_member = np.isin(values, convert_to_numeric(coerced_choices))
    return LogicalColumn(np.where(np.isnan(values), np.nan, is_member))


def _evaluate_factor_membership(factor: Factor, choices: list[Constant]) -> LogicalColumn:
    """Return `factor %in% choices`, matching by label."""
    labels = set(map(factor.normalize_level, choices))
    # R formats a boolean as TRUE and Python as True, so each form matches the other.
    labels |= {format_level(choice).upper() for choice in choices if isinstance(choice, bool)}
    labels |= {
        format_level(level)
        for level in factor.values[:2]
        if isinstance(level, bool) and format_level(level).upper() in labels
    }
    has_non_text_choice = not all(isinstance(choice, str) for choice in choices)
    if factor.is_text and has_non_text_choice and labels.isdisjoint(factor.labels):
        _reject_mistyped_text(factor)
    is_member_by_level = [float(label in labels) for label in factor.labels]
    return LogicalColumn(factor.map_levels(is_member_by_level, np.nan))


def _create_sequence(first: Operand, last: Operand) -> tuple[float, ...]:
    """Return R's `first:last`, which counts up or down in steps of 1."""
    if not (isinstance(first, float) and isinstance(last, float)):
        raise ExpressionArgumentError(
            "inside a call, a:b is a sequence of numbers. Use * or interaction()."
        )
    if not abs(last - first) < limits.MAX_COLUMNS:
        raise ExpressionArgumentError(
            f"the sequence {first:g}:{last:g} exceeds the limit of {limits.MAX_COLUMNS:,} values."
        )
    step = 1 if last >= first else -1
    return tuple(first + step * index for index in range(int(abs(last - first)) + 1))
