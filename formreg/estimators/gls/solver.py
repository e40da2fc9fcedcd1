"""Maximization of the profiled likelihood over the correlation and the variance ratios.

With whitened rows whose R factor is R, -2 log L is m log(2 pi RSS / m) + m + log|V|. For ML, m is
the row count n. For REML, it is n - rank, and 2 log|R of X| is added.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.sample_metadata import RowCounts
from formreg.design.spec import DesignSpec
from formreg.errors import DataError, FitError, format_list
from formreg.estimators.gls.compression import AugmentedRows, factorize_columns
from formreg.estimators.gls.layout import ErrorLayout, ErrorStructure
from formreg.estimators.gls.structures import CorrelationEstimate, Whitened, compress_rows
from formreg.estimators.submodels import (
    ColumnBasisFinder,
    ColumnIndices,
    SubmodelEvaluator,
    SubmodelStatistics,
)
from formreg.limits import MAX_COLUMNS
from formreg.numerics.arrays import Array, invert_upper
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.solvers.quasi_newton import Minimum, minimize_in_box
from formreg.parallel import serial_blas

# The likelihood can have several modes in theta, so the search starts from the best of these
# values, continued to the limit in steps of `_THETA_SPACING`.
_SMALL_THETAS = (0.0, 0.2, 0.5, 0.9, 1.4)
_THETA_SPACING = 1.0
# The search stops once -2 log L is this far above its lowest value.
_MAX_GRID_RISE = 200.0
_CURVATURE_STEP = 1e-3
# The rounding error of -2 log L for each row, and the smallest difference that is meaningful.
_ROUNDING_PER_ROW = 1e-11
_FLAT_TOLERANCE = 1e-6
# The slope of -2 log L in theta at its limit is about 0, or at most -2 if it is unbounded.
_MAX_UNBOUNDED_SLOPE = -0.5
# A stratum's SD may move from its least-squares value by the exponential of this, about 1e7.
_MAX_LOG_SD_CHANGE = 16.0
# A stratum is fitted exactly if its mean square is below this fraction of the overall one.
_MIN_RELATIVE_VARIANCE = 1e-24
# Residuals within this multiple of the rounding bound count as zero.
_ROUNDING_SAFETY_FACTOR = 100


class VarianceParameters(NamedTuple):
    """The `sign` and `theta` of the correlation, and the log SD of each stratum up to a constant.

    `is_at_limit` is True if the likelihood increases up to the limit of the correlation's range.
    """

    sign: int
    theta: float
    log_sds: Array
    is_at_limit: bool = False


class GlsEstimates(NamedTuple):
    """A fit, in which `solution` is least squares on the whitened rows.

    `sd_ratios` is by stratum label. `rss` has the prior weights, but no variance or correlation.
    """

    solution: LeastSquaresSolution
    correlation: CorrelationEstimate | None
    is_at_limit: bool
    sd_ratios: dict[str, float]
    maximized_log_likelihood: float
    rss: float


class GlsProblem(SubmodelEvaluator):
    """The compressed rows of a design, from which any subset of its columns can be fitted."""

    def __init__(
        self, spec: DesignSpec, frame: ModelFrame, row_counts: RowCounts, structure: ErrorStructure
    ) -> None:
        self.spec, self.row_counts = spec, row_counts
        self.layout = ErrorLayout(structure, frame)
        self._check_strata()
        source = AugmentedRows(spec, frame)
        self._shift = source.shift
        with serial_blas:
            self.rows = compress_rows(source, self.layout)
            self._independent = VarianceParameters(1, 0.0, np.zeros(len(self.layout.stratum_sizes)))
            self._least_squares = self._solve_whitened(self._independent)

    def _check_strata(self) -> None:
        """Raise DataError if the variance strata are too many or too small."""
        variable, sizes = self.layout.structure.variance_by, self.layout.stratum_sizes
        if variable is None:
            return
        if len(sizes) > MAX_COLUMNS:
            raise DataError(
                f"variance_by={variable.label!r} has {len(sizes):,} levels, and the limit is "
                f"{MAX_COLUMNS:,}. For a variance that depends on a number, use weights=."
            )
        if (sizes == 1).any():
            raise DataError(
                f"{self.describe_strata(sizes == 1)} has only one row, which cannot determine a "
                "variance. Merge small levels, or use weights= for a numeric variable."
            )

    def describe_strata(self, mask: Array) -> str:
        """Return the option `variance_by` and its levels in `mask`, for an error message."""
        variable, labels = self.layout.structure.variance_by, self.layout.stratum_labels
        assert variable is not None
        levels = format_list(labels[index] for index in np.flatnonzero(mask))
        return f"variance_by={variable.label!r} at {levels}"

    def _solve_whitened(self, parameters: VarianceParameters) -> LeastSquaresSolution:
        """Return least squares on the rows that `parameters` whiten."""
        sign, theta, log_sds, _ = parameters
        r = factorize_columns(self.rows.whiten_rows(sign, theta, np.exp(-log_sds)).rows)
        r_factor = RFactor(r, self._shift, self.spec.constant_column_count)
        return LeastSquaresSolution(r_factor, self.spec.resolution)

    def _create_likelihood(self, columns: ColumnIndices, reml: bool) -> _ProfiledLikelihood:
        """Return the likelihood of the independent ones among `columns`."""
        spec, least_squares = self.spec, self._least_squares
        finder = ColumnBasisFinder(spec, least_squares.r_factor)
        positions, rotated = finder.find_basis(columns)
        rank, row_count = len(positions), self.row_counts.used_count
        residual_norm = math.hypot(*rotated[rank:, -1].tolist())
        rounding = _ROUNDING_SAFETY_FACTOR * least_squares.residual_tolerance
        if rank >= row_count or residual_norm <= rounding:
            raise FitError(
                f"gls cannot estimate a variance: the model fits all {row_count:,} rows exactly "
                f"(rank={rank}). Use fewer terms, or lm."
            )
        r = np.zeros((rank + 1, rank + 1))
        r[:rank], r[rank, rank] = rotated[:rank, [*positions, -1]], residual_norm
        selection = np.eye(len(self._shift))
        selection[: spec.constant_column_count] += self._shift - finder.r_factor.shift
        selected = [*(columns[position] for position in positions), spec.column_count]
        return _ProfiledLikelihood(self, selection[:, selected], r, reml)

    def solve_model(self, reml: bool) -> GlsEstimates:
        """Return the fit of every column."""
        with serial_blas:
            likelihood = self._create_likelihood(range(self.spec.column_count), reml)
            parameters, log_likelihood = likelihood.maximize_likelihood()
            log_sds = parameters.log_sds - parameters.log_sds[self.layout.reference_stratum]
            solution = self._solve_whitened(parameters._replace(log_sds=log_sds))
        correlation = None
        if self.rows.signs:
            correlation = self.rows.compute_correlation(parameters.sign, parameters.theta)
        return GlsEstimates(
            solution,
            correlation,
            parameters.is_at_limit,
            dict(zip(self.layout.stratum_labels, np.exp(log_sds).tolist(), strict=False)),
            log_likelihood,
            self._compute_rss(solution),
        )

    def _compute_rss(self, solution: LeastSquaresSolution) -> float:
        """Return the residual sum of squares of the coefficients of `solution`, unwhitened."""
        r, column_count = self._least_squares.r_factor.r, self.spec.column_count
        residuals = r[:, column_count] - r[:, :column_count] @ solution.shifted_coefficients
        return float(residuals @ residuals)

    def evaluate_models(self, models: Sequence[ColumnIndices]) -> SubmodelStatistics:
        """Fit each of `models` by maximum likelihood, with -2 log L as its deviance."""
        statistics = []
        with serial_blas:
            for columns in models:
                likelihood = self._create_likelihood(columns, reml=False)
                log_likelihood = likelihood.maximize_likelihood()[1]
                statistics.append((likelihood.rank, -2 * log_likelihood, log_likelihood))
        return SubmodelStatistics.stack_rows(statistics)


class _ProfiledLikelihood:
    """-2 log L, up to a constant, of the point (theta, log SD of each stratum).

    `selection` maps the problem's columns to [X y], whose unwhitened R factor is `r`. Working with
    the orthonormal [X y] R⁻¹ keeps collinear columns from adding noise to the objective.
    """

    def __init__(self, problem: GlsProblem, selection: Array, r: Array, reml: bool) -> None:
        self._problem, self.rank = problem, len(r) - 1
        self._rows = problem.rows.transform_columns(selection @ invert_upper(r))
        self._stratum_sizes = problem.layout.stratum_sizes
        self._row_count = problem.row_counts.used_count
        df = self._row_count - self.rank * reml
        self._multiplicities = np.append(np.full(self.rank, float(reml)), df)
        self._constant = self._sum_log_squares(r) - problem.row_counts.sum_log_weights
        self._constant += df * (math.log(2 * math.pi / df) + 1)

    def _sum_log_squares(self, r: Array) -> float:
        """Return the part of -2 log L that depends on the R factor of [X y]."""
        return 2 * float(self._multiplicities @ np.log(np.abs(r.diagonal())))

    def _compute_value(self, sign: int, point: Array) -> tuple[float, Whitened, Array]:
        """Return the objective, the whitened rows and their R factor."""
        whitened = self._rows.whiten_rows(sign, point[0], np.exp(-point[1:]))
        r = factorize_columns(whitened.rows)
        log_determinant = whitened.log_determinant + 2 * float(self._stratum_sizes @ point[1:])
        return self._sum_log_squares(r) + log_determinant, whitened, r

    def _evaluate_objective(self, sign: int, point: Array) -> tuple[float, Array]:
        """Return the objective and its gradient."""
        value, whitened, r = self._compute_value(sign, point)
        inverse_r = invert_upper(r)
        weighted_inverse = inverse_r * (2 * self._multiplicities)
        by_theta, by_sd = whitened.compute_derivatives(
            weighted_inverse @ (inverse_r.T @ whitened.rows)
        )
        return value, np.append(by_theta, by_sd + 2 * self._stratum_sizes)

    def _estimate_initial_log_sds(self) -> Array:
        """Return the log SD of each stratum's least-squares residuals, relative to all rows'."""
        sums = np.bincount(self._rows.strata, np.square(self._rows.rows[-1]))
        variances = sums * (self._row_count / self._stratum_sizes)
        self._check_variances(variances < _MIN_RELATIVE_VARIANCE)
        return np.asarray(np.log(variances) / 2)

    def _check_variances(self, is_zero: Array) -> None:
        """Raise FitError if the variance of any stratum `is_zero`."""
        if is_zero.any():
            raise FitError(
                f"gls estimates a variance of 0 for {self._problem.describe_strata(is_zero)}, "
                "whose rows the model can fit exactly. Merge small levels, or use fewer terms."
            )

    def _find_initial_theta(self, sign: int, log_sds: Array) -> float:
        """Return the best local minimum on a grid, or the limit if the objective only falls."""
        limit = self._rows.max_theta
        thetas = [*_SMALL_THETAS, *np.arange(limit, _SMALL_THETAS[-1] + 0.5, -_THETA_SPACING)[::-1]]
        values = np.empty(0)
        for theta in thetas:
            values = np.append(values, self._compute_value(sign, np.append(theta, log_sds))[0])
            if values[-1] > values.min() + _MAX_GRID_RISE:
                break
        tolerance = _FLAT_TOLERANCE + _ROUNDING_PER_ROW * self._row_count
        if np.ptp(values) < tolerance * len(values):
            raise FitError(
                "gls cannot estimate rho: the likelihood does not depend on it, as when the group "
                "is also a term of the formula. Remove that term, or use correlation=None."
            )
        rising = np.flatnonzero(np.diff(values) > tolerance)
        return float(thetas[values[: rising[-1] + 1].argmin()]) if len(rising) else limit

    def _minimize_objective(self, sign: int, theta: float, log_sds: Array) -> Minimum:
        """Return the minimum near `theta` among the correlations of one `sign`."""
        sizes, evaluate = self._stratum_sizes, partial(self._evaluate_objective, sign)
        start = np.append(theta, log_sds)
        lower, upper = start - _MAX_LOG_SD_CHANGE, start + _MAX_LOG_SD_CHANGE
        lower[0], upper[0] = 0.0, self._rows.max_theta
        # The scale is profiled out, so one SD is fixed.
        fixed_index = 1 + sizes.argmax()
        lower[fixed_index] = upper[fixed_index] = start[fixed_index]
        hessian = np.eye(len(start))
        hessian[1:, 1:] = 4 * (np.diag(sizes) - np.outer(sizes, sizes / self._row_count))
        if self._rows.signs:
            slopes = [
                evaluate(np.append(start[0] + multiple * _CURVATURE_STEP, log_sds))[1][0]
                for multiple in (1, 2)
            ]
            hessian[0, 0] = max(abs(slopes[1] - slopes[0]) / _CURVATURE_STEP, _FLAT_TOLERANCE)
            start[0] = max(start[0], _CURVATURE_STEP)
        tolerance = _ROUNDING_PER_ROW * self._row_count
        return minimize_in_box(evaluate, start, hessian, (lower, upper), tolerance)

    def _is_at_limit(self, sign: int, minimum: Minimum) -> bool:
        """Return whether the objective is as low at the limit of theta as at `minimum`."""
        if minimum.point[0] <= self._rows.max_theta / 2:
            return False
        point = np.append(self._rows.max_theta, minimum.point[1:])
        return self._compute_value(sign, point)[0] < minimum.value + _FLAT_TOLERANCE

    def maximize_likelihood(self) -> tuple[VarianceParameters, float]:
        """Return the best local maximum of the likelihood, and its logarithm.

        A limit of the correlation counts only if there is no interior maximum, because the
        likelihood is often unbounded there, as at the negative limit of one largest group.
        """
        log_sds = self._estimate_initial_log_sds()
        candidates: list[tuple[int, float, int, bool, Minimum]] = []
        for sign in self._rows.signs or (1,):
            theta = self._find_initial_theta(sign, log_sds) if self._rows.signs else 0.0
            if theta == 0 and candidates and candidates[0][0] == 0:
                break
            minimum = self._minimize_objective(sign, theta, log_sds)
            is_at_limit = self._is_at_limit(sign, minimum)
            # At theta = 0 the likelihood continues with the other sign, so that comes last.
            priority = 2 if minimum.point[0] == 0 else int(is_at_limit)
            candidates.append((priority, minimum.value, sign, is_at_limit, minimum))
        _, value, sign, is_at_limit, minimum = min(candidates, key=lambda entry: entry[:2])
        changes = minimum.point[1:] - log_sds
        self._check_variances(changes.max() - changes > _MAX_LOG_SD_CHANGE - 1)
        if is_at_limit and minimum.gradient[0] < _MAX_UNBOUNDED_SLOPE:
            limit = self._rows.compute_correlation(sign, math.inf).value
            raise FitError(
                f"gls did not converge: the likelihood grows without bound as rho approaches "
                f"{limit:.3g}. Remove terms that are constant within a group, or use reml=True, "
                "more groups or another correlation."
            )
        if not minimum.is_converged:
            raise FitError(
                f"gls did not converge with the errors {self._problem.layout.structure}. Use a "
                "simpler correlation or variance_by."
            )
        parameters = VarianceParameters(
            sign, float(minimum.point[0]), minimum.point[1:], is_at_limit
        )
        return parameters, -(value + self._constant) / 2
