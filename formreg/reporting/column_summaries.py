"""Mergeable counts and moments of data columns, within groups of rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from formreg.data.chunk import Chunk
from formreg.data.values import Column, DateColumn, Factor, LogicalColumn, MatrixColumn
from formreg.design.encoding.levels import ObservedLevels
from formreg.design.expressions.streaming_statistics import Moments
from formreg.errors import DataError
from formreg.numerics.arrays import Array

# The label of a group of rows. It is None where the grouping column is missing or not given.
type GroupLabel = str | None

# More groups would not be readable as the columns of a table.
MAX_GROUP_COUNT = 50


@dataclass(frozen=True)
class ColumnSummary:
    """The non-missing values of one column, by group.

    Attributes
    ----------
    moments
        The moments of a column of numbers or dates.
    level_counts
        The row count of each level of a categorical column.
    levels
        The order of those levels.
    date_type
        For dates or durations, an empty column of the same type.
    """

    moments: Mapping[GroupLabel, Moments] = field(default_factory=dict)
    level_counts: Mapping[GroupLabel, Counter[str]] = field(default_factory=dict)
    levels: ObservedLevels | None = None
    date_type: DateColumn | None = None

    def merge_summary(self, other: ColumnSummary) -> ColumnSummary:
        """Return the summary of the rows of `self` and `other` together."""
        levels = self.levels or other.levels
        if self.levels and other.levels:
            levels = self.levels.merge_levels(other.levels)
        return ColumnSummary(
            _merge_mappings(self.moments, other.moments, Moments.merge_moments),
            _merge_mappings(self.level_counts, other.level_counts, Counter.__add__),
            levels,
            self.date_type or other.date_type,
        )


@dataclass(frozen=True)
class DataSummary:
    """The row count of each group, the order of the groups, and a summary of each column."""

    row_counts: Counter[GroupLabel]
    group_levels: ObservedLevels | None
    columns: Mapping[str, ColumnSummary]

    @classmethod
    def from_chunk(cls, chunk: Chunk, names: Sequence[str], by: str | None) -> DataSummary:
        """Summarize the columns `names` of `chunk`, within the levels of the column `by`."""
        chunk.prepare_columns([*names, *filter(None, [by])])
        rows_by_group: dict[GroupLabel, Array | slice] = {None: slice(None)}
        row_counts: Counter[GroupLabel] = Counter({None: chunk.row_count})
        group_levels = None
        if by is not None:
            factor = _convert_to_factor(by, chunk.read_labels(by))
            codes = np.flatnonzero(np.bincount(factor.codes.astype(np.intp) + 1)) - 1
            check_group_count(by, len(codes))
            indices_by_group = {
                factor.labels[code] if code >= 0 else None: np.flatnonzero(factor.codes == code)
                for code in codes.tolist()
            }
            rows_by_group = dict(indices_by_group)
            row_counts = Counter({group: len(rows) for group, rows in indices_by_group.items()})
            group_levels = _observe_levels(factor, codes[codes >= 0])
        columns = {
            name: _summarize_column(name, chunk.get_column(name), rows_by_group) for name in names
        }
        return cls(row_counts, group_levels, columns)

    @classmethod
    def from_frequencies(
        cls, chunk: Chunk, names: Sequence[str], frequencies: Array
    ) -> DataSummary:
        """Summarize the columns `names` of `chunk`, with each row repeated by its frequency."""
        chunk.prepare_columns(names)
        columns = {
            name: _summarize_column(name, chunk.get_column(name), {None: slice(None)}, frequencies)
            for name in names
        }
        return cls(Counter({None: int(frequencies.sum())}), None, columns)

    def merge_summary(self, other: DataSummary) -> DataSummary:
        """Return the summary of the rows of `self` and `other` together."""
        levels = self.group_levels
        return DataSummary(
            self.row_counts + other.row_counts,
            levels.merge_levels(other.group_levels) if levels and other.group_levels else None,
            _merge_mappings(self.columns, other.columns, ColumnSummary.merge_summary),
        )


def check_group_count(by: str, group_count: int) -> None:
    """Raise DataError if the column `by` defines more than `MAX_GROUP_COUNT` groups."""
    if group_count > MAX_GROUP_COUNT:
        raise DataError(
            f"by={by!r} has at least {group_count:,} distinct values, and the limit is "
            f"{MAX_GROUP_COUNT}. Group by a categorical column."
        )


def _merge_mappings[Key, Value](
    first: Mapping[Key, Value], second: Mapping[Key, Value], merge: Callable[[Value, Value], Value]
) -> dict[Key, Value]:
    """Return the union of two mappings, with `merge` applied to the values of shared keys."""
    shared = {key: merge(first[key], second[key]) for key in first if key in second}
    return {**first, **second, **shared}


def _observe_levels(factor: Factor, codes: Array) -> ObservedLevels:
    """Return the levels of `factor` that have the `codes`."""
    labels, sort_keys = factor.labels, factor.sort_keys
    sort_key_by_label = {labels[code]: sort_keys[code] for code in codes.tolist()}
    return ObservedLevels(sort_key_by_label, factor.contrast, None, factor.is_text)


def _convert_to_factor(name: str, column: Column) -> Factor:
    """Return `column` with a level for each distinct value."""
    if isinstance(column, Factor):
        return column
    numbers = _get_numbers(name, column)
    values = np.unique(numbers[~np.isnan(numbers)])
    codes = np.where(np.isnan(numbers), -1, np.searchsorted(values, numbers))
    if isinstance(column, DateColumn):
        return Factor(codes, replace(column, numbers=values).convert_to_series().tolist())
    is_logical = isinstance(column, LogicalColumn)
    return Factor(codes, (values.astype(bool) if is_logical else values).tolist())


def _get_numbers(name: str, column: Array | LogicalColumn | DateColumn | MatrixColumn) -> Array:
    """Return the values of `column`, of shape (row_count,), or raise DataError for a matrix."""
    if isinstance(column, MatrixColumn):
        raise DataError(f"column {name!r} is a matrix. Describe its columns separately.")
    return column if isinstance(column, np.ndarray) else column.numbers


def _summarize_column(
    name: str,
    column: Column,
    rows_by_group: Mapping[GroupLabel, Array | slice],
    frequencies: Array | None = None,
) -> ColumnSummary:
    """Return the level counts or the moments of `column` in each group."""
    if isinstance(column, Factor | LogicalColumn):
        factor = _convert_to_factor(name, column)
        level_counts = {}
        for group, rows in rows_by_group.items():
            weights = None if frequencies is None else frequencies[rows]
            totals = np.bincount(factor.codes[rows].astype(np.intp) + 1, weights)
            counts = totals[1:].astype(np.int64).tolist()
            level_counts[group] = +Counter(dict(zip(factor.labels, counts, strict=False)))
        observed_codes = np.flatnonzero(np.bincount(factor.codes.astype(np.intp) + 1)[1:])
        return ColumnSummary({}, level_counts, _observe_levels(factor, observed_codes))
    numbers = _get_numbers(name, column).astype(np.float64, copy=False)
    if np.isinf(numbers).any():
        raise DataError(f"column {name!r} has an infinite value. Replace it with NaN.")
    moments = {}
    for group, rows in rows_by_group.items():
        values = numbers[rows]
        is_present = ~np.isnan(values)
        if frequencies is None:
            moments[group] = Moments.from_values(values[is_present])
        else:
            weights = frequencies[rows][is_present]
            moments[group] = Moments.from_frequencies(values[is_present], weights)
    if isinstance(column, DateColumn):
        return ColumnSummary(moments, date_type=replace(column, numbers=np.empty(0)))
    return ColumnSummary(moments)
