"""Figure layout, colours, and the labelling of axes."""

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from formreg.errors import OptionError, format_count
from formreg.reporting.plots.fonts import apply_fallback_fonts
from formreg.tables.blocks import Image
from formreg.tables.renderers.plain_text import escape_unprintable

# One Axes, or several as `pyplot.subplots` returns them.
type AxesLike = Axes | Sequence[Axes] | NDArray[np.object_]

# The Okabe-Ito palette, which is distinguishable with colour vision deficiency.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
POINT_COLOR = "#3b5166"
HIGHLIGHT_COLOR = PALETTE[1]
REFERENCE_COLOR = "#9aa5b1"
CONFIDENCE_LEVEL = 0.95
MAX_PANELS = 12
MAX_TICK_LABELS = 45
_DOTS_PER_INCH = 110
# A user's figure is often a result to print, unlike the diagnostic plots.
_USER_FIGURE_DOTS_PER_INCH = 200
_NOTE_CHARACTERS_PER_INCH = 15
# Tick labels on the x axis are rotated if they need more characters than this side by side.
_MAX_HORIZONTAL_CHARACTERS = 36


@dataclass(frozen=True)
class FigureSpec:
    """A figure that has not been drawn yet.

    Each of `panels` draws one panel on an Axes. `panel_size` is a panel's width and height in
    inches, and `note` is printed below the panels. `column_count` overrides the default layout.
    """

    panels: Sequence[Callable[[Axes], None]]
    panel_size: tuple[float, float] = (4.3, 3.3)
    note: str = ""
    column_count: int | None = None

    def create_figure(self, figure_factory: Callable[..., Figure] = Figure) -> Figure:
        """Draw the panels, in up to three columns, on a new figure from `figure_factory`."""
        panel_count = len(self.panels)
        width, height = self.panel_size
        if self.column_count:
            column_count, scale = self.column_count, 1.0 if self.column_count < 3 else 0.8
        elif panel_count == 1:
            column_count, scale = 1, 1.35 if width < 5 else 1.0
        elif panel_count in (2, 4):
            column_count, scale = 2, 1.0
        else:
            column_count, scale = 3, 0.8
        row_count = math.ceil(panel_count / column_count)
        figure = figure_factory(
            figsize=(width * column_count * scale, height * row_count * scale), layout="constrained"
        )
        if self.note:
            line_width = int(_NOTE_CHARACTERS_PER_INCH * figure.get_figwidth())
            note = format_plot_label(self.note, line_width, max_lines=3)
            figure.supxlabel(note, fontsize=8, color="#55606b")
        return self.draw_panels(
            [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
        )

    def render_image(self, description: str) -> Image:
        """Render the figure as a PNG block, with `description` as its alternative text."""
        figure = self.create_figure(partial(Figure, dpi=_DOTS_PER_INCH))
        stream = io.BytesIO()
        # savefig would draw the figure twice.
        FigureCanvasAgg(figure).print_png(  # type: ignore[no-untyped-call]
            stream, metadata={"Software": None}, pil_kwargs={"compress_level": 3}
        )
        return Image(stream.getvalue(), description, figure.get_figwidth())

    def draw_panels(self, target_axes: AxesLike) -> Figure:
        """Draw each panel on one of `target_axes`, and return their top-level figure."""
        axes = np.asarray(target_axes).ravel().tolist()
        if len(axes) < len(self.panels) or not all(isinstance(ax, Axes) for ax in axes):
            raise OptionError(
                "ax must contain one matplotlib Axes per panel, and this plot has "
                f"{format_count(len(self.panels), 'panel')}."
            )
        for ax, draw_panel in zip(axes, self.panels, strict=False):
            ax.spines[["top", "right"]].set_visible(False)
            ax.tick_params(labelsize=8)
            ax.locator_params(nbins=6)
            draw_panel(ax)
        figure: Figure = axes[0].get_figure(root=True)
        apply_fallback_fonts(figure)
        return figure


def render_user_figure(figure: Figure) -> Image:
    """Render `figure` as a PNG block, with its titles as alternative text."""
    titles = [ax.get_title(side) for ax in figure.axes for side in ("left", "center")]
    description = figure.get_suptitle() or "; ".join(filter(None, titles)) or "Figure"
    apply_fallback_fonts(figure)
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=_USER_FIGURE_DOTS_PER_INCH, bbox_inches="tight")
    return Image(stream.getvalue(), description, figure.get_figwidth())


def format_plot_label(value: object, line_width: int = 38, max_lines: int = 2) -> str:
    """Wrap `value` to `line_width`, eliding its middle to fit `max_lines`, and escape mathtext."""
    text = escape_unprintable(str(value))
    # Allow for four unused characters at each line break.
    max_length = line_width * max_lines - 4 * (max_lines - 1)
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return "\n".join(textwrap.wrap(text, line_width)).replace("$", r"\$")


def format_truncation_note(total_count: int, plural_noun: str) -> str:
    """Return a note if only the first `MAX_PANELS` of `total_count` panels are drawn, else ""."""
    if total_count <= MAX_PANELS:
        return ""
    return f"The first {MAX_PANELS} of {total_count} {plural_noun}; choose another with x=."


def set_axis_labels(ax: Axes, x_label: object, y_label: object, title: str = "") -> None:
    """Set `x_label`, `y_label` and `title` on `ax`, wrapped and escaped."""
    ax.set_xlabel(format_plot_label(x_label), fontsize=9)
    ax.set_ylabel(format_plot_label(y_label, line_width=32), fontsize=9)
    if title:
        ax.set_title(format_plot_label(title), fontsize=10, loc="left")


def set_tick_labels(axis: Axis, labels: Sequence[object], max_length: int = 24) -> None:
    """Put `labels` at positions 0, 1, ... of `axis`, thinned to at most `MAX_TICK_LABELS`."""
    stride = math.ceil(len(labels) / MAX_TICK_LABELS)
    positions = range(0, len(labels), stride)
    texts = [format_plot_label(label, max_length, max_lines=1) for label in labels[::stride]]
    font_size = 8 if len(texts) < 20 else 6
    if isinstance(axis, XAxis) and len(texts) * max(map(len, texts)) > _MAX_HORIZONTAL_CHARACTERS:
        axis.set_ticks(
            positions, texts, fontsize=font_size, rotation=45, ha="right", rotation_mode="anchor"
        )
    else:
        axis.set_ticks(positions, texts, fontsize=font_size)


def add_legend(
    ax: Axes, handles: Sequence[Artist], labels: Sequence[object], title: object = ""
) -> None:
    """Add a legend of `handles` to `ax`, with `labels` and `title` shortened and escaped."""
    format_entry = partial(format_plot_label, line_width=26, max_lines=1)
    ax.legend(
        handles,
        list(map(format_entry, labels)),
        title=format_entry(title),
        fontsize=7,
        title_fontsize=8,
        framealpha=0.7,
        edgecolor="none",
    )
