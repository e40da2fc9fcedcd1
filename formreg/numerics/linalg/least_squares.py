"""The least-squares solution, computed from an R factor."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from formreg.numerics.arrays import Array, compute_norms, invert_upper, solve_upper
from formreg.numerics.linalg.r_factor import RFactor
from formreg.numerics.linalg.rank import RankTolerance, eliminate_aliased_columns
from formreg.parallel import limit_blas_threads

# A vector is in a subspace if its residual is within this fraction of the shifted column's size,
# plus the rounding error of the shift (for one row) or of the unshifted column (for all rows).
_SUBSPACE_TOLERANCE = 1e-7
_SHIFT_ROUNDING, _COLUMN_ROUNDING = 1e-14, 1e-13
# Relative rounding error of each term of a residual.
_RESIDUAL_ROUNDING = 4e-16
# Below this square root of the VIF, arithmetic on cross-products keeps ten digits.
_MAX_ROOT_VIF = 300


class LeastSquaresSolution:
    """The regression of column p of `r_factor` on its first p = `len(resolution)` columns.

    *Shifted* coefficients belong to the shifted columns. *Whitened* coordinates are those of an
    orthonormal basis of the column space. See `RankTolerance` for `resolution`.

    Attributes
    ----------
    kept_columns : ndarray, shape (rank,)
        Indices of the columns that are not aliased.
    rotated_r : ndarray
        `r_factor.r`, rotated so that the kept columns are upper triangular.
    kept_r : ndarray, shape (rank, rank)
        The R factor of the kept columns.
    effects : ndarray, shape (rank,)
        Q'y, the estimates in whitened coordinates.
    shifted_coefficients : ndarray, shape (p,)
        The estimates for the shifted columns, with zero for aliased columns.
    """

    def __init__(self, r_factor: RFactor, resolution: Array) -> None:
        self.r_factor = r_factor
        self.resolution = resolution
        self.column_count = p = len(resolution)
        self.rank_tolerance = RankTolerance(r_factor, resolution)
        with limit_blas_threads(p):
            kept, rotated = eliminate_aliased_columns(r_factor.r, np.arange(p), self.rank_tolerance)
            self.kept_columns, self.rotated_r = kept, rotated
            self.rank = rank = len(kept)
            self.kept_r = rotated[:rank, :p] if rank == p else rotated[:rank, kept]
            self.effects = rotated[:rank, p]
            self.shifted_coefficients = self._pad_aliased(solve_upper(self.kept_r, self.effects))

    def _pad_aliased(self, kept_values: Array) -> Array:
        """Expand `kept_values` from rank rows to p rows, with zeros for aliased columns."""
        if self.rank == self.column_count:
            return kept_values
        padded = np.zeros((self.column_count, *kept_values.shape[1:]))
        padded[self.kept_columns] = kept_values
        return padded

    def replace_effects(
        self, effects: Array, response_shift: float, *, keeps_residuals: bool = True
    ) -> LeastSquaresSolution:
        """Return the solution of this design with other `effects`, shape (rank,), and constant.

        Its residuals are those of this solution if `keeps_residuals`, and zero otherwise.
        """
        r, shift = np.triu(self.rotated_r), self.r_factor.shift.copy()
        r[: self.rank, self.column_count], shift[self.column_count] = effects, response_shift
        if not keeps_residuals:
            r[self.rank :, self.column_count] = 0.0
        return LeastSquaresSolution(replace(self.r_factor, r=r, shift=shift), self.resolution)

    @property
    def shift(self) -> Array:
        """The values subtracted from the design columns, shape (p,)."""
        return self.r_factor.shift[: self.column_count]

    @property
    def response_shift(self) -> float:
        """The value subtracted from the response."""
        return float(self.r_factor.shift[self.column_count])

    @cached_property
    def residual_norm(self) -> float:
        """The Euclidean norm of the weighted residuals."""
        return math.hypot(*self.rotated_r[self.rank :, self.column_count].tolist())

    @property
    def rss(self) -> float:
        """The weighted residual sum of squares."""
        return self.residual_norm * self.residual_norm

    @cached_property
    def inverse_r(self) -> Array:
        """The map from whitened coordinates to shifted coefficients, shape (p, rank).

        Rows of aliased columns are zero.
        """
        with limit_blas_threads(self.rank):
            return self._pad_aliased(invert_upper(self.kept_r))

    @cached_property
    def aliased_columns(self) -> Array:
        """The indices of the columns that are linear combinations of earlier ones."""
        return np.flatnonzero(np.bincount(self.kept_columns, minlength=self.column_count) == 0)

    def convert_to_unshifted(self, shifted: Array) -> Array:
        """Return the coefficients of the original columns that are equivalent to `shifted`.

        `shifted` has shape (p,) or (p, k). The response shift is not added.
        """
        unshifted = shifted.copy()
        unshifted[: self.r_factor.constant_count] -= self.shift @ shifted
        return unshifted

    def compute_coefficients(self) -> Array:
        """Return the estimates for the original columns, shape (p,), with NaN if aliased."""
        coefficients = self.convert_to_unshifted(self.shifted_coefficients)
        coefficients[: self.r_factor.constant_count] += self.response_shift
        return self.mask_aliased(coefficients)

    def mask_aliased(self, values: Array) -> Array:
        """Set the rows of `values` for aliased columns to NaN in place, and return `values`."""
        if self.rank < self.column_count:
            values[self.aliased_columns] = np.nan
        return values

    def shift_linear_functions(self, functions: Array) -> tuple[Array, Array]:
        """Return L, shape (k, p), and c, shape (k,), with `functions @ b == L @ shifted_b + c`."""
        constant_weights = functions[:, : self.r_factor.constant_count].sum(axis=1)
        shifted_functions = functions - np.outer(constant_weights, self.shift)
        return shifted_functions, constant_weights * self.response_shift

    @cached_property
    def null_space(self) -> Array:
        """A basis of the null space of the shifted columns, shape (p, p - rank)."""
        aliased = self.aliased_columns
        basis = np.zeros((self.column_count, len(aliased)))
        basis[self.kept_columns] = -solve_upper(self.kept_r, self.rotated_r[: self.rank, aliased])
        basis[aliased, np.arange(len(aliased))] = 1.0
        return basis

    @property
    def _design_norms(self) -> Array:
        """The norms of the shifted design columns, shape (p,)."""
        return self.r_factor.column_norms[: self.column_count]

    def compute_null_tolerance(self, total_weight: float) -> Array:
        """Return the bounds on `abs(row @ null_space)` for an estimable row, shape (p - rank,)."""
        entry_errors = _SUBSPACE_TOLERANCE * self._design_norms / np.sqrt(total_weight)
        entry_errors += _SHIFT_ROUNDING * np.abs(self.shift)
        return np.asarray(entry_errors @ np.abs(self.null_space))

    def is_estimable(self, functions: Array) -> Array:
        """Return a mask of the estimable `functions`, shape (k, p), of the shifted coefficients."""
        if self.rank == self.column_count:
            return np.ones(len(functions), dtype=bool)
        kept, ones = self.kept_columns, self.r_factor.ones_column
        scales = np.abs(functions[:, kept] / self._design_norms[kept]).max(axis=1, initial=0.0)
        weight = float(ones @ ones) or 1.0
        tolerance = np.outer(scales * np.sqrt(weight), self.compute_null_tolerance(weight))
        return np.asarray((np.abs(functions @ self.null_space) <= tolerance).all(axis=1))

    @cached_property
    def is_well_conditioned(self) -> bool:
        """Whether arithmetic on cross-products, which squares the condition number, is accurate."""
        root_vifs = compute_norms(self.inverse_r, axis=1) * self._design_norms
        return bool(root_vifs.max(initial=0.0) < _MAX_ROOT_VIF)

    def spans_columns(self, columns: Array) -> Array:
        """Return a mask of the later `columns` of `r_factor` that lie in the design's span."""
        residual_norms = compute_norms(self.rotated_r[self.rank :, columns])
        tolerance = (
            _SUBSPACE_TOLERANCE * self.r_factor.column_norms[columns]
            + _COLUMN_ROUNDING * self.r_factor.unshifted_norms[columns]
        )
        return np.asarray(residual_norms <= tolerance)

    @property
    def is_perfect(self) -> bool:
        """Whether the residuals are zero up to rounding error."""
        return self.residual_norm <= self.residual_tolerance

    @property
    def residual_tolerance(self) -> float:
        """The residual norm that rounding error alone could produce."""
        p, norms = self.column_count, self.r_factor.unshifted_norms
        return _RESIDUAL_ROUNDING * float(norms[p] + norms[:p] @ np.abs(self.shifted_coefficients))
