"""Conversion of a text column to numbers, booleans or dates, for CSV, spreadsheets and streams."""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from formreg.data.columns import ArrowColumn

ERROR_CODES = (
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
    *("#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#UNKNOWN!", "#GETTING_DATA"),
)
# These are missing among numbers, booleans and dates, but are levels in a text column.
NA_MARKERS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", *ERROR_CODES)
# float64 holds every integer up to this magnitude.
MAX_EXACT_INTEGER = 2**53
# A failed cast reads the whole column, so this many values are converted first.
_SAMPLE_SIZE = 20
_SAMPLED_ABOVE_COUNT = 1000
_INTEGER = re.compile(r"-?[0-9]+")
# Text that is not a number, a boolean or a date of an inferred format.
_WORD = re.compile(
    r"(?i)(?!(inf|infinity|nan|true|false)$|(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)\w* \d)"
    r"[^\W\d]"
)
_UNICODE_NUMBER = r"^[0-9０-９.．,，+＋\-－−eE'’ \x{a0}\x{2009}\x{202f}]+$"
_TIME_OF_DAY = r"^([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?$"


@dataclass(frozen=True)
class TextFormat:
    """One interpretation of a text column.

    For a number, `pattern` is the decimal mark followed by the allowed thousands separators. For a
    date it is a strptime format. For an ISO date it is "UTC" if the values have offsets.
    """

    kind: Literal["number", "boolean", "iso_date", "date", "time", "text"]
    pattern: str = ""


PLAIN_NUMBER = TextFormat("number")
TEXT = TextFormat("text")


def convert_text_column(cells: ArrowColumn, text_format: TextFormat) -> ArrowColumn | None:
    """Return the Arrow column that `cells` denote, or None if a value does not fit `text_format`.

    `cells` holds trimmed text, with null for missing values.
    """
    parse = _PARSERS[text_format.kind]
    with suppress(ValueError):
        if len(cells) > _SAMPLED_ABOVE_COUNT:
            parse(cells[:_SAMPLE_SIZE], text_format.pattern)
        return parse(cells, text_format.pattern)
    return None


def has_leading_word(cells: ArrowColumn, na_values: list[str | float]) -> bool:
    """Return whether the first of `cells` that is not missing or in `na_values` is a word."""
    for cell in filter(None, cells[:_SAMPLE_SIZE].to_pylist()):
        if (text := cell.strip()) not in NA_MARKERS and text not in na_values:
            return bool(_WORD.match(text))
    return False


def _require_match(cells: ArrowColumn, pattern: str) -> None:
    """Raise ValueError unless all `cells` match the regular expression `pattern`."""
    if pc.all(pc.match_substring_regex(cells, pattern)).as_py() is False:
        raise ValueError(pattern)


def normalize_number_text(cells: ArrowColumn, marks: str) -> ArrowColumn:
    """Return `cells` in ASCII, with a decimal point and no thousands separators.

    `marks` is a number format's pattern. Raise ValueError if a value does not follow it.
    """
    if not marks:
        return cells
    decimal, separators = marks[0], marks[1:]
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py() and marks.isascii():
        # NFKC alone would also turn 10² into 102.
        _require_match(cells, _UNICODE_NUMBER)
        cells = pc.utf8_normalize(cells, "NFKC")
        cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), "’", "'")
    escaped = [rf"\x{{{ord(separator):x}}}" for separator in separators]
    groups = [rf"[1-9]\d{{0,2}}({separator}\d{{3}})+" for separator in escaped]
    if "," in separators:
        # Indian grouping.
        groups.append(r"[1-9]\d?(,\d\d)+,\d{3}")
    integer_part = "|".join([r"\d*", *groups])
    _require_match(cells, rf"(?i)^[-+]?(({integer_part})([{decimal}]\d*)?(e[-+]?\d+)?|inf)$")
    for separator in separators:
        cells = pc.replace_substring(cells, separator, "")
    return cells if decimal == "." else pc.replace_substring(cells, decimal, ".")


def _parse_numbers(cells: ArrowColumn, marks: str) -> ArrowColumn:
    """Parse `cells`, written with the separators `marks`, as int64 if possible or else float64."""
    cells = normalize_number_text(cells, marks)
    # Arrow's integer parser would accept hexadecimal, so it only restores lost digits.
    numbers = cells.cast(pa.float64())
    if all(_INTEGER.fullmatch(text or "0") for text in cells[:_SAMPLE_SIZE].to_pylist()):
        with suppress(pa.ArrowInvalid):
            extremes = pc.min_max(numbers).as_py()
            is_exact = max(abs(value or 0) for value in extremes.values()) < MAX_EXACT_INTEGER
            return (numbers if is_exact else cells).cast(pa.int64())
    return numbers


def _parse_booleans(cells: ArrowColumn, pattern: str) -> ArrowColumn:
    """Parse `cells` as booleans. `pattern` is unused."""
    return cells.cast(pa.bool_())


def _parse_iso_dates(cells: ArrowColumn, zone: str) -> ArrowColumn:
    """Parse `cells` as ISO 8601 timestamps. `zone` is "UTC" if they have offsets, or else ""."""
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.timestamp("us", zone or None))
    return pc.replace_substring(cells, " UTC", "Z").cast(pa.timestamp("ns", zone or None))


def _parse_dates(cells: ArrowColumn, date_format: str) -> ArrowColumn:
    """Parse `cells` as timestamps in the strptime format `date_format`."""
    distinct = cells.unique().drop_null()
    # pandas reads "now" and "today" as the current time, under any format.
    example = datetime.datetime(2000, 1, 1).strftime(date_format)
    # With no separators, it would also read 202411 as 1 January.
    _require_match(distinct, rf"^\d{{{len(example)}}}$" if example.isdigit() else r"\d")
    # Arrow's strptime would read 31 February as 3 March.
    dates = pd.to_datetime(distinct.to_pandas(), format=date_format, utc="%z" in date_format)
    return pa.array(dates.dt.as_unit("us")).take(pc.index_in(cells, distinct))


def _parse_times(cells: ArrowColumn, pattern: str) -> ArrowColumn:
    """Parse `cells` as times of day, such as "06:30". `pattern` is unused."""
    _require_match(cells, _TIME_OF_DAY)
    dates = pc.binary_join_element_wise("1970-01-01", cells, " ").cast(pa.timestamp("us"))
    return dates.cast(pa.time64("us"))


_PARSERS: dict[str, Callable[[ArrowColumn, str], ArrowColumn]] = {
    "number": _parse_numbers,
    "boolean": _parse_booleans,
    "iso_date": _parse_iso_dates,
    "date": _parse_dates,
    "time": _parse_times,
    "text": lambda cells, pattern: cells,
}


def normalize_cells(cells: ArrowColumn, na_values: list[str | float]) -> ArrowColumn:
    """Return `cells` trimmed, with null for `na_values` and the default missing markers."""
    cells = pc.utf8_trim_whitespace(cells)
    is_missing = pc.is_in(cells, pa.array([*NA_MARKERS, *map(str, na_values)], cells.type))
    return pc.if_else(is_missing, None, cells) if pc.any(is_missing).as_py() else cells


def mask_numbers(
    column: ArrowColumn, na_values: list[str | float], text_format: TextFormat
) -> ArrowColumn:
    """Return `column` with null where a number equals one of `na_values`, however it is written."""
    type_tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal)
    if not (na_values and any(is_type(column.type) for is_type in type_tests)):
        return column
    numbers = [value for value in na_values if not isinstance(value, str)]
    for text in (value for value in na_values if isinstance(value, str)):
        for candidate in (text_format, PLAIN_NUMBER, TextFormat("number", ",")):
            if (parsed := convert_text_column(pa.array([text]), candidate)) is not None:
                numbers.append(parsed[0].as_py())
                break
    is_float32 = column.type == pa.float32()
    na_numbers = pa.array(np.array(numbers, np.float32 if is_float32 else np.float64))
    return pc.if_else(pc.is_in(column.cast(na_numbers.type, safe=False), na_numbers), None, column)


_MONTH_NAME_LAYOUTS = ("%d %b %Y", "%d-%b-%Y", "%d. %b %Y", "%d%b%Y", "%b %d, %Y", "%b %d %Y")
_NUMERIC_LAYOUTS = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d")
_TIME_LAYOUTS = {
    "": "",
    r"\d+:\d+": "%H:%M",
    r"\d+:\d+:\d+": "%H:%M:%S",
    r"\d+:\d+:\d+\.\d+": "%H:%M:%S.%f",
    r"\d+:\d+ [AP]M": "%I:%M %p",
    r"\d+:\d+:\d+ [AP]M": "%I:%M:%S %p",
}
_DATE_AND_TIME = re.compile(r"(?P<date>.{0,24}\d{4}[^:]{0,6}?)(?:(?P<gap>,? )(?P<time>\d+:.*))?")


def list_date_formats(example: str) -> list[TextFormat]:
    """Return the date formats that `example` may have. Two-digit years are never inferred."""
    if not (match := _DATE_AND_TIME.fullmatch(example)):
        return []
    if numeric := re.fullmatch(r"\d+([-./])\d+\1\d+", match["date"]):
        layouts = [layout.replace("/", numeric[1]) for layout in _NUMERIC_LAYOUTS]
    else:
        layouts = [
            layout.replace("%b", month) for layout in _MONTH_NAME_LAYOUTS for month in ("%b", "%B")
        ]
    patterns = [
        layout + (match["gap"] or "") + time_layout
        for time_pattern, time_layout in _TIME_LAYOUTS.items()
        if re.fullmatch(time_pattern, match["time"] or "", re.IGNORECASE)
        for layout in layouts
    ]
    return [
        TextFormat("date", pattern)
        for pattern in patterns
        if _matches_date_format(example, pattern)
    ]


def _matches_date_format(text: str, date_format: str) -> bool:
    """Return whether `text` is a valid date in `date_format`."""
    try:
        datetime.datetime.strptime(text, date_format)
    except ValueError:
        return False
    return True
