"""Rank detection: which columns are linear combinations of earlier ones.

A column is aliased if its residual on the earlier columns is within a tolerance. The tolerance is
relative to the column's spread, so units do not matter. It includes the rounding error of every
stored column in the combination, so a distant origin matters only by the digits that it costs.
R's single test, 1e-7 of the uncentred norm, drops timestamps and high powers that float64
represents well.
"""

from functools import cached_property

import numpy as np

from formreg.numerics.arrays import Array, solve_upper, triangularize_columns
from formreg.numerics.linalg.r_factor import RFactor

# Rounding error of a stored column, relative to its unshifted norm.
STORAGE_TOLERANCE = 2e-15
# Rounding error of the factorisation, relative to the shifted norm.
_ARITHMETIC_TOLERANCE = 1e-13
# A column whose residual exceeds this fraction of its unshifted norm needs no further test.
_SCREENING_TOLERANCE = 1e-5


class RankTolerance:
    """Thresholds on the residual norms of the first p columns of `r_factor`.

    `resolution`, shape (p,), is the precision to which each column was recorded, relative to its
    spread. A residual above `screening_thresholds` shows independence without further tests.
    """

    def __init__(self, r_factor: RFactor, resolution: Array) -> None:
        self._r_factor, self._resolution = r_factor, resolution
        unshifted_norms = r_factor.unshifted_norms[: len(resolution)]
        self.screening_thresholds = _SCREENING_TOLERANCE * unshifted_norms

    @cached_property
    def rounding_errors(self) -> Array:
        """The error norm that each column adds to a linear combination, per unit coefficient."""
        errors = (
            STORAGE_TOLERANCE * self._r_factor.unshifted_norms
            + _ARITHMETIC_TOLERANCE * self._r_factor.column_norms
        )
        return np.asarray(errors[: len(self._resolution)])

    @cached_property
    def column_tolerances(self) -> Array:
        """The residual norm that each column's own rounding and resolution can explain."""
        column_norms = self._r_factor.column_norms[: len(self._resolution)]
        return np.asarray(self.rounding_errors + self._resolution * column_norms)


def eliminate_aliased_columns(
    r: Array, columns: Array, tolerance: RankTolerance
) -> tuple[Array, Array]:
    """Find the independent columns among the first `len(columns)` of the triangular matrix `r`.

    `columns` are their indices in `tolerance`. Return the positions in `r` of the independent
    columns, and `r` rotated so that those columns are upper triangular.
    """
    count = len(columns)
    thresholds = tolerance.screening_thresholds[columns]
    needs_test = np.abs(r.diagonal()[:count]) <= thresholds[: len(r)]
    if count <= len(r) and not np.count_nonzero(needs_test):
        return np.arange(count), r
    start = int(np.argmax(needs_test)) if needs_test.any() else len(r)
    r = np.array(r, order="C")
    kept = list(range(start))
    for position in range(start, count):
        rank = len(kept)
        if rank == len(r):
            break
        # Rows below `position` are still zero in this column, so the work stays in a band.
        residual = r[rank : position + 1, position]
        norm = float(np.hypot.reduce(residual, initial=0.0))
        if norm <= thresholds[position] and _is_aliased(
            r, kept, position, norm, columns, tolerance
        ):
            residual[:] = 0.0
            continue
        if np.count_nonzero(residual[1:]):
            _apply_householder_reflection(r[rank : position + 1, position:], norm)
        kept.append(position)
    return np.array(kept, dtype=np.intp), r


def find_independent_columns(
    r: Array, columns: Array, tolerance: RankTolerance, extra_columns: Array
) -> tuple[Array, Array]:
    """Apply `eliminate_aliased_columns` to any `columns` of `r`, in the given order.

    The rotated matrix has `columns` first, then `extra_columns`.
    """
    rotated = triangularize_columns(r, columns, extra_columns)
    return eliminate_aliased_columns(rotated, columns, tolerance)


def _is_aliased(
    r: Array,
    kept: list[int],
    position: int,
    residual_norm: float,
    columns: Array,
    tolerance: RankTolerance,
) -> bool:
    """Return whether rounding explains the `residual_norm` of column `position` on `kept`."""
    column_tolerance = tolerance.column_tolerances[columns[position]]
    if residual_norm <= column_tolerance:
        return True
    coefficients = solve_upper(r[: len(kept), kept], r[: len(kept), position])
    propagated_error = np.abs(coefficients) @ tolerance.rounding_errors[columns[kept]]
    return bool(residual_norm <= column_tolerance + propagated_error)


def _apply_householder_reflection(band: Array, norm: float) -> None:
    """Reflect `band` in place to zero its first column, of norm `norm`, below the first entry."""
    signed_norm = np.copysign(norm, band[0, 0])
    reflector = band[:, 0] / signed_norm
    reflector[0] += 1.0
    band -= np.outer(reflector / reflector[0], reflector @ band)
    band[:, 0] = 0.0
    band[0, 0] = -signed_norm
