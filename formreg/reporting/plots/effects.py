"""The effect and fit plots: the fitted mean against one variable, with the others held fixed."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from formreg.data.values import format_level
from formreg.errors import OptionError
from formreg.estimators.base import FitResult, get_capability
from formreg.estimators.protocols import SupportsCoefficients, SupportsWald
from formreg.formula.terms import Term, Variable
from formreg.numerics.arrays import Array
from formreg.postestimation.marginal.grid import ReferenceGrid
from formreg.postestimation.shifts import expose_shift_columns
from formreg.reporting.plots.canvas import (
    CONFIDENCE_LEVEL,
    MAX_PANELS,
    PALETTE,
    FigureSpec,
    add_legend,
    format_truncation_note,
    set_axis_labels,
    set_tick_labels,
)
from formreg.reporting.plots.effect_curves import (
    CURVE_POINT_COUNT,
    EffectCurves,
    compute_effect_curves,
    read_axis_positions,
)
from formreg.reporting.plots.scatter import MAX_SCATTER_POINTS, draw_scatter

# Lower and upper limits, each with shape (group_count, x_count).
type _Band = tuple[Array, Array] | None

# Bounds on the cost of interpolating a curve at the rows: the rows from which nodes are drawn,
# the number of nodes, and node_count * column_count**2.
_MAX_NODE_CANDIDATES = 50_000
_MAX_NODES = 1000
_MAX_NODE_OPERATIONS = 5_000_000


def build_effects_plot(result: FitResult, x: str | None, by: str | None) -> FigureSpec:
    """Plot the fitted mean against each variable, with a curve per group for an interaction.

    `x` selects a single variable, and `by` the variable that defines the groups.
    """
    result = expose_shift_columns(result)
    grid, formula = _create_grid(result), result.spec.formula
    x, by = _resolve_axes(grid, x, by)
    axis_names = _list_axes(grid, (*formula.variables, *formula.rhs.offsets), x, by)
    if x or by:
        axis_pairs = [(name, by) for name in ([x] if x else axis_names) if name != by]
    else:
        axis_pairs = _select_axis_pairs(result, grid)
    panel_curves = []
    for x_axis, group_axis in axis_pairs[:MAX_PANELS]:
        panel_grid = grid.copy_axes()
        panel_grid.add_derived_factor_axes(x_axis, group_axis or x_axis)
        panel_curves.append(compute_effect_curves(result, panel_grid, x_axis, group_axis))
    notes = []
    if len({*axis_names, *filter(None, (x, by))}) > 1:
        notes.append("Other covariates are held at their means; other factors are averaged over.")
    if any(curves.confidence_band for curves in panel_curves):
        notes.append(f"With {CONFIDENCE_LEVEL:.0%} confidence limits.")
    if truncation_note := format_truncation_note(len(axis_pairs), "effects"):
        notes.append(truncation_note)
    notes += _describe_omitted_curves(grid, panel_curves)
    y_label = _format_response_label(result)
    return FigureSpec(
        [partial(_draw_curves, curves=curves, y_label=y_label) for curves in panel_curves],
        note=" ".join(notes),
    )


def build_fit_plot(result: FitResult, x: str | None, by: str | None) -> FigureSpec:
    """Plot the data and the fitted mean against `x`, with a curve for each value of `by`.

    The default `x` is the first covariate. The response is adjusted for the other variables,
    unless it is binomial or `by` is a covariate.
    """
    result = expose_shift_columns(result)
    grid, formula = _create_grid(result), result.spec.formula
    x, by = _resolve_axes(grid, x, by)
    candidates = [name for name in _list_axes(grid, formula.variables, x, by) if name != by]
    x = x or min(candidates, key=lambda name: name not in grid.covariate_moments, default=None)
    if x is None:
        return FigureSpec([])
    axis_names = _list_axes(grid, (*formula.variables, *formula.rhs.offsets), x, by)
    other_axes = [name for name in axis_names if name not in (x, by)]
    if (
        by is None
        and len(other_axes) == 1
        and 1 < len(grid.axis_values[other_axes[0]]) <= len(PALETTE)
    ):
        by = other_axes.pop()
    curves = compute_effect_curves(result, grid, x, by)
    group_count = len(curves.means)
    frame = result.get_frame("a plot")
    row_x = read_axis_positions(result, curves.grid, x)
    row_groups = None
    if by and by not in grid.covariate_moments:
        row_groups = read_axis_positions(result, curves.grid, by)
    row_y = result.get_observations(frame).y[frame.get_row_indexer()]
    y_label = _format_response_label(result)
    response = result.response
    has_other_terms = other_axes or formula.absorbed_terms
    if (
        has_other_terms
        and response.family.base_name != "binomial"
        and by not in grid.covariate_moments
    ):
        curve_values = _interpolate_curves(result, grid, x, by, row_x, row_groups)
        if response.link.name == "log":
            row_y = row_y * curve_values / result.compute_fitted_values()
        else:
            row_y = row_y + curve_values - result.compute_fitted_values()
        y_label += " (adjusted)"
    if not curves.is_x_numeric:
        jitter = np.random.default_rng(0).uniform(-0.04, 0.04, len(row_x))
        row_x = row_x + jitter * (1 if by else 4)
        if row_groups is not None:
            row_x += _compute_dodge_offset(row_groups, group_count)

    def draw_panel(ax: Axes) -> None:
        _draw_curves(ax, curves, y_label, show_prediction_band=True)
        if row_groups is None:
            draw_scatter(ax, row_x, row_y)
        elif len(row_y) > MAX_SCATTER_POINTS:
            has_curve = ~np.isnan(row_groups)
            draw_scatter(ax, row_x[has_curve], row_y[has_curve])
        else:
            for group in range(group_count):
                in_group = row_groups == group
                draw_scatter(ax, row_x[in_group], row_y[in_group], PALETTE[group])

    notes = [*grid.format_notes([x, by or x]), *_describe_omitted_curves(grid, [curves])]
    if curves.confidence_band:
        band_names = "confidence and prediction" if curves.prediction_band else "confidence"
        notes.append(f"With {CONFIDENCE_LEVEL:.0%} {band_names} limits.")
    return FigureSpec([draw_panel], note=" ".join(notes))


def _create_grid(result: FitResult) -> ReferenceGrid:
    """Create the reference grid of `result`, with relabelled levels and comparison axes."""
    grid = ReferenceGrid(result)
    grid.apply_relabelings()
    grid.add_comparison_axes()
    return grid


def _resolve_axis(grid: ReferenceGrid, name: str) -> str:
    """Return the axis of `grid` for `name`. A comparison may be written with or without I()."""
    for group_label in grid.comparison_groups:
        compact_label = "".join(group_label.split())
        if "".join(str(name).split()) in (compact_label, f"I({compact_label})"):
            return group_label
    return grid.resolve_axis(name)


def _resolve_axes(
    grid: ReferenceGrid, x: str | None, by: str | None
) -> tuple[str | None, str | None]:
    """Return the axes of `grid` for `x` and `by`, or raise OptionError if they overlap."""
    x, by = (name and _resolve_axis(grid, name) for name in (x, by))
    is_comparison_of_other = any(
        group.label in (x, by) and group.column_names & {x, by}
        for group in grid.comparison_groups.values()
    )
    if by and (by == x or is_comparison_of_other):
        raise OptionError(f"x={x!r} and by={by!r} must refer to different variables.")
    return x, by


def _list_axes(
    grid: ReferenceGrid, variables: Iterable[Variable], x: str | None, by: str | None
) -> list[str]:
    """Return the axes of `variables`. Comparisons replace their columns, except `x` and `by`."""
    group_labels = [
        group.label for group in grid.comparison_groups.values() if not group.column_names & {x, by}
    ]
    names = (name for variable in variables for name in grid.list_axes(variable, group_labels))
    return list(dict.fromkeys(names))


def _list_active_terms(result: FitResult) -> list[Term]:
    """Return the terms of `result`, except those that regularization set to zero."""
    spec = result.spec
    coefficient_result = get_capability(result, SupportsCoefficients)
    if coefficient_result is None or get_capability(result, SupportsWald):
        return list(spec.terms)
    term_indices = np.unique(spec.term_index_by_column[coefficient_result.coefficients != 0])
    return [spec.terms[index] for index in term_indices if index >= 0]


def _select_axis_pairs(result: FitResult, grid: ReferenceGrid) -> list[tuple[str, str | None]]:
    """Return the default (x, by) of each panel: one per interaction, and one per other variable."""
    axes_by_term = []
    for term in _list_active_terms(result):
        if names := _list_axes(grid, term.variables, x=None, by=None):
            # The x axis is a covariate or, if there is none, the factor with the most levels.
            names.sort(
                key=lambda name: (name not in grid.covariate_moments, -len(grid.axis_values[name]))
            )
            axes_by_term.append(names[:2])
    interacting_axes = {name for names in axes_by_term if len(names) == 2 for name in names}
    pairs = (
        (names[0], names[1] if len(names) == 2 else None)
        for names in axes_by_term
        if len(names) == 2 or names[0] not in interacting_axes
    )
    return list(dict.fromkeys(pairs))


def _interpolate_curves(
    result: FitResult,
    grid: ReferenceGrid,
    x: str,
    by: str | None,
    row_x: Array,
    row_groups: Array | None,
) -> Array:
    """Evaluate each row's curve at `row_x`. The arrays and the result have shape (row_count,).

    The nodes include observed values, because a curve such as log(x) can have its highest
    curvature between two evenly spaced points.
    """
    observed_x = np.unique(row_x[:: len(row_x) // _MAX_NODE_CANDIDATES + 1])
    node_count = min(_MAX_NODE_OPERATIONS // result.spec.column_count**2, _MAX_NODES)
    node_count = max(node_count, CURVE_POINT_COUNT // 2)
    nodes = observed_x[:: len(observed_x) // node_count + 1]
    curves = compute_effect_curves(result, grid, x, by, interpolation_nodes=nodes)
    values = np.zeros(len(row_x))
    for group, means in enumerate(curves.means):
        rows = slice(None) if row_groups is None else row_groups == group
        values[rows] = np.interp(row_x[rows], curves.x_positions, means)
    return values


def _format_response_label(result: FitResult) -> str:
    """Return the y label: the response's name or, for a binomial model, its probability."""
    variable, response = result.spec.formula.response, result.response
    name = variable.short_name if variable else ""
    if response.family.base_name == "binomial":
        return f"P({name} = {response.event})" if response.event else f"Probability of {name}"
    return name


def _describe_omitted_curves(grid: ReferenceGrid, panel_curves: list[EffectCurves]) -> list[str]:
    """Return notes on the groups of `panel_curves` that exceed the palette or are not estimable."""
    truncated_axes = {
        curves.by
        for curves in panel_curves
        if curves.by and len(grid.axis_values[curves.by]) > len(PALETTE)
    }
    notes = [
        f"Only the first {len(PALETTE)} levels of {name} are drawn."
        for name in sorted(truncated_axes)
    ]
    if any(np.isnan(curves.means).all() for curves in panel_curves):
        notes.append("A blank panel depends on an empty cell or an aliased column.")
    return notes


def _draw_curves(
    ax: Axes, curves: EffectCurves, y_label: str, show_prediction_band: bool = False
) -> None:
    """Draw `curves` on `ax`, with their bands, legend and axis labels."""
    x_label = curves.x
    bands = (curves.confidence_band, curves.prediction_band if show_prediction_band else None)
    if curves.is_x_numeric:
        x_values = curves.grid.get_display_values(curves.x)
        # matplotlib has no converter for durations.
        if isinstance(x_values[0], pd.Timedelta):
            x_values = curves.grid.axis_values[curves.x]
            x_label += " (days)"
        handles = _draw_covariate_curves(ax, curves, np.asarray(x_values), bands)
        if not isinstance(x_values[0], float):
            ax.tick_params(axis="x", labelrotation=30)
    else:
        handles = _draw_factor_means(ax, curves, bands)
    if curves.by:
        group_labels = [
            f"{value:.4g}" if isinstance(value, float) else format_level(value)
            for value in curves.grid.get_display_values(curves.by)
        ]
        add_legend(ax, handles, group_labels, title=curves.by)
    set_axis_labels(ax, x_label, y_label)


def _draw_covariate_curves(
    ax: Axes, curves: EffectCurves, x_values: Array, bands: tuple[_Band, _Band]
) -> list[Line2D]:
    """Draw and return a line per group, and shade the confidence and prediction `bands`."""
    lines = []
    for group, means in enumerate(curves.means):
        color = PALETTE[group]
        lines += ax.plot(x_values, means, color=color, linewidth=1.6)
        for band, alpha in zip(bands, (0.25, 0.09), strict=True):
            if band:
                lower, upper = (limits[group] for limits in band)
                ax.fill_between(
                    x_values, lower, upper, color=color, alpha=alpha, linewidth=0, zorder=1.2
                )
    return lines


def _draw_factor_means(ax: Axes, curves: EffectCurves, bands: tuple[_Band, _Band]) -> list[Line2D]:
    """Draw and return markers per group, with the confidence and prediction `bands` as bars."""
    lines = []
    line_format = "o-" if curves.by else "o"
    for group, means in enumerate(curves.means):
        color = PALETTE[group]
        positions = curves.x_positions + _compute_dodge_offset(group, len(curves.means))
        lines += ax.plot(positions, means, line_format, color=color, linewidth=0.9, markersize=4.5)
        for band, line_width in zip(bands, (2.0, 0.7), strict=True):
            if band:
                lower, upper = (limits[group] for limits in band)
                ax.vlines(positions, lower, upper, color=color, linewidth=line_width)
    level_labels = list(map(format_level, curves.grid.axis_values[curves.x]))
    set_tick_labels(ax.xaxis, level_labels, max_length=16)
    ax.set_xlim(-0.5, len(level_labels) - 0.5)
    return lines


def _compute_dodge_offset(group_index: int | Array, group_count: int) -> Array:
    """Return the x offset that separates `group_index` from the other groups at one level."""
    return np.asarray((group_index - (group_count - 1) / 2) * min(0.12, 0.7 / group_count))
