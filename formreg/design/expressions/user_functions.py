"""Calls of the user's functions in `env`, and conversion of its other values to constants."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from formreg.data.chunk import convert_to_array
from formreg.data.columns import convert_to_column
from formreg.data.values import (
    Column,
    DateColumn,
    Factor,
    LogicalColumn,
    MatrixColumn,
    take_column_rows,
)
from formreg.design.expressions.labeled_constants import (
    LabeledConstant,
    attach_labels,
    read_pandas_labels,
)
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    Constant,
    ExpressionArgumentError,
    ExpressionDataError,
    Operand,
    convert_to_numeric,
)
from formreg.errors import DataError, FormregError
from formreg.numerics.arrays import Array

# The number of evenly spaced rows on which a function is tested for being row-wise.
_SPACED_PROBE_COUNT = 7
# Vectorised code can round differently for different array lengths.
_ROWWISE_RELATIVE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class OmittedValue:
    """A placeholder for an `env` entry that was not saved with the model.

    It raises when used, and prevents a built-in of the same name from being used instead.
    """

    name: str

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        """Raise DataError, which asks for the entry."""
        raise DataError(
            f"env[{self.name!r}] is unavailable: a stored model holds no code, and no value that "
            f"only subset reads. Pass env={{{self.name!r}: ...}} with the data."
        )


def convert_env_value(name: str, value: Any) -> Constant:
    """Convert `value`, the entry `name` of `env`, to a constant. pandas objects keep labels."""
    if isinstance(value, OmittedValue):
        value()
    if value is None or isinstance(value, str | bool | LabeledConstant):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, int | float | np.number):
        return float(value)
    if isinstance(value, pd.DataFrame | pd.Series):
        rows = value.to_numpy() if isinstance(value, pd.DataFrame) else value
        return attach_labels(
            (convert_env_value(name, row) for row in rows), read_pandas_labels(value)
        )
    if pd.api.types.is_list_like(value) and not isinstance(value, Mapping):
        return tuple(convert_env_value(name, item) for item in value)
    raise ExpressionArgumentError(
        f"env[{name!r}] is a {type(value).__name__}, not a number, text or array."
    )


def _convert_factor_to_series(factor: Factor) -> "pd.Series[Any]":
    """Return the level value of each row of `factor`, with missing values as None or NaN."""
    return pd.Series(factor.map_levels(np.array(factor.values, dtype=object), None))


def _convert_to_user_argument(value: Operand) -> object:
    """Convert `value` to the type that a user function receives.

    A column is copied to a Series, or to an array of shape (row_count, column_count) if it is a
    matrix. A vector becomes a list, and an integral float becomes an int.
    """
    if isinstance(value, Factor):
        return _convert_factor_to_series(value)
    if isinstance(value, DateColumn):
        return value.convert_to_series()
    if isinstance(value, LogicalColumn):
        has_missing = np.isnan(value.numbers).any()
        return pd.Series(value.numbers).astype("boolean" if has_missing else bool)
    if isinstance(value, MatrixColumn):
        return value.columns.T.astype(np.float64)
    if isinstance(value, np.ndarray):
        return pd.Series(value.astype(np.float64))
    if isinstance(value, tuple):
        return [_convert_to_user_argument(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class UserFunctionCall:
    """One call of a user function, with `arguments` as (keyword or None, value) pairs.

    `has_invalid_operation` is set if numpy reports an invalid floating-point operation during the
    call, which distinguishes an accidental NaN from an intended missing value.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], arguments: list[tuple[str | None, Operand]]
    ) -> None:
        self._name = name
        self._function = function
        self._arguments = arguments
        self.has_invalid_operation = False

    def compute_result(self, row_count: int) -> Operand:
        """Call the function, and return a scalar constant or a column of `row_count` rows."""
        output = self._invoke_function()
        if np.ndim(output) == 0:
            return convert_env_value(self._name, np.asarray(output).item())
        column = convert_to_column(self._name, convert_to_array(self._name, output))
        if len(output) != row_count:
            raise ExpressionDataError(
                f"{self._name} returned {len(output):,} values for {row_count:,} rows."
            )
        return column

    def is_rowwise(self, result: Column, row_count: int) -> bool:
        """Return whether calls on small subsets of the `row_count` rows reproduce `result`."""
        spaced_rows = np.linspace(row_count // 3, row_count - 1, _SPACED_PROBE_COUNT)
        subsets = [np.unique(spaced_rows.astype(np.intp))[::-1]]
        for _, value in self._arguments:
            if isinstance(value, COLUMN_TYPES):
                subsets += _select_probe_rows(value)
        return all(self._matches_on_subset(indices, result) for indices in subsets)

    def _matches_on_subset(self, indices: Array, result: Column) -> bool:
        """Return whether a call on only the rows `indices` returns those rows of `result`."""
        arguments: list[tuple[str | None, Operand]] = []
        for keyword, value in self._arguments:
            if isinstance(value, COLUMN_TYPES):
                value = take_column_rows(value, indices)
            arguments.append((keyword, value))
        call = UserFunctionCall(self._name, self._function, arguments)
        try:
            return _are_close(call.compute_result(len(indices)), take_column_rows(result, indices))
        except ExpressionDataError, ExpressionArgumentError, FormregError:
            return False

    def _invoke_function(self) -> Any:
        """Return the function's output. Re-raise any exception as ExpressionDataError."""
        arguments = [
            (keyword, _convert_to_user_argument(value)) for keyword, value in self._arguments
        ]
        positional = [value for keyword, value in arguments if keyword is None]
        keywords = {keyword: value for keyword, value in arguments if keyword is not None}
        try:
            with np.errstate(invalid="call", call=self._record_invalid_operation):
                return self._function(*positional, **keywords)
        except Exception as error:
            raise ExpressionDataError(
                f"{self._name} failed with {type(error).__name__}: {error}"
            ) from error

    def _record_invalid_operation(self, error_type: str, status_flag: int) -> None:
        """Set `has_invalid_operation`. This is the callback for `np.errstate`."""
        self.has_invalid_operation = True


def _select_probe_rows(column: Column) -> list[Array]:
    """Return row indices for the minimum and for the maximum of `column`, each with a missing row.

    Scaling, clipping and imputation all give different results on these subsets.
    """
    if isinstance(column, Factor):
        values = np.where(column.codes < 0, np.nan, column.codes)
    elif isinstance(column, MatrixColumn):
        values = column.columns[0]
    else:
        values = convert_to_numeric(column)
    missing_indices = np.flatnonzero(np.isnan(values))
    if len(missing_indices) == len(values):
        return []
    # The row is repeated, since a function may return a scalar for a single row.
    return [
        np.append([index, index], missing_indices[:1])
        for index in (np.nanargmin(values), np.nanargmax(values))
    ]


def _are_close(actual: Operand, expected: Column) -> bool:
    """Return whether `actual` has the shape of `expected`, and equal values up to rounding."""
    if isinstance(actual, Factor) and isinstance(expected, Factor):
        return _convert_factor_to_series(actual).equals(_convert_factor_to_series(expected))
    first, second = (
        value.columns if isinstance(value, MatrixColumn) else convert_to_numeric(value)
        for value in (actual, expected)
    )
    return np.shape(first) == np.shape(second) and np.allclose(
        first, second, rtol=_ROWWISE_RELATIVE_TOLERANCE, atol=0, equal_nan=True
    )
