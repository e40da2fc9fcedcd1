"""The passes over the rows that quantile regression needs, in whitened coordinates."""

from functools import cached_property

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.matrix import DesignMatrix
from formreg.design.spec import DesignSpec
from formreg.estimators.dense_rows import DenseRows
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution

# The center and spread of the response need only be approximate.
_PROBE_ROW_COUNT = 1000


class WhitenedRows:
    """The design Z = (X - shift) R⁻¹, where `least_squares` has the weighted R factor of X.

    `response` has `center` subtracted, and `spread` is its typical nonzero magnitude.
    """

    def __init__(
        self, spec: DesignSpec, frame: ModelFrame, least_squares: LeastSquaresSolution
    ) -> None:
        self.least_squares = least_squares
        self.row_count, self.rank = frame.row_count, least_squares.rank
        self._dense_rows = rows = DenseRows(spec, frame, least_squares.shift)
        self.matrix = DesignMatrix(spec, frame, least_squares.shift)
        self.weights = (
            np.broadcast_to(1.0, self.row_count) if rows.weights is None else rows.weights
        )
        probe = np.sort(rows.response[:: 1 + self.row_count // _PROBE_ROW_COUNT])
        self.center = float(probe[len(probe) // 2]) if spec.constant_column_count else 0.0
        self.response: Array = rows.response - self.center
        deviations = np.sort(np.abs(probe[probe != self.center] - self.center))
        if len(deviations):
            self.spread = float(deviations[len(deviations) // 2])
        else:
            self.spread = float(np.abs(self.response).max()) or 1.0

    @cached_property
    def constant_coordinates(self) -> Array | None:
        """The coefficients of Z that give a column of ones, if the design has a constant."""
        solution = self.least_squares
        count = solution.r_factor.constant_count
        return solution.rotated_r[: self.rank, :count].sum(axis=1) if count else None

    def read_design(self, indices: Array) -> Array:
        """Return the rows of Z at `indices`, shape (len(indices), rank), in column-major order."""
        design: Array = self.least_squares.inverse_r.T @ self._dense_rows.read_design(indices)
        return design.T

    def _expand_coefficients(self, coefficients: Array) -> Array:
        """Return the coefficients of a block's columns for the whitened `coefficients`."""
        return self.matrix.layout.expand_coefficients(self.least_squares.inverse_r @ coefficients)

    def _whiten_sums(self, sums: Array) -> Array:
        """Return Z'v, shape (rank,), from the products of v with a block's columns."""
        return np.asarray(self.matrix.layout.collapse_sums(sums) @ self.least_squares.inverse_r)

    def multiply_coefficients(self, coefficients: Array) -> Array:
        """Return Z times `coefficients`, shape (row_count,)."""
        expanded = self._expand_coefficients(coefficients)
        return self.matrix.concatenate_blocks(lambda block: block.multiply_coefficients(expanded))

    def multiply_transposed(self, values: Array) -> Array:
        """Return Z' times `values`, shape (rank,)."""
        sums = self.matrix.sum_blocks(
            lambda block: block.multiply_transposed(values[None, block.rows])[:, 0]
        )
        return self._whiten_sums(sums)

    def compute_score(
        self, response: Array, coefficients: Array, quantile: float
    ) -> tuple[Array, Array, float]:
        """Return the residuals, the negative subgradient and the check loss, in one pass."""
        expanded, residuals = self._expand_coefficients(coefficients), np.empty(self.row_count)
        weights = self._dense_rows.weights

        def sum_block(block: DesignBlock) -> Array:
            fitted = block.multiply_coefficients(expanded)
            values = np.subtract(response[block.rows], fitted, out=residuals[block.rows])
            derivatives = np.subtract(quantile, values < 0, out=fitted)
            if weights is not None:
                derivatives *= weights[block.rows]
            return np.append(block.multiply_transposed(derivatives[None]), derivatives @ values)

        sums = self.matrix.sum_blocks(sum_block)
        return residuals, self._whiten_sums(sums[:-1]), float(sums[-1])

    @cached_property
    def row_norms(self) -> Array:
        """The norm of each row of Z, which scales the sampling error of its fitted value."""
        whitening = self._expand_coefficients(np.eye(self.rank))
        inverse_gram = whitening @ whitening.T
        works_on_codes = self.matrix.layout.cell_counts and self.least_squares.is_well_conditioned

        def compute_squares(block: DesignBlock) -> Array:
            if works_on_codes:
                return block.compute_quadratic_forms(inverse_gram)
            whitened = block.multiply_coefficients(whitening)
            return np.asarray(np.einsum("ij,ij->j", whitened, whitened))

        return np.sqrt(self.matrix.concatenate_blocks(compute_squares))

    @cached_property
    def total_weight(self) -> float:
        """The sum of the weights."""
        weights = self._dense_rows.weights
        return float(self.row_count if weights is None else weights.sum())

    def estimate_magnitude(self, coefficients: Array) -> float:
        """Return the typical sum of the absolute terms of a residual, which scales its rounding."""
        solution = self.least_squares
        norms = solution.r_factor.column_norms[: solution.column_count]
        term_norms = norms @ np.abs(solution.inverse_r @ coefficients)
        return self.spread + float(term_norms / np.sqrt(self.total_weight))
