"""The files of one source, read as blocks of unconverted columns."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from formreg.data.columns import ArrowColumn, cast_to_large_string
from formreg.data.dataset.file_search import PARQUET_SUFFIXES, PartitionKeys, find_files
from formreg.data.readers.base import (
    COMPRESSION_SUFFIXES,
    Reader,
    get_content_suffix,
    wrap_read_errors,
)
from formreg.data.readers.csv_reader import CsvReader
from formreg.data.readers.options import FileOptions
from formreg.data.readers.sheet_reader import SheetReader
from formreg.data.readers.statistical_formats import STATISTICAL_SUFFIXES
from formreg.data.readers.typed_readers import FeatherReader, ParquetReader, StatisticalReader
from formreg.data.stores import decode_polars_categorical
from formreg.errors import DataError, format_list, format_suggestion
from formreg.overwrite import create_file_keys

_READERS: dict[str, type[Reader]] = {
    **dict.fromkeys(PARQUET_SUFFIXES, ParquetReader),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), FeatherReader),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"), SheetReader),
    **dict.fromkeys(STATISTICAL_SUFFIXES, StatisticalReader),
}
DATA_SUFFIXES = {".csv", ".tsv", *_READERS, *COMPRESSION_SUFFIXES}

type Part = tuple[Reader, int]


def _fold_name(name: str) -> str:
    """Return `name` case-folded and in Unicode form NFC."""
    return unicodedata.normalize("NFC", name.casefold())


class FileDataset:
    """Files with the same columns, including those that their directory names give.

    In the blocks, `pa.string()` marks cells that are still to be converted. Text that a format
    stores as text is `pa.large_string()`.
    """

    def __init__(self, options: FileOptions) -> None:
        self.options = options
        self._partition_keys: dict[Reader, PartitionKeys] = {}
        for path, keys in find_files(options).items():
            with wrap_read_errors(path, options):
                reader = _READERS.get(get_content_suffix(path), CsvReader)(path, options)
            self._partition_keys[reader] = keys
        self.readers = list(self._partition_keys)
        self.input_keys = create_file_keys(reader.path for reader in self.readers)

    def __getstate__(self) -> dict[str, Any]:
        """Omit all cached file content."""
        names = ("options", "_partition_keys", "readers", "input_keys")
        return {name: vars(self)[name] for name in names}

    def estimate_memory_bytes(self) -> int:
        """Return the approximate in-memory size of all the files."""
        total = 0
        for reader in self.readers:
            with wrap_read_errors(reader.path, self.options):
                total += reader.estimate_memory_bytes()
        return total

    def load_contents(self) -> None:
        """Read the bytes of every file into memory, so that later changes have no effect."""
        for reader in self.readers:
            with wrap_read_errors(reader.path, self.options):
                reader.load_content()

    @cached_property
    def schemas(self) -> dict[Reader, pa.Schema]:
        """The columns that each file stores."""
        schemas = {}
        for reader in self.readers:
            with wrap_read_errors(reader.path, self.options):
                reader.check_unchanged()
                schemas[reader] = reader.get_schema()
        return schemas

    @cached_property
    def names(self) -> list[str]:
        """The column names, with partition keys. Raises DataError if they differ among files."""
        first, *others = (
            [
                *(name for name in schema.names if not name.startswith("__index_level_")),
                *(key for key in self._partition_keys[reader] if key not in schema.names),
            ]
            for reader, schema in self.schemas.items()
        )
        for reader, names in zip(self.readers[1:], others, strict=True):
            if difference := sorted(
                Counter(names) - Counter(first) | Counter(first) - Counter(names)
            ):
                raise self._create_mismatch_error(
                    reader, f"they differ in {format_list(difference)}"
                )
        return first

    def _create_mismatch_error(self, reader: Reader, cause: object) -> DataError:
        """Return the error for the file of `reader`, which differs from the first by `cause`."""
        return DataError(
            f"{reader.path} does not have the same columns as {self.readers[0].path}: {cause}."
        )

    @cached_property
    def _names_by_folded_name(self) -> dict[str, list[str]]:
        """The column names, grouped by their case-folded form."""
        groups: dict[str, list[str]] = {}
        for name in self.names:
            groups.setdefault(_fold_name(name), []).append(name)
        return groups

    def find_name(self, name: str) -> str | None:
        """Return the column called `name`, or else the only one that differs from it by case."""
        matches = self._names_by_folded_name.get(_fold_name(name), [])
        return name if name in matches else matches[0] if len(matches) == 1 else None

    def get_type(self, name: str) -> pa.DataType:
        """Return the Arrow type that holds the values of column `name` in every file."""
        if name not in self._types:
            self._types[name] = self._unify_types(name)
        return self._types[name]

    @cached_property
    def _has_text_cells(self) -> bool:
        """Whether any file has unconverted text cells."""
        return any(reader.has_text_cells for reader in self.readers)

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        """The cache of `get_type`, which a pickle omits."""
        return {}

    def _unify_types(self, name: str) -> pa.DataType:
        """Compute the common type of column `name`. Raise DataError if there is none."""
        if self._has_text_cells:
            return pa.string()
        common = pa.schema([])
        for reader, schema in self.schemas.items():
            stored_type = pa.string()
            if (index := schema.get_field_index(name)) >= 0:
                field = schema.field(index)
                stored_type = cast_to_large_string(
                    decode_polars_categorical(pa.nulls(0, field.type), field)
                ).type
            try:
                file_schema = pa.schema([(name, stored_type)])
                common = pa.unify_schemas([common, file_schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise self._create_mismatch_error(reader, error) from None
        return common.types[0]

    @cached_property
    def parts(self) -> list[Part]:
        """The row ranges of all files that can be read concurrently, in row order."""
        parts: list[Part] = []
        for reader in self.readers:
            with wrap_read_errors(reader.path, self.options):
                reader.check_unchanged()
                parts += [(reader, index) for index in reader.list_parts()]
        return parts

    def iter_blocks(
        self, part: Part, names: Sequence[str], text_names: Collection[str]
    ) -> Iterator[dict[str, ArrowColumn]]:
        """Yield the columns `names` of each block of `part`. `text_names` stay unparsed."""
        reader, part_index = part
        schema = self.schemas[reader]
        stored_names = [name for name in names if schema.get_field_index(name) >= 0]
        with wrap_read_errors(reader.path, self.options):
            reader.check_unchanged()
            for table in reader.iter_blocks(
                part_index, stored_names or schema.names[:1], text_names
            ):
                reader.check_unchanged()
                columns = dict(zip(table.column_names, table.columns, strict=True))
                if not reader.has_text_cells:
                    columns = {
                        name: cast_to_large_string(
                            decode_polars_categorical(column, schema.field(name))
                        )
                        for name, column in columns.items()
                    }
                if self._has_text_cells and not reader.has_text_cells:
                    columns = {
                        name: column if column.type == pa.float64() else column.cast(pa.string())
                        for name, column in columns.items()
                    }
                keys = {
                    key: pa.chunked_array([pa.repeat(pa.scalar(value, pa.string()), len(table))])
                    for key, value in self._partition_keys[reader].items()
                    if key in names
                }
                yield keys | columns

    def explain_unknown_name(self, name: str) -> str:
        """Return the likely reason that `name` matches no column, with a remedy."""
        reader = self.readers[0]
        for index, row in enumerate(reader.top_rows):
            if name in map(str.strip, row):
                return (
                    f"That name is in row {index + 1} of the file, which was not taken for the "
                    f"header: a title or second header precedes it. Use fr.File with skip={index}."
                )
        if len(self.names) == 1 and name in self.names[0] and len(self.names[0].split()) > 1:
            return f"The only column is {self.names[0]!r:.80}; check sep=."
        message = format_suggestion(name, self.names, "columns")
        if any("\ufffd" in other for other in self.names):
            message += (
                " The header is not valid UTF-8; use fr.File with encoding='cp1252' or another."
            )
        if len(reader.sheet_names) > 1:
            message += (
                f" This is the sheet {reader.sheet_names[0]!r}; fr.File's sheet= chooses "
                f"{format_list(reader.sheet_names[1:])}."
            )
        return message
