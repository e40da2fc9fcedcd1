"""Regressions on linear combinations of the joint design's columns, for sandwich covariances."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.estimators.linear.result import LeastSquaresResult, LeastSquaresRows
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import BlockLayout, DesignBlock, allocate_buffer


@dataclass(frozen=True, eq=False)
class AuxiliaryRegression(LeastSquaresResult):
    """A regression whose columns and residuals are functions of those of `joint`.

    `joint` is the regression of y on the J columns of the joint design E, with residuals u.

    Attributes
    ----------
    column_weights
        B, of shape (J, column_count), where the regressors are E B.
    residual_weights
        w, of shape (J,), where the residuals are E w, plus u if `explains_response`.
    observed_weights
        For the second stage, the weights that give X where `column_weights` give its projection.
    """

    joint: LeastSquaresResult
    column_weights: Array
    residual_weights: Array
    explains_response: bool
    observed_weights: Array | None = None

    def bind_frame(self, frame: ModelFrame) -> AuxiliaryRows:
        """Return a view of the regressors and the residuals on the rows of `frame`."""
        return AuxiliaryRows(self, frame)


@dataclass(slots=True)
class _AuxiliaryBlock(DesignBlock):
    """A block of regressors with its `residuals`, and the block of E that it was computed from."""

    residuals: Array
    joint_block: DesignBlock


class _AuxiliaryMatrix(DesignMatrix):
    """The dense regressors of `regression`, computed block by block from `joint_rows`."""

    def __init__(self, regression: AuxiliaryRegression, joint_rows: LeastSquaresRows) -> None:
        self.spec, self.frame = regression.spec, joint_rows.frame
        self.row_count = joint_rows.matrix.row_count
        self.layout = BlockLayout(self.spec.column_count, self.spec.column_count)
        self._joint_rows, self._explains_response = joint_rows, regression.explains_response
        weights = np.column_stack([regression.column_weights, regression.residual_weights])
        self._weights = joint_rows.matrix.layout.expand_coefficients(weights)

    def get_block(self, rows: slice, target_count: int = 0, writable: bool = False) -> DesignBlock:
        """Return the block of `rows`, with `target_count` uninitialized target columns."""
        joint_block = self._joint_rows.matrix.get_block(rows)
        products = joint_block.multiply_coefficients(self._weights)
        buffer, residuals = products[:-1], products[-1]
        if self._explains_response:
            residuals += self._joint_rows.compute_working_values(joint_block)[0]
        if target_count or writable:
            buffer = allocate_buffer(len(buffer) + target_count, len(residuals))
            buffer[: self.layout.dense_count] = products[:-1]
        return _AuxiliaryBlock(self.layout, rows, buffer, [], residuals, joint_block)


class AuxiliaryRows(LeastSquaresRows):
    """An auxiliary regression on the rows of one frame. It has scores, but no predictions."""

    result: AuxiliaryRegression

    def __init__(self, result: AuxiliaryRegression, frame: ModelFrame) -> None:
        joint_rows = result.joint.bind_frame(frame)
        self.result, self.solution, self.frame = result, result.solution, frame
        self.indicators = joint_rows.indicators
        self.matrix = _AuxiliaryMatrix(result, joint_rows)

    def compute_working_values(self, block: DesignBlock) -> tuple[Array, Array | None]:
        """Return the residuals, and the prior weights or None."""
        return cast("_AuxiliaryBlock", block).residuals, self.get_prior_weights(block)

    def compute_unweighted_leverages(self, block: DesignBlock) -> Array:
        """Return each row's leverage. For the second stage it is x'(X̂'WX̂)⁻¹x̂.

        That is the derivative of a fitted value in its own response, divided by the row's weight.
        """
        leverages, result = super().compute_unweighted_leverages(block), self.result
        if result.observed_weights is not None:
            joint_block = cast("_AuxiliaryBlock", block).joint_block
            weights = (result.observed_weights - result.column_weights) @ self.whitening
            errors = joint_block.multiply_coefficients(
                joint_block.layout.expand_coefficients(weights)
            )
            leverages += np.einsum("ij,ij->j", errors, self.whiten_rows(block))
        return leverages
