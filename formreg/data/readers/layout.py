"""The layout of a CSV file or worksheet: its separator, header row and footer."""

import csv
import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from statistics import mode

from formreg.data.text.numbers import is_localized_number

type Row = Sequence[str]

# How many rows at each end of a file are searched for the header and the footer.
PROBED_ROW_COUNT = 40
# How many of the last data rows are candidates for an unlabelled total.
_CHECKED_ROW_COUNT = 6
UNNAMED_PREFIX = "Unnamed: "
_DECIMAL_COMMA_COLUMN = re.compile(r"[^,\r\n]+([\r\n]+ *(-?[\d.]+(,\d+)?|[#A-Za-z][^,\s]*+) *)+\s*")
_TOTAL_LABEL = re.compile(r"(?i)((grand )?totals?|sum):?")
_NOTE_PREFIX = re.compile(r"(?i)(data )?(sources?|notes?|footnotes?) ?:|([*†©]+ ?|#+ )\S+ \S+ \S")


def infer_separator(lines: Sequence[str]) -> str:
    """Return the separator that splits `lines` into a header and rows with the most numbers.

    csv.Sniffer fails on a title, and takes decimal commas for separators.
    """
    text = "".join(lines)
    candidates = [separator for separator in "\t;|," if separator in text]
    if candidates == [","] and _DECIMAL_COMMA_COLUMN.fullmatch(text):
        return ";"
    if len(candidates) < 2:
        return [*candidates, ","][0]
    tables = {}
    for separator in candidates:
        rows = [row for row in csv.reader(lines, delimiter=separator) if len(row) > 1]
        width = mode(map(len, rows)) if rows else 0
        tables[separator] = [row for row in rows if len(row) == width]

    def score_separator(separator: str) -> tuple[int, int]:
        """Return the sort key of `separator`: its count of numeric cells, then of rows."""
        rows = tables[separator]
        counts = [sum(is_localized_number(cell.strip()) for cell in row) for row in rows]
        is_table = 2 * len(rows) > max(map(len, tables.values())) and counts[0] == 0
        return sum(counts) + 1 if is_table else 0, len(rows)

    return max(candidates, key=score_separator)


def find_header_index(rows: Sequence[Row]) -> int:
    """Return the index of the first of `rows` that fills more than half of the table's columns."""
    if rows and len(rows[0]) == max(map(len, rows)) and all(map(str.strip, rows[0])):
        return 0
    filled = [[index for index, cell in enumerate(row) if cell.strip()] for row in rows]
    counts = Counter(len(indices) for indices in filled if indices)
    width = max(counts, key=lambda count: (counts[count] > 1, count), default=0)
    for row_index, indices in enumerate(filled):
        # The header of two columns may leave the first, an index, unnamed.
        if 2 * len(indices) > width or (width == 2 and indices == [1]):
            return row_index
    return 0


def create_column_names(header: Row) -> list[str]:
    """Return the trimmed names in `header`. An unnamed column is named as by pandas."""
    return [name.strip() or f"{UNNAMED_PREFIX}{index}" for index, name in enumerate(header)]


class CommaEvidence(IntEnum):
    """The evidence in a file's cells that a number such as `1.234` has a thousands point."""

    NONE = 0
    # A cell is like 2,5: the column is ambiguous if some of its values have no point.
    DECIMAL_COMMA = 1
    # A cell is like 1.234,5: the column is ambiguous.
    THOUSANDS_POINT = 2


def find_comma_evidence(rows: Sequence[Row], is_comma_separated: bool) -> CommaEvidence:
    """Return the strongest evidence of decimal commas in the cells of `rows`."""
    text = "\n".join(map("\n".join, rows))
    if "," not in text:
        return CommaEvidence.NONE
    if re.search(r"(?m)^ *-?[\d.]+\.\d{3},\d+ *$", text):
        return CommaEvidence.THOUSANDS_POINT
    if is_comma_separated or not re.search(r"(?m)^ *-?(0,\d+|\d+,(\d\d?|\d{4,})) *$", text):
        return CommaEvidence.NONE
    return CommaEvidence.DECIMAL_COMMA


@dataclass(frozen=True)
class Footer:
    """The rows below the data.

    Attributes
    ----------
    row_count : int
        The number of rows to skip.
    first_cell : str
        The label of the first skipped row, or "" if no footer was inferred.
    last_rows : sequence of (int, Row)
        The last non-empty data rows, bottom first, each with the number of rows below it. Empty if
        a labelled total or `skip_footer` ends the data.
    """

    row_count: int
    first_cell: str
    last_rows: Sequence[tuple[int, Row]]


def find_footer(
    reversed_rows: Iterable[Row],
    width: int,
    skip_footer: int | None,
    count_label: Callable[[int, str], int],
) -> Footer:
    """Find a last row labelled as a total, and the notes below the data.

    `reversed_rows` runs upward from the end of the table, and has `[]` for a blank line.
    `count_label(column_index, label)` returns how many rows of the table have that label.
    """
    rows = iter(reversed_rows)
    if skip_footer is not None:
        row_count = 0
        while skip_footer and (row := next(rows, None)) is not None:
            row_count, skip_footer = row_count + 1, skip_footer - bool(row)
        return Footer(row_count, "", ())
    blank_indices: list[int] = []

    def iter_filled_rows() -> Iterator[tuple[int, Row]]:
        """Yield the non-empty rows with their indices, and record those of blank lines."""
        for index, row in enumerate(rows):
            if _get_filled_cells(row):
                yield index, row
            elif not row:
                blank_indices.append(index)

    filled_rows = iter_filled_rows()
    candidates = []
    for candidate in islice(filled_rows, PROBED_ROW_COUNT):
        candidates.append(candidate)
        if not _may_be_note(candidate[1], width):
            break
    totals = (rank for rank, (_, row) in enumerate(candidates) if _is_total(row, count_label))
    total_rank = next(totals, None)
    skipped_count = _count_notes(candidates, width) if total_rank is None else total_rank + 1
    remaining = [*candidates[skipped_count:], *islice(filled_rows, _CHECKED_ROW_COUNT)]
    row_count, first_cell = 0, ""
    if skipped_count:
        top_index, top_row = candidates[skipped_count - 1]
        # The empty rows above the footer belong to it.
        row_count, first_cell = remaining[0][0] if remaining else top_index + 1, _get_label(top_row)
    checked = remaining[:_CHECKED_ROW_COUNT] if total_rank is None else []
    last_rows = [(index - bisect(blank_indices, index), row) for index, row in checked]
    return Footer(row_count, first_cell, last_rows)


def list_total_candidates(rows: Sequence[tuple[int, Row]]) -> list[int]:
    """Return the indices in `Footer.last_rows` of rows that may be totals despite those below."""
    return [
        rank
        for rank, (_, row) in enumerate(rows)
        if any(map(_TOTAL_LABEL.fullmatch, _get_filled_cells(row)))
        or all(len(_get_filled_cells(below)) == 1 for _, below in rows[:rank])
    ]


def _count_notes(candidates: Sequence[tuple[int, Row]], width: int) -> int:
    """Return how many of the last rows, `candidates`, are notes and not incomplete data rows."""
    note_count = 0
    for rank, (index, row) in enumerate(candidates):
        cells = _get_filled_cells(row)
        if not _may_be_note(row, width):
            break
        follows_empty_row = rank + 1 < len(candidates) and candidates[rank + 1][0] > index + 1
        is_prose = len(cells[0].split()) > 2 and not any(map(is_localized_number, cells))
        if _NOTE_PREFIX.match(cells[0]) or (is_prose and (len(row) != width or follows_empty_row)):
            note_count = rank + 1
        elif not is_prose:
            break
    return note_count


def _get_filled_cells(row: Row) -> list[str]:
    """Return the non-empty cells of `row`, trimmed."""
    return [text for cell in row if (text := cell.strip(" \t\xa0\x1a"))]


def _get_label(row: Row) -> str:
    """Return the cell of `row` that labels a total, or else its first non-empty cell."""
    cells = _get_filled_cells(row)
    return next(filter(_TOTAL_LABEL.fullmatch, cells), cells[0])


def _may_be_note(row: Row, width: int) -> bool:
    """Return whether `row` starts with text and does not fill a table of `width` columns."""
    cells = _get_filled_cells(row)
    is_partial = len(row) != width or (len(cells) == 1 and width > 1)
    return is_partial and not is_localized_number(cells[0])


def _is_total(row: Row, count_label: Callable[[int, str], int]) -> bool:
    """Return whether `row` has a label such as "Total" that occurs once in its column."""
    return any(
        _TOTAL_LABEL.fullmatch(cell.strip()) and count_label(index, cell.strip()) <= 1
        for index, cell in enumerate(row)
    )
