"""Sufficient statistics of least squares with one large factor, of size linear in its levels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.spec import DesignSpec
from formreg.estimators.response import Observations
from formreg.numerics.arrays import Array, compute_r_factor
from formreg.numerics.linalg.block import BlockLayout, DesignBlock, sum_by_code
from formreg.parallel import split_rows

# Up to this many columns, the R factor of the whole design gives the path about as fast, and a
# `DesignMatrix` of few rows has no integer codes.
_MAX_NARROW_COLUMN_COUNT = 200
# A second factor with fewer columns is about as fast as a set of dense columns.
_MIN_CROSSED_COLUMN_COUNT = 300
# Rows are summarized in blocks of about this many cells. Each block costs a pass over the levels.
_BLOCK_CELL_COUNT = 1_000_000


@dataclass(frozen=True, eq=False)
class LevelStatistics:
    """The weight and the means of each level, and the R factor of deviations from those means.

    The k columns are the design's other columns, then the response, all minus `shift`, shape (k,).
    `weights` has shape (level_count,), and `means` shape (level_count, k).
    """

    weights: Array
    means: Array
    within_r: Array
    shift: Array

    def apply_shift(self, shift: Array) -> LevelStatistics:
        """Return the statistics with `shift` in place of the current shift."""
        if np.array_equal(shift, self.shift):
            return self
        return replace(self, means=self.means + (self.shift - shift), shift=shift)

    def merge_statistics(self, other: LevelStatistics) -> LevelStatistics:
        """Return the statistics of the rows of both these and `other`, by Chan's update."""
        if not (self.weights.any() and other.weights.any()):
            return self if self.weights.any() else other
        weights = self.weights + other.weights
        fractions = other.weights / (weights + (weights == 0))
        differences = other.apply_shift(self.shift).means - self.means
        between_rows = np.sqrt(self.weights * fractions)[:, None] * differences
        within_r = compute_r_factor(np.concatenate([self.within_r, other.within_r, between_rows]))
        means = self.means + fractions[:, None] * differences
        return LevelStatistics(weights, means, within_r, self.shift)


def _find_indicator_sets(spec: DesignSpec) -> dict[int, tuple[Array, Array]]:
    """Return the levels and their columns for each term of a wide `spec` that is plain indicators.

    The keys are indices among the indicators of a `DesignBlock`.
    """
    if spec.column_count <= _MAX_NARROW_COLUMN_COUNT or not spec.formula.rhs.intercept:
        return {}
    if not spec.column_layout.coded_storage.indicator_terms:
        return {}
    layout, indicator_sets = spec.block_layout, {}
    for set_index, cells in enumerate(layout.iter_indicator_slices()):
        coding = layout.coding[cells]
        if not coding.nnz or (coding.data != 1).any():
            continue
        levels, columns = coding.nonzero()
        term = spec.terms[spec.term_index_by_column[columns[0]]]
        is_one_to_one = len(np.unique(levels)) == len(np.unique(columns)) == len(columns)
        if is_one_to_one and term.key <= spec.factors.keys():
            indicator_sets[set_index] = levels, columns
    return indicator_sets


@dataclass(frozen=True, eq=False)
class LargeFactor:
    """A term of `spec` whose columns are indicators of distinct levels, or of distinct cells.

    Attributes
    ----------
    set_index
        The index of the term's codes among the indicators of a `DesignBlock`.
    levels, indicator_columns
        The levels that have a column, and those columns.
    other_columns, other_layout
        The remaining columns, of which the first is the intercept, and their layout in a block.
    other_sets
        The indices of the indicators of a `DesignBlock` that are in `other_layout`.
    """

    spec: DesignSpec
    set_index: int
    levels: Array
    indicator_columns: Array
    other_columns: Array
    other_layout: BlockLayout
    other_sets: tuple[int, ...]

    @classmethod
    def find_in_design(cls, spec: DesignSpec) -> Self | None:
        """Return the term that has most of the columns of `spec`, if it is a large factor."""
        indicator_sets = _find_indicator_sets(spec)
        for set_index, (_, columns) in indicator_sets.items():
            if 2 * len(columns) >= spec.column_count:
                return cls._create_factors(spec, {set_index: indicator_sets[set_index]})[0]
        return None

    @classmethod
    def find_crossed_factors(cls, spec: DesignSpec) -> list[Self]:
        """Return the large factors of `spec`, if there are several and they have most columns.

        The other columns of each are those outside all of them.
        """
        indicator_sets = {
            set_index: (levels, columns)
            for set_index, (levels, columns) in _find_indicator_sets(spec).items()
            if len(columns) >= _MIN_CROSSED_COLUMN_COUNT
        }
        column_count = sum(len(columns) for _, columns in indicator_sets.values())
        if len(indicator_sets) < 2 or 2 * column_count < spec.column_count:
            return []
        return cls._create_factors(spec, indicator_sets)

    @classmethod
    def _create_factors(
        cls, spec: DesignSpec, indicator_sets: Mapping[int, tuple[Array, Array]]
    ) -> list[Self]:
        """Create a factor for each of `indicator_sets`, which `_find_indicator_sets` returned."""
        layout = spec.block_layout
        slices = list(layout.iter_indicator_slices())
        is_other_row = np.ones(layout.coding.shape[0], bool)
        is_other_column = np.ones(spec.column_count, bool)
        for set_index, (_, columns) in indicator_sets.items():
            is_other_row[slices[set_index]], is_other_column[columns] = False, False
        other_columns = np.flatnonzero(is_other_column)
        other_sets = tuple(index for index in range(len(slices)) if index not in indicator_sets)
        other_layout = BlockLayout(
            len(other_columns),
            layout.dense_count,
            tuple(layout.cell_counts[index] for index in other_sets),
            tuple(layout.code_groups[index] for index in other_sets),
            layout.coding[np.flatnonzero(is_other_row)][:, other_columns],
        )
        return [
            cls(spec, set_index, levels, columns, other_columns, other_layout, other_sets)
            for set_index, (levels, columns) in indicator_sets.items()
        ]

    @property
    def level_count(self) -> int:
        """The number of levels, with those that have no column."""
        return self.spec.block_layout.cell_counts[self.set_index]

    @property
    def cell_count(self) -> int:
        """The size of a table with a row for each level, and the other columns."""
        return self.level_count * len(self.other_columns)

    def split_block(self, block: DesignBlock, out: Array) -> Array:
        """Write the other columns of `block` to the rows of zeros `out`, and return its codes."""
        other_indicators = [block.indicators[index] for index in self.other_sets]
        other_block = DesignBlock(self.other_layout, block.rows, block.buffer, other_indicators)
        other_block.write_columns(out)
        return block.indicators[self.set_index].codes

    def summarize_frame(
        self, frame: ModelFrame, observations: Observations | None = None
    ) -> LevelStatistics:
        """Return the statistics of the used rows of `frame`.

        `observations` replaces the response and the weights of `frame`.
        """
        matrix, column_count = DesignMatrix(self.spec, frame), len(self.other_columns) + 1
        if not frame.row_count:
            means, shift = np.zeros((self.level_count, column_count)), np.zeros(column_count)
            return LevelStatistics(np.zeros(self.level_count), means, means[:0], shift)
        block_size = max(_BLOCK_CELL_COUNT // column_count, self.level_count)
        blocks = map(matrix.get_block, split_rows(frame.row_count, block_size))
        observations = observations or Observations(frame.response, frame.weights)
        statistics = (self._summarize_block(frame, observations, block) for block in blocks)
        return reduce(LevelStatistics.merge_statistics, statistics)

    def _summarize_block(
        self, frame: ModelFrame, observations: Observations, block: DesignBlock
    ) -> LevelStatistics:
        """Return the statistics of one `block` of the design matrix of `frame`."""
        columns = np.zeros((len(self.other_columns) + 1, block.buffer.shape[1]))
        codes, rows = self.split_block(block, columns[:-1]), frame.get_row_indexer(block.rows)
        columns[-1] = observations.y[rows]
        if frame.offset is not None:
            columns[-1] -= frame.offset[rows]
        row_weights = None if observations.weights is None else observations.weights[rows]
        shift = np.average(columns, axis=1, weights=row_weights)
        shift[:-1] *= self.spec.column_layout.shiftable_mask[self.other_columns]
        columns -= shift[:, None]

        sums = sum_by_code(codes, row_weights, self.level_count, np.ascontiguousarray(columns.T))
        weights = sums[:, 0]
        means = sums / (weights + (weights == 0))[:, None]
        columns -= means.take(codes, axis=0).T
        if row_weights is not None:
            columns *= np.sqrt(row_weights)
        return LevelStatistics(weights, means, compute_r_factor(columns.T), shift)
