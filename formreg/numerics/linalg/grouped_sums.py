"""Sums by group of the rows of a block matrix, for up to millions of groups."""

import numpy as np

from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import sum_by_code

# Summing runs of equal codes is faster than a general scatter from this mean length of a run.
_MIN_RUN_LENGTH = 3
# Bounds the memory of a block that is enlarged to match its groups.
_MAX_BLOCK_CELL_COUNT = 2**23


def choose_block_row_count(codes: Array, default_row_count: int, column_count: int) -> int:
    """Return a block size for which the table of a block's sums is no larger than the block.

    That is `default_row_count` if there are few groups, or if the rows are sorted by `codes`.
    """
    code_range = int(np.ptp(codes[:default_row_count])) if len(codes) else 0
    row_count = min(code_range, _MAX_BLOCK_CELL_COUNT // max(column_count, 1))
    return max(row_count, default_row_count)


def add_grouped_sums(totals: Array, codes: Array, weights: Array | None, columns: Array) -> None:
    """Add to `totals`, shape (group_count, k), the weighted sums by `codes` of `columns` (k, n)."""
    if not columns.size:
        return
    if not (codes[1:] < codes[:-1]).any():
        starts = np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)
        if _MIN_RUN_LENGTH * len(starts) <= len(codes):
            sums = np.add.reduceat(columns if weights is None else columns * weights, starts, 1)
            start, stop = codes[0], codes[-1] + 1
            totals[slice(start, stop) if stop - start == len(starts) else codes[starts]] += sums.T
            return
    start, stop = int(codes.min()), int(codes.max()) + 1
    matrix = np.ascontiguousarray(columns.T)
    totals[start:stop] += sum_by_code(codes - start, weights, stop - start, matrix)
