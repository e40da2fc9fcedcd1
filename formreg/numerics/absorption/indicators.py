"""The indicator matrix D of several factors, held as one array of level codes for each factor."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy

from formreg.numerics.absorption.components import Components
from formreg.numerics.absorption.tables import (
    FactorPair,
    LevelSums,
    LevelTables,
    SparseTable,
    order_factors,
    split_levels,
)
from formreg.numerics.arrays import Array, compute_norms
from formreg.parallel import VECTOR_BLOCK_ROW_COUNT, map_in_threads, map_row_blocks

# A table with at most this many cells for each row is counted directly, without a sort.
_MAX_DENSE_CELLS_PER_ROW = 2
_MAX_INT32, _MAX_UINT32 = 2**31 - 1, 2**32 - 1


class _Cells(NamedTuple):
    """The row counts of a pair of factors, and optionally each row's index in `counts.data`."""

    counts: SparseTable
    cell_indices: Array | None


@dataclass(frozen=True, eq=False)
class LevelIndicators:
    """The matrix D, shape (n, L). `codes` has an array of shape (n,) for each factor."""

    codes: tuple[Array, ...]
    level_counts: tuple[int, ...]
    _known_components: dict[FactorPair, Components] = field(default_factory=dict, init=False)

    @property
    def row_count(self) -> int:
        """The number of rows, n."""
        return len(self.codes[0])

    def select_rows(self, rows: Array | slice) -> LevelIndicators:
        """Return the indicators of `rows`, with the same levels."""
        return LevelIndicators(tuple(codes[rows] for codes in self.codes), self.level_counts)

    def tabulate(self, weights: Array | None = None) -> LevelTables:
        """Return the blocks of D'WD for `weights`, shape (n,). Rows of weight 0 are left out."""
        if weights is None:
            counts = {pair: self._count_cells(pair, False).counts for pair in self._pairs}
            level_weights = self._row_counts.astype(float)
            return self._build_tables(level_weights, counts, counts)
        if not weights.all():
            return self.select_rows(weights > 0).tabulate(weights[weights > 0])
        counts, cross_weights = {}, {}
        for pair, (table, cell_indices) in self._indexed_cells.items():
            assert cell_indices is not None
            sums = np.bincount(cell_indices, weights, table.nnz).astype(float, copy=False)
            counts[pair] = table
            cross_weights[pair] = scipy.sparse.csr_array(
                (sums, table.indices, table.indptr), table.shape
            )
        return self._build_tables(self.sum_by_level(weights), cross_weights, counts)

    def sum_by_level(self, values: Array | None) -> Array:
        """Return D' @ `values`, shape (L,), or the row count of each level if `values` is None."""
        factors = zip(self.codes, self.level_counts, strict=True)
        return np.concatenate([np.bincount(codes, values, count) for codes, count in factors])

    def sum_rows(self, matrix: Array, weights: Array) -> Array:
        """Return D'W @ `matrix`, shape (L, k), for a C-contiguous `matrix` that is summed often."""

        def sum_factor(pattern: scipy.sparse.csc_array) -> Array:
            weighted = scipy.sparse.csc_array(
                (weights, pattern.indices, pattern.indptr), pattern.shape
            )
            return np.asarray(weighted @ matrix)

        is_large = self.row_count > VECTOR_BLOCK_ROW_COUNT
        return np.concatenate(map_in_threads(sum_factor, self._transposed_patterns, is_large))

    def sum_columns(self, columns: Array, weights: Array | None = None) -> LevelSums:
        """Return the weighted sums by level of `columns`, shape (n, k)."""
        column_count = columns.shape[1]
        sums, norms = np.empty((sum(self.level_counts), column_count)), np.empty(column_count)
        root_weights = None if weights is None else np.sqrt(weights)

        def sum_column(index: int) -> None:
            values = columns[:, index]
            if root_weights is not None:
                values = values * root_weights
            norms[index] = compute_norms(values[:, None])[0]
            if root_weights is not None:
                values *= root_weights
            sums[:, index] = self.sum_by_level(values)

        map_in_threads(sum_column, range(column_count), self.row_count > VECTOR_BLOCK_ROW_COUNT)
        return LevelSums(sums, norms)

    def expand_effects(self, effects: Array) -> Array:
        """Return D @ `effects`, where `effects` has shape (L,) or (L, k)."""
        first, *others = split_levels(effects, self.level_counts)
        values: Array = first.take(self.codes[0], axis=0)
        for factor_effects, codes in zip(others, self.codes[1:], strict=True):
            values += factor_effects.take(codes, axis=0)
        return values

    def subtract_effects(self, columns: Array, effects: Array) -> None:
        """Subtract D @ `effects`, shape (L, k), from `columns`, shape (n, k), in place."""
        effects = np.ascontiguousarray(effects)

        def subtract_block(rows: slice) -> None:
            block = columns[rows].T
            block -= self.select_rows(rows).expand_effects(effects).T

        map_row_blocks(subtract_block, self.row_count, VECTOR_BLOCK_ROW_COUNT // 4)

    def find_rows(self, level_mask: Array) -> Array:
        """Return a mask of the rows that have any of the levels in `level_mask`, shape (L,)."""
        return self.expand_effects(level_mask.astype(bool, copy=False))

    @property
    def _pairs(self) -> list[FactorPair]:
        """The pairs of factors, each with the larger factor first."""
        return list(combinations(order_factors(self.level_counts), 2))

    @cached_property
    def _row_counts(self) -> Array:
        """The number of rows of each level, shape (L,)."""
        return self.sum_by_level(None)

    @cached_property
    def _transposed_patterns(self) -> list[scipy.sparse.csc_array]:
        """The sparsity pattern of the transposed indicators of each factor."""
        index_type = np.int32 if self.row_count <= _MAX_INT32 else np.int64
        pointers, ones = (
            np.arange(self.row_count + 1, dtype=index_type),
            np.ones(self.row_count, bool),
        )
        return [
            scipy.sparse.csc_array(
                (ones, codes.astype(index_type), pointers), (count, self.row_count)
            )
            for codes, count in zip(self.codes, self.level_counts, strict=True)
        ]

    @cached_property
    def _indexed_cells(self) -> dict[FactorPair, _Cells]:
        """The cells of each pair of factors, with the cell of each row."""
        return {pair: self._count_cells(pair, True) for pair in self._pairs}

    def _build_tables(
        self,
        level_weights: Array,
        cross_weights: dict[FactorPair, scipy.sparse.csr_array],
        cross_counts: dict[FactorPair, scipy.sparse.csr_array],
    ) -> LevelTables:
        """Return tables that share the row counts and the components of these indicators."""
        return LevelTables(
            self.level_counts,
            level_weights.astype(float, copy=False),
            self._row_counts,
            cross_weights,
            cross_counts,
            self._known_components,
        )

    def _count_cells(self, pair: FactorPair, needs_indices: bool) -> _Cells:
        """Cross-tabulate the factors in `pair`, by way of one integer key for each row."""
        shape = (self.level_counts[pair[0]], self.level_counts[pair[1]])
        cell_count = shape[0] * shape[1]
        is_dense = cell_count <= _MAX_DENSE_CELLS_PER_ROW * self.row_count
        is_narrow = cell_count <= _MAX_UINT32 and not (is_dense or needs_indices)
        key_type = np.uint32 if is_narrow else np.int64
        keys: Array = self.codes[pair[0]].astype(key_type)
        keys *= key_type(shape[1])
        np.add(keys, self.codes[pair[1]], out=keys, dtype=key_type, casting="unsafe")
        if is_dense:
            counts = np.bincount(keys, minlength=cell_count)
            is_observed = counts > 0
            cells = is_observed.nonzero()[0]
            cell_indices = (is_observed.cumsum() - 1).take(keys) if needs_indices else None
            return _Cells(_build_table(cells, counts.take(cells), shape), cell_indices)
        order = None
        if needs_indices:
            order = _sort_keys(keys, cell_count)
        else:
            keys.sort()
        is_boundary = np.ones(len(keys) + 1, dtype=bool)
        np.not_equal(keys[1:], keys[:-1], out=is_boundary[1:-1])
        boundaries, cell_indices = is_boundary.nonzero()[0], None
        if order is not None:
            cell_indices = np.empty(len(keys), np.intp)
            cell_indices[order] = is_boundary[:-1].cumsum() - 1
        table = _build_table(keys.take(boundaries[:-1]), np.diff(boundaries), shape)
        return _Cells(table, cell_indices)


def _sort_keys(keys: Array, key_limit: int) -> Array:
    """Sort the int64 `keys`, which are below `key_limit`, in place, and return the permutation."""
    index_bits = len(keys).bit_length()
    if key_limit.bit_length() + index_bits > 63:
        order = keys.argsort()
        keys[:] = keys[order]
        return order
    # A sort with the row index in the low bits is several times faster than argsort.
    keys <<= index_bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & ((1 << index_bits) - 1)
    keys >>= index_bits
    return order


def _build_table(cells: Array, counts: Array, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    """Return the table with `counts` at the increasing row-major indices `cells`."""
    index_type = np.int32 if max(len(cells), *shape) <= _MAX_INT32 else np.int64
    row_starts = np.arange(shape[0] + 1, dtype=cells.dtype) * cells.dtype.type(shape[1])
    pointers = cells.searchsorted(row_starts).astype(index_type)
    columns = cells - row_starts[:-1].repeat(np.diff(pointers))
    return scipy.sparse.csr_array(
        (counts.astype(float), columns.astype(index_type), pointers), shape
    )
