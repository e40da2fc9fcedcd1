"""Ridge and principal-components regression, as filters on the spectrum of the columns."""

import numpy as np

from formreg.numerics.arrays import Array, compute_r_factor
from formreg.numerics.linalg.standardization import StandardizedProblem
from formreg.numerics.ties import merge_near_ties

# The Gram matrix resolves eigenvalues only to about 1e-16 of the largest, so it is used only above
# this reciprocal condition number.
_MIN_RECIPROCAL_CONDITION = 1e-7
# Relative to the largest: eigenvalues and singular values that count as zero.
_EIGENVALUE_TOLERANCE, _SINGULAR_VALUE_TOLERANCE = 1e-15, 1e-13
# Relative difference within which two components have equal variance.
_VARIANCE_TIE_TOLERANCE = 1e-8


class SpectralSolver:
    """The principal components of `problem`, with their `variances` in decreasing order.

    `min_penalty` is the smallest ridge penalty that will be used. If the Gram matrix plus that
    penalty is well conditioned, its eigendecomposition is used, and otherwise the slower SVD.
    """

    def __init__(self, problem: StandardizedProblem, min_penalty: float = 0.0) -> None:
        self._column_count = len(problem.z)
        self._used_columns = np.flatnonzero(np.isfinite(problem.scales))
        z, y = problem.z[self._used_columns], problem.y
        is_wide = len(z) > len(y)
        variances, vectors = np.linalg.eigh(np.dot(z.T, z) if is_wide else np.dot(z, z.T))
        if (
            variances.size
            and variances[0] + min_penalty > _MIN_RECIPROCAL_CONDITION * variances[-1]
        ):
            is_kept = variances > _EIGENVALUE_TOLERANCE * variances[-1]
            self.variances, vectors = variances[is_kept][::-1], vectors[:, is_kept][:, ::-1]
            self._loadings = z @ vectors / np.sqrt(self.variances) if is_wide else vectors
            self._response_covariances = z @ y @ self._loadings
            return
        r = compute_r_factor(np.column_stack([z.T, y]))
        left, singular_values, right = np.linalg.svd(r[:, :-1], full_matrices=False)
        is_kept = singular_values > _SINGULAR_VALUE_TOLERANCE * singular_values.max(initial=0.0)
        self.variances, self._loadings = singular_values[is_kept] ** 2, right[is_kept].T
        self._response_covariances = r[:, -1] @ left[:, is_kept] * singular_values[is_kept]

    def _apply_filters(self, filters: Array) -> Array:
        """Return the coefficients, shape (k, p), for k rows of regularised inverse variances."""
        coefficients = np.zeros((len(filters), self._column_count))
        component_coefficients = filters * self._response_covariances
        coefficients[:, self._used_columns] = component_coefficients @ self._loadings.T
        return coefficients

    def solve_ridge(self, penalties: Array) -> Array:
        """Return the ridge coefficients, shape (k, p), at the k `penalties`."""
        return self._apply_filters(1 / np.add.outer(penalties, self.variances))

    def solve_pcr(self, component_counts: Array) -> Array:
        """Return the coefficients, shape (k, p), of regressions on the leading components.

        Components of equal variance have no order, so a count in `component_counts` that splits
        such a group gives each member an equal weight, which is the average over all orders.
        """
        keys = -merge_near_ties(self.variances, _VARIANCE_TIE_TOLERANCE)
        starts, stops = (keys.searchsorted(keys, side) for side in ("left", "right"))
        weights = (np.subtract.outer(component_counts, starts) / (stops - starts)).clip(0, 1)
        return self._apply_filters(weights / self.variances)
