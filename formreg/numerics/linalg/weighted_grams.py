"""The Gram matrices of one design block under several sets of row weights."""

from itertools import combinations_with_replacement

import numpy as np

from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock, allocate_buffer, sum_by_code
from formreg.parallel import split_rows

# The products of pairs of columns are formed for as many rows as fit in this many cells.
_PRODUCT_CELL_COUNT = 600_000


def compute_weighted_grams(block: DesignBlock, weights: Array) -> Array:
    """Return E' diag(w) E for each row w of the nonnegative `weights`, of shape (m, n).

    E is the expanded matrix of `block`, with e columns. The result has shape (m, e, e).
    """
    layout, dense = block.layout, block.dense
    dense_count, slices = layout.dense_count, list(layout.iter_indicator_slices())
    width = dense_count + sum(layout.cell_counts)
    grams = np.zeros((len(weights), width, width))
    if len(weights) > dense_count > 0:
        grams[:, :dense_count, :dense_count] = _sum_column_products(dense, weights)
    else:
        scaled = DesignBlock(layout, block.rows, allocate_buffer(*dense.shape), [])
        for gram, root_weights in zip(grams, np.sqrt(weights), strict=True):
            np.multiply(dense, root_weights, out=scaled.buffer)
            gram[:dense_count, :dense_count] = scaled.compute_dense_gram()
    if not slices:
        return grams
    dense_rows, weight_rows = np.ascontiguousarray(dense.T), np.ascontiguousarray(weights.T)
    for indicator, cells, cell_count in zip(
        block.indicators, slices, layout.cell_counts, strict=True
    ):
        values = weights if indicator.values is None else weights * indicator.values
        for gram, row_values in zip(grams, values, strict=True):
            sums = sum_by_code(indicator.codes, row_values, cell_count, dense_rows)
            gram[cells, :dense_count], gram[:dense_count, cells] = sums, sums.T
    for i, j in combinations_with_replacement(range(len(slices)), 2):
        first, second = block.indicators[i], block.indicators[j]
        shape = layout.cell_counts[i], layout.cell_counts[j]
        products = first.multiply_values(second)
        crosstabs = sum_by_code(
            first.codes * shape[1] + second.codes,
            products if isinstance(products, np.ndarray) else None,
            shape[0] * shape[1],
            weight_rows,
        ).T.reshape(-1, *shape)
        grams[:, slices[i], slices[j]] = crosstabs
        grams[:, slices[j], slices[i]] = crosstabs.transpose(0, 2, 1)
    return grams


def _sum_column_products(dense: Array, weights: Array) -> Array:
    """Return the Gram matrices, shape (m, d, d), of the transposed `dense`, of shape (d, n).

    All m sets of `weights` share the products of each pair of columns, which saves time if m > d.
    """
    first, second = np.triu_indices(len(dense))
    sums = np.zeros((len(weights), len(first)))
    for rows in split_rows(dense.shape[1], max(_PRODUCT_CELL_COUNT // len(first), 1)):
        products = np.empty((len(first), rows.stop - rows.start))
        outputs = np.split(products, np.flatnonzero(np.diff(first)) + 1)
        for index, output in enumerate(outputs):
            np.multiply(dense[index:, rows], dense[index, rows], out=output)
        sums += weights[:, rows] @ products.T
    grams = np.empty((len(weights), len(dense), len(dense)))
    grams[:, first, second] = grams[:, second, first] = sums
    return grams
