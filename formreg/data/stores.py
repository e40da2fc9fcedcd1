"""The columns of an in-memory table, behind one interface for every library and file format."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
lazy import narwhals as nw

from formreg.data.columns import (
    ArrowColumn,
    RawColumn,
    convert_arrow_to_frame,
    convert_arrow_to_pandas,
    convert_index_to_list,
    convert_to_column,
)
from formreg.data.metadata import NO_METADATA, SourceMetadata
from formreg.data.values import Column, Factor
from formreg.data.write_detection import WriteDetector
from formreg.errors import DataError, format_suggestion
from formreg.numerics.arrays import Array
from formreg.overwrite import FileKeys, create_file_keys
lazy from formreg.data.frame_columns import MIN_RANGE_LENGTH, FrameColumns

# A frame with at most this many cells, or this many rows, is copied. That is faster than hashing
# it, which has a fixed cost for each column.
_COPIED_CELL_COUNT, _COPIED_ROW_COUNT = 500_000, 500


class ColumnStore:
    """Named columns of equal length.

    Attributes
    ----------
    index : pandas.Index or None
        The row labels, if the table has any.
    index_names : collection of str
        Columns that store a pandas index.
    write_detector : WriteDetector or None
        Set if the caller can still write to the columns' memory.
    has_all_columns, has_all_rows : bool
        False for the subset of a table that a pickle retains.
    """

    index: "pd.Index[Any] | None" = None
    index_names: Collection[str] = ()
    write_detector: WriteDetector | None = None
    has_all_columns = True
    has_all_rows = True

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.index_by_name = dict(zip(names, range(len(names)), strict=True))

    def count_rows(self) -> int:
        """Return the number of rows."""
        raise NotImplementedError

    def get_array(self, name: str) -> RawColumn:
        """Return column `name` as a Series, a numpy array or a pandas array."""
        raise NotImplementedError

    def to_pandas(self) -> pd.DataFrame:
        """Return the whole table as a new DataFrame."""
        raise NotImplementedError

    def get_column(self, name: str) -> Column:
        """Return column `name` converted to a `Column`."""
        return convert_to_column(name, self.get_array(name))

    def get_labels(self, name: str) -> Factor | None:
        """Return the text of column `name`, or None if `get_column` gives the same labels."""
        return None

    def find_name(self, name: str) -> str | None:
        """Return the name of the column that `name` refers to, or None."""
        return name if name in self.index_by_name else None

    def prepare_columns(self, names: Iterable[str]) -> None:
        """Prefetch the columns `names`, which are about to be requested."""

    def expect_plain_numbers(self) -> AbstractContextManager[None]:
        """Return a context that may abort its body; see `ColumnScanner.expect_plain_numbers`."""
        return nullcontext()

    def get_metadata(self, names: Collection[str]) -> SourceMetadata:
        """Return the metadata of the source and of the columns `names`."""
        return NO_METADATA

    def check_last_row(self) -> None:
        """Raise DataError if the last row may be an unlabelled total."""

    def list_dot_names(self) -> list[str]:
        """Return the columns that a formula's dot expands to: all but a stored index."""
        return [name for name in self.names if name not in self.index_names]

    def explain_unknown_name(self, name: str) -> str:
        """Return a suggestion for a `name` that matches no column."""
        return format_suggestion(name, self.names, "columns")

    def get_column_index(self, name: str) -> int:
        """Return the position of column `name`. Raise DataError if the name is duplicated."""
        if len(self.index_by_name) < len(self.names) and (count := Counter(self.names)[name]) > 1:
            raise DataError(f"{count} columns are named {name!r}; rename them.")
        return self.index_by_name[name]


class ArrayStore(ColumnStore):
    """A table of numpy or pandas `arrays`, whose column labels are `keys`."""

    def __init__(
        self,
        keys: Sequence[Hashable],
        arrays: Sequence[RawColumn] | FrameColumns,
        index: "pd.Index[Any] | None" = None,
    ) -> None:
        super().__init__(list(map(str, keys)))
        self._keys, self._arrays, self.index = keys, arrays, index
        self._shared_columns: FrameColumns | None = None

    @classmethod
    def wrap_frame(cls, frame: pd.DataFrame) -> Self:
        """Return a store that shares the memory of `frame`, with no protection from writes."""
        return cls(convert_index_to_list(frame.columns), FrameColumns(frame), frame.index)

    @classmethod
    def snapshot_frame(cls, frame: pd.DataFrame) -> Self:
        """Return a store of `frame` whose values are either copied or checked for writes."""
        keys = convert_index_to_list(frame.columns)
        row_count = len(frame.index)
        is_small = row_count <= _COPIED_ROW_COUNT or row_count * len(keys) <= _COPIED_CELL_COUNT
        # A few columns are copied faster one at a time than by pandas.
        is_deep = is_small and len(keys) >= MIN_RANGE_LENGTH
        columns = FrameColumns(frame, deep=is_deep)
        store = cls(keys, columns, columns.index)
        if is_deep and pd.ArrowDtype not in set(map(type, columns.dtypes)):
            return store
        arrays: list[RawColumn] = []
        shared_arrays = {}
        for name, array in zip(store.names, columns, strict=True):
            is_shared = not is_small and isinstance(array, np.ndarray) and array.dtype != object
            if is_shared:
                shared_arrays[name] = [array]
            arrays.append(array if is_shared else copy_array(array))
        store._arrays = arrays
        if not is_small:
            # While this reference exists, pandas copies a column before it writes to it. That does
            # not cover a numpy array that the frame wraps, so shared arrays are hashed.
            store._shared_columns = columns
            store.write_detector = WriteDetector(shared_arrays)
        return store

    def count_rows(self) -> int:
        """Return the number of rows."""
        return len(next(iter(self._arrays), ()) if self.index is None else self.index)

    def explain_unknown_name(self, name: str) -> str:
        """Return a suggestion for a `name` that matches no column, but may be an index level."""
        if self.index is not None and name in self.index.names:
            return "It is a level of the index, which a formula does not read. Use reset_index()."
        return super().explain_unknown_name(name)

    def prepare_columns(self, names: Iterable[str]) -> None:
        """Extract a DataFrame's columns in bulk if there are many `names`."""
        if isinstance(self._arrays, FrameColumns):
            self._arrays.prepare_columns(len(set(names)))

    def get_array(self, name: str) -> RawColumn:
        """Return the array of column `name`."""
        return self._arrays[self.get_column_index(name)]

    def to_pandas(self) -> pd.DataFrame:
        """Return a copy of the table as a DataFrame with the original column labels."""
        columns = map(_prepare_frame_column, self._arrays)
        frame = pd.DataFrame(dict(enumerate(columns)), self.index)
        return frame.set_axis(pd.Index(self._keys), axis=1)


def _prepare_frame_column(array: RawColumn) -> RawColumn:
    """Return `array` in a form that the DataFrame constructor takes as one unaligned column."""
    if array.ndim > 1:
        return list(array)
    return array.array if isinstance(array, pd.Series) else array


class ArrowStore(ColumnStore):
    """An Arrow table, which may wrap the caller's numpy arrays."""

    def __init__(self, table: pa.Table | pa.RecordBatch, *, detects_writes: bool) -> None:
        super().__init__(list(table.column_names))
        self._table = pa.table(table)
        self.index_names = list_index_columns(table.schema)
        if detects_writes:
            pairs = zip(self.names, self._table.columns, strict=True)
            self.write_detector = WriteDetector(
                {name: _list_value_buffers(column) for name, column in pairs}
            )

    def count_rows(self) -> int:
        """Return the number of rows."""
        return len(self._table)

    def _get_arrow_column(self, name: str) -> ArrowColumn:
        """Return column `name` in Arrow format."""
        index = self.get_column_index(name)
        return decode_polars_categorical(self._table.column(index), self._table.field(index))

    def get_array(self, name: str) -> RawColumn:
        """Return column `name` converted from Arrow."""
        return convert_arrow_to_pandas(self._get_arrow_column(name))

    def to_pandas(self) -> pd.DataFrame:
        """Return the whole table converted from Arrow."""
        return convert_arrow_to_frame({name: self._get_arrow_column(name) for name in self.names})


class NarwhalsStore(ArrowStore):
    """A table of polars or another library, whose columns are converted to Arrow on demand."""

    def __init__(self, data: Any, *, detects_writes: bool) -> None:
        table = nw.from_native(data, pass_through=True)
        self._input_keys: FileKeys = frozenset()
        if isinstance(table, nw.LazyFrame):
            if table.implementation.is_polars():
                # The plan is the only public record of the files that polars scans.
                scans = re.findall(r"SCAN \[(.*)\]", data.explain(optimized=False))
                self._input_keys = create_file_keys(
                    path for scan in scans for path in scan.split(", ")
                )
            table = table.collect()
        if not isinstance(table, nw.DataFrame):
            raise DataError(
                "data must be a pandas, polars, pyarrow or Dask table, a dict of arrays, or a "
                f"path, not {type(data).__name__}."
            )
        ColumnStore.__init__(self, list(table.columns))
        self._table = table.clone()
        if detects_writes:
            self.write_detector = WriteDetector(
                {
                    name: _list_value_buffers(self._get_arrow_column(name))
                    for name, dtype in table.schema.items()
                    if dtype.is_numeric() or dtype.is_temporal()
                }
            )

    def get_metadata(self, names: Collection[str]) -> SourceMetadata:
        """Return metadata with the files that a polars LazyFrame scanned."""
        return SourceMetadata(input_keys=self._input_keys)

    def _get_arrow_column(self, name: str) -> ArrowColumn:
        series = self._table.get_column(name)
        # polars orders a Categorical by its text; only an Enum has an order of its own.
        series = series.cast(nw.String) if series.dtype == nw.Categorical else series
        return pa.chunked_array([series.to_arrow()])


def decode_polars_categorical(column: ArrowColumn, field: pa.Field) -> ArrowColumn:
    """Cast `column` to text if `field` marks it as a polars Categorical.

    polars sorts a Categorical by its text; only an Enum has its own order.
    """
    is_categorical = any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())
    return column.cast(pa.large_string()) if is_categorical else column


def list_index_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of the Arrow `schema` that store a pandas index."""
    entries = (schema.pandas_metadata or {}).get("index_columns", ())
    return [entry for entry in entries if isinstance(entry, str)]


def get_arrow_data(values: RawColumn) -> pa.ChunkedArray:
    """Return the chunked array behind `values`, a Series or pandas array of an Arrow dtype."""
    array: Any = values.array if isinstance(values, pd.Series) else values
    return array.__arrow_array__()


def copy_array(values: RawColumn) -> RawColumn:
    """Return a copy of `values` that shares no writable memory with it.

    pandas' own copy of Arrow numbers shares the buffer, which may belong to a numpy array.
    """
    dtype = values.dtype
    if not (isinstance(dtype, pd.ArrowDtype) and pa.types.is_primitive(dtype.pyarrow_dtype)):
        return values.copy()
    chunks = [pa.array([], dtype.pyarrow_dtype), *get_arrow_data(values).chunks]
    array = pd.arrays.ArrowExtensionArray(pa.concat_arrays(chunks))
    if isinstance(values, pd.Series):
        return pd.Series(array, values.index, name=values.name)
    return array


def _list_value_buffers(column: pa.ChunkedArray) -> list[Array]:
    """Return views of the fixed-width buffers of `column`, which Arrow may share with numpy."""
    buffers = []
    for chunk in column.chunks:
        values = chunk.indices if pa.types.is_dictionary(chunk.type) else chunk
        if len(values) and pa.types.is_primitive(values.type) and values.type.bit_width >= 8:
            width = values.type.byte_width
            dtype = np.dtype(f"{'f' if pa.types.is_floating(values.type) else 'V'}{width}")
            buffers.append(
                np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * width)
            )
    return buffers
