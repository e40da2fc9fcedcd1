"""The passes over the rows. Each result merges over chunks, so any source gives the same fit.

The *targets* are the columns [X, y - offset], shifted as in the least-squares fit.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import scipy

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.random_effects import GroupingRows, RandomDesign
from formreg.design.sample import MergeFunction, Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.mixed.lmm.structure import (
    EliminationOrder,
)
from formreg.estimators.mixed.nesting import ParentCodes, find_parent_codes, merge_parent_codes
from formreg.estimators.r_factors import compute_frame_r_factor
from formreg.numerics.arrays import Array, compute_r_factor
from formreg.numerics.linalg.block import sum_by_code
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import VECTOR_BLOCK_ROW_COUNT, map_partitions, map_row_blocks, split_rows

type SparseMatrix = scipy.sparse.csr_array

# The cells of one block of targets, which then stays in cache.
_BLOCK_CELL_COUNT = 300_000
# Up to this many cells, scattering the products is faster than building a sparse matrix.
_MAX_SCATTER_CELL_COUNT = 4000


class RowReader:
    """Runs passes over the frames of `sample`, each with its random-effect rows."""

    def __init__(self, random_design: RandomDesign, sample: Sample) -> None:
        self._random_design, self._sample = random_design, sample
        self._rows: list[GroupingRows] | None = None
        if sample.is_in_memory:
            self._rows = random_design.evaluate_frame(sample.require_frame("lmer"))

    def map_reduce[Result](
        self,
        function: Callable[[ModelFrame, list[GroupingRows]], Result],
        merge: MergeFunction[Result],
    ) -> Result:
        """Apply `function` to each chunk, and `merge` the results."""
        job = partial(_apply_to_rows, function, self._random_design, self._rows)
        return self._sample.map_reduce(job, merge)


def _apply_to_rows[Result](
    function: Callable[[ModelFrame, list[GroupingRows]], Result],
    random_design: RandomDesign,
    rows: list[GroupingRows] | None,
    frame: ModelFrame,
) -> Result:
    """Call `function` on `frame` and its random-effect `rows`, which are evaluated if None."""
    return function(frame, rows or random_design.evaluate_frame(frame))


def _get_weights(frame: ModelFrame, rows: slice = slice(None)) -> Array | None:
    """Return the prior weights of `rows` of the used rows, or None if there are none."""
    return None if frame.weights is None else frame.weights[frame.get_row_indexer(rows)]


class ColumnSummary(NamedTuple):
    """The R factors of the targets and of each grouping's columns, and the nested pairs."""

    r_factor: RFactor
    grouping_factors: list[Array]
    parent_codes: ParentCodes

    def merge_summary(self, other: ColumnSummary) -> ColumnSummary:
        """Return the summary of the rows of both."""
        pairs = zip(self.grouping_factors, other.grouping_factors, strict=True)
        return ColumnSummary(
            self.r_factor.merge_factor(other.r_factor),
            [compute_r_factor(np.concatenate(pair)) for pair in pairs],
            merge_parent_codes(self.parent_codes, other.parent_codes),
        )


def summarize_columns(
    spec: DesignSpec, random_design: RandomDesign, frame: ModelFrame, rows: list[GroupingRows]
) -> ColumnSummary:
    """Return the summary of one chunk."""

    def factorize_block(columns: Array, block_rows: slice) -> Array:
        weights = _get_weights(frame, block_rows)
        weighted = columns[:, block_rows] * (1.0 if weights is None else np.sqrt(weights))
        return compute_r_factor(weighted.T)

    factors = []
    for _, columns in rows:
        blocks = map_row_blocks(partial(factorize_block, columns), frame.row_count)
        factors.append(compute_r_factor(np.concatenate([np.zeros((len(columns),) * 2), *blocks])))
    parent_codes = find_parent_codes(random_design.groupings, rows)
    return ColumnSummary(compute_frame_r_factor(spec, frame), factors, parent_codes)


class GroupSums(NamedTuple):
    """Weighted cross-products of the chain's Q columns, the c crossed effects and the t targets.

    Attributes
    ----------
    chain : ndarray, shape (Q, m, Q + t)
        The chain's columns times themselves and the targets, in each of the m innermost groups.
    crossed_targets : ndarray, shape (c, t)
        Crossed effects are ordered by grouping, then by column, then by level.
    chain_crossed : sparse matrix, shape (Q * m, c)
    crossed_gram : sparse matrix, shape (c, c)
        Like `chain_crossed`, it is None without crossed groupings.
    """

    chain: Array
    crossed_targets: Array
    chain_crossed: SparseMatrix | None = None
    crossed_gram: SparseMatrix | None = None

    def merge_sums(self, other: GroupSums) -> GroupSums:
        """Return the sums over the rows of both."""
        pairs = zip(self, other, strict=True)
        return GroupSums._make(None if first is None else first + second for first, second in pairs)


class Coefficients(NamedTuple):
    """A linear combination of the columns in `GroupSums`: shapes (Q, m), (c,) and (t,)."""

    chain: Array
    crossed: Array
    targets: Array


@dataclass(frozen=True, eq=False)
class ColumnBuilder:
    """Builds the targets, less `shift`, and each grouping's columns, times its `transforms`.

    `transforms` and `level_counts` are in formula order.
    """

    spec: DesignSpec
    shift: Array
    order: EliminationOrder
    transforms: Sequence[Array]
    level_counts: Sequence[int]

    def sum_by_group(self, frame: ModelFrame, rows: list[GroupingRows]) -> GroupSums:
        """Return the cross-products of one chunk."""
        chain_codes = rows[self.order.chain[0]].codes
        group_count = self.level_counts[self.order.chain[0]]

        def sum_block(block_rows: slice, targets: Array) -> GroupSums:
            weights = _get_weights(frame, block_rows)
            chain_columns = self._build_columns(rows, self.order.chain, block_rows)
            matrix = np.empty((targets.shape[1], len(chain_columns) + len(targets)))
            matrix[:, : len(chain_columns)] = chain_columns.T
            matrix[:, len(chain_columns) :] = targets.T
            chain = _sum_products(
                chain_codes[block_rows], group_count, chain_columns, weights, matrix
            )
            crossed = [np.zeros((0, matrix.shape[1]))]
            for index in self.order.crossed:
                codes = rows[index].codes[block_rows]
                columns = self._build_columns(rows, [index], block_rows)
                crossed += [
                    *_sum_products(codes, self.level_counts[index], columns, weights, matrix)
                ]
            return GroupSums(chain, np.concatenate(crossed)[:, len(chain_columns) :])

        sums = self._reduce_blocks(frame, sum_block, GroupSums.merge_sums)
        if not self.order.crossed:
            return sums
        chain, crossed = self._build_sparse_designs(frame, rows)
        return sums._replace(
            chain_crossed=(chain.T @ crossed).tocsr(), crossed_gram=(crossed.T @ crossed).tocsr()
        )

    def sum_squares(
        self, coefficients: Coefficients, frame: ModelFrame, rows: list[GroupingRows]
    ) -> float:
        """Return the weighted sum of squares of a linear combination of the columns."""

        def sum_block(block_rows: slice, targets: Array) -> float:
            values = coefficients.targets @ targets
            return float(np.sum(np.square(values * root_weights[block_rows] + random[block_rows])))

        weights = _get_weights(frame)
        root_weights = np.ones(frame.row_count) if weights is None else np.sqrt(weights)
        chain, crossed = self._build_sparse_designs(frame, rows)
        random = chain @ coefficients.chain.ravel() + crossed @ coefficients.crossed
        return float(self._reduce_blocks(frame, sum_block, add))

    def _reduce_blocks[Result](
        self,
        frame: ModelFrame,
        function: Callable[[slice, Array], Result],
        merge: MergeFunction[Result],
    ) -> Result:
        """Apply `function` to each block's rows and transposed targets; `merge` the results."""
        column_count = self.spec.column_count
        matrix = DesignMatrix(
            self.spec, frame, self.shift[:column_count], force_dense=True, single_pass=True
        )
        response, offset = frame.response, frame.offset

        def process_block(block_rows: slice) -> Result:
            targets = matrix.get_block(block_rows, 1).buffer
            indexer = frame.get_row_indexer(block_rows)
            targets[-1] = response[indexer]
            if offset is not None:
                targets[-1] -= offset[indexer]
            targets[-1] -= self.shift[column_count]
            return function(block_rows, targets)

        def reduce_partition(row_slices: Iterable[slice]) -> Result:
            return reduce(merge, map(process_block, row_slices))

        # Each block returns sums for all groups, so it should have at least as many rows.
        block_size = min(_BLOCK_CELL_COUNT // (column_count + 1), VECTOR_BLOCK_ROW_COUNT)
        block_size = max(block_size, *self.level_counts)
        if frame.row_count <= block_size:
            return process_block(slice(0, frame.row_count))
        row_slices = split_rows(frame.row_count, block_size)
        return reduce(merge, map_partitions(reduce_partition, row_slices))

    def _build_columns(
        self, rows: list[GroupingRows], indices: Sequence[int], block_rows: slice
    ) -> Array:
        """Return the transformed columns of the groupings at `indices`, shape (Q, rows)."""
        blocks = [
            np.dot(self.transforms[index].T, rows[index].columns[:, block_rows])
            for index in indices
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _build_sparse_designs(
        self, frame: ModelFrame, rows: list[GroupingRows]
    ) -> tuple[SparseMatrix, SparseMatrix]:
        """Return the weighted Z of the chain, by innermost group, and of the crossed groupings."""
        weights, order = _get_weights(frame), self.order

        def build_design(indices: Sequence[int], code_indices: Sequence[int]) -> SparseMatrix:
            if not indices:
                return scipy.sparse.csr_array((frame.row_count, 0))
            values = self._build_columns(rows, indices, slice(None))
            if weights is not None:
                values *= np.sqrt(weights)
            positions, size = [], 0
            for index, code_index in zip(indices, code_indices, strict=True):
                for _ in rows[index].columns:
                    positions.append(rows[code_index].codes + size)
                    size += self.level_counts[code_index]
            row_pointers = np.arange(0, values.size + 1, len(values))
            entries = values.T.ravel(), np.column_stack(positions).ravel(), row_pointers
            return scipy.sparse.csr_array(entries, (frame.row_count, size))

        return (
            build_design(order.chain, order.chain[:1] * len(order.chain)),
            build_design(order.crossed, order.crossed),
        )


def _sum_products(
    codes: Array, level_count: int, columns: Array, weights: Array | None, matrix: Array
) -> Array:
    """Return the weighted sums by level of each of q `columns` times `matrix`, shape (n, k).

    The result has shape (q, level_count, k).
    """
    weighted = columns if weights is None else columns * weights
    if matrix.size > _MAX_SCATTER_CELL_COUNT:
        return np.array([sum_by_code(codes, column, level_count, matrix) for column in weighted])
    sums = np.zeros((level_count, len(columns), matrix.shape[1]))
    np.add.at(sums, codes, weighted.T[:, :, None] * matrix[:, None])
    return sums.swapaxes(0, 1)
