"""Spreadsheets, which are always read whole."""

import datetime
import io
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from formreg.data.readers import layout
from formreg.data.readers.base import Reader
from formreg.data.readers.layout import Footer, Row
from formreg.data.values import format_level
from formreg.errors import DataError, format_list, import_extra
from formreg.numerics.arrays import Array

_NUMBER_TYPES = {int, float}
# Rows are transposed in batches, so that few cells exist as Python objects at a time.
_BATCH_CELL_COUNT = 20_000
_MIN_BATCH_ROW_COUNT = 200
# The size of the reads that verify a workbook's checksums.
_CHECKED_BYTES = 2**22


class SheetReader(Reader):
    """The reader of one worksheet of an Excel or OpenDocument workbook."""

    has_text_cells = True

    def _open_sheet(self) -> tuple[Any, list[Any]]:
        """Return the worksheet and its merged ranges."""
        calamine = import_extra("python_calamine", "excel")
        content = io.BytesIO(self.load_content())
        may_have_merged_cells = _verify_archive(content) if zipfile.is_zipfile(content) else True
        content.seek(0)
        try:
            with calamine.CalamineWorkbook.from_filelike(content) as book:
                name = self._choose_sheet(book.sheets_metadata, calamine)
                self.sheet_names = sorted(book.sheet_names, key=lambda other: other != name)
                sheet = book.get_sheet_by_name(name, load_merged_cells=may_have_merged_cells)
                return sheet, (sheet.merged_cell_ranges or []) if may_have_merged_cells else []
        except calamine.CalamineError as error:
            raise OSError(str(error)) from None

    def _choose_sheet(self, sheets: Sequence[Any], calamine: ModuleType) -> str:
        """Return the name of the requested sheet among `sheets`, or of the first visible one."""
        names, requested = [str(sheet.name) for sheet in sheets], self.options.sheet
        if requested is None:
            expected = calamine.SheetVisibleEnum.Visible, calamine.SheetTypeEnum.WorkSheet
            requested = next(
                (sheet.name for sheet in sheets if (sheet.visible, sheet.typ) == expected), 0
            )
        name_by_index = {str(index): name for index, name in enumerate(names)}
        name = requested if requested in names else name_by_index.get(str(requested))
        if name is None:
            raise DataError(
                f"sheet={requested!r} does not exist; the sheets are {format_list(names)}."
            )
        return str(name)

    @cached_property
    def _table_and_footer(self) -> tuple[pa.Table, Footer]:
        """The data rows as a table, and the rows that were found below them."""
        sheet, merged_ranges = self._open_sheet()
        skip = self.options.skip
        top_rows = sheet.to_python(False, nrows=(skip or 0) + layout.PROBED_ROW_COUNT)
        self.top_rows = [list(map(format_level, row)) for row in top_rows]
        header_index = layout.find_header_index(self.top_rows) if skip is None else skip
        if header_index >= len(top_rows):
            raise DataError(
                f"the sheet is empty. Choose one of {format_list(self.sheet_names)} with sheet=."
            )
        # iter_rows omits the empty columns on the left, but not the empty rows above.
        first_column = sheet.start[1]
        names = layout.create_column_names(self.top_rows[header_index])[first_column:]
        # Header cells may be merged downward, over rows that are otherwise empty.
        bottoms = (bottom for (top, _), (bottom, _) in merged_ranges if top == header_index)
        last_header_index = max(bottoms, default=header_index)
        if not any(map(any, self.top_rows[header_index + 1 : last_header_index + 1])):
            header_index = last_header_index
        columns = _collect_columns(islice(sheet.iter_rows(), header_index + 1, None), len(names))
        row_count = len(columns[0])

        def count_label(column_index: int, text: str) -> int:
            return sum(type(cell) is str and cell.strip() == text for cell in columns[column_index])

        reversed_rows: Iterator[Row] = (
            [format_level(column.item(index)) for column in columns]
            for index in reversed(range(row_count))
        )
        footer = layout.find_footer(
            reversed_rows, len(names), self.options.skip_footer, count_label
        )
        columns = [column[: row_count - footer.row_count] for column in columns]
        for (top, left), (bottom, right) in merged_ranges:
            rows = slice(top - header_index - 1, bottom - header_index)
            _fill_range(columns, rows, range(left - first_column, right - first_column + 1))
        return pa.table(list(map(self._convert_cells, columns)), names=names), footer

    def _convert_cells(self, cells: Array) -> pa.Array:
        """Return `cells` as numbers if they are all numeric, and otherwise as in a CSV file."""
        if cells.dtype == np.float64:
            return pa.array(cells)
        na_markers = ("", "NA") if self.options.keep_default_na else ("",)
        values = [
            None if type(cell) is str and cell.strip() in na_markers else cell
            for cell in cells.tolist()
        ]
        cell_types = set(map(type, values)) - {type(None)}
        if cell_types and cell_types <= _NUMBER_TYPES:
            return pa.array(values, pa.float64())
        if cell_types == {datetime.timedelta}:
            return pa.array(values)
        has_commas = any(type(value) is str and "," in value for value in values)
        return pa.array([self._format_cell(value, has_commas) for value in values], pa.string())

    def _format_cell(self, cell: object, has_commas: bool) -> str | None:
        """Return `cell` as CSV text. `has_commas` is whether its column's text has a comma."""
        if cell is None or isinstance(cell, str):
            return cell
        if isinstance(cell, bool):
            return str(cell).upper()
        text = format_level(cell)
        if not isinstance(cell, float):
            return text
        if has_commas and re.fullmatch(r"-?\d+\.\d{3}", text):
            # Beside 2,5 the number 1.234 must not be read as a grouped integer.
            text += "0"
        return text.replace(
            ".", self.options.decimal or ("," if self.options.thousands == "." else ".")
        )

    def get_schema(self) -> pa.Schema:
        """Return the schema of the worksheet's table."""
        return self._table_and_footer[0].schema

    def get_footer(self) -> Footer:
        """Return the rows that were found below the data."""
        return self._table_and_footer[1]

    def count_label(self, name: str, label: str) -> int:
        """Return how many cells of column `name` equal `label` after trimming."""
        cells = self._table_and_footer[0][name].to_pylist()
        return sum(str(cell).strip() == label for cell in cells)

    def iter_blocks(
        self, part: int, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[pa.Table]:
        """Yield the columns `names` as one table."""
        yield self._table_and_footer[0].select(names)


def _verify_archive(content: io.BytesIO) -> bool:
    """Verify the CRCs in `content`, which calamine ignores. Return whether cells may be merged."""
    with zipfile.ZipFile(content) as archive:
        may_have_merged_cells = "xl/workbook.xml" not in archive.namelist()
        for member in archive.infolist():
            with archive.open(member) as stream:
                overlap = b""
                while block := stream.read(_CHECKED_BYTES):
                    may_have_merged_cells |= (
                        b"mergeCell" in block or b"mergeCell" in overlap + block[:9]
                    )
                    overlap = block[-9:]
    return may_have_merged_cells


def _collect_columns(rows: Iterator[list[object]], width: int) -> list[Array]:
    """Transpose `rows` to `width` arrays: float64 for numeric columns, and otherwise objects."""
    batches: list[list[Array]] = [[np.empty(0)] for _ in range(width)]
    while batch := list(islice(rows, max(_BATCH_CELL_COUNT // width, _MIN_BATCH_ROW_COUNT))):
        for column_batches, cells in zip(batches, zip(*batch, strict=True), strict=True):
            is_numeric = set(map(type, cells)) <= _NUMBER_TYPES
            column_batches.append(np.array(cells, float if is_numeric else object))
    return list(map(np.concatenate, batches))


def _fill_range(columns: list[Array], rows: slice, column_indices: range) -> None:
    """Copy the value of a merged range below the header to all of its cells.

    A range across the whole table is a heading, and would become a false observation.
    """
    if len(column_indices) >= max(len(columns), 2):
        return
    if 0 <= rows.start < len(columns[0]) and 0 <= column_indices.start < len(columns):
        value = columns[column_indices.start][rows.start]
        for column in columns[column_indices.start : column_indices.stop]:
            column[rows] = value
