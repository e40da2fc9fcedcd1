"""Row blocks of a design matrix, with large factors stored as integer codes.

A block stores an *expanded* matrix E: dense columns, then sets of indicator columns, each with one
column per cell of a factor, times an optional numeric value. The design matrix is X = E T for a
sparse T that holds the contrasts and the column order, so dummy columns are never built.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any, Protocol

import numpy as np
import scipy

from formreg.numerics.arrays import Array

# A block is large enough to amortise Python's overhead, and small enough to stay in cache.
_BLOCK_CELL_COUNT = 300_000
_MIN_BLOCK_ROW_COUNT, _MAX_BLOCK_ROW_COUNT = 2048, 49_152
# Above this many dense columns, a product skips those whose coefficients are all zero.
_SPARSE_PRODUCT_COLUMN_COUNT = 200


@dataclass(frozen=True, slots=True)
class BlockLayout:
    """The column structure that all blocks of a design matrix share.

    X has `column_count` columns, and E has `dense_count` dense columns. For each indicator set,
    `cell_counts` has its number of columns and `code_groups` an identifier that is equal for sets
    with the same codes. `coding` is T as a scipy CSR array, or None if every column is dense.
    """

    column_count: int
    dense_count: int
    cell_counts: tuple[int, ...] = ()
    code_groups: tuple[int, ...] = ()
    coding: Any = None

    def iter_indicator_slices(self) -> Iterator[slice]:
        """Yield the range of columns of E for each indicator set."""
        start = self.dense_count
        for cell_count in self.cell_counts:
            yield slice(start, start + cell_count)
            start += cell_count

    def expand_coefficients(self, coefficients: Array) -> Array:
        """Return T b, the coefficients of E that are equivalent to `coefficients` b of X."""
        return coefficients if self.coding is None else np.asarray(self.coding @ coefficients)

    def collapse_sums(self, sums: Array) -> Array:
        """Return X'V, given `sums` = E'V."""
        return sums if self.coding is None else np.asarray(self.coding.T @ sums)

    def get_block_row_count(self, target_count: int = 0) -> int:
        """Return the number of rows per block, allowing for `target_count` more dense columns."""
        row_count = _BLOCK_CELL_COUNT // (self.dense_count + target_count + 1)
        return min(max(row_count, _MIN_BLOCK_ROW_COUNT), _MAX_BLOCK_ROW_COUNT)


@dataclass(slots=True)
class IndicatorColumns:
    """Columns in which row i is `values[i]` in column `codes[i]`, and else 0. None means ones."""

    codes: Array
    values: Array | None

    def multiply_values(self, other: IndicatorColumns) -> Array | float:
        """Return the product, row by row, of these values and those of `other`."""
        if self.values is None:
            return 1.0 if other.values is None else other.values
        return self.values if other.values is None else self.values * other.values


def allocate_buffer(column_count: int, row_count: int) -> Array:
    """Return an uninitialised transposed block, shape (column_count, row_count).

    It may be a view of a zero-padded array: BLAS multiplies 8 or 12 columns faster than 7 or 11.
    """
    if column_count % 4 < 2 or row_count < _MIN_BLOCK_ROW_COUNT:
        return np.empty((column_count, row_count))
    padded = np.empty((column_count + -column_count % 4, row_count))
    padded[column_count:] = 0.0
    return padded[:column_count]


@dataclass(slots=True)
class DesignBlock:
    """The n rows `rows` of an expanded design matrix E, and of its target columns Y.

    `buffer` is transposed, shape (dense_count + target_count, n): dense columns, then targets.
    """

    layout: BlockLayout
    rows: slice
    buffer: Array
    indicators: list[IndicatorColumns]

    @property
    def dense(self) -> Array:
        """The dense columns of E, shape (dense_count, n)."""
        return self.buffer[: self.layout.dense_count]

    @property
    def target_columns(self) -> Array:
        """The target columns, such as the response, shape (target_count, n)."""
        return self.buffer[self.layout.dense_count :]

    def scale_rows(self, factors: Array) -> None:
        """Multiply each row of E and Y in place by its entry in `factors`, shape (n,)."""
        self.buffer *= factors
        for indicator in self.indicators:
            indicator.values = factors if indicator.values is None else indicator.values * factors

    def compute_dense_gram(self) -> Array:
        """Return the Gram matrix of the dense and target columns.

        `buffer` must come from `allocate_buffer`.
        """
        count = len(self.buffer)
        padded = self.buffer if self.buffer.base is None else self.buffer.base
        return np.asarray(np.dot(padded, padded.T)[:count, :count])

    def multiply_coefficients(self, expanded: Array) -> Array:
        """Return (E B)' for the coefficients `expanded`: shape (n,) for a vector, else (k, n)."""
        coefficients, dense = expanded[: self.layout.dense_count], self.dense
        surplus = len(coefficients) - _SPARSE_PRODUCT_COLUMN_COUNT
        if coefficients.ndim > 1 and 0 < 4 * np.count_nonzero(coefficients[:, :1]) < surplus:
            is_used = coefficients.any(axis=1)
            coefficients, dense = coefficients[is_used], dense[is_used]
        product: Array = np.dot(coefficients.T, dense)
        slices = self.layout.iter_indicator_slices()
        for indicator, cells in zip(self.indicators, slices, strict=True):
            contribution = expanded[cells].take(indicator.codes, axis=0, mode="clip").T
            if indicator.values is not None:
                contribution *= indicator.values
            product += contribution
        return product

    def compute_indicator_sums(self, vectors: Array) -> list[Array]:
        """Return Z'V, shape (cell_count, k), for each indicator set Z. `vectors` is V', (k, n)."""
        if not self.indicators:
            return []
        matrix = np.ascontiguousarray(vectors.T)
        return [
            sum_by_code(indicator.codes, indicator.values, cell_count, matrix)
            for indicator, cell_count in zip(self.indicators, self.layout.cell_counts, strict=True)
        ]

    def multiply_transposed(self, vectors: Array) -> Array:
        """Return E'V, where `vectors` is V', shape (k, n)."""
        dense_sums: Array = np.dot(vectors, self.dense.T).T
        if not self.indicators:
            return dense_sums
        return np.concatenate([dense_sums, *self.compute_indicator_sums(vectors)])

    def compute_quadratic_forms(self, matrix: Array) -> Array:
        """Return e'Ae, shape (n,), for each row e of E and the symmetric `matrix` A."""
        dense_count, slices = self.layout.dense_count, list(self.layout.iter_indicator_slices())
        # Terms between a dense and an indicator column occur twice.
        dense_part = matrix[:, :dense_count].copy()
        dense_part[dense_count:] *= 2
        forms: Array = np.einsum("ij,ij->j", self.multiply_coefficients(dense_part), self.dense)
        for i, j in combinations_with_replacement(range(len(slices)), 2):
            first, second = self.indicators[i], self.indicators[j]
            entries = matrix[slices[i], slices[j]][first.codes, second.codes]
            forms += entries * first.multiply_values(second) * (1 if i == j else 2)
        return forms

    def build_sparse_indicators(self) -> scipy.sparse.csr_array:
        """Return the indicator columns of E, shape (n, sum(cell_counts))."""
        row_count, starts = self.buffer.shape[1], np.cumsum([0, *self.layout.cell_counts])
        indices = np.column_stack([indicator.codes for indicator in self.indicators]) + starts[:-1]
        values = np.column_stack(
            [
                np.ones(row_count) if indicator.values is None else indicator.values
                for indicator in self.indicators
            ]
        )
        row_pointers = np.arange(0, indices.size + 1, len(self.indicators))
        return scipy.sparse.csr_array(
            (values.ravel(), indices.ravel(), row_pointers), (row_count, starts[-1])
        )

    def write_columns(self, out: Array) -> None:
        """Write X' into `out`, shape (column_count, n), which must be filled with zeros."""
        coding = self.layout.coding
        if coding is None:
            out[:] = self.dense
            return
        out[coding.indices[: self.layout.dense_count]] = self.dense
        slices = self.layout.iter_indicator_slices()
        for indicator, cells in zip(self.indicators, slices, strict=True):
            entries = coding[indicator.codes + cells.start].tocoo()
            scale = 1.0 if indicator.values is None else indicator.values[entries.row]
            out[entries.col, entries.row] = entries.data * scale

    def get_dense_columns(self) -> Array:
        """Return X', shape (column_count, n). It is a view of `buffer` if all columns are dense."""
        if self.layout.coding is None:
            return self.dense
        columns = np.zeros((self.layout.column_count, self.buffer.shape[1]))
        self.write_columns(columns)
        return columns


@lru_cache(maxsize=8)
def _get_indicator_structure(row_count: int) -> tuple[Array, Array]:
    """Return the entries and column pointers of a CSC matrix with a single 1 in each column.

    They are cached because allocating them can cost more than a product with the matrix.
    """
    return np.ones(row_count), np.arange(row_count + 1)


def sum_by_code(codes: Array, weights: Array | None, cell_count: int, matrix: Array) -> Array:
    """Return the weighted sums, shape (cell_count, k), of the rows of `matrix` grouped by `codes`.

    `matrix` has shape (n, k). `weights` has shape (n,), and None means ones.
    """
    ones, column_pointers = _get_indicator_structure(len(codes))
    entries = ones if weights is None else weights
    indicators = scipy.sparse.csc_array((entries, codes, column_pointers), (cell_count, len(codes)))
    return np.asarray(indicators @ matrix)


class BlockMatrix(Protocol):
    """A matrix [X Y] that is read in row blocks, any number of times and from several threads."""

    @property
    def row_count(self) -> int:
        """The number of rows."""

    @property
    def layout(self) -> BlockLayout:
        """The column structure of X."""

    @property
    def target_count(self) -> int:
        """The number of columns of Y."""

    def read_block(self, rows: slice) -> DesignBlock:
        """Return the block for `rows`."""
