"""Scatter plots and their overlays. All coordinate arrays have shape (row_count,)."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from formreg.numerics.arrays import Array
from formreg.reporting.plots.canvas import (
    HIGHLIGHT_COLOR,
    POINT_COLOR,
    REFERENCE_COLOR,
    format_plot_label,
)

MAX_SCATTER_POINTS = 4000
LABELED_POINT_COUNT = 3
_MAX_LARGE_MARKERS = 300
_HISTOGRAM_X_BINS = 130
_HISTOGRAM_Y_BINS = 100
# The lightest colour is dark enough to show a bin with a single point.
_HISTOGRAM_COLORMAP = LinearSegmentedColormap.from_list("density", ["#b9c3cd", "#4c5b6b"])
_MIN_SMOOTHER_ROWS = 8
_MAX_SMOOTHER_ROWS = 50_000
_SMOOTHER_BINS = 200
_SMOOTHER_EVALUATION_POINTS = 50
# The fraction of the data in each local regression, as in R's lowess.
_SMOOTHER_SPAN = 2 / 3
# Added to denominators that are zero where x is tied.
_SMOOTHER_EPSILON = 1e-9
# The extent of a point's label, as a fraction of the panel.
_LABEL_WIDTH = 0.2
_LABEL_HEIGHT = 0.045


def draw_scatter(ax: Axes, x: Array, y: Array, color: str = POINT_COLOR) -> None:
    """Draw the finite points (`x`, `y`), as a 2-D histogram if over `MAX_SCATTER_POINTS`."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    if not is_finite.all():
        x, y = x[is_finite], y[is_finite]
    if len(x) > MAX_SCATTER_POINTS:
        _draw_histogram(ax, x, y)
        return
    size, alpha = (4, 0.65) if len(x) < _MAX_LARGE_MARKERS else (3, 0.5)
    ax.plot(x, y, "o", color=color, markersize=size, alpha=alpha, markeredgewidth=0, zorder=1)


def _draw_histogram(ax: Axes, x: Array, y: Array) -> None:
    """Draw a 2-D histogram of the points (`x`, `y`), with a logarithmic colour scale."""
    x_bins, x_edges = _assign_bins(x, _HISTOGRAM_X_BINS)
    y_bins, y_edges = _assign_bins(y, _HISTOGRAM_Y_BINS)
    counts = np.bincount(
        y_bins * _HISTOGRAM_X_BINS + x_bins, minlength=_HISTOGRAM_X_BINS * _HISTOGRAM_Y_BINS
    ).reshape(_HISTOGRAM_Y_BINS, _HISTOGRAM_X_BINS)
    mesh = ax.pcolormesh(
        x_edges,
        y_edges,
        np.ma.masked_equal(counts, 0),
        cmap=_HISTOGRAM_COLORMAP,
        norm=LogNorm(1),
        rasterized=True,
    )
    # Without sticky edges, the axes have the same margins as for a scatter plot.
    mesh.sticky_edges.x[:] = mesh.sticky_edges.y[:] = []


def _assign_bins(values: Array, bin_count: int) -> tuple[Array, Array]:
    """Return the bin index of each of `values`, and the edges of `bin_count` equal-width bins."""
    minimum, extent = values.min(), np.ptp(values) or 1.0
    bins = np.minimum(((values - minimum) * (bin_count / extent)).astype(np.intp), bin_count - 1)
    return bins, np.linspace(minimum, minimum + extent, bin_count + 1)


def draw_smoother(ax: Axes, x: Array, y: Array) -> None:
    """Draw a local linear regression of `y` on `x`, unless `x` is constant or very short.

    The rows are subsampled and then averaged in equal-count bins, which bounds the cost.
    """
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    rows = rows[:: len(rows) // _MAX_SMOOTHER_ROWS + 1]
    if len(rows) < _MIN_SMOOTHER_ROWS or np.ptp(x[rows]) == 0:
        return
    rows = rows[np.argsort(x[rows])]
    bin_starts = np.unique(
        np.linspace(0, len(rows), _SMOOTHER_BINS, endpoint=False).astype(np.intp)
    )
    bin_sizes = np.diff(bin_starts, append=len(rows))
    x_means, y_means = (np.add.reduceat(values[rows], bin_starts) / bin_sizes for values in (x, y))
    ax.plot(*_fit_local_linear(x_means, y_means), color=HIGHLIGHT_COLOR, linewidth=1.4)


def _fit_local_linear(x: Array, y: Array) -> tuple[Array, Array]:
    """Return quantiles of the sorted `x`, and the tricube-weighted linear fit of `y` at each."""
    targets = np.unique(x[np.linspace(0, len(x) - 1, _SMOOTHER_EVALUATION_POINTS).astype(np.intp)])
    # Shape (len(targets), len(x)).
    offsets = (x - targets[:, None]) / (np.ptp(x) or 1.0)
    bandwidths = np.quantile(np.abs(offsets), _SMOOTHER_SPAN, axis=1, keepdims=True)
    weights = np.maximum(1 - np.abs(offsets / (bandwidths + _SMOOTHER_EPSILON)) ** 3, 0) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    mean_offsets = (weights * offsets).sum(axis=1)
    centered = offsets - mean_offsets[:, None]
    slopes = (weights * centered) @ y / ((weights * centered**2).sum(axis=1) + _SMOOTHER_EPSILON)
    return targets, weights @ y - slopes * mean_offsets


def draw_zero_line(ax: Axes) -> None:
    """Draw a dashed reference line at y = 0."""
    ax.axhline(0, color=REFERENCE_COLOR, linewidth=0.8, linestyle="--", zorder=1.5)


def mark_extreme_points(
    ax: Axes, x: Array, y: Array, scores: Array, row_labels: "pd.Index[Any]"
) -> None:
    """Write `row_labels` next to the points (`x`, `y`) with the largest absolute `scores`.

    A label is moved down where it would overlap another.
    """
    magnitudes = np.nan_to_num(np.abs(scores), nan=-1.0)
    label_count = min(LABELED_POINT_COUNT, len(magnitudes))
    extreme_rows = np.argpartition(-magnitudes, label_count - 1)[:label_count]
    visible_rows = [row for row in extreme_rows if np.isfinite(x[row] + y[row])]
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    # In axes coordinates.
    label_positions: list[tuple[float, float]] = []
    for row in sorted(visible_rows, key=lambda row: -y[row]):
        label_x = (x[row] - left) / (right - left)
        label_y = (y[row] - bottom) / (top - bottom)
        for other_x, other_y in label_positions:
            if abs(other_x - label_x) < _LABEL_WIDTH:
                label_y = min(label_y, other_y - _LABEL_HEIGHT)
        label_positions.append((label_x, label_y))
        x_offset, alignment = (-0.015, "right") if label_x > 0.5 else (0.015, "left")
        ax.text(
            label_x + x_offset,
            label_y,
            format_plot_label(row_labels[row], line_width=20, max_lines=1),
            transform=ax.transAxes,
            fontsize=7,
            va="center",
            ha=alignment,
            in_layout=False,
        )
