"""The linear predictor, and its evaluation on the row blocks of a model frame."""

from dataclasses import dataclass

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.spec import DesignSpec
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """The function `(X - shift) @ coefficients + constant` of the design X of `spec`.

    `shift` and `coefficients` have shape (column_count,).
    """

    spec: DesignSpec
    shift: Array
    coefficients: Array
    constant: float


def evaluate_linear_predictor(
    frame: ModelFrame, block: DesignBlock, expanded_coefficients: Array
) -> Array:
    """Return X b plus the offset, on a `block` of the design matrix of `frame`.

    `expanded_coefficients` is `block.layout.expand_coefficients(b)`, which callers compute once
    for all blocks. For b of shape (column_count,) the result has shape (block_row_count,); for
    (column_count, model_count) it has shape (model_count, block_row_count).
    """
    values = block.multiply_coefficients(expanded_coefficients)
    if frame.offset is not None:
        values += frame.offset[frame.get_row_indexer(block.rows)]
    return values


class BoundPredictor:
    """A linear `predictor` together with its design matrix on `frame`, unless `matrix` is given."""

    def __init__(
        self, predictor: LinearPredictor, frame: ModelFrame, matrix: DesignMatrix | None = None
    ) -> None:
        self.frame = frame
        self.matrix = matrix or DesignMatrix(predictor.spec, frame, predictor.shift)
        self.constant = predictor.constant
        self._expanded_coefficients = self.matrix.layout.expand_coefficients(predictor.coefficients)

    def take_block_rows(self, values: Array, block: DesignBlock) -> Array:
        """Return the rows of `block` from `values`, an array over the whole chunk."""
        block_values: Array = values[self.frame.get_row_indexer(block.rows)]
        return block_values

    def get_prior_weights(self, block: DesignBlock) -> Array | None:
        """Return the prior weights of the rows of `block`, or None if there are no weights."""
        weights = self.frame.weights
        return None if weights is None else self.take_block_rows(weights, block)

    def evaluate_centered(self, block: DesignBlock) -> Array:
        """Return the predictor on `block` with the offset but without the constant.

        The constant may be far larger than the other terms, and adding it would lose precision.
        """
        return evaluate_linear_predictor(self.frame, block, self._expanded_coefficients)

    def compute_response_residuals(self, block: DesignBlock) -> Array:
        """Return the numeric response minus the predictor on `block`."""
        response = self.take_block_rows(self.frame.response, block)
        residuals: Array = np.subtract(response, self.constant, dtype=float)
        residuals -= self.evaluate_centered(block)
        return residuals

    def evaluate_block(self, block: DesignBlock) -> Array:
        """Return the predictor on `block`, including the offset, of shape (block_row_count,)."""
        return self.evaluate_centered(block) + self.constant
