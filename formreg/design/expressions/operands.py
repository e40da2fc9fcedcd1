"""Operand types of formula expressions, with their conversions and argument validation."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import pandas as pd

from formreg.data.text.validation import explain_text_column
from formreg.data.values import (
    Column,
    Contrast,
    DateColumn,
    Factor,
    LogicalColumn,
    MatrixColumn,
    format_level,
)
from formreg.errors import format_list
from formreg.numerics.arrays import Array
lazy from formreg.design.expressions.labeled_constants import (
    AxisLabels,
    LabeledConstant,
    attach_labels,
    get_labels,
)

# A vector is a tuple of scalars, and a matrix is a tuple of rows.
type Constant = float | bool | str | Contrast | tuple[Constant, ...] | None
# The value of an expression.
type Operand = Column | Constant
# A function of float64 arrays and scalars that broadcasts, such as a numpy ufunc.
type ElementwiseFunction = Callable[..., Any]

COLUMN_TYPES = (np.ndarray, LogicalColumn, DateColumn, MatrixColumn, Factor)

# Above this magnitude, float64 cannot represent every integer.
_MAX_EXACT_INTEGER = 2**53
# Rounding levels is a Python loop, so it is skipped for a column with this many distinct values.
_MAX_ROUNDED_LEVELS = 100_000
# Significant digits that distinguish the levels of a float column. R uses 15.
_FLOAT64_DIGITS, _FLOAT32_DIGITS = 15, 7


class ExpressionArgumentError(Exception):
    """An invalid expression. The evaluator re-raises it as FormulaError with a source location."""


class ExpressionDataError(Exception):
    """Invalid data for an operation. The evaluator re-raises it as DataError.

    The source location is the subexpression whose value is `operand`, or else the operation.
    """

    def __init__(self, message: str, operand: object = None) -> None:
        super().__init__(message)
        self.operand = operand


@overload
def convert_to_numeric(value: Column) -> Array: ...
@overload
def convert_to_numeric(value: Constant) -> Array | np.float64: ...
def convert_to_numeric(value: Operand) -> Array | np.float64:
    """Convert a column or vector `value` to a 1-D float64 array, and a scalar to a float64.

    A factor raises ExpressionDataError unless all its rows are missing.
    """
    if isinstance(value, np.ndarray):
        return value.astype(np.float64, copy=False)
    if isinstance(value, float | int):
        return np.float64(value)
    if isinstance(value, LogicalColumn | DateColumn):
        return value.numbers
    if isinstance(value, MatrixColumn):
        if len(value.columns) == 1:
            return np.asarray(value.columns[0], dtype=np.float64)
        raise ExpressionArgumentError(
            f"this expression needs one numeric column, not {len(value.columns)}."
        )
    if isinstance(value, Factor):
        if not (value.codes >= 0).any():
            return np.full(len(value.codes), np.nan)
        if value.is_text:
            message = explain_text_column("this needs numbers, but it", value.labels)
        else:
            message = f"this needs numbers, not the categories {format_list(value.labels)}."
        raise ExpressionDataError(message, value)
    if isinstance(value, tuple) and all(isinstance(item, float | int) for item in value):
        return np.array(value, dtype=np.float64)
    raise ExpressionArgumentError(f"this needs numbers, not {value!r:.60}.")


def apply_elementwise(
    function: ElementwiseFunction, *operands: Operand
) -> Array | LabeledConstant | float:
    """Apply `function` to `operands` converted to float64.

    The result is an array of shape (row_count,) if any operand is a column, and a constant
    otherwise. Only vectors of length 1 are recycled.
    """
    has_column = any(isinstance(operand, COLUMN_TYPES) for operand in operands)
    lengths = {len(operand) for operand in operands if isinstance(operand, tuple)} - {1}
    if lengths and (has_column or len(lengths) > 1):
        raise ExpressionArgumentError(
            "the operands have different lengths, and a vector is not recycled. To test for one "
            "of several values use %in%."
        )
    if has_column:
        column: Array = function(*[convert_to_numeric(operand) for operand in operands])
        return column
    aligned, labels = align_constants(operands)
    result = function(*[convert_to_numeric(operand) for operand in aligned])
    return attach_labels(result.tolist(), labels) if np.ndim(result) else float(result)


def align_constants(values: Sequence[Operand]) -> tuple[list[Operand], AxisLabels]:
    """Reorder the rows of the labelled constants in `values` to match the first labelled one.

    Return the reordered values and their common row labels.
    """
    all_labels = list(map(get_labels, values))
    row_labels = next((labels.row_labels for labels in all_labels if labels.row_labels), ())
    aligned = list(values)
    for index, (value, labels) in enumerate(zip(values, all_labels, strict=True)):
        if isinstance(value, tuple) and labels.row_labels and labels.row_labels != row_labels:
            row_by_label = dict(zip(labels.row_labels, value, strict=True))
            if sorted(row_by_label) != sorted(row_labels) or len(value) != len(row_labels):
                raise ExpressionDataError(
                    f"the index labels {format_list(labels.row_labels)} and "
                    f"{format_list(row_labels)} cannot be aligned. Give both the same unique "
                    "labels."
                )
            aligned[index] = tuple(row_by_label[row_label] for row_label in row_labels)
    has_default_index = not row_labels and any(labels.has_default_index for labels in all_labels)
    return aligned, AxisLabels((), row_labels, has_default_index)


def require_numeric_column(value: Operand) -> Array:
    """Return the column `value` as a float64 array of shape (row_count,). Reject a constant."""
    if not isinstance(value, COLUMN_TYPES):
        raise ExpressionArgumentError(f"expected a column, not the constant {value!r:.60}.")
    return convert_to_numeric(value)


def flatten_constant(value: Operand) -> list[Constant]:
    """Return the scalars of the constant `value` in row-major order, without NULLs."""
    if isinstance(value, COLUMN_TYPES):
        raise ExpressionArgumentError("expected constants such as c(1, 2), not a column.")
    if not isinstance(value, tuple):
        return [] if value is None else [value]
    return [scalar for item in value for scalar in flatten_constant(item)]


def require_numeric_constants(name: str, value: Operand) -> list[float]:
    """Return `value`, the argument `name`, as a flat list of floats. Reject text and NA."""
    items = flatten_constant(value)
    numbers = [float(item) for item in items if isinstance(item, float | int)]
    if len(numbers) < len(items) or any(map(np.isnan, numbers)):
        raise ExpressionArgumentError(f"{name} must be numbers, not {format_list(items)}.")
    return numbers


def require_integer(name: str, value: Operand, minimum: int, maximum: int) -> int:
    """Return `value`, the argument `name`, as an int from `minimum` to `maximum` inclusive."""
    if not (isinstance(value, float | int) and minimum <= value <= maximum and value == int(value)):
        raise ExpressionArgumentError(
            f"{name} must be an integer from {minimum} to {maximum:,}, not "
            f"{_describe_operand(value)}."
        )
    return int(value)


def require_boolean(name: str, value: Operand) -> bool:
    """Return `value`, the argument `name`, as a bool. The numbers 0 and 1 are accepted."""
    if not (isinstance(value, float | int) and value in (0, 1)):
        raise ExpressionArgumentError(
            f"{name} must be TRUE or FALSE, not {_describe_operand(value)}."
        )
    return bool(value)


def _describe_operand(value: Operand) -> str:
    """Return a short description of `value` for an error message."""
    return "a column" if isinstance(value, COLUMN_TYPES) else format_level(value)[:60]


def convert_to_factor(value: Operand) -> Factor:
    """Return the column `value` as a factor with one level for each distinct value."""
    if isinstance(value, Factor):
        return value
    return Factor(*_factorize_column(value), has_inferred_levels=True)


def _factorize_column(value: Operand) -> tuple[Array, list[Hashable]]:
    """Return the level code of each row of `value`, -1 if missing, and the distinct values."""
    if isinstance(value, LogicalColumn):
        return np.nan_to_num(value.numbers, nan=-1).astype(np.int8), [False, True]
    if isinstance(value, DateColumn):
        codes, days = pd.factorize(value.numbers)
        return codes, replace(value, numbers=days).convert_to_series().tolist()
    codes, levels = factorize_numbers(
        value if isinstance(value, np.ndarray) else require_numeric_column(value)
    )
    return codes, levels.tolist()


def factorize_numbers(numbers: Array) -> tuple[Array, Array]:
    """Return the level code of each of `numbers`, -1 for NaN, and the levels in any order."""
    codes, levels = pd.factorize(numbers)
    if levels.dtype.kind == "f":
        inexact = levels[np.abs(levels) > _MAX_EXACT_INTEGER]
        if inexact.size:
            raise ExpressionDataError(
                f"levels such as {format_list(inexact.tolist(), 2)} are infinite or too large to "
                "be distinct in floating point. Store identifiers as text."
            )
        # As in R, 0.1 + 0.2 and 0.3 are one level.
        if levels.size < _MAX_ROUNDED_LEVELS and (levels != np.rint(levels)).any():
            digits = _FLOAT64_DIGITS if levels.itemsize == 8 else _FLOAT32_DIGITS
            rounded = [
                level if level.is_integer() else float(f"{level:.{digits}g}")
                for level in levels.tolist()
            ]
            merged_codes, levels = pd.factorize(np.array(rounded))
            codes = np.append(merged_codes, -1).take(codes)
    return codes, levels
