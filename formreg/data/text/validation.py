"""Detection of text columns that hold numbers, dates or near-duplicate levels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from formreg.data.text.numbers import is_localized_number, is_plain_number
from formreg.errors import DataError, format_list

# Above this many distinct values, text that resembles numbers is never taken as labels.
_MAX_LABEL_COUNT = 20
# Up to this many values such as '10 mg' or '0.5' are taken as labels.
_MAX_DOSE_COUNT = 8
# Fewer distinct numbers or dates than this are no evidence against labels.
_MIN_DISTINCT_VALUES = 3
# These limits bound the time that the regular expressions take.
_MAX_EXAMINED_COUNT, _MAX_EXAMINED_LENGTH = 2000, 60
_MAX_LISTED_GROUP_COUNT = 6

_SIGN = "[-+−–]?"
_DECIMAL_COMMA = re.compile(r"\s*[-+]?[0-9]*,[0-9]+(?:[eE][-+]?[0-9]+)?\s*")
_GROUPED_DIGITS = re.compile(
    r"\s*[-+]?[1-9][0-9]{0,2}(?:([,.'’\s_])[0-9]{3})(?:\1[0-9]{3})*(?:[.,][0-9]+)?\s*"
)
_NUMBER_WITH_SYMBOLS = re.compile(
    rf"\s*[(<>~='\"]*{_SIGN}\s*(?:[$€£¥₹]|R\$|US\$|USD|EUR|GBP|CHF)?\s*{_SIGN}"
    rf"\d[\d.,'’\s]*(?:[eE]{_SIGN}\d+)?(?:\s*[^\d\s][^\d]{{0,10}}[23]?)?\s*"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"\s*(?:[a-z]{{3,9}},?\s+)?(?:\d{{1,4}}([-/.])\s?\d{{1,2}}\1\s?\d{{1,4}}|\d{{4}}[-/]\d\d?\b(?!\d)"
    rf"|\d\d?(?:st|nd|rd|th)?[-.\s]+{_MONTH}[-,\s]+\d{{2,4}}|{_MONTH}[-\s]+\d\d?\w*,?[-\s]*\d{{2,4}}"
    r"|\d\d?:\d\d)(?:[T\s:.,].*)?",
    re.IGNORECASE,
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_LOCAL_DATE = re.compile(
    rf"\s*(?:(?:\d\d?([-/.])\d\d?\1\d{{4}}|\d\d?/\d\d?/\d\d|\d{{4}}([/.])\d\d?\2\d\d?"
    rf"|\d\d?[-.\s]+{_MONTH}[-\s]+\d{{2,4}}|{_MONTH}\s+\d\d?,?\s+\d{{4}})(?:[T\s,].*)?)",
    re.IGNORECASE,
)
_BOUND = rf"{_SIGN}[$€£]?\d[\d.,]*[%kK]?"
# A range of numbers: 3+, <5, 10-19.
_NUMBER_RANGE = re.compile(
    rf"\s*(?:(?:[<>]=?|[≤≥]|under|over|(?:less|fewer|more) than)\s*{_BOUND}|{_BOUND}\s*"
    rf"(?:\+|(?:[-–]|to)\s*{_BOUND}|(?:or|and) (?:more|less|fewer|over|above|under|older)))\s*",
    re.IGNORECASE,
)
# An integer code, a range, a month or a time of day.
_LABEL = re.compile(rf"[-+]?\d+|{_NUMBER_RANGE.pattern}|\d\d?:\d\d", re.IGNORECASE)
_WIDTH_VARIANT = re.compile("[\uff00-\uffef]+")
_INVISIBLE = re.compile("[\0-\x08\x0e-\x1f\x7f\xad\u200b\u200e\u200f\u2060\ufeff]")


def diagnose_text_values(values: Sequence[str]) -> str | None:
    """Explain why the distinct `values` were not parsed, if most of them are numbers or dates.

    The result is a clause to follow the column's name, with a remedy. It is None for other text.
    """
    sample = [value[:_MAX_EXAMINED_LENGTH] for value in values[:_MAX_EXAMINED_COUNT]]
    dates = [value for value in sample if _DATE.fullmatch(value)]
    if 2 * len(dates) > len(sample):
        return _explain_dates(dates)
    plain = list(filter(_is_padded_number, sample))
    formatted = [
        value
        for value in sample
        if not _is_padded_number(value) and _NUMBER_WITH_SYMBOLS.fullmatch(value)
    ]
    if 2 * (len(plain) + len(formatted)) <= len(sample):
        return None
    other_count = sum(not _DECIMAL_COMMA.fullmatch(value) for value in formatted)
    grouped = [value for value in formatted if _GROUPED_DIGITS.fullmatch(value)]
    if 2 * len(grouped) > len(formatted) and (other_count or len(grouped) == len(formatted)):
        return _explain_thousands_separators(grouped)
    if 2 * other_count < len(formatted):
        return _explain_decimal_commas(formatted, values)
    if len(formatted) > len(plain):
        return (
            f"holds numbers with units or symbols, such as {format_list(formatted, 3)}. "
            "Remove these, so that only the number is left"
        )
    if non_numbers := [value for value in values if not _is_padded_number(value)]:
        return _explain_non_numbers(non_numbers)
    return (
        f"holds numbers as text, such as {format_list(plain, 3)}. Convert it with "
        "pd.to_numeric or, in a file, correct its other values or pass na="
    )


def _is_padded_number(text: str) -> bool:
    """Return whether `text` is a plain number, apart from surrounding whitespace."""
    return is_plain_number(text.strip())


def _explain_dates(dates: Sequence[str]) -> str:
    """Return the diagnosis of a text column that holds `dates`."""
    if 0 < sum(bool(_ISO_DATE.match(date)) for date in dates) < len(dates):
        return (
            f"holds ISO dates among others, such as {format_list(dates, 3)}. A spreadsheet that "
            "converted only some may have swapped their days and months. Use one format"
        )
    return (
        f"holds dates as text, such as {format_list(dates, 3)}. Use fr.File with "
        "date_format='%d/%m/%Y' or the column's format, or convert with pd.to_datetime"
    )


def _explain_non_numbers(non_numbers: Sequence[str]) -> str:
    """Return the diagnosis of a column that is numeric except for `non_numbers`."""
    return (
        f"holds numbers, but also {format_list(non_numbers)}. Correct these, or use fr.File with "
        f"na={non_numbers[:3]!r} if they mean missing or are a row of units"
    )


def _explain_decimal_commas(examples: Sequence[str], values: Sequence[str]) -> str:
    """Return the diagnosis of a column of `values`, of which `examples` have decimal commas."""
    non_numbers = [
        value
        for value in values
        if not _DECIMAL_COMMA.fullmatch(value) and not value.strip(" +-").isdigit()
    ]
    na_option = f", na={non_numbers[:3]!r} if those mean missing" if non_numbers else ""
    return (
        f"holds numbers with decimal commas, such as {format_list(examples, 3)}. Use fr.File with "
        f"decimal=','{na_option}"
    )


def _explain_thousands_separators(examples: Sequence[str]) -> str:
    """Return the diagnosis of a column whose `examples` have thousands separators."""
    longest = max(examples, key=len).strip()
    marks = [mark for mark in longest if not mark.isdigit() and mark not in "+-"]
    options = f"thousands={marks[0]!r}"
    if marks[-1] == "," and marks[0] != ",":
        options += ", decimal=','"
    elif marks == [","]:
        options += " or, if that is a decimal comma, decimal=','"
    return (
        f"holds numbers with digit separators, such as {format_list(examples, 3)}. Use fr.File "
        f"with {options}"
    )


def explain_text_column(name: str, values: Sequence[str]) -> str:
    """Return the message for column `name`, which must be numeric but has the text `values`."""
    diagnosis = diagnose_text_values(values) or f"is text, such as {format_list(values, 3)}"
    return f"{name} {diagnosis}."


def check_text_levels(name: str, levels: Sequence[str], unused: Sequence[str] = ()) -> None:
    """Raise DataError if the `levels` of text column `name` appear to be numbers or dates.

    `unused` are the values of dropped rows, which may be the reason that the column is text.
    """
    examined_levels = levels[:_MAX_EXAMINED_COUNT]
    if not any(character.isdigit() for level in examined_levels for character in level):
        return
    values, diagnosis = [*levels, *unused], None
    if _may_be_measurements(levels) and (diagnosis := diagnose_text_values(levels)):
        diagnosis = diagnose_text_values(values) or diagnosis
    elif sum(is_localized_number(level.strip()) for level in levels) >= _MIN_DISTINCT_VALUES:
        non_numbers = [
            value
            for value in values
            if not (is_localized_number(value.strip()) or _NUMBER_RANGE.fullmatch(value))
        ]
        diagnosis = _explain_non_numbers(non_numbers) if non_numbers else None
    if diagnosis is not None:
        raise DataError(
            f"column {name!r} {diagnosis}. As text, it would be a factor with {len(levels):,} "
            f"levels; if that is intended, write C({name})."
        )


def _may_be_measurements(levels: Sequence[str]) -> bool:
    """Return whether number-like or date-like `levels` are unlikely to be meant as labels."""
    if len(levels) > _MAX_LABEL_COUNT:
        return True
    patterns = (_DECIMAL_COMMA, _LOCAL_DATE)
    match_counts = (sum(map(bool, map(pattern.fullmatch, levels))) for pattern in patterns)
    if any(count >= _MIN_DISTINCT_VALUES for count in match_counts):
        return True
    if any(map(_ISO_DATE.match, levels)) and any(map(_LOCAL_DATE.fullmatch, levels)):
        return True
    return len(levels) > _MAX_DOSE_COUNT and not all(map(_LABEL.fullmatch, levels))


def check_near_duplicates(name: str, levels: Sequence[str]) -> None:
    """Raise DataError if two `levels` of text column `name` may be spellings of one level."""
    groups = defaultdict(list)
    for level in levels:
        groups[_fold_spelling(level)].append(level)
    if len(groups) == len(levels):
        return
    duplicates = [
        " and ".join(map(_format_quoted_level, group)) for group in groups.values() if group[1:]
    ]
    if len(duplicates) > _MAX_LISTED_GROUP_COUNT:
        duplicates[_MAX_LISTED_GROUP_COUNT:] = ["..."]
    raise DataError(
        f"{name} has levels that differ only by case, spaces, character width, Unicode form or "
        f"a final period: {'; '.join(duplicates)}. If they are one level, correct the data or "
        f"write tolower({name}) or trimws({name}); if they differ, write C({name})."
    )


def _fold_spelling(level: str) -> str:
    """Return `level` without differences of case, spacing, width, Unicode form or final period."""
    if not (level.isascii() and level.isprintable()):
        # NFKC would also equate x² with x2.
        half_width = _WIDTH_VARIANT.sub(
            lambda match: unicodedata.normalize("NFKC", match[0]), level
        )
        level = _INVISIBLE.sub("", unicodedata.normalize("NFC", half_width))
    collapsed = " ".join(level.casefold().split())
    return collapsed.removesuffix(".") or collapsed


def _format_quoted_level(level: str) -> str:
    """Return `level` quoted, with escapes if it is not in Unicode form NFC."""
    return repr(level) if unicodedata.is_normalized("NFC", level) else ascii(level)
