"""The meat of the Newey-West (HAC) covariance.

The cross-products of moving sums of lags + 1 scores have exactly Bartlett's weights.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from formreg.estimators.covariance.lagged_products import (
    compute_lagged_products,
    is_faster_on_codes,
)
from formreg.estimators.protocols import ScoreRows, SupportsScores
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.gram_factors import (
    MIN_RECIPROCAL_CONDITION,
    stack_factors,
    try_cholesky,
)
from formreg.parallel import limit_blas_threads

# The cross-products determine an eigenvalue accurately if it exceeds this fraction of the largest.
_MIN_RESOLVED_EIGENVALUE = 100 * MIN_RECIPROCAL_CONDITION


def compute_hac_factor(fit: SupportsScores, lags: int) -> Array:
    """Return a factor, shape (rank, rank), of the meat for `lags`, in whitened coordinates.

    If the meat is ill-conditioned, a second pass recomputes it by QR in the span of the
    eigenvectors with small eigenvalues, which the cross-products do not resolve.
    """
    meat = fit.map_reduce(partial(_accumulate_products, lags), _HacProducts.merge_adjacent).products
    with limit_blas_threads(fit.rank):
        if (factor := try_cholesky(meat)) is not None:
            return factor
        eigenvalues, eigenvectors = np.linalg.eigh(meat)
    is_resolved = eigenvalues > _MIN_RESOLVED_EIGENVALUE * eigenvalues[-1]
    resolved = (eigenvectors[:, is_resolved] * np.sqrt(eigenvalues[is_resolved])).T
    basis = eigenvectors[:, ~is_resolved]
    interior = fit.map_reduce(partial(_accumulate_factor, lags, basis), HacFactor.merge_adjacent)
    return stack_factors(resolved, interior.complete_windows() @ basis.T)


def _compute_moving_sums(lags: int, scores: Array, padding: int = 0) -> Array:
    """Return the sum of each window of `lags + 1` columns of `scores`.

    `padding` columns of zeros are first added at each end.
    """
    cumulative_sums = np.cumsum(np.pad(scores, ((0, 0), (padding + 1, padding))), axis=1)
    return np.asarray(cumulative_sums[:, lags + 1 :] - cumulative_sums[:, : -lags - 1])


def _get_ends(lags: int, head: Array, tail: Array) -> tuple[Array, Array]:
    """Return copies of the first `lags` columns of `head` and the last `lags` of `tail`."""
    return head[:, :lags].copy(), tail[:, max(tail.shape[1] - lags, 0) :].copy()


@dataclass(frozen=True)
class _HacProducts:
    """The Bartlett-weighted cross-products of the scores in a range of consecutive rows.

    `head` and `tail` hold the first and last `lags` scores, for products with adjacent ranges.
    """

    lags: int
    products: Array
    head: Array
    tail: Array

    @classmethod
    def from_scores(cls, lags: int, scores: Array) -> _HacProducts:
        """Compute the products of `scores`, shape (rank, row_count)."""
        moving_sums = _compute_moving_sums(lags, scores, padding=lags)
        return cls(
            lags, np.dot(moving_sums, moving_sums.T) / (lags + 1), *_get_ends(lags, scores, scores)
        )

    def merge_adjacent(self, later: _HacProducts) -> _HacProducts:
        """Return the products of this range followed by the range `later`."""
        joined, before, after = (
            _HacProducts.from_scores(self.lags, scores).products
            for scores in (np.hstack([self.tail, later.head]), self.tail, later.head)
        )
        head, tail = np.hstack([self.head, later.head]), np.hstack([self.tail, later.tail])
        products = self.products + later.products + (joined - before - after)
        return _HacProducts(self.lags, products, *_get_ends(self.lags, head, tail))


@dataclass(frozen=True)
class HacFactor:
    """The R factor of the moving sums over the complete windows in a range of consecutive rows.

    `head` and `tail` hold the first and last `lags` scores, for windows that span two ranges.
    """

    lags: int
    factor: Array
    head: Array
    tail: Array

    @classmethod
    def from_scores(cls, lags: int, scores: Array) -> HacFactor:
        """Compute the factor of `scores`, shape (dimension, row_count)."""
        factor = stack_factors(_compute_moving_sums(lags, scores).T) / np.sqrt(lags + 1)
        return cls(lags, factor, *_get_ends(lags, scores, scores))

    def merge_adjacent(self, later: HacFactor) -> HacFactor:
        """Return the factor of this range followed by the range `later`."""
        spanning = HacFactor.from_scores(self.lags, np.hstack([self.tail, later.head]))
        head, tail = np.hstack([self.head, later.head]), np.hstack([self.tail, later.tail])
        factor = stack_factors(self.factor, spanning.factor, later.factor)
        return HacFactor(self.lags, factor, *_get_ends(self.lags, head, tail))

    def complete_windows(self) -> Array:
        """Return the factor with the windows that overlap the ends, where the scores are zero."""
        padding = HacFactor.from_scores(self.lags, np.zeros((len(self.factor), self.lags)))
        return padding.merge_adjacent(self).merge_adjacent(padding).factor


def _accumulate_products(lags: int, rows: ScoreRows) -> _HacProducts:
    """Return the Bartlett-weighted products of the whitened scores of `rows`."""

    def whiten_scores(block: DesignBlock) -> Array:
        return np.asarray(rows.whiten_rows(block) * rows.compute_scores(block)[0])

    matrix, row_count = rows.matrix, rows.matrix.row_count
    if not (row_count and is_faster_on_codes(rows, lags)):
        return matrix.reduce_blocks(
            lambda block: _HacProducts.from_scores(lags, whiten_scores(block)),
            _HacProducts.merge_adjacent,
        )
    bartlett_weights = 1 - np.arange(lags + 1) / (lags + 1)
    products = compute_lagged_products(
        rows, lambda block: rows.compute_scores(block)[0], bartlett_weights
    )
    ends = slice(0, lags), slice(max(row_count - lags, 0), row_count)
    return _HacProducts(lags, products, *(whiten_scores(matrix.get_block(end)) for end in ends))


def _accumulate_factor(lags: int, basis: Array, rows: ScoreRows) -> HacFactor:
    """Return the HAC factor of the whitened scores of `rows`, projected onto `basis`."""
    projection = rows.whitening @ basis

    def factor_block(block: DesignBlock) -> HacFactor:
        return HacFactor.from_scores(
            lags, block.multiply_coefficients(projection) * rows.compute_scores(block)[0]
        )

    return rows.matrix.reduce_blocks(
        factor_block, HacFactor.merge_adjacent, scratch_per_row=basis.shape[1]
    )
