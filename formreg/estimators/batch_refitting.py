"""Least-squares and GLM fits to many bootstrap samples at once.

Each fit is a correction to the original one, in whitened coordinates. There, a sample's
information matrix is near the identity, so normal equations lose no accuracy however
ill-conditioned the design is.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
lazy from scipy import sparse

from formreg.data.values import MatrixColumn
from formreg.design.frame import VariableValue
from formreg.estimators.protocols import SupportsScores
from formreg.numerics.arrays import Array
from formreg.parallel import split_rows

# The most cells of the whitened design, and of the stored products of its columns.
_MAX_DESIGN_CELL_COUNT = 30_000_000
_MAX_PRODUCT_CELL_COUNT = 30_000_000
# Cells per block when summing the products by cluster, and when a block must stay in the cache.
_BLOCK_CELL_COUNT, _CACHED_CELL_COUNT = 1_000_000, 50_000
# With more columns than this stored as factor codes, a fit on the codes is faster.
_MAX_CODED_COLUMN_COUNT = 100
# Added to the diagonal, so that an exactly singular information matrix raises no error.
_RIDGE = 1e-14
# A sample whose inverse information magnifies a vector by more than this may have lost rank.
_MAX_MAGNIFICATION = 1e4
_MAX_ITERATION_COUNT = 30
# The largest last step of a converged fit, in standard errors, by whether convergence is quadratic.
_STEP_TOLERANCE_BY_CANONICAL = {True: 1e-5, False: 1e-9}


def can_refit_in_batches(result: SupportsScores) -> bool:
    """Return whether the design of `result` is its whole model, and suits dense arithmetic."""
    spec = result.spec
    if spec.formula.absorbed_terms or spec.formula.instrument_terms or not result.rank:
        return False
    coded_count = spec.column_count - len(spec.column_layout.coded_storage.dense_columns)
    is_small = result.nobs * result.rank <= _MAX_DESIGN_CELL_COUNT
    return is_small and coded_count <= _MAX_CODED_COLUMN_COUNT


class WeightedCrossProducts:
    """The matrices A diag(w) A' for many w, where A is `columns`, of shape (k, row_count).

    With `unit_codes`, w has one weight for each cluster of rows.
    """

    def __init__(self, columns: Array, unit_codes: Array | None = None) -> None:
        self._columns = columns
        self._unit_codes = unit_codes
        first, second = np.triu_indices(len(columns))
        self._pair_indices = np.empty((len(columns), len(columns)), np.intp)
        self._pair_indices[first, second] = self._pair_indices[second, first] = range(len(first))
        unit_count = columns.shape[1] if unit_codes is None else int(unit_codes.max()) + 1
        self._products: Array | None = None
        if len(first) * unit_count > _MAX_PRODUCT_CELL_COUNT:
            return
        if unit_codes is None:
            self._products = self._multiply_pairs(slice(None))
            return
        self._products = np.zeros((len(first), unit_count))
        for rows in split_rows(len(unit_codes), _BLOCK_CELL_COUNT // len(first) + 1):
            units, codes = np.unique(unit_codes[rows], return_inverse=True)
            indicators = sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))
            self._products[:, units] += self._multiply_pairs(rows) @ indicators

    def _multiply_pairs(self, rows: slice) -> Array:
        """Return the product of each pair of columns in `rows`: shape (k (k + 1) / 2, rows)."""
        columns = self._columns[:, rows]
        return np.concatenate([column * columns[index:] for index, column in enumerate(columns)])

    def compute_matrices(self, weights: Array) -> Array:
        """Return the matrix for each row of `weights`: shape (len(weights), k, k)."""
        if self._products is not None:
            return np.asarray((weights @ self._products.T)[:, self._pair_indices])
        if self._unit_codes is not None:
            weights = weights[:, self._unit_codes]
        column_count, row_count = self._columns.shape
        matrices = np.zeros((len(weights), column_count, column_count))
        block_size = max(_CACHED_CELL_COUNT // column_count, 2 * column_count)
        for rows in split_rows(row_count, block_size):
            for matrix, root_weights in zip(matrices, np.sqrt(weights[:, rows]), strict=True):
                scaled = self._columns[:, rows] * root_weights
                matrix += scaled @ scaled.T
        return matrices


class _WhitenedRefitter:
    """The rows of `result` in whitened coordinates. See `FitResult.create_batch_refitter`."""

    def __init__(self, result: SupportsScores, unit_codes: Array | None) -> None:
        self._result = result
        self._unit_codes = unit_codes
        rows = result.bind_rows_in_memory("bootstrap")
        self._design = np.ascontiguousarray(rows.matrix.concatenate_blocks(rows.whiten_rows))
        self._observations = result.get_observations(rows.frame)
        self._used_rows = rows.frame.get_row_indexer()
        weights = self._observations.weights
        self._weights = np.ones(result.nobs) if weights is None else weights[self._used_rows]
        # A generic vector, which is orthogonal to no null vector of a singular matrix.
        self._probe = np.random.default_rng(0).standard_normal(result.rank)

    def _solve_normal_equations(self, information: Array, scores: Array) -> Array:
        """Return each sample's step, shape (samples, rank); NaN if it is nearly singular."""
        right_sides = np.stack(np.broadcast_arrays(scores, self._probe), axis=-1)
        try:
            solutions = np.linalg.solve(information + _RIDGE * np.eye(scores.shape[1]), right_sides)
        except np.linalg.LinAlgError:
            return np.full(scores.shape, np.nan)
        is_regular = np.abs(solutions[..., 1]).max(axis=1) < _MAX_MAGNIFICATION
        return np.where(is_regular[:, None], solutions[..., 0], np.nan)

    def _convert_corrections(self, corrections: Array) -> Array:
        """Return the coefficients that result from whitened `corrections`: (samples, rank)."""
        result = self._result
        return np.asarray(result.coefficients + corrections @ result.whitened_coefficients.T)


class LeastSquaresRefitter(_WhitenedRefitter):
    """Solves each sample's normal equations, which are sums of the rows' stored products."""

    @cached_property
    def _cross_products(self) -> WeightedCrossProducts:
        """The cross-products of the weighted design and residuals."""
        columns = np.vstack([self._design, self._result.compute_residuals("response")])
        # Residuals of unit norm cannot overflow.
        columns[-1] /= self._residual_scale
        return WeightedCrossProducts(columns * np.sqrt(self._weights), self._unit_codes)

    @property
    def _residual_scale(self) -> float:
        """The norm of the weighted residuals, or 1 if that is 0."""
        return self._result.solution.residual_norm or 1.0

    @cached_property
    def _projection(self) -> tuple[Array, Array]:
        """The fitted values, and the map from their changes to corrections: shape (rows, rank)."""
        return self._result.compute_fitted_values(), (self._design * self._weights).T

    def fit_counts(self, counts: Array) -> Array:
        """Fit the samples that repeat each unit `counts` times: shape (sample_count, units)."""
        matrices = self._cross_products.compute_matrices(counts)
        steps = self._solve_normal_equations(matrices[:, :-1, :-1], matrices[:, :-1, -1])
        return self._convert_corrections(steps * self._residual_scale)

    def fit_responses(self, responses: Array | Sequence[VariableValue]) -> Array:
        """Fit each of `responses`."""
        fitted_values, projection = self._projection
        return self._convert_corrections((np.asarray(responses) - fitted_values) @ projection)


class GlmRefitter(_WhitenedRefitter):
    """Runs Fisher scoring on all samples at once, from the original estimates.

    A sample that does not converge, as under separation, is left to the general solver.
    """

    def __init__(self, result: SupportsScores, unit_codes: Array | None) -> None:
        super().__init__(result, unit_codes)
        self._link_values = result.compute_link_values()
        self._cross_products = WeightedCrossProducts(self._design)

    def fit_counts(self, counts: Array) -> Array:
        """Fit the samples that repeat each unit `counts` times: shape (sample_count, units)."""
        if self._unit_codes is not None:
            counts = counts[:, self._unit_codes]
        y = np.broadcast_to(self._observations.y[self._used_rows], counts.shape)
        return self._maximize_likelihoods(y, counts * self._weights)

    def fit_responses(self, responses: Array | Sequence[VariableValue]) -> Array:
        """Fit each of `responses`."""
        y = np.array(
            [
                value.columns[0] / value.columns.sum(axis=0)
                if isinstance(value, MatrixColumn)
                else value
                for value in responses
            ]
        )
        return self._maximize_likelihoods(y, np.broadcast_to(self._weights, y.shape))

    @np.errstate(all="ignore")
    def _maximize_likelihoods(self, y: Array, weights: Array) -> Array:
        """Return the coefficients for each row of `y` and prior `weights`: (samples, rows)."""
        response, design = self._result.response, self._design
        tolerance = _STEP_TOLERANCE_BY_CANONICAL[response.is_canonical] * self._result.scale
        corrections = np.zeros((len(y), len(design)))
        is_converged = np.zeros(len(y), dtype=bool)
        active = np.arange(len(y))
        min_mean, max_mean = response.family.mean_bounds
        for _ in range(_MAX_ITERATION_COUNT):
            link_values = corrections[active] @ design + self._link_values
            mean = response.link.compute_mean(link_values)
            residuals, working_weights = response.compute_working_values(y, link_values, mean)
            working_weights = working_weights * weights
            information = self._cross_products.compute_matrices(working_weights)
            residuals *= working_weights
            steps = self._solve_normal_equations(information, residuals @ design.T)
            corrections[active] += steps
            step_sizes = np.abs(steps).max(axis=1)
            if not response.is_canonical:
                step_sizes[(mean.min(axis=1) < min_mean) | (mean.max(axis=1) > max_mean)] = np.nan
            is_converged[active] = step_sizes <= tolerance
            if not (is_active := step_sizes > tolerance).all():
                active, y, weights = active[is_active], y[is_active], weights[is_active]
            if not len(active):
                break
        return self._convert_corrections(np.where(is_converged[:, None], corrections, np.nan))
