"""The CSV and xlsx writers. Text cells are never written as spreadsheet formulas."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from formreg.errors import import_extra
from formreg.tables.blocks import (
    LABEL_COLUMN,
    STARS_COLUMN,
    DocumentBlock,
    Heading,
    TableBlock,
    Text,
)

type _RowStyle = Literal["plain", "bold", "header"]

_FORMULA_PREFIXES = ("=", "+", "-", "@")
# Column widths, in characters.
_NUMBER_WIDTH = 11
_MAX_TEXT_WIDTH = 70
_COLUMN_PADDING = 2


def write_csv(blocks: Iterable[DocumentBlock], path: Path) -> None:
    """Write the main table of `blocks` to `path`, at full precision.

    A CSV file holds one table. The main table is the longest, preferring those with row labels.
    """
    main_table = max(
        (block for block in blocks if isinstance(block, TableBlock)),
        key=lambda table: (table.column_types[0] == LABEL_COLUMN, len(table.rows)),
    )
    # Excel needs the byte-order mark to detect UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as stream:
        csv.writer(stream).writerows(
            map(_escape_csv_value, row) for row in _iter_value_rows(main_table)
        )


def write_xlsx(blocks: Sequence[DocumentBlock], path: Path) -> None:
    """Write `blocks`, except images, to `path` as one worksheet."""
    xlsxwriter = import_extra("xlsxwriter", "excel")
    with xlsxwriter.Workbook(path, {"in_memory": True}) as workbook:
        worksheet = workbook.add_worksheet()
        cell_formats = {
            "plain": None,
            "bold": workbook.add_format({"bold": True}),
            "header": workbook.add_format({"bold": True, "bottom": 1}),
        }
        for row_index, (row, style) in enumerate(_iter_worksheet_rows(blocks)):
            for column_index, value in enumerate(row):
                if isinstance(value, int | float) and math.isfinite(value):
                    worksheet.write_number(row_index, column_index, value, cell_formats[style])
                elif not _is_missing(value):
                    text = str(value).encode(errors="backslashreplace").decode()
                    worksheet.write_string(row_index, column_index, text, cell_formats[style])
        for column_index, width in _compute_worksheet_widths(blocks).items():
            worksheet.set_column(column_index, column_index, width + _COLUMN_PADDING)


def _is_missing(value: object) -> bool:
    """Return whether `value` is None or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _escape_csv_value(value: object) -> object:
    """Return `value`, with "" if missing and an apostrophe before text that starts a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return "" if _is_missing(value) else value


def _iter_value_rows(table: TableBlock) -> Iterator[list[object]]:
    """Yield the header and the unformatted rows of `table`, without significance stars."""
    if table.value_header:
        yield from map(list, (table.value_header, *table.values))
        return
    for row in (table.header, *table.values):
        yield [
            value
            for value, column_type in zip(row, table.column_types, strict=True)
            if column_type != STARS_COLUMN
        ]


def _iter_worksheet_rows(
    blocks: Iterable[DocumentBlock],
) -> Iterator[tuple[Sequence[object], _RowStyle]]:
    """Yield the values and style of each row of `blocks`, with an empty row after each table."""
    for block in blocks:
        match block:
            case TableBlock():
                yield from (([line], "bold") for line in block.caption.split("\n") if line)
                header, *rows = _iter_value_rows(block)
                yield header, "header"
                yield from ((row, "plain") for row in rows)
                yield [], "plain"
            case Heading():
                yield from (([line], "bold") for line in block.text.split("\n"))
            case Text():
                yield from (([line], "plain") for line in block.text.split("\n"))


def _compute_worksheet_widths(blocks: Iterable[DocumentBlock]) -> dict[int, int]:
    """Return the width in characters that the tables in `blocks` need, by column index."""
    widths: dict[int, int] = {}
    for block in blocks:
        if isinstance(block, TableBlock):
            for row in _iter_value_rows(block):
                for index, value in enumerate(row):
                    width = len(value) if isinstance(value, str) else _NUMBER_WIDTH
                    widths[index] = max(widths.get(index, 0), min(width, _MAX_TEXT_WIDTH))
    return widths
