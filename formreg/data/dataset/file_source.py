"""Files as a data source: held in memory if the columns in use fit, and otherwise streamed."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from typing import Any

import pandas as pd

from formreg.data.chunk import Chunk, StreamingSource
from formreg.data.dataset.column_scans import ColumnScan, ColumnScanner
from formreg.data.dataset.file_columns import ColumnConverter
from formreg.data.dataset.file_dataset import FileDataset
from formreg.data.dataset.file_store import FileStore
from formreg.data.metadata import FittedColumns
from formreg.data.readers.options import FileOptions
from formreg.errors import DataError
from formreg.parallel import map_partitions
lazy from formreg.progress import ProgressBar

# Files whose estimated in-memory size exceeds this are streamed.
STREAM_ABOVE_BYTES = 200 * 2**20
# Chunks are numbered by part and by block within it, so numbers do not depend on the threads.
_BLOCKS_PER_PART = 2**24


def open_files(
    options: FileOptions,
    names: Collection[str] | None,
    fitted: FittedColumns,
) -> Chunk | StreamingSource:
    """Open the files of `options`, in memory if the columns `names` (None for all) fit there."""
    dataset = FileDataset(options)
    size = dataset.estimate_memory_bytes()
    is_small = size <= STREAM_ABOVE_BYTES
    if is_small:
        dataset.load_contents()
    used_names = (
        dataset.names if names is None else list(set(map(dataset.find_name, names)) - {None})
    )
    # Parsing text is so slow that its columns stay in memory up to a higher limit.
    keeps_blocks = is_small or (
        all(reader.has_text_cells for reader in dataset.readers)
        and size * len(used_names) / len(dataset.names) <= 2 * STREAM_ABOVE_BYTES
    )
    converter = ColumnConverter(ColumnScanner(dataset, keeps_blocks, fitted))
    if not keeps_blocks:
        return FileStream(converter)
    store = FileStore(converter, None)
    store.prepare_columns(names or ())
    return Chunk(store)


def read_files(options: FileOptions) -> Chunk:
    """Read all the rows of the files of `options` into memory, whatever their size."""
    scanner = ColumnScanner(FileDataset(options), keeps_blocks=True, fitted=FittedColumns())
    store = FileStore(ColumnConverter(scanner), None)
    store.prepare_columns(store.names)
    return Chunk(store)


class FileStream:
    """A `StreamingSource` that reads the files block by block on every pass."""

    def __init__(self, converter: ColumnConverter) -> None:
        self._converter = converter
        self._dataset = converter.dataset
        self.identity = [
            (reader.path, reader.stamp, reader.options) for reader in self._dataset.readers
        ]

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return self._dataset.names

    def get_schema_chunk(self) -> Chunk:
        """Return a chunk with every column and no rows."""
        return Chunk(FileStore(self._converter, {}))

    def _prepare_columns(self, columns: Collection[str]) -> list[str]:
        """Infer the formats of `columns`, and return their names as the files spell them."""
        file_names = set(map(self._dataset.find_name, columns))
        names = [name for name in self.columns if name in file_names] or self.columns[:1]
        self.get_schema_chunk().prepare_columns(names)
        return names

    def _iter_chunks(
        self, part_index: int, names: list[str], scans: list[tuple[str, ColumnScan]]
    ) -> Iterator[Chunk]:
        """Yield the columns `names` of one part, appending its verification scans to `scans`."""
        part, scanner = self._dataset.parts[part_index], self._converter.scanner
        blocks = self._dataset.iter_blocks(part, names, scanner.list_text_names(names))
        for index, block in enumerate(scanner.verify_blocks(part[0], blocks, scans)):
            yield Chunk(FileStore(self._converter, block), part_index * _BLOCKS_PER_PART + index)

    def iter_chunks(self, columns: Collection[str]) -> Iterator[Chunk]:
        """Yield the `columns` of each block, in row order."""
        names = self._prepare_columns(columns)
        for part_index in range(len(self._dataset.parts)):
            yield from self._iter_chunks(part_index, names, [])

    def map_rows(self, job: Callable[[Chunk], Any], columns: Collection[str]) -> Any:
        """Concatenate the Series or DataFrames that `job` returns for each block's `columns`."""
        parts = self.map_reduce(lambda chunk: [job(chunk)], list.__add__, columns)
        return pd.concat(parts, ignore_index=True)

    def map_reduce[Result](
        self,
        job: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result],
        columns: Collection[str],
    ) -> Result:
        """Apply `job` to the `columns` of each block in threads, and `merge` in row order."""
        names = self._prepare_columns(columns)
        # This also determines, before any block is read, which columns need their text.
        empty_result = job(self.get_schema_chunk())
        scans: list[tuple[str, ColumnScan]] = []

        def iter_results(part_indices: Iterable[int]) -> Iterator[Result]:
            for part_index in part_indices:
                for chunk in self._iter_chunks(part_index, names, scans):
                    try:
                        yield job(chunk)
                    except DataError as error:
                        path = self._dataset.parts[part_index][0].path
                        raise DataError(f"{path}: {error}") from None
                    progress.add_progress(chunk.row_count)

        def reduce_parts(part_indices: Iterable[int]) -> list[Result]:
            """Return the merged result of `part_indices` in a list, which is empty if they are."""
            results = iter_results(part_indices)
            return [reduce(merge, results, first) for first in islice(results, 1)]

        with ProgressBar("rows read") as progress:
            thread_results = map_partitions(reduce_parts, range(len(self._dataset.parts)))
        self._converter.scanner.record_verified_scans(names, scans)
        return reduce(merge, chain.from_iterable(thread_results), empty_result)
