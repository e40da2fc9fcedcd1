"""Encoding of a file's columns as factors, with normalized labels."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formreg.data.columns import ArrowColumn
from formreg.data.text.formats import MAX_EXACT_INTEGER, TextFormat, normalize_number_text
from formreg.data.values import Factor
from formreg.numerics.arrays import Array

# float64 holds every decimal number of this many digits.
_EXACT_DIGIT_COUNT = 15
_ZERO_SUFFIX = re.compile(r"([-+]?[0-9]+)\.0+")


def _normalize_category(text: str) -> str:
    """Return `text` trimmed and in Unicode form NFC."""
    return unicodedata.normalize("NFC", text.strip())


def _normalize_number_label(marks: str, text: str) -> str:
    """Return the label of `text`, a number written with the separators `marks`."""
    with suppress(ValueError):
        text = normalize_number_text(pa.array([text.strip()]), marks)[0].as_py()
    return normalize_label(text)


def normalize_label(text: str) -> str:
    """Return `text` in Unicode form NFC, trimmed, and with `4.0` written as `4`."""
    text = _normalize_category(text)
    return match[1] if text.endswith("0") and (match := _ZERO_SUFFIX.fullmatch(text)) else text


def encode_text(
    cells: ArrowColumn, na_values: Collection[str], *, is_csv_text: bool, is_na_missing: bool
) -> Factor:
    """Return the factor of `cells`, a text column or a dictionary column that keeps its order.

    The CSV parser has already made a bare `NA` missing and kept a quoted one. So in CSV text `NA`
    is missing here only if it has spaces around it.
    """

    def create_label(cell: str | None) -> str | None:
        """Return the label of `cell`, or None if it is a missing value."""
        if cell is None or (trimmed := cell.strip()) in na_values:
            return None
        if is_csv_text and trimmed != cell:
            if trimmed == "NA" and is_na_missing:
                return None
            # After a separator and a space, the parser takes quotes literally.
            if cell[0] == " " and len(trimmed) > 1 and trimmed[0] == trimmed[-1] == '"':
                return normalize_label(trimmed[1:-1]) or None
        return _normalize_category(trimmed) if is_declared else normalize_label(trimmed)

    is_declared = pa.types.is_dictionary(cells.type)
    encoded = _encode_dictionary(cells)
    codes, values = _merge_labels(encoded, map(create_label, encoded.dictionary.to_pylist()))
    if is_declared:
        ranks, is_ordered = list(range(len(values))), cells.type.ordered
        return Factor(codes, values, ranks, normalize=_normalize_category, is_ordered=is_ordered)
    return Factor(codes, values, is_text=True, normalize=normalize_label)


def encode_number_text(cells: ArrowColumn, text_format: TextFormat) -> Factor:
    """Return the factor of `cells`, numbers in `text_format`. Levels sort by value, then text."""
    encoded = _encode_dictionary(cells)
    labels = normalize_number_text(encoded.dictionary, text_format.pattern).to_pylist()
    codes, values = _merge_labels(encoded, map(normalize_label, labels))
    ranks = [(float(text), text) for text in values]
    normalize = partial(_normalize_number_label, text_format.pattern)
    return Factor(codes, values, ranks, is_text=True, normalize=normalize)


def encode_long_integers(column: ArrowColumn) -> Factor | None:
    """Return the factor of the integer `column` if floats would round it, or else None."""
    extremes = pc.min_max(column).as_py()
    if (
        not column.null_count
        or max(abs(value or 0) for value in extremes.values()) <= MAX_EXACT_INTEGER
    ):
        return None
    encoded = _encode_dictionary(column)
    return Factor(encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist())


def are_canonical_numbers(cells: ArrowColumn, text_format: TextFormat) -> bool:
    """Return whether all `cells` are written as their numbers print, apart from a `.0` suffix."""
    labels = normalize_number_text(cells, text_format.pattern)
    is_canonical = pc.and_(
        pc.match_substring_regex(labels, r"^((0|-?[1-9]\d*)(\.0+)?|-?(0|[1-9]\d*)\.\d*[1-9])$"),
        pc.less_equal(pc.utf8_length(labels), _EXACT_DIGIT_COUNT),
    )
    return bool(pc.all(is_canonical, min_count=0).as_py())


def _encode_dictionary(cells: ArrowColumn) -> pa.DictionaryArray:
    """Dictionary-encode `cells` as one contiguous array."""
    encoded = pc.dictionary_encode(cells)
    return encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded


def _merge_labels(
    encoded: pa.DictionaryArray, labels: Iterable[str | None]
) -> tuple[Array, list[str]]:
    """Return codes and distinct labels, given the `labels` (or None) of `encoded`'s entries."""
    code_by_label: dict[str, int] = {}
    new_codes = [
        -1 if text is None else code_by_label.setdefault(text, len(code_by_label))
        for text in labels
    ]
    indices = encoded.indices
    codes = (indices.cast(pa.int32()).fill_null(-1) if indices.null_count else indices).to_numpy()
    if len(code_by_label) < len(new_codes) or codes.dtype.kind == "u":
        codes = np.array([*new_codes, -1], np.int32).take(codes)
    return codes, list(code_by_label)
