"""The value types of a column or of an evaluated expression.

A numeric column is a numpy array with NaN for missing values. It keeps its dtype, to avoid a copy.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from formreg.numerics.arrays import Array

SECONDS_PER_DAY = 86_400
# A float64 day count resolves about a microsecond up to this magnitude (the year 2243), and is
# rounded to milliseconds beyond it.
_MAX_MICROSECOND_EXACT_DAYS = 1e5
# From this magnitude on, repr() writes a float with an exponent.
_MIN_EXPONENT_NOTATION = 1e16
_MIDNIGHT_SUFFIX = re.compile(r" 00:00:00([-+]\d\d:\d\d)?$")


@dataclass(frozen=True)
class LogicalColumn:
    """Booleans, stored in `numbers` as 1.0 and 0.0, with NaN for missing values."""

    numbers: Array


@dataclass(frozen=True)
class DateColumn:
    """Timestamps or durations.

    Attributes
    ----------
    numbers : ndarray of shape (row_count,)
        Days since 1970-01-01 UTC, or the length in days if `is_duration`.
    time_zone : str or None
        The name of the column's time zone, or None for naive timestamps.
    """

    numbers: Array
    is_duration: bool = False
    time_zone: str | None = None

    def convert_to_series(self) -> "pd.Series[Any]":
        """Return the values as a datetime64 or timedelta64 Series."""
        microseconds = np.rint(self.numbers * SECONDS_PER_DAY * 1e6)
        is_inexact = np.abs(self.numbers) > _MAX_MICROSECOND_EXACT_DAYS
        microseconds = np.where(is_inexact, microseconds.round(-3), microseconds)
        series = pd.Series(microseconds.astype("m8[us]" if self.is_duration else "M8[us]"))
        if self.time_zone:
            return series.dt.tz_localize("UTC").dt.tz_convert(self.time_zone)
        return series


@dataclass(frozen=True)
class MatrixColumn:
    """A numeric variable with several columns, such as a spline basis.

    Attributes
    ----------
    columns : ndarray of shape (column_count, row_count)
    suffixes : tuple of str
        The text that follows the variable's name in the name of each column.
    """

    columns: Array
    suffixes: tuple[str, ...]

    @classmethod
    def create_numbered(cls, columns: Array) -> MatrixColumn:
        """Return `columns` with the suffixes "[1]", "[2]" and so on."""
        return cls(columns, tuple(f"[{index + 1}]" for index in range(len(columns))))


@dataclass(frozen=True)
class Contrast:
    """The contrast coding of a factor.

    Attributes
    ----------
    kind : str
        The name of the coding.
    base : str, int or None
        The label or position of the base level.
    matrix : tuple of tuple of float
        One row for each level: its contrasts or, for polynomial coding, its score.
    column_names : tuple of str
        The names of the matrix columns, with "" for an unnamed column.
    row_labels : tuple of str
        The level of each matrix row. If empty, the rows are in level order.
    has_default_index : bool
        Whether the rows come from a pandas object with a default RangeIndex.
    """

    kind: str = "treatment"
    base: str | int | None = None
    matrix: tuple[tuple[float, ...], ...] = ()
    column_names: tuple[str, ...] = ()
    row_labels: tuple[str, ...] = ()
    has_default_index: bool = False


@dataclass(frozen=True)
class Factor:
    """A dictionary-encoded categorical variable.

    Attributes
    ----------
    codes : ndarray of shape (row_count,)
        Indices into `values`, with -1 for missing values.
    values : list
        The levels in any order. A level may have no rows.
    ranks : list or None
        The sort key of each level; None sorts by value. Sort keys let chunks agree on the level
        order without communication.
    reference_level : str, int or None
        The label or position of the level that is ordered first.
    is_text : bool
        Whether this is a text column that was not declared as a factor.
    has_inferred_levels : bool
        Whether a declared factor has only the observed values as levels, so that a value with no
        rows gets no level code.
    normalize : callable or None
        The normalization that a file reader applied to each cell. It also applies to the text
        constants of a formula that are compared with the column.
    is_ordered : bool
        Whether the order of the levels was declared, so that they can be an ordinal scale.
    """

    codes: Array
    values: list[Any]
    ranks: list[Any] | None = None
    contrast: Contrast = Contrast()
    reference_level: str | int | None = None
    is_text: bool = False
    has_inferred_levels: bool = False
    normalize: Callable[[str], str] | None = None
    is_ordered: bool = False

    def normalize_level(self, value: object) -> str:
        """Return the level label that the formula constant `value` refers to."""
        return self.normalize(format_level(value)) if self.normalize else format_level(value)

    @cached_property
    def labels(self) -> list[str]:
        """The label of each entry of `values`."""
        return self.values if self.is_text else list(map(format_level, self.values))

    @property
    def sort_keys(self) -> list[Any]:
        """The sort key of each entry of `values`."""
        return self.values if self.ranks is None else self.ranks

    def map_levels(self, by_level: ArrayLike, missing: Any) -> Array:
        """Return `by_level[code]` for each row, or `missing` where the code is -1."""
        return np.asarray(np.append(by_level, missing).take(self.codes))


Column = Array | LogicalColumn | DateColumn | MatrixColumn | Factor


def format_level(value: object) -> str:
    """Return the level label of `value`.

    4.0 is "4", so that the labels do not change when a missing value makes integers floats.
    """
    if type(value) is str:
        return value
    if isinstance(value, float):
        is_integer = value.is_integer() and abs(value) < _MIN_EXPONENT_NOTATION
        return str(int(value)) if is_integer else repr(value)
    if isinstance(value, pd.Timestamp):
        return _MIDNIGHT_SUFFIX.sub("", str(value))
    return str(value)


def get_column_kind(column: Column) -> str:
    """Return the name of `column`'s type, as messages and saved models write it.

    It is "numbers", "booleans", "text", "categories", "durations", "dates" or "dates in ZONE".
    """
    if isinstance(column, (np.ndarray, MatrixColumn)):
        return "numbers"
    if isinstance(column, Factor):
        return "text" if column.is_text else "categories"
    if isinstance(column, DateColumn):
        if column.is_duration:
            return "durations"
        return f"dates in {column.time_zone}" if column.time_zone else "dates"
    return "booleans"


def parse_time_zone(kind: str) -> str | None:
    """Return the time zone in `kind`, a result of `get_column_kind`, or None if it has none."""
    return kind.partition("dates in ")[2] or None


def convert_to_time_zone[Times: (pd.Timestamp, pd.DatetimeIndex)](
    timestamps: Times, time_zone: str | None
) -> Times:
    """Convert `timestamps` to `time_zone`, or localize them there if they are naive.

    An ambiguous local time is its first occurrence, and a nonexistent one is shifted forward.
    """
    if timestamps.tz is not None:
        return timestamps.tz_convert(time_zone)
    return timestamps.tz_localize(time_zone, ambiguous=True, nonexistent="shift_forward")


def convert_to_epoch_days(timestamp: pd.Timestamp, time_zone: str | None) -> float:
    """Return `timestamp` in days since 1970-01-01 UTC. A naive one is local to `time_zone`."""
    elapsed = convert_to_time_zone(timestamp, time_zone or "UTC") - pd.Timestamp(0, tz="UTC")
    return float(elapsed / pd.Timedelta(days=1))


def get_missing_mask(column: Column) -> Array:
    """Return a mask of shape (row_count,) that is True where `column` has a missing value."""
    if isinstance(column, Factor):
        return column.codes < 0
    if isinstance(column, MatrixColumn):
        return np.asarray(np.isnan(column.columns).any(axis=0))
    return np.isnan(column if isinstance(column, np.ndarray) else column.numbers)


def take_column_rows(column: Column, rows: Array | slice) -> Column:
    """Return the `rows` of `column`, as a column of the same type."""
    if isinstance(column, Factor):
        return replace(column, codes=column.codes[rows])
    if isinstance(column, MatrixColumn):
        return MatrixColumn(column.columns[:, rows], column.suffixes)
    if isinstance(column, np.ndarray):
        return column[rows]
    return replace(column, numbers=column.numbers[rows])
