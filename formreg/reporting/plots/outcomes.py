"""Figures for several outcomes, with a column of panels for each."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice

from matplotlib.axes import Axes

from formreg.reporting.plots.canvas import FigureSpec, format_plot_label

# More columns or rows than this would be too small to read.
_MAX_COLUMNS, _MAX_ROWS = 6, 6


def combine_outcome_plots(builders: Mapping[str, Callable[[], FigureSpec]]) -> FigureSpec:
    """Return the figures that `builders` give for each outcome, side by side."""
    figures = {name: build() for name, build in islice(builders.items(), _MAX_COLUMNS)}
    first = next(iter(figures.values()))
    panels = [
        partial(_draw_outcome_panel, figure.panels[row], name)
        for row in range(min(len(first.panels), _MAX_ROWS))
        for name, figure in figures.items()
    ]
    notes = [first.note]
    if len(builders) > _MAX_COLUMNS:
        notes.append(f"The first {_MAX_COLUMNS} of {len(builders):,} outcomes.")
    if len(first.panels) > _MAX_ROWS:
        notes.append(f"The first {_MAX_ROWS} panels of each outcome; choose another with x=.")
    return FigureSpec(panels, note=" ".join(notes).strip(), column_count=len(figures))


def _draw_outcome_panel(draw_panel: Callable[[Axes], None], outcome: str, ax: Axes) -> None:
    """Call `draw_panel` on `ax`, and put `outcome` before its title."""
    draw_panel(ax)
    title = ax.get_title("left")
    prefix = format_plot_label(outcome, max_lines=1)
    ax.set_title(f"{prefix}: {title}" if title else prefix, fontsize=10, loc="left")
