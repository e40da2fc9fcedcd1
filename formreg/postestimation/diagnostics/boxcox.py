"""Estimation of the Box-Cox power of the response by profile likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np
from numpy.polynomial import chebyshev

from formreg.design.frame import ModelFrame
from formreg.errors import DataError, FitError, check_fraction
from formreg.estimators.absorbed.partialling import project_columns
from formreg.estimators.protocols import ScoreRows, SupportsSumsOfSquares
from formreg.formula.parser import parse_expression
from formreg.formula.syntax import OperatorChain, UnaryOperation
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_t_critical_value
from formreg.numerics.linalg.block import DesignBlock
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.tables import blocks
from formreg.tables.document import Document

# Maps a block, its transformed responses (power_count, row_count) and its weights to a sum.
type _BlockSum = Callable[[DesignBlock, Array, Array | float], Array]

_MAX_ABS_POWER = 5.0
_MAX_REFINEMENTS = 20
# The profile is smooth, so a Chebyshev series through a few powers interpolates it accurately.
_CHEBYSHEV_NODES = chebyshev.chebpts2(15)
_INVERSE_VANDERMONDE = np.linalg.inv(
    chebyshev.chebvander(_CHEBYSHEV_NODES, len(_CHEBYSHEV_NODES) - 1)
)
# The series has converged when its last two coefficients, in units of deviance, are below this.
_SERIES_TOLERANCE = 1e-6
_INTERPOLATION_POINT_COUNT = 2001
# Replaces the power 0, so that expm1(power * log(y)) / power evaluates to its limit log(y).
_NEAR_ZERO_POWER = 1e-200
# Keeps the logarithm of the RSS finite for a perfect fit.
_RSS_FLOOR = 1e-300
# In order of preference.
_TEMPLATE_BY_POWER = {
    1.0: "no transform",
    0.0: "log({})",
    0.5: "sqrt({})",
    -1.0: "I(1 / {})",
    2.0: "I({}**2)",
    -0.5: "I({}**-0.5)",
}


@dataclass(frozen=True, repr=False)
class BoxCoxResult(Document):
    """The maximum likelihood Box-Cox power, with its profile likelihood interval.

    Attributes
    ----------
    power : float
        The estimate, between -5 and 5.
    lower, upper : float
        The confidence limits. A limit outside -5 to 5 is infinite.
    level : float
        The confidence level.
    response : str
        The response, as the formula spells it.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.1, 3.9, 9.2, 15.8, 25.1]}
    >>> [round(limit, 2) for limit in fr.lm("y ~ x", data).boxcox().interval]
    [0.43, 0.52]
    """

    power: float
    lower: float
    upper: float
    level: float
    response: str

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and upper confidence limits."""
        return self.lower, self.upper

    def build_blocks(self) -> list[blocks.DocumentBlock]:
        """Return a paragraph with the estimate, its interval and a suggested transform."""
        return [
            blocks.Text(
                f"Box-Cox power for {self.response}: {self.power:.3f} ({self.level:.0%} interval "
                f"{self.lower:.3f} to {self.upper:.3f}). This suggests {self._format_transform()}."
            )
        ]

    def _format_transform(self) -> str:
        """Format the first conventional transform within the interval, or else the estimate."""
        templates = (
            template
            for power, template in _TEMPLATE_BY_POWER.items()
            if self.lower <= power <= self.upper
        )
        template = next(templates, f"I({{}}**{self.power:.2f})")
        needs_parentheses = (
            isinstance(parse_expression(self.response), OperatorChain | UnaryOperation)
            and "({})" not in template
        )
        return template.format(f"({self.response})" if needs_parentheses else self.response)


def estimate_box_cox_power(fit: SupportsSumsOfSquares, level: float) -> BoxCoxResult:
    """Estimate the Box-Cox power of the response of `fit`, with an interval at `level`."""
    check_fraction("level", level)
    formula, sample = fit.spec.formula, fit.require_sample("boxcox")
    if formula.rhs.offsets or fit.constant_coordinates is None or fit.df_resid < 1:
        raise FitError("boxcox() requires a model with an intercept, no offset, and df_resid > 0.")
    mean_log_response = sample.map_reduce(_sum_log_response, float.__add__) / fit.nobs
    critical_value = compute_t_critical_value(level, math.inf) ** 2
    powers, deviances = _interpolate_profile(fit, mean_log_response, critical_value)
    best = int(deviances.argmin())
    power = powers[best]
    if 0 < best < len(powers) - 1:
        # The vertex of the parabola through three points is where their differences cross zero.
        midpoints = powers[best - 1 : best + 1] + (powers[1] - powers[0]) / 2
        power = np.interp(0.0, np.diff(deviances[best - 1 : best + 2]), midpoints)
    threshold = deviances[best] + critical_value
    lower = np.interp(threshold, deviances[best::-1], powers[best::-1], right=-math.inf)
    upper = np.interp(threshold, deviances[best:], powers[best:], right=math.inf)
    assert formula.response is not None
    return BoxCoxResult(float(power), float(lower), float(upper), level, formula.response.label)


def _interpolate_profile(
    fit: SupportsSumsOfSquares, mean_log_response: float, critical_value: float
) -> tuple[Array, Array]:
    """Return evenly spaced powers that cover the interval, and the profile deviance at each.

    The search range shrinks to the nodes that bracket the interval, where the deviance is within
    `critical_value` of its minimum, until the series converges or the range barely shrinks.
    """
    low, high = -_MAX_ABS_POWER, _MAX_ABS_POWER
    for _ in range(_MAX_REFINEMENTS):
        nodes = low + (high - low) * (_CHEBYSHEV_NODES + 1) / 2
        deviances = _compute_profile_deviances(fit, mean_log_response, nodes)
        series = _INVERSE_VANDERMONDE @ (deviances - deviances.min())
        inside = np.flatnonzero(deviances <= deviances.min() + critical_value)
        first, last = max(int(inside[0]) - 1, 0), min(int(inside[-1]) + 1, len(nodes) - 1)
        has_converged = np.abs(series[-2:]).max() < _SERIES_TOLERANCE and last - first > 4
        if has_converged or last - first > len(nodes) - 4:
            break
        low, high = nodes[first], nodes[last]
    powers = np.linspace(nodes[first], nodes[last], _INTERPOLATION_POINT_COUNT)
    return powers, chebyshev.chebval(2 * (powers - low) / (high - low) - 1, series)


def _sum_log_response(frame: ModelFrame) -> float:
    """Return the sum of the logarithms of the response of `frame`, which must be positive."""
    y = frame.response[frame.get_row_indexer()]
    if (y <= 0).any():
        rows = frame.describe_rows(frame.used_indices[y <= 0])
        raise DataError(
            f"boxcox() requires a positive response, but it is zero or negative (minimum "
            f"{y.min():g}) in {rows}."
        )
    return float(np.log(y, dtype=float).sum())


def _compute_profile_deviances(
    fit: SupportsSumsOfSquares, mean_log_response: float, powers: Array
) -> Array:
    """Compute -2 times the profile log-likelihood at each of `powers`, up to a constant.

    Dividing the response by its geometric mean makes the Jacobian 1. A second pass computes the
    residuals explicitly, so that rounding in the coefficients has only a second-order effect.
    """
    exponents = np.where(powers == 0, _NEAR_ZERO_POWER, powers)[:, None]

    def transform_response(frame: ModelFrame, block: DesignBlock) -> Array:
        logs = np.log(frame.response[frame.get_row_indexer(block.rows)], dtype=float)
        return np.asarray(np.expm1(exponents * (logs - mean_log_response)) / exponents)

    def write_responses(frame: ModelFrame, block: DesignBlock) -> Array | None:
        block.target_columns[:] = transform_response(frame, block)
        return None if frame.weights is None else frame.weights[frame.get_row_indexer(block.rows)]

    if fit.absorbed:
        sample, design = fit.require_sample(), fit.absorbed.design
        r_factor = project_columns(
            fit.spec, sample, design, lambda frame: partial(write_responses, frame), len(powers)
        )[0]
        solution = LeastSquaresSolution(r_factor, fit.spec.resolution)
        rss = np.square(solution.rotated_r[solution.rank :, solution.column_count :]).sum(axis=0)
        return np.asarray(fit.nobs * np.log(rss + _RSS_FLOOR))

    def sum_over_blocks(function: _BlockSum, rows: ScoreRows) -> Array:
        def evaluate_block(block: DesignBlock) -> Array:
            responses, weights = (
                transform_response(rows.frame, block),
                rows.get_prior_weights(block),
            )
            return function(block, responses, 1.0 if weights is None else weights)

        return rows.matrix.sum_blocks(evaluate_block)

    def sum_cross_products(block: DesignBlock, responses: Array, weights: Array | float) -> Array:
        return block.layout.collapse_sums(block.multiply_transposed(responses * weights))

    def compute_rss(block: DesignBlock, responses: Array, weights: Array | float) -> Array:
        responses -= block.multiply_coefficients(block.layout.expand_coefficients(coefficients))
        return np.asarray(np.einsum("ij,ij->i", responses * weights, responses))

    inverse_r = fit.solution.inverse_r
    cross_products = fit.map_reduce(partial(sum_over_blocks, sum_cross_products), add)
    coefficients = inverse_r @ (inverse_r.T @ cross_products)
    rss = fit.map_reduce(partial(sum_over_blocks, compute_rss), add)
    return np.asarray(fit.nobs * np.log(rss + _RSS_FLOOR))
