"""The array type, and thin LAPACK wrappers that omit scipy's input validation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

Array = NDArray[Any]

# LAPACK block sizes for a full QR, and for appending a few rows to a triangular matrix.
_QR_BLOCK_SIZE, _UPDATE_BLOCK_SIZE = 32, 8
# The square of a norm outside this range may have underflowed or overflowed.
_MIN_SAFE_NORM, _MAX_SAFE_NORM = 1e-140, 1e140


def compute_r_factor(matrix: Array) -> Array:
    """Return R, shape (min(n, p), p), of the Householder QR of `matrix`, shape (n, p).

    `matrix` may be overwritten.
    """
    row_count = min(matrix.shape)
    if row_count == 0:
        return np.zeros((0, matrix.shape[1]))
    # dgeqrt is recursive, and several times faster than dgeqrf on tall matrices.
    packed = lapack.dgeqrt(min(row_count, _QR_BLOCK_SIZE), matrix, overwrite_a=True)[0]
    r: Array = packed if row_count == len(packed) else packed[:row_count].copy(order="F")
    np.copyto(r[:, :row_count].T, 0.0, where=~np.tri(row_count, dtype=bool))
    return r


def merge_r_factors(first: Array, second: Array) -> Array:
    """Return the R factor of the upper triangular matrix `first` stacked on `second`."""
    column_count = first.shape[1]
    if column_count < 2 * _QR_BLOCK_SIZE or len(first) < column_count:
        return compute_r_factor(np.concatenate([first, second]))
    # dtpqrt skips the zeros, which are four fifths of the work.
    return np.asarray(lapack.dtpqrt(len(second), _QR_BLOCK_SIZE, first, second)[0])


def triangularize_columns(r: Array, columns: Array, extra_columns: Array) -> Array:
    """Return Q' r[:, [*columns, *extra_columns]], for a Q that makes `columns` upper triangular.

    `r` is upper triangular. Trailing rows of zeros may be omitted from the result.
    """
    count, selected = len(columns), r[:, np.concatenate([columns, extra_columns])]
    if count == 0:
        return selected
    if columns[-1] < len(r) and not np.count_nonzero(columns[1:] <= columns[:-1]):
        return _triangularize_sorted_columns(selected, columns)
    reflector_count = min(count, len(selected))
    if len(extra_columns) <= 1 or reflector_count < _QR_BLOCK_SIZE // 2:
        return compute_r_factor(selected)
    packed, reflectors, _ = lapack.dgeqrt(min(reflector_count, _QR_BLOCK_SIZE), selected[:, :count])
    rotated = lapack.dgemqrt(
        packed[:, :reflector_count], reflectors, selected[:, count:], trans="T"
    )[0]
    return np.concatenate([np.triu(packed), rotated], axis=1)


def _triangularize_sorted_columns(selected: Array, columns: Array) -> Array:
    """Triangularize in place the leading columns of `selected`, the increasing `columns` of an R.

    The rows with the indices `columns` are already triangular, so this is a QR update that
    appends the skipped rows to them.
    """
    count, stop = len(columns), int(columns[-1]) + 1
    if count == stop:
        return selected
    is_skipped = np.ones(stop, dtype=bool)
    is_skipped[columns] = False
    start = int(is_skipped.argmax())
    # Rows are taken from the transpose, so that the results are in Fortran order.
    trailing = selected.T[start:]
    triangular = trailing.take(columns[start:], 1).T
    skipped = trailing.take(is_skipped.nonzero()[0], 1).T
    size = count - start
    selected[start:count, start:count], packed, reflectors, _ = lapack.dtpqrt(
        0, min(size, _UPDATE_BLOCK_SIZE), triangular[:, :size], skipped[:, :size], overwrite_a=1
    )
    selected[count:stop, start:count] = 0.0
    if selected.shape[1] > count:
        selected[start:count, count:], selected[count:stop, count:], _ = lapack.dtpmqrt(
            0, packed, reflectors, triangular[:, size:], skipped[:, size:], trans="T"
        )
    return selected


def invert_upper(r: Array) -> Array:
    """Return the inverse of the upper triangular matrix `r`, shape (p, p)."""
    inverse: Array = lapack.dtrtri(r)[0] if r.size else r
    return inverse


def solve_upper(r: Array, rhs: Array, transposed: bool = False) -> Array:
    """Solve R x = `rhs`, or R'x = `rhs` if `transposed`. `rhs` has shape (p,) or (p, k)."""
    if rhs.size == 0:
        return np.zeros(rhs.shape)
    solution: Array = lapack.dtrtrs(r, rhs, trans=int(transposed))[0]
    return solution


def solve_cholesky(r: Array, rhs: Array) -> Array:
    """Solve R'R x = `rhs` for the upper Cholesky factor `r`.

    For one right-hand side this takes a third of the time of LAPACK's dpotrs.
    """
    return solve_upper(r, solve_upper(r, rhs, transposed=True))


def compute_norms(matrix: Array, axis: int = 0) -> Array:
    """Return the Euclidean norms of the 2-D `matrix` along `axis`, without over- or underflow."""
    norms: Array = np.sqrt(np.einsum("ij,ij->i" if axis else "ij,ij->j", matrix, matrix))
    if norms.size and not _MIN_SAFE_NORM < norms.min() <= norms.max() < _MAX_SAFE_NORM:
        is_extreme = ~((norms > _MIN_SAFE_NORM) & (norms < _MAX_SAFE_NORM))
        extreme = matrix.compress(is_extreme, 1 - axis)
        norms[is_extreme] = np.hypot.reduce(extreme, axis, initial=0.0)
    return norms
