"""Fitted means along one axis of the reference grid, for the effect and fit plots."""

from dataclasses import dataclass

import numpy as np

from formreg.data.values import format_level, take_column_rows
from formreg.design.expressions.operands import convert_to_factor, convert_to_numeric
from formreg.design.expressions.streaming_statistics import Moments
from formreg.errors import OptionError
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsSumsOfSquares, SupportsWald
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis.wald import compute_wald_limits, estimate_linear_functions
from formreg.postestimation.level_results import LevelResult
from formreg.postestimation.marginal.grid import ReferenceGrid
from formreg.postestimation.marginal.outcome_rows import OutcomeRows
from formreg.postestimation.outcome_predictions import compute_probability_limits
from formreg.reporting.plots.canvas import CONFIDENCE_LEVEL, PALETTE

CURVE_POINT_COUNT = 120
# Relative rounding error allowed in the test for a two-valued covariate.
_TWO_VALUED_RTOL = 1e-9


@dataclass(frozen=True)
class EffectCurves:
    """Fitted means along the axis `x` of `grid`, with one curve for each value of the axis `by`.

    `means` and the lower and upper limits of each band have shape (group_count, x_count). A band
    is None if the model does not provide it.
    """

    grid: ReferenceGrid
    x: str
    by: str | None
    means: Array
    confidence_band: tuple[Array, Array] | None = None
    prediction_band: tuple[Array, Array] | None = None

    @property
    def is_x_numeric(self) -> bool:
        """Whether `x` is a covariate rather than a factor."""
        return self.x in self.grid.covariate_moments

    @property
    def x_positions(self) -> Array:
        """The x coordinates: a covariate's values, or a factor's level indices."""
        values = self.grid.axis_values[self.x]
        return np.array(values) if self.is_x_numeric else np.arange(len(values), dtype=float)


def compute_effect_curves(
    result: FitResult,
    base_grid: ReferenceGrid,
    x: str,
    by: str | None,
    interpolation_nodes: Array | None = None,
) -> EffectCurves:
    """Compute the fitted mean along `x` for each value of `by`, averaged over the other axes.

    A curve for a level of `by` is NaN outside that level's range of `x`. Curves for interpolation
    are not restricted in this way, and are also evaluated at `interpolation_nodes`.
    """
    grid = base_grid.copy_axes()
    if moments := grid.covariate_moments.get(x):
        grid.axis_values[x] = _select_x_values(moments, interpolation_nodes)
    if by and (moments := grid.covariate_moments.get(by)):
        grid.axis_values[by] = _select_group_values(moments)
    elif by:
        grid.axis_values[by] = grid.axis_values[by][: len(PALETTE)]
    axes, level_result = [by, x] if by else [x], get_capability(result, LevelResult)
    if level_result:
        parent = level_result.parent
        rows = OutcomeRows(parent, "response").compute_rows(grid, axes)
        design, offset = (np.split(part, len(parent.outcomes))[level_result.index] for part in rows)
    else:
        design, offset = grid.compute_design_rows(axes)
    shape = (-1, len(grid.axis_values[x]))
    if (
        by
        and x in grid.covariate_moments
        and (by in grid.is_discrete_by_column or by in grid.comparison_groups)
        and by not in grid.covariate_moments
        and interpolation_nodes is None
        and result.require_sample().is_in_memory
    ):
        offset = np.where(_compute_observed_range_mask(result, grid, x, by).ravel(), offset, np.nan)
    wald_result = level_result.parent if level_result else get_capability(result, SupportsWald)
    if wald_result is None:
        means = result.invert_link(result.predict_from_design(design) + offset)
        return EffectCurves(grid, x, by, means.reshape(shape))
    estimates, standard_errors, df = estimate_linear_functions(wald_result, design)
    link_values = (estimates + offset).reshape(shape)
    standard_errors = standard_errors.reshape(shape)
    if level_result:
        probabilities = np.clip(link_values, 0.0, 1.0)
        band = compute_probability_limits(probabilities, standard_errors, CONFIDENCE_LEVEL)
        return EffectCurves(grid, x, by, probabilities, band)

    def compute_limits(sds: Array) -> tuple[Array, Array]:
        return compute_wald_limits(link_values, sds, df.reshape(shape), CONFIDENCE_LEVEL)

    link = result.response.link
    confidence_band = link.transform_interval(link_values, *compute_limits(standard_errors))
    prediction_band = None
    # The variance of a new observation is known only in an unweighted linear model.
    linear_result = get_capability(result, SupportsSumsOfSquares)
    if linear_result and result.require_sample().frame_spec.weights is None:
        prediction_band = compute_limits(np.hypot(standard_errors, linear_result.scale))
    means = result.invert_link(link_values)
    return EffectCurves(grid, x, by, means, confidence_band, prediction_band)


def read_axis_positions(result: FitResult, grid: ReferenceGrid, axis_name: str) -> Array:
    """Return each used row's coordinate on the axis `axis_name`, with shape (row_count,).

    For a factor, this is the index of the row's level, or NaN if `grid` omits that level.
    """
    frame = result.get_frame()
    if (column := grid.read_axis(axis_name, frame)) is None:
        raise OptionError(f"a 'fit' plot requires a column of the data, not {axis_name}.")
    column = take_column_rows(column, frame.get_row_indexer())
    if axis_name in grid.covariate_moments:
        return np.asarray(convert_to_numeric(column))
    factor = convert_to_factor(column)
    index_by_label = {
        format_level(value): index for index, value in enumerate(grid.axis_values[axis_name])
    }
    return factor.map_levels([index_by_label.get(label, np.nan) for label in factor.labels], np.nan)


def _select_x_values(moments: Moments, interpolation_nodes: Array | None) -> list[float]:
    """Return evenly spaced values over a covariate's range, merged with `interpolation_nodes`."""
    if interpolation_nodes is None:
        values = np.linspace(moments.minimum, moments.maximum, CURVE_POINT_COUNT)
    else:
        even_values = np.linspace(moments.minimum, moments.maximum, CURVE_POINT_COUNT // 2)
        values = np.union1d(even_values, interpolation_nodes)
    return list(map(float, values))


def _select_group_values(moments: Moments) -> list[float]:
    """Return a covariate's values if it has two, and else its mean and mean ± SD, within range."""
    # The Bhatia-Davis bound on the variance is attained only by a two-valued variable.
    max_sum_of_squares = (
        (moments.mean - moments.minimum) * (moments.maximum - moments.mean) * moments.count
    )
    if moments.centered_norm**2 > max_sum_of_squares * (1 - _TWO_VALUED_RTOL):
        return [moments.minimum, moments.maximum]
    values = moments.mean + moments.sd * np.array([-1, 0, 1])
    return list(map(float, np.unique(np.clip(values, moments.minimum, moments.maximum))))


def _compute_observed_range_mask(result: FitResult, grid: ReferenceGrid, x: str, by: str) -> Array:
    """Return where the grid values of `x` are within one step of each `by` level's observed range.

    The mask has shape (group_count, x_count).
    """
    row_x = read_axis_positions(result, grid, x)
    row_groups = read_axis_positions(result, grid, by)
    grid_x = np.array(grid.axis_values[x])
    step = grid_x[1] - grid_x[0]
    x_by_group = (row_x[row_groups == group] for group in range(len(grid.axis_values[by])))
    return np.array(
        [
            (grid_x >= np.fmin.reduce(values) - step) & (grid_x <= np.fmax.reduce(values) + step)
            for values in x_by_group
        ]
    )
