"""Conversion of the `time` argument of a shift to whole numbers of one unit."""

from typing import Any

import numpy as np
import pandas as pd

from formreg.data.values import SECONDS_PER_DAY, Column, DateColumn, Factor
from formreg.design.expressions.operands import ExpressionDataError
from formreg.errors import format_list
from formreg.numerics.arrays import Array

# The units of dates, from the largest. Saved models contain indices into this tuple.
DATE_UNITS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
_MONTHS_BY_UNIT = {"year": 12, "quarter": 3, "month": 1}
_DAYS_BY_UNIT = {"week": 7, "day": 1}
_SECONDS_BY_UNIT = {"hour": 3600, "minute": 60, "second": 1}
_MICROSECONDS_PER_SECOND = 10**6
# A difference of two times below this magnitude cannot overflow int64.
_MAX_TIME = 2**61


def encode_times(time: Column, unit: str | None) -> tuple[Array, Array, str | None]:
    """Encode the complete column `time`. For dates, `unit` is inferred if it is None.

    Return the code of each row, the sorted distinct times as integers, and the unit of dates.
    """
    if isinstance(time, DateColumn):
        codes, days = pd.factorize(time.numbers)
        distinct_times = DateColumn(days, time.is_duration, time.time_zone).convert_to_series()
        counts, unit = _count_date_units(distinct_times, unit)
        code_map, periods = pd.factorize(counts, sort=True)
        return code_map.take(codes), periods, unit
    if isinstance(time, Factor) and all(type(value) in (int, float) for value in time.values):
        time = np.asarray(time.values).take(time.codes)
    if not isinstance(time, np.ndarray):
        raise ExpressionDataError(
            "time must be whole numbers, dates or periods, not labels. Convert it with "
            "pd.to_datetime, or write time=as.integer(t) if each level of t is one period."
        )
    is_invalid = abs(time) >= _MAX_TIME
    if time.dtype.kind == "f":
        is_invalid |= time != np.rint(time)
    if is_invalid.any():
        raise ExpressionDataError(
            f"time must be whole numbers of periods, but has {float(time[is_invalid][0])!r}. "
            "Rescale it so that one period is 1, as in time=round(4 * year) for quarters."
        )
    return *pd.factorize(time.astype(np.int64, copy=False), sort=True), None


def _count_date_units(times: "pd.Series[Any]", unit: str | None) -> tuple[Array, str]:
    """Return `times` as counts of `unit`, or of the largest unit that divides their differences."""
    for candidate in DATE_UNITS if unit is None else [unit]:
        counts, remainders = _divide_times(times, candidate)
        if remainders is not None and (remainders == remainders[:1]).all():
            return counts, candidate
    raise ExpressionDataError(
        f"the values of time, such as {format_list(times.astype(str), 3)}, are not a whole number "
        f"of {unit or DATE_UNITS[-1]}s apart. Pass a column of period numbers as time."
    )


def _divide_times(times: "pd.Series[Any]", unit: str) -> tuple[Array, Array | None]:
    """Return the quotients and remainders of `times` by `unit`; None if the unit does not apply.

    Days and longer units follow the local calendar, whatever the daylight saving time.
    """
    if getattr(times.dtype, "tz", None) is not None:
        times = (
            times.dt.tz_convert(None) if unit in _SECONDS_BY_UNIT else times.dt.tz_localize(None)
        )
    microseconds = times.to_numpy().view(np.int64)
    if unit not in _MONTHS_BY_UNIT:
        seconds = _SECONDS_BY_UNIT.get(unit) or _DAYS_BY_UNIT[unit] * SECONDS_PER_DAY
        return np.divmod(microseconds, seconds * _MICROSECONDS_PER_SECOND)
    if times.dtype.kind == "m":
        return microseconds, None
    months = times.to_numpy().astype("M8[M]").view(np.int64)
    counts, remainders = np.divmod(months, _MONTHS_BY_UNIT[unit])
    is_same_day = times.dt.day.nunique() <= 1 or times.dt.is_month_end.all()
    is_same_time = times.dt.time.nunique() <= 1
    return counts, remainders if is_same_day and is_same_time else None
