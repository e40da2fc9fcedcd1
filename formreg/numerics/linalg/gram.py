"""The Gram matrix of a design matrix and its target columns, accumulated over row blocks."""

from collections.abc import Iterable
from itertools import combinations_with_replacement

import numpy as np

from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import BlockLayout, BlockMatrix
from formreg.parallel import map_partitions, split_rows


def compute_gram_matrix(matrix: BlockMatrix) -> Array:
    """Return [X Y]'[X Y] for `matrix`, a square of order column_count + target_count."""
    layout = matrix.layout
    width = layout.dense_count + matrix.target_count
    pairs = list(combinations_with_replacement(range(len(layout.cell_counts)), 2))

    def accumulate_products(row_slices: Iterable[slice]) -> list[Array]:
        """Return the dense Gram matrix, the indicator sums and the cross-tabulations."""
        dense = np.zeros((width, width))
        mixed = [np.zeros((cell_count, width)) for cell_count in layout.cell_counts]
        crosstabs = [np.zeros(_get_crosstab_size(layout, *pair)) for pair in pairs]
        for block in map(matrix.read_block, row_slices):
            with np.errstate(over="ignore", invalid="ignore"):
                dense += block.compute_dense_gram()
                indicator_sums = block.compute_indicator_sums(block.buffer)
                for total, sums in zip(mixed, indicator_sums, strict=True):
                    total += sums
                for crosstab, (i, j) in zip(crosstabs, pairs, strict=True):
                    first, second = block.indicators[i], block.indicators[j]
                    cells = first.codes
                    if layout.code_groups[i] != layout.code_groups[j]:
                        cells = cells * layout.cell_counts[j] + second.codes
                    np.add.at(crosstab, cells, first.multiply_values(second))
            # The next block then reuses this memory, which is mapped and in cache.
            del block
        return [dense, *mixed, *crosstabs]

    row_slices = split_rows(matrix.row_count, layout.get_block_row_count(matrix.target_count))
    totals, *other_partitions = map_partitions(accumulate_products, row_slices)
    with np.errstate(over="ignore", invalid="ignore"):
        for subtotals in other_partitions:
            for total, subtotal in zip(totals, subtotals, strict=True):
                total += subtotal
        return _assemble_gram_matrix(layout, totals, pairs) if layout.cell_counts else totals[0]


def _get_crosstab_size(layout: BlockLayout, i: int, j: int) -> int:
    """Return the number of stored cross-products between the indicator sets `i` and `j`.

    For sets with the same codes only the diagonal is nonzero.
    """
    if layout.code_groups[i] == layout.code_groups[j]:
        return layout.cell_counts[i]
    return layout.cell_counts[i] * layout.cell_counts[j]


def _assemble_gram_matrix(
    layout: BlockLayout, totals: list[Array], pairs: list[tuple[int, int]]
) -> Array:
    """Return [X Y]'[X Y] from `totals`, the accumulated products of the expanded matrix E."""
    dense_count, slices = layout.dense_count, list(layout.iter_indicator_slices())
    dense, mixed, crosstabs = totals[0], totals[1 : 1 + len(slices)], totals[1 + len(slices) :]
    # E' times the dense and target columns.
    dense_products = np.concatenate([dense[:dense_count], *mixed])
    expanded = np.zeros((len(dense_products), len(dense_products)))
    expanded[:, :dense_count] = dense_products[:, :dense_count]
    expanded[:dense_count] = dense_products[:, :dense_count].T
    for crosstab, (i, j) in zip(crosstabs, pairs, strict=True):
        if layout.code_groups[i] == layout.code_groups[j]:
            np.fill_diagonal(expanded[slices[i], slices[j]], crosstab)
            np.fill_diagonal(expanded[slices[j], slices[i]], crosstab)
        else:
            expanded[slices[i], slices[j]] = crosstab.reshape(layout.cell_counts[i], -1)
            expanded[slices[j], slices[i]] = expanded[slices[i], slices[j]].T
    xtx = layout.collapse_sums(layout.collapse_sums(expanded).T)
    xty = layout.collapse_sums(dense_products[:, dense_count:])
    return np.block([[xtx, xty], [xty.T, dense[dense_count:, dense_count:]]])
