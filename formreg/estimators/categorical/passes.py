"""The passes over the rows that sum a categorical log-likelihood and its derivatives.

Coefficients belong to the r *whitened* columns: orthogonal combinations of the design's columns,
each with a weighted mean square of 1. A parameter vector holds those of each linear predictor,
and then the thresholds.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.categorical.levels import ResponseLevels
from formreg.estimators.categorical.likelihood import CategoricalLikelihood
from formreg.estimators.r_factors import count_target_columns
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import BlockLayout, DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.weighted_grams import compute_weighted_grams
from formreg.numerics.solvers.concave_newton import Derivatives
from formreg.parallel import limit_blas_threads

# Products of columns whose norms are within this factor of 1 neither overflow nor underflow.
_MAX_DIRECT_NORM = 1e100


@dataclass(frozen=True, eq=False)
class WhitenedDesign:
    """The design `spec`, the `solution` of its weighted columns, and the response's `levels`."""

    spec: DesignSpec
    solution: LeastSquaresSolution
    levels: ResponseLevels

    @classmethod
    def factorize_sample(
        cls, spec: DesignSpec, sample: Sample, levels: ResponseLevels
    ) -> WhitenedDesign:
        """Return the design of `spec`, from one pass over `sample`."""
        r_factor = sample.map_reduce(partial(_compute_frame_factor, spec), RFactor.merge_factor)
        return cls(spec, LeastSquaresSolution(r_factor, spec.resolution), levels)

    @cached_property
    def root_weight(self) -> float:
        """The square root of the sum of the weights."""
        return math.sqrt(sum(self.levels.weights))

    @cached_property
    def whitening(self) -> Array:
        """The map from whitened to shifted coefficients, shape (p, r)."""
        return self.solution.inverse_r * self.root_weight

    @cached_property
    def needs_whitened_rows(self) -> bool:
        """Whether cross-products of the shifted columns would lose digits."""
        norms = self.solution.r_factor.column_norms[self.solution.kept_columns]
        is_moderate = (norms < _MAX_DIRECT_NORM) & (norms > 1 / _MAX_DIRECT_NORM)
        return not (is_moderate.all() and self.solution.is_well_conditioned)


def _compute_frame_factor(spec: DesignSpec, frame: ModelFrame) -> RFactor:
    """Return the R factor of the weighted design on `frame`, with a response of zeros."""

    def write_targets(block: DesignBlock) -> Array | None:
        if ones_count:
            block.target_columns[:] = 1.0
        return None if frame.weights is None else frame.weights[frame.get_row_indexer(block.rows)]

    # A column of zeros in the pass would make the Gram matrix singular, which costs another pass.
    ones_count = count_target_columns(spec) - 1
    factor = DesignMatrix(spec, frame, single_pass=True).compute_r_factor(ones_count, write_targets)
    r, shift = (np.insert(array, spec.column_count, 0.0, -1) for array in (factor.r, factor.shift))
    return RFactor(r, shift, factor.constant_count)


class DerivativeSums(NamedTuple):
    """Sums over rows of the fields of `RowDerivatives`, times the e columns of a design.

    `scores` has shape (e, k), `grams` (pairs, e, e) and `cross_products` (e, t).
    """

    log_likelihood: float
    scores: Array
    threshold_scores: Array
    grams: Array | None = None
    cross_products: Array | None = None
    threshold_information: Array | None = None

    def merge_sums(self, other: DerivativeSums) -> DerivativeSums:
        """Return the sums over both these rows and those of `other`."""
        pairs = zip(self, other, strict=True)
        with np.errstate(all="ignore"):
            sums: list[Any] = [
                None if first is None else add(first, second) for first, second in pairs
            ]
        return DerivativeSums(*sums)

    def transform_columns(self, matrix: Array) -> DerivativeSums:
        """Return the sums for the columns times `matrix`, of shape (e, r)."""
        with limit_blas_threads(len(matrix)), np.errstate(all="ignore"):
            cross_products = self.cross_products
            return self._replace(
                scores=matrix.T @ self.scores,
                grams=None if self.grams is None else matrix.T @ self.grams @ matrix,
                cross_products=None if cross_products is None else matrix.T @ cross_products,
            )

    @np.errstate(all="ignore")
    def assemble_derivatives(self, likelihood: CategoricalLikelihood) -> Derivatives:
        """Return the gradient and information of the parameter vector."""
        score = np.concatenate([self.scores.T.ravel(), self.threshold_scores])
        is_finite = math.isfinite(self.log_likelihood + float(score.sum()))
        if self.grams is not None:
            is_finite &= math.isfinite(self.grams.sum())
        log_likelihood = self.log_likelihood if is_finite else -math.inf
        if self.grams is None:
            return Derivatives(log_likelihood, score, None)
        information, rank = np.zeros((len(score), len(score))), len(self.scores)
        for pair, gram in zip(likelihood.predictor_pairs, self.grams, strict=True):
            rows, columns = (slice(index * rank, (index + 1) * rank) for index in pair)
            information[rows, columns] = information[columns, rows] = (
                gram if rows == columns else -gram
            )
        if self.cross_products is not None:
            information[:rank, rank:] = self.cross_products
            information[rank:, :rank] = self.cross_products.T
            information[rank:, rank:] = self.threshold_information
        return Derivatives(log_likelihood, score, information)


class CategoricalRows:
    """The used rows of `frame`. `level_factors` multiply the weights of each level's rows."""

    def __init__(
        self, design: WhitenedDesign, frame: ModelFrame, level_factors: Array | None = None
    ) -> None:
        rows = frame.get_row_indexer()
        self.codes = design.levels.read_codes(frame)[rows]
        self._weights = None if frame.weights is None else frame.weights[rows]
        if level_factors is not None:
            factors = level_factors.take(self.codes)
            self._weights = factors if self._weights is None else factors * self._weights
        self._offset = None if frame.offset is None else frame.offset[rows]
        self._matrix = DesignMatrix(design.spec, frame, design.solution.shift)
        self._whitening = self._matrix.layout.expand_coefficients(design.whitening)
        self._whitens_rows = design.needs_whitened_rows

    def sum_derivatives(
        self, likelihood: CategoricalLikelihood, parameters: Array, needs_information: bool
    ) -> DerivativeSums:
        """Return the sums at `parameters`, for the whitened columns."""
        rank, predictor_count = self._whitening.shape[1], likelihood.predictor_count
        coefficients = parameters[: predictor_count * rank].reshape(predictor_count, rank).T
        if not self._whitens_rows:
            coefficients = self._whitening @ coefficients
        thresholds = parameters[predictor_count * rank :]
        sums = self._matrix.reduce_blocks(
            partial(self._sum_block, likelihood, coefficients, thresholds, needs_information),
            DerivativeSums.merge_sums,
            len(likelihood.predictor_pairs) + len(thresholds) + rank * self._whitens_rows,
        )
        return sums if self._whitens_rows else sums.transform_columns(self._whitening)

    @np.errstate(all="ignore")
    def _sum_block(
        self,
        likelihood: CategoricalLikelihood,
        coefficients: Array,
        thresholds: Array,
        needs_information: bool,
        block: DesignBlock,
    ) -> DerivativeSums:
        """Return the sums over `block`, for its own columns or else for the whitened ones."""
        rows = block.rows
        if self._whitens_rows:
            whitened = block.multiply_coefficients(self._whitening)
            block = DesignBlock(BlockLayout(len(whitened), len(whitened)), rows, whitened, [])
        predictors = block.multiply_coefficients(coefficients)
        if self._offset is not None:
            predictors += self._offset[rows]
        weights = None if self._weights is None else self._weights[rows]
        terms = likelihood.differentiate_rows(
            predictors, thresholds, self.codes[rows], weights, needs_information
        )
        pair_weights, cross_weights = terms.pair_weights, terms.cross_weights
        return DerivativeSums(
            terms.log_likelihood,
            block.multiply_transposed(terms.scores),
            terms.threshold_scores,
            None if pair_weights is None else compute_weighted_grams(block, pair_weights),
            None if cross_weights is None else block.multiply_transposed(cross_weights),
            terms.threshold_information,
        )
