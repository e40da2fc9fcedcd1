"""Sums over the rows of one model frame: a GLM's deviance, gradient and information."""

import math
from collections.abc import Callable

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.predictor import evaluate_linear_predictor
from formreg.design.spec import DesignSpec
from formreg.estimators.response import ResponseModel
from formreg.numerics.arrays import Array
from formreg.numerics.families.exponential import NegativeBinomial
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.solvers.irls import QuadraticApproximation
from formreg.parallel import split_rows

# Maps a frame and a slice of its rows to a mask, shape (model_count, row_count), of the rows that
# each model is fitted to.
type RowMask = Callable[[ModelFrame, slice], Array]

# The weighted design matrices of a batch of models fit in the CPU cache up to this many entries.
_CACHE_CELL_COUNT = 60_000
# The number of temporary values for each row and model, which determines the block size.
_SCRATCH_PER_MODEL = 6
# Prevents division by a linear predictor of 0.
_MIN_DIVISOR = 1e-300


class _MeanOutOfRangeError(Exception):
    """Aborts a pass over the blocks when a mean is outside the family's range."""


class GlmRows:
    """The design matrix, response, prior weights and offset of one model frame.

    The methods take coefficients of the shifted columns, of shape (column_count,) for one model or
    (column_count, model_count) for a batch.
    """

    def __init__(
        self,
        response_model: ResponseModel,
        spec: DesignSpec,
        shift: Array | None,
        frame: ModelFrame,
    ) -> None:
        self.response_model = response_model
        self.matrix = DesignMatrix(spec, frame, shift)
        observations, rows = response_model.get_observations(frame), frame.get_row_indexer()
        self.y = observations.y[rows]
        self.weights = None if observations.weights is None else observations.weights[rows]
        self.offset = None if frame.offset is None else frame.offset[rows]

    def apply_prior_weights(self, values: Array, block: DesignBlock) -> Array:
        """Multiply `values`, shape (..., row_count), by the prior weights of `block`."""
        return values if self.weights is None else values * self.weights[block.rows]

    def apply_mask_and_weights(
        self, values: Array, block: DesignBlock, mask: RowMask | None
    ) -> Array:
        """Multiply `values` by `mask`, in place, and return them times the prior weights."""
        if mask and self.response_model.is_canonical:
            values *= mask(self.matrix.frame, block.rows)
        elif mask:
            # An excluded row's value is NaN if its mean is out of range.
            values[~mask(self.matrix.frame, block.rows)] = 0.0
        return self.apply_prior_weights(values, block)

    def compute_linear_predictor(self, block: DesignBlock, expanded: Array) -> Array:
        """Return X @ coefficients + offset for the rows of `block`, shape (..., row_count).

        `expanded` is the result of `layout.expand_coefficients`.
        """
        eta = evaluate_linear_predictor(self.matrix.frame, block, expanded)
        return self.response_model.snap_to_boundary(eta)

    def _compute_r_factor(self, write_response: Callable[[DesignBlock], Array | None]) -> RFactor:
        """Return the weighted R factor of [X z], or of [X z 1] if X has no constant column.

        `write_response` writes z to the first target column of a block and returns the weights.
        """
        has_constant = bool(self.matrix.spec.constant_column_count)

        def write_targets(block: DesignBlock) -> Array | None:
            if not has_constant:
                block.target_columns[1] = 1.0
            return write_response(block)

        target_count = 1 if has_constant else 2
        return self.matrix.compute_r_factor(target_count, write_targets, center_targets=False)

    def compute_quadratic_approximation(
        self, coefficients: Array | None, use_observed_information: bool
    ) -> QuadraticApproximation | None:
        """Return the deviance and the IRLS least-squares problem at `coefficients`.

        If `coefficients` is None, use the family's initial means. Return None if a mean is out of
        range.
        """
        if coefficients is not None and not np.isfinite(coefficients).all():
            return None
        model, layout = self.response_model, self.matrix.layout
        expanded = None if coefficients is None else layout.expand_coefficients(coefficients)
        deviances = np.empty(self.matrix.row_count)

        @np.errstate(all="ignore")
        def write_working_response(block: DesignBlock) -> Array:
            y = self.y[block.rows]
            if expanded is None:
                prior_weights = 1.0 if self.weights is None else self.weights[block.rows]
                mean = model.family.compute_initial_mean(y, prior_weights)
                eta = model.link.transform_mean(mean)
            else:
                eta = self.compute_linear_predictor(block, expanded)
                mean = model.link.compute_mean(eta)
            # Factorizing the working residual, rather than the working response, preserves the
            # relative accuracy of small steps. X @ coefficients is added to the R factor below.
            target, weights = model.compute_working_values(
                y, eta, mean, out=block.target_columns[0]
            )
            if use_observed_information:
                ratio = self._compute_information_ratio(y, eta, mean, weights)
                target, weights = np.divide(target, ratio, out=target), weights * ratio
            if expanded is None:
                target += eta if self.offset is None else eta - self.offset[block.rows]
            weights = self.apply_prior_weights(weights, block)
            unit_deviances = model.compute_deviances(y, eta, mean)
            deviances[block.rows] = self.apply_prior_weights(unit_deviances, block)
            lower, upper = model.family.mean_bounds
            is_in_range = model.is_canonical or ((lower < mean) & (mean < upper)).all()
            if not (is_in_range and math.isfinite(np.dot(weights, target))):
                raise _MeanOutOfRangeError
            return weights

        try:
            r_factor = self._compute_r_factor(write_working_response)
        except _MeanOutOfRangeError:
            return None
        if coefficients is not None:
            column_count = self.matrix.spec.column_count
            r_factor.r[:, column_count] += np.dot(r_factor.r[:, :column_count], coefficients)
        return QuadraticApproximation(r_factor, float(np.add.reduce(deviances)))

    def _compute_information_ratio(
        self, y: Array, eta: Array, mean: Array, expected_information: Array
    ) -> Array:
        """Return each row's observed information divided by its `expected_information`.

        The ratio is exact for the negative binomial family with the log link. Otherwise it is a
        finite-difference estimate, raised to at least 1 so that the weights stay positive.
        """
        model = self.response_model
        if isinstance(model.family, NegativeBinomial) and model.link.name == "log":
            return model.family.compute_information_ratio(y, mean)
        return np.fmax(model.compute_observed_information(y, eta) / expected_information, 1.0)

    def compute_prior_r_factor(self) -> RFactor:
        """Return the R factor of the columns under the prior weights, with a response of 0."""

        def write_zero_response(block: DesignBlock) -> Array | None:
            block.target_columns[0] = 0.0
            return None if self.weights is None else self.weights[block.rows]

        return self._compute_r_factor(write_zero_response)

    def sum_over_blocks(
        self, coefficients: Array, sum_block: Callable[[DesignBlock, Array, Array], Array]
    ) -> Array:
        """Return the sum over blocks of `sum_block(block, eta, mean)` at `coefficients`."""
        expanded = self.matrix.layout.expand_coefficients(coefficients)

        @np.errstate(all="ignore")
        def evaluate_block(block: DesignBlock) -> Array:
            eta = self.compute_linear_predictor(block, expanded)
            return sum_block(block, eta, self.response_model.link.compute_mean(eta))

        scratch_per_row = _SCRATCH_PER_MODEL * (math.prod(coefficients.shape[1:]) - 1)
        with np.errstate(all="ignore"):
            return self.matrix.reduce_blocks(
                evaluate_block, np.add, scratch_per_row=scratch_per_row
            )

    def compute_deviance(self, coefficients: Array, mask: RowMask | None = None) -> Array:
        """Return the deviance at `coefficients` of the rows in `mask`, one value for each model."""

        def sum_block(block: DesignBlock, eta: Array, mean: Array) -> Array:
            deviances = self.response_model.compute_deviances(self.y[block.rows], eta, mean)
            return np.asarray(self.apply_mask_and_weights(deviances, block, mask).sum(axis=-1))

        return self.sum_over_blocks(coefficients, sum_block)

    def sum_held_out_deviances(self, coefficients: Array) -> Array:
        """Return each model's deviance over the rows in which no model's deviance is NaN.

        The result has shape (model_count + 2,). Its last two entries are the total weight of those
        rows and the number of other rows.
        """

        def sum_block(block: DesignBlock, eta: Array, mean: Array) -> Array:
            deviances = self.response_model.compute_deviances(self.y[block.rows], eta, mean)
            is_excluded = np.isnan(deviances.sum(axis=0))
            deviances[:, is_excluded] = 0.0
            weights = self.apply_prior_weights(1.0 - is_excluded, block)
            return np.append(deviances @ weights, [weights.sum(), is_excluded.sum()])

        return self.sum_over_blocks(coefficients, sum_block)

    def compute_gradient(self, coefficients: Array, mask: RowMask | None = None) -> Array:
        """Return the gradients of the log-likelihood, shape (column_count, model_count).

        A model's gradient is NaN if one of its means is out of range.
        """

        def sum_block(block: DesignBlock, eta: Array, mean: Array) -> Array:
            scores = self.response_model.compute_scores(self.y[block.rows], eta, mean)
            return block.multiply_transposed(self.apply_mask_and_weights(scores, block, mask))

        return self.matrix.layout.collapse_sums(self.sum_over_blocks(coefficients, sum_block))

    def compute_information(
        self, coefficients: Array, columns: Array, mask: RowMask | None
    ) -> tuple[Array, Array]:
        """Return each model's Fisher information X'WX and its deviance.

        `columns`, shape (model_count, size), holds the column indices of each model's X. The
        results have shapes (model_count, size, size) and (model_count,).
        """
        model_count, size = columns.shape

        def sum_block(block: DesignBlock, eta: Array, mean: Array) -> Array:
            weights = self.response_model.compute_slopes_and_weights(eta, mean)[1].copy()
            sqrt_weights = np.sqrt(self.apply_mask_and_weights(weights, block, mask))
            design = block.get_dense_columns()
            sums = np.empty((model_count, size * size + 1))
            batch_size = _CACHE_CELL_COUNT // (size * eta.shape[1] + 1) + 1
            for batch in split_rows(model_count, batch_size):
                weighted = design[columns[batch]]
                weighted *= sqrt_weights[batch, None]
                products = weighted @ weighted.transpose(0, 2, 1)
                sums[batch, 1:] = products.reshape(len(weighted), -1)
            deviances = self.response_model.compute_deviances(self.y[block.rows], eta, mean)
            sums[:, 0] = self.apply_mask_and_weights(deviances, block, mask).sum(axis=1)
            return sums

        sums = self.sum_over_blocks(coefficients, sum_block)
        return sums[:, 1:].reshape(model_count, size, size), sums[:, 0]

    def compute_max_relative_change(self, coefficients: Array, step: Array) -> float:
        """Return the maximum over rows of |x @ step| / |linear predictor at `coefficients`|."""
        expanded = self.matrix.layout.expand_coefficients(coefficients)
        expanded_step = self.matrix.layout.expand_coefficients(step)

        def measure_block(block: DesignBlock) -> float:
            eta = self.compute_linear_predictor(block, expanded)
            changes = np.abs(block.multiply_coefficients(expanded_step))
            return float((changes / np.maximum(np.abs(eta), _MIN_DIVISOR)).max(initial=0.0))

        return self.matrix.reduce_blocks(measure_block, max)

    def measure_separation(self, step: Array) -> Array:
        """Return the largest |x @ step| and the largest violation of separation, shape (2,).

        Along a direction of separation, x @ step is at most 0 where y is 0, at least 0 where y is
        the upper bound of the mean, and 0 in all other rows.
        """
        expanded_step = self.matrix.layout.expand_coefficients(step)
        upper = self.response_model.family.mean_bounds[1]

        def measure_block(block: DesignBlock) -> Array:
            changes, y = block.multiply_coefficients(expanded_step), self.y[block.rows]
            violations = np.where(y == 0, changes, np.where(y == upper, -changes, np.abs(changes)))
            return np.array([np.abs(changes).max(initial=0.0), violations.max(initial=0.0)])

        return self.matrix.reduce_blocks(measure_block, np.maximum)
