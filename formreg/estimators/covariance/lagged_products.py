"""Weighted cross-products of a fit's rows at small lags, computed on factor codes.

Whitening each row takes time quadratic in the number of columns. Sparse products on the codes are
quadratic in the number of variables, and only their sum is whitened. This is faster when a factor
has many levels.
"""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np
import scipy

from formreg.estimators.protocols import ScoreRows
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.parallel import map_partitions, split_rows

# The cost of an entry of a sparse product, relative to an entry of a dense one.
_SPARSE_COST = 20
# The number of temporary values for each row and lag, which determines the block size.
_SCRATCH_PER_LAG = 4

# The dense-by-dense, indicator-by-dense and indicator-by-indicator blocks of a cross-product.
type _ProductBlocks = tuple[Array, Array, scipy.sparse.csr_array]


def is_faster_on_codes(rows: ScoreRows, lags: int) -> bool:
    """Return whether `compute_lagged_products` is accurate, and faster than whitening `rows`."""
    layout = rows.matrix.layout
    entry_count = (2 * lags + 1) * (layout.dense_count + len(layout.cell_counts) ** 2)
    return rows.works_on_codes and _SPARSE_COST * entry_count < layout.column_count**2


def compute_lagged_products(
    rows: ScoreRows, compute_scales: Callable[[DesignBlock], Array], weights: Array
) -> Array:
    """Return the sum of `weights[|i - j|] * z_i z_j'` over pairs of rows, shape (rank, rank).

    z_i is whitened row i times its value from `compute_scales`. `weights` has shape (lags + 1,).
    """
    matrix, lags = rows.matrix, len(weights) - 1
    kernel = np.concatenate([weights[:0:-1], weights])

    def multiply_block(row_slice: slice) -> _ProductBlocks:
        # The block extends `lags` rows beyond each end of the slice.
        block = matrix.get_block(slice(max(row_slice.start - lags, 0), row_slice.stop + lags))
        scales, row_count = compute_scales(block), row_slice.stop - row_slice.start
        first = row_slice.start - block.rows.start
        interior = slice(first, first + row_count)
        band = scipy.sparse.dia_array(
            (np.outer(kernel, scales), np.arange(-lags, lags + 1) + first), (row_count, len(scales))
        ).tocsr()
        indicators = block.build_sparse_indicators()
        smoothed_dense = band @ block.dense.T * scales[interior, None]
        return (
            np.dot(block.dense[:, interior], smoothed_dense),
            indicators[interior].T @ smoothed_dense,
            (indicators[interior] * scales[interior, None]).T @ (band @ indicators),
        )

    def sum_partition(row_slices: Iterable[slice]) -> _ProductBlocks | None:
        return reduce(_add_products, map(multiply_block, row_slices), None)

    block_row_count = matrix.layout.get_block_row_count(_SCRATCH_PER_LAG * lags)
    partition_sums = map_partitions(sum_partition, split_rows(matrix.row_count, block_row_count))
    total = reduce(_add_products, partition_sums, None)
    assert total is not None
    dense, mixed, coded = total
    whitening, dense_count = rows.whitening, matrix.layout.dense_count
    top, bottom = whitening[:dense_count], whitening[dense_count:]
    products = np.concatenate([dense @ top + mixed.T @ bottom, mixed @ top + coded @ bottom])
    return np.asarray(whitening.T @ products)


def _add_products(
    first: _ProductBlocks | None, second: _ProductBlocks | None
) -> _ProductBlocks | None:
    """Return the blockwise sum of `first` and `second`, where None is the sum over no rows."""
    if first is None or second is None:
        return first or second
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]
