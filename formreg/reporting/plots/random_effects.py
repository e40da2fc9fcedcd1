"""The caterpillar plot of a mixed model's conditional modes."""

import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from formreg.data.values import format_level
from formreg.design.random_effects import Grouping
from formreg.estimators.protocols import SupportsRandomEffects
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis.wald import compute_wald_limits
from formreg.reporting.plots.canvas import (
    CONFIDENCE_LEVEL,
    MAX_PANELS,
    PALETTE,
    REFERENCE_COLOR,
    FigureSpec,
    format_truncation_note,
    set_axis_labels,
    set_tick_labels,
)

# With more levels than this, the axis shows ranks and not labels.
_MAX_LABELLED_LEVELS = 40
# With more levels than this, only evenly spaced ranks are drawn.
_MAX_DRAWN_LEVELS = 400


def build_random_effects_plot(result: SupportsRandomEffects) -> FigureSpec:
    """Plot each random effect's conditional modes in order, with their conditional intervals."""
    panels, max_level_count = [], 0
    for index, grouping in enumerate(result.random_design.groupings):
        modes, sds = result.get_conditional_moments(index)
        max_level_count = max(max_level_count, grouping.level_count)
        for column, name in enumerate(grouping.column_names):
            panels.append(partial(_draw_panel, grouping, name, modes[:, column], sds[:, column]))
    notes = [f"With {CONFIDENCE_LEVEL:.0%} conditional intervals."]
    if max_level_count > _MAX_DRAWN_LEVELS:
        notes.append(f"At most {_MAX_DRAWN_LEVELS} evenly spaced ranks are drawn.")
    if truncation_note := format_truncation_note(len(panels), "effects"):
        notes.append(truncation_note)
    height = 1.6 + 0.14 * min(max_level_count, _MAX_LABELLED_LEVELS)
    return FigureSpec(panels[:MAX_PANELS], (4.0, max(height, 3.0)), " ".join(notes))


def _draw_panel(grouping: Grouping, name: str, modes: Array, sds: Array, ax: Axes) -> None:
    """Draw the sorted `modes` of the effect `name`, with intervals from `sds`."""
    drawn_count = min(len(modes), _MAX_DRAWN_LEVELS)
    ranks = np.linspace(0, len(modes) - 1, drawn_count).round().astype(int)
    levels = np.argsort(modes, kind="stable")[ranks]
    lower, upper = compute_wald_limits(modes[levels], sds[levels], math.inf, CONFIDENCE_LEVEL)
    is_labelled = len(modes) <= _MAX_LABELLED_LEVELS
    ax.axvline(0, color=REFERENCE_COLOR, linewidth=0.8, linestyle="--")
    ax.hlines(ranks, lower, upper, color=PALETTE[0], linewidth=1.2, alpha=1 if is_labelled else 0.3)
    ax.plot(modes[levels], ranks, "o", color=PALETTE[0], markersize=4 if is_labelled else 1.5)
    if is_labelled:
        set_tick_labels(ax.yaxis, list(map(format_level, grouping.levels[levels])))
    set_axis_labels(ax, name, grouping.label if is_labelled else f"Rank of {grouping.label}")
