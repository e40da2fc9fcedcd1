"""The plain text renderer, and the escaping and padding that other renderers share."""

import re
import textwrap
from collections.abc import Iterable, Sequence

lazy from wcwidth import wcswidth

from formreg.tables.blocks import (
    NUMBER_COLUMN,
    PROSE_COLUMN,
    STARS_COLUMN,
    DocumentBlock,
    Heading,
    TableBlock,
    Text,
)

_PARAGRAPH_WIDTH = 96
_PROSE_COLUMN_WIDTH = 64
# Control characters, line separators, surrogates, and the two other characters that XML forbids.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def render_text(blocks: Iterable[DocumentBlock]) -> str:
    """Render `blocks` as plain text with aligned columns, omitting images."""
    lines: list[str] = []
    for block in blocks:
        is_note = isinstance(block, Text) and block.style == "note"
        if lines and not is_note:
            lines.append("")
        match block:
            case TableBlock():
                lines.extend(_render_table(block))
            case Heading() | Text(style="code"):
                lines.extend(map(escape_unprintable, block.text.split("\n")))
            case Text():
                lines.extend(_wrap_paragraph(block.text))
    return "\n".join(lines)


def escape_unprintable(text: str) -> str:
    """Replace the control and invalid characters in `text` with Python escape sequences."""
    if text.isprintable():
        return text
    return _UNPRINTABLE_PATTERN.sub(lambda match: repr(match[0])[1:-1], text)


def compute_column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the maximum display width of each column of `rows`."""
    return [max(map(_compute_display_width, column)) for column in zip(*rows, strict=True)]


def pad_cell(cell: str, width: int, column_type: str) -> str:
    """Pad `cell` to the display width `width`, aligned right if `column_type` is numeric."""
    padding = " " * (width - _compute_display_width(cell))
    return padding + cell if column_type == NUMBER_COLUMN else cell + padding


def _wrap_paragraph(text: str) -> list[str]:
    """Wrap `text` into lines with a hanging indent."""
    return textwrap.wrap(
        escape_unprintable(text),
        _PARAGRAPH_WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _compute_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    return max(int(wcswidth(text)), 0)


def _render_table(table: TableBlock) -> list[str]:
    """Return the lines of `table`: its caption, header, rows and horizontal rules."""
    rows = [[escape_unprintable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = compute_column_widths(rows)
    lines = list(map(escape_unprintable, table.caption.split("\n"))) if table.caption else []
    # The header has index -1.
    for row_index, row in enumerate(rows, start=-1):
        if row_index in table.rule_indices:
            lines.append("-" * (sum(widths) + 2 * (len(widths) - 1)))
        lines.extend(_render_row(row, widths, table.column_types))
    return lines


def _render_row(row: Sequence[str], widths: list[int], column_types: str) -> list[str]:
    """Return the lines of `row`. There are several only if a final prose cell wraps."""
    line = ""
    for index, (cell, width, column_type) in enumerate(zip(row, widths, column_types, strict=True)):
        if index > 0:
            line += " " if column_type == STARS_COLUMN else "  "
        if column_type == PROSE_COLUMN and index == len(row) - 1:
            first, *rest = textwrap.wrap(cell, _PROSE_COLUMN_WIDTH, break_on_hyphens=False) or [""]
            indent = " " * _compute_display_width(line)
            return [(line + first).rstrip(), *(indent + continuation for continuation in rest)]
        line += pad_cell(cell, width, column_type)
    return [line.rstrip()]
