"""The columns of files: all of their rows, or one block of a stream."""

import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from formreg.data.columns import (
    ArrowColumn,
    RawColumn,
    convert_arrow_to_frame,
    convert_arrow_to_pandas,
)
from formreg.data.dataset.file_columns import ColumnConverter, is_text_type
from formreg.data.dataset.total_rows import check_for_totals
from formreg.data.metadata import SourceMetadata
from formreg.data.readers import layout
from formreg.data.stores import ColumnStore, list_index_columns
from formreg.data.text.formats import MAX_EXACT_INTEGER, PLAIN_NUMBER, TEXT, TextFormat
from formreg.data.values import Column, Factor
from formreg.errors import format_count


class FileStore(ColumnStore):
    """The rows of one `block` or, if that is None, of the whole dataset, read on demand."""

    def __init__(self, converter: ColumnConverter, block: Mapping[str, ArrowColumn] | None) -> None:
        super().__init__(converter.dataset.names)
        self._converter, self._dataset, self._block = converter, converter.dataset, block
        self._scanner = converter.scanner
        self._lock = threading.RLock()

    def find_name(self, name: str) -> str | None:
        """Return the column called `name`, or else the only one that differs from it by case."""
        return name if name in self.index_by_name else self._dataset.find_name(name)

    def list_dot_names(self) -> list[str]:
        """Return the columns that a formula's dot expands to: all but a stored index."""
        index_names = list_index_columns(next(iter(self._dataset.schemas.values())))
        return [name for name in self.names if name not in index_names]

    def explain_unknown_name(self, name: str) -> str:
        """Return the likely reason that `name` matches no column, with a remedy."""
        return self._dataset.explain_unknown_name(name)

    def prepare_columns(self, names: Iterable[str]) -> None:
        """Scan the columns `names` together. Raise DataError if a name is duplicated."""
        file_names = [
            name for name in dict.fromkeys(map(self.find_name, names)) if name is not None
        ]
        for name in file_names:
            self.get_column_index(name)
        with self._lock:
            self._scanner.scan_columns(file_names)

    def expect_plain_numbers(self) -> AbstractContextManager[None]:
        """Return the context `ColumnScanner.expect_plain_numbers`."""
        return self._scanner.expect_plain_numbers()

    def count_rows(self) -> int:
        """Return the number of rows, scanning the first column if none has been scanned."""
        if self._block is not None:
            return len(next(iter(self._block.values()), ()))
        if not self._scanner.scans:
            self.prepare_columns(self.names[:1])
        return sum(next(iter(self._scanner.scans.values())).row_counts.values())

    def _get_blocks(
        self, name: str
    ) -> tuple[list[ArrowColumn], list[dict[TextFormat, ArrowColumn]]]:
        """Return the blocks of column `name` as read and, if the scan kept them, as converted."""
        if name not in self._scanner.scans:
            self.prepare_columns([name])
        if self._block is None:
            scan = self._scanner.scans[name]
            return scan.cells, scan.values
        if self._block:
            return [self._block[name]], []
        return [pa.chunked_array([], self._dataset.get_type(name))], []

    def get_column(self, name: str) -> Column:
        """Return column `name` converted to a `Column`."""
        return self._converter.create_column(name, *self._get_blocks(name))

    def get_labels(self, name: str) -> Factor | None:
        """Return the text of column `name`, or None if `get_column` gives the same labels."""
        with self._lock:
            return self._converter.create_labels(name, self._get_blocks(name)[0])

    def _get_arrow_column(self, name: str) -> ArrowColumn:
        """Return column `name` as a DataFrame holds it. An ambiguous column stays text."""
        blocks, values = self._get_blocks(name)
        text_format = self._scanner.get_format(name)
        if text_format is None and self._dataset.get_type(name) == pa.string():
            labels = self.get_labels(name)
            assert labels is not None
            return _decode_factor(labels)
        column = self._converter.convert_blocks(name, blocks, values)
        if is_text_type(column.type):
            factor = self._converter.encode_text(column)
            return _decode_factor(factor, getattr(column.type, "ordered", None))
        if text_format == PLAIN_NUMBER and _may_round_integers(column):
            labels = self.get_labels(name)
            if labels and all(map(str.isdigit, labels.values)):
                return _decode_factor(labels)
        return column

    def get_array(self, name: str) -> RawColumn:
        """Return column `name` as a Series, a numpy array or a pandas array."""
        return convert_arrow_to_pandas(self._get_arrow_column(name))

    def to_pandas(self) -> pd.DataFrame:
        """Return the table as a DataFrame, without columns that are both unnamed and empty."""
        self.prepare_columns(self.names)
        columns = {name: self._get_arrow_column(name) for name in self.names}
        return convert_arrow_to_frame(
            {
                name: column
                for name, column in columns.items()
                if column.null_count < len(column) or not name.startswith(layout.UNNAMED_PREFIX)
            }
        )

    def get_metadata(self, names: Collection[str]) -> SourceMetadata:
        """Return the footer notes, and the formats and labels of the columns `names`."""
        notes = [
            f"Skipped {format_count(footer.row_count, 'row')} at the end of {reader.path.name}, "
            f"from {footer.first_cell[:40]!r}."
            for reader in self._dataset.readers
            if (footer := reader.get_footer()).first_cell
        ]
        text_formats, variable_labels, value_labels = {}, {}, {}
        schema = next(iter(self._dataset.schemas.values()))
        for name in sorted(names):
            if (column_name := self.find_name(name)) is None:
                continue
            if (text_format := self._scanner.get_format(column_name)) not in (None, TEXT):
                text_formats[name] = text_format
            index = schema.get_field_index(column_name)
            metadata = (schema.field(index).metadata if index >= 0 else None) or {}
            if b"label" in metadata:
                variable_labels[name] = metadata[b"label"].decode(errors="replace")
            if b"value_labels" in metadata:
                value_labels[name] = metadata[b"value_labels"].decode(errors="replace")
        return SourceMetadata(
            tuple(notes), text_formats, variable_labels, self._dataset.input_keys, value_labels
        )

    def check_last_row(self) -> None:
        """Raise DataError if a row at the end of a file may be an unlabelled total."""
        check_for_totals(self._scanner)


def _may_round_integers(column: ArrowColumn) -> bool:
    """Return whether converting `column` to pandas could round integers beyond 2**53."""
    if pa.types.is_integer(column.type) and not column.null_count:
        return False
    return abs(pc.max(column).as_py() or 0) > MAX_EXACT_INTEGER


def _decode_factor(factor: Factor, is_ordered: bool | None = None) -> ArrowColumn:
    """Return `factor` as Arrow text or, if `is_ordered` is given, as a dictionary."""
    indices = pa.array(factor.codes, mask=factor.codes < 0)
    levels = pa.array(factor.values, pa.large_string())
    if is_ordered is None:
        return pa.chunked_array([levels.take(indices)])
    return pa.chunked_array([pa.DictionaryArray.from_arrays(indices, levels, ordered=is_ordered)])
