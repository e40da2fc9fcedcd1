"""Number formatting that follows R's conventions.

Throughout, `digits` counts significant digits and `na_rep` is the text for NaN.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

STAR_LEGEND = "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"
CONSOLE_STARS = {0.001: "***", 0.01: "**", 0.05: "*", 0.1: "."}
# A number that needs more characters in fixed notation is written in scientific notation.
_MAX_FIXED_WIDTH = 11
# Machine epsilon. As in R, a smaller p-value is printed as a bound.
_MIN_P_VALUE = 2.2e-16
_MIN_FIXED_P_VALUE = 1e-4
# A standard error below this fraction of its estimate is rounding error, as in an exact fit.
_MIN_RELATIVE_STANDARD_ERROR = 1e-8


def format_stars(p_value: float, symbols: Mapping[float, str] = CONSOLE_STARS) -> str:
    """Return the symbol of the first threshold in `symbols` that exceeds `p_value`, or ""."""
    return next((symbol for threshold, symbol in symbols.items() if p_value < threshold), "")


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, without rounding its integer part."""
    if not math.isfinite(value):
        return _format_nonfinite(value, "NaN")
    if 10 ** (digits - 1) <= abs(value) < 10**_MAX_FIXED_WIDTH:
        return f"{value:.0f}"
    return f"{value:z.{digits}g}"


def format_p_value(value: float, digits: int = 3, na_rep: str = "") -> str:
    """Format the p-value `value` to `digits` significant digits, or as a bound if it is tiny."""
    if math.isnan(value):
        return na_rep
    if value < _MIN_P_VALUE:
        return "< 2.2e-16" if digits > 3 else "<2e-16"
    return f"{value:.{digits - 1}e}" if value < _MIN_FIXED_P_VALUE else f"{value:#.{digits}g}"


def format_p_values(values: Sequence[float], na_rep: str) -> list[str]:
    """Format the p-values `values`, with equal decimal places for those in fixed notation."""
    smallest = min((value for value in values if value >= _MIN_FIXED_P_VALUE), default=1.0)
    decimals = max(2 - math.floor(math.log10(smallest)), 3)
    return [
        f"{value:.{decimals}f}"
        if value >= _MIN_FIXED_P_VALUE
        else format_p_value(value, na_rep=na_rep)
        for value in values
    ]


def format_column(
    values: Iterable[float],
    digits: int = 4,
    na_rep: str = "",
    standard_errors: Iterable[float] = (),
) -> list[str]:
    """Format `values` with a common number of decimal places.

    The decimal places show `digits` significant digits of the smallest nonzero value, and two of
    each of the `standard_errors`. A column that would be too wide uses scientific notation.
    """
    numbers = list(values)
    magnitudes = [abs(value) for value in numbers if math.isfinite(value) and value]
    largest = max(magnitudes, default=1.0)
    smallest = min(magnitudes, default=1.0)
    decimals = max(0, digits - 1 - math.floor(math.log10(smallest)))
    for value, standard_error in zip(numbers, standard_errors, strict=False):
        if _MIN_RELATIVE_STANDARD_ERROR * abs(value) < standard_error < abs(value):
            decimals = max(decimals, 1 - math.floor(math.log10(standard_error)))
    if all(value.is_integer() for value in magnitudes):
        decimals = 0
    if len(f"{largest:.{decimals}f}") > _MAX_FIXED_WIDTH:
        # One digit fewer for the smallest value is more readable than scientific notation.
        decimals = max(0, decimals - 1)
    use_fixed = len(f"{largest:.{decimals}f}") <= _MAX_FIXED_WIDTH
    format_spec = f"z.{decimals}f" if use_fixed else f"z.{digits - 1}e"
    return [
        format(value, format_spec) if math.isfinite(value) else _format_nonfinite(value, na_rep)
        for value in numbers
    ]


def format_fixed(values: Iterable[float], decimals: int, na_rep: str = "") -> list[str]:
    """Format `values` with `decimals` decimal places, in scientific notation from 1e10."""
    return [
        f"{value:z.{decimals}{'f' if abs(value) < 1e10 else 'e'}}"
        if math.isfinite(value)
        else _format_nonfinite(value, na_rep)
        for value in values
    ]


def _format_nonfinite(value: float, na_rep: str) -> str:
    """Return `na_rep` if `value` is NaN, and otherwise "Inf" or "-Inf"."""
    if math.isnan(value):
        return na_rep
    return "Inf" if value > 0 else "-Inf"
