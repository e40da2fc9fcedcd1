"""A least-squares problem with centred and scaled columns, for regularised regression."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import blas

from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.rank import STORAGE_TOLERANCE
from formreg.numerics.ties import merge_near_ties

# A standard deviation below this fraction of the shifted mean is rounding error from centring.
_CENTERING_TOLERANCE = 1e-11
# Relative differences within which columns have equal hashes, and are duplicates.
_HASH_TOLERANCE, _DUPLICATE_TOLERANCE = 1e-7, 1e-8


class StandardizedProblem:
    """Stacked R factors, standardised so that |y - z'b|² is RSS / `total_weight`.

    The factors `parts` share a shift, and have the response after `column_count` design columns.
    `z` has shape (column_count, m) and `y` shape (m,), where m is the factors' total row count.
    `scales` is True for unit variance, False for no scaling, or an array of divisors. With an
    `intercept`, constant columns get an infinite scale, so their rows of `z` are zero.
    """

    def __init__(
        self,
        parts: Sequence[RFactor],
        column_count: int,
        intercept: bool,
        scales: bool | Array,
        total_weight: float | None = None,
    ) -> None:
        self._has_intercept = intercept
        ones = np.concatenate(
            [
                part.ones_column if part.constant_count else part.r[:, column_count + 1]
                for part in parts
            ]
        )
        weight = float(ones @ ones)
        # Fortran order makes each row of `z` contiguous.
        stacked = np.empty((len(ones), column_count + 1), order="F")
        np.concatenate([part.r[:, : column_count + 1] for part in parts], out=stacked)
        self._means = ones @ stacked / weight
        stacked = blas.dger(-1.0, ones, self._means, a=stacked, overwrite_a=True)
        root_weight = math.sqrt(total_weight or weight)
        if isinstance(scales, bool):
            standard_deviations = compute_norms(stacked[:, :column_count]) / root_weight
            noise = _CENTERING_TOLERANCE * np.abs(self._means[:-1])
            noise += STORAGE_TOLERANCE * np.abs(parts[0].shift[:column_count])
            divisors = standard_deviations if scales else np.ones(column_count)
            scales = np.where(standard_deviations > noise, divisors, np.inf if intercept else 1.0)
        if not intercept:
            stacked = blas.dger(1.0, ones, self._means, a=stacked, overwrite_a=True)
        self.scales = scales
        stacked *= np.append(1 / scales, 1.0) / root_weight
        self.z, self.y = stacked.T[:-1], stacked.T[-1]

    def drop_duplicate_columns(self) -> None:
        """Zero each column that equals an earlier one up to sign, and make its scale infinite."""
        projections = self.z @ np.cos(np.arange(len(self.y)) ** 2.0)
        hashes = merge_near_ties(np.abs(projections), _HASH_TOLERANCE)
        order = hashes.argsort(kind="stable")
        first_indices = order[hashes[order].searchsorted(hashes)]
        for index in (first_indices != np.arange(len(hashes))).nonzero()[0].tolist():
            column, first = self.z[index], self.z[first_indices[index]]
            difference = min(np.abs(column - first).max(), np.abs(column + first).max())
            if difference <= _DUPLICATE_TOLERANCE * np.abs(column).max():
                column[:], self.scales[index] = 0.0, np.inf

    def unscale_coefficients(self, coefficients: Array) -> Array:
        """Convert `coefficients` of `z`, shape (..., p), to those of the factors' columns."""
        unscaled: Array = coefficients / self.scales
        if self._has_intercept:
            unscaled[..., 0] = self._means[-1] - unscaled[..., 1:] @ self._means[1:-1]
        return unscaled

    def compute_max_gradient(self) -> float:
        """Return the smallest L1 penalty at which every coefficient is zero."""
        return float(np.abs(self.z @ self.y).max(initial=0.0))

    def compute_variances(self) -> Array:
        """Return the mean square of each standardised column, shape (p,)."""
        return np.asarray(np.einsum("ij,ij->i", self.z, self.z))
