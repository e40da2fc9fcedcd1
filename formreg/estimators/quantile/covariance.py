"""Hendricks and Koenker's sandwich covariance, which is quantreg's `se="nid"`.

The density of each row at its quantile is estimated by a difference quotient, from fits at the
two neighboring quantiles tau - h and tau + h.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from formreg.numerics.arrays import Array, compute_r_factor, solve_cholesky
from formreg.numerics.linalg.block import DesignBlock
lazy from formreg.estimators.quantile.rows import WhitenedRows
lazy from formreg.estimators.quantile.solver import RESIDUAL_TOLERANCE, solve_quantile

# Hall and Sheather's bandwidth is optimal for intervals at one level, which is 95% in quantreg.
_NORMAL_CRITICAL_VALUE = NormalDist().inv_cdf(0.975)
# Two fitted quantiles coincide if they differ by less than this multiple of their rounding error.
_ROUNDING_SAFETY_FACTOR = 100
# The density-weighted design is singular if its singular values have a smaller ratio than this.
_MIN_SINGULAR_VALUE_RATIO = 1e-9


class DensitySandwich(NamedTuple):
    """The covariance `scale`² F'F of the effects, where F is `factor`, of shape (rank, rank).

    `zero_density_count` rows have fitted quantiles that coincide or cross. If the other rows do
    not determine the coefficients, `scale` is NaN and `factor` is None.
    """

    scale: float
    factor: Array | None
    zero_density_count: int


class DeferredSandwich:
    """A `DensitySandwich` that is computed on first use, since it costs two more fits."""

    def __init__(self, source: DensitySandwich | Callable[[], DensitySandwich]) -> None:
        self._source = source

    def get_value(self) -> DensitySandwich:
        """Return the sandwich, and release the rows that it was computed from."""
        source = self._source
        self._source = value = source if isinstance(source, DensitySandwich) else source()
        return value

    def __getstate__(self) -> dict[str, DensitySandwich]:
        return {"_source": self.get_value()}


def compute_bandwidth(quantile: float, row_count: int) -> float:
    """Return Hall and Sheather's bandwidth h, halved until `quantile` ± h is within [0, 1]."""
    normal = NormalDist()
    z = normal.inv_cdf(quantile)
    shape = 1.5 * normal.pdf(z) ** 2 / (2 * z * z + 1)
    bandwidth = math.cbrt(_NORMAL_CRITICAL_VALUE**2 * shape / row_count)
    while bandwidth > min(quantile, 1 - quantile):
        bandwidth /= 2
    return bandwidth


def _factorize_design(rows: WhitenedRows, weights: Array) -> Array:
    """Return the R factor of the whitened design with `weights`, shape (rank, rank)."""

    def write_targets(block: DesignBlock) -> Array:
        return weights[block.rows]

    r = rows.matrix.compute_r_factor(0, write_targets, center_targets=False).r
    padding = np.zeros((rows.rank, rows.rank))
    return compute_r_factor(np.vstack([r @ rows.least_squares.inverse_r, padding]))


def estimate_density_sandwich(
    rows: WhitenedRows, quantile: float, effects: Array
) -> DensitySandwich:
    """Return tau (1 - tau) H⁻¹ J H⁻¹, with H = sum(w f z z') and J = sum(w² z z').

    `effects` are the whitened coefficients at `quantile`.
    """
    if not rows.rank:
        return DensitySandwich(1.0, None, 0)
    bandwidth = compute_bandwidth(quantile, rows.row_count)
    lower = solve_quantile(rows, quantile - bandwidth, effects).coefficients
    upper = solve_quantile(rows, quantile + bandwidth, effects).coefficients
    spacings = rows.multiply_coefficients(upper - lower)
    rounding = RESIDUAL_TOLERANCE * max(map(rows.estimate_magnitude, (lower, upper)))
    is_positive = spacings > _ROUNDING_SAFETY_FACTOR * rounding
    zero_density_count = rows.row_count - int(np.count_nonzero(is_positive))
    # The densities are in units of 2 h / spread, so that their products cannot overflow.
    densities = np.divide(rows.spread, spacings, out=np.zeros(rows.row_count), where=is_positive)
    hessian_r = _factorize_design(rows, rows.weights * densities)
    singular_values = np.linalg.svdvals(hessian_r)
    if not singular_values[-1] > _MIN_SINGULAR_VALUE_RATIO * singular_values[0]:
        return DensitySandwich(math.nan, None, zero_density_count)
    meat_r = np.eye(rows.rank)
    if rows.matrix.frame.weights is not None:
        meat_r = _factorize_design(rows, np.square(rows.weights))
    scale = math.sqrt(quantile * (1 - quantile)) * rows.spread / (2 * bandwidth)
    return DensitySandwich(scale, solve_cholesky(hessian_r, meat_r.T).T, zero_density_count)
