"""The font size, the column widths and any split by columns at which a table fits a page."""

import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from formreg.tables.blocks import LABEL_COLUMN, PROSE_COLUMN
from formreg.tables.renderers.typesetting import Cell, Column, TypesetTable

# All lengths are in ems, unless a name says otherwise.
COLUMN_GAP = 0.9
INDENT_WIDTH = 1.0
_SUPERSCRIPT_SCALE = 0.7
# The widths of Times. Other characters get an upper estimate by their class.
_WIDTH_BY_CHARACTER = {
    **dict.fromkeys("0123456789*†", 0.5),
    **dict.fromkeys(" .,", 0.25),
    **dict.fromkeys("()[]:;|Ifijlrt", 0.333),
    **dict.fromkeys("−<×", 0.564),
    **dict.fromkeys("%mw", 0.833),
    **dict.fromkeys("MW", 0.944),
}
_LOWERCASE_WIDTH = 0.5
_OTHER_WIDTH = 0.72
# Text wraps at these widths before the font gets smaller or the table is split.
_MIN_WRAPPED_WIDTH_BY_TYPE = {LABEL_COLUMN: 7.5, PROSE_COLUMN: 16.0}
_MAX_UNBROKEN_WORD_WIDTH = 16.0
_BOLD_SCALE = 1.1
_FONT_SIZES_IN_POINTS = (10, 9, 8)
_MAX_REPEATED_LABEL_COLUMNS = 2


class PageFormat(NamedTuple):
    """The width of the text area, and a bound on the font's width relative to Times."""

    width_in_points: float
    font_scale: float


@dataclass(frozen=True)
class TablePart:
    """Columns that fit a page at `font_size` points. `widths` exclude the stars and the gaps."""

    table: TypesetTable
    font_size: int
    widths: Sequence[float]


def estimate_text_width(text: str) -> float:
    """Estimate the width of `text` in Times."""
    return sum(_WIDTH_BY_CHARACTER.get(char) or _estimate_character_width(char) for char in text)


def estimate_stars_width(stars: str) -> float:
    """Estimate the width of `stars` as a superscript."""
    return _SUPERSCRIPT_SCALE * estimate_text_width(stars)


def estimate_cell_width(cell: Cell) -> float:
    """Estimate the width of `cell` on one line, with its padding and without its stars."""
    text = cell.left_padding + cell.text + cell.right_padding
    return estimate_text_width(text) + INDENT_WIDTH * cell.is_indented


def fit_table_to_page(table: TypesetTable, page: PageFormat) -> list[TablePart]:
    """Return `table` in the fewest parts that fit `page`, at the largest font size that allows.

    Each part repeats the leading label columns. Unused width goes to the columns that would wrap.
    """
    min_widths, full_widths = (
        page.font_scale * np.array(list(map(_measure_column, table.columns))).T
    )
    stars_widths = [estimate_stars_width(column.longest_stars) for column in table.columns]
    outer_widths = min_widths + page.font_scale * np.array(stars_widths) + COLUMN_GAP
    groups_by_size = {
        size: _group_columns(table, outer_widths.tolist(), page.width_in_points / size)
        for size in _FONT_SIZES_IN_POINTS
    }

    def get_cost(size: int) -> tuple[int, bool]:
        groups = groups_by_size[size]
        overflows = any(size * outer_widths[group].sum() > page.width_in_points for group in groups)
        return len(groups), overflows

    font_size = min(groups_by_size, key=get_cost)
    parts: list[TablePart] = []
    for indices in groups_by_size[font_size]:
        unused_width = page.width_in_points / font_size - outer_widths[indices].sum()
        shortfalls = (full_widths - min_widths)[indices]
        fraction = np.clip(unused_width / (shortfalls.sum() or 1.0), 0, 1)
        part = _select_columns(table, indices)
        if parts:
            part = replace(part, caption="(continued)", label=None)
        widths = min_widths[indices] + fraction * shortfalls
        parts.append(TablePart(part, font_size, widths.tolist()))
    return parts


def _select_columns(table: TypesetTable, indices: Sequence[int]) -> TypesetTable:
    """Return the columns `indices` of `table`, without the rows whose values are all in others."""
    value_indices = [
        i for i, column in enumerate(table.columns) if column.column_type != LABEL_COLUMN
    ]
    selected_indices = set(value_indices).intersection(indices) or value_indices
    row_indices = [
        row_index
        for row_index, row in enumerate(table.rows)
        if any(row[i].text for i in selected_indices) or not any(row[i].text for i in value_indices)
    ]
    columns = [
        replace(column, cells=[column.cells[row_index] for row_index in row_indices])
        for column in map(table.columns.__getitem__, indices)
    ]
    rule_indices = [bisect_left(row_indices, row_index) for row_index in table.rule_indices]
    return replace(table, columns=columns, rule_indices=rule_indices)


def _estimate_character_width(character: str) -> float:
    """Return an upper estimate of the width of `character`."""
    if unicodedata.east_asian_width(character) in "WF":
        return 1.0
    return _LOWERCASE_WIDTH if character.isascii() and character.islower() else _OTHER_WIDTH


def _measure_column(column: Column) -> tuple[float, float]:
    """Return the width of `column` with and without wrapping. Numbers never wrap."""
    cells = set(column.cells)
    title_width = _BOLD_SCALE * estimate_text_width(column.title)
    full_width = max([title_width, *map(estimate_cell_width, cells)])
    texts = [column.title, *(cell.text for cell in cells if not cell.is_number)]
    word_width = max(map(estimate_text_width, " ".join(texts).split()), default=0.0)
    wrapped_width = max(
        min(_BOLD_SCALE * word_width, _MAX_UNBROKEN_WORD_WIDTH),
        _MIN_WRAPPED_WIDTH_BY_TYPE.get(column.column_type, 0.0),
        *(estimate_cell_width(cell) for cell in cells if cell.is_number),
    )
    return min(wrapped_width, full_width), full_width


def _group_columns(
    table: TypesetTable, widths: Sequence[float], page_width: float
) -> list[list[int]]:
    """Return the column indices of each part of `table`, filling each part up to `page_width`."""
    column_types = "".join(column.column_type for column in table.columns)
    label_count = len(column_types) - len(column_types.lstrip(LABEL_COLUMN))
    label_indices = list(range(min(label_count, _MAX_REPEATED_LABEL_COLUMNS)))
    groups = [label_indices.copy()]
    for index in range(len(label_indices), len(widths)):
        width = sum(widths[other] for other in groups[-1]) + widths[index]
        if groups[-1] != label_indices and width > page_width:
            groups.append(label_indices.copy())
        groups[-1].append(index)
    return groups
