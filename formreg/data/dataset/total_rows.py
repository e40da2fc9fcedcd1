"""The check for a row of totals that the footer's labels did not identify."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from formreg.data.dataset.column_scans import ColumnScanner
from formreg.data.readers import layout
from formreg.data.readers.base import Reader, wrap_read_errors
from formreg.data.text.formats import NA_MARKERS, PLAIN_NUMBER, TextFormat, convert_text_column
from formreg.data.text.numbers import is_localized_number
from formreg.errors import DataError

# In a shorter table, or with fewer nonzero sums, a row can equal the sums by chance.
_MIN_ROW_COUNT, _MIN_NONZERO_SUM_COUNT = 6, 2
# A saved total may be the sum of values that had more digits than those saved.
_SUM_RTOL, _SUM_ATOL = 1e-5, 1e-6

type Record = dict[str, str]


def check_for_totals(scanner: ColumnScanner) -> None:
    """Raise DataError if a row at the end of a file holds the sums of the rows above it."""
    for reader, schema in scanner.dataset.schemas.items():
        last_rows = reader.get_footer().last_rows
        names = schema.names if last_rows else []
        records = [dict(zip(names, map(str.strip, row), strict=False)) for _, row in last_rows]
        with wrap_read_errors(reader.path, scanner.dataset.options):
            for rank in layout.list_total_candidates(last_rows):
                if _is_total(scanner, reader, records[rank], records[:rank]):
                    raise DataError(
                        f"every number in {'a row near the end' if rank else 'the last row'} "
                        "equals the sum of the rows above it. If it is a total, use fr.File with "
                        f"skip_footer={last_rows[rank][0] + 1}; if it is data, skip_footer=0."
                    )


def _is_total(
    scanner: ColumnScanner, reader: Reader, record: Record, records_below: Sequence[Record]
) -> bool:
    """Return whether every number in `record` is the sum of its column's rows above it.

    `records_below` are the later rows of the file of `reader`, which the sums exclude.
    """

    def get_total(name: str) -> float | None:
        """Return the record's number in column `name` if it is the sum of those above it."""
        scan, text_format = scanner.scans[name], scanner.get_format(name)
        if not text_format or text_format.kind != "number":
            return None
        total = _parse_cell(record[name], text_format)
        below = sum(_parse_cell(other.get(name, ""), text_format) for other in records_below)
        above = scan.compute_total(reader, text_format) - total - below
        is_sum = math.isclose(above, total, rel_tol=_SUM_RTOL, abs_tol=_SUM_ATOL)
        return total if is_sum and scan.row_counts[reader] >= _MIN_ROW_COUNT else None

    names = [name for name, cell in record.items() if is_localized_number(cell)]
    # The columns that are already scanned nearly always decide it, at no cost.
    scanned_totals = (get_total(name) for name in names if name in scanner.scans)
    if len(names) < _MIN_NONZERO_SUM_COUNT or None in scanned_totals:
        return False
    # A column that the model does not use must not raise.
    with suppress(DataError):
        scanner.scan_columns(names)
        totals = list(map(get_total, names))
        labels = {
            name: cell
            for name, cell in record.items()
            if name not in names and cell not in NA_MARKERS
        }
        return (
            None not in totals
            and sum(abs(total or 0) > _SUM_ATOL for total in totals) >= _MIN_NONZERO_SUM_COUNT
            # A label that other rows have too is a level, so the row is data.
            and all(reader.count_label(name, cell) <= 1 for name, cell in labels.items())
        )
    return False


def _parse_cell(cell: str, text_format: TextFormat) -> float:
    """Return the number in `cell`, parsed as `text_format` or as plain, or 0 if it has none."""
    for candidate in (text_format, PLAIN_NUMBER):
        if (parsed := convert_text_column(pa.array([cell]), candidate)) is not None:
            return float(np.nan_to_num(parsed[0].as_py()))
    return 0.0
