"""The distribution of max |T|, where T = Z / s for a normal vector Z and an estimated scale s.

P(max |T| > t) is the mean of P(max |Z| > t s) over s. The normal tail does not depend on the
degrees of freedom, so it is tabulated once and serves every statistic of a family.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy
from numpy.polynomial import Chebyshev, chebyshev

from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_t_critical_value, compute_t_p_value

# Returns P(max |Z| > limit) for each of an array of limits.
type NormalTail = Callable[[Array], Array]

# Above this limit, where the tail is below 1e-43, its ratio to one variable's is held constant.
MAX_LIMIT = 14.0
# Piecewise polynomials interpolate the log of that ratio to about 1e-10. The panels have equal
# widths in the square root of the limit, because high correlations give it fine structure near 0.
_PANEL_COUNT, _PANEL_NODE_COUNT = 32, 12
# The integral over log(s) omits this probability in each tail.
_SCALE_TAIL_PROBABILITY = 1e-20
# The trapezoid step in log(s): an absolute bound, and a bound in standard deviations of log(s).
_MAX_LOG_SCALE_STEP, _MAX_STANDARDIZED_STEP = 0.04, 0.6
# Above this, s differs from 1 by too little to change a p-value.
_MAX_FINITE_DF = 1e15
# Statistics integrated at once, so that the work arrays stay in the cache.
_BLOCK_SIZE = 256
# With more statistics than this on one df, interpolating their p-values is faster.
_MIN_INTERPOLATED_COUNT = 1000
# With more distinct df than this, critical values are interpolated in log(df) at this degree.
_CRITICAL_VALUE_DEGREE = 32
# Widens the bracket of a critical value, which can lie on either end of it.
_BRACKET_MARGIN = 1.01


class _PanelInterpolant:
    """A piecewise polynomial through `function` up to `MAX_LIMIT`, and a constant beyond it."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        nodes = chebyshev.chebpts1(_PANEL_NODE_COUNT)
        positions = np.add.outer((nodes + 1) / 2, np.arange(_PANEL_COUNT))
        values = function(MAX_LIMIT * np.square(positions.ravel() / _PANEL_COUNT))
        # Shape (powers in descending order, panels).
        self._coefficients = np.linalg.solve(np.vander(nodes), values.reshape(positions.shape))

    def evaluate_points(self, points: Array) -> Array:
        """Return the interpolated values at the nonnegative `points`, of any shape."""
        positions = np.sqrt(points / MAX_LIMIT) * _PANEL_COUNT
        positions = np.minimum(positions, np.nextafter(_PANEL_COUNT, 0))
        panels = positions.astype(np.intp)
        coordinates = 2 * (positions - panels) - 1
        values: Array = self._coefficients[0].take(panels)
        for coefficients in self._coefficients[1:]:
            values *= coordinates
            values += coefficients.take(panels)
        return values


class MaximumT:
    """The distribution of the largest of `test_count` absolute t statistics.

    `compute_normal_tail` gives its upper tail for infinite degrees of freedom, with an absolute
    error of about `integration_error`, which is 0 for a quadrature rule.
    """

    def __init__(
        self, compute_normal_tail: NormalTail, test_count: int, integration_error: float = 0.0
    ) -> None:
        self._test_count = test_count
        self.integration_error = integration_error
        self._log_ratio = _PanelInterpolant(
            lambda limits: np.log(compute_normal_tail(limits) / compute_t_p_value(limits, math.inf))
        )

    def compute_p_values(self, statistics: Array, df: Array) -> Array:
        """Return P(max |T| > |statistic|) for each of `statistics`, on its own positive `df`."""
        statistics = np.abs(statistics)
        p_values = np.zeros(len(statistics))
        is_finite, is_normal = np.isfinite(statistics), df > _MAX_FINITE_DF
        p_values[is_finite & is_normal] = self._interpolate_tail(statistics[is_finite & is_normal])
        rows = np.flatnonzero(is_finite & ~is_normal)
        if len(rows) > _MIN_INTERPOLATED_COUNT and np.ptp(df[rows]) == 0:
            shared_df = np.full(_PANEL_COUNT * _PANEL_NODE_COUNT, df[rows[0]])
            log_p_value = _PanelInterpolant(
                lambda points: np.log(self._integrate_over_scale(points, shared_df))
            )
            p_values[rows] = np.exp(log_p_value.evaluate_points(statistics[rows]))
            rows = rows[statistics[rows] > MAX_LIMIT]
        # Similar df need similar numbers of nodes.
        rows = rows[np.argsort(df[rows])]
        for start in range(0, len(rows), _BLOCK_SIZE):
            block = rows[start : start + _BLOCK_SIZE]
            p_values[block] = self._integrate_over_scale(statistics[block], df[block])
        return np.minimum(p_values, 1.0)

    def compute_critical_values(self, level: float, df: Array) -> Array:
        """Return the `level` quantile of max |T| for each of the positive `df`."""

        def solve_log_quantiles(log_df: Array) -> Array:
            return np.log([self._solve_quantile(level, value) for value in np.exp(log_df)])

        log_df, inverse = np.unique(np.log(df), return_inverse=True)
        if len(log_df) <= _CRITICAL_VALUE_DEGREE:
            return np.asarray(np.exp(solve_log_quantiles(log_df))[inverse])
        finite, infinite = log_df[np.isfinite(log_df)], log_df[np.isinf(log_df)]
        # The margin keeps the domain from collapsing if the df differ only by rounding.
        domain = [finite[0], finite[-1] + math.log(_BRACKET_MARGIN)]
        interpolant = Chebyshev.interpolate(solve_log_quantiles, _CRITICAL_VALUE_DEGREE, domain)
        log_quantiles = np.append(interpolant(finite), solve_log_quantiles(infinite))
        return np.asarray(np.exp(log_quantiles)[inverse])

    def _solve_quantile(self, level: float, df: float) -> float:
        """Return the `level` quantile, which the unadjusted and Bonferroni quantiles bracket."""

        def compute_log_excess(statistic: float) -> float:
            p_values = self.compute_p_values(np.array([statistic]), np.array([df]))
            return math.log(p_values[0] / (1 - level))

        lower = compute_t_critical_value(level, df) / _BRACKET_MARGIN
        upper = compute_t_critical_value(1 - (1 - level) / self._test_count, df) * _BRACKET_MARGIN
        return float(scipy.optimize.brentq(compute_log_excess, lower, upper))

    def _interpolate_tail(self, limits: Array) -> Array:
        """Return P(max |Z| > limit) for `limits` of any shape."""
        ratios = np.exp(self._log_ratio.evaluate_points(limits))
        return np.asarray(ratios * scipy.special.erfc(limits / math.sqrt(2)))

    def _integrate_over_scale(self, statistics: Array, df: Array) -> Array:
        """Return the mean of the normal tail at `statistics` times s, for finite ascending `df`.

        The integrand is smooth in log(s) and decays fast, so the trapezoid rule converges
        geometrically. Each statistic's nodes are centred on its integrand's mode, near
        s² = df / (df + t²), which preserves the relative accuracy of small p-values.
        """
        df_column = df[:, None]
        nodes = _build_log_scale_nodes(df[:1] if df[0] == df[-1] else df)
        modes = -np.log1p(np.square(statistics) / df) / 2
        log_scales = nodes + modes[:, None]
        densities = _compute_log_scale_density(log_scales, df_column)
        tails = self._interpolate_tail(statistics[:, None] * np.exp(log_scales))
        total_densities = _compute_log_scale_density(nodes, df_column[: len(nodes)]).sum(axis=1)
        return np.asarray(np.vecdot(densities, tails) / total_densities)


def _build_log_scale_nodes(df: Array) -> Array:
    """Return equally spaced values that cover the distribution of log(s): shape (len(df), nodes).

    By Chernoff's bound, a tail probability is at most the relative density at its limit. The limits
    are bounds on the two roots of x - (exp(2 x) - 1) / 2 = log(probability) / df.
    """
    depths = -math.log(_SCALE_TAIL_PROBABILITY) / df
    lower = -depths - np.minimum(np.sqrt(depths), 0.5)
    upper = np.log1p(2 * depths + 2 * np.sqrt(depths)) / 2
    steps = np.minimum(_MAX_LOG_SCALE_STEP, _MAX_STANDARDIZED_STEP / np.sqrt(2 * df))
    node_count = math.ceil(((upper - lower) / steps).max()) + 1
    return np.asarray(lower[:, None] + np.outer(upper - lower, np.linspace(0, 1, node_count)))


def _compute_log_scale_density(log_scales: Array, df: Array) -> Array:
    """Return the density of log(s) at `log_scales`, relative to its maximum at 0."""
    exponents = log_scales - np.expm1(2 * log_scales) / 2
    return np.asarray(np.exp(df * exponents))
