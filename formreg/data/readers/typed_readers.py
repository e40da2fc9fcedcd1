"""Formats that store each column's type: Parquet, Feather, Stata, SPSS, SAS and rds."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa
lazy import pyarrow.parquet as pq
lazy from pyarrow import feather

from formreg.data.readers.base import Reader, get_content_suffix
from formreg.data.readers.statistical_formats import read_statistical_file

# The cells in one block of a stream.
_BATCH_CELL_COUNT = 4_000_000
_MIN_BATCH_ROW_COUNT = 10_000
# Below this file size, starting Arrow's threads takes longer than reading.
_THREADED_BYTES = 200_000


class ParquetReader(Reader):
    """The reader of a Parquet file, whole or by row group."""

    def _open_file(self) -> pq.ParquetFile:
        """Open the file or its in-memory content, reusing the metadata if it has been read."""
        is_in_memory = self._content is not None or self.is_compressed
        return pq.ParquetFile(
            pa.BufferReader(self.load_content()) if is_in_memory else self.path,
            metadata=vars(self).get("_metadata"),
            pre_buffer=False,
            buffer_size=0 if is_in_memory else 2**20,
            page_checksum_verification=True,
        )

    @cached_property
    def _metadata(self) -> pq.FileMetaData:
        """The metadata in the file's footer."""
        with self._open_file() as parquet:
            return parquet.metadata

    def estimate_memory_bytes(self) -> int:
        """Return the size of the table at 8 bytes a cell."""
        return int(8 * self._metadata.num_rows * self._metadata.num_columns)

    def get_schema(self) -> pa.Schema:
        """Return the file's Arrow schema."""
        with self._open_file() as parquet:
            return parquet.schema_arrow

    def list_parts(self) -> Sequence[int]:
        """Return the row group indices, or a single part if the content is in memory."""
        return range(max(self._metadata.num_row_groups, 1)) if self._content is None else [0]

    def iter_blocks(
        self, part: int, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[pa.Table]:
        """Yield the columns `names` of row group `part` in batches, or of the in-memory file."""
        with self._open_file() as parquet:
            if self._content is not None or not parquet.metadata.num_row_groups:
                yield parquet.read(names, use_threads=self.stamp[0] > _THREADED_BYTES)
                return
            batch_size = max(_BATCH_CELL_COUNT // (len(names) + 4), _MIN_BATCH_ROW_COUNT)
            for batch in parquet.iter_batches(batch_size, [part], names, use_threads=False):
                yield pa.table(batch)


class FeatherReader(Reader):
    """The reader of an Arrow IPC (Feather) file, which is read whole."""

    def get_schema(self) -> pa.Schema:
        """Return the file's Arrow schema."""
        return pa.ipc.open_file(self.load_content()).schema

    def iter_blocks(
        self, part: int, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[pa.Table]:
        """Yield the columns `names` as one validated table."""
        table = feather.read_table(pa.BufferReader(self.load_content()), list(names))
        table.validate(full=True)
        yield table


class StatisticalReader(Reader):
    """The reader of a Stata, SPSS, SAS or rds file, which is read whole."""

    @cached_property
    def _table(self) -> pa.Table:
        """The whole table. The parsers need a path, so compressed content is first extracted."""
        if not self.is_compressed:
            return read_statistical_file(self.path, self.options.encoding)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"content{get_content_suffix(self.path)}")
            path.write_bytes(self.load_content())
            return read_statistical_file(path, self.options.encoding)

    def get_schema(self) -> pa.Schema:
        """Return the schema, with variable and value labels as field metadata."""
        return self._table.schema

    def iter_blocks(
        self, part: int, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[pa.Table]:
        """Yield the columns `names` as one table."""
        yield self._table.select(names)
