"""Sums over the dense products F M and F N of a sparse coupling F, a few columns at a time."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from formreg.estimators.mixed.lmm.data_passes import SparseMatrix
from formreg.estimators.mixed.lmm.layout import EffectLayout
from formreg.estimators.mixed.lmm.stage_inverses import CrossedInverse
from formreg.numerics.arrays import Array
from formreg.parallel import map_partitions, split_rows

# A block of F M has at most this many cells and columns, so that its operands stay in cache.
_BLOCK_CELL_COUNT, _MAX_BLOCK_COLUMN_COUNT = 4_000_000, 96


class CouplingSummary(NamedTuple):
    """What the traces need from the coupling of a grouping with q columns and k parameters.

    Attributes
    ----------
    diagonal_blocks : ndarray, shape (q, q, m)
        Each group's block of F M F'.
    pair_traces : ndarray, shape (k, k)
        tr(F M F'E_a F M F'E_b).
    block_grams : list of ndarray, shape (r, q, r, q)
        For each crossed grouping with r columns, the products of the entries of the blocks of F N.
    """

    diagonal_blocks: Array
    pair_traces: Array
    block_grams: list[Array]


def summarize_sparse_coupling(
    coupling: SparseMatrix, crossed: CrossedInverse, layout: EffectLayout
) -> CouplingSummary:
    """Return the summary of `coupling`, of shape (q * m, c)."""
    (grouping,) = layout.chain
    size, group_count = grouping.column_count, grouping.level_count
    transposes = [coupling[rows].T for rows in split_rows(size * group_count, group_count)]
    by_effect = coupling.tocsc()
    # Each block writes its own rows of M F'E_a F.
    forms = np.empty((len(grouping.basis), *crossed.covariance.shape))

    def summarize_blocks(blocks: Iterable[tuple[int, Array]]) -> list[Array]:
        diagonal_blocks = np.zeros((size, size * group_count))
        grams = [np.zeros((other.column_count, size) * 2) for other in layout.crossed]
        for index, effects in blocks:
            products = (coupling @ crossed.covariance[effects].T).reshape(size, group_count, -1)
            entries = by_effect[:, effects]
            columns = np.repeat(np.arange(len(effects)), np.diff(entries.indptr))
            values = products[:, entries.indices % group_count, columns] * entries.data
            for total, terms in zip(diagonal_blocks, values, strict=True):
                np.add.at(total, entries.indices, terms)
            for form, basis in zip(forms, grouping.basis, strict=True):
                addends = (transposes[row] @ products[column] for row, column in np.argwhere(basis))
                form[effects] = reduce(np.add, addends).T
            inverse_variances = crossed.inverse_variances[effects]
            products *= inverse_variances
            if (is_small := inverse_variances == 0).any():
                exact = coupling @ crossed.complement[:, effects[is_small]]
                products[:, :, is_small] = exact.reshape(size, group_count, -1)
            gram = grams[index]
            by_entry = products.reshape(size, -1, len(gram)).transpose(2, 0, 1)
            flattened = by_entry.reshape(len(gram) * size, -1)
            gram += np.dot(flattened, flattened.T).reshape(gram.shape)
        return [diagonal_blocks.reshape(size, size, group_count), *grams]

    partitions = map_partitions(summarize_blocks, _split_effects(layout, coupling.shape[0]))
    diagonal_blocks, *grams = (np.sum(parts, axis=0) for parts in zip(*partitions, strict=True))
    return CouplingSummary(diagonal_blocks, np.einsum("aij,bji->ab", forms, forms), grams)


def _split_effects(layout: EffectLayout, row_count: int) -> list[tuple[int, Array]]:
    """Return each block's crossed grouping, and its effects by level and then by column."""
    column_count = min(_BLOCK_CELL_COUNT // row_count, _MAX_BLOCK_COLUMN_COUNT)
    blocks = []
    for index, grouping in enumerate(layout.crossed):
        effects = np.arange(layout.crossed_count)[grouping.effects]
        by_level = effects.reshape(grouping.column_count, -1).T
        level_count = max(column_count // grouping.column_count, 1)
        blocks += [
            (index, by_level[levels].ravel()) for levels in split_rows(len(by_level), level_count)
        ]
    return blocks
