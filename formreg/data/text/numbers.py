"""The tests of whether one string is a number, and its parsing.

`formreg.data.text.formats` converts whole columns, in which all values must share one format.
"""

import math
import re

_PLAIN_NUMBER_TEXT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LOCALIZED_NUMBER_TEXT = re.compile(r"[-+−]?(?:\d[\d.,'’\s]*|[.,]\d+)(?:[eE][-+]?\d+)?")
_INTEGER_TEXT = re.compile(r"([-+]?[0-9]+)(?:\.0+)?")
# Only this many characters are parsed as an integer: int() raises above 4,300 digits.
_MAX_INTEGER_LENGTH = 100


def is_plain_number(text: str) -> bool:
    """Return whether `text` is a decimal number in ASCII, such as "-1.5e3", with no spaces."""
    return _PLAIN_NUMBER_TEXT.fullmatch(text) is not None


def is_localized_number(text: str) -> bool:
    """Return whether `text` may be a number in some locale, such as "1.234,5" or "1 234"."""
    return _LOCALIZED_NUMBER_TEXT.fullmatch(text) is not None


def parse_number(text: str) -> int | float | None:
    """Return `text` as a number, or None unless `is_plain_number(text)`.

    An integer is returned as an int, so that identifiers above 2**53 stay distinct.
    """
    if match := _INTEGER_TEXT.fullmatch(text[:_MAX_INTEGER_LENGTH]):
        return int(match[1])
    return float(text) if is_plain_number(text) else None


def parse_float(text: str) -> float:
    """Return `text` as a float, or NaN if it is not a number.

    Like R's as.numeric(), and unlike `parse_number`, this accepts "Inf" and surrounding spaces.
    """
    # float() accepts underscores between digits, as in "1_2".
    if "_" in text:
        return math.nan
    try:
        return float(text)
    except ValueError:
        return math.nan
