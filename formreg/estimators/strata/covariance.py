"""The covariance of effects that lie in different error strata, and its degrees of freedom."""

import math
from dataclasses import dataclass

import numpy as np

from formreg.estimators.covariance_matrix import Covariance
from formreg.numerics.arrays import Array, compute_norms
from formreg.numerics.distributions import combine_denominator_df

# A smaller share of a contrast's squared norm in one stratum is rounding error.
_NEGLIGIBLE_SHARE = 1e-14


@dataclass(frozen=True, eq=False, kw_only=True)
class StrataCovariance(Covariance):
    """Uncorrelated effects, whose variances are `weights @ mean_squares`.

    `weights` has shape (rank, stratum_count). `mean_squares` is 0 for a stratum whose `stratum_df`
    is 0, and every contrast that involves such a stratum has a NaN variance.
    """

    has_variable_df = True

    weights: Array
    mean_squares: Array
    stratum_df: Array

    @classmethod
    def from_sums_of_squares(cls, weights: Array, rss: Array, df: Array) -> StrataCovariance:
        """Return the covariance for strata with the residual sums of squares `rss` on `df`."""
        mean_squares = rss / np.maximum(df, 1)
        return cls(
            scale=1.0,
            df=int(df.sum()),
            meat_factor=np.diag(np.sqrt(weights @ mean_squares)),
            description="from the residual mean square of each error stratum",
            weights=weights,
            mean_squares=mean_squares,
            stratum_df=df,
        )

    def compute_stratum_loadings(self, whitened: Array) -> Array:
        """Return the multiple of each mean square in the variance of each normalized contrast.

        `whitened` has shape (k, rank), and the result (k, stratum_count).
        """
        norms = compute_norms(whitened, axis=1)
        normalized = whitened / np.where(norms > 0, norms, 1.0)[:, None]
        loadings = np.square(normalized) @ self.weights
        return np.asarray(np.where(np.abs(loadings) > _NEGLIGIBLE_SHARE, loadings, 0.0))

    def _mask_unknown_variances(self, whitened: Array) -> Array:
        """Return a mask of the contrasts that involve a stratum with no residual df."""
        if self.stratum_df.all():
            return np.zeros(len(whitened), dtype=bool)
        loadings = self.compute_stratum_loadings(whitened)
        return np.asarray(loadings[:, self.stratum_df == 0].any(axis=1))

    def compute_standard_errors(self, whitened: Array) -> Array:
        """Return the standard error of each contrast in `whitened`, shape (count, rank)."""
        standard_errors = super().compute_standard_errors(whitened)
        return np.where(self._mask_unknown_variances(whitened), np.nan, standard_errors)

    def compute_matrix(self, whitened: Array) -> Array:
        """Return the covariance matrix of the contrasts in `whitened`, shape (count, rank)."""
        is_unknown = self._mask_unknown_variances(whitened)
        return np.where(is_unknown | is_unknown[:, None], np.nan, super().compute_matrix(whitened))

    def compute_wald_statistic(self, directions: Array | slice, distances: Array) -> float:
        """Return the chi-squared statistic for `distances` along orthonormal `directions`."""
        if isinstance(directions, slice):
            directions = np.eye(len(self.weights))[:, directions]
        if self._mask_unknown_variances(directions.T).any():
            return math.nan
        return super().compute_wald_statistic(directions, distances)

    def compute_contrast_df(self, whitened_functions: Array) -> Array:
        """Return the df of each contrast: its stratum's, or Satterthwaite's across strata."""
        loadings = self.compute_stratum_loadings(whitened_functions)
        variances = loadings * self.mean_squares
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = variances / variances.sum(axis=1, keepdims=True)
            df = 1 / (np.square(shares) / np.maximum(self.stratum_df, 1)).sum(axis=1)
        is_involved = loadings != 0
        df = np.where(is_involved.sum(axis=1) == 1, is_involved @ self.stratum_df, df)
        return np.asarray(np.where(self._mask_unknown_variances(whitened_functions), np.nan, df))

    def compute_joint_df(self, whitened_functions: Array) -> tuple[float, float]:
        """Return the stratum's df or, across strata, Fai and Cornelius's; and a factor of 1."""
        if not len(whitened_functions):
            return self.df, 1.0
        if self._mask_unknown_variances(whitened_functions).any():
            return math.nan, 1.0
        is_involved = self.compute_stratum_loadings(whitened_functions).any(axis=0)
        if is_involved.sum() == 1:
            return int(is_involved @ self.stratum_df), 1.0
        # An orthonormal basis makes the result independent of how the hypothesis is written.
        basis = np.linalg.qr(whitened_functions.T)[0].T
        eigenvectors = np.linalg.eigh(self.compute_matrix(basis))[1]
        return combine_denominator_df(self.compute_contrast_df(eigenvectors.T @ basis)), 1.0
