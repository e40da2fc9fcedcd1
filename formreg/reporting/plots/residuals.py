"""Diagnostic plots of residuals. Arrays have shape (row_count,) unless stated otherwise."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import special

from formreg.errors import FitError
from formreg.estimators.base import FitResult, ResidualKind, get_capability
from formreg.estimators.protocols import SupportsScores
from formreg.estimators.protocols.normalized_residuals import SupportsNormalizedResiduals
from formreg.numerics.arrays import Array
from formreg.postestimation.diagnostics.influence import (
    INFLUENCE_MEASURES,
    compute_influence_measures,
)
from formreg.reporting.plots.canvas import (
    HIGHLIGHT_COLOR,
    REFERENCE_COLOR,
    FigureSpec,
    set_axis_labels,
)
from formreg.reporting.plots.scatter import (
    LABELED_POINT_COUNT,
    MAX_SCATTER_POINTS,
    draw_scatter,
    draw_smoother,
    draw_zero_line,
    mark_extreme_points,
)

_COOKS_DISTANCE_CONTOURS = (0.5, 1)
# Above this many rows, a line that connects consecutive residuals would hide the points.
_MAX_CONNECTED_POINTS = 400
# Normal quantiles within this bound cover samples of up to about 1e12 rows.
_MAX_NORMAL_QUANTILE = 7


def build_diagnostics_plot(result: FitResult) -> FigureSpec:
    """Plot R's four diagnostic panels: residuals against fitted, Q-Q, scale-location, leverage.

    A `result` without leverages has only the first two.
    """
    row_labels = result.get_frame("a plot").index
    link_values = result.compute_link_values()
    pearson_residuals, pearson_label = _compute_labelled_residuals(result, "pearson")
    x_label = "Linear predictor" if result.response.has_family else "Fitted values"

    def draw_against_fitted(ax: Axes, values: Array, y_label: str, title: str) -> None:
        draw_scatter(ax, link_values, values)
        draw_smoother(ax, link_values, values)
        if values.min() < 0:
            draw_zero_line(ax)
        set_axis_labels(ax, x_label, y_label, title)
        mark_extreme_points(ax, link_values, values, values, row_labels)

    residual_panel = partial(
        draw_against_fitted,
        values=pearson_residuals,
        y_label=pearson_label,
        title="Residuals against fitted",
    )
    score_result = get_capability(result, SupportsScores)
    if score_result is None or not score_result.has_leverages:
        residuals, label = _compute_labelled_residuals(result, "deviance")
        return FigureSpec([residual_panel, partial(_draw_qq_panel, residuals, label, row_labels)])
    if score_result.df_resid < 1:
        raise FitError(
            f"a 'diagnostics' plot requires df_resid > 0, but df_resid={score_result.df_resid}."
        )
    measures = dict(zip(INFLUENCE_MEASURES, compute_influence_measures(score_result), strict=True))
    standardized = measures["standardized"]
    qq_label = (
        "Standardised deviance residuals"
        if result.response.has_family
        else "Standardised residuals"
    )
    qq_panel = partial(_draw_qq_panel, standardized, qq_label, row_labels)
    scale_location_panel = partial(
        draw_against_fitted,
        values=np.sqrt(np.abs(standardized)),
        y_label="√|Standardised residuals|",
        title="Scale-location",
    )
    with np.errstate(all="ignore"):
        standardized_pearson = (
            pearson_residuals / score_result.scale / np.sqrt(1 - measures["leverage"])
        )
    leverage_panel = partial(
        _draw_leverage_panel, measures, standardized_pearson, score_result.total_rank, row_labels
    )
    return FigureSpec([residual_panel, qq_panel, scale_location_panel, leverage_panel])


def build_residual_order_plot(result: FitResult) -> FigureSpec:
    """Plot the Pearson residuals of `result` against each row's position in the data."""
    frame = result.get_frame("a plot")
    residuals, y_label = _compute_labelled_residuals(result, "pearson")
    row_numbers = frame.table_indices + 1.0

    def draw_panel(ax: Axes) -> None:
        if len(row_numbers) <= _MAX_CONNECTED_POINTS:
            ax.plot(row_numbers, residuals, color=REFERENCE_COLOR, linewidth=0.5, zorder=0)
        draw_scatter(ax, row_numbers, residuals)
        draw_zero_line(ax)
        draw_smoother(ax, row_numbers, residuals)
        title = "Residuals in the order of the rows"
        set_axis_labels(ax, "Position in the data", y_label, title)
        mark_extreme_points(ax, row_numbers, residuals, residuals, frame.index)

    return FigureSpec([draw_panel], (7.5, 3.6))


def _compute_labelled_residuals(result: FitResult, kind: ResidualKind) -> tuple[Array, str]:
    """Return the residuals of `kind`, or any normalized residuals, and their axis label."""
    if structured_result := get_capability(result, SupportsNormalizedResiduals):
        return structured_result.compute_normalized_residuals(), "Normalised residuals"
    is_raw = not result.response.has_family and result.get_frame().weights is None
    return result.compute_residuals(kind), "Residuals" if is_raw else f"{kind.title()} residuals"


def _compute_normal_scores(ranks: Array, row_count: int) -> Array:
    """Return the normal quantiles of the zero-based `ranks`, as R's qnorm(ppoints(row_count))."""
    offset = 3 / 8 if row_count <= 10 else 0.5
    return np.asarray(special.ndtri((ranks + 1 - offset) / (row_count + 1 - 2 * offset)))


def _select_qq_ranks(row_count: int) -> Array:
    """Return the ranks to plot: all, or at most `MAX_SCATTER_POINTS` that include both tails."""
    if row_count <= MAX_SCATTER_POINTS:
        return np.arange(row_count)
    # Even spacing in the normal quantile thins only the centre of the distribution.
    quantiles = np.linspace(-_MAX_NORMAL_QUANTILE, _MAX_NORMAL_QUANTILE, MAX_SCATTER_POINTS)
    ranks = (special.ndtr(quantiles) * row_count).astype(np.intp)
    return np.unique(ranks.clip(0, row_count - 1))


def _draw_qq_panel(residuals: Array, y_label: str, row_labels: "pd.Index[Any]", ax: Axes) -> None:
    """Draw a normal Q-Q plot of `residuals`, with a line through the quartiles."""
    sorted_residuals = np.sort(residuals[np.isfinite(residuals)])
    row_count = len(sorted_residuals)
    ranks = _select_qq_ranks(row_count)
    normal_scores = _compute_normal_scores(ranks, row_count)
    draw_scatter(ax, normal_scores, sorted_residuals[ranks])
    set_axis_labels(ax, "Normal quantiles", y_label, "Normal Q-Q")
    if not row_count:
        return
    quartiles = np.quantile(sorted_residuals, [0.25, 0.75])
    slope = np.diff(quartiles) / (2 * special.ndtri(0.75))
    line_x = normal_scores[[0, -1]]
    ax.plot(line_x, quartiles.mean() + slope * line_x, color=HIGHLIGHT_COLOR, linewidth=1.2)
    label_count = min(LABELED_POINT_COUNT, row_count)
    threshold = np.partition(np.abs(sorted_residuals), -label_count)[-label_count]
    extreme_rows = np.flatnonzero(np.abs(residuals) >= threshold)
    extremes = residuals[extreme_rows]
    extreme_scores = _compute_normal_scores(sorted_residuals.searchsorted(extremes), row_count)
    mark_extreme_points(ax, extreme_scores, extremes, extremes, row_labels[extreme_rows])


def _draw_leverage_panel(
    measures: dict[str, Array],
    standardized_pearson: Array,
    rank: int,
    row_labels: "pd.Index[Any]",
    ax: Axes,
) -> None:
    """Draw `standardized_pearson` residuals against leverage, with contours of Cook's distance."""
    leverage = np.where(measures["leverage"] < 1, measures["leverage"], np.nan)
    draw_scatter(ax, leverage, standardized_pearson)
    draw_zero_line(ax)
    ax.set_xlim(0, 1.08 * np.nanmax(leverage, initial=0.0) or 1.0)
    # Fixing the limits prevents the contours from extending them.
    bottom, top = ax.set_ylim(ax.get_ylim())
    contour_x = np.linspace(1e-3, 1, 200) * min(ax.get_xlim()[1], 0.999)
    for distance in _COOKS_DISTANCE_CONTOURS:
        for sign in (1, -1):
            # Solves D = r^2 h / (rank (1 - h)) for the residual r.
            contour_y = sign * np.sqrt(distance * rank * (1 - contour_x) / contour_x)
            ax.plot(contour_x, contour_y, color=HIGHLIGHT_COLOR, linewidth=0.9, linestyle=":")
            end_x, end_y = contour_x[-1], contour_y[-1]
            if bottom < end_y < top:
                label = f" {distance:g}"
                ax.text(end_x, end_y, label, color=HIGHLIGHT_COLOR, fontsize=7, va="center")
    set_axis_labels(ax, "Leverage", "Standardised residuals", "Leverage and Cook's distance")
    mark_extreme_points(ax, leverage, standardized_pearson, measures["cooks_d"], row_labels)
