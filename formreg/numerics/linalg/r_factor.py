"""The R factor of [X Y], which is a mergeable sufficient statistic for least squares."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from formreg import limits
from formreg.errors import DataError
from formreg.numerics.arrays import Array, compute_norms, merge_r_factors, triangularize_columns
from formreg.parallel import limit_blas_threads


@dataclass(frozen=True, eq=False)
class RFactor:
    """The upper triangular `r`, shape (m, p), of the QR of p weighted columns minus `shift`.

    Shifting preserves the digits that a distant origin would cancel. It is allowed when the first
    `constant_count` columns sum to one (the intercept, or a factor coded in full), because it then
    changes neither the span of any leading columns nor the triangular shape.
    """

    r: Array
    shift: Array
    constant_count: int

    @cached_property
    def ones_column(self) -> Array:
        """The column of ones in the coordinates of `r`, shape (m,)."""
        return np.asarray(self.r[:, : self.constant_count].sum(axis=1))

    @cached_property
    def column_norms(self) -> Array:
        """The Euclidean norms of the shifted columns, shape (p,)."""
        return compute_norms(self.r)

    @cached_property
    def unshifted_norms(self) -> Array:
        """Upper bounds on the norms of the columns as stored, which scale their rounding errors."""
        ones_norm = math.hypot(*self.ones_column[: self.constant_count].tolist())
        return np.asarray(self.column_norms + np.abs(self.shift) * ones_norm)

    @property
    def total_weight(self) -> float:
        """The sum of the weights. If `constant_count` is 0, the last column must be the ones."""
        ones = self.ones_column if self.constant_count else self.r[:, -1]
        return float(ones @ ones)

    def check_response_scale(self, response_index: int) -> None:
        """Raise DataError if the squared norm of column `response_index` over- or underflows.

        A fit needs only norms, but most statistics that are derived from it square them.
        """
        norm = self.column_norms[response_index]
        if norm and not 1 / limits.MAX_RESPONSE_NORM < norm < limits.MAX_RESPONSE_NORM:
            raise DataError(
                f"the response has a norm of about {norm:.0e}, so its sum of squares is outside "
                "the floating-point range. Change its units."
            )

    def apply_shift(self, shift: Array) -> RFactor:
        """Return the factor of the same columns with `shift` in place of the current shift."""
        r = self.r + np.outer(self.ones_column, self.shift - shift)
        return RFactor(r, shift, self.constant_count)

    def remove_shift(self) -> RFactor:
        """Return the factor of the unshifted columns, with `constant_count` 0."""
        return replace(self.apply_shift(np.zeros(len(self.shift))), constant_count=0)

    def remove_shift_and_append_ones(self) -> RFactor:
        """Return the unshifted factor with the ones column last, for a model with no intercept."""
        if not self.constant_count:
            return self
        r = np.column_stack([self.remove_shift().r, self.ones_column])
        return RFactor(r, np.zeros(r.shape[1]), 0)

    def merge_factor(self, other: RFactor) -> RFactor:
        """Return the factor of the rows of both this factor and `other`."""
        if len(self.r) == 0 or len(other.r) == 0:
            return self if len(self.r) else other
        with limit_blas_threads(len(self.shift)):
            r = merge_r_factors(self.r, other.apply_shift(self.shift).r)
            return RFactor(r, self.shift, self.constant_count)

    def adjust_shift_for_columns(self, columns: Array) -> RFactor:
        """Return this factor, unshifted unless `columns` begins with the constant columns."""
        constant_columns = np.arange(self.constant_count)
        has_constant = np.array_equal(columns[: self.constant_count], constant_columns)
        return self if has_constant else self.remove_shift()

    def select_columns(self, columns: Array) -> RFactor:
        """Return the factor of the columns with the indices `columns`, in that order."""
        source = self.adjust_shift_for_columns(columns)
        with limit_blas_threads(len(columns)):
            r = triangularize_columns(source.r, columns, columns[:0])[: len(columns)]
        return RFactor(r, source.shift[columns], source.constant_count)
