"""Lazy access to the arrays behind the columns of a DataFrame, through pandas' public API."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.columns import RawColumn
from formreg.numerics.arrays import Array

# pandas returns a range of columns in the time that it takes for about this many single ones.
MIN_RANGE_LENGTH = 16


class FrameColumns:
    """The columns of `frame` by position, as arrays that share its memory or that of a `deep` copy.

    While this object exists, pandas' copy-on-write is in effect for those arrays.
    """

    def __init__(self, frame: pd.DataFrame, *, deep: bool = False) -> None:
        self._frame: Any = frame.copy(deep=deep)
        self.index: pd.Index[Any] = self._frame.index
        self._column_count = len(frame.columns)
        # Positions are unique, and pandas selects a column twice as fast by them as by text.
        self._frame.columns = pd.RangeIndex(self._column_count)
        self._array_by_index: dict[int, RawColumn] = {}
        self._has_cached_ranges = False
        # A deep copy merges the blocks of each dtype.
        self._is_consolidated = deep

    @cached_property
    def dtypes(self) -> Array:
        """The dtype of each column, in an object array."""
        return np.asarray(self._frame.dtypes.to_numpy())

    def __iter__(self) -> Iterator[RawColumn]:
        self.prepare_columns(self._column_count)
        return map(self.__getitem__, range(self._column_count))

    def __getitem__(self, index: int) -> RawColumn:
        if index not in self._array_by_index:
            self._array_by_index[index] = _get_series_array(self._frame[index])
        return self._array_by_index[index]

    def prepare_columns(self, column_count: int) -> None:
        """Cache columns in bulk, if a request for `column_count` of them repays that."""
        min_column_count = max(MIN_RANGE_LENGTH, self._column_count // MIN_RANGE_LENGTH)
        if not self._has_cached_ranges and column_count >= min_column_count:
            self._cache_numeric_ranges()
        # For each column, iteration takes half as long as selection.
        if 2 * (column_count - len(self._array_by_index)) > self._column_count:
            self._array_by_index = {
                index: _get_series_array(series) for index, series in self._frame.items()
            }

    def _cache_numeric_ranges(self) -> None:
        """Cache each run of adjacent numeric columns that have one dtype."""
        self._has_cached_ranges = True
        start = 0
        for dtype, run in groupby(self.dtypes):
            stop = start + len(list(run))
            if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
                self._cache_range(start, stop)
            start = stop

    def _cache_range(self, start: int, stop: int) -> None:
        """Cache views of the columns `start:stop`, bisecting if they span several blocks."""
        if stop - start < MIN_RANGE_LENGTH:
            return
        # Slicing is slow across many blocks, so it is tried only if both ends view one array.
        if self._is_consolidated or self[start].base is self[stop - 1].base:
            with suppress(ValueError):
                # np.asarray would first search the column labels for numpy's other protocols.
                matrix = self._frame.iloc(axis=1)[start:stop].__array__(copy=False)
                self._array_by_index.update(enumerate(matrix.T, start))
        else:
            middle = (start + stop) // 2
            self._cache_range(start, middle)
            self._cache_range(middle, stop)


def _get_series_array(series: "pd.Series[Any]") -> RawColumn:
    """Return `series` as a numpy array or, for dates and extension types, a pandas array."""
    dtype = series.dtype
    is_plain = isinstance(dtype, np.dtype) and dtype.kind not in "Mm"
    return series.to_numpy() if is_plain else series.array
