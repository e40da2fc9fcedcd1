"""The Fisher information of GLMs with a large factor, and proximal Newton steps from it.

The information is diagonal in the factor's indicators, so a step is an `IndicatorProblem`. Its rows
are the weighted means of the levels that have a column, and then a square root of the remainder.
"""

import numpy as np

from formreg.estimators.glm.row_values import GlmRows, RowMask
from formreg.estimators.regularized.level_statistics import LargeFactor
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock, sum_by_code
from formreg.numerics.solvers.indicator_elastic_net import IndicatorProblem, IndicatorSolver

# The floor on the eigenvalues of the information within levels, relative to the total information.
# It is above their rounding error, and affects the steps but not the optimum.
_MIN_EIGENVALUE = 1e-14


def sum_information(
    factor: LargeFactor, coefficients: Array, mask: RowMask | None, rows: GlmRows
) -> Array:
    """Return Z'WX above X'WX, shape (f, level_count + k, k), for the k other columns X.

    Z has an indicator for each level. The shifted `coefficients` have shape (f, column_count).
    """
    level_count, other_count = factor.level_count, len(factor.other_columns)

    def sum_block(block: DesignBlock, eta: Array, mean: Array) -> Array:
        weights = rows.response_model.compute_slopes_and_weights(eta, mean)[1].copy()
        columns = np.zeros((other_count, eta.shape[1]))
        codes = factor.split_block(block, columns)
        design = np.ascontiguousarray(columns.T)
        sums = np.empty((len(eta), level_count + other_count, other_count))
        for model, row_weights in enumerate(rows.apply_mask_and_weights(weights, block, mask)):
            sums[model, :level_count] = sum_by_code(codes, row_weights, level_count, design)
            sums[model, level_count:] = (columns * row_weights) @ design
        return sums

    return rows.sum_over_blocks(coefficients.T, sum_block)


class LevelInformation:
    """The mean information of f models, in their standardized columns.

    `sums` is the result of `sum_information` divided by the total weights. `scales` standardizes
    the columns, and `min_diagonal` is a floor on the information of each indicator. They, and the
    coefficients and gradients that the methods take, have shape (f, column_count).
    """

    def __init__(
        self, factor: LargeFactor, sums: Array, scales: Array, min_diagonal: Array, l1_ratio: float
    ) -> None:
        self.factor, self.l1_ratio = factor, l1_ratio
        other_scales = scales.take(factor.other_columns, 1)[:, :, None]
        gram = sums[:, factor.level_count :] / other_scales / other_scales.mT
        level_sums = np.divide(sums.take(factor.levels, 1).mT, other_scales, order="C")
        level_scales = scales.take(factor.indicator_columns, 1)
        # A level whose indicator is fixed at zero is part of the remainder.
        level_sums *= np.isfinite(level_scales)[:, None]
        weights = level_sums[:, 0]
        means = level_sums / (weights + (weights == 0))[:, None]

        norms = np.sqrt(gram.diagonal(axis1=1, axis2=2))[:, :, None]
        divisors = norms + (norms == 0)
        within = (gram - means @ level_sums.mT) / divisors / divisors.mT
        eigenvalues, vectors = np.linalg.eigh(within)
        roots = np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))[:, None]
        self._inverse_root = vectors / roots / divisors

        min_values = np.sqrt(min_diagonal.take(factor.indicator_columns, 1))
        values = np.maximum(np.sqrt(weights) / level_scales, min_values)
        means *= (values * np.nan_to_num(level_scales, posinf=0.0))[:, None]
        self._z = np.concatenate([means, vectors * roots * norms], axis=2)
        self._values = np.concatenate([values, np.zeros(eigenvalues.shape)], axis=1)
        self._divisors = self._values + (self._values == 0)
        responses: Array = np.zeros(self._values.shape)
        problems = list(map(IndicatorProblem, self._z, responses, self._values, strict=True))
        self._solver = IndicatorSolver(problems, l1_ratio)

    def _split_columns(self, values: Array) -> tuple[Array, Array]:
        """Return the `values` of the other columns, and those of the indicators, one per row."""
        other_values = values.take(self.factor.other_columns, 1)
        level_values = values.take(self.factor.indicator_columns, 1)
        return other_values, np.concatenate([level_values, np.zeros(other_values.shape)], axis=1)

    def _compute_residuals(self, gradients: Array) -> Array:
        """Return the residuals of the rows, shape (f, m), that give the `gradients`."""
        other_gradients, level_gradients = self._split_columns(gradients)
        residuals: Array = level_gradients / self._divisors
        other_gradients -= np.matvec(self._z, residuals)
        residuals[:, -other_gradients.shape[1] :] = np.vecmat(other_gradients, self._inverse_root)
        return residuals

    def build_null_problem(self, gradients: Array) -> IndicatorProblem:
        """Return the first model's problem, for its `gradients` at a null model."""
        intercept = self._z[0, 0] / np.linalg.norm(self._z[0, 0])
        rows = np.vstack([self._z[0], self._compute_residuals(gradients)[0]])
        rows -= np.outer(rows @ intercept, intercept)
        rows[0] = intercept
        return IndicatorProblem(rows[:-1], rows[-1], self._values[0])

    def _compute_row_values(self, other_values: Array, level_values: Array) -> Array:
        """Return the rows' fitted values, shape (f, m), for a result of `_split_columns`."""
        return np.asarray(np.vecmat(other_values, self._z) + self._values * level_values)

    def compute_squared_norms(self, steps: Array) -> Array:
        """Return d'Hd, shape (f,), for each model's information H and its row d of `steps`."""
        changes = self._compute_row_values(*self._split_columns(steps))
        return np.asarray(np.vecdot(changes, changes))

    def multiply_steps(self, steps: Array) -> Array:
        """Return Hd for each model's information H and its row d of `steps`."""
        changes = self._compute_row_values(*self._split_columns(steps))
        products = np.zeros(steps.shape)
        self._write_columns(products, np.matvec(self._z, changes), self._values * changes)
        return products

    def multiply_level_steps(self, steps: Array) -> Array:
        """Return the part of Hd in the other columns, shape (f, k), that is due to the levels."""
        return np.asarray(np.matvec(self._z, self._values * self._split_columns(steps)[1]))

    def _write_columns(self, out: Array, other_values: Array, level_values: Array) -> None:
        """Write a result of `_split_columns` to its columns of `out`."""
        out[:, self.factor.other_columns] = other_values
        out[:, self.factor.indicator_columns] = level_values[:, : len(self.factor.levels)]

    def update_steps(
        self, steps: Array, coefficients: Array, gradients: Array, penalty: float
    ) -> Array:
        """Improve `steps` in place, to the proximal Newton steps from `coefficients`.

        `gradients` are those at `coefficients`. Return each squared change, as d'Hd, shape (f,).
        """
        other_starts, level_starts = self._split_columns(coefficients)
        other_steps, level_steps = self._split_columns(steps)
        # The intercept is not penalized, so its origin is arbitrary.
        other_starts[:, 0] = 0.0
        responses = self._compute_residuals(gradients)
        responses += self._compute_row_values(other_starts, level_starts)
        other_ends, level_ends = self._solver.solve_for_responses(
            responses, other_starts + other_steps, penalty
        )
        other_ends, level_ends = other_ends - other_starts, level_ends - level_starts
        self._write_columns(steps, other_ends, level_ends)
        changes = self._compute_row_values(other_ends - other_steps, level_ends - level_steps)
        return np.asarray(np.vecdot(changes, changes))

    def solve_steps(
        self, coefficients: Array, gradients: Array, penalty: float, tolerances: Array
    ) -> Array:
        """Return the proximal Newton steps, which are exact and so meet any `tolerances`."""
        steps = np.zeros(coefficients.shape)
        self.update_steps(steps, coefficients, gradients, penalty)
        return steps
