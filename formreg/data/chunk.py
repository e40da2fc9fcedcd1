"""The data source protocols, and `Chunk`: in-memory rows whose columns are converted on demand."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any, Protocol

import numpy as np
import pandas as pd

from formreg.data.columns import RawColumn, convert_to_column
from formreg.data.readers.layout import UNNAMED_PREFIX
from formreg.data.stores import ArrayStore, ColumnStore, copy_array
from formreg.data.values import Column, take_column_rows
from formreg.errors import DataError
from formreg.numerics.arrays import Array

_UNNAMED_COLUMN = re.compile(rf"{UNNAMED_PREFIX}\d+")


class DataSource(Protocol):
    """A sequence of chunks that can be read repeatedly: an in-memory table, files, or Dask."""

    @property
    def columns(self) -> Sequence[str]:
        """The column names."""

    @property
    def identity(self) -> object:
        """A value that is equal for two sources that yield the same chunks."""

    def get_schema_chunk(self) -> Chunk:
        """Return a chunk that has every column with its type. It may have no rows."""

    def map_reduce[Result](
        self,
        job: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result],
        columns: Collection[str],
    ) -> Result:
        """Apply `job` to each chunk, and reduce the results with `merge` in row order.

        Each chunk has at least the named `columns`.
        """


class StreamingSource(DataSource, Protocol):
    """A source that is not held in memory: large files, or a Dask DataFrame."""

    def iter_chunks(self, columns: Collection[str]) -> Iterator[Chunk]:
        """Yield the chunks in row order. Each has at least the named `columns`."""

    def map_rows(self, job: Callable[[Chunk], Any], columns: Collection[str]) -> Any:
        """Concatenate the Series or DataFrames that `job` returns; lazily for a Dask source."""


class Chunk:
    """A selection of rows of a table. It is also a `DataSource` with one chunk.

    A chunk may have extra columns: per-row arrays, such as `weights`, that were passed separately
    from the table and that a formula's dot excludes.

    Attributes
    ----------
    store : ColumnStore
        The table.
    sequence_number : int
        The sort key of this chunk among the chunks of its source.
    columns : list of str
        The names of the table's columns.
    label_names : set of str
        The columns requested through `read_labels`. Derived chunks share this set.
    """

    def __init__(
        self, table: ColumnStore | pd.DataFrame | dict[Any, RawColumn], sequence_number: int = 0
    ) -> None:
        if isinstance(table, pd.DataFrame):
            table = ArrayStore.wrap_frame(table)
        elif isinstance(table, dict):
            table = ArrayStore(list(table), list(table.values()))
        self.store = table
        self.sequence_number = sequence_number
        self.columns = table.names
        self.label_names: set[str] = set()
        self._row_indices: Array | None = None
        self._extra_columns: dict[str, RawColumn] = {}
        # Another thread may add to these caches, so loops iterate over copies of them.
        self._column_cache: dict[str, Column] = {}
        self._label_cache: dict[str, Column] = {}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.find_name(name) is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_column_cache": {}, "_label_cache": {}}

    def has_exact_name(self, name: str) -> bool:
        """Return whether a column has exactly this `name`, including its case."""
        return name in self.store.index_by_name or name in self._extra_columns

    def find_name(self, name: str) -> str | None:
        """Return the column that `name` refers to, or None. A file's may differ in case."""
        return name if name in self._extra_columns else self.store.find_name(name)

    def explain_unknown_column(self, name: str) -> str:
        """Return the error message for a `name` that matches no column."""
        return f"there is no column {name!r}. {self.store.explain_unknown_name(name)}"

    def list_dot_names(self, formula_names: Collection[str]) -> list[str]:
        """Return the columns that a formula's dot expands to, spelled as in `formula_names`.

        A stored index is excluded, and so is an unnamed column that is not in `formula_names`.
        """
        inexact_names = filterfalse(self.has_exact_name, formula_names)
        spellings = {self.find_name(name): name for name in inexact_names}
        return [
            spellings.get(name, name)
            for name in self.store.list_dot_names()
            if name in formula_names or not _UNNAMED_COLUMN.fullmatch(name)
        ]

    @cached_property
    def table_row_count(self) -> int:
        """The number of rows in the table. It is computed on demand, since it may read a file."""
        return self.store.count_rows()

    @cached_property
    def row_count(self) -> int:
        """The number of selected rows."""
        return self.table_row_count

    @property
    def identity(self) -> object:
        """The chunk itself: in-memory sources are equal only if they are the same object."""
        return self

    @property
    def has_index(self) -> bool:
        """Whether the table has row labels."""
        return self.store.index is not None

    @property
    def table_row_indices(self) -> Array | slice:
        """The positions of the selected rows in the table."""
        return slice(None) if self._row_indices is None else self._row_indices

    @property
    def has_all_rows(self) -> bool:
        """Whether no row selection has been applied."""
        return self._row_indices is None

    @property
    def table_index(self) -> "pd.Index[Any]":
        """The labels of all the table's rows, or a RangeIndex if it has none."""
        return pd.RangeIndex(self.table_row_count) if self.store.index is None else self.store.index

    @cached_property
    def index(self) -> "pd.Index[Any]":
        """The labels of the selected rows."""
        if self._row_indices is None:
            return self.table_index
        return self.table_index.take(self._row_indices)

    @property
    def extra_names(self) -> Collection[str]:
        """The names of the extra columns."""
        return self._extra_columns.keys()

    def prepare_columns(self, names: Iterable[str]) -> None:
        """Prefetch the columns `names`. A file's columns are parsed faster in one pass."""
        self.store.prepare_columns(names)

    def get_column(self, name: str) -> Column:
        """Return the selected rows of column `name`, converted and cached."""
        if name not in self._column_cache:
            if name in self._extra_columns:
                column = convert_to_column(name, self._extra_columns[name])
            else:
                column = self.store.get_column(self._resolve_and_mark_used(name))
            self._column_cache[name] = self._take_selected_rows(column)
        return self._column_cache[name]

    def read_labels(self, name: str) -> Column:
        """Return column `name` for use as labels.

        This is a file's text where conversion to numbers would change it, as for "007", and
        otherwise the result of `get_column`.
        """
        if name not in self._label_cache:
            labels = None
            if name not in self._extra_columns:
                labels = self.store.get_labels(self._resolve_and_mark_used(name))
            column = self._take_selected_rows(labels) if labels else self.get_column(name)
            self._label_cache[name] = column
            self.label_names.add(name)
        return self._label_cache[name]

    def get_raw_column(self, name: str) -> RawColumn:
        """Return column `name` unconverted, with all the rows of the table."""
        if name in self._extra_columns:
            return self._extra_columns[name]
        return self.store.get_array(self._resolve_and_mark_used(name))

    def _take_selected_rows(self, column: Column) -> Column:
        """Return the selected rows of `column`, which has all the rows of the table."""
        return column if self._row_indices is None else take_column_rows(column, self._row_indices)

    def _resolve_and_mark_used(self, name: str) -> str:
        """Return the store's spelling of `name`, and include the column in write detection."""
        if detector := self.store.write_detector:
            detector.mark_used([name])
        return self.store.find_name(name) or name

    def is_known_finite(self, name: str) -> bool:
        """Return whether the write detector's scan found no NaN or infinity in column `name`."""
        detector = self.store.write_detector
        if detector is None or name in self._extra_columns:
            return False
        return name in detector.finite_names

    def check_unchanged(self) -> None:
        """Raise DataError if the caller has written to a column that was read."""
        if detector := self.store.write_detector:
            detector.check_unchanged()

    def to_pandas(self) -> pd.DataFrame:
        """Return the selected rows as a DataFrame, without the extra columns."""
        if detector := self.store.write_detector:
            detector.mark_used(self.columns)
        table = self.store.to_pandas()
        return table if self._row_indices is None else table.take(self._row_indices)

    def _create_shallow_copy(self) -> Chunk:
        """Return a copy that keeps the caches, which `copy.copy` would drop."""
        duplicate = Chunk.__new__(Chunk)
        vars(duplicate).update(vars(self))
        return duplicate

    def take_rows(self, rows: Array) -> Chunk:
        """Return a chunk with the rows at the positions `rows` of this chunk."""
        subset = self._create_shallow_copy()
        vars(subset).pop("index", None)
        subset._row_indices = rows if self._row_indices is None else self._row_indices[rows]
        subset._column_cache = {
            name: take_column_rows(column, rows)
            for name, column in self._column_cache.copy().items()
        }
        subset._label_cache = {}
        subset.row_count = len(rows)
        return subset

    def select_all_rows(self) -> Chunk:
        """Return a chunk with every row of the table, and this chunk's extra columns."""
        if self._row_indices is None:
            return self
        table = self._create_shallow_copy()
        vars(table).pop("index", None)
        table._row_indices, table._column_cache, table._label_cache = None, {}, {}
        table.row_count = self.table_row_count
        return table

    def attach_extra_columns(
        self, extra_columns: Mapping[str, RawColumn], keep: Callable[[str], bool] = bool
    ) -> Chunk:
        """Return a chunk that also has `extra_columns`, each with a value for every table row.

        An existing extra column is retained if `keep(name)` is true.
        """
        extended = self._create_shallow_copy()
        retained = {name: column for name, column in self._extra_columns.items() if keep(name)}
        extended._extra_columns = retained | dict(extra_columns)
        extended._column_cache = {
            name: column
            for name, column in self._column_cache.copy().items()
            if name not in extra_columns and name not in self._extra_columns
        }
        extended._label_cache = {}
        return extended

    def align_values(self, option: str, values: object) -> RawColumn:
        """Return a copy of the per-row `values` in this chunk's row order.

        A Series is aligned by its index, and anything else by position. `option` names the values
        in error messages.
        """
        if isinstance(values, pd.Series) and self.has_index and not values.index.equals(self.index):
            return _align_by_index(option, values, self.index)
        array = convert_to_array(option, values)
        if len(array) != self.row_count:
            raise DataError(
                f"{option} has {len(array):,} values for {self.row_count:,} rows of data."
            )
        return copy_array(array)

    def get_schema_chunk(self) -> Chunk:
        """Return this chunk."""
        return self

    def map_reduce[Result](
        self,
        job: Callable[[Chunk], Result],
        merge: Callable[[Result, Result], Result],
        columns: Collection[str],
    ) -> Result:
        """Return `job(self)`, since there is only one chunk."""
        return job(self)


def convert_to_array(name: str, values: Any) -> RawColumn:
    """Convert the list-like `values` to a Series or numpy array; `name` is for error messages."""
    if isinstance(values, np.ma.MaskedArray):
        return pd.Series(values)
    if isinstance(values, pd.Series) or (isinstance(values, np.ndarray) and values.ndim):
        return np.asarray(values) if isinstance(values, np.matrix) else values
    if isinstance(values, pd.DataFrame):
        return values.to_numpy()
    if hasattr(values, "to_pandas"):
        return values.to_pandas()
    if not pd.api.types.is_list_like(values, allow_sets=False) or isinstance(values, Mapping):
        raise DataError(f"{name} must have a value for each row, but is {values!r:.60}.")
    return pd.Series(values)


def copy_value(value: Any) -> Any:
    """Copy the option or `env` entry `value`, so that the caller's later writes have no effect."""
    if callable(value) or not pd.api.types.is_list_like(value):
        return value
    if isinstance(value, list | tuple | dict | set):
        is_nested = any(map(pd.api.types.is_list_like, islice(value, 1)))
        return deepcopy(value) if is_nested else copy(value)
    if isinstance(value, pd.DataFrame | pd.Index):
        return value.copy(deep=True)
    if hasattr(value, "to_pandas"):
        # The result must not be a Series, which would be aligned by its index.
        converted = value.to_pandas()
        return copy_value(converted.array if isinstance(converted, pd.Series) else converted)
    return copy_array(value) if hasattr(value, "dtype") else value


def _align_by_index(
    option: str, values: "pd.Series[Any]", index: "pd.Index[Any]"
) -> "pd.Series[Any]":
    """Reorder `values` to `index`. Raise DataError if a label is duplicated or absent."""
    remedy = "Pass its .to_numpy() to match rows by position."
    if not values.index.is_unique:
        raise DataError(f"{option} has duplicate index labels, so it cannot be aligned. {remedy}")
    positions = values.index.get_indexer(index)
    if (positions < 0).any():
        absent_labels = index[positions < 0]
        raise DataError(
            f"{option} is aligned by index and lacks {len(absent_labels):,} of the data's labels, "
            f"such as {absent_labels[:1].tolist()[0]!r}. {remedy}"
        )
    return values.take(positions)
