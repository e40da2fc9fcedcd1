"""The levels of one grouping variable, held in arrays because there may be millions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from formreg.data.text.formats import MAX_EXACT_INTEGER
from formreg.data.text.labels import normalize_label
from formreg.data.values import (
    Column,
    DateColumn,
    Factor,
    LogicalColumn,
    format_level,
    get_column_kind,
    parse_time_zone,
)
from formreg.design.expressions.operands import factorize_numbers
from formreg.errors import DataError
from formreg.numerics.arrays import Array
lazy from formreg.design.encoding.level_matching import match_levels

# Integers are coded by a lookup table, not by hashing, if it has at most this many entries per row.
_MAX_TABLE_ENTRIES_PER_ROW = 4


@dataclass(frozen=True, eq=False)
class VariableLevels:
    """The observed levels of a grouping variable, in sorted order.

    Attributes
    ----------
    kind
        A result of `get_column_kind`. Categories have the kind of their values, or "text".
    values
        Of shape (level_count,): str objects for "text", and otherwise numbers. Dates and durations
        are day counts.
    sort_keys
        Of shape (level_count,), if the order is not that of `values`.
    """

    kind: str
    values: Array
    sort_keys: Array | None = None

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def index(self) -> "pd.Index[Any]":
        """The levels, with the data type of the variable."""
        index: pd.Index[Any]
        if self.kind == "text":
            index = pd.Index(self.values, dtype="str")
        elif self.kind in ("numbers", "booleans"):
            index = pd.Index(self.values.astype(bool) if self.kind == "booleans" else self.values)
        else:
            dates = DateColumn(self.values, self.kind == "durations", parse_time_zone(self.kind))
            index = pd.Index(dates.convert_to_series())
        return index

    def format_labels(self) -> list[str]:
        """Return the label of each level, as a factor has it."""
        if self.kind == "text":
            return list(self.values)
        return list(map(format_level, self.index.tolist()))

    def find_levels(self, other: VariableLevels) -> Array:
        """Return the index here of each value of `other`, or -1: shape (len(other),)."""
        return self._value_index.get_indexer(other._value_index)

    def match_new_levels(self, name: str, other: VariableLevels, is_normalized: bool) -> Array:
        """Return `find_levels` for new data, where labels match by the rules of `match_levels`.

        `is_normalized` is True if a file reader has normalized the text of `other`.
        """
        if self.kind == other.kind != "text":
            return self.find_levels(other)
        if self.kind == other.kind and self._has_normalized_labels:
            indices = self.find_levels(other)
            unmatched = np.flatnonzero(indices < 0)
            labels = np.array(list(map(normalize_label, other.values[unmatched])), dtype=object)
            indices[unmatched] = self.find_levels(VariableLevels("text", labels))
            return indices
        values = other.values.tolist() if other.kind == "numbers" else other.format_labels()
        normalize = normalize_label if is_normalized else None
        factor = Factor(np.arange(len(other)), values, normalize=normalize)
        return np.array(match_levels(name, factor, self.format_labels()), dtype=np.intp)

    @cached_property
    def _value_index(self) -> "pd.Index[Any]":
        """An index of `values`, which keeps its hash table between lookups."""
        return pd.Index(self.values, dtype=self.values.dtype, copy=False)

    @cached_property
    def _has_normalized_labels(self) -> bool:
        """Whether `normalize_label` changes none of the text levels."""
        return all(label == normalize_label(label) for label in self.values)


def convert_level_values(values: Sequence[int | float | str]) -> Array:
    """Return `values` as an array. Unlike numpy, this keeps integers above 2**63 exact."""
    return np.asarray(pd.Index(values))


def encode_labels(column: Column) -> tuple[Array, VariableLevels]:
    """Return the level index of each row of `column`, which is complete, and its sorted levels."""
    if isinstance(column, Factor):
        return _encode_factor(column)
    if isinstance(column, LogicalColumn):
        codes, values = encode_integers(column.numbers.astype(np.intp))
    elif isinstance(column, DateColumn):
        codes, values = _sort_levels(*pd.factorize(column.numbers))
    else:
        assert isinstance(column, np.ndarray)
        codes, values = _encode_numbers(column)
    return codes, VariableLevels(get_column_kind(column), values)


def encode_integers(integers: Array) -> tuple[Array, Array]:
    """Return the index of each of `integers` among the sorted distinct values, and those values."""
    if not len(integers):
        return np.empty(0, np.intp), np.empty(0, np.int64)
    if integers.dtype == np.uint64:
        return _sort_levels(*pd.factorize(integers))
    integers = integers.astype(np.int64, copy=False)
    lowest, highest = int(integers.min()), int(integers.max())
    if highest - lowest >= _MAX_TABLE_ENTRIES_PER_ROW * len(integers):
        return _sort_levels(*pd.factorize(integers))
    offsets = integers - lowest
    is_observed = np.zeros(highest - lowest + 1, dtype=bool)
    is_observed[offsets] = True
    observed = is_observed.nonzero()[0]
    if len(observed) < len(is_observed):
        offsets = (is_observed.cumsum() - 1).take(offsets)
    return offsets, observed + lowest


def merge_levels(name: str, parts: Sequence[VariableLevels]) -> tuple[Array, VariableLevels]:
    """Return the index of each level of the concatenated `parts` in their union, and the union.

    `parts` are the nonempty levels of the variable `name` in consecutive chunks.
    """
    if len(kinds := sorted({part.kind for part in parts})) > 1:
        raise DataError(
            f"{name} is {kinds[0]} in one part of the data and {kinds[1]} in another. Give it the "
            "same type in every chunk."
        )
    codes, values = pd.factorize(np.concatenate([part.values for part in parts]))
    part_keys = [part.sort_keys for part in parts if part.sort_keys is not None]
    if not part_keys:
        codes, values = _sort_levels(codes, values)
        return codes, VariableLevels(kinds[0], values)
    if len(part_keys) == len(parts):
        all_keys = np.concatenate(part_keys)
        keys = np.empty(len(values), all_keys.dtype)
        keys[codes] = all_keys
        order = np.argsort(keys, kind="stable")
        sorted_keys = keys[order]
        if (keys[codes] == all_keys).all() and (sorted_keys[1:] != sorted_keys[:-1]).all():
            return _invert_order(order)[codes], VariableLevels(kinds[0], values[order], sorted_keys)
    # The chunks declare different categories. As in Arrow, order by first appearance.
    return codes, VariableLevels(kinds[0], values, np.arange(len(values)))


def _encode_numbers(numbers: Array) -> tuple[Array, Array]:
    """Return the codes and sorted levels of `numbers`. Whole floats become integer levels."""
    if numbers.dtype.kind != "f":
        return encode_integers(numbers)
    if abs(numbers).max(initial=0) <= MAX_EXACT_INTEGER:
        integers = numbers.astype(np.int64)
        if (integers == numbers).all():
            return encode_integers(integers)
    codes, values = _sort_levels(*factorize_numbers(numbers))
    return codes, values.astype(np.float64)


def _encode_factor(factor: Factor) -> tuple[Array, VariableLevels]:
    """Return the codes and the sorted observed levels of `factor`."""
    is_observed = np.zeros(len(factor.values), dtype=bool)
    is_observed[factor.codes] = True
    observed = is_observed.nonzero()[0]
    values = np.fromiter(factor.values, object)[observed]
    keys = None if factor.ranks is None else np.fromiter(factor.ranks, object)[observed]
    value_types = {str} if factor.is_text else set(map(type, values))
    kind = "text"
    if value_types == {bool}:
        kind, values = "booleans", values.astype(np.int64)
    elif value_types <= {int, float}:
        kind, values = "numbers", convert_level_values(values.tolist())
    elif value_types != {str}:
        keys = values if keys is None else keys
        values = np.fromiter(map(format_level, values), object)
    if keys is None:
        order = _argsort_values(values)
    else:
        keys = keys.astype(np.int64) if set(map(type, keys)) == {int} else keys
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
    code_map = np.zeros(len(factor.values), dtype=np.intp)
    code_map[observed[order]] = np.arange(len(order))
    return code_map.take(factor.codes), VariableLevels(kind, values[order], keys)


def _argsort_values(values: Array) -> Array:
    """Return the indices that sort the distinct numbers or strings `values`."""
    if values.dtype != object:
        return values.argsort()
    # Arrow's byte order of UTF-8 is Python's order of code points.
    return np.asarray(pc.sort_indices(pa.array(values, pa.large_string()))).astype(np.intp)


def _invert_order(order: Array) -> Array:
    """Return the inverse of the permutation `order`."""
    inverse = np.empty(len(order), dtype=np.intp)
    inverse[order] = np.arange(len(order))
    return inverse


def _sort_levels(codes: Array, values: Array) -> tuple[Array, Array]:
    """Return `codes` as indices into the sorted distinct `values`, and those sorted values."""
    order = _argsort_values(values)
    return _invert_order(order).take(codes), values[order]
