"""Row boundaries in CSV text, and the check that a stray quote does not merge rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import IO

import numpy as np

from formreg.data.readers.layout import Row
from formreg.data.text.formats import NA_MARKERS
from formreg.data.text.numbers import is_localized_number
from formreg.errors import DataError
from formreg.numerics.arrays import Array

# The text that is scanned at a time, and so the resolution of `RowIndex.offsets`.
_SEGMENT_BYTES = 2**18
# How many lines of a quoted value are compared with a data row.
_CHECKED_LINE_COUNT = 4
_LINE = re.compile(rb"[^\r\n]+")


@dataclass(frozen=True)
class RowIndex:
    """Row boundaries: `offsets` divide the text into segments, and `tail` is the last two."""

    offsets: list[int]
    tail: bytes
    has_multiline_values: bool

    @cached_property
    def max_segment_bytes(self) -> int:
        """The length of the longest segment, which bounds the length of a row."""
        return max((stop - start for start, stop in pairwise(self.offsets)), default=0)


def index_rows(stream: IO[bytes], separator: str, first_row: Row) -> RowIndex:
    """Find row boundaries in `stream`, UTF-8 data rows. Raise DataError for an unclosed quote.

    `first_row` is a typical data row, with which the lines inside a quoted value are compared.
    """
    offsets, remainder, has_multiline_values = [0], b"", False
    last_segments = [memoryview(b"")]
    while text := remainder + (new_bytes := stream.read(max(_SEGMENT_BYTES, len(remainder)))):
        limit = end = _find_line_start(text, len(text)) if new_bytes else len(text)
        for start, stop in reversed(list(_iter_multiline_values(text, end, separator))):
            has_multiline_values, line_start = True, _find_line_start(text, start)
            is_closed = stop <= limit
            if is_closed:
                is_unterminated = _spans_rows(text, start, stop, separator, first_row)
            else:
                is_unterminated = not new_bytes
            if is_unterminated:
                line = _LINE.findall(text, line_start, line_start + 80)[0].decode(errors="replace")
                raise DataError(
                    f"a quote opens in the line {line!r} and is not closed there, so the rows "
                    "after it would be read as one value. Remove it or, if that is intended, read "
                    "the file with pandas and pass the table."
                )
            if stop > end:
                end = line_start
        if end:
            offsets.append(offsets[-1] + end)
            last_segments = [last_segments[-1], memoryview(text)[:end]]
        remainder = text[end:]
    return RowIndex(offsets, b"".join(last_segments), has_multiline_values)


def iter_row_starts_reversed(text: bytes, separator: str, has_multiline: bool) -> Iterator[int]:
    """Yield the offset of each row or blank line of `text`, from the last to the first."""
    spans = list(_iter_multiline_values(text, len(text), separator)) if has_multiline else []
    start = len(text)
    while start:
        start = _find_line_start(text, start - 1 - text.endswith(b"\r\n", 0, start))
        while spans and spans[-1][1] > start:
            start = min(start, _find_line_start(text, spans.pop()[0]))
        yield start


def _find_line_start(text: bytes, offset: int) -> int:
    """Return the offset in `text` of the start of the line that contains `offset`."""
    after_line_feed = text.rfind(b"\n", 0, offset) + 1
    # A final carriage return may be the first half of a CRLF.
    return text.rfind(b"\r", after_line_feed, min(offset, len(text) - 1)) + 1 or after_line_feed


def _iter_multiline_values(text: bytes, end: int, separator: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the quoted values in `text[:end]` that contain line breaks.

    An unclosed value stops at `end + 1`.
    """
    if b'"' not in text or _are_quotes_closed(np.frombuffer(text, np.uint8, end), separator):
        return
    # A quote opens a value only at the start of a field.
    literal_quote = rb'(?<=[^%b\r\n])"' % re.escape(separator.encode())
    single_line = rb'(?:[^"]++|%b|"(?:[^"\r\n]++|"")*+")*+' % literal_quote
    for match in re.compile(single_line + rb'(?:("(?:[^"]++|"")*+)("?))?').finditer(text, 0, end):
        if match[1]:
            yield match.start(1), match.end() if match[2] else end + 1


def _are_quotes_closed(codes: Array, separator: str) -> bool:
    """Return True if the quotes in the bytes `codes` pair up within each line.

    This vectorised test is sufficient but not necessary.
    """
    marks = np.flatnonzero((codes == ord('"')) | (codes == ord("\n")) | (codes == ord("\r")))
    quotes = np.flatnonzero(codes[marks] == ord('"'))
    if len(quotes) % 2 or (quotes[1::2] - quotes[::2] > 1).any():
        return False
    openings = marks[quotes[::2]]
    preceding = codes[openings[openings > 0] - 1].tobytes()
    return not preceding.translate(None, f'"\r\n{separator}'.encode())


def _spans_rows(text: bytes, start: int, stop: int, separator: str, first_row: Row) -> bool:
    """Return whether the quoted `text[start:stop]` would be data rows without its opening quote."""
    delimiters = (b"", b"\r", b"\n", separator.encode())
    value, is_well_formed = text[start:stop], text[stop : stop + 1] in (*delimiters, b" ")
    if not is_well_formed:
        return True
    matches = islice(_LINE.finditer(text, _find_line_start(text, start)), _CHECKED_LINE_COUNT)
    first, *others = (match for match in matches if match.start() < stop)
    are_ditto_marks = value[1:2] in delimiters and value[-2:-1] in delimiters
    ends_in_inches = (
        value[-2:-1].isdigit()
        and value.count(delimiters[-1]) > 1
        and delimiters[-1] + b" " not in value
    )
    # An address of two lines can resemble two rows.
    if delimiters[-1] not in value or (len(others) < 2 and not (are_ditto_marks or ends_in_inches)):
        return False
    lines = [text[first.start() : start] + text[start + 1 : first.end()], *(m[0] for m in others)]
    return all(_is_data_row(line.decode(errors="replace"), separator, first_row) for line in lines)


def _is_data_row(line: str, separator: str, first_row: Sequence[str]) -> bool:
    """Return whether `line` has the width of `first_row`, and numbers in the same columns."""
    unquoted = re.sub(r'"[^"]*"', lambda match: match[0].replace(separator, ""), line)
    is_all_text = not any(map(is_localized_number, first_row))
    for candidate in (line, unquoted):
        cells = [cell.strip('" ') for cell in candidate.split(separator)]
        if len(cells) == len(first_row) and (is_all_text or any(map(is_localized_number, cells))):
            pairs = zip(cells, first_row, strict=True)
            numeric_cells = (
                cell for cell, reference in pairs if is_localized_number(reference.strip())
            )
            if all(is_localized_number(cell) or cell in NA_MARKERS for cell in numeric_cells):
                return True
    return False
