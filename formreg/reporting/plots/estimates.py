"""Plots of coefficients, and of the correlations between design matrix columns."""

import numpy as np
from matplotlib.axes import Axes

from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsCoefficients, SupportsWald
from formreg.postestimation.diagnostics.collinearity import build_correlation_table
from formreg.postestimation.hypothesis.wald import compute_coefficient_tests
from formreg.reporting.plots.canvas import (
    CONFIDENCE_LEVEL,
    PALETTE,
    REFERENCE_COLOR,
    FigureSpec,
    set_axis_labels,
    set_tick_labels,
)

_MAX_COEFFICIENTS = 40
# A correlation matrix with more columns has no room for a number in each cell.
_MAX_ANNOTATED_COLUMNS = 12
# A cell with a larger absolute correlation is dark enough to need white text.
_DARK_CELL_CORRELATION = 0.6


def build_coefficient_plot(result: SupportsCoefficients) -> FigureSpec:
    """Plot the nonzero coefficients of `result`, except the intercept, with any Wald intervals.

    Of many coefficients, those with the largest absolute t statistics are plotted or, without
    standard errors, those with the largest absolute values.
    """
    coefficients = result.coefficients
    wald_result = get_capability(result, SupportsWald)
    tests = wald_result and compute_coefficient_tests(wald_result, CONFIDENCE_LEVEL)
    labels = result.coefficient_labels
    has_term = result.spec.term_index_by_column[labels.columns] >= 0
    candidates = np.flatnonzero(has_term & np.isfinite(coefficients) & (coefficients != 0))
    if not len(candidates):
        return FigureSpec([])
    magnitudes = np.abs(tests["statistic"] if tests else coefficients)[candidates]
    columns = np.sort(candidates[np.argsort(-magnitudes)[:_MAX_COEFFICIENTS]])

    def draw_panel(ax: Axes) -> None:
        positions, estimates = np.arange(len(columns)), coefficients[columns]
        x_label = "Estimate"
        ax.axvline(0, color=REFERENCE_COLOR, linewidth=0.8, linestyle="--")
        if tests:
            lower, upper = tests["lower"][columns], tests["upper"][columns]
            ax.hlines(positions, lower, upper, color=PALETTE[0], linewidth=1.6)
            x_label += f" and {CONFIDENCE_LEVEL:.0%} interval"
        if result.response.has_family:
            x_label += f" ({result.response.link.name} scale)"
        ax.plot(estimates, positions, "o", color=PALETTE[0], markersize=4.5)
        names = labels.flat_names
        set_tick_labels(ax.yaxis, [names[column] for column in columns], max_length=44)
        ax.set_ylim(len(columns) - 0.5, -0.5)
        set_axis_labels(ax, x_label, "")

    note = ""
    if len(candidates) > _MAX_COEFFICIENTS:
        note = (
            f"The {_MAX_COEFFICIENTS} largest of {len(candidates):,} coefficients, "
            "relative to their standard errors where available."
        )
    return FigureSpec([draw_panel], (6.5, 1.1 + 0.24 * len(columns)), note)


def build_correlation_plot(result: SupportsWald) -> FigureSpec:
    """Plot a heatmap of the correlations between the design matrix columns of `result`."""
    table = build_correlation_table(result)
    correlations, names = np.asarray(table, dtype=float), table.columns
    if not names:
        return FigureSpec([])

    def draw_panel(ax: Axes) -> None:
        image = ax.imshow(correlations, cmap="RdBu", vmin=-1, vmax=1, interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, shrink=0.7).ax.tick_params(labelsize=8)
        ax.spines[:].set_visible(False)
        set_tick_labels(ax.xaxis, names)
        set_tick_labels(ax.yaxis, names)
        if len(names) <= _MAX_ANNOTATED_COLUMNS:
            for (row, column), correlation in np.ndenumerate(correlations):
                ax.text(
                    column,
                    row,
                    f"{correlation:z.2f}",
                    ha="center",
                    va="center",
                    fontsize=7,
                    color="white" if abs(correlation) > _DARK_CELL_CORRELATION else "black",
                    in_layout=False,
                )
        set_axis_labels(ax, "", "", table.heading)

    return FigureSpec([draw_panel], (6.8, 5.8))
