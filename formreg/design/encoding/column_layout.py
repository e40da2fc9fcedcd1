"""The column range of each term, which depends only on the formula and the variables' sizes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from formreg.design.encoding.coded_terms import (
    CodedTerm,
    choose_coded_terms,
    encode_terms_by_subspace,
)
from formreg.formula.right_hand_side import RightHandSide
from formreg.numerics.arrays import Array

# A product of factors with at most this many columns is faster stored densely than as codes.
_MAX_DENSE_FACTOR_COLUMNS = 5

# A variable's key, its level count or column count, and whether it is a factor.
type VariableSize = tuple[str, int, bool]


@dataclass(frozen=True)
class BlockStorage:
    """The storage of each coded term in a `DesignBlock`.

    Attributes
    ----------
    row_by_numeric_key
        Buffer row of each term that is a single numeric column, by the variable's key.
    dense_terms
        The other densely stored terms, each with its buffer rows.
    indicator_terms
        The terms stored as integer codes, each with its design columns.
    dense_columns
        Design column of each buffer row, of shape (dense_count,).
    """

    row_by_numeric_key: dict[str, int]
    dense_terms: list[tuple[CodedTerm, slice]]
    indicator_terms: list[tuple[CodedTerm, range]]
    dense_columns: Array


class ColumnLayout:
    """The coded terms of `rhs` and their columns, for variables with the given `sizes`.

    With `by_subspace`, each subspace is a coded term of its own. `term_cell_counts` has the
    dimension of each term's column space. `min_column_count` is a lower bound on the design's
    column count that does not require the coding, whose cost is exponential in a term's order.
    """

    def __init__(
        self,
        rhs: RightHandSide,
        sizes: tuple[VariableSize, ...],
        by_subspace: bool,
        given_coded_terms: tuple[CodedTerm, ...] = (),
    ) -> None:
        self._given_coded_terms = given_coded_terms
        self._rhs = rhs
        self._by_subspace = by_subspace
        self._size_by_key = {key: size for key, size, _ in sizes}
        self._factor_keys = {key for key, _, is_factor in sizes if is_factor}
        self.term_cell_counts = [self._count_columns(term.key, term.key) for term in rhs.terms]
        contrast_column_count = sum(
            self._count_columns(term.key, frozenset()) for term in rhs.terms
        )
        self.min_column_count = max([contrast_column_count, *self.term_cell_counts])

    def count_variable_columns(self, key: str, uses_indicators: bool) -> int:
        """Return the column count of the variable `key`: for contrasts, its level count less 1."""
        size = self._size_by_key[key]
        return size - 1 if key in self._factor_keys and not uses_indicators else size

    def _count_columns(self, keys: Iterable[str], indicator_keys: frozenset[str]) -> int:
        """Return the column count of the product of `keys`, with `indicator_keys` as indicators."""
        return math.prod([self.count_variable_columns(key, key in indicator_keys) for key in keys])

    @cached_property
    def coded_terms(self) -> list[CodedTerm]:
        """The coded terms, in column order: those given, or else those that `rhs` implies."""
        if self._given_coded_terms:
            return list(self._given_coded_terms)
        rhs = self._rhs
        if self._by_subspace:
            return encode_terms_by_subspace(rhs.terms, rhs.intercept, self._factor_keys)
        return choose_coded_terms(rhs.terms, rhs.intercept, self._factor_keys, rhs.absorbed_terms)

    @cached_property
    def column_ranges(self) -> list[range]:
        """The design columns of each coded term."""
        ranges, start = [], 0
        for term in self.coded_terms:
            stop = start + self._count_columns(term.key, term.indicator_keys)
            ranges.append(range(start, stop))
            start = stop
        return ranges

    @cached_property
    def constant_column_count(self) -> int:
        """The number of leading columns that sum to 1 in every row, or 0 if there are none."""
        if self.coded_terms and self.coded_terms[0].indicator_keys == self.coded_terms[0].key:
            return len(self.column_ranges[0])
        return 0

    @cached_property
    def term_index_by_column(self) -> Array:
        """The index of each column's formula term, with -1 for the intercept."""
        return self._repeat_by_column([term.term_index for term in self.coded_terms], np.intp)

    @cached_property
    def shiftable_mask(self) -> Array:
        """A mask of the columns that may be shifted: non-constant, and dense in either storage."""
        mask = ~self._repeat_by_column(self._is_stored_as_codes, bool)
        mask[: self.constant_column_count] = False
        return mask

    @cached_property
    def dense_storage(self) -> BlockStorage:
        """The storage in which every term is dense."""
        return self._assign_storage([False] * len(self.coded_terms))

    @cached_property
    def coded_storage(self) -> BlockStorage:
        """The storage in which terms with many factor columns are integer codes."""
        return self._assign_storage(self._is_stored_as_codes)

    @cached_property
    def _is_stored_as_codes(self) -> list[bool]:
        """For each coded term, whether `coded_storage` holds it as integer codes."""
        return [
            self._count_columns(term.key & self._factor_keys, term.indicator_keys)
            > _MAX_DENSE_FACTOR_COLUMNS
            for term in self.coded_terms
        ]

    def _repeat_by_column(self, values: list[int] | list[bool], dtype: type) -> Array:
        """Expand `values`, one per coded term, to an array of shape (column_count,)."""
        return np.repeat(np.array(values, dtype), list(map(len, self.column_ranges)))

    def _assign_storage(self, is_stored_as_codes: list[bool]) -> BlockStorage:
        """Assign buffer rows to each coded term whose entry in `is_stored_as_codes` is False."""
        row_by_numeric_key, dense_terms, indicator_terms = {}, [], []
        dense_columns: list[int] = []
        for term, columns, uses_codes in zip(
            self.coded_terms, self.column_ranges, is_stored_as_codes, strict=True
        ):
            if uses_codes:
                indicator_terms.append((term, columns))
                continue
            first_row = len(dense_columns)
            is_single_column = len(term.variables) == len(columns) == 1
            if is_single_column and term.variables[0].key not in self._factor_keys:
                row_by_numeric_key[term.variables[0].key] = first_row
            else:
                dense_terms.append((term, slice(first_row, first_row + len(columns))))
            dense_columns.extend(columns)
        return BlockStorage(
            row_by_numeric_key, dense_terms, indicator_terms, np.array(dense_columns, dtype=np.intp)
        )


@lru_cache(maxsize=32)
def get_column_layout(
    rhs: RightHandSide, sizes: tuple[VariableSize, ...], by_subspace: bool
) -> ColumnLayout:
    """Return the cached `ColumnLayout` for `rhs`, `sizes` and `by_subspace`."""
    return ColumnLayout(rhs, sizes, by_subspace)
