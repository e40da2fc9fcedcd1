"""Replacement of many rows by a few with the same cross-products.

Rows that the covariance treats alike enter the likelihood only through their cross-products. So
each such class is replaced by its R factor, and an iteration costs nothing for each original row.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.spec import DesignSpec
from formreg.estimators.dense_rows import DenseRows
from formreg.estimators.r_factors import count_target_columns
from formreg.numerics.arrays import Array, merge_r_factors
from formreg.numerics.linalg.block import BlockLayout, DesignBlock, allocate_buffer
from formreg.numerics.linalg.factorization import factorize_block_matrix
from formreg.parallel import map_partitions, split_rows

# Returns the rows at some indices, transposed: shape (width, len(indices)).
type RowReader = Callable[[Array], Array]

# Rows are read in batches of about this many values, and of at least this many rows per column.
_BATCH_CELL_COUNT = 600_000
_MIN_BATCH_ROWS_PER_COLUMN = 8
# A class is compressed if that divides its rows by this factor, and it has at least this many.
_MIN_COMPRESSION_RATIO = 3
_MIN_COMPRESSED_ROW_COUNT = 200
# The mean of this many leading rows is close enough to the center of a column.
_SHIFT_ROW_COUNT = 256


class AugmentedRows:
    """The rows of sqrt(W) ([X, y - offset] - `shift`), and of ones if X has no constant."""

    def __init__(self, spec: DesignSpec, frame: ModelFrame) -> None:
        column_count = spec.column_count
        self.width = column_count + count_target_columns(spec)
        self.shift = np.zeros(self.width)
        self._rows = DenseRows(spec, frame, self.shift[:column_count])
        if spec.constant_column_count:
            leading = np.arange(min(frame.row_count, _SHIFT_ROW_COUNT))
            means = self._rows.read_design(leading).mean(axis=1)
            self.shift[:column_count] = means * spec.column_layout.shiftable_mask
            self.shift[column_count] = self._rows.response[leading].mean()

    def read_rows(self, indices: Array) -> Array:
        """Return the rows at `indices`, transposed: shape (width, len(indices))."""
        rows = self._rows
        column_count, columns = rows.spec.column_count, np.empty((self.width, len(indices)))
        rows.read_design(indices, out=columns[:column_count])
        columns[column_count] = rows.response[indices] - self.shift[column_count]
        columns[column_count + 1 :] = 1.0
        if rows.weights is not None:
            columns *= np.sqrt(rows.weights[indices])
        return columns


@dataclass(frozen=True, eq=False)
class _TransposedMatrix:
    """The `BlockMatrix` of an array of shape (column_count, row_count)."""

    columns: Array
    target_count = 0

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return int(self.columns.shape[1])

    @cached_property
    def layout(self) -> BlockLayout:
        """A layout in which every column is dense."""
        return BlockLayout(len(self.columns), len(self.columns))

    def read_block(self, rows: slice) -> DesignBlock:
        """Return a copy of `rows`."""
        source = self.columns[:, rows]
        buffer = allocate_buffer(*source.shape)
        buffer[:] = source
        return DesignBlock(self.layout, rows, buffer, [])


def factorize_columns(columns: Array) -> Array:
    """Return the R factor of the matrix whose transpose is `columns`."""
    return factorize_block_matrix(_TransposedMatrix(columns))


def split_batches(indices: Array, width: int) -> list[Array]:
    """Return `indices` in consecutive batches that are small enough to read at once."""
    size = max(_BATCH_CELL_COUNT // width, _MIN_BATCH_ROWS_PER_COLUMN * width)
    return [indices[rows] for rows in split_rows(len(indices), size)]


def sort_by_code(codes: Array) -> Array:
    """Return the stable sorting order of the nonnegative `codes`."""
    # numpy sorts integers of up to 16 bits in linear time.
    return codes.astype(np.min_scalar_type(codes.max(initial=0))).argsort(kind="stable")


def compress_classes(class_codes: Array, width: int, read_rows: RowReader) -> tuple[Array, Array]:
    """Return rows with the same cross-products within each class, and a source index for each.

    The rows are transposed, with shape (`width`, count). Each has the class of its source row.
    """

    def factorize_batches(batches: Iterable[Array]) -> Array:
        return reduce(merge_r_factors, map(factorize_columns, map(read_rows, batches)))

    sizes = np.bincount(class_codes)
    is_large = sizes >= max(_MIN_COMPRESSION_RATIO * width, _MIN_COMPRESSED_ROW_COUNT)
    kept_indices = np.flatnonzero(~is_large[class_codes])
    parts = [np.empty((width, 0)), *map(read_rows, split_batches(kept_indices, width))]
    sources = [kept_indices]
    order, stops = sort_by_code(class_codes), sizes.cumsum()
    for size, stop in zip(sizes[is_large].tolist(), stops[is_large].tolist(), strict=True):
        batches = split_batches(order[stop - size : stop], width)
        r = reduce(merge_r_factors, map_partitions(factorize_batches, batches))
        parts.append(r.T)
        sources.append(np.full(len(r), order[stop - 1]))
    return np.concatenate(parts, axis=1), np.concatenate(sources)
