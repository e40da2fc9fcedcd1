"""The inverse of each stage of a factorization, taken alone.

Write A for a stage's Z'V⁻¹Z before its elimination. Then its *conditional covariance* is
M = Lambda (I + Lambda A Lambda)⁻¹ Lambda, its *complement* is N = I - M A, and its *information* is
D = A N.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from formreg.estimators.mixed.lmm.batched import invert_penalized_factor
from formreg.estimators.mixed.lmm.factorization import ChainStage, CrossedStage
from formreg.numerics.arrays import Array, invert_upper, solve_upper

# Where an effect's variance times its entry of A is below this, dividing by the variance loses
# more digits than subtracting from A does.
_MIN_DIVISOR_RATIO = 1e-4


class ChainInverse:
    """D, N and a square root of M for one grouping of the chain, as batches of shape (q, q, m)."""

    def __init__(self, stage: ChainStage) -> None:
        self._stage = stage
        self.variances = np.square(stage.scales)[:, None]
        self.information = stage.products[: len(stage.scales)]

    @cached_property
    def complement(self) -> Array:
        """The matrix N."""
        return np.asarray(
            np.eye(len(self.variances))[:, :, None] - self.variances * self.information
        )

    @cached_property
    def covariance_root(self) -> Array:
        """A matrix L with L L' = M."""
        scales = self._stage.scales[:, None]
        inverse, _ = invert_penalized_factor(self._stage.rows * scales[:, None])
        return np.asarray(inverse * scales)


class CrossedInverse:
    """M, N and D for the c crossed effects, each of shape (c, c).

    Attributes
    ----------
    target_modes : ndarray, shape (c, t)
        The conditional modes that each target would have as a response.
    target_products : ndarray, shape (c, t)
        Z'V⁻¹ times the targets.
    small_indices : ndarray
        The effects whose variance is too small to divide by.
    inverse_variances : ndarray, shape (c,)
        Zero at `small_indices`. The other columns of N are those of M times these.
    """

    def __init__(self, stage: CrossedStage) -> None:
        scales, size = stage.scales, len(stage.scales)
        self._scales, self._r = scales, np.asfortranarray(stage.r[:size, :size])
        variances = np.square(scales)
        is_small = variances * stage.gram.diagonal()[:size] < _MIN_DIVISOR_RATIO
        self.small_indices = small = np.flatnonzero(is_small)
        self.inverse_variances = 1 / np.where(is_small, np.inf, variances)
        small_rows = stage.gram[small, :size]
        self.target_modes = scales[:, None] * solve_upper(self._r, stage.r[:size, size:])
        self.target_products = self.inverse_variances[:, None] * self.target_modes
        self.target_products[small] = stage.gram[small, size:] - small_rows @ self.target_modes
        triangle = lapack.dpotri(self._r)[0].T
        self.covariance = triangle + triangle.T
        np.fill_diagonal(self.covariance, triangle.diagonal())
        self.covariance *= scales
        self.covariance *= scales[:, None]
        self.complement = self.covariance * self.inverse_variances
        self.complement[:, small] = self.covariance @ -small_rows.T
        self.complement[small, small] += 1.0
        self.information = self.complement * -self.inverse_variances[:, None]
        self.information[np.diag_indices(size)] += self.inverse_variances
        self.information[small] = small_rows @ self.complement

    @cached_property
    def covariance_root(self) -> Array:
        """A matrix L with L L' = M."""
        return np.asarray(self._scales[:, None] * invert_upper(self._r))
