"""Hypothesis tests on a fit's residuals: variance, autocorrelation, linearity and normality."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
lazy from scipy.stats import shapiro

from formreg.design.expressions.operands import convert_to_factor
from formreg.estimators.absorbed.partialling import project_columns
from formreg.estimators.covariance.lagged_products import (
    compute_lagged_products,
    is_faster_on_codes,
)
from formreg.estimators.protocols import ScoreRows
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import (
    compute_chi2_p_value,
    compute_f_p_value,
    compute_t_p_value,
)
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.parallel import map_in_threads, split_rows


class ResidualTestResult(NamedTuple):
    """A test statistic and its p-value, which is NaN if the test is undefined for the model."""

    statistic: float
    p_value: float


_UNDEFINED_RESULT = ResidualTestResult(math.nan, math.nan)
# The approximation of the Shapiro-Wilk p-value is valid up to this sample size.
MAX_SHAPIRO_ROWS = 5000
# As in lmtest, the Durbin-Watson p-value is exact below this many rows.
_EXACT_DURBIN_WATSON_ROWS = 100
# The relative precision assumed for a column that is computed from residuals or fitted values.
_AUXILIARY_COLUMN_RESOLUTION = 1e-9
# Squared residuals whose squared coefficient of variation is below this are constant.
_CONSTANT_SQUARES_TOLERANCE = 1e-20
# Fitted values whose relative spread is below this are constant.
_CONSTANT_FIT_TOLERANCE = 1e-13
# Prevents a division by zero if an auxiliary regression fits perfectly.
_VARIANCE_FLOOR = 1e-300
# A quadratic form whose weights are all below this is identically zero.
_ZERO_WEIGHT_TOLERANCE = 1e-12
# The range and step of log(t) in Imhof's integral.
_IMHOF_LOG_RANGE = (-35, 45)
_IMHOF_STEP = 0.02


class ResidualTests:
    """Tests on the residuals of the weighted least-squares problem that a fit solves.

    They therefore account for prior weights and for the working weights of a GLM.
    """

    def __init__(self, rows: ScoreRows) -> None:
        self._rows = rows
        self._fit = rows.result

        def evaluate_block(block: DesignBlock) -> Array:
            residuals, weights = rows.compute_working_values(block)
            if weights is None:
                weights = np.ones_like(residuals)
            return np.array([residuals, weights, rows.evaluate_block(block)])

        residuals, weights, self._linear_predictor = rows.matrix.concatenate_blocks(evaluate_block)
        self._weights = None if (weights == 1).all() else weights
        self._sqrt_weights = np.sqrt(weights)
        # Scaled so that the RSS is 1, and no power of a residual can overflow.
        self._working_residuals = residuals / self._fit.solution.residual_norm
        self._pearson_residuals = self._working_residuals * self._sqrt_weights

    def run_breusch_pagan(self) -> ResidualTestResult:
        """Test for heteroskedasticity by Koenker's form of the Breusch-Pagan test.

        The statistic is n * R² from regressing the squared residuals on the design and a constant.
        """
        squares = self._pearson_residuals**2
        squares -= squares.mean()
        extra_columns = [] if self._fit.spec.constant_column_count else [np.ones_like(squares)]
        solution = self._fit_auxiliary_regression(extra_columns, squares, None)
        total_sum_of_squares = squares @ squares
        df = solution.rank + self._fit.absorbed_rank - 1
        if df < 1 or total_sum_of_squares < _CONSTANT_SQUARES_TOLERANCE / len(squares):
            return _UNDEFINED_RESULT
        statistic = len(squares) * (1 - solution.rss / total_sum_of_squares)
        p_value = compute_chi2_p_value(statistic, df)
        return ResidualTestResult(statistic, float(p_value))

    def run_levene(self) -> ResidualTestResult:
        """Test for unequal variance between the cells of the model's factors.

        This is the one-way F test of the absolute deviations from each cell's median.
        """
        frame = self._rows.frame
        cells = np.zeros(self._fit.nobs, np.intp)
        for key in self._fit.spec.factors:
            factor = convert_to_factor(frame.values[key])
            codes = factor.codes[frame.get_row_indexer()]
            cells = pd.factorize(cells * len(factor.values) + codes)[0]
        counts = np.bincount(cells)
        medians = pd.Series(self._pearson_residuals).groupby(cells).median().to_numpy()
        deviations = np.abs(self._pearson_residuals - medians[cells])
        cell_means = np.bincount(cells, deviations) / counts
        within = float(np.square(deviations - cell_means[cells]).sum())
        between = float(counts @ np.square(cell_means - deviations.mean()))
        df1, df2 = len(counts) - 1, len(cells) - len(counts)
        # The two deviations in a cell of two rows are always equal.
        if df1 < 1 or within < _CONSTANT_SQUARES_TOLERANCE:
            return _UNDEFINED_RESULT
        statistic = between / df1 / (within / df2)
        return ResidualTestResult(statistic, float(compute_f_p_value(statistic, df1, df2)))

    def run_breusch_godfrey(self) -> ResidualTestResult:
        """Test for first-order autocorrelation by the Breusch-Godfrey Lagrange multiplier test."""
        lagged = np.append(0.0, self._pearson_residuals[:-1]) / self._sqrt_weights
        solution = self._fit_auxiliary_regression([lagged], self._working_residuals, self._weights)
        statistic = max(len(lagged) * (1 - solution.rss), 0.0)
        return ResidualTestResult(statistic, float(compute_chi2_p_value(statistic, 1)))

    def run_ramsey_reset(self) -> ResidualTestResult:
        """Test for nonlinearity by an F test of the square and cube of the linear predictor."""
        frame, fitted = self._rows.frame, self._linear_predictor
        if frame.offset is not None:
            fitted = fitted - frame.offset[frame.get_row_indexer()]
        if self._fit.constant_coordinates is not None:
            # Centering leaves the column space unchanged and avoids cancellation.
            fitted = fitted - fitted.mean()
        scale = np.abs(fitted).max()
        if scale <= _CONSTANT_FIT_TOLERANCE * np.abs(self._linear_predictor).max():
            return _UNDEFINED_RESULT
        fitted = fitted / scale
        squares = fitted**2
        solution = self._fit_auxiliary_regression(
            [squares, squares * fitted], self._working_residuals, self._weights
        )
        df1 = solution.rank - self._fit.rank
        df2 = self._fit.nobs - self._fit.absorbed_rank - solution.rank
        if df1 < 1 or df2 < 1:
            return _UNDEFINED_RESULT
        statistic = max(1 - solution.rss, 0.0) / df1 / max(solution.rss / df2, _VARIANCE_FLOOR)
        return ResidualTestResult(statistic, float(compute_f_p_value(statistic, df1, df2)))

    def run_shapiro_wilk(self) -> ResidualTestResult:
        """Test for non-normality, on at most `MAX_SHAPIRO_ROWS` evenly spaced residuals."""
        residuals = self._pearson_residuals
        if len(residuals) > MAX_SHAPIRO_ROWS:
            indices = np.linspace(0, len(residuals) - 1, MAX_SHAPIRO_ROWS).astype(np.intp)
            residuals = residuals[indices]
        if len(residuals) < 3 or np.ptp(residuals) == 0:
            return _UNDEFINED_RESULT
        result = shapiro(residuals / np.ptp(residuals))
        return ResidualTestResult(float(result.statistic), float(result.pvalue))

    def run_durbin_watson(self) -> ResidualTestResult:
        """Test for positive autocorrelation, which is the default alternative in lmtest."""
        statistic = float(np.sum(np.diff(self._pearson_residuals) ** 2))
        if self._fit.nobs < _EXACT_DURBIN_WATSON_ROWS:
            return ResidualTestResult(statistic, self._compute_exact_p_value(statistic))
        return ResidualTestResult(statistic, self._compute_normal_p_value(statistic))

    def _fit_auxiliary_regression(
        self, extra_columns: list[Array], target: Array, weights: Array | None
    ) -> LeastSquaresSolution:
        """Regress `target` on the design, any absorbed effects and `extra_columns` (nobs,)."""

        def write_targets(block: DesignBlock) -> Array | None:
            for output, column in zip(block.target_columns, (*extra_columns, target), strict=True):
                output[:] = column[block.rows]
            return None if weights is None else weights[block.rows]

        fit, target_count = self._fit, len(extra_columns) + 1
        r_factor: RFactor
        if fit.absorbed:
            sample, design = fit.require_sample(), fit.absorbed.design
            r_factor = project_columns(
                fit.spec, sample, design, lambda frame: write_targets, target_count
            )[0]
        else:
            r_factor = self._rows.matrix.compute_r_factor(target_count, write_targets)
        extra_resolution = [_AUXILIARY_COLUMN_RESOLUTION] * len(extra_columns)
        resolution = np.append(self._fit.spec.resolution, extra_resolution)
        return LeastSquaresSolution(r_factor, resolution)

    def _compute_exact_p_value(self, statistic: float) -> float:
        """Compute the lower tail of the Durbin-Watson `statistic` from its eigenvalues."""
        basis = self._compute_basis_rows(0, self._fit.nobs).T
        residual_basis = np.linalg.qr(basis, mode="complete")[0][:, self._fit.rank :]
        eigenvalues = np.linalg.svd(np.diff(residual_basis, axis=0), compute_uv=False) ** 2
        eigenvalues = np.pad(eigenvalues, (0, self._fit.df_resid - len(eigenvalues)))
        return _compute_imhof_probability(eigenvalues - statistic)

    def _compute_normal_p_value(self, statistic: float) -> float:
        """Approximate the lower tail of the Durbin-Watson `statistic` by a normal distribution."""
        nobs, df = self._fit.nobs, self._fit.df_resid
        projected_form, squared_norm = self._compute_difference_products()
        # The traces of MA and its square, where M projects onto the residual space.
        trace = 2 * (nobs - 1) - np.trace(projected_form)
        trace_of_square = 2 * (3 * nobs - 4) - 2 * squared_norm + np.sum(np.square(projected_form))
        variance = 2 * (trace_of_square - trace**2 / df) / (df * (df + 2))
        if variance > 0:
            return float(scipy.special.ndtr((statistic - trace / df) / math.sqrt(variance)))
        return math.nan

    def _compute_basis_rows(self, start: int, stop: int) -> Array:
        """Compute rows `start:stop` of Q, the orthonormal basis of the weighted design.

        The result is transposed, with shape (rank, stop - start).
        """
        block = self._rows.matrix.get_block(slice(start, stop))
        return np.asarray(self._rows.whiten_rows(block) * self._sqrt_weights[start:stop])

    def _compute_difference_products(self) -> tuple[Array, float]:
        """Compute Q'AQ, of shape (rank, rank), and the squared Frobenius norm of AQ.

        A is the matrix of the Durbin-Watson quadratic form: e'Ae = sum(diff(e)**2).
        """
        rows, nobs = self._rows, self._fit.nobs
        if not is_faster_on_codes(rows, 2):
            row_slices = split_rows(nobs, rows.matrix.layout.get_block_row_count(self._fit.rank))
            products, squared_norms = zip(
                *map_in_threads(self._compute_slice_difference_products, row_slices), strict=True
            )
            return np.asarray(sum(products)), sum(squared_norms)
        # A and its square are Toeplitz matrices with these bands, except in their corners.
        form, squared_form = (
            compute_lagged_products(
                rows, lambda block: self._sqrt_weights[block.rows], np.array(band)
            )
            for band in ([2.0, -1.0], [6.0, -4.0, 1.0])
        )
        first_rows = self._compute_basis_rows(0, 2)
        last_rows = self._compute_basis_rows(nobs - 2, nobs)
        end_rows = np.column_stack([first_rows[:, 0], last_rows[:, 1]])
        adjacent_rows = np.column_stack([first_rows[:, 1], last_rows[:, 0]])
        return (
            form - end_rows @ end_rows.T,
            np.trace(squared_form) - np.vdot(end_rows, 4 * end_rows - 2 * adjacent_rows),
        )

    def _compute_slice_difference_products(self, rows: slice) -> tuple[Array, float]:
        """Compute the contribution of `rows` to the results of `_compute_difference_products`."""
        nobs = self._fit.nobs
        basis = self._compute_basis_rows(max(rows.start - 1, 0), min(rows.stop + 1, nobs))
        padding = int(rows.start == 0), int(rows.stop == nobs)
        if any(padding):
            basis = np.pad(basis, ((0, 0), padding), mode="edge")
        differences = np.diff(basis)
        forward = np.ascontiguousarray(differences[:, 1:])
        second_differences = np.diff(differences).ravel()
        return np.dot(forward, forward.T), float(second_differences @ second_differences)


def _compute_imhof_probability(weights: Array) -> float:
    """Compute P(sum(weights * z**2) < 0) for independent standard normal z, by Imhof's integral."""
    if np.abs(weights).max() < _ZERO_WEIGHT_TOLERANCE:
        return math.nan
    # In log(t) the integrand is smooth and decays at both ends, so the trapezoid rule is accurate
    # to rounding error.
    scaled = np.outer(np.exp(np.arange(*_IMHOF_LOG_RANGE, _IMHOF_STEP)), weights)
    angles = np.arctan(scaled).sum(axis=1) / 2
    integrand = np.sin(angles) * np.exp(-np.log1p(scaled**2).sum(axis=1) / 4)
    return float(np.clip(0.5 - _IMHOF_STEP * integrand.sum() / math.pi, 0.0, 1.0))


def run_outlier_test(studentized: Array, df: float) -> tuple[int, ResidualTestResult]:
    """Return the index of the largest absolute `studentized` residual, and its Bonferroni test."""
    if np.isnan(studentized).all():
        return 0, _UNDEFINED_RESULT
    index = int(np.nanargmax(np.abs(studentized)))
    test_count = np.count_nonzero(~np.isnan(studentized))
    p_value = min(float(test_count * compute_t_p_value(studentized[index], df)), 1.0)
    return index, ResidualTestResult(float(studentized[index]), p_value)
