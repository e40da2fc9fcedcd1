"""Repeated removal of singletons, which are rows that are alone in one of their levels."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from formreg.numerics.absorption.tables import LevelTables
from formreg.numerics.arrays import Array


class Singletons(NamedTuple):
    """`is_removed`, shape (L,), marks the levels whose rows were all removed: `row_count` rows."""

    is_removed: Array
    row_count: int


def find_singleton_levels(tables: LevelTables) -> Singletons:
    """Remove singletons until none is left, in time proportional to the size of `tables`."""
    counts = tables.row_counts.copy()
    singletons, row_count = np.flatnonzero(counts == 1), 0
    if not len(singletons):
        return Singletons(np.zeros(len(counts), dtype=bool), 0)
    # Once a level has one row left, its sums are the levels of that row.
    level_sums = _sum_row_levels(tables)
    while len(singletons):
        rows = level_sums[singletons]
        # A row that is alone in several levels is taken from the first of them only.
        first_singletons = rows[np.arange(len(rows)), (counts[rows] == 1).argmax(axis=1)]
        rows = rows[first_singletons == singletons]
        row_count += len(rows)
        np.subtract.at(counts, rows, 1)
        np.subtract.at(level_sums, rows, rows[:, None, :])
        singletons = np.unique(rows[counts[rows] == 1])
    return Singletons((counts == 0) & (tables.row_counts > 0), row_count)


def _sum_row_levels(tables: LevelTables) -> Array:
    """Return the sum over each level's rows of their level index in each factor, shape (L, F)."""
    starts = list(accumulate(tables.level_counts, initial=0))
    levels = [slice(starts[factor], starts[factor + 1]) for factor in range(len(starts) - 1)]
    indices = np.arange(starts[-1])
    sums = np.empty((starts[-1], len(levels)), dtype=np.int64)
    for factor, rows in enumerate(levels):
        sums[rows, factor] = indices[rows] * tables.row_counts[rows]
    for (first, second), table in tables.cross_counts.items():
        counts = table.astype(np.int64)
        sums[levels[first], second] = counts @ indices[levels[second]]
        sums[levels[second], first] = counts.T @ indices[levels[first]]
    return sums
