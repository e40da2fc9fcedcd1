"""Factors F of symmetric matrices F'F and F'JF, where J is a diagonal matrix of signs.

A factor resolves standard deviations down to 1e-16 of the largest. The matrix itself resolves them
only down to 1e-8.
"""

import numpy as np
import scipy
from scipy.linalg import lapack

from formreg.errors import FitError
from formreg.numerics.arrays import Array, compute_norms, compute_r_factor

# Quadratic forms of a Gram matrix with this reciprocal condition number keep about nine digits.
MIN_RECIPROCAL_CONDITION = 1e-7
# An eigenvalue of U'JU, for orthonormal U, is zero below this tolerance plus the rounding error
# times its amplification by small singular values.
_EIGENVALUE_TOLERANCE, _FACTOR_ROUNDING = 1e-12, 2e-15


def try_cholesky(gram: Array, norm: float | None = None) -> Array | None:
    """Return the upper Cholesky factor, or None if `gram` is indefinite or ill-conditioned.

    `norm` is the 1-norm that sets the rounding error of `gram`. The default is its own.
    """
    if not gram.size:
        return gram
    factor, status = lapack.dpotrf(gram)
    if status:
        return None
    rcond = lapack.dpocon(factor, np.linalg.norm(gram, 1) if norm is None else norm)[0]
    return np.asarray(factor) if rcond > MIN_RECIPROCAL_CONDITION else None


def stack_factors(*factors: Array) -> Array:
    """Return the upper triangular R, shape (p, p), with R'R the sum of F'F over `factors`."""
    stacked = compute_r_factor(np.concatenate(factors))
    square = np.zeros((stacked.shape[1], stacked.shape[1]))
    square[: len(stacked)] = stacked
    return square


def reduce_signed_factor(factor: Array, signs: Array, noise_floor: float) -> tuple[Array, Array]:
    """Return a factor with independent rows, and its signs, for the same F'JF.

    `factor` has shape (m, p) and `signs` shape (m,).
    The new signs are those of the nonzero eigenvalues. Singular values of `factor` up to
    `noise_floor`, and eigenvalues that cancel to rounding error, count as zero.
    """
    left, singular_values, right = np.linalg.svd(factor, full_matrices=False)
    rank = np.count_nonzero(singular_values > noise_floor)
    left, singular_values, right = left[:, :rank], singular_values[:rank], right[:rank]
    eigenvalues, eigenvectors = np.linalg.eigh((left.T * signs) @ left)
    amplification = compute_norms(eigenvectors / singular_values[:, None]) * singular_values.max(
        initial=0
    )
    is_nonzero = np.abs(eigenvalues) > _EIGENVALUE_TOLERANCE + _FACTOR_ROUNDING * amplification
    reduced = (eigenvectors * np.sqrt(np.abs(eigenvalues))).T @ (singular_values[:, None] * right)
    return reduced[is_nonzero], np.sign(eigenvalues[is_nonzero])


def clip_negative_eigenvalues(factor: Array, signs: Array, transform: Array) -> Array:
    """Return the P for which T P'P T' is T F'JF T' with its negative eigenvalues set to zero.

    T is `transform`, and the rows of `factor`, shape (m, p), must be independent. P is a
    combination of those rows, so T is never inverted.
    """
    transformed = factor @ transform.T
    transformed /= np.abs(transformed).max()
    # Two QR steps rotate to a graded matrix, largest entries first. The QR algorithm then finds
    # the small eigenpairs to high relative accuracy, whatever the scales of the rows of T.
    orthogonal, triangular, _ = scipy.linalg.qr(transformed, mode="economic", pivoting=True)
    graded = orthogonal @ compute_r_factor(triangular.T).T
    eigenvalues, eigenvectors = scipy.linalg.eigh((graded.T * signs) @ graded, driver="ev")
    is_positive = eigenvalues > 0
    rotation = (graded @ eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive])).T
    if len(rotation) != np.count_nonzero(signs > 0):
        raise FitError(
            "the eigenvalues of the two-way clustered covariance span too many orders of "
            "magnitude to be computed. Rescale the predictors to similar units."
        )
    return np.asarray((rotation * signs) @ factor)
