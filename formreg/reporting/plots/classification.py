"""Plots of a binary response against its fitted probabilities."""

import math

import numpy as np
from matplotlib.axes import Axes

from formreg.errors import DataError
from formreg.estimators.base import FitResult
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_t_critical_value
from formreg.postestimation.classification import tabulate_outcomes
from formreg.reporting.plots.canvas import (
    CONFIDENCE_LEVEL,
    HIGHLIGHT_COLOR,
    PALETTE,
    POINT_COLOR,
    REFERENCE_COLOR,
    FigureSpec,
    set_axis_labels,
)

_SQUARE_PANEL_SIZE = (3.4, 3.4)
# The ROC curve keeps its points at this spacing along the curve, which is below one pixel.
_ROC_RESOLUTION = 1e-3
_CALIBRATION_BIN_COUNT = 10
# The residuals have about sqrt(n) bins, but more than this could not be told apart.
_MAX_RESIDUAL_BIN_COUNT = 100
# The axes extend beyond [0, 1] by this much, so that points on the edge are not cut.
_AXIS_MARGIN = 0.02


def build_roc_plot(result: FitResult) -> FigureSpec:
    """Plot the true against the false positive rate, over all thresholds."""
    table = tabulate_outcomes(result, "the ROC curve")
    if not table.has_both_outcomes:
        raise DataError("the ROC curve requires both outcomes, but the response has only one.")
    false_positive_rates, true_positive_rates = table.compute_roc_curve()
    steps = (false_positive_rates + true_positive_rates) // _ROC_RESOLUTION
    # The points on both sides of a step are kept, so that long segments keep their corners.
    is_drawn = (np.diff(steps, prepend=-1) > 0) | (np.diff(steps, append=np.inf) > 0)

    def draw_panel(ax: Axes) -> None:
        _draw_unit_square(ax)
        ax.plot(false_positive_rates[is_drawn], true_positive_rates[is_drawn], color=PALETTE[0])
        ax.text(0.97, 0.04, f"AUC = {table.compute_auc():.3f}", ha="right", fontsize=9)
        set_axis_labels(ax, "1 − specificity", "Sensitivity", "ROC curve")

    return FigureSpec([draw_panel], _SQUARE_PANEL_SIZE, "On the training rows.")


def build_calibration_plot(result: FitResult) -> FigureSpec:
    """Plot the observed proportion against the mean fitted probability, in bins of equal weight."""
    bins = tabulate_outcomes(result, "the calibration plot").pool_into_bins(_CALIBRATION_BIN_COUNT)
    proportions = bins.event_weights / bins.weights
    lower, upper = _compute_wilson_limits(proportions, bins.weights)

    def draw_panel(ax: Axes) -> None:
        _draw_unit_square(ax)
        ax.vlines(bins.probabilities, lower, upper, color=PALETTE[0], linewidth=1.0, alpha=0.6)
        ax.plot(bins.probabilities, proportions, "o", color=PALETTE[0], markersize=4)
        set_axis_labels(ax, "Mean fitted probability", "Observed proportion", "Calibration")

    note = f"Training rows in bins, with {CONFIDENCE_LEVEL:.0%} Wilson intervals."
    return FigureSpec([draw_panel], _SQUARE_PANEL_SIZE, note)


def build_binned_residual_plot(result: FitResult) -> FigureSpec:
    """Plot the mean response residual in bins of the fitted probability, with binomial limits."""
    table = tabulate_outcomes(result, "the binned residual plot")
    bin_count = min(math.isqrt(result.nobs), _MAX_RESIDUAL_BIN_COUNT)
    bins = table.pool_into_bins(max(bin_count, min(result.nobs, _CALIBRATION_BIN_COUNT)))
    probabilities = bins.probabilities
    residuals = bins.event_weights / bins.weights - probabilities
    variances = np.maximum(probabilities * (1 - probabilities), 0) / bins.weights
    limits = _compute_critical_value() * np.sqrt(variances)
    colors = np.where(np.abs(residuals) > limits, HIGHLIGHT_COLOR, POINT_COLOR).tolist()

    def draw_panel(ax: Axes) -> None:
        ax.fill_between(probabilities, -limits, limits, color=REFERENCE_COLOR, alpha=0.25, lw=0)
        ax.axhline(0, color=REFERENCE_COLOR, linewidth=0.8, linestyle="--")
        ax.scatter(probabilities, residuals, 16, colors)
        set_axis_labels(ax, "Mean fitted probability", "Mean residual", "Binned residuals")

    note = f"If the model is correct, about {CONFIDENCE_LEVEL:.0%} of the bins are within the band."
    return FigureSpec([draw_panel], note=note)


def _draw_unit_square(ax: Axes) -> None:
    """Give `ax` equal axes from 0 to 1, and draw the diagonal."""
    limits = (-_AXIS_MARGIN, 1 + _AXIS_MARGIN)
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.plot([0, 1], [0, 1], color=REFERENCE_COLOR, linewidth=0.8, linestyle="--")


def _compute_critical_value() -> float:
    """Return the two-sided normal quantile at `CONFIDENCE_LEVEL`."""
    return float(compute_t_critical_value(CONFIDENCE_LEVEL, math.inf))


def _compute_wilson_limits(proportions: Array, counts: Array) -> tuple[Array, Array]:
    """Return the Wilson score limits of `proportions` that are each out of `counts`."""
    ratios = _compute_critical_value() ** 2 / counts
    centers = proportions + ratios / 2
    half_widths = np.sqrt(ratios * (proportions * (1 - proportions) + ratios / 4))
    return (centers - half_widths) / (1 + ratios), (centers + half_widths) / (1 + ratios)
