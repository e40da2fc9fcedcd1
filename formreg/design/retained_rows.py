"""A copy of a sample that holds only the columns and rows that its model uses, for a pickle."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from formreg.data.chunk import Chunk
from formreg.data.columns import convert_arrow_to_pandas
from formreg.data.metadata import SourceMetadata
from formreg.data.stores import ArrayStore, get_arrow_data
from formreg.data.values import Column, Factor, take_column_rows
from formreg.design.expressions.functions import BUILTIN_CONSTANTS
from formreg.design.expressions.shifts import get_stored_shift_name
from formreg.design.frame import ModelFrame
from formreg.design.sample import PICKLE_ADVICE, Sample
from formreg.design.shift_columns import evaluate_shifts
from formreg.errors import DataError
from formreg.formula.terms import Variable
from formreg.numerics.arrays import Array


class RetainedStore(ArrayStore):
    """A store with a subset of the columns and rows of another store.

    `factors` holds the factor columns as they were read, and `labels` the columns whose text
    was used as labels. `shadowing_names` are omitted columns that have a built-in's name.
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        index: "pd.Index[Any] | None",
        factors: Mapping[str, Factor],
        labels: Mapping[str, Factor | None],
        metadata: SourceMetadata,
        has_all_columns: bool,
        shadowing_names: Collection[str],
    ) -> None:
        super().__init__(list(arrays), list(arrays.values()), index)
        self._factors, self._labels, self._metadata = factors, labels, metadata
        self.has_all_columns = has_all_columns
        self.index_by_name |= dict.fromkeys(shadowing_names, -1)

    def get_array(self, name: str) -> Any:
        """Return the raw column `name`, or raise DataError if it was omitted."""
        if self.index_by_name[name] < 0:
            raise DataError(f"there is no column {name!r}. {PICKLE_ADVICE}")
        return super().get_array(name)

    def get_column(self, name: str) -> Column:
        """Return the column `name`, with a factor's levels as they were in the fit."""
        return self._factors.get(name) or super().get_column(name)

    def get_labels(self, name: str) -> Factor | None:
        """Return the retained text of the column `name`; raise DataError if it was omitted."""
        if name not in self._labels and name in self._metadata.text_formats:
            raise DataError(f"the text of column {name!r} is not available. {PICKLE_ADVICE}")
        return self._labels.get(name)

    def list_dot_names(self) -> list[str]:
        """Return all column names, or raise DataError if some columns were omitted."""
        if not self.has_all_columns:
            raise DataError(f"a dot stands for all columns of the data. {PICKLE_ADVICE}")
        return self.names

    def get_metadata(self, names: Collection[str]) -> SourceMetadata:
        """Return the retained metadata, which covers all `names`."""
        return self._metadata

    def explain_unknown_name(self, name: str) -> str:
        """Return advice on the unknown column `name`, which may have been omitted."""
        return super().explain_unknown_name(name) if self.has_all_columns else PICKLE_ADVICE


def copy_retained_rows(
    chunk: Chunk, rows: Array, names: Collection[str], keeps_index: bool, original: Chunk
) -> Chunk:
    """Return a copy of `chunk` that has only the indices `rows` and the columns `names`.

    `original` is the chunk that `chunk` was derived from, which supplies the metadata and the full
    column list. Index labels are copied only with `keeps_index`, or if no column is stored.
    """
    table_indices = np.arange(chunk.table_row_count)[chunk.table_row_indices][rows]
    names = sorted(name for name in names if name in chunk)
    extra_columns = {
        name: _take_array(chunk.get_raw_column(name), table_indices)
        for name in names
        if name in chunk.extra_names
    }
    stored_names = [name for name in names if name not in extra_columns]
    # Value labels may identify other rows. The design specification has those that are printed.
    metadata = replace(original.store.get_metadata(stored_names), value_labels={})
    factors, labels = {}, {}
    for name in stored_names:
        if name in chunk.label_names:
            column = chunk.read_labels(name)
            labels[name] = _take_factor(column, rows) if isinstance(column, Factor) else None
        if not labels.get(name) and isinstance(column := chunk.get_column(name), Factor):
            factors[name] = _take_factor(column, rows)
    store = RetainedStore(
        {name: _take_array(chunk.get_raw_column(name), table_indices) for name in stored_names},
        _take_index(chunk.table_index, table_indices) if keeps_index or not stored_names else None,
        factors,
        labels,
        metadata,
        len(stored_names) == len(original.columns) and original.store.has_all_columns,
        [name for name in BUILTIN_CONSTANTS if original.has_exact_name(name) and name not in names],
    )
    store.has_all_rows = original.store.has_all_rows and len(rows) == chunk.table_row_count
    return Chunk(store).attach_extra_columns(extra_columns)


def copy_retained_shifts(
    frame: ModelFrame, rows: Array, variables: Iterable[Variable]
) -> dict[str, Column]:
    """Return the `rows` of each shift within `variables`, by the name of its extra column."""
    return {
        get_stored_shift_name(call.key): _take_factor(column, rows)
        if isinstance(column, Factor)
        else take_column_rows(column, rows)
        for call, column in evaluate_shifts(
            variables, frame.chunk, frame.frame_spec.context
        ).items()
    }


def collect_used_rows(sample: Sample, names: Collection[str]) -> pd.DataFrame:
    """Return the columns `names` of the rows that `sample`, a Dask sample, uses."""
    return pd.concat(sample.map_reduce(partial(_take_used_rows, names), list.__add__, names))


def _take_used_rows(names: Collection[str], frame: ModelFrame) -> list[pd.DataFrame]:
    """Return the columns `names` of the used rows of `frame`, as a list of one table."""
    table = frame.chunk.to_pandas().take(frame.used_indices)
    return [table[[key for key in table.columns if str(key) in names]]]


def _take_array(values: Any, indices: Array) -> Any:
    """Return a copy of the array or Series `values` at `indices`, without unused categories."""
    if isinstance(values.dtype, pd.ArrowDtype) and hasattr(values.dtype.pyarrow_dtype, "ordered"):
        # An Arrow dictionary keeps its unused entries.
        values = convert_arrow_to_pandas(get_arrow_data(values))
    if isinstance(values, pd.Series):
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    selected = values[indices]
    return selected.remove_unused_categories() if isinstance(selected, pd.Categorical) else selected


def _take_index(index: "pd.Index[Any]", indices: Array) -> "pd.Index[Any]":
    """Return `index` at `indices`, without the categories or levels of other rows."""
    if isinstance(index, pd.MultiIndex):
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        return pd.MultiIndex.from_arrays([_take_index(level, indices) for level in levels])
    selected = index.take(indices)
    return (
        selected.remove_unused_categories()
        if isinstance(selected, pd.CategoricalIndex)
        else selected
    )


def _take_factor(factor: Factor, rows: Array) -> Factor:
    """Return `factor` at the indices `rows`, without the labels that only other rows have."""
    codes = factor.codes[rows]
    used_codes = np.unique(codes[codes >= 0]).tolist()
    if not factor.is_text and len(used_codes) < len(factor.values):
        # Unused categories lose their labels, but still count in as.numeric().
        values: list[Any] = [f"(unused {code})" for code in range(len(factor.values))]
        for code in used_codes:
            values[code] = factor.values[code]
        order = sorted(range(len(values)), key=factor.sort_keys.__getitem__)
        ranks = np.argsort(order).tolist()
        return replace(factor, codes=codes, values=values, ranks=ranks)
    new_codes = np.full(len(factor.values) + 1, -1, np.int32)
    new_codes[used_codes] = range(len(used_codes))
    return replace(
        factor,
        codes=new_codes.take(codes),
        values=[factor.values[code] for code in used_codes],
        ranks=factor.ranks and [factor.ranks[code] for code in used_codes],
    )
