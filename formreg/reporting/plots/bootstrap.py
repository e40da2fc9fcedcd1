"""Histograms of bootstrap replicates, and the frequencies with which terms are selected."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from formreg.numerics.arrays import Array
from formreg.reporting.plots.canvas import (
    CONFIDENCE_LEVEL,
    HIGHLIGHT_COLOR,
    MAX_PANELS,
    PALETTE,
    POINT_COLOR,
    FigureSpec,
    set_axis_labels,
    set_tick_labels,
)

_MAX_BIN_COUNT = 40
_MAX_TERM_COUNT = 20


def build_bootstrap_plot(
    names: Sequence[str],
    replicates: Array,
    estimates: Array,
    limits: Array,
    selection_frequency: "pd.Series[float] | None",
) -> FigureSpec:
    """Plot a histogram of each column of `replicates`, and any `selection_frequency`.

    `limits`, of shape (2, len(names)), are marked with `estimates`. Aliased columns are omitted.
    """
    columns = np.flatnonzero(np.isfinite(replicates).any(axis=0)).tolist()
    max_count = MAX_PANELS - (selection_frequency is not None)

    def draw_histogram(column: int, ax: Axes) -> None:
        values = replicates[np.isfinite(replicates[:, column]), column]
        lowest, highest = values.min(), values.max()
        bin_count = min(int(np.sqrt(len(values))) + 1, _MAX_BIN_COUNT)
        # Replicates that differ only by rounding cannot be divided into bins.
        edges = np.unique(np.linspace(lowest, highest, bin_count + 1)).tolist()
        ax.hist(values, edges if len(edges) > 1 else bin_count, color=PALETTE[5])
        ax.axvline(estimates[column], color=HIGHLIGHT_COLOR, linewidth=1.4)
        for limit in limits[:, column]:
            ax.axvline(limit, color=POINT_COLOR, linewidth=1, linestyle="--")
        ax.locator_params(axis="x", nbins=4)
        set_axis_labels(ax, names[column], "Replicates")

    panels: list[Callable[[Axes], None]]
    panels = [partial(draw_histogram, column) for column in columns[:max_count]]
    if selection_frequency is not None and len(selection_frequency):
        panels.append(partial(_draw_selection_frequency, selection_frequency))
    note = f"Solid line: the estimate. Dashed: the {CONFIDENCE_LEVEL:.0%} percentile interval."
    if len(columns) > max_count:
        note += f" The first {max_count} of {len(columns):,}; choose others with names=."
    return FigureSpec(panels, note=note)


def _draw_selection_frequency(frequency: "pd.Series[float]", ax: Axes) -> None:
    """Draw a bar for each of the most frequently selected terms."""
    shown = frequency.sort_values(ascending=False, kind="stable").head(_MAX_TERM_COUNT)
    ax.barh(np.arange(len(shown)), shown.to_numpy(), color=PALETTE[0])
    set_tick_labels(ax.yaxis, shown.index.tolist())
    ax.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
    set_axis_labels(ax, "Selection frequency", "")
