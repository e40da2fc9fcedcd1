"""The sufficient statistics of a linear mixed model, as a few rows for each group.

Within each innermost group, an orthogonal transformation reduces the rows to at most one for each
column of the chain. The other rows have no random effects of the chain, and reduce to one R factor.
Cross-products under V⁻¹ are then sums of squares, and not differences, so they stay accurate when
the groups explain nearly all of the variance.

The *targets* here are an orthonormal basis of X, and the normalised least-squares residuals.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np
import scipy
from scipy.linalg import lapack

from formreg.design.random_effects import Grouping, RandomDesign
from formreg.design.sample import Sample
from formreg.design.sample_metadata import RowCounts
from formreg.design.spec import DesignSpec
from formreg.errors import DataError
from formreg.estimators.mixed.identifiability import (
    check_column_rank,
    check_level_count,
    format_terms,
)
from formreg.estimators.mixed.lmm.batched import (
    PIVOT_TOLERANCE,
    factorize_semidefinite,
    invert_nonzero,
    multiply_batches,
    multiply_transposed_batches,
    transform_columns,
)
from formreg.estimators.mixed.lmm.data_passes import (
    Coefficients,
    ColumnBuilder,
    ColumnSummary,
    GroupSums,
    RowReader,
    SparseMatrix,
    summarize_columns,
)
from formreg.estimators.mixed.lmm.layout import EffectLayout
from formreg.estimators.mixed.lmm.structure import (
    MAX_DENSE_CELL_COUNT,
    EliminationOrder,
    choose_elimination_order,
)
from formreg.estimators.mixed.whitening import Whitening, compute_whitening
from formreg.numerics.arrays import Array, solve_upper
from formreg.numerics.linalg.least_squares import LeastSquaresSolution

# Below this fraction of the total, the within-group sum of squares is recomputed from the rows.
_MIN_DIFFERENCE_FRACTION = 1e-4
# If that needs too much memory, the difference is used down to here, where it has five digits.
_MIN_USABLE_FRACTION = 1e-9
# Residuals within this multiple of the least-squares rounding bound count as zero.
_ROUNDING_SAFETY_FACTOR = 100


@dataclass(frozen=True, eq=False)
class DenseStatistics:
    """Rows with the cross-products of [chain columns, crossed effects, targets].

    `group_rows` is a batch of shape (Q + c + t, r, m), with r <= Q. `within_rows` has shape
    (c + t, k), and is zero in the chain's columns.
    """

    group_rows: Array
    within_rows: Array


@dataclass(frozen=True, eq=False)
class SparseStatistics:
    """Cross-products for one large grouping that is sparsely crossed with others.

    `group_rows` is a batch of shape (q + t, q, m). The crossed effects' entries in the same rows
    are `crossed_rows`, of shape (q * m, c). `gram` is that of [crossed effects, targets].
    `build_dense` returns the same statistics in dense form, and is None if that is too large.
    """

    group_rows: Array
    crossed_rows: SparseMatrix
    gram: Array
    build_dense: Callable[[], DenseStatistics] | None

    @property
    def min_residual_fraction(self) -> float:
        """The least fraction of the response's sum of squares that may be left by subtraction."""
        return _MIN_DIFFERENCE_FRACTION if self.build_dense else _MIN_USABLE_FRACTION


@dataclass(frozen=True, eq=False)
class LmmProblem:
    """Everything that the likelihood needs. `groupings` and `whitenings` are in `order`.

    `least_squares` is the fit without random effects, which defines the targets.
    """

    groupings: tuple[Grouping, ...]
    whitenings: tuple[Whitening, ...]
    order: EliminationOrder
    layout: EffectLayout
    least_squares: LeastSquaresSolution
    row_counts: RowCounts
    statistics: DenseStatistics | SparseStatistics

    def count_residual_df(self, reml: bool) -> int:
        """Return the divisor of the penalised sum of squares in the estimate of sigma²."""
        return self.row_counts.used_count - (self.least_squares.rank if reml else 0)

    def convert_to_dense(self) -> LmmProblem | None:
        """Return this problem with dense statistics, or None if it has them or is too large."""
        if not (isinstance(self.statistics, SparseStatistics) and self.statistics.build_dense):
            return None
        order = replace(self.order, is_sparse=False)
        return replace(self, order=order, statistics=self.statistics.build_dense())


def build_problem(spec: DesignSpec, random_design: RandomDesign, sample: Sample) -> LmmProblem:
    """Read `sample` two or three times. Raise DataError if the model is not identifiable."""
    groupings, reader = random_design.groupings, RowReader(random_design, sample)
    summary = reader.map_reduce(
        partial(summarize_columns, spec, random_design), ColumnSummary.merge_summary
    )
    row_counts = sample.metadata.row_counts
    row_count = row_counts.used_count
    whitenings = []
    for grouping, r in zip(groupings, summary.grouping_factors, strict=True):
        check_level_count(grouping, row_count, has_residual_variance=True)
        check_column_rank(grouping, r)
        whitenings.append(compute_whitening(r / math.sqrt(row_count), grouping.block_sizes))
    order = choose_elimination_order(groupings, summary.parent_codes, row_count)
    summary.r_factor.check_response_scale(spec.column_count)
    least_squares = LeastSquaresSolution(summary.r_factor, spec.resolution)
    if least_squares.is_perfect:
        raise DataError(
            f"{format_terms(groupings)} is not identifiable: the response is constant, or the "
            "fixed effects fit it exactly, so no variance is left. Check the response, or remove "
            "fixed terms."
        )
    builder = ColumnBuilder(
        spec,
        summary.r_factor.shift,
        order,
        [whitening.joint_transform for whitening in whitenings],
        [grouping.level_count for grouping in groupings],
    )
    sums = reader.map_reduce(builder.sum_by_group, GroupSums.merge_sums)
    ordered_groupings = tuple(groupings[index] for index in order.indices)
    reduction = _RowReduction(sums, least_squares)
    build_dense = partial(reduction.build_dense_statistics, reader, builder, groupings, row_count)
    return LmmProblem(
        ordered_groupings,
        tuple(whitenings[index] for index in order.indices),
        order,
        EffectLayout.from_groupings(ordered_groupings, len(order.chain)),
        least_squares,
        row_counts,
        reduction.build_sparse_statistics(build_dense) if order.is_sparse else build_dense(),
    )


def build_block_diagonal(batch: Array) -> SparseMatrix:
    """Return the matrix, shape (q * m, q * m), that multiplies each group's rows by `batch`."""
    size, _, group_count = batch.shape
    columns = np.arange(size * group_count).reshape(size, group_count).T
    row_pointers = np.arange(0, batch.size + 1, size)
    entries = batch.transpose(1, 2, 0).ravel(), np.tile(columns.ravel(), size), row_pointers
    return scipy.sparse.csr_array(entries, (size * group_count,) * 2)


class _RowReduction:
    """The Cholesky factorisation of `sums`, group by group, with the targets of `least_squares`."""

    def __init__(self, sums: GroupSums, least_squares: LeastSquaresSolution) -> None:
        self._sums, self._least_squares = sums, least_squares
        transform = np.zeros((least_squares.column_count + 1, least_squares.rank + 1))
        transform[:-1, :-1] = least_squares.inverse_r
        transform[:-1, -1], transform[-1, -1] = -least_squares.shifted_coefficients, 1.0
        transform[:, -1] /= least_squares.residual_norm
        self._target_transform = transform
        size = len(sums.chain)
        products = np.ascontiguousarray(sums.chain.transpose(2, 0, 1))
        self._chain_rows, self._whitener = factorize_semidefinite(products[:size])
        target_products = transform_columns(products[size:], transform)
        self._target_rows = multiply_batches(self._whitener, target_products)

    def _build_gram(self) -> Array:
        """Return the Gram matrix of [crossed effects, targets]."""
        size = len(self._sums.crossed_targets)
        gram = np.eye(size + len(self._target_rows))
        if self._sums.crossed_gram is not None:
            gram[:size, :size] = self._sums.crossed_gram.toarray()
            gram[:size, size:] = self._sums.crossed_targets @ self._target_transform
            gram[size:, :size] = gram[:size, size:].T
        return gram

    def build_sparse_statistics(
        self, build_dense: Callable[[], DenseStatistics]
    ) -> SparseStatistics:
        """Return the statistics for an order with `is_sparse`."""
        group_rows = np.concatenate([self._chain_rows, self._target_rows])
        crossed_rows = build_block_diagonal(self._whitener) @ self._sums.chain_crossed
        fits_in_memory = math.prod(crossed_rows.shape) <= MAX_DENSE_CELL_COUNT
        return SparseStatistics(
            group_rows, crossed_rows, self._build_gram(), build_dense if fits_in_memory else None
        )

    def build_dense_statistics(
        self,
        reader: RowReader,
        builder: ColumnBuilder,
        groupings: tuple[Grouping, ...],
        row_count: int,
    ) -> DenseStatistics:
        """Return the statistics, or raise DataError if the response has no residual variance."""
        blocks = [self._chain_rows, self._target_rows]
        size, _, group_count = self._chain_rows.shape
        if self._sums.chain_crossed is not None:
            products = self._sums.chain_crossed.T.toarray().reshape(-1, size, group_count)
            blocks.insert(1, multiply_batches(self._whitener, products))
        group_rows = np.concatenate(blocks)
        gram, flattened = self._build_gram(), group_rows[size:].reshape(-1, size * group_count)
        within_rows, pivots = _factorize_within(gram - flattened @ flattened.T, gram.diagonal())
        has_pivot = self._chain_rows.diagonal().T > 0
        if within_rows[-1, -1] ** 2 < _MIN_DIFFERENCE_FRACTION:
            coefficients = self._regress_response(group_rows[size:], within_rows, pivots)
            norm = math.sqrt(reader.map_reduce(partial(builder.sum_squares, coefficients), add))
            within_rows[-1, -1] = norm
            if row_count > np.count_nonzero(has_pivot) + len(pivots):
                self._check_residual_norm(norm, groupings)
        is_used = has_pivot.any(axis=1)
        is_used[: sum(groupings[builder.order.chain[0]].block_sizes)] = True
        if len(builder.order.chain) > 1:
            group_rows = group_rows[:, is_used].take(builder.order.level_codes[0], axis=2)
        return DenseStatistics(group_rows, within_rows)

    def _regress_response(self, rows: Array, within_rows: Array, pivots: Array) -> Coefficients:
        """Return the combination that is the response's residual on all other columns.

        `rows` is the batch of the crossed effects and the targets.
        """
        combination = np.zeros(len(rows))
        combination[-1] = 1.0
        combination[pivots] = -solve_upper(within_rows[pivots, :-1].T, within_rows[-1, :-1])
        projections = transform_columns(rows, combination[:, None])[0]
        crossed_count = len(self._sums.crossed_targets)
        return Coefficients(
            -multiply_transposed_batches(self._whitener, projections),
            combination[:crossed_count],
            self._target_transform @ combination[crossed_count:],
        )

    def _check_residual_norm(self, norm: float, groupings: tuple[Grouping, ...]) -> None:
        """Raise DataError if `norm`, relative to that of least squares, is rounding error."""
        solution = self._least_squares
        if norm * solution.residual_norm <= _ROUNDING_SAFETY_FACTOR * solution.residual_tolerance:
            raise DataError(
                f"{format_terms(groupings)} and the fixed effects fit the response exactly, so "
                "the residual variance is 0 and the likelihood has no maximum. If the response is "
                "constant within groups, fit one row for each group with lm."
            )


def _factorize_within(gram: Array, totals: Array) -> tuple[Array, Array]:
    """Return R', shape (size, rank + 1), with R'R = `gram`, and the indices of its rank pivots.

    The response is the last column, and is never a pivot. `totals` are the sums of squares from
    which the diagonal of `gram` was subtracted, which scale its rounding errors.
    """
    norms = np.sqrt(totals[:-1])
    scales = invert_nonzero(norms)
    normalized = gram[:-1, :-1] * scales * scales[:, None]
    rows = np.zeros((len(gram), 1))
    pivots = np.zeros(0, dtype=np.intp)
    # dpstrf does not apply its tolerance to the first pivot.
    if normalized.diagonal().max(initial=0.0) > PIVOT_TOLERANCE:
        factor, permutation, rank, _ = lapack.dpstrf(normalized, tol=PIVOT_TOLERANCE)
        permutation -= 1
        pivots, rows = permutation[:rank], np.zeros((len(gram), rank + 1))
        rows[permutation, :-1] = np.triu(factor[:rank]).T * norms[permutation, None]
        rows[-1, :-1] = solve_upper(rows[pivots, :-1].T, gram[pivots, -1], transposed=True)
    rows[-1, -1] = math.sqrt(max(gram[-1, -1] - rows[-1] @ rows[-1], 0.0))
    return rows, pivots
