"""Satterthwaite's and Kenward and Roger's degrees of freedom for the fixed effects.

Both measure the sampling variance of the estimated covariance of the effects, which is sigma² I in
whitened coordinates. Its relative error is approximately sqrt(2) times the sum of z_i S_i, for
independent standard normal z_i and symmetric matrices S_i, the *sensitivities*.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.mixed.lmm.derivatives import apply_basis
from formreg.estimators.mixed.lmm.newton import Iterate
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import combine_denominator_df

# Directions with less curvature than this are flat, and are left out of the inverse.
_MIN_CURVATURE = 1e-8
# Degrees of freedom that differ by less than this are equal.
_DF_TOLERANCE = 1e-8
# The moments of Kenward and Roger's F statistic do not exist within this distance of 2 df.
_MIN_DF_DISTANCE = 1e-2


@dataclass(frozen=True, eq=False)
class SatterthwaiteCovariance(Covariance):
    """The model-based covariance, with `sensitivities` of shape (count, rank, rank)."""

    has_variable_df = True

    sensitivities: Array = field(kw_only=True)

    def compute_contrast_df(self, whitened_functions: Array) -> Array:
        """Return the df of the t statistic of each row; NaN for a row of zeros."""
        with np.errstate(divide="ignore", invalid="ignore"):
            rows = whitened_functions / np.abs(whitened_functions).max(1, keepdims=True, initial=0)
            forms = np.einsum("aki,ki->ak", rows @ self.sensitivities, rows)
            return np.asarray(np.square(np.square(rows).sum(axis=1)) / np.square(forms).sum(axis=0))

    def compute_joint_df(self, whitened_functions: Array) -> tuple[float, float]:
        """Return Fai and Cornelius's df, from those of the principal components of the rows."""
        if len(whitened_functions) == 0:
            return math.nan, 1.0
        components = np.linalg.svd(whitened_functions, full_matrices=False)[2]
        dfs = self.compute_contrast_df(components)
        if np.ptp(dfs) < _DF_TOLERANCE:
            return float(dfs.mean()), 1.0
        if dfs.min() <= 2:
            return 2.0, 1.0
        return combine_denominator_df(dfs), 1.0


@dataclass(frozen=True, eq=False)
class KenwardRogerCovariance(SatterthwaiteCovariance):
    """Kenward and Roger's (1997) adjusted covariance, and their scaled F test."""

    def compute_joint_df(self, whitened_functions: Array) -> tuple[float, float]:
        """Return the df and the scale that match the first two moments of the F statistic."""
        count = len(whitened_functions)
        if count <= 1:
            return super().compute_joint_df(whitened_functions)
        basis = np.linalg.qr(whitened_functions.T)[0]
        projected = basis.T @ self.sensitivities @ basis
        a1 = 2 * float(np.square(np.einsum("aii->a", projected)).sum())
        a2 = 2 * float(np.square(projected).sum())
        if math.isclose(a1, count * a2, rel_tol=_DF_TOLERANCE):
            # The F test is exact. The general formulas give 0 / 0 if it has 2 or 4 df.
            return 2 * count / a2, 1.0
        g = ((count + 1) * a1 - (count + 4) * a2) / ((count + 2) * a2)
        b = (a1 + 6 * a2) / (2 * count * (3 * count + 2 * (1 - g)))
        inverse_mean = 1 - a2 / count
        ratio = inverse_mean / (1 - (count - g) * b)
        df = 4 + (count + 2) / (ratio**2 * (1 + g * b) / (1 - (count + 2 - g) * b) - 1)
        return df, 1.0 if abs(df - 2) < _MIN_DF_DISTANCE else df * inverse_mean / (df - 2)


def build_satterthwaite_covariance(optimum: Iterate, sigma: float) -> SatterthwaiteCovariance:
    """Return the covariance whose sensitivities use the observed information."""
    forms = optimum.derivatives.target_forms
    directions = _invert_root(*optimum.spectrum) * optimum.jacobian[:, None]
    sensitivities = _compute_sensitivities(optimum, directions, forms[:, -1, -1])
    return SatterthwaiteCovariance(sigma, math.inf, sensitivities=sensitivities)


def build_kenward_roger_covariance(optimum: Iterate, sigma: float) -> KenwardRogerCovariance:
    """Return the adjusted covariance of a REML fit, from the expected information."""
    derivatives, layout, inverse = optimum.derivatives, optimum.problem.layout, optimum.inverse
    scaling = optimum.entry_units
    directions = _invert_root(*np.linalg.eigh(optimum.scaled_information)) * scaling[:, None]
    expected_forms = derivatives.traces / optimum.problem.count_residual_df(reml=True)
    sensitivities = _compute_sensitivities(optimum, directions, expected_forms)
    rank = optimum.problem.least_squares.rank
    meat = np.eye(rank)
    if rank:
        vectors = [
            apply_basis(grouping, columns[:-1]).swapaxes(0, 1).reshape(1, -1, *columns.shape[1:])
            for grouping, columns in zip(layout.groupings, inverse.target_products, strict=True)
        ]
        products = inverse.compute_inner_products(vectors).reshape((len(scaling), rank) * 2)
        forms = np.tensordot(directions.T, derivatives.target_forms[:, :-1, :-1], 1)
        # Twice the sum of Cov(psi_a, psi_b) (Q_ab - P_a P_b). The terms for sigma² are zero.
        meat += 4 * np.einsum("ab,aibj->ij", directions @ directions.T, products)
        meat -= 4 * (forms @ forms).sum(axis=0)
    return KenwardRogerCovariance(
        sigma,
        math.inf,
        np.linalg.cholesky(meat, upper=True),
        "Kenward and Roger's adjustment",
        sensitivities=sensitivities,
    )


def _invert_root(eigenvalues: Array, eigenvectors: Array) -> Array:
    """Return L, shape (k, rank), such that L L' is the pseudo-inverse of the given matrix."""
    is_positive = eigenvalues > _MIN_CURVATURE
    return np.asarray(eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive]))


def _compute_sensitivities(optimum: Iterate, directions: Array, response_forms: Array) -> Array:
    """Return the sensitivities along `directions` of Psi, shape (k, count), and that of sigma².

    `response_forms`, of shape (k,), is minus the derivative of the profiled log sigma².
    """
    forms = optimum.derivatives.target_forms[:, :-1, :-1]
    identity = np.eye(forms.shape[1])
    profiled = np.einsum(
        "ak,aij->kij", directions, forms - response_forms[:, None, None] * identity
    )
    residual = identity / math.sqrt(optimum.problem.count_residual_df(optimum.reml))
    return np.concatenate([profiled, residual[None]])
