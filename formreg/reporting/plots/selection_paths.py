"""Plots of model selection and tuning: search paths, penalty paths and validation curves."""

import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from formreg.estimators.regularized.result import PenalizedResult
from formreg.estimators.tuning.result import TunedResult, ValidationCurve
from formreg.numerics.arrays import Array
from formreg.reporting.plots.canvas import (
    HIGHLIGHT_COLOR,
    MAX_TICK_LABELS,
    PALETTE,
    POINT_COLOR,
    REFERENCE_COLOR,
    FigureSpec,
    add_legend,
    set_axis_labels,
    set_tick_labels,
)
from formreg.reporting.plots.scatter import draw_zero_line
from formreg.selection.best_subsets import SUBSET_CRITERIA
from formreg.selection.criteria import CRITERION_TITLES
from formreg.tables.table import Table


def build_search_path_plot(path: Table, criterion: str) -> FigureSpec:
    """Plot `criterion` after each step of `path`, or all criteria for a best-subsets `path`."""
    if "size" in path.columns:
        return build_best_subsets_plot(path)
    if criterion == "p":
        criterion = "aic" if path["aic"].notna().any() else "deviance"

    def draw_panel(ax: Axes) -> None:
        values = path[criterion].to_numpy()
        ax.plot(values, range(len(path)), "o-", color=PALETTE[0], markersize=4.5)
        set_tick_labels(ax.yaxis, path.index.tolist(), max_length=44)
        ax.set_ylim(len(path) - 0.5, -0.5)
        set_axis_labels(ax, CRITERION_TITLES.get(criterion, "Deviance"), "", path.heading)

    return FigureSpec([draw_panel], (6.5, 1.4 + 0.24 * min(len(path), MAX_TICK_LABELS)))


def build_best_subsets_plot(table: Table) -> FigureSpec:
    """Plot each criterion in the best-subsets `table` against subset size, marking its optimum."""

    def draw_panel(criterion: str, ax: Axes) -> None:
        sizes, values = table.index, table[criterion].to_numpy()
        best_index = int(np.nanargmax(values) if criterion == "adj_r2" else np.nanargmin(values))
        best_size = sizes[best_index]
        ax.plot(sizes, values, "o-", color=PALETTE[0], markersize=3.5, linewidth=1)
        ax.plot([best_size], [values[best_index]], "o", color=HIGHLIGHT_COLOR, markersize=7)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        y_label = CRITERION_TITLES[criterion].replace("^2", "²")
        set_axis_labels(ax, "Columns", y_label, f"Best at {best_size}")

    return FigureSpec(
        [
            partial(draw_panel, criterion)
            for criterion in SUBSET_CRITERIA
            if criterion in table.columns and table[criterion].notna().any()
        ]
    )


def build_penalty_path_plot(result: PenalizedResult) -> FigureSpec:
    """Plot the effects of `result` against the penalty, labelling the largest paths."""
    path, curves = result.path, result.compute_path_curves()
    columns = np.flatnonzero(curves.values.any(axis=0))
    # Shape (penalty_count, len(columns)).
    coefficients = curves.values[:, columns]
    # The palette's last colour is grey, like the unlabelled paths.
    labeled_indices = np.argsort(-np.abs(coefficients).sum(axis=0))[: len(PALETTE) - 1]

    def draw_panel(ax: Axes) -> None:
        draw_zero_line(ax)
        if len(columns) > len(labeled_indices):
            unlabeled = np.delete(coefficients, labeled_indices, axis=1)
            ax.plot(path.penalties, unlabeled, color=REFERENCE_COLOR, linewidth=0.6)
        lines = [
            ax.plot(path.penalties, coefficients[:, index], color=color, linewidth=1.4)[0]
            for index, color in zip(labeled_indices, PALETTE, strict=False)
        ]
        ax.axvline(result.parameter_value, color=POINT_COLOR, linewidth=0.9, linestyle=":")
        _set_penalty_scale(ax, np.append(path.penalties, result.parameter_value))
        names = [curves.labels[column] for column in columns[labeled_indices]]
        add_legend(ax, lines, names)
        set_axis_labels(ax, "Penalty (dotted: this model's)", curves.title)

    return FigureSpec([draw_panel])


def build_tuning_curve_plot(result: TunedResult, curve: ValidationCurve) -> FigureSpec:
    """Plot the cross-validation `curve` ± 1 standard error, marking the value `result` uses."""

    def draw_panel(ax: Axes) -> None:
        values, errors = curve.parameter_values, curve.errors
        lower, upper = errors - curve.standard_errors, errors + curve.standard_errors
        ax.fill_between(values, lower, upper, color=PALETTE[0], alpha=0.2, linewidth=0)
        ax.plot(values, errors, "o-", color=PALETTE[0], markersize=2.5, linewidth=1)
        selected_value, selected_error = result.parameter_value, errors[curve.selected_index]
        ax.plot([selected_value], [selected_error], "o", color=HIGHLIGHT_COLOR, markersize=7)
        if isinstance(result, PenalizedResult):
            _set_penalty_scale(ax, values)
        else:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        loss_name = result.loss_name.capitalize()
        set_axis_labels(
            ax,
            f"{result.parameter_title} (chosen: {selected_value:.4g})",
            f"{loss_name} ± 1 SE",
            f"{curve.fold_count:,}-fold cross-validation",
        )

    return FigureSpec([draw_panel])


def _set_penalty_scale(ax: Axes, penalties: Array) -> None:
    """Make the x axis logarithmic, with a linear segment if `penalties` includes zero."""
    if penalties.min() > 0:
        ax.set_xscale("log")
    else:
        min_positive = penalties[penalties > 0].min(initial=math.inf)
        ax.set_xscale("symlog", linthresh=min_positive if math.isfinite(min_positive) else 1.0)
