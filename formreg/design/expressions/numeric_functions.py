"""The formula functions log, round, pmin, pmax, ifelse, is.na, rank and quantile."""

import math
from collections.abc import Callable
from typing import Literal, cast, get_args

import numpy as np
import pandas as pd

from formreg.data.values import Factor, LogicalColumn, format_level, get_missing_mask
from formreg.design.expressions.operands import (
    COLUMN_TYPES,
    ElementwiseFunction,
    ExpressionArgumentError,
    Operand,
    apply_elementwise,
    convert_to_factor,
    require_boolean,
    require_integer,
    require_numeric_column,
    require_numeric_constants,
)
from formreg.design.expressions.streaming_statistics import ColumnStatistics
from formreg.numerics.arrays import Array

_TiesMethod = Literal["average", "min", "max", "first"]

# These are exact at powers of the base, unlike a ratio of natural logarithms.
_LOG_BY_BASE = {2.0: np.log2, 10.0: np.log10}
# 10.0**digits must be within the range of float64.
_MAX_ROUNDING_DIGITS = 300


def compute_log(x: Operand, base: Operand = None) -> Operand:
    """Return log(): the logarithm of `x` to `base`, natural by default."""
    if base is None:
        return apply_elementwise(np.log, x)
    if isinstance(base, float) and base in _LOG_BY_BASE:
        return apply_elementwise(_LOG_BY_BASE[base], x)
    return apply_elementwise(lambda values, bases: np.log(values) / np.log(bases), x, base)


def round_values(x: Operand, digits: Operand = 0) -> Operand:
    """Return round(): `x` rounded to `digits` decimal digits, with ties to even."""
    digit_count = require_integer("digits", digits, -_MAX_ROUNDING_DIGITS, _MAX_ROUNDING_DIGITS)
    scale = 10.0**digit_count

    def round_to_nearest(values: Array) -> Array:
        # R selects the candidate that is closer in floating point. Rounding the scaled value
        # would give round(0.15, 1) = 0.2, although 0.15 is stored as 0.1499...
        scaled = values * scale
        lower, upper = np.floor(scaled) / scale, np.ceil(scaled) / scale
        is_tie_with_even_lower = (values - lower == upper - values) & (np.floor(scaled) % 2 == 0)
        is_rounded_down = (values - lower < upper - values) | is_tie_with_even_lower
        return np.asarray(np.where(is_rounded_down, lower, upper))

    return apply_elementwise(round_to_nearest if digit_count else np.rint, x)


def make_extremum_function(
    propagate_nan: ElementwiseFunction, ignore_nan: ElementwiseFunction
) -> Callable[..., Operand]:
    """Return pmin() or pmax(), built from the ufuncs for `na.rm=FALSE` and `na.rm=TRUE`."""

    def compute_extremum(x: Operand, *more: Operand, na_rm: Operand = False) -> Operand:
        for other in more:
            function = ignore_nan if require_boolean("na.rm", na_rm) else propagate_nan
            x = apply_elementwise(function, x, other)
        return x

    return compute_extremum


def select_by_condition(test: Operand, yes: Operand, no: Operand) -> Operand:
    """Return ifelse(): `yes` where `test` is true, `no` where it is false, and otherwise NA.

    The result is a factor if either branch is a string or a factor.
    """
    if any(isinstance(branch, str | Factor) for branch in (yes, no)):
        return _select_labels(test, yes, no)
    result = apply_elementwise(_select_values, test, yes, no)
    is_logical = all(isinstance(branch, bool | LogicalColumn) for branch in (yes, no))
    return LogicalColumn(result) if is_logical and isinstance(result, np.ndarray) else result


def _select_values(test: Array, yes: Array | int, no: Array | int) -> Array:
    """Return `yes` where `test` is nonzero, `no` where it is zero, and NaN where it is NaN."""
    return np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no))


def _select_labels(test: Operand, yes: Operand, no: Operand) -> Factor:
    """Return ifelse() as a factor whose levels are the union of the labels of `yes` and `no`."""
    code_by_label: dict[str, int] = {}

    def encode_branch(branch: Operand) -> Array | int:
        if isinstance(branch, COLUMN_TYPES):
            factor = convert_to_factor(branch)
            codes = [code_by_label.setdefault(label, len(code_by_label)) for label in factor.labels]
            return factor.map_levels(codes, -1)
        if isinstance(branch, float) and math.isnan(branch):
            return -1
        return code_by_label.setdefault(format_level(branch), len(code_by_label))

    selected = _select_values(require_numeric_column(test), encode_branch(yes), encode_branch(no))
    selected_codes = np.nan_to_num(selected, nan=-1).astype(np.intp)
    return Factor(selected_codes, list(code_by_label), has_inferred_levels=True)


def detect_missing(x: Operand) -> LogicalColumn:
    """Return is.na(): whether each row of the column `x` is missing."""
    column = x if isinstance(x, COLUMN_TYPES) else require_numeric_column(x)
    return LogicalColumn(get_missing_mask(column).astype(np.float64))


def compute_ranks(x: Operand, na_last: Operand = "keep", ties_method: Operand = "average") -> Array:
    """Return rank(): the rank of each row of `x`, from 1, with NaN for a missing value."""
    if not (isinstance(na_last, str) and na_last == "keep"):
        raise ExpressionArgumentError("na.last must be 'keep': a missing value has no rank.")
    if not (isinstance(ties_method, str) and ties_method in get_args(_TiesMethod)):
        raise ExpressionArgumentError(
            f"ties.method must be 'average', 'min', 'max' or 'first', not {ties_method!r:.60}."
        )
    method = cast(_TiesMethod, ties_method)
    return pd.Series(require_numeric_column(x)).rank(method=method).to_numpy()


def compute_column_quantiles(
    x: ColumnStatistics, probs: Operand, na_rm: Operand = True
) -> list[float]:
    """Return quantile(): the quantiles of `x` at `probs`. Missing values are always removed."""
    probabilities = require_numeric_constants("probs", probs)
    if not probabilities or min(probabilities) < 0 or max(probabilities) > 1:
        raise ExpressionArgumentError("probs must be numbers from 0 to 1.")
    return x.compute_quantiles(probabilities)
