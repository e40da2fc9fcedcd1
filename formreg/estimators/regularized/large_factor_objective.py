"""The deviance and its derivatives, for a batch of training sets of a design with large factors."""

from collections.abc import Sequence
from functools import partial
from operator import add

import numpy as np

from formreg.estimators.glm.irls_problem import IrlsProblem
from formreg.estimators.glm.row_values import GlmRows, RowMask
from formreg.estimators.regularized.crossed_information import (
    CrossedInformation,
    CrossTable,
    SlowDescentError,
    SweepCounter,
)
from formreg.estimators.regularized.large_factor import TrainingSet
from formreg.estimators.regularized.level_information import LevelInformation, sum_information
from formreg.estimators.regularized.level_statistics import LargeFactor, LevelStatistics
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.tuning.folds import FoldSplitter
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock

type Information = LevelInformation | CrossedInformation


def _sum_gradients(coefficients: Array, mask: RowMask | None, rows: GlmRows) -> Array:
    """Return each model's gradient and then its deviance, shape (f, column_count + 1)."""
    model = rows.response_model

    def sum_block(block: DesignBlock, eta: Array, mean: Array) -> Array:
        y = rows.y[block.rows]
        scores = rows.apply_mask_and_weights(model.compute_scores(y, eta, mean), block, mask)
        deviances = rows.apply_mask_and_weights(model.compute_deviances(y, eta, mean), block, mask)
        return np.vstack([block.multiply_transposed(scores), deviances.sum(axis=1)])

    sums = rows.sum_over_blocks(coefficients.T, sum_block)
    return np.vstack([rows.matrix.layout.collapse_sums(sums[:-1]), sums[-1]]).T


def _summarize_training_rows(
    factor: LargeFactor, splitter: FoldSplitter | None, fold: int, rows: GlmRows
) -> LevelStatistics:
    """Return the statistics of the `rows` outside `fold`, under the prior weights."""
    frame = rows.matrix.frame
    observations = rows.response_model.get_observations(frame)
    frame = splitter.select_training_rows(fold, frame) if splitter else frame
    return factor.summarize_frame(frame, observations)


class BatchObjective:
    """The loss of each of `folds`, where the index after the last fold means all the rows.

    Coefficients, gradients and `scales` have shape (len(folds), column_count). They refer to the
    standardized columns, and `scales` is 1 for the intercept. Gradients and deviances are divided
    by `total_weights`, shape (len(folds), 1). Several `factors` need a sample in memory.
    """

    def __init__(
        self,
        factors: Sequence[LargeFactor],
        problem: IrlsProblem,
        options: PenaltyOptions,
        splitter: FoldSplitter | None,
        folds: Array,
    ) -> None:
        self.problem, self.options = problem, options
        self._factors = factors
        self.indicator_columns = np.concatenate([factor.indicator_columns for factor in factors])
        self._mask = partial(splitter.get_training_mask, folds) if splitter else None
        self.scales = np.zeros((len(folds), problem.spec.column_count))
        self.total_weights = np.empty((len(folds), 1))
        for index, fold in enumerate(folds.tolist()):
            for factor in factors:
                summarize = partial(_summarize_training_rows, factor, splitter, fold)
                statistics = problem.map_reduce(summarize, LevelStatistics.merge_statistics)
                scales = TrainingSet(factor, statistics, options).scales
                self.scales[index] = np.maximum(self.scales[index], scales)
                self.total_weights[index] = statistics.weights.sum()
        self.scales[:, 0] = 1.0
        self._counter = SweepCounter(problem.spec.column_count)
        self._cross_table: CrossTable | None = None
        if len(factors) > 1:
            self._rows = problem.in_memory_rows
            self._block = self._rows.matrix.get_block(slice(0, len(self._rows.y)))
            self._cross_table = CrossTable(factors, self._block)
            if options.l1_ratio and self._cross_table.has_nested_factors():
                raise SlowDescentError("an L1 penalty on nested factors needs the dense solver.")
            if options.drops_duplicates:
                ones = np.ones((len(folds), len(self._rows.y)))
                weights = self._rows.apply_mask_and_weights(ones, self._block, self._mask)
                for scales, row_weights in zip(self.scales, weights, strict=True):
                    scales[self._cross_table.find_duplicates(row_weights, scales)] = np.inf

    def scale_coefficients(self, shifted_coefficients: Array) -> Array:
        """Convert `shifted_coefficients` to standardized ones, which are 0 at an infinite scale."""
        return np.asarray(shifted_coefficients * np.nan_to_num(self.scales, posinf=0.0))

    def compute_gradients(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the gradients, and the deviances, which are NaN if a mean is out of range."""
        compute = partial(_sum_gradients, coefficients / self.scales, self._mask)
        means = np.divide(self.problem.map_reduce(compute, add), self.total_weights, order="C")
        is_valid = np.isfinite(means).all(axis=1)
        return means[:, :-1] / self.scales, np.where(is_valid, means[:, -1], np.nan)

    def compute_information(self, coefficients: Array, min_diagonal: Array) -> Information:
        """Compute the information at `coefficients`, with at least `min_diagonal` for a level."""
        shifted, blocks = coefficients / self.scales, []
        for factor in self._factors:
            sums = self.problem.map_reduce(
                partial(sum_information, factor, shifted, self._mask), add
            )
            sums /= self.total_weights[:, :, None]
            blocks.append(
                LevelInformation(factor, sums, self.scales, min_diagonal, self.options.l1_ratio)
            )
        if (table := self._cross_table) is None:
            return blocks[0]
        rows, block, model = self._rows, self._block, self.problem.response_model
        with np.errstate(all="ignore"):
            eta = rows.compute_linear_predictor(block, block.layout.expand_coefficients(shifted.T))
            weights = model.compute_slopes_and_weights(eta, model.link.compute_mean(eta))[1]
        sums = table.sum_weights(rows.apply_mask_and_weights(weights, block, self._mask))
        sums /= self.total_weights * self.scales.take(table.columns, 1).prod(axis=1)
        return CrossedInformation(blocks, table.columns, sums, self._counter)
