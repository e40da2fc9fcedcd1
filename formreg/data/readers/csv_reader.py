"""CSV and TSV files, parsed by Arrow in blocks of whole rows."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from formreg.data.readers import layout
from formreg.data.readers.base import Reader
from formreg.data.readers.csv_rows import RowIndex, index_rows, iter_row_starts_reversed
from formreg.data.readers.layout import Footer, Row
from formreg.data.text.formats import ERROR_CODES
from formreg.errors import DataError
from formreg.parallel import get_worker_count

# The text that one call to Arrow's parser takes, and that one chunk of a stream holds.
_BLOCK_BYTES = 16 * 2**20
# The decompressed text from which the compression ratio is estimated.
_SAMPLED_BYTES = 4 * 2**20
# The ratio that is assumed for a file too small to sample.
_TYPICAL_COMPRESSION_RATIO = 4
# The lower bound on memory for each byte of text, which applies to files with long cells.
_MIN_MEMORY_RATIO = 0.4
# The minimum text that one of Arrow's threads parses.
_ARROW_BLOCK_BYTES = 2**19
_FRACTION = re.compile(r" *-?\d*\.\d+([eE][-+]?\d+)? *")


class CsvReader(Reader):
    """The reader of delimited text, whose separator, header and footer are inferred."""

    has_text_cells = True

    @contextmanager
    def _open_text(self, offset: int = 0) -> Iterator[pa.NativeFile]:
        """Yield the text as a UTF-8 stream, positioned at the byte `offset`."""
        source = self.open_stream() if self._content is None else pa.BufferReader(self._content)
        with source as stream:
            text = pa.transcoding_input_stream(stream, self.options.encoding or "utf-8", "utf-8")
            if self._is_seekable:
                text.seek(offset)
            else:
                text.read(offset)
            yield text

    @property
    def _is_seekable(self) -> bool:
        """Whether byte offsets in the text are also offsets in the underlying stream."""
        is_utf8 = codecs.lookup(self.options.encoding or "utf-8").name == "utf-8"
        return is_utf8 and not (self.is_compressed and self._content is None)

    @cached_property
    def _top_lines(self) -> list[str]:
        """The lines of the first rows. Undecodable bytes are kept as surrogates."""
        with self._open_text() as stream:
            text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
            lines = list(islice(text, (self.options.skip or 0) + layout.PROBED_ROW_COUNT))
        if not "".join(lines).strip("\ufeff \t\r\n"):
            raise DataError("the file is empty.")
        if lines[0].count("\0") > len(lines[0]) // 4:
            # UTF-16, or a binary file.
            raise UnicodeError
        return lines

    def _parse_lines(self, lines: Sequence[str]) -> Any:
        """Return a `csv.reader` over `lines`."""
        # A cell can exceed the csv module's limit, as a polygon in well-known text can.
        csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
        return csv.reader(lines, delimiter=self._separator)

    @cached_property
    def _lines(self) -> list[str]:
        """The first lines, without a byte order mark."""
        return [self._top_lines[0].removeprefix("\ufeff"), *self._top_lines[1:]]

    @cached_property
    def _separator(self) -> str:
        """The field separator, given or inferred."""
        csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, self._lines))))
        return self.options.sep or layout.infer_separator(self._lines[self.options.skip or 0 :])

    @property
    def is_comma_separated(self) -> bool:  # type: ignore[override]
        """Whether the field separator is a comma."""
        return self._separator == ","

    @cached_property
    def top_rows(self) -> list[Row]:  # type: ignore[override]
        """The first rows, including any titles."""
        return list(self._parse_lines(self._lines))

    @cached_property
    def _header_index(self) -> int:
        """The index of the header in `top_rows`."""
        start = self.options.skip
        if start is None:
            return layout.find_header_index(self.top_rows)
        if not any(self.top_rows[start:]):
            raise DataError(f"skip={start} leaves no header row.")
        return next(index for index in range(start, len(self.top_rows)) if self.top_rows[index])

    @cached_property
    def _names(self) -> list[str]:
        """The column names."""
        header = self.top_rows[self._header_index]
        header = [re.sub(r'^ +"(.*)"$', r"\1", name) for name in header]
        return layout.create_column_names(
            [name.encode(errors="surrogateescape").decode(errors="replace") for name in header]
        )

    @cached_property
    def _data_offset(self) -> int:
        """The byte offset of the first row after the header."""
        rows = self._parse_lines(self._lines)
        list(islice(rows, self._header_index + 1))
        text = "".join(self._top_lines[: rows.line_num]).encode(errors="surrogateescape")
        # This checks the quotes of the header.
        index_rows(io.BytesIO(text.removeprefix(codecs.BOM_UTF8)), self._separator, self._first_row)
        return len(text)

    @cached_property
    def _first_row(self) -> Row:
        """The first data row that has the header's width, or else the header."""
        rows = self.top_rows[self._header_index + 1 :]
        return next((row for row in rows if len(row) == len(self._names)), self._names)

    @cached_property
    def _row_index(self) -> RowIndex:
        """The row boundaries of the text after the header."""
        with self._open_text(self._data_offset) as stream:
            return index_rows(stream, self._separator, self._first_row)

    def get_schema(self) -> pa.Schema:
        """Return a schema in which every column is unconverted text."""
        return pa.schema([(name, pa.string()) for name in self._names])

    def estimate_memory_bytes(self) -> int:
        """Estimate the table's size from the file size and the first rows, at 8 bytes a cell."""
        lines = self._lines[-layout.PROBED_ROW_COUNT // 2 :]
        cell_count = sum(line.count(self._separator) + 1 for line in lines)
        text_bytes = self.stamp[0] * self._estimate_compression_ratio()
        return int(text_bytes * max(8 * cell_count / sum(map(len, lines)), _MIN_MEMORY_RATIO))

    def _estimate_compression_ratio(self) -> float:
        """Estimate the size of the text divided by the size of the file."""
        if not self.is_compressed:
            return 1
        if self.stamp[0] < _SAMPLED_BYTES:
            return _TYPICAL_COMPRESSION_RATIO
        with self.path.open("rb") as compressed, self.open_stream(compressed) as stream:
            return float(len(stream.read_buffer(_SAMPLED_BYTES)) / compressed.tell())

    @cached_property
    def _footer_and_end(self) -> tuple[Footer, int]:
        """The footer, and the offset at which the data rows end."""
        tail, starts = self._row_index.tail, [len(self._row_index.tail)]

        def iter_rows_reversed() -> Iterator[Row]:
            """Yield the rows from the last to the first, and record their offsets in `starts`."""
            has_multiline = self._row_index.has_multiline_values
            is_trailing = True
            for start in iter_row_starts_reversed(tail, self._separator, has_multiline):
                text = tail[start : starts[-1]].decode(errors="replace")
                row = next(self._parse_lines([text])) if text.strip(" \r\n\x1a") else []
                is_trailing = is_trailing and not row
                if is_trailing:
                    starts[0] = start
                else:
                    starts.append(start)
                    yield row

        width, skip_footer = len(self._names), self.options.skip_footer
        rows = iter_rows_reversed()
        footer = layout.find_footer(rows, width, skip_footer, self._count_label)
        next(rows, None)
        text_size = self._row_index.offsets[-1]
        if skip_footer and footer.row_count == len(starts) - 1 and len(tail) < text_size:
            raise DataError(f"skip_footer={skip_footer} is too large: a footer has at most 256 kB.")
        return footer, text_size - len(tail) + starts[footer.row_count]

    def get_footer(self) -> Footer:
        """Return the rows that were found below the data."""
        return self._footer_and_end[0]

    def count_label(self, name: str, label: str) -> int:
        """Return how many cells of column `name` equal `label` after trimming."""
        return self._count_label(self._names.index(name), label)

    def _count_label(self, column_index: int, label: str) -> int:
        """Return how many cells of column `column_index` equal `label`, including the footer's."""
        if column_index >= len(self._names):
            return 0
        count = 0
        for text in self._iter_text(self._split_blocks(self._row_index.offsets[-1])):
            types = {str(column_index): pa.string()}
            cells = self._parse_block(text, types, lambda row: "skip", check_utf8=False).column(0)
            count += pc.sum(pc.equal(pc.ascii_trim_whitespace(cells), label), min_count=0).as_py()
        return count

    def _split_blocks(self, end: int) -> list[int]:
        """Return the offsets of the blocks, followed by `end`."""
        bounds = [0]
        for offset in self._row_index.offsets:
            if offset - bounds[-1] >= _BLOCK_BYTES and offset < end:
                bounds.append(offset)
        return [*bounds, end]

    @cached_property
    def _block_bounds(self) -> list[int]:
        """The offsets that delimit the blocks of data rows."""
        return self._split_blocks(self._footer_and_end[1])

    def _iter_text(self, bounds: Sequence[int]) -> Iterator[pa.Buffer]:
        """Yield the text between each pair of consecutive offsets in `bounds`."""
        with self._open_text(self._data_offset + bounds[0]) as stream:
            for start, stop in pairwise(bounds):
                yield stream.read_buffer(stop - start)

    def list_parts(self) -> Sequence[int]:
        """Return one part for each block, or a single part if the text is not seekable."""
        block_count = len(self._block_bounds) - 1
        return range(block_count if self._is_seekable else 1)

    def iter_blocks(
        self, part: int, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[pa.Table]:
        """Yield the columns `names` of `part`. Those not in `text_names` may become floats."""
        index_by_name = {name: index for index, name in enumerate(self._names)}
        text_types = {str(index_by_name[name]): pa.string() for name in names}
        # Arrow parses numbers faster than it builds text and casts it.
        number_types = text_types | {
            str(index_by_name[name]): pa.float64()
            for name in names
            if name not in text_names and _FRACTION.fullmatch(self._first_row[index_by_name[name]])
        }
        bounds = self._block_bounds[part : part + 2] if self._is_seekable else self._block_bounds
        for text in self._iter_text(bounds):
            table = None
            with suppress(pa.ArrowInvalid):
                table = self._parse_block(text, number_types)
            if table is None:
                table = self._parse_as_text(text, text_types)
            yield table.rename_columns(names)

    def _parse_as_text(self, text: pa.Buffer, types: dict[str, pa.DataType]) -> pa.Table:
        """Parse a block of `text` with an irregular row or value; raise DataError if ragged."""
        ragged_rows = []

        def handle_ragged_row(row: arrow_csv.InvalidRow) -> str:
            if not row.text.strip(" \t\x1a"):
                return "skip"
            ragged_rows.append(row)
            return "error"

        try:
            return self._parse_block(text, types, handle_ragged_row)
        except pa.ArrowInvalid as error:
            if not ragged_rows:
                raise UnicodeError if "UTF8" in str(error) else error from None
        row = ragged_rows[0]
        raise DataError(
            f"the header has {row.expected_columns} fields, but this row has "
            f"{row.actual_columns}: {row.text[:80]!r}. Correct or remove the row; or, if a title "
            "comes before the header, pass skip=; or, if notes follow the data, pass "
            f"skip_footer=; or, if {self._separator!r} is not the separator, pass sep=."
        )

    def _parse_block(
        self,
        text: pa.Buffer,
        types: dict[str, pa.DataType],
        row_handler: Callable[[arrow_csv.InvalidRow], str] | None = None,
        check_utf8: bool = True,
    ) -> pa.Table:
        """Parse the whole rows in `text`. `types` is keyed by column index, as names may repeat."""
        if not len(text):
            return pa.schema(types).empty_table()
        row_index = self._row_index
        if row_index.has_multiline_values:
            # Arrow loses half of a quoted CRLF that falls between two of its blocks.
            text = pa.py_buffer(text.to_pybytes().replace(b"\r\n", b"\n"))
        block_size = max(_ARROW_BLOCK_BYTES, row_index.max_segment_bytes, len(text) // 8)
        null_values = ["", *ERROR_CODES]
        if self.options.keep_default_na:
            null_values.append("NA")
        return arrow_csv.read_csv(
            text,
            arrow_csv.ReadOptions(
                # An Arrow thread that holds a Python function at exit aborts the process.
                use_threads=len(text) > block_size and get_worker_count() > 1 and not row_handler,
                block_size=block_size,
                column_names=list(map(str, range(len(self._names)))),
            ),
            arrow_csv.ParseOptions(
                delimiter=self._separator,
                newlines_in_values=row_index.has_multiline_values,
                ignore_empty_lines=len(self._names) > 1,
                invalid_row_handler=row_handler,
            ),
            arrow_csv.ConvertOptions(
                include_columns=list(types),
                column_types=types,
                null_values=null_values,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                check_utf8=check_utf8,
            ),
        )
