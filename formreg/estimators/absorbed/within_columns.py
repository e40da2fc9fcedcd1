"""The passes over the rows that partialling out needs, each for one frame."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from formreg.design.absorbed import AbsorbedDesign, WithinMatrix
from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix, TargetWriter
from formreg.design.spec import DesignSpec
from formreg.numerics.absorption.tables import LevelSums, LevelTables, split_levels
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.factorization import factorize_block_matrix, find_safe_squares
from formreg.numerics.linalg.grouped_sums import add_grouped_sums, choose_block_row_count
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import map_partitions, split_rows

# Returns the function that writes the targets of a frame's blocks, and returns their weights.
type WriterFactory = Callable[[ModelFrame], TargetWriter]


class ColumnSums(NamedTuple):
    """The weighted Gram matrix of some columns, the level sums of all but the first, and D'WD."""

    level_sums: LevelSums
    gram: Array
    tables: LevelTables | None

    def merge_sums(self, other: ColumnSums) -> ColumnSums:
        """Return the sums over the rows of both this object and `other`."""
        tables = self.tables.merge_tables(other.tables) if self.tables and other.tables else None
        with np.errstate(over="ignore", invalid="ignore"):
            gram = self.gram + other.gram
        return ColumnSums(self.level_sums.merge_sums(other.level_sums), gram, tables)


@dataclass(frozen=True, eq=False)
class WithinColumns:
    """The columns [X Y] - `shift` - D @ `effects`, for the design X of `spec` and targets Y.

    `shift` has an entry for each column, and `effects`, shape (L, k), a column for each but the
    intercept.
    """

    spec: DesignSpec
    design: AbsorbedDesign
    create_writer: WriterFactory
    shift: Array
    effects: Array | None = None

    @property
    def _target_count(self) -> int:
        """The number of columns of Y."""
        return len(self.shift) - self.spec.column_count

    @cached_property
    def _split_effects(self) -> tuple[Array, Array]:
        """Contiguous copies of the effects of X and of Y."""
        assert self.effects is not None
        column_effects, target_effects = np.hsplit(self.effects, [self.spec.column_count - 1])
        return prepend_intercept(column_effects), np.ascontiguousarray(target_effects)

    def _bind_frame(self, frame: ModelFrame) -> tuple[DesignMatrix, TargetWriter]:
        """Return the design's columns on `frame`, and the writer of the targets' columns."""
        column_count, write_raw_targets = self.spec.column_count, self.create_writer(frame)
        shift, target_shift = self.shift[:column_count], self.shift[column_count:, None]
        indicators = self.design.encode_frame(frame)
        target_effects: Array | None = None
        if self.effects is None:
            matrix = DesignMatrix(self.spec, frame, shift, force_dense=True)
        else:
            column_effects, target_effects = self._split_effects
            matrix = WithinMatrix(self.spec, frame, shift, indicators, column_effects)

        def write_targets(block: DesignBlock) -> Array | None:
            weights, targets = write_raw_targets(block), block.target_columns
            targets -= target_shift
            if target_effects is not None:
                targets -= indicators.select_rows(block.rows).expand_effects(target_effects).T
            return weights

        return matrix, write_targets

    def sum_frame(self, frame: ModelFrame) -> ColumnSums:
        """Return the sums of the columns on `frame`, with the tables unless `effects` is set."""
        matrix, write_targets = self._bind_frame(frame)
        indicators, column_count = self.design.encode_frame(frame), len(self.shift)
        weights_by_start: dict[int, Array] = {}

        def sum_partition(row_slices: Iterable[slice]) -> ColumnSums:
            sums = np.zeros((sum(indicators.level_counts), column_count - 1))
            gram, norms = np.zeros((column_count, column_count)), np.zeros(column_count - 1)
            sums_by_factor = split_levels(sums, indicators.level_counts)
            for rows in row_slices:
                block = matrix.get_block(rows, self._target_count)
                weights = write_targets(block)
                for totals, codes in zip(sums_by_factor, indicators.codes, strict=True):
                    add_grouped_sums(totals, codes[rows], weights, block.buffer[1:])
                if weights is not None:
                    weights_by_start[rows.start] = weights
                    block.scale_rows(np.sqrt(weights))
                with np.errstate(over="ignore", invalid="ignore"):
                    block_gram = block.compute_dense_gram()
                    gram += block_gram
                norms = np.hypot(norms, _compute_column_norms(block, block_gram)[1:])
            return ColumnSums(LevelSums(sums, norms), gram, None)

        default_size = matrix.layout.get_block_row_count(self._target_count)
        block_size = max(
            choose_block_row_count(codes, default_size, column_count) for codes in indicators.codes
        )
        parts = map_partitions(sum_partition, split_rows(frame.row_count, block_size))
        total = reduce(ColumnSums.merge_sums, parts)
        if self.effects is not None:
            return total
        block_weights = [weights_by_start[start] for start in sorted(weights_by_start)]
        weights = np.concatenate(block_weights) if block_weights else None
        return total._replace(tables=indicators.tabulate(weights))

    def factorize_frame(self, frame: ModelFrame) -> RFactor:
        """Return the R factor of the weighted columns on `frame`."""
        matrix, write_targets = self._bind_frame(frame)
        augmented = matrix.append_targets(self._target_count, write_targets)
        return RFactor(factorize_block_matrix(augmented), self.shift, 1)


def prepend_intercept(effects: Array) -> Array:
    """Return a copy of `effects`, shape (L, k), after a column of zeros."""
    padded = np.zeros((len(effects), effects.shape[1] + 1))
    padded[:, 1:] = effects
    return padded


def _compute_column_norms(block: DesignBlock, gram: Array) -> Array:
    """Return the norms of the columns of `block`, from their `gram` if no square is extreme."""
    squares = gram.diagonal()
    return np.sqrt(squares) if find_safe_squares(squares).all() else compute_norms(block.buffer, 1)
